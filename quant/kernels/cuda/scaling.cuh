// How a row's scale follows from its values. A block holds the row, in whole warps.
#pragma once
#include "rows.cuh"

template <int MOST_WARPS>
INLINE float largest_in_block(float peak) {
    __shared__ float peaks[MOST_WARPS];
    const u32 lane = threadIdx.x % WARP;
    peak = largest_among_lanes<WARP>(peak);
    if (lane == 0) peaks[threadIdx.x / WARP] = peak;
    __syncthreads();
    return largest_among_lanes<WARP>(lane < blockDim.x / WARP ? peaks[lane] : 0.0f);
}

// `peak` and `squares` are the thread's own. The values that they were taken from are in `unit`s.
template <class T, int MOST_WARPS>
struct Scaling {
    static INLINE float choose(float peak, float, float unit) {
        return scale_for(largest_in_block<MOST_WARPS>(peak) * unit, T::LIMIT);
    }
};

// A power of two gives the codes that stock gets with no input_scale. But where the peak is a large part of
// its row, so is its rounding of the row's error, and the scale that makes it exact is the better one.
template <int MOST_WARPS>
struct Scaling<E4m3, MOST_WARPS> {
    static constexpr float MASSIVE_SHARE = 0.125f;

    static INLINE float choose(float peak, float squares, float unit) {
        __shared__ float sums[MOST_WARPS];
        const u32 lane = threadIdx.x % WARP;
        squares = sum_among_lanes<WARP>(squares);
        if (lane == 0) sums[threadIdx.x / WARP] = squares;
        peak = largest_in_block<MOST_WARPS>(peak);  // Its barrier serves the sums too.
        squares = sum_among_lanes<WARP>(lane < blockDim.x / WARP ? sums[lane] : 0.0f);
        if (peak * peak > MASSIVE_SHARE * squares) return scale_for(peak * unit, E4m3::LIMIT);

        // 448 is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent. The floor is 1e-30's.
        constexpr u32 SMALLEST_EXPONENT = 28;
        const u32 exponent = (__float_as_uint(peak * unit) + 0x1FFFFFu) >> 23;
        return __uint_as_float((max(exponent, SMALLEST_EXPONENT + 8) - 8) << 23);
    }
};
