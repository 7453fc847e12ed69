// The pass between convolutions: a formula of frames, written channels last with a border, or only summed.
//
// A block works along a part of one line. `lanes` neighbouring threads share a pixel, and each thread has
// RUNS runs of 8 channels at a time:
//
//     with a mean over the channels    all are in one pixel, so that the mean takes only shuffles
//     without                          all are the same channels, of pixels that lie `slots` apart
//
// The number of channels is no macro, so that a few kernels serve a whole decoder.
#include "formula.cuh"
#include "rows.cuh"

// Index i of an axis is i / inner steps of `outer` and i % inner of `step`, in bytes. So a pixel can be
// repeated, or come from the channels of a coarser one.
struct Axis {
    i64 outer, step;
    u64 inner;

    INLINE i64 at(u32 i) const { return i / u32(inner) * outer + i % u32(inner) * step; }
};

struct Located {
    const u8* base;
    i64 item;
    Axis frames, lines, pixels, channels;
};

enum Border : u32 { ZEROS, REPLICATE, REFLECT, CIRCULAR };

struct Params {
    Located operands[OPERANDS];
    u8* out;
    i64 out_item, out_frame, out_line, out_pixel, out_channel;
    float numbers[NUMBERS];
    int first_item, first_frame, first_line, first_pixel;  // where the result's corner lies in the operands
    u32 frames, lines, pixels, out_channels;               // of the result
    int height, width;                                     // of the operands
    u32 channels;
    Border border;
    u32 parts, part_pixels, lanes, slots;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

INLINE u32 within(int i, int size, Border border) {
    if (border == REFLECT) i = i < 0 ? -i : i < size ? i : 2 * size - 2 - i;
    if (border == CIRCULAR) i = i < 0 ? i + size : i < size ? i : i - size;
    return min(max(i, 0), size - 1);
}

// Where a thread's runs are in the operands. Those outside read something valid, which spares branches.
struct Place {
    u32 pixel[RUNS], channel[RUNS];
};

// INNER is that of its pixels' axis, or 0 if all pixels of a line are the same. All its loads start at once.
template <class T, bool PACKED, int INNER>
struct Operand {
    static constexpr int KEPT = INNER || HAS_MEAN ? RUNS : 1;
    Words<2 * T::BYTES> words[PACKED ? KEPT : 1];
    Run values[PACKED ? 1 : KEPT];

    INLINE Operand(const Located& own, const u8* line, const Place& place, u32 channels) {
        UNROLL for (int i = 0; i < KEPT; ++i) {
            const u8* pixel = line;
            if constexpr (INNER > 0) pixel += place.pixel[i] / INNER * own.pixels.outer;
            if constexpr (INNER > 1) pixel += place.pixel[i] % INNER * own.pixels.step;
            if constexpr (PACKED) {
                words[i] = load_words<T>(pixel + place.channel[i] * T::BYTES);
            } else {
                UNROLL for (int j = 0; j < RUN; ++j) {
                    const u32 channel = min(place.channel[i] + j, channels - 1);
                    values[i][j] = load_one<T>(pixel + own.channels.at(channel), 0);
                }
            }
        }
    }
    INLINE Run operator()(int run) const {
        if constexpr (PACKED) return T::unpack(words[run % KEPT]);
        else return values[run % KEPT];
    }
};

struct Formula {
    const Params& p;
    const u8* lines[OPERANDS];

    template <int, class Sum>
    INLINE float mean_of(Sum sum_of_run) const {
        float sum = sum_of_run(0);
        UNROLL for (int i = 1; i < RUNS; ++i) sum += sum_of_run(i);
        UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
            if (mask < p.lanes) sum += __shfl_xor_sync(ALL_LANES, sum, mask);
        }
        return __fdividef(sum, p.channels);
    }

    template <class Take>
    INLINE void operator()(const Place& place, Take take) const {
        FORMULA
        UNROLL for (int i = 0; i < RUNS; ++i) take(i, result(i));
    }
};

