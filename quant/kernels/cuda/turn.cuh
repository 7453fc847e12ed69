// The RMS norm and the rotary embedding of one row of queries or keys, which a block holds in registers.
//
// The norm spans NORM_SPAN columns: a head, the whole row, or 0 for none. The table has a 2 x 2 matrix for each
// of a head's first PAIRS pairs, which are neighbours, or with SPLIT lie PAIRS apart. The twin is in
// ops/pass_twins.py.
#pragma once
#include "rows.cuh"

// A thread's runs lie whole heads apart, so one reading of the table and of the weight serves them all.
constexpr int RUNS = 4;
static_assert(STRIP % HEAD == 0 && HEAD % RUN == 0 && THREADS * RUNS * RUN >= COLUMNS);
static_assert(PAIRS % (SPLIT ? RUN : RUN / 2) == 0);

INLINE u32 column(int run) { return (run * THREADS + threadIdx.x) * RUN; }
INLINE bool is_inside(int run) { return (run + 1) * THREADS * RUN <= COLUMNS || column(run) < COLUMNS; }
INLINE u32 in_head() { return threadIdx.x * RUN % HEAD; }
INLINE u32 valid_column(int run) { return is_inside(run) ? column(run) : in_head(); }

// What each value of a run, and the other value of its pair, are multiplied by.
struct Turn {
    Run own, other;

    INLINE Turn(const u8* table, u32 head) {
        const bool turns = in_head() < 2 * PAIRS, upper = in_head() >= PAIRS;
        const u32 pair = head * PAIRS + (!turns ? 0 : SPLIT ? in_head() - upper * PAIRS : in_head() / 2);
        UNROLL for (int i = 0; i < RUN; i += SPLIT ? 2 : 4) {
            const Run m = load_run<TABLE>(table, 4 * pair + (SPLIT ? 4 : 2) * i);
            UNROLL for (int j = 0; j < 2; ++j) {
                if constexpr (SPLIT) {
                    own[i + j] = upper ? m[4 * j + 3] : m[4 * j];
                    other[i + j] = upper ? m[4 * j + 2] : m[4 * j + 1];
                } else {
                    own[i + 2 * j] = m[4 * j], other[i + 2 * j] = m[4 * j + 1];
                    own[i + 2 * j + 1] = m[4 * j + 3], other[i + 2 * j + 1] = m[4 * j + 2];
                }
            }
        }
    }

    INLINE Run operator()(const Run& run) const {
        const int lane = threadIdx.x % WARP + (in_head() < PAIRS ? PAIRS : -PAIRS) / RUN;
        Run turned;
        UNROLL for (int i = 0; i < RUN; ++i) {
            const float partner = SPLIT ? __shfl_sync(ALL_LANES, run[i], lane) : run[i ^ 1];
            turned[i] = 2 * PAIRS == HEAD || in_head() < 2 * PAIRS ? fmaf(other[i], partner, own[i] * run[i]) : run[i];
        }
        return turned;
    }
};

INLINE void norm_and_turn(Run (&runs)[RUNS], const void* weight, float eps, const u8* table) {
    float squares[RUNS], total = 0.0f;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        squares[i] = sum_of_squares(runs[i]);
        total += is_inside(i) ? squares[i] : 0.0f;
    }
    if constexpr (NORM_SPAN > HEAD) total = sum_in_block<THREADS / WARP, 0>(total);

    UNROLL for (int i = 0; i < RUNS; ++i) {
#if NORM_SPAN
        const float sum = NORM_SPAN > HEAD ? total : sum_among_lanes<HEAD / RUN>(squares[i]);
        const Run factors = load_run<IN>(weight, NORM_SPAN > HEAD ? valid_column(i) : in_head());
        runs[i] = scaled<WEIGHT_PLUS_ONE>(runs[i] * rsqrtf(sum * (1.0f / NORM_SPAN) + eps), factors);
#endif
        if constexpr (PAIRS > 0) runs[i] = Turn(table, TABLE_PER_HEAD ? valid_column(i) / HEAD : 0)(runs[i]);
    }
}
