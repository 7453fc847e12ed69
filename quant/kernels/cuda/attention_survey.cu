// Finds the centres of q and k, and the factors that even out their channels, from a sample of their rows.
// A block takes one key head, with all the query heads that read it. It also clears that head's ranges.
#include "attention_codes.cuh"

struct Params {
    HeadRows queries, keys;  // of IN
    void* survey;
    Range* ranges;
    u32 query_tokens, key_tokens, key_heads, group;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int LANES = HEAD / RUN, ROWS = THREADS / LANES;

// Each thread gets the sums, over the block's rows, of its own run of channels.
INLINE Run sum_over_rows(const Run& own) {
    __shared__ float parts[ROWS][HEAD], sums[HEAD];
    const u32 first = threadIdx.x % LANES * RUN;
    UNROLL for (int i = 0; i < RUN; ++i) parts[threadIdx.x / LANES][first + i] = own[i];
    __syncthreads();
    if (threadIdx.x < HEAD) {
        float sum = 0.0f;
        UNROLL for (int row = 0; row < ROWS; ++row) sum += parts[row][threadIdx.x];
        sums[threadIdx.x] = sum;
    }
    __syncthreads();
    Run result;
    UNROLL for (int i = 0; i < RUN; ++i) result[i] = sums[first + i];
    return result;
}

struct Spread {
    Run centre;
    Run share;  // each channel's variance over the head's mean variance, with a floor
};

INLINE Spread spread_of(const HeadRows& x, u32 item, u32 first_head, u32 heads, u32 tokens) {
    const auto read = [&](u32 row) {
        return load_run<IN>(x.at(item, row / heads, first_head + row % heads), threadIdx.x % LANES * RUN);
    };
    // Sums are taken from the first row, or a large mean would cancel the variance.
    const Run origin = read(0);
    Run sums = {}, squares = {};
#pragma unroll 4
    for (u32 row = threadIdx.x / LANES; row < tokens * heads; row += ROWS) {
        const Run run = read(row);
        UNROLL for (int i = 0; i < RUN; ++i) {
            const float distance = run[i] - origin[i];
            sums[i] += distance;
            squares[i] = fmaf(distance, distance, squares[i]);
        }
    }
    const float per_row = 1.0f / (tokens * heads);
    sums = sum_over_rows(sums) * per_row;
    squares = sum_over_rows(squares) * per_row;

    Spread spread;
    float total = 0.0f;
    UNROLL for (int i = 0; i < RUN; ++i) {
        spread.centre[i] = origin[i] + sums[i];
        total += spread.share[i] = fmaxf(squares[i] - sums[i] * sums[i], 0.0f);
    }
    spread.share = spread.share * (HEAD / fmaxf(sum_among_lanes<LANES>(total), 1e-30f)) + 1.0f / 64;
    return spread;
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_survey(const Params p) {
    const u32 item = blockIdx.x / p.key_heads, head = blockIdx.x % p.key_heads;
    if (threadIdx.x < HEAD) p.ranges[blockIdx.x * HEAD + threadIdx.x] = {};
    const Spread q = spread_of(p.queries, item, head * p.group, p.group, p.query_tokens);
    const Spread k = spread_of(p.keys, item, head, 1, p.key_tokens);
    if (threadIdx.x >= LANES) return;

    Run rows[SURVEY_ROWS] = {q.centre, k.centre};
    UNROLL for (int i = 0; i < RUN; ++i) {
        const int exponent = __float2int_rn(0.25f * __log2f(k.share[i] / q.share[i]));
        rows[QUERY_FACTOR][i] = __int_as_float((127 + exponent) << 23);
        rows[KEY_FACTOR][i] = __int_as_float((127 - exponent) << 23);
    }
    UNROLL for (int row = 0; row < SURVEY_ROWS; ++row) {
        const u32 first = ((item * SURVEY_ROWS + row) * p.key_heads + head) * HEAD;
        store_run<IN>(p.survey, first + threadIdx.x * RUN, rows[row]);
    }
}
