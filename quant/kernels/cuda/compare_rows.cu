// What int8 adds to the product of some rows of a weight with some tokens. The twin is in ops/rewrite.py.
//
// A warp takes TILE rows and TILE tokens, and goes along all the columns.
#include "readers.cuh"

struct Params {
    Matrix weight, x;
    const u8* codes;      // [rows + tokens, columns]: the weight's, then the input's
    const float* scales;  // [rows + tokens]
    const float* noise;   // [columns]
    float* differences;   // [rows, tokens]
};
static_assert(sizeof(Params) == PARAMS_BYTES);

INLINE float sum_over_lanes(float sum) {
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, mask);
    return sum;
}

INLINE int dot(const Words<2>& a, const Words<2>& b, int sum) {
    UNROLL for (int i = 0; i < 2; ++i) sum = __dp4a(static_cast<int>(a[i]), static_cast<int>(b[i]), sum);
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) compare_rows(const Params p) {
    const u32 rows = p.weight.rows, tokens = p.x.rows, columns = p.x.columns, lane = threadIdx.x % WARP;
    const u32 warp = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, across = ceil_div(tokens, TILE);
    if (warp / across * TILE >= rows) return;
    // Past an edge, a warp repeats the last row or token.
    u32 row[TILE], token[TILE];
    UNROLL for (int i = 0; i < TILE; ++i) {
        row[i] = min(warp / across * TILE + i, rows - 1);
        token[i] = min(warp % across * TILE + i, tokens - 1);
    }

    float exact[TILE][TILE] = {}, noise[TILE] = {};
    int rounded[TILE][TILE] = {}, squares[TILE] = {};
    for (u32 column = lane * RUN; column < columns; column += STRIP) {
        const auto codes_of = [&](u32 line) { return load_bytes<8>(p.codes + i64{line} * columns + column); };
        const Run own_noise = load_run<F32>(p.noise, column);
        Run x[TILE];
        Words<2> x_codes[TILE];
        UNROLL for (int t = 0; t < TILE; ++t) {
            x[t] = load_run<IN>(p.x.row(token[t]), column);
            x_codes[t] = codes_of(rows + token[t]);
            UNROLL for (int i = 0; i < RUN; ++i) noise[t] = fmaf(x[t][i] * x[t][i], own_noise[i], noise[t]);
        }
        UNROLL for (int r = 0; r < TILE; ++r) {
            const Run weights = READER::read(p.weight, row[r], column);
            const Words<2> codes = codes_of(row[r]);
            squares[r] = dot(codes, codes, squares[r]);
            UNROLL for (int t = 0; t < TILE; ++t) {
                rounded[r][t] = dot(codes, x_codes[t], rounded[r][t]);
                UNROLL for (int i = 0; i < RUN; ++i) exact[r][t] = fmaf(weights[i], x[t][i], exact[r][t]);
            }
        }
    }

    UNROLL for (int t = 0; t < TILE; ++t) noise[t] = sum_over_lanes(noise[t]);
    UNROLL for (int r = 0; r < TILE; ++r) {
        const float size = fmaxf(sum_over_lanes(squares[r]), 1.0f), scale = p.scales[row[r]];
        UNROLL for (int t = 0; t < TILE; ++t) {
            const float own = rounded[r][t] * p.scales[rows + token[t]] - exact[r][t] / scale;
            const float difference = sum_over_lanes(own);
            if (lane == 0) p.differences[row[r] * tokens + token[t]] = difference * difference / size / noise[t];
        }
    }
}
