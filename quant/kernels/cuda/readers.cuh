// A reader turns stored bytes into runs of f32: `static Run read(const Matrix&, u32 row, u32 column)`,
// with `column` a multiple of 8. It may give what converts to a Run.
// Readers nest, and every kernel is compiled for the nest that a layer needs:
//
//   int8 weight        RowScaled<Elements<I8>>
//   ConvRot input      Rotated<Elements<Bf16>, 256>
//
// None branches on the data, so the compiler can start the loads of several runs together. Those of the
// integer formats also have `integers`, which gives the same run as eight int8.
#pragma once
#include "gguf.cuh"
#include "matrix.cuh"
#include "rotation.cuh"

template <class T, bool RAGGED>
struct Elements {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return load_run<T, RAGGED>(m.row(row), column, m.columns - column);
    }
    static INLINE Words<2> integers(const Matrix& m, u32 row, u32 column) {
        static_assert(T::BYTES == 1 && !RAGGED);
        return load_bytes<8>(m.row(row) + column);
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

struct Nvfp4 {
    static INLINE Scaled read(const Matrix& m, u32 row, u32 column) {
        const u32 nibbles = load_nibbles(m, row, column);
        const float block_scale =
            load_one<E4m3>(m.block_scales, swizzled_index(row, column / 16, m.blocks_in_row));
        Run run;
        UNROLL for (int i = 0; i < 4; ++i) {
            // With its magnitude at bits 9 to 11 of an fp16, a code reads as 2^-14 of its value.
            const u32 top = nibbles << (12 - 4 * i);
            const u32 halves = (top & 0x80008000u) | (top >> 3 & 0x0E000E00u);
            F16::unpack_pair(halves, run[i ^ 1], run[4 + (i ^ 1)]);  // Even columns are in the high nibble.
        }
        return {run, block_scale * m.row_scale(0) * 16384.0f};
    }
};

struct Mxfp8 {
    static INLINE Scaled read(const Matrix& m, u32 row, u32 column) {
        const u32 exponent = __ldg(m.block_scales + swizzled_index(row, column / 32, m.blocks_in_row));
        return {load_run<E4m3>(m.row(row), column), __uint_as_float(exponent << 23)};
    }
};

// Two's-complement nibbles.
struct Int4 {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return bytes_to_run(nibbles_to_bytes(load_nibbles(m, row, column) ^ 0x88888888u), 8);
    }
    static INLINE Words<2> integers(const Matrix& m, u32 row, u32 column) {
        const Words<2> codes = nibbles_to_bytes(load_nibbles(m, row, column));
        // The product copies each sign bit into the four bits above it.
        return {codes[0] | (codes[0] & 0x08080808u) * 30, codes[1] | (codes[1] & 0x08080808u) * 30};
    }
};

// One code for each value, and a scale for each tile of ROWS by COLUMNS.
template <class T, int ROWS, int COLUMNS, class Scale>
struct Tiled {
    static_assert(COLUMNS % RUN == 0, "a run must lie in one tile");

    static INLINE Scaled read(const Matrix& m, u32 row, u32 column) {
        const float scale = load_one<Scale>(m.block_scales, row / ROWS * m.blocks_in_row + column / COLUMNS);
        return {load_run<T>(m.row(row), column), scale};
    }
};

// Eight bit pairs, as a byte each. Each product moves two pairs to bit 4 of their bytes, and nothing carries.
INLINE Words<2> pairs_to_high_nibbles(u32 pairs) {
    const auto spread = [](u32 four) {
        return ((four & 0x33) * 0x10010u & 0x00300030u) | ((four & 0xCC) * 0x400400u & 0x30003000u);
    };
    return {spread(pairs), spread(pairs >> 8)};
}

