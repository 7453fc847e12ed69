// One pass over a layer's input, a block to a row:
//
//   values = [lead, formula(operands)]
//
// formulas.py writes FORMULA, which declares the operands and defines `result(run)`. The values are written as
// floats. Or they are multiplied by their columns' factors, rotated and quantized to CODES with a scale for
// each row. Or both. The twin is in ops/pass_twins.py.
#define KEEPS_EIGHT_BITS (!WRITES_FLOATS)
#include "formula.cuh"
#include "rows.cuh"
#include "scaling.cuh"

struct Located {
    Rows rows;
    const int* entries;  // each token's row, for a table
};

struct Params {
    Located operands[OPERANDS];
    Rows lead;           // of the first operand's type
    u8 *floats, *codes;  // [items * tokens, COLUMNS]
    float* scales;       // [items * tokens]
    const float* column_factors;  // [COLUMNS]
    float numbers[NUMBERS];
    u64 tokens;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// Eight lanes share a strip, and each holds four runs of it. They are laid out so that no base-4 digit of a
// column has both of its bits in the lane, and a rotation then takes three shuffles for every two values.
constexpr int RUNS = 4, STRIP_LANES = STRIP / (RUNS * RUN), WARPS = THREADS / WARP;
static_assert(THREADS * RUNS * RUN >= COLUMNS && COLUMNS % RUN == 0 && LEAD_COLUMNS % RUN == 0);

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

template <class T, class Column>
INLINE Words<2 * T::BYTES> load_at(const u8* row, Column column_of, int run) {
    if constexpr (!WHOLE_STRIPS) return load_words<T>(row + column_of(run) * T::BYTES);
    else return load_words<T>(row + column_of(0) * T::BYTES + from_first(run) * T::BYTES);
}

// An operand with a row of its own for each token. It comes from memory and not from the cache, so all its
// loads start at once. The first operand's place also serves the lead.
template <class T, bool FIRST>
struct Streamed {
    Words<2 * T::BYTES> words[RUNS];

    INLINE Streamed(const Located& own, const Rows& lead, Token token) {
        const u8 *own_row = own.rows.at(token.item, token.row), *lead_row = lead.at(token.item, token.row);
        UNROLL for (int i = 0; i < RUNS; ++i) {
            const bool leads = FIRST && is_before<LEAD_COLUMNS>(i);
            const auto column_of = [&](int run) { return leads ? column(run) : own_column(run); };
            words[i] = load_at<T>(leads ? lead_row : own_row, column_of, i);
        }
    }
    INLINE Run operator()(int run) const { return T::unpack(words[run]); }
};

// Any other is read where it is used, which spares registers. One value may serve SPAN columns.
template <class T, int SPAN>
struct Cached {
    const u8* row;

    INLINE Cached(const Located& own, const Rows&, Token token)
        : row(own.rows.at(token.item, own.entries ? __ldg(own.entries + token.row) : token.row)) {}
    INLINE Run operator()(int run) const {
        if constexpr (SPAN > 1) return whole_run(load_one<T>(row, own_column(run) / SPAN));
        else return T::unpack(load_at<T>(row, [](int i) { return own_column(i); }, run));
    }
};

template <int SLOT, class Sum>
INLINE float mean_of(Sum sum_of_run) {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < RUNS; ++i) sum += is_before<COLUMNS>(i) ? sum_of_run(i) : 0.0f;
    return sum_in_block<WARPS, SLOT>(sum) * (1.0f / COLUMNS);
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
    FORMULA
    Runs runs;
    UNROLL for (int i = 0; i < RUNS; ++i) runs[i] = is_before<LEAD_COLUMNS>(i) ? first(i) : result(i);

    u8* const floats = p.floats + static_cast<i64>(blockIdx.x) * COLUMNS * OUT::BYTES;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        if (WRITES_FLOATS && is_before<COLUMNS>(i)) store_run<OUT>(floats, column(i), runs[i]);
    }
    if constexpr (WRITES_CODES) write_codes<CODES>(runs, p);
}
