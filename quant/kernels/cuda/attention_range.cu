// Gathers the lowest and the highest value of each channel of v. A block takes BLOCK_KEYS keys of one head.
#include "attention_codes.cuh"

struct Params {
    HeadRows values;  // of IN
    Range* ranges;
    u32 keys, heads;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int LANES = HEAD / RUN, ROWS = THREADS / LANES;
static_assert(THREADS >= 2 * HEAD && BLOCK_KEYS % ROWS == 0);

extern "C" __global__ void __launch_bounds__(THREADS) attention_range(const Params p) {
    __shared__ float parts[ROWS][2 * HEAD];
    const u32 head = blockIdx.x % p.heads, channel = threadIdx.x % LANES * RUN;
    const Token block(blockIdx.x / p.heads, ceil_div(p.keys, BLOCK_KEYS));

    Run highest = Run{} + __int_as_float(0xFF800000), lowest_negated = highest;
#pragma unroll 8
    for (int row = 0; row < BLOCK_KEYS; row += ROWS) {
        const u32 key = min(block.row * BLOCK_KEYS + row + threadIdx.x / LANES, p.keys - 1);
        const Run run = load_run<IN>(p.values.at(block.item, key, head), channel);
        UNROLL for (int i = 0; i < RUN; ++i) {
            highest[i] = larger(highest[i], run[i]);
            lowest_negated[i] = larger(lowest_negated[i], -run[i]);
        }
    }
    UNROLL for (int i = 0; i < RUN; ++i) {
        parts[threadIdx.x / LANES][channel + i] = highest[i];
        parts[threadIdx.x / LANES][HEAD + channel + i] = lowest_negated[i];
    }
    __syncthreads();
    if (threadIdx.x >= 2 * HEAD) return;
    float bound = parts[0][threadIdx.x];
    UNROLL for (int row = 1; row < ROWS; ++row) bound = larger(bound, parts[row][threadIdx.x]);
    Range& range = p.ranges[(block.item * p.heads + head) * HEAD + threadIdx.x % HEAD];
    atomicMax(threadIdx.x < HEAD ? &range.highest : &range.lowest_negated, ordered(bound));
}
