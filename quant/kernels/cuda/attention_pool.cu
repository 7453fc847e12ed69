// Pools each 64 queries, keys and values of sparse attention into one, from their codes. HEAD / RUN lanes take
// such a block. The grid's first part has the queries, and its second the keys with their values.
#include "attention_codes.cuh"

struct Params {
    const u8* queries;
    const float* query_scales;
    u8 *keys, *values;
    float2* key_notes;
    const void* survey;
    // For each matrix and block, with the blocks padded to whole tiles. The means have the model's channels.
    u8* probes;
    float *probe_scales, *query_means, *key_means;
    u32 tokens, padded_tokens, padded_keys, key_heads, group, query_matrices;
    float to_logits;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int BLOCK = VALUE_KEYS, LANES = HEAD / RUN, SLOTS = THREADS / LANES;
static_assert(BLOCK % SLOTS == 0);

INLINE u32 first_channel() { return threadIdx.x % LANES * RUN; }

// `scales` has STRIDE floats for each row.
template <int STRIDE>
INLINE Run mean_of_rows(const u8* codes, const float* scales, u32 rows) {
    Run sum = {};
#pragma unroll 8
    for (u32 row = 0; row < rows; ++row) {
        const Run run = load_run<I8>(codes, swizzled<HEAD>(row, first_channel()));
        const float scale = scales[STRIDE * row];
        UNROLL for (int i = 0; i < RUN; ++i) sum[i] = fmaf(run[i], scale, sum[i]);
    }
    return sum * (1.0f / rows);
}

INLINE Run unrotated(Run run) {
    rotate(run);
    return run * 0.125f;
}

INLINE void pool_queries(const Params& p, u32 matrix, u32 block, u32 rows, i64 slot) {
    const i64 first = static_cast<i64>(matrix) * p.padded_tokens + block * BLOCK;
    Run mean = mean_of_rows<1>(p.queries + first * HEAD, p.query_scales + first, rows);
    __syncwarp();
    const auto [codes, scale] = quantized(mean);
    const u32 in_tile = slot % BLOCK;
    *reinterpret_cast<uint2*>(p.probes + (slot - in_tile) * HEAD + swizzled<HEAD>(in_tile, first_channel())) = codes;
    p.probe_scales[slot] = scale;

    const Token key_head(matrix / p.group, p.key_heads);
    const auto surveyed = [&](int row) {
        const u32 head = (key_head.item * SURVEY_ROWS + row) * p.key_heads + key_head.row;
        return load_run<IN>(p.survey, head * HEAD + first_channel());
    };
    const Run centre = scaled<false>(surveyed(QUERY_CENTRE), surveyed(QUERY_FACTOR));
    mean = unrotated(mean);
    UNROLL for (int i = 0; i < RUN; ++i) mean[i] = fmaf(centre[i], p.to_logits, mean[i]);
    store_run<F32>(p.query_means, slot * HEAD + first_channel(), mean);
}

// `first` is the block's first key, and `pooled` the place of the key that stands for it.
INLINE void pool_keys(const Params& p, i64 first, i64 pooled, i64 slot) {
    const Run mean = mean_of_rows<2>(p.keys + first * HEAD, &p.key_notes[first].x, BLOCK);
    float bias = 0.0f;
    UNROLL for (int key = 0; key < BLOCK; key += LANES) bias += p.key_notes[first + key + threadIdx.x % LANES].y;
    // It weighs as much as its 64 keys.
    bias = fmaf(sum_among_lanes<LANES>(bias), 1.0f / BLOCK, 6.0f);
    const auto [codes, scale] = quantized(mean);
    const u32 in_tile = pooled % BLOCK;
    *reinterpret_cast<uint2*>(p.keys + (pooled - in_tile) * HEAD + swizzled<HEAD>(in_tile, first_channel())) = codes;
    p.key_notes[pooled] = make_float2(scale, bias);
    store_run<F32>(p.key_means, slot * HEAD + first_channel(), unrotated(mean));
}

// A channel's 64 codes are four chunks, in an order that does not matter to their sum.
INLINE void pool_values(const Params& p, i64 first, i64 pooled) {
    const u32 key = pooled % BLOCK, byte = key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2;
#pragma unroll 8
    for (u32 chunk = threadIdx.x % LANES; chunk < 4 * HEAD; chunk += LANES) {
        const uint4 codes = reinterpret_cast<const uint4*>(p.values + first * HEAD)[chunk];
        const u32 ones = 0x01010101u;
        u32 sum = __dp4a(codes.x, ones, __dp4a(codes.y, ones, __dp4a(codes.z, ones, __dp4a(codes.w, ones, 0u))));
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        u8* const place = p.values + (pooled - key) * HEAD + swizzled<VALUE_KEYS>(chunk / 4, byte);
        if (chunk % 4 == 0) *place = __float2uint_rn(sum * (1.0f / BLOCK));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_pool(const Params p) {
    const u32 blocks = ceil_div(p.tokens, BLOCK), slots = ceil_div(blocks, BLOCK) * BLOCK;
    const Token own(blockIdx.x * SLOTS + threadIdx.x / LANES, slots);
    // Slots past the end repeat the last block. What they get is never used, as that block is always exact.
    const u32 block = min(own.row, blocks - 1);
    if (own.item < p.query_matrices) {
        const i64 slot = static_cast<i64>(own.item) * slots + own.row;
        return pool_queries(p, own.item, block, min(BLOCK, p.tokens - block * BLOCK), slot);
    }
    const i64 matrix = own.item - p.query_matrices;
    const i64 first = matrix * p.padded_keys + block * BLOCK, pooled = matrix * p.padded_keys + blocks * BLOCK + own.row;
    pool_keys(p, first, pooled, matrix * slots + own.row);
    pool_values(p, first, pooled);
}
