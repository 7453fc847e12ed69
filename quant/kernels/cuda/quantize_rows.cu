// Quantizes what READER reads to OUT (I8 or E4m3) with a scale for each row: activations, int8 weights,
// and any weight on its way to the 8-bit tensor cores.
//
// A block holds one row in registers, so memory is read once although the scale needs all of it.
#include "readers.cuh"
#include "scaling.cuh"

struct Params {
    Matrix source;
    u8* codes;      // [rows, columns]
    float* scales;  // [rows]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// A thread's runs lie a block's width apart, so that each load is one dense piece of memory. They are
// neighbours where they are one part of a GGUF block, and share the work of unpacking its scales, and where
// the kernel ROTATES them, which then takes half the shuffles.
constexpr bool ADJACENT_RUNS = READS_PARTS || ROTATES;

INLINE u32 column(u32 run) {
    return (ADJACENT_RUNS ? threadIdx.x * RUNS_PER_THREAD + run : run * blockDim.x + threadIdx.x) * RUN;
}

// Past the end of the row, a thread reads something valid again.
INLINE Run read(const Matrix& m, u32 row, u32 run) {
#if READS_PARTS
    static_assert(RUNS_PER_THREAD * RUN == PART);
    return READER::read_in_part(m, row, min(threadIdx.x, m.columns / PART - 1), run * RUN);
#else
    return READER::read(m, row, column(run) < m.columns ? column(run) : 0);
#endif
}

// A weight that is rewritten is bound by arithmetic, and has no other program's codes to match.
INLINE Run scaled(const Run& run, float scale) {
    return BY_RECIPROCAL ? run * __frcp_rn(scale) : divide(run, scale);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) quantize_rows(const Params p) {
    const Matrix& m = p.source;
    const u32 row = blockIdx.x;

    Run runs[RUNS_PER_THREAD];
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; ++i) runs[i] = read(m, row, i);
    if constexpr (ROTATES) rotate_parts(runs);
    float peak = 0.0f, squares = 0.0f;
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; ++i) {
        // A rotation of repeated runs could exceed the true peak. They are masked, since a condition would
        // let the compiler delay each load until its branch.
        const u32 mask = static_cast<int>(column(ADJACENT_RUNS ? 0 : i) - m.columns) >> 31;
        peak = larger_magnitude(peak, __uint_as_float(__float_as_uint(largest_magnitude(runs[i])) & mask));
        squares += __uint_as_float(__float_as_uint(sum_of_squares(runs[i])) & mask);
    }

    const float scale = Scaling<OUT, MAX_THREADS / WARP>::choose(peak, squares, 1.0f);
    if (threadIdx.x == 0) p.scales[row] = scale;
    u8* const codes = p.codes + static_cast<i64>(row) * m.columns;
    UNROLL for (int i = 0; i < RUNS_PER_THREAD; i += ADJACENT_RUNS ? 2 : 1) {
        const Run first = scaled(runs[i], scale);
        if (column(i) >= m.columns) return;
        if constexpr (ADJACENT_RUNS) {
            const Words<2> low = OUT::pack(first), high = OUT::pack(scaled(runs[i + 1], scale));
            *reinterpret_cast<uint4*>(codes + column(i)) = make_uint4(low[0], low[1], high[0], high[1]);
        } else {
            store_run<OUT, RAGGED_ROWS>(codes, column(i), first, m.columns - column(i));
        }
    }
}
