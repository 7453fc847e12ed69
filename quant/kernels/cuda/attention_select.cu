// Chooses the tiles of keys that each block of queries reads. A block's mean query is its probe. 64 probes take
// the place of the queries in the first product, which gives their mean and their largest logit in every tile.
#include "attention_mma.cuh"
#include "attention_sparse.cuh"

struct Params {
    const u8 *probes, *keys;
    const float *probe_scales, *query_means, *key_means;
    const float2* key_notes;
    u32* chosen;
    u64* kept;  // for each item, or null
    u32 blocks, padded_keys, heads, group, exact_blocks, first_dense, dense_blocks;
    float tau;
    u32 first_block;  // A long call is several launches.
};
static_assert(sizeof(Params) == PARAMS_BYTES && THREADS == 2 * BLOCK && THREADS >= HEAD);

constexpr int STAGES = 4;

// A warp's 16 probes, which stay in its registers.
struct Probes {
    u32 steps[HEAD / 32][1][4];

    INLINE Probes(const u8* codes_of_block) {
        const u32 row = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4, byte = threadIdx.x % 4 * 4;
        UNROLL for (int i = 0; i < HEAD / 8; ++i) {
            const u8* word = codes_of_block + swizzled<HEAD>(row + i % 2 * 8, i / 2 * 16 + byte);
            steps[i / 4][0][i % 4] = __ldg(reinterpret_cast<const u32*>(word));
        }
    }

    INLINE void score(u32 (&scores)[1][TILE_KEYS / 2], u32 keys) const {
        UNROLL for (int byte = 0; byte < HEAD; byte += 32) score_step(scores, steps[byte / 32], keys, byte);
    }
};

struct Keys {
    u8 codes[TILE_KEYS * HEAD];
    float2 notes[TILE_KEYS];

    INLINE void fetch_from(const u8* all_codes, const float2* all_notes, i64 first) const {
        const u32 own = threadIdx.x * CHUNK_BYTES;
        fetch<sizeof codes>(shared_address(codes) + own, all_codes + first * HEAD + own);
        fetch<sizeof notes>(shared_address(notes) + own, reinterpret_cast<const u8*>(all_notes + first) + own);
    }
};

// Sol's limit for a probe: its mean logit over the blocks, and tau deviations, with the channels taken as
// independent. The last block may be short, and is left out.
INLINE float limit_of(const Params& p, const float* probe, const float* key_means) {
    __shared__ float2 spread[HEAD];
    if (threadIdx.x < HEAD) {
        const u32 count = max(p.blocks - 1, 1);
        float sum = 0.0f, squares = 0.0f;
#pragma unroll 16
        for (u32 block = 0; block < count; ++block) {
            const float value = __ldg(key_means + block * HEAD + threadIdx.x);
            sum += value, squares = fmaf(value, value, squares);
        }
        const float mean = sum / count;
        spread[threadIdx.x] = make_float2(mean, fmaxf(squares / count - mean * mean, 0.0f));
    }
    __syncthreads();
    float mean = 0.0f, variance = 0.0f;
#pragma unroll 4
    for (int first = 0; first < HEAD; first += RUN) {
        const Run run = load_run<F32>(probe, first);
        UNROLL for (int i = 0; i < RUN; ++i) {
            mean = fmaf(run[i], spread[first + i].x, mean);
            variance = fmaf(run[i] * spread[first + i].y, run[i], variance);
        }
    }
    return fmaf(sqrtf(variance), p.tau, mean);
}

