// A convolution of int8 codes with 3 x 3 taps in each of some frames, on mma.sync. Its input has its border.
//
// A frame's pixels are counted straight through its lines, so a tap is a fixed distance from its pixel. A
// tile is ROWS of them, and the two results that straddle the end of each line are dropped. One stage holds
// 32 channels of ROWS + 2 pixels, which serve the three taps along a line:
//
//     for each frame and line of taps       the int32 sums are weighed by its scale, into f32
//         for each 32 channels              one stage
//             for each of the three taps    4 x TILES products in each warp
#include "ampere.cuh"
#include "elements.cuh"
#include "mma.cuh"

struct Params {
    const u8* codes;             // [frames + depth - 1, chunks, lines, pixels, 32]
    const float* scales;         // [frames + depth - 1, lines]
    const u8* weights;           // [tiles across, depth * 3, chunks, 3, COLUMNS, 32], see `Int8Weight`
    const float* weight_scales;  // [tiles across * COLUMNS]
    u8* out;                     // [frames, lines - 2, pixels - 2, outputs]
    i64 out_frame;               // in elements
    i64 next_chunk, next_line, next_frame;  // in bytes, from one stage's codes to those of the next
    u32 frames, depth, lines, pixels, chunks, outputs;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

DEFINE_MMA(Mma, "m16n8k32.row.col.s32.s8.s8.s32")

// Warps lie two abreast, and each has 64 pixels by TILES * 8 outputs.
constexpr int ROW_BYTES = 32, WARP_ROWS = 64, ROWS = THREADS, COLUMNS = 2 * TILES * 8, MOST_DEPTH = 3;
constexpr int INPUT_BYTES = (ROWS + 8) * ROW_BYTES, WEIGHT_BYTES = 3 * COLUMNS * ROW_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + WEIGHT_BYTES;
static_assert(SHARED_BYTES == STAGES * STAGE_BYTES + MOST_DEPTH * 3 * ROWS * sizeof(float));

// Every other four rows swap their halves, so that any eight rows in a run lie in different banks.
INLINE u32 swizzled(u32 row, u32 half) { return row * ROW_BYTES + (half ^ row / 4 % 2) * CHUNK_BYTES; }

// Walks through the stages, in the order in which they are used. The last tile reads past its plane, for
// results that are dropped, so the codes are followed by that much spare room.
struct Loader {
    const u8 *input, *weights;
    u32 left, chunk = 0, line = 0;

