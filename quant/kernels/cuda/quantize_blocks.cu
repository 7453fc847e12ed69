// Quantizes what READER reads to nvfp4 (BLOCK 16) or mxfp8 (BLOCK 32), with padding and swizzled scales.
//
// A thread takes one run, and neighbouring lanes share a block. The grid covers the padded scales, so
// nothing has to be cleared first.
#include "readers.cuh"

struct Params {
    Matrix source;  // nvfp4: row_scales points at the tensor's scale
    u8* codes;      // rows and columns padded to BLOCK
    u8* scales;     // rows padded to 128, and blocks to source.blocks_in_row
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr int LANES_PER_BLOCK = BLOCK / RUN;
constexpr float E2M1_LIMIT = 6.0f;

// The exponent field of the next power of two at or above a positive value.
INLINE u32 ceil_exponent(float value) { return (__float_as_uint(value) + 0x7FFFFFu) >> 23; }

INLINE u32 pack_e2m1(const Run& run) {
    u32 nibbles = 0;
    UNROLL for (int i = 0; i < RUN; ++i) {
        const u32 code = minifloat_code<1, 1>(fabsf(run[i]), E2M1_LIMIT) | __float_as_uint(run[i]) >> 31 << 3;
        nibbles |= code << 4 * (i ^ 1);  // Even columns go in the high nibble.
    }
    return nibbles;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize_blocks(const Params p) {
    const Matrix& m = p.source;
    const u32 runs_in_row = m.blocks_in_row * LANES_PER_BLOCK;
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    const u32 row = index / runs_in_row, column = index % runs_in_row * RUN;

    const Run run = row < m.rows && column < m.columns ? READER::read(m, row, column) : Run{};
    const float peak = largest_among_lanes<LANES_PER_BLOCK>(largest_magnitude(run));

    u32 scale_code;
    float step;
    if constexpr (BLOCK == 16) {
        scale_code = E4m3::pack_pair(peak / E2M1_LIMIT / m.row_scale(0), 0.0f);
        step = E4m3::unpack({scale_code, 0})[0] * m.row_scale(0);
    } else {
        scale_code = min(ceil_exponent(peak / E4m3::LIMIT), 254u);
        step = __uint_as_float(scale_code << 23);
    }
    if (column % BLOCK == 0) p.scales[swizzled_index(row, column / BLOCK, m.blocks_in_row)] = scale_code;

    const u32 padded_columns = ceil_div(m.columns, BLOCK) * BLOCK;
    if (row >= ceil_div(m.rows, BLOCK) * BLOCK || column >= padded_columns) return;
    const i64 position = static_cast<i64>(row) * padded_columns + column;
    const Run codes = step == 0.0f ? Run{} : divide(run, step);
    if constexpr (BLOCK == 16) *reinterpret_cast<u32*>(p.codes + position / 2) = pack_e2m1(codes);
    else store_run<E4m3>(p.codes, position, codes);
}
