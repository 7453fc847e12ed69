// What the mma and the wgmma attention share: all that lies between and after their two products.
//
// For each tile of TILE_KEYS keys, a row's probabilities become bytes against the tile's own largest. Their
// product with the values' codes is summed in integers, and added to f32 sums with the tile's weight.
#pragma once
#include "attention_codes.cuh"

struct Problem {
    const u8 *queries, *keys, *values;
    const float* query_scales;
    const float2* key_notes;
    const Range* ranges;
    void* out;  // [items, tokens, heads, HEAD] of IN
    u32 tokens, padded_tokens, padded_keys, heads, group;
    u32 first_block;    // A long call is several launches.
    const u32* chosen;  // for a sparse call: see attention_sparse.cuh
};

// The block's share: TILE_ROWS queries of one head. Neighbouring blocks read the same keys, and so share L2.
struct Task {
    u32 item, head, first_row;
    i64 first_query, first_key, key_matrix;

    INLINE Task(const Problem& p) {
        const Token block(p.first_block + blockIdx.x, ceil_div(p.tokens, TILE_ROWS));
        item = block.item / p.heads, head = block.item % p.heads, first_row = block.row * TILE_ROWS;
        first_query = static_cast<i64>(block.item) * p.padded_tokens + first_row;
        key_matrix = block.item / p.group;
        first_key = key_matrix * p.padded_keys;
    }
};

INLINE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// The bits of a sum below 2^23, read as a float, are that sum times 2^-149. So no sum is ever converted, and
// the weights are raised by 2^LIFT to bring the products back among the normal floats. A tile may stand SLACK
// above a row's level before the row is scaled down, which is therefore rare.
constexpr float LIFT = 80.0f, SLACK = 16.0f;
static_assert(TILE_KEYS * 255 * 255 < 1 << 23);

// Likewise, the bits of a tiny fp16 are its value in steps of 2^-24, so one conversion rounds and packs two
// probabilities. This, 24 - log2(255), puts a tile's largest at 255 steps.
constexpr float TO_BYTE = 16.0056466f;

// A warp's STRIPS of 16 rows. In a strip's arrays, a thread's [4 j + 2 h + e] is row lane / 4 + 8 h, and
// column 8 j + 2 (lane % 4) + e. Scores start from ROUNDER's bits with BIASED, which makes them floats already.
template <int STRIPS, bool BIASED>
struct Softmax {
    using Scores = u32[STRIPS][TILE_KEYS / 2];
    using Bytes = u32[STRIPS][TILE_KEYS / 8];

    float sums[STRIPS][HEAD / 2] = {}, totals[STRIPS][2] = {};
    float logits[STRIPS][TILE_KEYS / 2], peaks[STRIPS][2];  // of the tile at hand
    float query_scales[STRIPS][2], levels[STRIPS][2], weights[STRIPS][2];

    static INLINE u32 row_in_block(int strip, int h) {
        return (threadIdx.x / WARP * STRIPS + strip) * 16 + h * 8 + threadIdx.x % WARP / 4;
    }

