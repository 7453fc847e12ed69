// One pass over a layer's input, a block to a row:
//
//   values = [lead, activation(norm(x) * (1 + scale) + shift) * times]
//
// Macros leave out any part. The values are written as floats, which a residual may be added to. Or they are
// multiplied by their columns' factors, rotated and quantized to CODES with a scale for each row. Or both.
// The twin is in ops/pass_twins.py.
#include "rows.cuh"
#include "scaling.cuh"

struct Params {
    Rows x, times, lead;  // of IN
    Rows scale, shift;    // tables of IN
    const int* entries;
    const void *weight, *bias;  // the norm's, of IN
    Residual residual;
    u8 *floats, *codes;  // [items * tokens, COLUMNS]
    float* scales;       // [items * tokens]
    const float* column_factors;  // [COLUMNS]
    u32 tokens;
    float eps;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

enum { NONE, RMS, LAYER };
enum { GELU = 1, SILU, SIGMOID };

// Eight lanes share a strip, and each holds four runs of it. They are laid out so that no base-4 digit of a
// column has both of its bits in the lane, and a rotation then takes three shuffles for every two values.
constexpr int RUNS = 4, STRIP_LANES = STRIP / (RUNS * RUN), WARPS = THREADS / WARP;
static_assert(THREADS * RUNS * RUN >= COLUMNS && COLUMNS % RUN == 0 && LEAD_COLUMNS % RUN == 0);
static_assert(!(NORM_KIND && LEAD_COLUMNS), "a norm would span the lead");

using Runs = Run[RUNS];

INLINE u32 from_first(int run) { return run % 2 * 32 + run / 2 * 128; }

INLINE u32 column(int run) {
    const u32 lane = threadIdx.x % STRIP_LANES;
    return threadIdx.x / STRIP_LANES * STRIP + lane % 4 * RUN + lane / 4 * 64 + from_first(run);
}

// Where LIMIT falls between strips, the compiler is shown that a thread's runs all give the same answer.
template <u32 LIMIT>
INLINE bool is_before(int run) {
    if constexpr (LIMIT == 0 || LIMIT >= THREADS * RUNS * RUN) return LIMIT != 0;
    else return column(LIMIT % STRIP ? run : 0) < LIMIT;
}

// The run's column in x. Other runs read something valid, which keeps the loads free of branches.
INLINE u32 own_column(int run) {
    return is_before<COLUMNS>(run) && !is_before<LEAD_COLUMNS>(run) ? column(run) - LEAD_COLUMNS : 0;
}

// In whole strips, a thread's runs lie at fixed distances from its first, and one address serves all four.
constexpr bool WHOLE_STRIPS = COLUMNS % STRIP == 0 && LEAD_COLUMNS % STRIP == 0;

template <class Column>
INLINE Run load_at(const void* row, Column column_of, int run) {
    if constexpr (!WHOLE_STRIPS) return load_run<IN>(row, column_of(run));
    else return load_run<IN>(static_cast<const u8*>(row) + column_of(0) * IN::BYTES, from_first(run));
}

INLINE Run load_own(const void* row, int run) {
    return load_at(row, [](int i) { return own_column(i); }, run);
}

INLINE Run shifted(Run run, const Run& offsets) {
    UNROLL for (int i = 0; i < RUN; ++i) run[i] += offsets[i];
    return run;
}

template <int SLOT, class Term>
INLINE float mean_of(const Runs& runs, Term term) {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < RUNS; ++i) sum += is_before<COLUMNS>(i) ? term(runs[i]) : 0.0f;
    return sum_in_block<WARPS, SLOT>(sum) * (1.0f / COLUMNS);
}