INLINE void store(const Params& p, u8* pixel, u32 channel, Run run) {
    if constexpr (IS_RAGGED) {
        UNROLL for (int i = 0; i < RUN; ++i) run[i] = channel + i < p.channels ? run[i] : 0.0f;
    }
    if constexpr (OUT_IS_PACKED) {
        store_run<OUT>(pixel, channel, run);
    } else {
        const auto words = OUT::pack(run);
        UNROLL for (int i = 0; i < RUN; ++i) {
            if (channel + i >= p.out_channels) break;
            u8* address = pixel + (channel + i) * p.out_channel;
            if constexpr (OUT::BYTES == 4) *reinterpret_cast<u32*>(address) = words[i];
            else *reinterpret_cast<u16*>(address) = words[i / 2] >> i % 2 * 16;
        }
    }
}

// Each channel's sum over the block, in an order that depends on the shapes alone.
INLINE void store_sums(const Params& p, const Run& own, float* sums) {
    __shared__ float all[MOST_THREADS * RUN];
    __syncthreads();
    UNROLL for (int i = 0; i < RUN; ++i) all[threadIdx.x * RUN + i] = own[i];
    __syncthreads();
    for (u32 channel = threadIdx.x; channel < p.channels; channel += blockDim.x) {
        float sum = 0.0f;
        for (u32 slot = 0; slot < p.slots; ++slot) sum += all[slot * p.lanes * RUN + channel];
        sums[channel] = sum;
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS) frames(const Params p) {
    const u32 part = blockIdx.x % p.parts, line = blockIdx.x / p.parts % p.lines;
    const u32 plane = blockIdx.x / p.parts / p.lines, frame = plane % p.frames, item = plane / p.frames;
    const int y = p.first_line + int(line);
    Formula formula{p};
    UNROLL for (int i = 0; i < OPERANDS; ++i) {
        const Located& own = p.operands[i];
        formula.lines[i] = own.base + (p.first_item + item) * own.item + own.frames.at(p.first_frame + frame) +
                           own.lines.at(within(y, p.height, p.border));
    }
    u8* const out = p.out + item * p.out_item + frame * p.out_frame + line * p.out_line;
    const u32 filled = u32(y) < p.height ? p.width : 0;

    const u32 lane = threadIdx.x % p.lanes, slot = threadIdx.x / p.lanes;
    const u32 end = min((part + 1) * p.part_pixels, p.pixels), own_end = slot < p.slots ? end : 0;
    Run sums = {}, squares = {};
    for (u32 first = part * p.part_pixels; first < end; first += p.slots * (HAS_MEAN ? 1 : RUNS)) {
        const auto pixel_of = [&](int run) { return first + slot + (HAS_MEAN ? 0 : run * p.slots); };
        Place place;
        UNROLL for (int i = 0; i < RUNS; ++i) {
            place.pixel[i] = p.first_pixel + pixel_of(i);
            place.channel[i] = (lane + (HAS_MEAN ? i * p.lanes : 0)) * RUN;
        }
        if (place.pixel[0] >= p.width || place.pixel[RUNS - 1] >= p.width) {
            UNROLL for (int i = 0; i < RUNS; ++i) place.pixel[i] = within(place.pixel[i], p.width, p.border);
        }
        formula(place, [&](int run, const Run& values) {
            if (pixel_of(run) >= own_end) return;
            if constexpr (SUMS) {
                sums = add_of(sums, values), squares = fma_of(values, values, squares);
            } else {
                u8* const pixel = out + pixel_of(run) * p.out_pixel;
                // Left of the first pixel, the unsigned index wraps round.
                const bool is_zero = p.border == ZEROS && p.first_pixel + pixel_of(run) >= filled;
                if (is_zero) store(p, pixel, place.channel[run], Run{});
                else store(p, pixel, place.channel[run], values);
            }
        });
    }
    if constexpr (SUMS) {
        float* const own = reinterpret_cast<float*>(p.out) + u64(blockIdx.x) * 2 * p.channels;
        store_sums(p, sums, own);
        store_sums(p, squares, own + p.channels);
    }
}
