// What every kernel shares. No toolkit header is included, since users have NVRTC and nothing else.
//
// The compiler is told not to fuse multiplies with adds, so that each f32 step rounds as its torch twin
// does. ARCH is the card's generation (86 for sm_86); tests lower it to run an older card's code.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2_E = 1.4426950409f;

// Each thread works on a run of 8 neighbours in a row: 16 bytes of bf16, the widest access there is.
// A warp's runs form a strip, which is also the largest ConvRot group.
constexpr int RUN = 8;
constexpr int STRIP = RUN * WARP;

struct Run {
    float values[RUN];

    INLINE float& operator[](int i) { return values[i]; }
    INLINE float operator[](int i) const { return values[i]; }
};

INLINE Run operator*(Run run, float factor) {
    UNROLL for (int i = 0; i < RUN; ++i) run[i] *= factor;
    return run;
}

INLINE Run operator+(Run run, float offset) {
    UNROLL for (int i = 0; i < RUN; ++i) run[i] += offset;
    return run;
}

INLINE int ceil_div(int count, int size) { return (count + size - 1) / size; }

INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// The larger of two magnitudes. fmaxf would drop a NaN, and so hide a broken activation.
INLINE float larger_magnitude(float a, float b) {
#if ARCH >= 80
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
    return result;
#else
    return __uint_as_float(max(__float_as_uint(a) & 0x7FFFFFFFu, __float_as_uint(b) & 0x7FFFFFFFu));
#endif
}

#if ARCH >= 80
// The larger of two values, or a NaN if either is one.
INLINE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

INLINE float clamp_magnitude(float value, float limit) {
#if ARCH >= 86
    asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return fminf(fmaxf(value, -limit), limit);
#endif
}

INLINE float largest_magnitude(const Run& run) {
    float peak = run[0];
    UNROLL for (int i = 1; i < RUN; ++i) peak = larger_magnitude(peak, run[i]);
    return peak;
}

template <int LANES>
INLINE float largest_among_lanes(float peak) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) {
        peak = larger_magnitude(peak, __shfl_xor_sync(ALL_LANES, peak, mask));
    }
    return peak;
}

#if ARCH >= 80
// Magnitudes order as their bits do, with a NaN above all.
template <>
INLINE float largest_among_lanes<WARP>(float peak) {
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak)));
}
#endif

// Divides finite values by one positive number. A product with the reciprocal, corrected once by its exact
// remainder, rounds as a division does (Markstein, 1990) for a third of the instructions and no branch.
INLINE Run divide(Run run, float divisor) {
    const float reciprocal = __frcp_rn(divisor);
    UNROLL for (int i = 0; i < RUN; ++i) {
        const float estimate = run[i] * reciprocal;
        // With the signs this way round, -0 stays -0.
        run[i] = fmaf(fmaf(estimate, divisor, -run[i]), -reciprocal, estimate);
    }
    return run;
}

// The scale that brings `peak` to `limit`. The floor keeps a row of zeros from dividing by zero.
INLINE float scale_for(float peak, float limit) { return larger_magnitude(peak / limit, 1e-30f); }

// Where nvfp4 and mxfp8 keep the scale of a row's `block`, given the padded count of blocks in a row.
INLINE u32 swizzled_index(u32 row, u32 block, u32 blocks_in_row) {
    return (row / 128 * (blocks_in_row / 4) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
           block % 4;
}
