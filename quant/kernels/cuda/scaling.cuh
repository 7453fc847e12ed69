// How a row's scale follows from its largest magnitude, and its codes from the scale.
#pragma once
#include "elements.cuh"

template <class T>
struct Scaling {
    static INLINE float choose(float peak) { return scale_for(peak, T::LIMIT); }
    static INLINE Run apply(const Run& run, float scale) { return divide(run, scale); }
};

// A float's precision does not depend on its scale, and a power of two lets mxfp8 codes through unchanged.
template <>
struct Scaling<E4m3> {
    static INLINE float choose(float peak) {
        // 448 is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent. The floor is 1e-30's.
        constexpr u32 SMALLEST_EXPONENT = 28;
        const u32 exponent = (__float_as_uint(peak) + 0x1FFFFFu) >> 23;
        return __uint_as_float((max(exponent, SMALLEST_EXPONENT + 8) - 8) << 23);
    }
    static INLINE Run apply(const Run& run, float scale) {
        return run * __uint_as_float((254u << 23) - __float_as_uint(scale));
    }
};

template <int MOST_WARPS>
INLINE float largest_in_block(float peak) {
    __shared__ float peaks[MOST_WARPS];
    const u32 lane = threadIdx.x % WARP;
    peak = largest_among_lanes<WARP>(peak);
    if (lane == 0) peaks[threadIdx.x / WARP] = peak;
    __syncthreads();
    return largest_among_lanes<WARP>(lane < blockDim.x / WARP ? peaks[lane] : 0.0f);
}
