// Writes what READER reads as a dense matrix of OUT: every decoder, and fp8 with a known scale.
//
// A warp takes one strip of ROWS_PER_WARP rows, so that each thread has that many loads in flight.
#include "readers.cuh"

struct Params {
    Matrix source;
    void* out;  // [rows, columns]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) convert(const Params p) {
    const Matrix& m = p.source;
    const u32 warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    const u32 strips = ceil_div(m.columns, STRIP);
    const u32 first_row = warp / strips * ROWS_PER_WARP;
    const u32 column = warp % strips * STRIP + threadIdx.x % WARP * RUN;
    const bool inside = first_row < m.rows && column < m.columns;

    // Past an edge a thread repeats valid work. That keeps the loads free of branches, and every lane
    // present for a rotation.
    const auto row = [&](int i) { return min(first_row + i, m.rows - 1u); };
    Run runs[ROWS_PER_WARP];
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) runs[i] = READER::fetch(m, row(i), inside ? column : 0);
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) runs[i] = READER::finish(m, row(i), inside ? column : 0, runs[i]);
    if (!inside) return;
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
        store_run<OUT, RAGGED_ROWS>(p.out, static_cast<i64>(row(i)) * m.columns + column, runs[i], m.columns - column);
    }
}