INLINE void normalize(Runs& runs, const Params& p) {
    if constexpr (NORM_KIND == LAYER) {
        const float mean = mean_of<0>(runs, [](const Run& r) {
            return ((r[0] + r[1]) + (r[2] + r[3])) + ((r[4] + r[5]) + (r[6] + r[7]));
        });
        UNROLL for (int i = 0; i < RUNS; ++i) runs[i] = runs[i] + -mean;
    }
    const float factor = rsqrtf(mean_of<1>(runs, [](const Run& r) { return sum_of_squares(r); }) + p.eps);
    UNROLL for (int i = 0; i < RUNS; ++i) {
        runs[i] = runs[i] * factor;
        if (HAS_WEIGHT) runs[i] = scaled<WEIGHT_PLUS_ONE>(runs[i], load_own(p.weight, i));
        if (HAS_BIAS) runs[i] = shifted(runs[i], load_own(p.bias, i));
    }
}

// 1 / (1 + 2^exponent). The hardware's tanh is coarser than an fp16.
INLINE float logistic(float exponent) {
    float result;
    asm("{ .reg .f32 t; ex2.approx.ftz.f32 t, %1; add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 %0, t; }"
        : "=f"(result)
        : "f"(exponent));
    return result;
}

INLINE float activate(float x) {
    constexpr float LINEAR = -2 * 0.7978845608f * LOG2_E, CUBIC = 0.044715f * LINEAR;
    if constexpr (!WRITES_FLOATS && (ACTIVATION == GELU || ACTIVATION == SILU)) {
        // Eight bits cannot tell the hardware's tanh from the logistic, which takes its scarcest unit twice.
        constexpr float TO_TANH = -0.5f / LOG2_E;
        const float half = 0.5f * x;
        float slope = ACTIVATION == GELU ? x * fmaf(x * x, CUBIC * TO_TANH, LINEAR * TO_TANH) : half;
        asm("tanh.approx.f32 %0, %0;" : "+f"(slope));
        return fmaf(half, slope, half);
    }
    if constexpr (ACTIVATION == GELU) return x * logistic(x * fmaf(x * x, CUBIC, LINEAR));
    if constexpr (ACTIVATION == SILU) return x * logistic(x * -LOG2_E);
    if constexpr (ACTIVATION == SIGMOID) return logistic(x * -LOG2_E);
    return x;
}

// One factor may serve the TIMES_SPAN columns of a head.
INLINE Run load_factors(const u8* row, int index) {
    const auto factor = [](float stored) { return LOGITS ? 2.0f * logistic(stored * -LOG2_E) : stored; };
    if constexpr (TIMES_SPAN > 1) return Run{} + factor(load_one<IN>(row, own_column(index) / TIMES_SPAN));
    Run run = load_own(row, index);
    UNROLL for (int i = 0; i < RUN; ++i) run[i] = factor(run[i]);
    return run;
}

// One base-4 digit of ConvRot is out[i ^ 3] = (x[0] + x[1] + x[2] + x[3]) - 2 x[i]. Each result stays where
// x[i] was, so a whole group ends up in reverse. The digit's bits are VALUE_BIT, of a value's index among the
// thread's 32, and LANE_BIT.
template <int VALUE_BIT, int LANE_BIT>
INLINE void reflect(Runs& runs) {
    UNROLL for (int i = 0; i < RUNS * RUN; ++i) {
        if (i & VALUE_BIT) continue;
        float &a = runs[i / RUN][i % RUN], &b = runs[(i + VALUE_BIT) / RUN][(i + VALUE_BIT) % RUN];
        const float half = a + b, sum = half + __shfl_xor_sync(ALL_LANES, half, LANE_BIT);
        a = fmaf(a, -2.0f, sum), b = fmaf(b, -2.0f, sum);
    }
}

INLINE void rotate_in_reverse(Runs& runs) {
    UNROLL for (int i = 0; i < RUNS * RUN && ROTATION >= 4; i += 4) {
        float* four = runs[i / RUN].values + i % RUN;
        const float sum = (four[0] + four[1]) + (four[2] + four[3]);
        UNROLL for (int j = 0; j < 4; ++j) four[j] = fmaf(four[j], -2.0f, sum);
    }
    if (ROTATION >= 16) reflect<4, 1>(runs);
    if (ROTATION >= 64) reflect<8, 2>(runs);
    if (ROTATION >= 256) reflect<16, 4>(runs);
}

