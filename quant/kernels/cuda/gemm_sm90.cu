// The 8-bit matmul of gemm.cuh on Hopper's wgmma, for int8 and fp8, with a 16-bit OUT.
//
// One block stays on each multiprocessor and works through tiles of TILE_M x TILE_N. Its warps have roles:
//
//   a warpgroup for each 64 rows    multiplies, scales and writes y
//   the next warp                   keeps a ring of STAGES slices of x and w filled, then of hidden and up
//   the last warp                   fetches each tile's column scales and bias
//
// They meet only at barriers in shared memory, so one warpgroup can multiply while the other writes.
// The CLUSTER blocks of a cluster take tiles above one another, and each fetches a share of their common w.
#include "gemm.cuh"
#include "hopper.cuh"

struct Params {
    TensorMap x, hidden;  // boxes of TILE_M rows
    TensorMap w, up;      // boxes of TILE_N / CLUSTER rows
    TensorMap out;        // boxes of 16 rows
    Problem problem;
    Residual residual;
    u8* sum;  // where `out` points, for the sum with a residual
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int WARP_ROWS = 16, MATH_WARPS = TILE_M / WARP_ROWS, WGMMA_ROWS = 64, WGMMA_BYTES = 32;
constexpr int SLICE_STEPS = BOX_BYTES / WGMMA_BYTES;
constexpr int X_BYTES = TILE_M * BOX_BYTES, STAGE_BYTES = X_BYTES + TILE_N * BOX_BYTES;
constexpr int OUT_BOX_COLUMNS = BOX_BYTES / OUT::BYTES, OUT_BOX_BYTES = WARP_ROWS * BOX_BYTES;
constexpr int OUT_BOXES = TILE_N / OUT_BOX_COLUMNS;

struct Shared {
    u8 ring[STAGES][STAGE_BYTES];
    u8 out_boxes[MATH_WARPS][OUT_SLOTS][OUT_BOX_BYTES];
    float2 columns[TILE_N];  // scale and bias
    u64 filled[STAGES], drained[STAGES], columns_filled, columns_drained;
};
static_assert(sizeof(Shared) == SHARED_BYTES && THREADS == (MATH_WARPS + 2) * WARP);
static_assert(OUT::BYTES == 2 && TILE_N % OUT_BOX_COLUMNS == 0);

using Sums = u32[TILE_N / 2];

// An asm statement must spell out every register, so gemm_hopper.py writes the lists for this TILE_N.
#define DEFINE_WGMMA(NAME, INSTRUCTION, OPTIONS)                                                   \
    INLINE void NAME(Sums& sums, u64 x, u64 w, u32 keep) {                                         \
        asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " KEEP_OPERAND ", 0;"                   \
                     "  wgmma.mma_async.sync.aligned." WGMMA_SHAPE INSTRUCTION " " MATRIX_OPERANDS \
                     ", keep" OPTIONS "; }"                                                        \
                     : SUM_CONSTRAINTS                                                             \
                     : "l"(x), "l"(w), "r"(keep));                                                 \
    }
#if INTEGER_SUMS
DEFINE_WGMMA(main_wgmma, "k32.s32.s8.s8", "")
#else
DEFINE_WGMMA(main_wgmma, "k32.f32." X_TYPE "." W_TYPE, ", 1, 1")
#endif
DEFINE_WGMMA(low_rank_wgmma, "k16.f32." LOW_RANK_TYPE "." LOW_RANK_TYPE, ", 1, 1, 0, 0")

// Calls `work(first row, first column)` for each of this block's tiles. The blocks of a cluster take the
// same number of turns, even if one of them lies below the last row.
template <class Work>
INLINE void for_each_tile(const Problem& problem, Work work) {
    const int rows = ceil_div(problem.m, CLUSTER * TILE_M), columns = ceil_div(problem.n, TILE_N);
#pragma unroll 1
    for (int index = blockIdx.x / CLUSTER; index < rows * columns; index += gridDim.x / CLUSTER) {
        const Tile tile = tile_at(index, rows, columns);
        work((tile.row * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, tile.column * TILE_N);
    }
}

INLINE void fetch_operands(const Params& p, Shared& shared) {
    constexpr int SHARE = TILE_N / CLUSTER;
    const int share_row = blockIdx.x % CLUSTER * SHARE;
    Cursor<STAGES> cursor;
    for_each_tile(p.problem, [&](int row, int column) {
        const auto fetch = [&](const TensorMap* x, const TensorMap* w, int row_bytes) {
#pragma unroll 1
            for (int byte = 0; byte < row_bytes; byte += BOX_BYTES, cursor.advance()) {
                const Barrier filled = barrier(shared.filled[cursor.stage]);
                const u32 slice = shared_address(shared.ring[cursor.stage]);
                const u32 w_share = slice + X_BYTES + share_row * BOX_BYTES;
                barrier(shared.drained[cursor.stage]).wait(cursor.parity ^ 1);
                filled.arrive_expecting(STAGE_BYTES);
                load_box(slice, x, byte, row, filled);
                if constexpr (CLUSTER == 1) load_box(w_share, w, byte, column, filled);
                else broadcast_box(w_share, w, byte, column + share_row, filled, (1 << CLUSTER) - 1);
            }
        };
        fetch(&p.x, &p.w, p.problem.k);
        fetch(&p.hidden, &p.up, p.problem.rank * OUT::BYTES);
    });
    // A block's shared memory must outlive its neighbours' last arrivals there.
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, cursor.advance()) {
        barrier(shared.drained[cursor.stage]).wait(cursor.parity ^ 1);
    }
}

INLINE void fetch_columns(const Problem& problem, Shared& shared) {
    u32 parity = 0;
    for_each_tile(problem, [&](int, int first_column) {
        float2 columns[TILE_N / WARP];
        UNROLL for (int i = 0; i < TILE_N / WARP; ++i) {
            const int column = first_column + i * WARP + threadIdx.x % WARP;
            columns[i] = make_float2(problem.w_scale(column), problem.bias_at(column));
        }
        barrier(shared.columns_drained).wait(parity ^= 1);
        UNROLL for (int i = 0; i < TILE_N / WARP; ++i) {
            shared.columns[i * WARP + threadIdx.x % WARP] = columns[i];
        }
        barrier(shared.columns_filled).arrive();
    });
}

// One of the warps that multiply. A thread's sums[4 j + 2 h + e] is row lane / 4 + 8 h of the
// warp's 16, and column 8 j + 2 (lane % 4) + e.
struct MathWarp {
    const Params& p;
    Shared& shared;
    const u32 warp, lane;
    Cursor<STAGES> cursor;
    u32 columns_parity = 0, out_slot = 0;

