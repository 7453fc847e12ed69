// Int8 attention on mma.sync, for sm_80 and later. A warp takes 32 queries, so that each fragment of k and v
// that it loads serves two products. Two blocks fit the 100 KB of a GeForce multiprocessor.
#include "ampere.cuh"
#include "attention.cuh"

constexpr int STRIPS = 2;
static_assert(TILE_KEYS == VALUE_KEYS && TILE_ROWS == THREADS / WARP * STRIPS * 16 && PADDING % TILE_ROWS == 0);

struct Stage {
    u8 keys[TILE_KEYS * HEAD], values[HEAD * TILE_KEYS];
    float2 notes[TILE_KEYS];
};

struct Shared {
    u8 queries[TILE_ROWS * HEAD];
    Stage ring[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Rows32 = Softmax<STRIPS, true>;

// d = a b^T + c, with a of 16 rows, b of 8, and 32 bytes a row.
#define DEFINE_PRODUCT(NAME, TYPE)                                                                     \
    INLINE void NAME(u32* d, const u32* a, const u32* b, u32 c0, u32 c1, u32 c2, u32 c3) {             \
        asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPE "." TYPE ".s32"                              \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                     \
            : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                           \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(c0), "r"(c1),      \
              "r"(c2), "r"(c3));                                                                       \
    }
DEFINE_PRODUCT(signed_product, "s8")
DEFINE_PRODUCT(unsigned_product, "u8")

template <int BYTES>
INLINE void fetch(const void* destination, const void* source) {
    const u32 own = threadIdx.x * CHUNK_BYTES;
    UNROLL for (int first = 0; first < BYTES; first += THREADS * CHUNK_BYTES) {
        if (BYTES % (THREADS * CHUNK_BYTES) && own + first >= BYTES) break;
        copy_async(shared_address(destination) + own + first, static_cast<const u8*>(source) + own + first, true);
    }
}

INLINE void score(Rows32::Scores& scores, u32 queries, u32 keys) {
    const u32 lane = threadIdx.x % WARP, start = __float_as_uint(ROUNDER);
    const u32 query_row = threadIdx.x / WARP * STRIPS * 16 + lane % 16;
    UNROLL for (int byte = 0; byte < HEAD; byte += 32) {
        u32 q[STRIPS][4];
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            const u32 at = queries + swizzled<HEAD>(query_row, byte + lane / 16 * 16) + strip * 16 * HEAD;
            load_matrices(at, q[strip][0], q[strip][1], q[strip][2], q[strip][3]);
        }
        UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
            u32 k[4];
            const u32 at = keys + swizzled<HEAD>(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16) + key * HEAD;
            load_matrices(at, k[0], k[1], k[2], k[3]);
            UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
                u32* const d = scores[i % STRIPS] + key / 2 + i / STRIPS * 4;
                const u32 *a = q[i % STRIPS], *b = k + i / STRIPS * 2;
                if (byte) signed_product(d, a, b, d[0], d[1], d[2], d[3]);
                else signed_product(d, a, b, start, start, start, start);
            }
        }
    }
}

INLINE void add_values(Rows32& softmax, const Rows32::Bytes& bytes, u32 values) {
    const u32 lane = threadIdx.x % WARP;
    UNROLL for (int channel = 0; channel < HEAD; channel += 8) {
        u32 v[4];
        const u32 at = values + swizzled<VALUE_KEYS>(lane % 8, lane / 8 * 16) + channel * VALUE_KEYS;
        load_matrices(at, v[0], v[1], v[2], v[3]);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            u32 d[4];
            unsigned_product(d, bytes[strip], v, 0, 0, 0, 0);
            unsigned_product(d, bytes[strip] + 4, v + 2, d[0], d[1], d[2], d[3]);
            softmax.add(strip, channel / 2, d);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_sm80(const Params p) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(p);
    const auto fetch_tile = [&](u32 key) {
        Stage& stage = shared.ring[key / TILE_KEYS % STAGES];
        fetch<sizeof stage.keys>(stage.keys, p.keys + (task.first_key + key) * HEAD);
        fetch<sizeof stage.values>(stage.values, p.values + (task.first_key + key) * HEAD);
        fetch<sizeof stage.notes>(stage.notes, p.key_notes + task.first_key + key);
        commit_copies();
    };
    fetch<sizeof shared.queries>(shared.queries, p.queries + task.first_query * HEAD);
    fetch_tile(0);

    Rows32 softmax(p, task);
#pragma unroll 1
    for (u32 key = 0; key < p.padded_keys; key += TILE_KEYS) {
        // Past this barrier the tile has arrived, and every warp has left the other stage.
        await_copies<0>();
        if (key + TILE_KEYS < p.padded_keys) fetch_tile(key + TILE_KEYS);
        const Stage& stage = shared.ring[key / TILE_KEYS % STAGES];
        Rows32::Scores scores;
        Rows32::Bytes bytes;
        score(scores, shared_address(shared.queries), shared_address(stage.keys));
        softmax.weigh(scores, stage.notes, bytes);
        add_values(softmax, bytes, shared_address(stage.values));
    }
    softmax.write(p, task);
}