    INLINE void load(const Params& p, u32 stage) {
        const u32 own = stage + swizzled(threadIdx.x / 2, threadIdx.x % 2);
        constexpr int AT_ONCE = THREADS * CHUNK_BYTES;
        const auto copy = [&](u32 target, const u8* source, int bytes) {
            UNROLL for (int i = 0; i < bytes; i += AT_ONCE) {
                const bool has_a_part = i + AT_ONCE <= bytes || threadIdx.x < bytes % AT_ONCE / CHUNK_BYTES;
                if (left && has_a_part) copy_async(target + i, source + i, true);
            }
        };
        copy(own, input, (ROWS + 2) * ROW_BYTES);
        copy(own + INPUT_BYTES, weights, WEIGHT_BYTES);
        commit_copies();
        left -= left > 0, weights += WEIGHT_BYTES;
        const bool ends_line = ++chunk == p.chunks, ends_frame = ends_line && ++line == 3;
        input += ends_frame ? p.next_frame : ends_line ? p.next_line : p.next_chunk;
        chunk = ends_line ? 0 : chunk, line = ends_frame ? 0 : line;
    }
};

// `meanwhile` is called once the tensor cores have work.
template <class Work>
INLINE void multiply(u32 stage, u32 (&sums)[4][TILES][4], Work meanwhile) {
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u32 column = warp % 2 * TILES * 8 + lane / 16 * 8 + lane % 8;
    const u32 weights = stage + INPUT_BYTES + swizzled(column, lane / 8 % 2);
    UNROLL for (int tap = 0; tap < 3; ++tap) {
        u32 b[TILES][2];
        UNROLL for (int j = 0; j < TILES; j += 2) {
            const u32 address = weights + (tap * COLUMNS + j * 8) * ROW_BYTES;
            load_matrices(address, b[j][0], b[j][1], b[j + 1][0], b[j + 1][1]);
        }
        const u32 input = stage + swizzled(warp / 2 * WARP_ROWS + lane % 16 + tap, lane / 16);
        UNROLL for (int i = 0; i < 4; ++i) {
            u32 a[4];
            load_matrices(input + i * 16 * ROW_BYTES, a[0], a[1], a[2], a[3]);
            UNROLL for (int j = 0; j < TILES; ++j) Mma::add(sums[i][j], a, b[j]);
        }
        if (tap == 0) meanwhile();
    }
}

// Of a thread's eight rows, counted in its tile.
INLINE u32 row_of(int i) { return threadIdx.x / (2 * WARP) * WARP_ROWS + threadIdx.x % WARP / 4 + i * 8; }

// The weights' rows were dealt so that a thread's columns of all its tiles are neighbouring outputs.
INLINE void store(const Params& p, const float (&totals)[4][TILES][4], u32 frame, u32 first, u32 tile_across) {
    const u32 output = tile_across * COLUMNS + (threadIdx.x / WARP % 2 * 4 + threadIdx.x % 4) * 2 * TILES;
    float factors[2 * TILES];
    UNROLL for (int j = 0; j < 2 * TILES; ++j) factors[j] = __ldg(p.weight_scales + output + j);
    UNROLL for (int i = 0; i < 8; ++i) {
        const u32 line = (first + row_of(i)) / p.pixels, pixel = (first + row_of(i)) % p.pixels;
        if (line >= p.lines - 2 || pixel >= p.pixels - 2 || output >= p.outputs) continue;
        const i64 index = frame * p.out_frame + (i64(line) * (p.pixels - 2) + pixel) * p.outputs + output;
        const auto pair = [&](int j) {
            const float* own = totals[i / 2][j] + i % 2 * 2;
            return OUT::pack_pair(own[0] * factors[2 * j], own[1] * factors[2 * j + 1]);
        };
        u8* const address = p.out + index * OUT::BYTES;
        if constexpr (TILES == 4) {
            *reinterpret_cast<uint4*>(address) = make_uint4(pair(0), pair(1), pair(2), pair(3));
        } else {
            UNROLL for (int j = 0; j < TILES; j += 2) {
                reinterpret_cast<uint2*>(address)[j / 2] = {pair(j), pair(j + 1)};
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) convolve_sm80(const Params p) {
    extern __shared__ __align__(256) u8 shared[];
    // Blocks that run together read the same pixels, of neighbouring frames.
    const u32 across = ceil_div(p.outputs, COLUMNS), tile_across = blockIdx.x % across;
    const u32 frame = blockIdx.x / across % p.frames, first = blockIdx.x / across / p.frames * ROWS;
    const u32 segments = p.depth * 3, stages = shared_address(shared);
    const u32 count = segments * p.chunks, own = threadIdx.x * CHUNK_BYTES;
    Loader loader{p.codes + u64(frame) * p.chunks * p.next_chunk + u64(first) * ROW_BYTES + own,
                  p.weights + u64(tile_across) * count * WEIGHT_BYTES + own, count};
    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) loader.load(p, stages + stage * STAGE_BYTES);

    // The integer sums are never cleared. So each is weighed by how much its scale exceeds the next one's.
    float* const scales = reinterpret_cast<float*>(shared + STAGES * STAGE_BYTES);
    const u32 own_line = min((first + threadIdx.x) / p.pixels, p.lines - 3);
    float next = 0.0f;
    UNROLL for (int i = MOST_DEPTH * 3 - 1; i >= 0; --i) {
        const float scale = i < segments ? __ldg(p.scales + (frame + i / 3) * p.lines + own_line + i % 3) : 0.0f;
        scales[i * ROWS + threadIdx.x] = scale - next, next = scale;
    }

    float totals[4][TILES][4] = {};
    u32 sums[4][TILES][4] = {}, stage = 0;
    for (u32 segment = 0; segment < segments; ++segment) {
        _Pragma("unroll 1") for (u32 chunk = 0; chunk < p.chunks; ++chunk) {
            await_copies<STAGES - 2>();
            const u32 free = stages + (stage ? stage - 1 : STAGES - 1) * STAGE_BYTES;
            multiply(stages + stage * STAGE_BYTES, sums, [&] { loader.load(p, free); });
            stage = stage == STAGES - 1 ? 0 : stage + 1;
        }
        UNROLL for (int i = 0; i < 8; ++i) {
            const float scale = scales[segment * ROWS + row_of(i)];
            UNROLL for (int j = 0; j < 2 * TILES; ++j) {
                float& total = totals[i / 2][j / 2][i % 2 * 2 + j % 2];
                total = fmaf(float(int(sums[i / 2][j / 2][i % 2 * 2 + j % 2])), scale, total);
            }
        }
    }
    store(p, totals, frame, first, tile_across);
}
