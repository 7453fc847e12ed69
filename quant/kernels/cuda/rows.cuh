// What the fused passes and the matmuls' epilogue share: strided activations, and the residual sum.
#pragma once
#include "elements.cuh"

// A tensor [items, rows, columns] whose columns are dense. Packed by rows.py.
struct Rows {
    u8* base;
    i64 item_bytes, row_bytes;  // 0 where one serves all

    INLINE u8* at(u32 item, u32 row) const { return base + item * item_bytes + row * row_bytes; }
};

// A row of the flattened batch.
struct Token {
    u32 item, row;

    INLINE Token(u32 index, u32 tokens) : item(index / tokens), row(index % tokens) {}

    // Its row in a table of modulations. Without `entries`, one row serves the whole item.
    INLINE const u8* in_table(const Rows& table, const int* entries) const {
        return table.at(item, entries ? __ldg(entries + row) : 0);
    }
};

// Turns a result y into x + gate * y. Packed by rows.py.
struct Residual {
    Rows x;     // null for no residual
    Rows gate;  // a table, or null for a plain sum
    const int* entries;
    i64 tokens;

    INLINE const u8* x_row(u32 index) const {
        const Token token(index, tokens);
        return x.at(token.item, token.row);
    }
    INLINE const u8* gate_row(u32 index) const { return Token(index, tokens).in_table(gate, entries); }
};

// One run of a residual and of its gate, still packed, so that many can be asked for before any is used.
template <class T>
struct Addend {
    Words<2 * T::BYTES> x, gate;

    INLINE void read(const Residual& residual, const u8* x_row, const u8* gate_row, u32 column) {
        x = load_words<T>(x_row + column * T::BYTES);
        gate = T::pack(Run{} + 1.0f);
        if (residual.gate.base) gate = load_words<T>(gate_row + column * T::BYTES);
    }

    INLINE Run plus(const Run& y) const {
        Run sum = T::unpack(x);
        const Run factors = T::unpack(gate);
        UNROLL for (int i = 0; i < RUN; ++i) sum[i] = fmaf(factors[i], y[i], sum[i]);
        return sum;
    }
};

template <int LANES>
INLINE float sum_among_lanes(float sum) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, mask);
    return sum;
}

// Each use in a kernel needs its own SLOT, since no barrier follows the reads. The order of the terms
// depends on the row's width alone, so every card gives the same bits.
template <int WARPS, int SLOT>
INLINE float sum_in_block(float sum) {
    __shared__ float sums[WARPS];
    sum = sum_among_lanes<WARP>(sum);
    if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    sum = sums[0];
    UNROLL for (int warp = 1; warp < WARPS; ++warp) sum += sums[warp];
    return sum;
}

INLINE float sum_of_squares(const Run& run) {
    float sum = run[0] * run[0];
    UNROLL for (int i = 1; i < RUN; ++i) sum = fmaf(run[i], run[i], sum);
    return sum;
}

// With PLUS_ONE, the factors are stored as their distance from one.
template <bool PLUS_ONE>
INLINE Run scaled(Run run, const Run& factors) {
    UNROLL for (int i = 0; i < RUN; ++i) {
        run[i] = PLUS_ONE ? fmaf(run[i], factors[i], run[i]) : run[i] * factors[i];
    }
    return run;
}
