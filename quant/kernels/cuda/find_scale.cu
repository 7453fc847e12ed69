// One scale for all that READER reads: its largest magnitude over `limit`. The host never sees it.
#include "patch.cuh"

struct Params {
    Matrix source;
    u32* scale;  // an f32, zero beforehand
    float limit;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS) find_scale(const Params p) {
    const Patch<READER> patch(p.source);
    float peak = 0.0f;
    UNROLL for (int i = 0; i < ROWS_PER_WARP; ++i) {
        peak = larger_magnitude(peak, largest_magnitude(patch.runs[i]));
    }

    // Positive floats order as their bits do, and a maximum is the same in any order. Looking first spares
    // most warps the atomic.
    const u32 bits = __float_as_uint(scale_for(largest_among_lanes<WARP>(peak), p.limit));
    if (threadIdx.x % WARP == 0 && bits > *static_cast<volatile u32*>(p.scale)) atomicMax(p.scale, bits);
}
