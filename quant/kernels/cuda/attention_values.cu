// Makes the codes of v from its ranges, and masks the keys that are only padding. A block takes PADDING keys
// of one head, and a thread four keys of eight channels in each tile.
#include "attention_codes.cuh"

struct Params {
    HeadRows values;  // of IN
    Range* ranges;
    u8* codes;
    float2* key_notes;
    u32 keys, heads, padded_keys;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int WORDS = VALUE_KEYS / 4, TILES = PADDING / VALUE_KEYS;
static_assert(THREADS == WORDS * HEAD / RUN && THREADS >= PADDING);

extern "C" __global__ void __launch_bounds__(THREADS) attention_values(const Params p) {
    __shared__ float2 coding[HEAD];
    const u32 blocks = ceil_div(p.keys, PADDING), head = blockIdx.x % p.heads;
    const Token block(blockIdx.x / p.heads, blocks);
    const u32 word = threadIdx.x % WORDS, channel = threadIdx.x / WORDS * RUN, first_key = block.row * PADDING;
    const i64 matrix = block.item * p.heads + head, first = matrix * p.padded_keys + first_key;

    // A thread of the attention holds the scores of two neighbouring keys in every eight. The keys of a word
    // are chosen to match, so that its probabilities need no shuffle.
    Words<2 * IN::BYTES> packed[TILES][4];
    UNROLL for (int i = 0; i < TILES * 4; ++i) {
        const u32 key = first_key + i / 4 * VALUE_KEYS + word / 4 * 16 + i % 4 / 2 * 8 + word % 4 * 2 + i % 2;
        const u8* row = p.values.at(block.item, min(key, p.keys - 1), head);
        packed[i / 4][i % 4] = load_words<IN>(row + channel * IN::BYTES);
    }

    if (threadIdx.x < HEAD) {
        Range& range = p.ranges[matrix * HEAD + threadIdx.x];
        const float lowest = -from_ordered(range.lowest_negated);
        // One code is spare, so that zero can fall on a step: a sink's value is close to it. The floors are for
        // a channel that hardly varies.
        const float floor = larger(fabsf(lowest) / 4096, 1e-30f);
        const float step = larger(from_ordered(range.highest) / 254 - lowest / 254, floor), factor = 1.0f / step;
        const float zero = fmaf(lowest, factor, ROUNDER) - ROUNDER;
        coding[threadIdx.x] = make_float2(factor, ROUNDER - zero);
        if (block.row == 0) range.step = step, range.zero = zero;
    }
    if (threadIdx.x < PADDING && first_key + threadIdx.x >= p.keys) {
        p.key_notes[first + threadIdx.x] = make_float2(0.0f, __int_as_float(0xFF800000));
    }
    __syncthreads();

    UNROLL for (int tile = 0; tile < TILES; ++tile) {
        Run runs[4];
        UNROLL for (int i = 0; i < 4; ++i) runs[i] = IN::unpack(packed[tile][i]);
        UNROLL for (int i = 0; i < RUN; ++i) {
            const float2 own = coding[channel + i];
            const auto code = [&](int key) { return fmaf(runs[key][i], own.x, own.y); };
            // With the channels in this order, a thread of the attention ends up with whole runs of its result.
            const u32 row = channel / 32 * 32 + i / 2 * 8 + channel % 32 / RUN * 2 + i % 2;
            u8* const place = p.codes + (first + tile * VALUE_KEYS) * HEAD + swizzled<VALUE_KEYS>(row, 4 * word);
            *reinterpret_cast<u32*>(place) = low_bytes(code(0), code(1), code(2), code(3));
        }
    }
}
