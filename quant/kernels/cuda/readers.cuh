// A reader turns stored bytes into runs of f32, at columns that are multiples of 8. Readers nest, and
// every kernel is compiled for the nest that a layer needs:
//
//   int8 ConvRot weight      Rotated<RowScaled<Elements<I8>>, 256>
//   its activations          Rotated<Elements<Bf16>, 256>
//
// The innermost one's `fetch` loads a run, and each outer one adds its step to `finish`. Kernels fetch all
// their runs before they finish any, since the compiler moves no load across a rotation's shuffles.
#pragma once
#include "elements.cuh"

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

struct Stored {
    static INLINE Run finish(const Matrix&, u32, u32, const Run& run) { return run; }
};

template <class Reader>
INLINE Run read(const Matrix& m, u32 row, u32 column) {
    return Reader::finish(m, row, column, Reader::fetch(m, row, column));
}

template <class T, bool RAGGED>
struct Elements : Stored {
    static INLINE Run fetch(const Matrix& m, u32 row, u32 column) {
        return load_run<T, RAGGED>(m.row(row), column, m.columns - column);
    }
};

INLINE u32 load_nibbles(const Matrix& m, u32 row, u32 column) {
    return __ldg(reinterpret_cast<const u32*>(m.row(row) + column / 2));
}

// Eight nibbles, even columns low, as a byte each.
INLINE Words<2> nibbles_to_bytes(u32 nibbles) {
    const u32 even = nibbles & 0x0F0F0F0Fu, odd = nibbles >> 4 & 0x0F0F0F0Fu;
    return {__byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362)};
}

struct Nvfp4 : Stored {
    static INLINE Run fetch(const Matrix& m, u32 row, u32 column) {
        const u32 nibbles = load_nibbles(m, row, column);
        const float block_scale = load_one<E4m3>(m.block_scales, swizzled_index(row, column / 16, m.blocks_in_row));
        Run run;
        UNROLL for (int i = 0; i < 4; ++i) {
            // With its magnitude at bits 9 to 11 of an fp16, a code reads as 2^-14 of its value.
            const u32 top = nibbles << (12 - 4 * i);
            const u32 halves = (top & 0x80008000u) | (top >> 3 & 0x0E000E00u);
            F16::unpack_pair(halves, run[i ^ 1], run[4 + (i ^ 1)]);  // Even columns are in the high nibble.
        }
        return run * (block_scale * m.row_scale(0) * 16384.0f);
    }
};

struct Mxfp8 : Stored {
    static INLINE Run fetch(const Matrix& m, u32 row, u32 column) {
        const u32 exponent = __ldg(m.block_scales + swizzled_index(row, column / 32, m.blocks_in_row));
        return load_run<E4m3>(m.row(row), column) * __uint_as_float(exponent << 23);
    }
};

// Two's-complement nibbles.
struct Int4 : Stored {
    static INLINE Run fetch(const Matrix& m, u32 row, u32 column) {
        return bytes_to_run(nibbles_to_bytes(load_nibbles(m, row, column) ^ 0x88888888u), 8);
    }
};

// W4A8 and W6A8 as the int8 codes that they stand for.
template <int BITS, int GROUP, class Scale, bool CODEBOOK>
struct Grouped : Stored {
    static_assert(GROUP % RUN == 0, "a run must lie in one group");

