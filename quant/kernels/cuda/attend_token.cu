// One new token's attention over a cache, whose length is read on the device so that a graph can replay it.
// The twin is in attention/token.py.
//
// A block takes a GROUP of the queries that share a head of keys, and every SPLITS-th tile of those. The last
// block of a group to finish joins the splits in their order, so the bits depend on the tokens alone.
#include "elements.cuh"

struct Heads {
    u8* start;
    i64 item_bytes, head_bytes, token_bytes;

    INLINE u8* at(u32 item, u32 head, u32 token = 0) const {
        return start + item * item_bytes + head * head_bytes + token * token_bytes;
    }
};

struct Params {
    Heads q, keys, values;
    Heads new_key, new_value;  // null if the cache has them already
    const int* lengths;        // [items], with the new token
    const u8* mask;            // [items, capacity], or null
    float* parts;              // [items, groups, SPLITS, PART]
    u32* finished;             // [items, groups]: zero before and after
    void* out;                 // [items, heads, HEAD]
    int groups, groups_a_head, capacity, window;
    float to_logits;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int THREADS = 256, TILE = 64, LANES_A_KEY = THREADS / TILE;
// For the values, a thread takes two columns, and each team of threads a run of the tile's keys.
constexpr int TEAMS = THREADS / (HEAD / 2), TEAM_KEYS = TILE / TEAMS;
// A split's sums, then each query's largest logit, then its total weight.
constexpr int PEAKS = GROUP * HEAD, TOTALS = PEAKS + GROUP, PART = TOTALS + GROUP;
constexpr float LOWEST = -1e30f;

struct alignas(2 * IN::BYTES) Pair {
    u32 words[IN::BYTES / 2];

