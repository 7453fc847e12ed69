// hidden = x down^T, the first half of a low-rank term. cuBLAS takes the card a few microseconds less,
// but the host twice as long, and with a LoRA on every layer a step is bound by the host first.
//
// x is of OUT, or it is the 8-bit codes that a fused pass wrote, which OUT holds exactly. A block computes
// TILE_ROWS rows by TILE ranks, and its warps share out K. A sum does not care in which order its terms
// come, so a thread's 16 bytes go from memory straight into the tensor cores.
#include "matrix.cuh"
#include "mma.cuh"

struct Params {
    Matrix input;    // [M, K] of IN, in rows of whole 16 bytes. Codes have row_scales.
    const u8* down;  // [rank, K] of OUT
    void* hidden;    // [M, rank] of OUT
    i64 rank;
};
static_assert(sizeof(Params) == PARAMS_BYTES);
static_assert(OUT::BYTES == 2 && TILE == 32 && TILE_ROWS % TILE == 0);

constexpr bool CODES = IN::BYTES == 1;
constexpr int WARPS = THREADS / WARP, GROUPS = TILE / 8, ROW_GROUPS = TILE_ROWS / 8;

// In one turn, four lanes take two runs each of a row, and a warp takes that many columns of each row.
constexpr int LOADS = 2, TURN = 4 * LOADS * RUN;

// Four lanes read 64 bytes that lie together: a run each of floats, or two of codes.
INLINE int column_in_turn(int load) {
    const int lane = threadIdx.x % 4;
    return (CODES ? lane * LOADS + load : load * 4 + lane) * RUN;
}

struct Operands {
    uint4 x[LOADS][ROW_GROUPS], down[LOADS][GROUPS];
};

template <class T>
INLINE uint4 widened(uint4 words, int load) {
    if constexpr (T::BYTES == 1) {
        const Words<4> wide = OUT::pack(T::unpack({load ? words.z : words.x, load ? words.w : words.y}));
        return {wide[0], wide[1], wide[2], wide[3]};
    } else {
        return words;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CODES ? 1 : 2) project(const Params p) {
    __shared__ float partial_sums[WARPS][TILE][TILE];
    const Matrix& m = p.input;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, rank = p.rank;
    const int rank_tiles = ceil_div(rank, TILE);
    const int first_row = blockIdx.x / rank_tiles * TILE_ROWS, first_rank = blockIdx.x % rank_tiles * TILE;

    const u8 *x_rows[ROW_GROUPS], *down_rows[GROUPS];
    UNROLL for (int i = 0; i < ROW_GROUPS; ++i) x_rows[i] = m.row(min(first_row + 8 * i + lane / 4, m.rows - 1));
    UNROLL for (int i = 0; i < GROUPS; ++i) {
        const i64 row = min(first_rank + 8 * i + lane / 4, rank - 1);
        down_rows[i] = p.down + row * m.columns * OUT::BYTES;
    }

    const auto fetch = [&](int start) {
        Operands loaded;
        UNROLL for (int load = 0; load < LOADS; ++load) {
            const int column = start + column_in_turn(load);
            const auto from = [&](const u8* row, int bytes) {
                const uint4* words = reinterpret_cast<const uint4*>(row + column * bytes);
                return column < m.columns ? __ldg(words) : uint4{};
            };
            UNROLL for (int i = 0; i < ROW_GROUPS; ++i) {
                loaded.x[load][i] = CODES && load ? loaded.x[0][i] : from(x_rows[i], IN::BYTES);
            }
            UNROLL for (int i = 0; i < GROUPS; ++i) loaded.down[load][i] = from(down_rows[i], OUT::BYTES);
        }
        return loaded;
    };

    u32 sums[ROW_GROUPS / 2][GROUPS][4] = {};
    const auto multiply = [&](const Operands& loaded) {
        UNROLL for (int load = 0; load < LOADS; ++load) {
            UNROLL for (int i = 0; i < ROW_GROUPS / 2; ++i) {
                const uint4 upper = widened<IN>(loaded.x[load][2 * i], load);
                const uint4 lower = widened<IN>(loaded.x[load][2 * i + 1], load);
                UNROLL for (int j = 0; j < GROUPS; ++j) {
                    const uint4 b = loaded.down[load][j];
                    LowRankMma::add(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
                    LowRankMma::add(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
                }
            }
        }
    };

    constexpr int STRIDE = WARPS * TURN;
    if constexpr (CODES) {
        // Widening takes as long as loading, and no second block is there to overlap the two.
        Operands even = fetch(warp * TURN);
#pragma unroll 1
        for (int start = warp * TURN; start < m.columns; start += 2 * STRIDE) {
            const Operands odd = fetch(start + STRIDE);
            multiply(even);
            even = fetch(start + 2 * STRIDE);
            multiply(odd);
        }
    } else {
#pragma unroll 1
        for (int start = warp * TURN; start < m.columns; start += STRIDE) multiply(fetch(start));
    }

    UNROLL for (int part = 0; part < TILE_ROWS / TILE; ++part) {
        if (part) __syncthreads();
        UNROLL for (int i = 0; i < GROUPS; ++i) {
            UNROLL for (int j = 0; j < TILE / 4; ++j) {
                const u32 sum = sums[(part * GROUPS + i) / 2][j / 2][i % 2 * 2 + j % 2];
                partial_sums[warp][8 * i + lane / 4][j / 2 * 8 + lane % 4 * 2 + j % 2] = __uint_as_float(sum);
            }
        }
        __syncthreads();

        const int in_part = threadIdx.x / (TILE / RUN), column = threadIdx.x % (TILE / RUN) * RUN;
        const int row = first_row + part * TILE + in_part;
        if (in_part >= TILE || row >= m.rows || first_rank + column >= rank) continue;
        Run total = {};
        UNROLL for (int from = 0; from < WARPS; ++from) {
            UNROLL for (int i = 0; i < RUN; ++i) total[i] += partial_sums[from][in_part][column + i];
        }
        store_run<OUT>(p.hidden, row * p.rank + first_rank + column, CODES ? total * m.row_scale(row) : total);
    }
}
