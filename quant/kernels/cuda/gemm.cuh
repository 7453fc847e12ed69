// What the 8-bit matmuls share. Each computes, in f32 and with one rounding to OUT,
//
//   y = (x w^T) * (x_scales w_scales^T) + bias + hidden up^T
//
// for x [M, K] and w [N, K] of one byte an element, with K a multiple of 16 and N of 8. Given a
// `Residual`, the mma and wgmma kernels add that rounded y to it, as a pass of its own would.
#pragma once
#include "rows.cuh"

// Packed by gemm.py.
struct Problem {
    const float* x_scales;  // [M]
    const float* w_scales;  // [N], or one
    const void* bias;       // [N] of OUT, or null
    int m, n, k;
    int w_scale_stride;  // 0 when one scale serves the whole weight
    i64 rank;            // of the low-rank term: a multiple of 16, or 0

    // Indices past the edge are those of a partial tile, whose results are dropped.
    INLINE float x_scale(int row) const { return __ldg(x_scales + min(row, m - 1)); }
    INLINE float w_scale(int column) const { return __ldg(w_scales + min(column, n - 1) * w_scale_stride); }
    INLINE float bias_at(int column) const { return bias ? load_one<OUT>(bias, min(column, n - 1)) : 0.0f; }
};

// Turns a raw sum into the bits of its f32 result. Accumulators are kept as untyped words, so that the
// same registers can go on to gather the low-rank term in f32 after summing integers.
INLINE u32 finish_sum(u32 sum, float x_scale, float w_scale, float bias) {
    // Integer sums are exact, and rounding as the twin does keeps its bits. Sums of fp8 have lost them already.
    const float scale = x_scale * w_scale;
    if (INTEGER_SUMS) return __float_as_uint(static_cast<int>(sum) * scale + bias);
    return __float_as_uint(fmaf(__uint_as_float(sum), scale, bias));
}

constexpr int LINE_BYTES = 128;

INLINE void prefetch_to_l2(const u8* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

struct Tile {
    int row, column;
};

// Tiles go down a band of rows before they go right. Those in progress at one time then form a near
// square, which keeps their operands in L2.
INLINE Tile tile_at(int index, int tile_rows, int tile_columns) {
    constexpr int BAND = 8;
    const int band = index / (BAND * tile_columns), inside = index % (BAND * tile_columns);
    const int height = min(BAND, tile_rows - band * BAND);
    return {band * BAND + inside % height, inside / height};
}
