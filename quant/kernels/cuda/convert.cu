// Writes what READER reads as a dense matrix of OUT: every decoder, and fp8 with one scale.
#include "patch.cuh"

struct Params {
    Matrix source;
    void* out;  // [rows, columns]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) convert(const Params p) {
    const Patch<READER> patch(p.source);
    if (!patch.inside) return;
    const i64 columns = p.source.columns;
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
        const i64 index = patch.rows[i] * columns + patch.column;
        store_run<OUT, RAGGED_ROWS>(p.out, index, patch.runs[i], columns - patch.column);
    }
}
