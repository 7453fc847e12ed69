// Where a reader finds its bytes.
#pragma once
#include "elements.cuh"

// What a reader may give in place of a Run, so that a product can scale a sum and not each of its terms.
struct Scaled {
    Run codes;
    float scale;

    INLINE operator Run() const { return codes * scale; }
};

struct Shifted {
    Scaled scaled;
    float offset;

    INLINE operator Run() const { return scaled + offset; }
};

// Packed by readers.py. Each reader uses the fields that its format has.
struct Matrix {
    const u8* codes;
    const u8* block_scales;
    const float* row_scales;
    const float* column_scales;
    const float* codebook;
    const void* corrections;
    i64 row_bytes;
    int rows, columns;
    int row_scale_stride;  // 0 when one scale serves the whole matrix
    int blocks_in_row;     // of block_scales, padding included

    INLINE const u8* row(u32 index) const { return codes + index * row_bytes; }
    INLINE float row_scale(u32 index) const { return __ldg(row_scales + index * row_scale_stride); }
};
