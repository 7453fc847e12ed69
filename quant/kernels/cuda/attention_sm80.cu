// Int8 attention on mma.sync, for sm_80 and later. A warp takes 32 queries, so that each fragment of k and v
// that it loads serves two products. Two blocks fit the 100 KB of a GeForce multiprocessor.
#include "ampere.cuh"
#include "attention.cuh"

constexpr int STRIPS = 2;
static_assert(TILE_KEYS == VALUE_KEYS && TILE_ROWS == THREADS / WARP * STRIPS * 16 && PADDING % TILE_ROWS == 0);
static_assert(STAGES == 2);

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

// The source is the thread's own first chunk, so that the others are at constant distances from it.
template <int BYTES>
INLINE void fetch(u32 destination, const u8* source) {
    UNROLL for (int first = 0; first < BYTES; first += THREADS * CHUNK_BYTES) {
        if (BYTES % (THREADS * CHUNK_BYTES) == 0 || threadIdx.x * CHUNK_BYTES + first < BYTES) {
            copy_async(destination + first, source + first, true);
        }
    }
}

// Each address is the lane's in the first 32 bytes of its row. The swizzle makes the others an xor away.
INLINE void score(Rows32::Scores& scores, u32 queries, u32 keys) {
    const u32 start = __float_as_uint(ROUNDER);
    UNROLL for (int byte = 0; byte < HEAD; byte += 32) {
        u32 q[STRIPS][4];
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
            load_matrices((queries ^ byte) + strip * 16 * HEAD, q[strip][0], q[strip][1], q[strip][2], q[strip][3]);
        }
        UNROLL for (int key = 0; key < TILE_KEYS; key += 16) {
            u32 k[4];
            load_matrices((keys ^ byte) + key * HEAD, k[0], k[1], k[2], k[3]);
            UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
                // A thread holds 4 scores for each 8 keys. The second half of `i` takes the second 8.
                u32* const d = scores[i % STRIPS] + key / 2 + i / STRIPS * 4;
                const u32 *a = q[i % STRIPS], *b = k + i / STRIPS * 2;
                if (byte) signed_product(d, a, b, d[0], d[1], d[2], d[3]);
                else signed_product(d, a, b, start, start, start, start);
            }
        }
    }
}

// Each 8 channels are added once the next have been started, so that no sum is waited for.
INLINE void add_values(Rows32& softmax, const Rows32::Bytes& bytes, u32 values) {
    u32 products[HEAD / 8][STRIPS][4];
    UNROLL for (int part = 0; part <= HEAD / 8; ++part) {
        if (part < HEAD / 8) {
            u32 v[4];
            load_matrices(values + part * 8 * VALUE_KEYS, v[0], v[1], v[2], v[3]);
            UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
                // The first half of `i` starts each strip's sum with keys 0-31, and the second adds 32-63.
                u32* const d = products[part][i % STRIPS];
                if (i < STRIPS) unsigned_product(d, bytes[i % STRIPS], v, 0, 0, 0, 0);
                else unsigned_product(d, bytes[i % STRIPS] + 4, v + 2, d[0], d[1], d[2], d[3]);
            }
        }
        UNROLL for (int strip = 0; strip < STRIPS && part; ++strip) {
            softmax.add(strip, 4 * (part - 1), products[part - 1][strip]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_sm80(const Params p) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(p);
    const u32 lane = threadIdx.x % WARP, own = threadIdx.x * CHUNK_BYTES;
    const auto fetch_tile = [&](u32 key, const Stage& stage) {
        const i64 first = task.first_key + key;
        fetch<sizeof stage.keys>(shared_address(stage.keys) + own, p.keys + first * HEAD + own);
        fetch<sizeof stage.values>(shared_address(stage.values) + own, p.values + first * HEAD + own);
        const u8* notes = reinterpret_cast<const u8*>(p.key_notes + first);
        fetch<sizeof stage.notes>(shared_address(stage.notes) + own, notes + own);
        commit_copies();
    };
    fetch<sizeof shared.queries>(shared_address(shared.queries) + own, p.queries + task.first_query * HEAD + own);
    fetch_tile(0, shared.ring[0]);

    // `load_matrices` reads four matrices of 8 rows by 16 bytes, and lanes 8 m to 8 m + 7 name the rows of the
    // m-th. These addresses put the four in the order in which the product takes its registers:
    //
    //     q: one left operand       k: two right operands     v: two right operands
    //     bytes   0-15  16-31       bytes   0-15  16-31       keys          0-15  16-31  32-47  48-63
    //     rows 0-7   0      2       keys 0-7   0      1       channels 0-7     0      1      2      3
    //         8-15   1      3           8-15   2      3
    const u32 query_row = threadIdx.x / WARP * STRIPS * 16 + lane % 16;
    const u32 in_queries = shared_address(shared.queries) + swizzled<HEAD>(query_row, lane / 16 * 16);
    const u32 in_keys = swizzled<HEAD>(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16);
    const u32 in_values = swizzled<VALUE_KEYS>(lane % 8, lane / 8 * 16);
    Rows32 softmax(p, task);
    u32 key = 0;
#pragma unroll 1
    do {
        // Past this barrier the tile has arrived, and every warp has left the other stage.
        await_copies<0>();
        const u32 place = key / TILE_KEYS % STAGES;
        const Stage& stage = shared.ring[place];
        Rows32::Scores scores;
        Rows32::Bytes bytes;
        score(scores, in_queries, shared_address(stage.keys) + in_keys);
        // The last tile is fetched twice, since a branch here would part the products from the softmax.
        key += TILE_KEYS;
        fetch_tile(min(key, p.padded_keys - TILE_KEYS), shared.ring[place ^ 1]);
        softmax.weigh(scores, stage.notes, bytes);
        add_values(softmax, bytes, shared_address(stage.values) + in_values);
    } while (key < p.padded_keys);
    softmax.write(p, task);
    await_copies<0>();
}