    // Waits for the next slice, runs its first STEPS wgmmas, and hands it back. Meanwhile another warpgroup
    // has its own queued, so the tensor cores stay busy.
    template <int STEPS, class Wgmma>
    INLINE void consume_slice(Sums& sums, Wgmma wgmma) {
        const u32 slice = shared_address(shared.ring[cursor.stage]);
        const u64 x = matrix_descriptor(slice + warp / 4 * WGMMA_ROWS * BOX_BYTES);
        const u64 w = matrix_descriptor(slice + X_BYTES);
        barrier(shared.filled[cursor.stage]).wait(cursor.parity);
        pin(sums);
        begin_wgmmas();
        UNROLL for (int step = 0; step < STEPS; ++step) {
            wgmma(x + step * WGMMA_BYTES / 16, w + step * WGMMA_BYTES / 16, step);
        }
        finish_wgmmas();
        pin(sums);

        // Every block of the cluster writes into this stage, so each is told.
        const Barrier drained = barrier(shared.drained[cursor.stage]);
        if (CLUSTER == 1 && lane == 0) drained.arrive();
        if (CLUSTER > 1 && lane < CLUSTER) drained.arrive_in(lane);
        cursor.advance();
    }

    INLINE void multiply(Sums& sums) {
#pragma unroll 1
        for (int byte = 0; byte < p.problem.k; byte += BOX_BYTES) {
            // The very first wgmma overwrites the last tile's sums.
            consume_slice<SLICE_STEPS>(sums,
                                       [&](u64 x, u64 w, int step) { main_wgmma(sums, x, w, byte | step); });
        }
    }

