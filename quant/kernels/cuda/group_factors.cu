// From the sums that frames.cu leaves for each of its blocks: the factor and the offset that a group norm
// comes to for each channel. A block takes one group of one item.
#include "elements.cuh"

struct Params {
    const float* sums;         // [items, parts, 2, channels]
    const void *weight, *bias;  // [channels], or null
    float* out;                // [2, items, channels]
    double count, eps;
    u32 items, parts, channels, groups;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

// The variance is a difference of two large numbers, so the sums of the parts are taken in double.
INLINE double total_of(double own) {
    __shared__ double all[THREADS];
    __syncthreads();
    all[threadIdx.x] = own;
    for (int half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) all[threadIdx.x] += all[threadIdx.x + half];
    }
    __syncthreads();
    return all[0];
}

extern "C" __global__ void __launch_bounds__(THREADS) group_factors(const Params p) {
    const u32 item = blockIdx.x / p.groups, width = p.channels / p.groups, first = blockIdx.x % p.groups * width;
    const float* const sums = p.sums + u64(item) * p.parts * 2 * p.channels + first;
    double sum = 0.0, squares = 0.0;
    for (u32 i = threadIdx.x; i < p.parts * width; i += THREADS) {
        const float* own = sums + u64(i / width) * 2 * p.channels + i % width;
        sum += __ldg(own), squares += __ldg(own + p.channels);
    }
    const double mean = total_of(sum) / p.count, variance = total_of(squares) / p.count - mean * mean;
    const double scale = 1.0 / sqrt((variance < 0.0 ? 0.0 : variance) + p.eps);
    for (u32 channel = first + threadIdx.x; channel < first + width; channel += THREADS) {
        const double factor = p.weight ? scale * load_one<WEIGHT>(p.weight, channel) : scale;
        p.out[item * p.channels + channel] = factor;
        p.out[(p.items + item) * p.channels + channel] =
            (p.bias ? load_one<WEIGHT>(p.bias, channel) : 0.0f) - mean * factor;
    }
}
