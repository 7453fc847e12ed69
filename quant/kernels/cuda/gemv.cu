// y = x W^T + bias + hidden up^T for a few rows of x, in one pass over the packed weight. WEIGHT decodes
// in registers and x is never quantized. One launch serves up to LAYERS layers.
//
// A block takes BLOCK_ROWS rows of W and TOKENS rows of x, and its threads share out the columns. So a narrow
// layer still has thousands of loads under way. Blocks that read the same rows of W are neighbours, and all
// but the first find them in L2. The order of a sum depends on the format and the shapes alone.
#include "readers.cuh"

struct Layer {
    Matrix weight;       // [N, K], read by WEIGHT
    Matrix input;        // [M, K], read by INPUT, which rotates it if the weight is stored rotated
    const void* bias;    // [N] of OUT, or null
    const void* hidden;  // [M, rank] of OUT
    const void* up;      // [N, rank] of OUT
    void* out;           // [M, N] of OUT
    u32 rank, blocks;
};
struct Params {
    Layer layers[LAYERS];
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int SUMS = BLOCK_ROWS * TOKENS;

// A thread takes SPAN neighbouring columns. With a whole part of a GGUF block, it loads each byte and unpacks
// each scale once, where four threads with a run each would do so again.
template <class Reader>
INLINE auto read_in_span(const Matrix& m, u32 row, u32 span, u32 at) {
    if constexpr (SPAN == PART) return Reader::read_in_part(m, row, span, at);
    else return Reader::read(m, row, span * RUN);
}

INLINE float add_dot(float sum, const Run& weights, const Run& x, float) {
    UNROLL for (int i = 0; i < RUN; ++i) sum = fmaf(weights[i], x[i], sum);
    return sum;
}
// Four bits come faster than they can be scaled one by one, so a run's scale waits for its sum.
INLINE float add_dot(float sum, const Scaled& weights, const Run& x, float) {
    return fmaf(add_dot(0.0f, weights.codes, x, 0.0f), weights.scale, sum);
}
INLINE float add_dot(float sum, const Shifted& weights, const Run& x, float sum_of_x) {
    return add_dot(fmaf(weights.offset, sum_of_x, sum), weights.scaled, x, 0.0f);
}

// Each round gives half of a lane's sums to its partner. Sum i ends in the lanes from i * WARP / SUMS on.
INLINE float sum_over_lanes(float (&sums)[SUMS]) {
    UNROLL for (int round = 0; round < 5; ++round) {
        const int mask = WARP / 2 >> round, half = SUMS / 2 >> round;
        const bool is_upper = threadIdx.x & mask;
        if (half == 0) sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], mask);
        UNROLL for (int i = 0; i < half; ++i) {
            const float low = sums[i], high = sums[i + half];
            sums[i] = (is_upper ? high : low) + __shfl_xor_sync(ALL_LANES, is_upper ? low : high, mask);
        }
    }
    return sums[0];
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, RESIDENT_BLOCKS)
    gemv(const __grid_constant__ Params params) {
    u32 block = blockIdx.x, which = 0;
    while (block >= params.layers[which].blocks) block -= params.layers[which++].blocks;
    const Layer& p = params.layers[which];
    const Matrix weight = p.weight, input = p.input;
    const u32 groups = ceil_div(input.rows, TOKENS);
    const u32 first_row = block / groups * BLOCK_ROWS, first_token = block % groups * TOKENS;

    // Past an edge, a thread repeats valid work. A rotation needs every lane, and no load waits for a branch.
    float sums[SUMS] = {};
#pragma unroll 1
    for (u32 first = 0; first < weight.columns / SPAN; first += blockDim.x) {
        const bool is_inside = first + threadIdx.x < weight.columns / SPAN;
        const u32 span = is_inside ? first + threadIdx.x : 0;
        float added[SUMS];
        UNROLL for (int i = 0; i < SUMS; ++i) added[i] = sums[i];
        UNROLL for (u32 at = 0; at < SPAN; at += RUN) {
            decltype(read_in_span<WEIGHT>(weight, 0, 0, 0)) weights[BLOCK_ROWS];
            UNROLL for (int r = 0; r < BLOCK_ROWS; ++r) {
                weights[r] = read_in_span<WEIGHT>(weight, min(first_row + r, weight.rows - 1u), span, at);
            }
            Run x[TOKENS];
            float sums_of_x[TOKENS] = {};
            UNROLL for (int t = 0; t < TOKENS; ++t) {
                x[t] = INPUT::read(input, min(first_token + t, input.rows - 1u), span * SPAN + at);
                UNROLL for (int i = 0; i < RUN; ++i) sums_of_x[t] += x[t][i];
            }
            UNROLL for (int i = 0; i < SUMS; ++i) {
                added[i] = add_dot(added[i], weights[i / TOKENS], x[i % TOKENS], sums_of_x[i % TOKENS]);
            }
        }
        UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = is_inside ? added[i] : sums[i];
    }

    __shared__ float of_warps[MOST_THREADS / WARP][SUMS];
    const float own = sum_over_lanes(sums);
    if (threadIdx.x % (WARP / SUMS) == 0) of_warps[threadIdx.x / WARP][threadIdx.x % WARP * SUMS / WARP] = own;
    __syncthreads();
    const u32 row = first_row + threadIdx.x / TOKENS, token = first_token + threadIdx.x % TOKENS;
    if (threadIdx.x >= SUMS || row >= weight.rows || token >= input.rows) return;

    Run result = {};
    for (u32 warp = 0; warp < blockDim.x / WARP; ++warp) result[0] += of_warps[warp][threadIdx.x];
    if (SCALES_ROWS) result[0] *= weight.row_scale(row);
#pragma unroll 2
    for (u32 j = 0; j < p.rank; j += RUN) {
        const Run up = load_run<OUT>(p.up, i64{row} * p.rank + j);
        result[0] = add_dot(result[0], up, load_run<OUT>(p.hidden, token * p.rank + j), 0.0f);
    }
    if (p.bias) result[0] += load_one<OUT>(p.bias, row);
    store_run<OUT, true>(p.out, i64{token} * weight.rows + row, result, 1);
}