    INLINE void scale(Sums& sums, const float (&x_scales)[2]) {
        barrier(shared.columns_filled).wait(columns_parity);
        columns_parity ^= 1;
        const float first_scale = shared.columns[0].x;
        UNROLL for (int j = 0; j < TILE_N / 8; ++j) {
            float4 pair = reinterpret_cast<const float4*>(shared.columns)[4 * j + lane % 4];
            // The tensor cores wait for this loop, and one scale leaves it one product for each row.
            if (ONE_W_SCALE) pair.x = pair.z = first_scale;
            UNROLL for (int h = 0; h < 2; ++h) {
                sums[4 * j + 2 * h] = finish_sum(sums[4 * j + 2 * h], x_scales[h], pair.x, pair.y);
                sums[4 * j + 2 * h + 1] = finish_sum(sums[4 * j + 2 * h + 1], x_scales[h], pair.z, pair.w);
            }
        }
        barrier(shared.columns_drained).arrive();
    }

    INLINE void add_low_rank(Sums& sums) {
        const auto wgmma = [&](u64 hidden, u64 up, int) { low_rank_wgmma(sums, hidden, up, 1); };
#pragma unroll 1
        for (int left = p.problem.rank * OUT::BYTES; left > 0; left -= BOX_BYTES) {
            // The common rank 32 fills half a slice, and the rest is zeros.
            if (left <= BOX_BYTES / 2) consume_slice<SLICE_STEPS / 2>(sums, wgmma);
            else consume_slice<SLICE_STEPS>(sums, wgmma);
        }
    }

    static INLINE u32 packed_pair(const Sums& sums, int pair) {
        return OUT::pack_pair(__uint_as_float(sums[2 * pair]), __uint_as_float(sums[2 * pair + 1]));
    }

    // Writes the warp's rows of one box of columns to shared memory, swizzled as the copy engine reads them.
    template <class Pair>
    INLINE void fill_box(u32 box, int first_column, Pair pair) const {
        UNROLL for (int chunk = 0; chunk < BOX_BYTES / 16; chunk += 2) {
            const int i = first_column / 4 + 2 * chunk;
            const u32 swizzled = lane % 16 * BOX_BYTES + ((chunk + lane / 16) ^ (lane % 8)) * 16;
            store_matrices(box + swizzled, pair(i), pair(i + 1), pair(i + 2), pair(i + 3));
        }
    }

    // y leaves through the copy engine, so that it drains while the next tile is multiplied.
    INLINE void write(const Sums& sums, int row, int column) {
        UNROLL for (int first = 0; first < TILE_N; first += OUT_BOX_COLUMNS) {
            const u32 box = shared_address(shared.out_boxes[warp][out_slot]);
            out_slot = out_slot + 1 == OUT_SLOTS ? 0 : out_slot + 1;
            if (lane == 0) await_stores<OUT_SLOTS - 1>();
            __syncwarp();
            fill_box(box, first, [&](int pair) { return packed_pair(sums, pair); });
            publish_to_copies();
            __syncwarp();
            if (lane == 0) store_box(&p.out, (column + first) * OUT::BYTES, row, box);
        }
    }

    // The residual then waits in L2 when the sums are done.
    INLINE void prefetch_residual(int row, int column) const {
        const u8* x = p.residual.x_row(min(row + static_cast<int>(lane % WARP_ROWS), p.problem.m - 1));
        UNROLL for (int box = 0; box < OUT_BOXES; box += 2) {
            const int first = min(box + static_cast<int>(lane / WARP_ROWS), OUT_BOXES - 1) * OUT_BOX_COLUMNS;
            prefetch_to_l2(x + min(column + first, p.problem.n - RUN) * OUT::BYTES);
        }
    }

