// Attention's two products on mma.sync, and the copies that feed them.
#pragma once
#include "ampere.cuh"
#include "attention.cuh"

static_assert(TILE_KEYS == VALUE_KEYS);

// A warp takes 32 queries, so that each fragment of k and v that it loads serves two products.
constexpr int STRIPS = 2;
using Rows32 = Softmax<STRIPS, true>;

// d = a b^T + c, with a of 16 rows, b of 8, and 32 bytes a row.
#define DEFINE_PRODUCT(NAME, TYPE)                                                                     \
    INLINE void NAME(u32* d, const u32* a, const u32* b, u32 c0, u32 c1, u32 c2, u32 c3) {             \
        asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPE "." TYPE ".s32"                              \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                     \
            : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                           \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c0), "r"(c1),      \
              "r"(c2), "r"(c3));                                                                       \
    }
DEFINE_PRODUCT(signed_product, "s8")
DEFINE_PRODUCT(unsigned_product, "u8")

// The source is the thread's own first chunk, so that the others are at constant distances from it.
template <int BYTES>
INLINE void fetch(u32 destination, const u8* source) {
    UNROLL for (int first = 0; first < BYTES; first += THREADS * CHUNK_BYTES) {
        if (BYTES % (THREADS * CHUNK_BYTES) == 0 || threadIdx.x * CHUNK_BYTES + first < BYTES) {
            copy_async(destination + first, source + first, true);
        }
    }
}

// `load_matrices` reads four matrices of 8 rows by 16 bytes, and lanes 8 m to 8 m + 7 name the rows of the
// m-th. These addresses put the four in the order in which the product takes its registers:
//
//     q: one left operand       k: two right operands     v: two right operands
//     bytes   0-15  16-31       bytes   0-15  16-31       keys          0-15  16-31  32-47  48-63
//     rows 0-7   0      2       keys 0-7   0      1       channels 0-7     0      1      2      3
//         8-15   1      3           8-15   2      3
INLINE u32 lane_in_queries(u32 lane) {
    return swizzled<HEAD>(threadIdx.x / WARP * STRIPS * 16 + lane % 16, lane / 16 * 16);
}

INLINE u32 lane_in_keys(u32 lane) { return swizzled<HEAD>(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16); }

INLINE u32 lane_in_values(u32 lane) { return swizzled<VALUE_KEYS>(lane % 8, lane / 8 * 16); }

// Takes the scores through the 32 bytes from `byte` on. `keys` is the lane's address in the first 32 bytes of its
// row, and the swizzle makes the others an xor away.
template <int COUNT>
INLINE void score_step(u32 (&scores)[COUNT][TILE_KEYS / 2], const u32 (&q)[COUNT][4], u32 keys, int byte) {
    const u32 start = __float_as_uint(ROUNDER);
    UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
        u32 k[4];
        load_matrices((keys ^ byte) + key * HEAD, k[0], k[1], k[2], k[3]);
        UNROLL for (int i = 0; i < 2 * COUNT; ++i) {
            // A thread holds 4 scores for each 8 keys. The second half of `i` takes the second 8.
            u32* const d = scores[i % COUNT] + key / 2 + i / COUNT * 4;
            const u32 *a = q[i % COUNT], *b = k + i / COUNT * 2;
            if (byte) signed_product(d, a, b, d[0], d[1], d[2], d[3]);
            else signed_product(d, a, b, start, start, start, start);
        }
    }
}

// `queries` is the lane's address, as `keys` is.
INLINE void score(Rows32::Scores& scores, u32 queries, u32 keys) {
    UNROLL for (int byte = 0; byte < HEAD; byte += 32) {
        u32 q[STRIPS][4];
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            load_matrices((queries ^ byte) + strip * 16 * HEAD, q[strip][0], q[strip][1], q[strip][2], q[strip][3]);
        }
        score_step(scores, q, keys, byte);
    }
}

// Each 8 channels are added once the next have been started, so that no sum is waited for.
INLINE void add_values(Rows32& softmax, const Rows32::Bytes& bytes, u32 values) {
    u32 products[HEAD / 8][STRIPS][4];
    UNROLL for (int part = 0; part <= HEAD / 8; ++part) {
        if (part < HEAD / 8) {
            u32 v[4];
            load_matrices(values + part * 8 * VALUE_KEYS, v[0], v[1], v[2], v[3]);
            UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
                // The first half of `i` starts each strip's sum with keys 0-31, and the second adds 32-63.
                u32* const d = products[part][i % STRIPS];
                if (i < STRIPS) unsigned_product(d, bytes[i % STRIPS], v, 0, 0, 0, 0);
                else unsigned_product(d, bytes[i % STRIPS] + 4, v + 2, d[0], d[1], d[2], d[3]);
            }
        }
        UNROLL for (int strip = 0; strip < STRIPS && part; ++strip) {
            softmax.add(strip, 4 * (part - 1), products[part - 1][strip]);
        }
    }
}
