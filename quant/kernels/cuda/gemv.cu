// y = x W^T + bias + hidden up^T for a few rows of x, in one pass over the packed weight. WEIGHT decodes
// in registers and x is never quantized.
//
// A block takes one row of x, and each of its warps ROWS_PER_WARP rows of W. Blocks that read the same
// rows of W are neighbours, so all but the first find them in L2.
#include "readers.cuh"

struct Params {
    Matrix weight;       // [N, K], read by WEIGHT
    Matrix input;        // [M, K], read by INPUT, which rotates it if the weight is stored rotated
    const void* bias;    // [N] of OUT, or null
    const void* hidden;  // [M, rank] of OUT
    const void* up;      // [N, rank] of OUT
    void* out;           // [M, N] of OUT
    i64 rank;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// Five blocks on each multiprocessor start a large layer in one wave. A short second one would wait on
// memory for as long as the first.
constexpr int RESIDENT_BLOCKS = __CUDA_ARCH__ >= 800 ? 5 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) gemv(const Params p) {
    // The row of x as f32. The two halves of each run lie in separate planes, to avoid bank conflicts.
    extern __shared__ float4 planes[];
    const u32 runs = p.weight.columns / RUN, lane = threadIdx.x % WARP;
    const u32 input_row = blockIdx.x % p.input.rows;
    const u32 warp = blockIdx.x / p.input.rows * (THREADS / WARP) + threadIdx.x / WARP;
    const auto row = [&](u32 i) { return min(warp * ROWS_PER_WARP + i, p.weight.rows - 1u); };

    for (u32 first = 0; first < runs; first += THREADS) {
        const u32 run = first + threadIdx.x;
        const Run x = INPUT::read(p.input, input_row, run < runs ? run * RUN : 0);
        if (run < runs) {
            planes[run] = make_float4(x[0], x[1], x[2], x[3]);
            planes[runs + run] = make_float4(x[4], x[5], x[6], x[7]);
        }
    }
    __syncthreads();

    float sums[ROWS_PER_WARP] = {};
#pragma unroll 1
    for (u32 run = lane; run < runs; run += WARP) {
        const float4 low = planes[run], high = planes[runs + run];
        const Run x = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
            const Run weights = WEIGHT::read(p.weight, row(i), run * RUN);
            UNROLL for (int j = 0; j < RUN; ++j) sums[i] = fmaf(weights[j], x[j], sums[i]);
        }
    }
    UNROLL for (int i = 0; i < ROWS_PER_WARP && SCALES_ROWS; ++i) sums[i] *= p.weight.row_scale(row(i));
#pragma unroll 1
    for (int j = lane; j < p.rank; j += WARP) {
        const float hidden = load_one<OUT>(p.hidden, input_row * p.rank + j);
        UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
            sums[i] = fmaf(load_one<OUT>(p.up, row(i) * p.rank + j), hidden, sums[i]);
        }
    }

    // Every lane ends with every sum, and lane i writes the i-th.
    Run result = {};
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
        UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
            sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], mask);
        }
        if (lane == i) result[0] = sums[i];
    }
    if (lane >= ROWS_PER_WARP || warp * ROWS_PER_WARP + lane >= p.weight.rows) return;
    if (p.bias) result[0] += load_one<OUT>(p.bias, row(lane));
    store_run<OUT, true>(p.out, static_cast<i64>(input_row) * p.weight.rows + row(lane), result, 1);
}
