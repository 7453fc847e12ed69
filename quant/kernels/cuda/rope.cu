// The RMS norm and the rotary embedding of queries and keys, a block to a row of either.
#include "turn.cuh"

struct Params {
    Rows first, second;  // of IN
    const void *first_weight, *second_weight;
    Rows table;  // of TABLE
    Rows into;   // null to work in place
    i64 head_bytes, into_head_bytes;  // from one head to the next
    u32 tensors, tokens;
    float eps;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) rope(const Params p) {
    // The two blocks of a token are neighbours, so the second finds the table in L2.
    const bool second = blockIdx.x % p.tensors;
    const Token token(blockIdx.x / p.tensors, p.tokens);
    u8* const row = second ? p.second.at(token.item, token.row) : p.first.at(token.item, token.row);
    const void* const weight = second ? p.second_weight : p.first_weight;

    Run runs[RUNS];
    UNROLL for (int i = 0; i < RUNS; ++i) runs[i] = load_run<IN>(row + valid_column(i) / HEAD * p.head_bytes, in_head());
    norm_and_turn(runs, weight, p.eps, p.table.at(token.item, token.row));
    u8* const into = p.into.base ? p.into.at(token.item, token.row) : row;
    UNROLL for (int i = 0; i < RUNS; ++i) {
        if (is_inside(i)) store_run<IN>(into + column(i) / HEAD * p.into_head_bytes, in_head(), runs[i]);
    }
}