    // A thread's sums are scattered pairs. Passing them through a box gives it whole runs, so that the
    // residual is read and written in full lines. No matmul hides the wait, so it is read a box ahead.
    INLINE void write_with_residual(Sums& sums, int first_row, int first_column) {
        constexpr int ROWS = WARP_ROWS / 4;
        const Residual& residual = p.residual;
        const auto row = [&](int i) { return first_row + 4 * i + static_cast<int>(lane / 8); };
        const auto column = [&](int box) {
            return first_column + box * OUT_BOX_COLUMNS + static_cast<int>(lane % 8) * RUN;
        };

        // Rounding y, and putting what fits into the warp's boxes, frees the registers that the loads need.
        u32 pairs[TILE_N / 4];
        UNROLL for (int pair = 0; pair < TILE_N / 4; ++pair) pairs[pair] = packed_pair(sums, pair);
        const auto put = [&](int box) {
            const u32 slot = shared_address(shared.out_boxes[warp][box % OUT_SLOTS]);
            __syncwarp();
            fill_box(slot, box * OUT_BOX_COLUMNS, [&](int pair) { return pairs[pair]; });
            __syncwarp();
        };
        UNROLL for (int box = 0; box < OUT_SLOTS; ++box) put(box);

        Addend<OUT> addends[ROWS];
        const u8 *x_rows[ROWS], *gate_rows[ROWS];
        UNROLL for (int i = 0; i < ROWS; ++i) {
            x_rows[i] = residual.x_row(min(row(i), p.problem.m - 1));
            gate_rows[i] = residual.gate_row(min(row(i), p.problem.m - 1));
        }
        const auto read = [&](int box) {
            UNROLL for (int i = 0; i < ROWS; ++i) {
                addends[i].read(residual, x_rows[i], gate_rows[i], min(column(box), p.problem.n - RUN));
            }
        };

        read(0);
        UNROLL for (int box = 0; box < OUT_BOXES; ++box) {
            const u8* slot = shared.out_boxes[warp][box % OUT_SLOTS];
            Words<4> results[ROWS];
            UNROLL for (int i = 0; i < ROWS; ++i) {
                const u32 in_box = 4 * i + lane / 8;
                const uint4 y = reinterpret_cast<const uint4*>(slot + in_box * BOX_BYTES)[lane % 8 ^ in_box % 8];
                results[i] = OUT::pack(addends[i].plus(OUT::unpack({y.x, y.y, y.z, y.w})));
            }
            if (box + 1 < OUT_BOXES) read(box + 1);
            if (box + OUT_SLOTS < OUT_BOXES) put(box + OUT_SLOTS);
            UNROLL for (int i = 0; i < ROWS; ++i) {
                u8* const sum = p.sum + (static_cast<i64>(row(i)) * p.problem.n + column(box)) * OUT::BYTES;
                if (row(i) < p.problem.m && column(box) < p.problem.n) {
                    *reinterpret_cast<uint4*>(sum) = {results[i][0], results[i][1], results[i][2], results[i][3]};
                }
            }
        }
        // The next tile overwrites the sums, but the compiler would keep their registers for it.
        UNROLL for (int i = 0; i < TILE_N / 2; ++i) sums[i] = 0;
    }

    INLINE void run() {
        Sums sums = {};
        for_each_tile(p.problem, [&](int tile_row, int column) {
            const int row = tile_row + warp * WARP_ROWS;
            const float x_scales[2] = {p.problem.x_scale(row + lane / 4),
                                       p.problem.x_scale(row + lane / 4 + 8)};
            if (RESIDUAL) prefetch_residual(row, column);
            multiply(sums);
            scale(sums, x_scales);
            add_low_rank(sums);
            if (RESIDUAL) write_with_residual(sums, row, column);
            else write(sums, row, column);
        });
        if (lane == 0) await_stores<0>();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    gemm_sm90(const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    // Through a shuffle, so that the compiler knows it to be the same in every lane.
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;

    if (threadIdx.x == 0) {
        if (shared_address(memory) % 1024) __trap();  // The swizzle follows address bits.
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            barrier(shared.filled[stage]).initialize(1);
            barrier(shared.drained[stage]).initialize(MATH_WARPS * CLUSTER);
        }
        barrier(shared.columns_filled).initialize(WARP);
        barrier(shared.columns_drained).initialize(MATH_WARPS * WARP);
        publish_barriers();
        publish_to_copies();
    }
    __syncthreads();
    if constexpr (CLUSTER > 1) sync_cluster();

    if (warp < MATH_WARPS) MathWarp{p, shared, warp, lane}.run();
    else if (warp > MATH_WARPS) fetch_columns(p.problem, shared);
    else if (lane == 0) fetch_operands(p, shared);
}
