// The 8-bit matmul of gemm.cuh on mma.sync: int8 from sm_80, fp8 from sm_89.
//
// A block computes 128 x TILE_N of y, and each warp 64 x 64 of that. Operands come through a ring of
// STAGES slices, each 64 bytes of every row. A 16-bit mma takes its fragments in the same bytes as an
// 8-bit one, so the low-rank term runs through the same loop.
#include "ampere.cuh"
#include "gemm.cuh"
#include "mma.cuh"

struct Params {
    Problem problem;
    const u8 *x, *w;
    const u8 *hidden, *up;  // [M, rank] and [N, rank] of OUT
    void* out;
    Residual residual;
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int TILE_M = 128, WARP_TILE = 64, SLICE_BYTES = 64;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * SLICE_BYTES;
constexpr int ROWS_PER_PASS = THREADS / (SLICE_BYTES / CHUNK_BYTES);
static_assert(THREADS == TILE_M / WARP_TILE * (TILE_N / WARP_TILE) * WARP);
static_assert(SHARED_BYTES == STAGES * STAGE_BYTES && STAGES >= 3);

using Sums = u32[4][8][4];  // [16 rows][8 columns][as mma.sync spreads them over a warp]

struct Fragments {
    u32 x[4][4], w[8][2];
};

DEFINE_MMA(MainMma, "m16n8k32.row.col." SUM_TYPE "." X_TYPE "." W_TYPE "." SUM_TYPE)

// Chunks are swizzled so that the 8 rows of one ldmatrix fall in 8 different groups of banks.
INLINE u32 chunk_offset(u32 row, u32 chunk) {
    return row * SLICE_BYTES + (chunk ^ (row / 2 % 4)) * CHUNK_BYTES;
}

// mma.sync gives a thread two neighbouring columns of every 8. With w's rows shuffled this way within
// each 32, those of four mmas add up to one run, and y is written in 16-byte pieces.
INLINE u32 shuffled_row(u32 row) { return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2; }

struct Corner {
    int row, column;
};

INLINE Corner warp_corner() {
    const int warp = threadIdx.x / WARP;
    return {warp % 2 * WARP_TILE, warp / 2 * WARP_TILE};
}

template <class Mma>
INLINE void accumulate(Sums& sums, const Problem& problem, Corner tile, const u8* x, const u8* w,
                       int row_bytes) {
    extern __shared__ __align__(128) u8 ring[];
    const u32 base = shared_address(ring), lane = threadIdx.x % WARP;
    const u32 copy_row = threadIdx.x / 4, copy_chunk = threadIdx.x % 4;

    const u8* sources[(TILE_M + TILE_N) / ROWS_PER_PASS];
    UNROLL for (int row = 0; row < TILE_M + TILE_N; row += ROWS_PER_PASS) {
        const i64 x_row = min(tile.row + row + static_cast<int>(copy_row), problem.m - 1);
        const i64 w_row =
            min(tile.column + row - TILE_M + static_cast<int>(shuffled_row(copy_row)), problem.n - 1);
        sources[row / ROWS_PER_PASS] = row < TILE_M ? x + x_row * row_bytes : w + w_row * row_bytes;
    }

    // Slices past the end are zero-filled and never used. Fetching them keeps every wait the same.
    const auto fetch = [&](int slice, int stage) {
        const int offset = slice * SLICE_BYTES + copy_chunk * CHUNK_BYTES;
        const bool valid = offset < row_bytes;
        const u32 destination = base + stage * STAGE_BYTES + chunk_offset(copy_row, copy_chunk);
        UNROLL for (int row = 0; row < TILE_M + TILE_N; row += ROWS_PER_PASS) {
            copy_async(destination + row * SLICE_BYTES, sources[row / ROWS_PER_PASS] + (valid ? offset : 0),
                       valid);
        }
        commit_copies();
    };

    const Corner corner = warp_corner();
    const auto load = [&](Fragments& f, int stage, int half) {
        const u32 slice = base + stage * STAGE_BYTES;
        const u32 x_at = slice + chunk_offset(corner.row + lane % 16, 2 * half + lane / 16);
        const u32 w_at =
            slice + chunk_offset(TILE_M + corner.column + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2);
        UNROLL for (int i = 0; i < 4; ++i) {
            load_matrices(x_at + i * 16 * SLICE_BYTES, f.x[i][0], f.x[i][1], f.x[i][2], f.x[i][3]);
            load_matrices(w_at + i * 16 * SLICE_BYTES, f.w[2 * i][0], f.w[2 * i][1], f.w[2 * i + 1][0],
                          f.w[2 * i + 1][1]);
        }
    };
    const auto multiply = [&](const Fragments& f) {
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int j = 0; j < 8; ++j) Mma::add(sums[i][j], f.x[i], f.w[j]);
        }
    };

    UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage, stage);
    await_copies<STAGES - 2>();

    // Each half of a slice is loaded into registers while the other is multiplied.
    Fragments first, second;
    load(first, 0, 0);
    // Four stages follow from the slice by a mask. Counting them would spill registers on sm_86 and sm_89.
    constexpr bool BY_MASK = STAGES == 4;
    int stage = 0, spent_stage = STAGES - 1;
