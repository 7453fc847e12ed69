// Readers that rotate.
#pragma once
#include "matrix.cuh"

// ConvRot, in the twin's order: one radix-4 butterfly for each base-4 digit of the column,
//
//   out[i] = (x[i] + x[i ^ 1]) + (x[i ^ 2] - x[i ^ 3])
//
// The three low bits of a column pick a register and the next five a lane, so the whole warp must read
// one strip together.
template <class Inner, int GROUP>
struct Rotated {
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

    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        constexpr float NORM = GROUP == 4 ? 0.5f : GROUP == 16 ? 0.25f : GROUP == 64 ? 0.125f : 0.0625f;
        return butterflies<1>(Inner::read(m, row, column)) * NORM;
    }
};

// The same sums for a strip that eight lanes hold, each 32 neighbours of it.
INLINE void rotate_parts(Run (&runs)[4]) {
    const auto at = [&](int i) -> float& { return runs[i / RUN][i % RUN]; };
    UNROLL for (int stride = 1; stride < 16; stride *= 4) {
        UNROLL for (int i = 0; i < 32; ++i) {
            if (i & 3 * stride) continue;
            float &a = at(i), &b = at(i + stride), &c = at(i + 2 * stride), &d = at(i + 3 * stride);
            const float low = a + b, high = c + d, low_difference = a - b, high_difference = c - d;
            a = low + high_difference, b = low - high_difference;
            c = high + low_difference, d = high - low_difference;
        }
    }
    UNROLL for (int i = 0; i < 16; ++i) {
        const float sum = at(i) + at(i + 16), difference = __shfl_xor_sync(ALL_LANES, at(i) - at(i + 16), 1);
        at(i) = sum + difference, at(i + 16) = sum - difference;
    }
    UNROLL for (int i = 0; i < 32; ++i) {
        const float other = __shfl_xor_sync(ALL_LANES, at(i), 2);
        at(i) = ((at(i) + other) + __shfl_xor_sync(ALL_LANES, at(i) - other, 4)) * 0.0625f;
    }
}

// The same for int8 codes in groups of 256, which the float butterflies decode below memory speed. Sums of
// integers are exact in any order, and these fit in 16 bits, so two share each register and each shuffle.
template <class Inner>
struct RotatedIntegers {
    static INLINE Run read(const Matrix& m, u32 row, u32 column) {
        const Words<2> codes = Inner::integers(m, row, column);
        Run run;
        UNROLL for (int i = 0; i < 4; ++i) {
            // The first digit is a dot product with three ones and a minus one.
            const int signs = 0x01010101u | 0xFFu << 8 * (3 - i);
            const int upper = __dp4a(static_cast<int>(codes[1]), signs, 0);
            const int sum = __dp4a(static_cast<int>(codes[0]), signs, upper);
            const u32 difference = __shfl_xor_sync(ALL_LANES, sum - 2 * upper, 1);
            // Value i is sum + difference, and value i + 4 is sum - difference, 16 bits higher.
            u32 pair = sum * 0x10001u - difference * 0xFFFFu;
            UNROLL for (int lanes = 2; lanes < WARP; lanes *= 4) {
                const u32 other = __shfl_xor_sync(ALL_LANES, pair, lanes);
                pair += other + __shfl_xor_sync(ALL_LANES, pair - other, 2 * lanes);
            }
            pair += 0x80008000u;  // Both halves become positive, which undoes any borrow between them.
            UNROLL for (int half = 0; half < 2; ++half) {
                const float biased = __uint_as_float(__byte_perm(pair, 0x4B000000u, half ? 0x7432 : 0x7410));
                run[i + 4 * half] = fmaf(biased, 0.0625f, -(8388608.0f + 32768.0f) * 0.0625f);
            }
        }
        return run;
    }
};