// W3A8 to W6A8 as the int8 codes that they stand for.
template <int BITS, int GROUP, class Scale, bool CODEBOOK>
struct Grouped {
    static_assert(GROUP % RUN == 0, "a run must lie in one group");

    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return unrounded(m, row, column) + ROUNDER + -ROUNDER;
    }
    static INLINE Words<2> integers(const Matrix& m, u32 row, u32 column) {
        return I8::pack(unrounded(m, row, column));
    }

    // A byte for each code. A row is a plane of low bits, then a plane of the others.
    static INLINE Words<2> codes(const Matrix& m, u32 row, u32 column) {
        const u8* top = m.row(row) + m.columns / (BITS == 3 ? 4 : 2);
        if constexpr (BITS == 3) {
            const Words<2> low =
                pairs_to_high_nibbles(__ldg(reinterpret_cast<const u16*>(m.row(row) + column / 4)));
            return with_high_bits({low[0] >> 4, low[1] >> 4}, bits_to_bytes(__ldg(top + column / 8)), 2);
        } else {
            const Words<2> low = nibbles_to_bytes(load_nibbles(m, row, column));
            if constexpr (BITS == 5) return with_high_bits(low, bits_to_bytes(__ldg(top + column / 8)), 4);
            if constexpr (BITS == 6) {
                const u32 pairs = __ldg(reinterpret_cast<const u16*>(top + column / 4));
                return with_high_bits(low, pairs_to_high_nibbles(pairs), 0);
            }
            return low;
        }
    }

    static INLINE Run unrounded(const Matrix& m, u32 row, u32 column) {
        const float scale = load_one<Scale>(m.block_scales, row * m.blocks_in_row + column / GROUP);
        Run run;
        if constexpr (CODEBOOK && BITS == 4) {
            const u32 nibbles = load_nibbles(m, row, column);
            UNROLL for (int i = 0; i < RUN; ++i) run[i] = __ldg(m.codebook + (nibbles >> 4 * i & 15));
        } else if constexpr (CODEBOOK) {
            const Words<2> bytes = codes(m, row, column);
            UNROLL for (int i = 0; i < RUN; ++i) run[i] = __ldg(m.codebook + (bytes[i / 4] >> i % 4 * 8 & 255));
        } else {
            run = bytes_to_run(codes(m, row, column), 1 << (BITS - 1));
        }
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = clamp_magnitude(run[i] * scale, I8::LIMIT);
        return run;
    }
};

template <class Inner>
struct RowScaled {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return Inner::read(m, row, column) * m.row_scale(row);
    }
};

// Over the matrix's one scale, on the way to fp8. What overflows stays large, so that it saturates.
template <class Inner>
struct Divided {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        Run run = Inner::read(m, row, column);
        const Run quotients = divide(run, m.row_scale(0));
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = quotients[i] == quotients[i] ? quotients[i] : run[i];
        return run;
    }
};

// An asymmetric format's offset for each group. They are stored [groups, rows].
template <class Inner, int GROUP, class T>
struct Corrected {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return Inner::read(m, row, column) + load_one<T>(m.corrections, column / GROUP * m.rows + row);
    }
};

// Over the column scales, for the down projection of an input that was multiplied by them.
template <class Inner>
struct ColumnDivided {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        Run run = Inner::read(m, row, column);
        const Run scales = load_run<F32>(m.column_scales, column);
        UNROLL for (int i = 0; i < RUN; ++i) run[i] /= scales[i];
        return run;
    }
};

// Times column scales that are woven for threads which each take a part of 32 neighbours:
//
//   [warp][eight fours of a part][lane][4]
//
// In their own order, each of a warp's loads would touch 32 lines of the cache instead of four.
template <class Inner>
struct Balanced {
    static INLINE Run times(Run run, const Matrix& m, u32 part, u32 at) {
        const float4* fours = reinterpret_cast<const float4*>(m.column_scales) + part / WARP * WARP * 7 + part;
        UNROLL for (int i = 0; i < RUN; i += 4) {
            const float4 scales = __ldg(fours + (at + i) / 4 * WARP);
            run[i] *= scales.x, run[i + 1] *= scales.y, run[i + 2] *= scales.z, run[i + 3] *= scales.w;
        }
        return run;
    }
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        return times(Inner::read(m, row, column), m, column / PART, column % PART);
    }
    static INLINE Run read_in_part(const Matrix& m, u32 row, u32 part, u32 at) {
        return times(Inner::read(m, row, part * PART + at), m, part, at);
    }
};

template <class Inner, bool RAGGED>
struct ColumnScaled {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        Run run = Inner::read(m, row, column);
        const Run scales = load_run<F32, RAGGED>(m.column_scales, column, m.columns - column);
        UNROLL for (int i = 0; i < RUN; ++i) run[i] *= scales[i];
        return run;
    }
};
