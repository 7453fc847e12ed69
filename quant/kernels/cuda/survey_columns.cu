// Each column's sum of magnitudes and sum of squares, for each band of BAND rows. The caller adds up the
// bands, so that the order of the terms depends on the shape alone. The twin is in balance.py.
//
// A warp takes one strip of one band.
#include "readers.cuh"

struct Params {
    Matrix source;  // with whole runs in a row
    float* sums;    // [bands, 2, columns]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) survey_columns(const Params p) {
    const Matrix& m = p.source;
    const u32 warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, strips = ceil_div(m.columns, STRIP);
    const u32 band = warp / strips, column = warp % strips * STRIP + threadIdx.x % WARP * RUN;
    if (band * BAND >= m.rows || column >= m.columns) return;

    Run magnitudes = {}, squares = {};
    const u32 stop = min((band + 1) * BAND, m.rows);
#pragma unroll 4
    for (u32 row = band * BAND; row < stop; ++row) {
        const Run run = READER::read(m, row, column);
        UNROLL for (int i = 0; i < RUN; ++i) {
            magnitudes[i] += fabsf(run[i]);
            squares[i] = fmaf(run[i], run[i], squares[i]);
        }
    }
    const i64 place = static_cast<i64>(2 * band) * m.columns + column;
    store_run<F32>(p.sums, place, magnitudes);
    store_run<F32>(p.sums, place + m.columns, squares);
}