#pragma unroll 1
    for (int slice = 0; slice < ceil_div(row_bytes, SLICE_BYTES); ++slice) {
        load(second, stage, 1);
        fetch(slice + STAGES - 1, BY_MASK ? (slice + 3) & 3 : spent_stage);
        multiply(first);
        await_copies<STAGES - 2>();
        spent_stage = stage;
        stage = BY_MASK ? (slice + 1) & 3 : stage + 1 == STAGES ? 0 : stage + 1;
        load(first, stage, 0);
        multiply(second);
    }
    await_copies<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS) gemm_sm80(const Params p) {
    const Problem& problem = p.problem;
    const Tile index = tile_at(blockIdx.x, ceil_div(problem.m, TILE_M), ceil_div(problem.n, TILE_N));
    const Corner tile = {index.row * TILE_M, index.column * TILE_N};

    if (p.residual.x.base) {
        // The residual then waits in L2 when the sums are done.
        const u8* x = p.residual.x_row(min(tile.row + static_cast<int>(threadIdx.x % TILE_M), problem.m - 1));
        UNROLL for (int column = 0; column < TILE_N; column += LINE_BYTES / OUT::BYTES) {
            prefetch_to_l2(x + min(tile.column + column, problem.n - RUN) * OUT::BYTES);
        }
    }

    Sums sums = {};
    accumulate<MainMma>(sums, problem, tile, p.x, p.w, problem.k);

    // The thread holds rows first_row + 8 r, and in each two runs, 32 columns apart.
    const int first_row = tile.row + warp_corner().row + threadIdx.x % WARP / 4;
    const int first_column = tile.column + warp_corner().column + threadIdx.x % 4 * RUN;
    const auto sum = [&](int r, int run, int i) -> u32& {
        return sums[r / 2][4 * run + i / 2][r % 2 * 2 + i % 2];
    };

    float x_scales[8];
    UNROLL for (int r = 0; r < 8; ++r) x_scales[r] = problem.x_scale(first_row + 8 * r);
    UNROLL for (int run = 0; run < 2; ++run) {
        UNROLL for (int i = 0; i < RUN; ++i) {
            const int column = first_column + 32 * run + i;
            const float w_scale = problem.w_scale(column), bias = problem.bias_at(column);
            UNROLL for (int r = 0; r < 8; ++r) {
                sum(r, run, i) = finish_sum(sum(r, run, i), x_scales[r], w_scale, bias);
            }
        }
    }

    if (problem.rank) accumulate<LowRankMma>(sums, problem, tile, p.hidden, p.up, 2 * problem.rank);

    const auto values = [&](int r, int run) {
        Run y;
        UNROLL for (int i = 0; i < RUN; ++i) y[i] = __uint_as_float(sum(r, run, i));
        return y;
    };
    const auto write = [&](int r, int run, const Run& y) {
        const int row = first_row + 8 * r, column = first_column + 32 * run;
        if (row < problem.m && column < problem.n) {
            store_run<OUT>(p.out, static_cast<i64>(row) * problem.n + column, y);
        }
    };
    const Residual& residual = p.residual;
    if (OUT::BYTES > 2 || !residual.x.base) {
        UNROLL for (int i = 0; i < 16; ++i) write(i / 2, i % 2, values(i / 2, i % 2));
        return;
    }

    // Rounding y first frees the registers to ask for all of the residual at once. A load that followed a
    // store would not start before it.
    Words<2 * OUT::BYTES> rounded[16];
    const u8* gate_rows[8];
    UNROLL for (int r = 0; r < 8; ++r) gate_rows[r] = residual.gate_row(min(first_row + 8 * r, problem.m - 1));
    UNROLL for (int i = 0; i < 16; ++i) rounded[i] = OUT::pack(values(i / 2, i % 2));
    Addend<OUT> addends[16];
    UNROLL for (int i = 0; i < 16; ++i) {
        const u8* x_row = residual.x_row(min(first_row + i / 2 * 8, problem.m - 1));
        addends[i].read(residual, x_row, gate_rows[i / 2], min(first_column + i % 2 * 32, problem.n - RUN));
    }
    UNROLL for (int i = 0; i < 16; ++i) write(i / 2, i % 2, addends[i].plus(OUT::unpack(rounded[i])));
}
