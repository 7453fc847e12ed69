// How int8 attention keeps q, k and v. They are stored as the tensor cores read them from shared memory, so
// that a tile is fetched as one dense run of bytes. attention/twin.py has the arithmetic.
#pragma once
#include "rows.cuh"

// A float tensor [items, tokens, heads, HEAD] whose last axis is dense.
struct HeadRows {
    Rows rows;
    i64 head_bytes;

    INLINE const u8* at(u32 item, u32 token, u32 head) const { return rows.at(item, token) + head * head_bytes; }
};

// Queries and keys are [items, heads, padded tokens, HEAD]. Values are transposed in tiles of VALUE_KEYS:
// [items, heads, tiles, HEAD, VALUE_KEYS]. Tokens are padded to a multiple of PADDING.
constexpr int VALUE_KEYS = 64, PADDING = 128;

// Where a byte of a matrix lies, so that any 8 rows in a row fall in different banks. It is Hopper's swizzle.
template <u32 ROW_BYTES>
INLINE u32 swizzled(u32 row, u32 byte) {
    return row * ROW_BYTES + (byte ^ row * ROW_BYTES / 128 % (ROW_BYTES / 16) * 16);
}

// What the survey finds for each channel of each key head: [items, SURVEY_ROWS, key heads * HEAD] of IN.
enum { QUERY_CENTRE, KEY_CENTRE, QUERY_FACTOR, KEY_FACTOR, SURVEY_ROWS };

// For each channel of each key head. The bounds are in `ordered` form, so that atomics can gather them.
struct Range {
    u32 highest, lowest_negated;
    float step, zero;  // a value is (code + zero) * step
};

// Floats as unsigned numbers in the same order, with a NaN on top. 0 is below them all.
INLINE u32 ordered(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float from_ordered(u32 bits) { return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFFu : ~bits); }

// The low bytes of four floats that ROUNDER has been added to.
INLINE u32 low_bytes(float a, float b, float c, float d) {
    const u32 low = __byte_perm(__float_as_uint(a), __float_as_uint(b), 0x0040);
    return __byte_perm(low, __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x0040), 0x5410);
}

// Eight times a Hadamard rotation of each 64 channels. Every step pairs a bit of the register with a bit of the
// lane, and so takes one shuffle for two values.
INLINE void rotate(Run& run) {
    UNROLL for (int bit = 1; bit < RUN; bit *= 2) {
        UNROLL for (int i = 0; i < RUN; ++i) {
            if (i & bit) continue;
            const float half = run[i] + run[i + bit], sum = half + __shfl_xor_sync(ALL_LANES, half, bit);
            run[i] = fmaf(run[i], -2.0f, sum), run[i + bit] = fmaf(run[i + bit], -2.0f, sum);
        }
    }
}

struct Quantized {
    uint2 codes;
    float scale;
};

// Of a head's row, which neighbouring lanes hold in runs.
INLINE Quantized quantized(Run run) {
    const float peak = largest_among_lanes<HEAD / RUN>(largest_magnitude(run));
    const float scale = larger(peak * (1.0f / I8::LIMIT), 1e-30f), factor = __fdividef(1.0f, scale);
    UNROLL for (int i = 0; i < RUN; ++i) run[i] = fmaf(run[i], factor, ROUNDER);
    return {make_uint2(low_bytes(run[0], run[1], run[2], run[3]), low_bytes(run[4], run[5], run[6], run[7])), scale};
}
