// Rounds frames to int8 for convolve_sm80.cu, with one scale for each line. A block takes a line.
//
// Each group of GROUP channels is first turned by a Hadamard matrix, whose factor is left out. A group is
// every `lanes`th run of a pixel: a thread then has one to itself, and neighbours still read neighbours.
#include "elements.cuh"

struct Params {
    const u8* values;  // [frames, lines, pixels, channels]
    u8* codes;         // [frames, channels / 32, lines, pixels, 32]
    float* scales;     // [frames, lines]
    u32 lines, pixels, channels, unused;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int RUNS = GROUP / RUN, CHUNK = 32;

INLINE void load_turned(const Params& p, u32 pixel, u32 lane, Run (&runs)[RUNS]) {
    const i64 first = (i64(blockIdx.x) * p.pixels + pixel) * p.channels + lane * RUN;
    UNROLL for (int i = 0; i < RUNS; ++i) runs[i] = load_run<IN>(p.values, first + i * (p.channels / RUNS));
    UNROLL for (int apart = 1; apart < GROUP; apart *= 2) {
        UNROLL for (int i = 0; i < GROUP; ++i) {
            if (i & apart) continue;
            float &a = runs[i / RUN][i % RUN], &b = runs[(i + apart) / RUN][(i + apart) % RUN];
            const float sum = a + b;
            b = a - b, a = sum;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) line_codes(const Params p) {
    __shared__ float peaks[THREADS / WARP];
    const u32 lanes = p.channels / GROUP, groups = p.pixels * lanes;
    Run runs[RUNS];
    float peak = 0.0f;
    for (u32 group = threadIdx.x; group < groups; group += THREADS) {
        load_turned(p, group / lanes, group % lanes, runs);
        UNROLL for (int i = 0; i < RUNS; ++i) peak = larger_magnitude(peak, largest_magnitude(runs[i]));
    }
    peak = largest_among_lanes<WARP>(peak);
    if (threadIdx.x % WARP == 0) peaks[threadIdx.x / WARP] = peak;
    __syncthreads();
    UNROLL for (int i = 0; i < THREADS / WARP; ++i) peak = larger_magnitude(peak, peaks[i]);
    const float scale = scale_for(peak, I8::LIMIT), factor = 1.0f / scale;
    if (threadIdx.x == 0) p.scales[blockIdx.x] = scale;

    // A line is too long to keep, so it is read again, from the cache.
    const u32 frame = blockIdx.x / p.lines, line = blockIdx.x % p.lines;
    for (u32 group = threadIdx.x; group < groups; group += THREADS) {
        const u32 pixel = group / lanes, lane = group % lanes;
        load_turned(p, pixel, lane, runs);
        UNROLL for (int i = 0; i < RUNS; i += 2) {
            const u64 chunk = u64(frame) * (p.channels / CHUNK) + (lane * GROUP + i * RUN) / CHUNK;
            u8* const address = p.codes + ((chunk * p.lines + line) * p.pixels + pixel) * CHUNK + i * RUN % CHUNK;
            const Words<2> low = I8::pack(runs[i] * factor), high = I8::pack(runs[i + 1] * factor);
            *reinterpret_cast<uint4*>(address) = make_uint4(low[0], low[1], high[0], high[1]);
        }
    }
}