    INLINE Softmax(const Problem& p, const Task& task) {
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            const u32 row = min(row_in_block(i / 2, i % 2), p.tokens - 1 - task.first_row);
            query_scales[i / 2][i % 2] = __ldg(p.query_scales + task.first_query + row);
            levels[i / 2][i % 2] = -3e38f;
        }
    }

    INLINE void find_logits(const Scores& scores, const float2* key_notes) {
        UNROLL for (int j = 0; j < TILE_KEYS / 8; ++j) {
            const float4 notes = reinterpret_cast<const float4*>(key_notes)[4 * j + threadIdx.x % 4];
            UNROLL for (int i = 0; i < 4 * STRIPS; ++i) {
                const int strip = i / 4, h = i / 2 % 2, at = 4 * j + i % 4;
                const float scale = i % 2 ? notes.z : notes.x, bias = i % 2 ? notes.w : notes.y;
                const float score = BIASED ? fmaf(__uint_as_float(scores[strip][at]), scale, -ROUNDER * scale)
                                           : static_cast<int>(scores[strip][at]) * scale;
                const float logit = logits[strip][at] = fmaf(score, query_scales[strip][h], bias);
                peaks[strip][h] = j || i % 2 ? larger(peaks[strip][h], logit) : logit;
            }
        }
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            float& peak = peaks[i / 2][i % 2];
            peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
            peak = larger(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
            peak = __fadd_ru(peak, TO_BYTE);
        }
    }

    // Makes the left operand of the second product. A tile that is masked throughout gives bytes of no meaning,
    // with a weight of zero.
    INLINE void weigh(const Scores& scores, const float2* key_notes, Bytes& bytes) {
        find_logits(scores, key_notes);
        bool rises = false;
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            const int strip = i / 2, h = i % 2;
            const auto pair = [&](int at) {
                const float *two = logits[strip] + at + 2 * h, peak = peaks[strip][h];
                return F16::pack_pair(power_of_two(two[0] - peak), power_of_two(two[1] - peak));
            };
            UNROLL for (int j = 0; j < TILE_KEYS / 16; ++j) {
                bytes[strip][2 * j + h] = __byte_perm(pair(8 * j), pair(8 * j + 4), 0x6420);
                asm volatile("" : "+r"(bytes[strip][2 * j + h]));  // or the work would sink below the branch
            }
            rises |= peaks[strip][h] - levels[strip][h] > SLACK;
        }
        // The branch comes last, so that one row's exponentials can overlap the search for the next row's peak.
        if (__any_sync(ALL_LANES, rises)) raise_levels();
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            const int strip = i / 2, h = i % 2;
            u32 total = 0;
            UNROLL for (int j = h; j < TILE_KEYS / 8; j += 2) total = __dp4a(bytes[strip][j], 0x01010101u, total);
            weights[strip][h] = power_of_two(peaks[strip][h] - levels[strip][h] + LIFT);
            totals[strip][h] = fmaf(__uint_as_float(total), weights[strip][h], totals[strip][h]);
        }
    }

    INLINE void raise_levels() {
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            const int strip = i / 2, h = i % 2;
            // Each row decides for itself, so that its bits do not depend on its neighbours.
            const float level = peaks[strip][h] - levels[strip][h] > SLACK ? peaks[strip][h] : levels[strip][h];
            const float factor = power_of_two(levels[strip][h] - level);
            levels[strip][h] = level;
            totals[strip][h] *= factor;
            UNROLL for (int j = 0; j < HEAD / 4; ++j) sums[strip][j / 2 * 4 + 2 * h + j % 2] *= factor;
        }
    }

    // Adds a part of the second product, which starts at `first` among the strip's sums.
    template <int COUNT>
    INLINE void add(int strip, int first, const u32 (&products)[COUNT]) {
        UNROLL for (int i = 0; i < COUNT; ++i) {
            float& sum = sums[strip][first + i];
            sum = fmaf(__uint_as_float(products[i]), weights[strip][i / 2 % 2], sum);
        }
    }

    INLINE void write(const Problem& p, const Task& task) {
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
            totals[i / 2][i % 2] = 1.0f / sum_among_lanes<4>(totals[i / 2][i % 2]);
        }
        UNROLL for (int run = 0; run < HEAD / 32; ++run) {
            const u32 channel = run * 32 + threadIdx.x % 4 * RUN;
            float2 coding[RUN];
            const Range* ranges = p.ranges + task.key_matrix * HEAD + channel;
            UNROLL for (int c = 0; c < RUN; ++c) coding[c] = __ldg(reinterpret_cast<const float2*>(&ranges[c].step));
            UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
                const int strip = i / 2, h = i % 2;
                Run result;
                UNROLL for (int c = 0; c < RUN; ++c) {
                    const float sum = sums[strip][16 * run + c / 2 * 4 + 2 * h + c % 2];
                    result[c] = fmaf(sum, totals[strip][h], coding[c].y) * coding[c].x;
                    // Rounding may take a value at the end of fp16's range half a step past it.
                    if (SATURATE && result[c] == result[c]) result[c] = clamp_magnitude(result[c], 65504.0f);
                }
                const u32 token = task.first_row + row_in_block(strip, h);
                const i64 row = (static_cast<i64>(task.item) * p.tokens + token) * p.heads + task.head;
                if (token < p.tokens) store_run<IN>(p.out, row * HEAD + channel, result);
            }
        }
    }
};
