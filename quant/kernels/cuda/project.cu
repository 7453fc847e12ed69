// hidden = x down^T, the first half of a low-rank term. cuBLAS takes the card a few microseconds less,
// but the host twice as long, and with a LoRA on every layer a step is bound by the host first.
//
// A block computes TILE rows by TILE ranks, and its warps share out K. A sum does not care in which order
// its terms come, so a thread's 16 bytes go from memory straight into the tensor cores.
#include "matrix.cuh"
#include "mma.cuh"

struct Params {
    Matrix input;    // [M, K] of OUT, with K a multiple of 8
    const u8* down;  // [rank, K] of OUT
    void* hidden;    // [M, rank] of OUT
    i64 rank;
};
static_assert(sizeof(Params) == PARAMS_BYTES);
static_assert(OUT::BYTES == 2 && TILE == 32);

constexpr int WARPS = THREADS / WARP, GROUPS = TILE / 8;

// Four lanes read 64 bytes of a row. Two such loads finish a cache line.
constexpr int LOAD_BYTES = 64, LOADS = 2;

extern "C" __global__ void __launch_bounds__(THREADS, 2) project(const Params p) {
    __shared__ float partial_sums[WARPS][TILE][TILE];
    const Matrix& m = p.input;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, rank = p.rank;
    const int rank_tiles = ceil_div(rank, TILE), row_bytes = m.columns * OUT::BYTES;
    const int first_row = blockIdx.x / rank_tiles * TILE, first_rank = blockIdx.x % rank_tiles * TILE;

    const u8 *x_rows[GROUPS], *down_rows[GROUPS];
    UNROLL for (int i = 0; i < GROUPS; ++i) {
        x_rows[i] = m.row(min(first_row + 8 * i + lane / 4, m.rows - 1));
        down_rows[i] = p.down + static_cast<i64>(min(first_rank + 8 * i + lane / 4, rank - 1)) * row_bytes;
    }

    u32 sums[GROUPS / 2][GROUPS][4] = {};
#pragma unroll 1
    for (int start = warp * LOADS * LOAD_BYTES; start < row_bytes; start += WARPS * LOADS * LOAD_BYTES) {
        uint4 x[LOADS][GROUPS], down[LOADS][GROUPS];
        UNROLL for (int load = 0; load < LOADS; ++load) {
            const int byte = start + load * LOAD_BYTES + lane % 4 * 16;
            const auto fetch = [&](const u8* row) {
                return byte < row_bytes ? __ldg(reinterpret_cast<const uint4*>(row + byte)) : uint4{};
            };
            UNROLL for (int i = 0; i < GROUPS; ++i) {
                x[load][i] = fetch(x_rows[i]);
                down[load][i] = fetch(down_rows[i]);
            }
        }
        UNROLL for (int load = 0; load < LOADS; ++load) {
            UNROLL for (int i = 0; i < GROUPS / 2; ++i) {
                const uint4 upper = x[load][2 * i], lower = x[load][2 * i + 1];
                UNROLL for (int j = 0; j < GROUPS; ++j) {
                    const uint4 b = down[load][j];
                    LowRankMma::add(sums[i][j], {upper.x, lower.x, upper.y, lower.y}, {b.x, b.y});
                    LowRankMma::add(sums[i][j], {upper.z, lower.z, upper.w, lower.w}, {b.z, b.w});
                }
            }
        }
    }

    UNROLL for (int i = 0; i < GROUPS; ++i) {
        UNROLL for (int j = 0; j < TILE / 4; ++j) {
            const u32 sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            partial_sums[warp][8 * i + lane / 4][j / 2 * 8 + lane % 4 * 2 + j % 2] = __uint_as_float(sum);
        }
    }
    __syncthreads();

    const int row = threadIdx.x / (TILE / RUN), column = threadIdx.x % (TILE / RUN) * RUN;
    if (row >= TILE || first_row + row >= m.rows || first_rank + column >= rank) return;
    Run total = {};
    UNROLL for (int from = 0; from < WARPS; ++from) {
        UNROLL for (int i = 0; i < RUN; ++i) total[i] += partial_sums[from][row][column + i];
    }
    store_run<OUT>(p.hidden, (first_row + row) * p.rank + first_rank + column, total);
}