    template <class Type>
    INLINE void unpack(float& low, float& high) const {
        if constexpr (Type::BYTES == 4) {
            low = __uint_as_float(words[0]), high = __uint_as_float(words[IN::BYTES / 2 - 1]);
        } else {
            Type::unpack_pair(words[0], low, high);
        }
    }
};

INLINE float largest_of_warp(float value) {
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, mask));
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) attend_token(const Params p) {
    const u32 split = blockIdx.x % SPLITS, unit = blockIdx.x / SPLITS, lane = threadIdx.x % WARP;
    const u32 item = unit / p.groups, group = unit % p.groups, head = group / p.groups_a_head;
    const int stop = min(p.lengths[item], p.capacity), first = max(stop - p.window, 0);
    const int splits = min(ceil_div(stop - first, TILE), SPLITS);
    if (split >= splits) return;

    // The queries, and in the end each team's sums.
    __shared__ alignas(16) float room[TEAMS * GROUP * HEAD];
    __shared__ alignas(16) float weights[GROUP][TILE];
    __shared__ float peaks[GROUP], totals[GROUP], fades[GROUP], shares[GROUP][SPLITS];
    __shared__ bool is_last;
    for (u32 i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
        room[i] = load_one<IN>(p.q.at(item, group * GROUP + i / HEAD), i % HEAD) * p.to_logits;
    }
    if (threadIdx.x < GROUP) peaks[threadIdx.x] = LOWEST, totals[threadIdx.x] = 0.0f;

    // The new token is read where it lies, since its copy in the cache may not have arrived.
    const auto row = [&](const Heads& cache, const Heads& fresh, int token) {
        const bool is_new = fresh.start && token >= stop - 1;
        return is_new ? fresh.at(item, head) : cache.at(item, head, min(token, stop - 1));
    };
    const u32 team = threadIdx.x / (HEAD / 2), pair = threadIdx.x % (HEAD / 2);
    if (split == 0 && team == 0 && group % p.groups_a_head == 0 && p.new_key.start) {
        const auto append = [&](const Heads& cache, const Heads& fresh) {
            reinterpret_cast<Pair*>(cache.at(item, head, stop - 1))[pair] =
                reinterpret_cast<const Pair*>(fresh.at(item, head))[pair];
        };
        append(p.keys, p.new_key);
        append(p.values, p.new_value);
    }

    float sums[GROUP][2] = {};
    for (int start = first + split * TILE; start < stop; start += SPLITS * TILE) {
        Pair values[TEAM_KEYS];
        UNROLL for (int i = 0; i < TEAM_KEYS; ++i) {
            const u8* value = row(p.values, p.new_value, start + team * TEAM_KEYS + i);
            values[i] = reinterpret_cast<const Pair*>(value)[pair];
        }
        const int token = start + threadIdx.x / LANES_A_KEY;
        const bool counts = token < stop && (!p.mask || p.mask[i64{item} * p.capacity + token]);
        const u8* key = row(p.keys, p.new_key, token);
        __syncthreads();

        float logits[GROUP] = {};
#pragma unroll 8
        for (int step = 0; step < HEAD; step += LANES_A_KEY * RUN) {
            const u32 column = step + threadIdx.x % LANES_A_KEY * RUN;
            const Run run = load_run<IN>(key, column);
            UNROLL for (int g = 0; g < GROUP; ++g) {
                const float4* q = reinterpret_cast<const float4*>(room + g * HEAD + column);
                const Run query = {q[0].x, q[0].y, q[0].z, q[0].w, q[1].x, q[1].y, q[1].z, q[1].w};
                UNROLL for (int i = 0; i < RUN; ++i) logits[g] = fmaf(run[i], query[i], logits[g]);
            }
        }
        UNROLL for (int g = 0; g < GROUP; ++g) {
            UNROLL for (int mask = 1; mask < LANES_A_KEY; mask *= 2) {
                logits[g] += __shfl_xor_sync(ALL_LANES, logits[g], mask);
            }
            // Far enough below LOWEST to weigh nothing in a tile that is masked throughout.
            if (threadIdx.x % LANES_A_KEY == 0) weights[g][token - start] = counts ? logits[g] : 2 * LOWEST;
        }
        __syncthreads();

        for (u32 g = threadIdx.x / WARP; g < GROUP; g += THREADS / WARP) {
            const float low = weights[g][lane], high = weights[g][lane + WARP], before = peaks[g];
            const float peak = largest_of_warp(fmaxf(fmaxf(low, high), before));
            weights[g][lane] = exp2f(low - peak), weights[g][lane + WARP] = exp2f(high - peak);
            float total = weights[g][lane] + weights[g][lane + WARP];
            UNROLL for (int mask = 1; mask < WARP; mask *= 2) total += __shfl_xor_sync(ALL_LANES, total, mask);
            __syncwarp();
            if (lane == 0) {
                fades[g] = exp2f(before - peak), peaks[g] = peak;
                totals[g] = fmaf(totals[g], fades[g], total);
            }
        }
        __syncthreads();

        UNROLL for (int g = 0; g < GROUP; ++g) sums[g][0] *= fades[g], sums[g][1] *= fades[g];
        UNROLL for (int i = 0; i < TEAM_KEYS; ++i) {
            float low, high;
            values[i].unpack<IN>(low, high);
            UNROLL for (int g = 0; g < GROUP; ++g) {
                const float weight = weights[g][team * TEAM_KEYS + i];
                sums[g][0] = fmaf(weight, low, sums[g][0]), sums[g][1] = fmaf(weight, high, sums[g][1]);
            }
        }
    }

    UNROLL for (int g = 0; g < GROUP; ++g) {
        reinterpret_cast<float2*>(room + (team * GROUP + g) * HEAD)[pair] = make_float2(sums[g][0], sums[g][1]);
    }
    __syncthreads();
    float* const parts = p.parts + i64{unit} * SPLITS * PART;
    for (u32 i = threadIdx.x; i < GROUP * HEAD; i += THREADS) {
        float sum = 0.0f;
        UNROLL for (int each = 0; each < TEAMS; ++each) sum += room[each * GROUP * HEAD + i];
        parts[split * PART + i] = sum;
    }
    if (threadIdx.x < GROUP) {
        parts[split * PART + PEAKS + threadIdx.x] = peaks[threadIdx.x];
        parts[split * PART + TOTALS + threadIdx.x] = totals[threadIdx.x];
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(p.finished + unit, splits - 1) == splits - 1;
    __syncthreads();
    if (!is_last) return;
    __threadfence();

    static_assert(SPLITS <= WARP);
    for (u32 g = threadIdx.x / WARP; g < GROUP; g += THREADS / WARP) {
        const float own = lane < splits ? __ldcg(parts + lane * PART + PEAKS + g) : LOWEST;
        float total = lane < splits ? __ldcg(parts + lane * PART + TOTALS + g) : 0.0f, peak = own;
        peak = largest_of_warp(peak);
        total *= exp2f(own - peak);
        UNROLL for (int mask = 1; mask < WARP; mask *= 2) total += __shfl_xor_sync(ALL_LANES, total, mask);
        if (lane < SPLITS) shares[g][lane] = exp2f(own - peak) / total;
    }
    __syncthreads();
    for (u32 i = 2 * threadIdx.x; i < GROUP * HEAD; i += 2 * THREADS) {
        Run result = {};
        UNROLL for (int each = 0; each < SPLITS; ++each) {
            // A split that does not exist has no share, and reads the last one again.
            const float* own = parts + min(each, splits - 1) * PART;
            const float2 part = __ldcg(reinterpret_cast<const float2*>(own + i));
            const float share = each < splits ? shares[i / HEAD][each] : 0.0f;
            result[0] = fmaf(part.x, share, result[0]), result[1] = fmaf(part.y, share, result[1]);
        }
        store_run<IN, true>(p.out, i64{unit} * GROUP * HEAD + i, result, 2);
    }
}
