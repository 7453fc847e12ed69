// Makes the codes of queries, or with KEYS of keys, a block to a token. The norm and the rotary embedding are
// part of the same pass, and their result is written back over x for the check to read.
#include "attention_codes.cuh"
#include "turn.cuh"

struct Params {
    HeadRows x;  // of IN
    Rows table;  // of TABLE
    Rows mask;   // of f32, a value a row, or null
    const void *weight, *survey;
    u8* codes;
    float* notes;  // for each head and token: a query's scale, or a key's scale and bias
    u32 tokens, first_token, padded_tokens;
    float eps, to_logits;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int HEADS = COLUMNS / HEAD, LANES = HEAD / RUN;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_rows(const Params p) {
    const Token token(blockIdx.x, p.tokens);
    Run runs[RUNS];
    UNROLL for (int i = 0; i < RUNS; ++i) {
        runs[i] = load_run<IN>(p.x.at(token.item, token.row, valid_column(i) / HEAD), in_head());
    }
    norm_and_turn(runs, p.weight, p.eps, p.table.at(token.item, token.row));

    const u32 place = p.first_token + token.row;
    const float mask = KEYS && p.mask.base ? load_one<F32>(p.mask.at(token.item, token.row), 0) * LOG2_E : 0.0f;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        const u32 head = valid_column(i) / HEAD;
        const auto surveyed = [&](int row) {
            const u32 first = ((token.item * SURVEY_ROWS + row) * (HEADS / GROUP) + head / GROUP) * HEAD;
            return load_run<IN>(p.survey, first + in_head());
        };
        Run& run = runs[i];
        // A block may take either this way or that through floats, and must get the same bits.
        if (NORM_SPAN) run = IN::unpack(IN::pack(run));
        u8* const source = p.x.rows.at(token.item, token.row) + head * p.x.head_bytes;
        if (NORM_SPAN && is_inside(i)) store_run<IN>(source, in_head(), run);
        const Run centre = surveyed(KEYS ? KEY_CENTRE : QUERY_CENTRE);
        UNROLL for (int j = 0; j < RUN; ++j) run[j] -= centre[j];

        // What the queries' centre adds to this key's logit is kept in full precision.
        float bias = 0.0f;
        if constexpr (KEYS) {
            const Run query = surveyed(QUERY_CENTRE);
            UNROLL for (int j = 0; j < RUN; ++j) bias = fmaf(query[j], run[j], bias);
            bias = fmaf(sum_among_lanes<LANES>(bias), p.to_logits, mask);
        }

        run = scaled<false>(run, surveyed(KEYS ? KEY_FACTOR : QUERY_FACTOR));
        rotate(run);
        const auto [codes, scale] = quantized(run);
        if (!is_inside(i)) continue;

        const i64 first = static_cast<i64>(token.item * HEADS + head) * p.padded_tokens;
        *reinterpret_cast<uint2*>(p.codes + first * HEAD + swizzled<HEAD>(place, in_head())) = codes;
        if (in_head()) continue;
        if constexpr (KEYS) reinterpret_cast<float2*>(p.notes)[first + place] = make_float2(scale / 8, bias);
        else p.notes[first + place] = scale / 8 * p.to_logits;
    }
}
