// Quantizes what READER reads to OUT (I8 or E4m3) with a scale for each row: activations, int8 weights,
// and any weight on its way to the 8-bit tensor cores.
//
// A block holds one row in registers, so memory is read once although the scale needs all of it.
#include "readers.cuh"

struct Params {
    Matrix source;
    void* codes;    // [rows, columns]
    float* scales;  // [rows]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr float SMALLEST_SCALE = 1e-30f;

template <class T>
struct Scaling {
    static INLINE float choose(float peak) { return larger_magnitude(peak / T::LIMIT, SMALLEST_SCALE); }
    static INLINE Run apply(const Run& run, float scale) { return divide(run, scale); }
};

// A float's precision does not depend on its scale, and a power of two lets mxfp8 codes through unchanged.
template <>
struct Scaling<E4m3> {
    static INLINE float choose(float peak) {
        return __uint_as_float(ceil_exponent(fmaxf(peak / E4m3::LIMIT, SMALLEST_SCALE)) << 23);
    }
    static INLINE Run apply(const Run& run, float scale) { return run * __frcp_rn(scale); }
};

extern "C" __global__ void __launch_bounds__(MAX_THREADS) quantize_rows(const Params p) {
    __shared__ float warp_peaks[MAX_THREADS / WARP];
    const Matrix& m = p.source;
    const u32 row = blockIdx.x, lane = threadIdx.x % WARP;
    const auto column = [](int i) { return (i * blockDim.x + threadIdx.x) * RUN; };
    const auto readable = [&](int i) { return column(i) < m.columns ? column(i) : 0; };

    Run runs[RUNS_PER_THREAD];
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; ++i) runs[i] = READER::fetch(m, row, readable(i));
    float peak = 0.0f;
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; ++i) {
        runs[i] = READER::finish(m, row, readable(i), runs[i]);
        // A mask, where a condition would let the compiler delay each load until its branch.
        const u32 mask = static_cast<int>(column(i) - m.columns) >> 31;
        peak = larger_magnitude(peak, __uint_as_float(__float_as_uint(largest_magnitude(runs[i])) & mask));
    }
    peak = largest_among_lanes<WARP>(peak);
    if (lane == 0) warp_peaks[threadIdx.x / WARP] = peak;
    __syncthreads();
    peak = largest_among_lanes<WARP>(lane < blockDim.x / WARP ? warp_peaks[lane] : 0.0f);

    const float scale = Scaling<OUT>::choose(peak);
    if (threadIdx.x == 0) p.scales[row] = scale;
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; ++i) {
        const Run codes = Scaling<OUT>::apply(runs[i], scale);
        const i64 index = static_cast<i64>(row) * m.columns + column(i);
        if (column(i) < m.columns) store_run<OUT, RAGGED_ROWS>(p.codes, index, codes, m.columns - column(i));
    }
}