    static INLINE Run fetch(const Matrix& m, u32 row, u32 column) {
        const u32 nibbles = load_nibbles(m, row, column);
        const float scale = load_one<Scale>(m.block_scales, row * m.blocks_in_row + column / GROUP);
        Run run;
        if constexpr (CODEBOOK) {
            UNROLL for (int i = 0; i < RUN; ++i) run[i] = __ldg(m.codebook + (nibbles >> 4 * i & 15));
        } else {
            Words<2> codes = nibbles_to_bytes(nibbles);
            if constexpr (BITS == 6) {
                const u32 pairs = __ldg(reinterpret_cast<const u16*>(m.row(row) + m.columns / 2 + column / 4));
                UNROLL for (int half = 0; half < 2; ++half) {
                    // Each product copies two bit pairs, far enough apart not to carry, to bit 4 of their bytes.
                    const u32 four = pairs >> 8 * half;
                    codes[half] |= ((four & 0x33) * 0x10010u & 0x00300030u) | ((four & 0xCC) * 0x400400u & 0x30003000u);
                }
            }
            run = bytes_to_run(codes, 1 << (BITS - 1));
        }
        UNROLL for (int i = 0; i < RUN; ++i) {
            run[i] = (fminf(fmaxf(run[i] * scale, -I8::LIMIT), I8::LIMIT) + ROUNDER) - ROUNDER;
        }
        return run;
    }
};

template <class Inner>
struct RowScaled : Inner {
    static INLINE Run finish(const Matrix& m, u32 row, u32 column, const Run& run) {
        return Inner::finish(m, row, column, run) * m.row_scale(row);
    }
};

// Over the matrix's one scale, on the way to fp8. What overflows stays large, so that it saturates.
template <class Inner>
struct Divided : Inner {
    static INLINE Run finish(const Matrix& m, u32 row, u32 column, Run run) {
        run = Inner::finish(m, row, column, run);
        const Run quotients = divide(run, m.row_scale(0));
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = quotients[i] == quotients[i] ? quotients[i] : run[i];
        return run;
    }
};

// An asymmetric format's offset for each group. They are stored [groups, rows].
template <class Inner, int GROUP, class T>
struct Corrected : Inner {
    static INLINE Run finish(const Matrix& m, u32 row, u32 column, const Run& run) {
        return Inner::finish(m, row, column, run) + load_one<T>(m.corrections, column / GROUP * m.rows + row);
    }
};

template <class Inner, bool RAGGED>
struct ColumnScaled : Inner {
    static INLINE Run finish(const Matrix& m, u32 row, u32 column, Run run) {
        run = Inner::finish(m, row, column, run);
        const Run scales = load_run<F32, RAGGED>(m.column_scales, column, m.columns - column);
        UNROLL for (int i = 0; i < RUN; ++i) run[i] *= scales[i];
        return run;
    }
};

// ConvRot, in the twin's order: one radix-4 butterfly for each base-4 digit of the column,
//
//   out[i] = (x[i] + x[i ^ 1]) + (x[i ^ 2] - x[i ^ 3])
//
// The three low bits of a column pick a register and the next five a lane, so the whole warp must read
// one strip together.
template <class Inner, int GROUP>
struct Rotated : Inner {
    static_assert(GROUP == 4 || GROUP == 16 || GROUP == 64 || GROUP == 256, "a group must fit in a strip");

    template <int BIT>
    static INLINE float partner(const Run& run, int i) {
        if constexpr (BIT < RUN) return run[i ^ BIT];
        else return __shfl_xor_sync(ALL_LANES, run[i], BIT / RUN);
    }

    template <int STRIDE>
    static INLINE Run butterflies(Run run) {
        if constexpr (STRIDE == GROUP) {
            return run;
        } else {
            Run sums, differences;
            UNROLL for (int i = 0; i < RUN; ++i) {
                const float other = partner<STRIDE>(run, i);
                sums[i] = run[i] + other;
                differences[i] = run[i] - other;
            }
            UNROLL for (int i = 0; i < RUN; ++i) run[i] = sums[i] + partner<2 * STRIDE>(differences, i);
            return butterflies<4 * STRIDE>(run);
        }
    }

    static INLINE Run finish(const Matrix& m, u32 row, u32 column, const Run& run) {
        constexpr float NORM = GROUP == 4 ? 0.5f : GROUP == 16 ? 0.25f : GROUP == 64 ? 0.125f : 0.0625f;
        return butterflies<1>(Inner::finish(m, row, column, run)) * NORM;
    }
};

#include "gguf.cuh"
