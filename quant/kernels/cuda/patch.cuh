// How the element-wise kernels share out a matrix. A warp takes one strip of ROWS_PER_WARP rows, so that
// each thread has that many loads in flight.
#pragma once
#include "readers.cuh"

// One thread's runs, one above the other. Past an edge it repeats valid work, which keeps the loads free
// of branches and every lane present for a rotation.
template <class Reader>
struct Patch {
    u32 rows[ROWS_PER_WARP], column;
    bool inside;
    Run runs[ROWS_PER_WARP];

    INLINE explicit Patch(const Matrix& m) {
        const u32 warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
        const u32 strips = ceil_div(m.columns, STRIP);
        const u32 first_row = warp / strips * ROWS_PER_WARP;
        column = warp % strips * STRIP + threadIdx.x % WARP * RUN;
        inside = first_row < m.rows && column < m.columns;
        column = inside ? column : 0;
        UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
            rows[i] = min(first_row + i, m.rows - 1u);
            runs[i] = Reader::read(m, rows[i], column);
        }
    }
};
