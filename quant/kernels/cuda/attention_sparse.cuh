// Sparse attention reads some tiles of keys, and each other one as a single pooled key. Those pooled keys and
// their values follow the real ones as further tiles, so the dense kernel's arithmetic serves for both.
//
//     tile:    0 1 2 ... blocks - 1 | blocks ... blocks + pooled_tiles - 1
//              the keys, 64 in each | key j of these stands for tile j
//     chosen:  0 1 0 ...      1     |   1    ...   1 (to the end of the words)
//
// Each block of queries has such a row of bits. attention/sparse_twin.py has the arithmetic.
#pragma once
#include "attention.cuh"

constexpr int BLOCK = VALUE_KEYS;

// Whole pairs of words, since a pooled tile takes a pair as its mask.
INLINE u32 words_in_row(u32 padded_keys) { return 2 * ceil_div(padded_keys / BLOCK, BLOCK); }

struct Chosen {
    const u32* row;
    u32 words, blocks, pooled_tiles, word = -1, bits = 0;

    INLINE Chosen(const Problem& p)
        : words(words_in_row(p.padded_keys)), blocks(ceil_div(p.tokens, BLOCK)), pooled_tiles(ceil_div(blocks, BLOCK)) {
        row = p.chosen + static_cast<i64>(p.first_block + blockIdx.x) * words;
    }

    INLINE u32 last() const { return blocks + pooled_tiles - 1; }

    // Of the tiles to read, the pooled ones included. A whole warp must ask.
    INLINE u32 count() const {
        u32 set = 0;
        for (u32 i = threadIdx.x % WARP; i < words; i += WARP) set += __popc(__ldg(row + i));
        return __reduce_add_sync(ALL_LANES, set) - (32 * words - blocks - pooled_tiles);
    }

    // Past the last tile it gives that one again.
    INLINE u32 next() {
        while (!bits) bits = __ldg(row + min(++word, words - 1));
        const u32 tile = 32 * word + __ffs(bits) - 1;
        bits &= bits - 1;
        return min(tile, last());
    }

    // Masks the pooled keys whose own tiles are read. Each lane of a warp has the notes of two.
    INLINE void hide(float4& notes, u32 pooled_tile) const {
        const u32 key = threadIdx.x % WARP * 2, pair = __ldg(row + 2 * pooled_tile + key / 32) >> key % 32;
        const float never = __int_as_float(0xFF800000);
        if (pair & 1) notes.x = 0.0f, notes.y = never;
        if (pair & 2) notes.z = 0.0f, notes.w = never;
    }
};