// A tile's logits, as the sum and the largest of a row. Even lanes get those of their upper row, and odd lanes
// those of their lower one.
INLINE float2 sum_and_peak(const u32 (&scores)[TILE_KEYS / 2], const float2* key_notes, const float (&scales)[2]) {
    float sums[2], peaks[2];
    UNROLL for (int i = 0; i < TILE_KEYS / 2; ++i) {
        const int h = i / 2 % 2;
        const float2 note = key_notes[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
        const float logit = fmaf(fmaf(__uint_as_float(scores[i]), note.x, -ROUNDER * note.x), scales[h], note.y);
        const bool is_first = i == 2 * h;
        sums[h] = is_first ? logit : sums[h] + logit, peaks[h] = is_first ? logit : fmaxf(peaks[h], logit);
    }
    const bool odd = threadIdx.x % 2;
    float sum = (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
    float peak = fmaxf(odd ? peaks[1] : peaks[0], __shfl_xor_sync(ALL_LANES, odd ? peaks[0] : peaks[1], 1));
    return make_float2(sum + __shfl_xor_sync(ALL_LANES, sum, 2), fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2)));
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_select(const Params p) {
    __shared__ __align__(128) Keys ring[STAGES];
    const u32 slots = ceil_div(p.blocks, BLOCK) * BLOCK, words = words_in_row(p.padded_keys);
    const i64 first_slot = (p.first_block + blockIdx.x) * BLOCK;
    const Token first(first_slot, slots);
    const i64 key_matrix = first.item / p.group;
    const auto fetch_tile = [&](u32 tile) {
        const i64 key = key_matrix * p.padded_keys + min(tile, p.blocks - 1) * TILE_KEYS;
        ring[tile % STAGES].fetch_from(p.keys, p.key_notes, key);
        commit_copies();
    };
    UNROLL for (int tile = 0; tile < STAGES - 1; ++tile) fetch_tile(tile);

    const u32 lane = threadIdx.x % WARP, upper = threadIdx.x / WARP * 16 + lane / 4, own = upper + lane % 2 * 8;
    const Probes probes(p.probes + first_slot * HEAD);
    const float scales[2] = {p.probe_scales[first_slot + upper], p.probe_scales[first_slot + upper + 8]};
    const float* probe = p.query_means + (first_slot + own) * HEAD;
    const float limit = limit_of(p, probe, p.key_means + key_matrix * slots * HEAD) * BLOCK;
    const u32 block = first.row + own;
    const u32 exact_blocks = block - p.first_dense < p.dense_blocks ? p.blocks : p.exact_blocks;
    const bool writes = lane % 4 < 2 && block < p.blocks;
    u32* const row = p.chosen + (static_cast<i64>(first.item) * p.blocks + block) * words;

    // Of the tiles that are left out: each one's peak above its number, the largest first. 0 is none.
    u64 strongest[EXTRA_BLOCKS] = {};
    u32 bits = 0, kept = 1;
#pragma unroll 1
    for (u32 tile = 0; tile < p.blocks - 1; ++tile) {
        await_copies<STAGES - 2>();
        const Keys& keys = ring[tile % STAGES];
        u32 scores[1][TILE_KEYS / 2];
        probes.score(scores, shared_address(keys.codes) + lane_in_keys(lane));
        fetch_tile(tile + STAGES - 1);
        const auto [sum, peak] = sum_and_peak(scores[0], keys.notes, scales);
        const bool is_exact = sum > limit || tile < exact_blocks || tile + 1 - block <= 2;
        u64 entry = is_exact ? 0 : static_cast<u64>(ordered(peak)) << 32 | ~tile;
        UNROLL for (u64& held : strongest) {
            const u64 lesser = min(held, entry);
            held = max(held, entry), entry = lesser;
        }
        bits |= static_cast<u32>(is_exact) << tile % 32, kept += is_exact;
        if (tile % 32 == 31) {
            if (writes) row[tile / 32] = bits;
            bits = 0;
        }
    }
    await_copies<0>();
    if (!writes) return;
    bits |= ~0u << (p.blocks - 1) % 32;
    for (u32 word = (p.blocks - 1) / 32; word < words; ++word, bits = ~0u) row[word] = bits;
    UNROLL for (const u64 entry : strongest) {
        const u32 tile = ~static_cast<u32>(entry);
        if (entry) row[tile / 32] |= 1u << tile % 32, ++kept;
    }
    if (p.kept) atomicAdd(p.kept + first.item / p.heads, static_cast<u64>(kept));
}