template <class Codes>
INLINE void write_codes(Runs& runs, const Params& p) {
    // The rotation's own factor is a power of two, so it can wait for the scale.
    constexpr int DIGITS = (ROTATION > 1) + (ROTATION > 4) + (ROTATION > 16) + (ROTATION > 64);
    constexpr float UNIT = 1.0f / (1 << DIGITS);
    constexpr u32 REVERSE = ROTATION - 1;
    UNROLL for (int i = 0; i < RUNS && HAS_FACTORS; ++i) {
        const u32 first = WHOLE_STRIPS ? 0 : i, start = is_before<COLUMNS>(first) ? column(first) : 0;
        runs[i] = scaled<false>(runs[i], load_run<F32>(p.column_factors + start, from_first(i - first)));
    }
    rotate_in_reverse(runs);
    float peak = 0.0f, squares = 0.0f;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        peak = larger_magnitude(peak, is_before<COLUMNS>(i) ? largest_magnitude(runs[i]) : 0.0f);
        squares += is_before<COLUMNS>(i) ? sum_of_squares(runs[i]) : 0.0f;
    }
    const float scale = Scaling<Codes, WARPS>::choose(peak, squares, UNIT);
    if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;

    const float factor = __fdividef(UNIT, scale);
    u8* const codes = p.codes + static_cast<i64>(blockIdx.x) * COLUMNS;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        Run run;
        UNROLL for (int j = 0; j < RUN; ++j) run[j] = runs[i][j ^ REVERSE % RUN] * factor;
        if (is_before<COLUMNS>(i)) store_run<Codes>(codes, column(i) ^ REVERSE / RUN * RUN, run);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) prepare(const Params p) {
    const Token token(blockIdx.x, p.tokens);
    const u8 *x = p.x.at(token.item, token.row), *lead = p.lead.at(token.item, token.row);
    const u8 *x_row = p.residual.x_row(blockIdx.x), *gate_row = p.residual.gate_row(blockIdx.x);
    const int entry = p.entries ? __ldg(p.entries + token.row) : 0;
    const u8 *scales = p.scale.at(token.item, entry), *shifts = p.shift.at(token.item, entry);

    Runs runs, factors;
    Addend<IN> addends[RUNS];
    UNROLL for (int i = 0; i < RUNS; ++i) {
        const bool leads = is_before<LEAD_COLUMNS>(i);
        runs[i] = load_at(leads ? lead : x, [&](int run) { return leads ? column(run) : own_column(run); }, i);
        if (TIMES_SPAN) factors[i] = load_factors(p.times.at(token.item, token.row), i);
        if (RESIDUAL) addends[i].read(p.residual, x_row, gate_row, own_column(i));
    }

    if constexpr (NORM_KIND != NONE) normalize(runs, p);
    UNROLL for (int i = 0; i < RUNS; ++i) {
        if (is_before<LEAD_COLUMNS>(i)) continue;
        Run& run = runs[i];
        if (HAS_SCALE) run = scaled<true>(run, load_own(scales, i));
        if (HAS_SHIFT) run = shifted(run, load_own(shifts, i));
        UNROLL for (int j = 0; j < RUN; ++j) {
            run[j] = TIMES_SPAN ? activate(run[j]) * factors[i][j] : activate(run[j]);
            if (SATURATE) run[j] = run[j] == run[j] ? clamp_magnitude(run[j], 65504.0f) : 0.0f;
        }
        if (RESIDUAL) run = addends[i].plus(run);
    }

    u8* const floats = p.floats + static_cast<i64>(blockIdx.x) * COLUMNS * IN::BYTES;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        if (WRITES_FLOATS && is_before<COLUMNS>(i)) store_run<IN>(floats, column(i), runs[i]);
    }
    if constexpr (WRITES_CODES) write_codes<CODES>(runs, p);
}
