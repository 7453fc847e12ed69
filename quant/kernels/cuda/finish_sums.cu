// The scale-and-bias step after cuBLAS's int8 matmul, for cards that our own matmuls do not serve.
#include "gemm.cuh"

struct Params {
    Problem problem;
    const u32* sums;  // [M, N] of int32
    void* out;        // [M, N] of OUT
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) finish_sums(const Params p) {
    const Problem& problem = p.problem;
    const u32 index = blockIdx.x * THREADS + threadIdx.x, runs_in_row = problem.n / RUN;
    const int row = index / runs_in_row, column = index % runs_in_row * RUN;
    if (row >= problem.m) return;

    const i64 position = static_cast<i64>(index) * RUN;
    Run run = load_run<F32>(p.sums, position);
    UNROLL for (int i = 0; i < RUN; ++i) {
        const float w_scale = problem.w_scale(column + i), bias = problem.bias_at(column + i);
        run[i] = __uint_as_float(finish_sum(__float_as_uint(run[i]), problem.x_scale(row), w_scale, bias));
    }
    store_run<OUT>(p.out, position, run);
}
