// Int8 attention on Hopper's wgmma. A warpgroup takes 64 queries through the steps of each tile in turn. While
// it works on its softmax, the block's other warpgroups keep the tensor cores busy. With SPARSE a block is one
// warpgroup, since each 64 queries have their own tiles, and the multiprocessor's other blocks do that.
#include "attention_sparse.cuh"
#include "hopper.cuh"

constexpr int GROUP_ROWS = 64, STEP_BYTES = 32;
// A stage is refilled this many tiles after its use, when the slowest warpgroup has nearly always left it.
constexpr int LAG = SPARSE ? 1 : 2;
static_assert(sizeof(Problem) == PARAMS_BYTES);
static_assert(PADDING % TILE_KEYS == 0 && THREADS == 2 * TILE_ROWS && STAGES > LAG);

struct alignas(1024) Stage {
    u8 keys[TILE_KEYS * HEAD], values[HEAD * TILE_KEYS];
    float2 notes[TILE_KEYS];
};

struct Shared {
    u8 queries[TILE_ROWS * HEAD];
    Stage ring[STAGES];
    u64 filled[STAGES], drained[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Rows16 = Softmax<1, false>;

// An asm statement must spell out every register. The first step of a product only writes them.
#define FOUR(KIND, d, i) KIND(d[i]), KIND(d[i + 1]), KIND(d[i + 2]), KIND(d[i + 3])
#define SIXTEEN(KIND, d, i) FOUR(KIND, d, i), FOUR(KIND, d, i + 4), FOUR(KIND, d, i + 8), FOUR(KIND, d, i + 12)
#define THIRTY_TWO(KIND, d, i) SIXTEEN(KIND, d, i), SIXTEEN(KIND, d, i + 16)
#define FIRST_32                                                                  \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
    "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32                                                                        \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#if TILE_KEYS == 64
#define SCORE_STEP(KIND, KEEP, d, q, k)                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" FIRST_32 "}, %32, %33, " KEEP ";" \
                 : THIRTY_TWO(KIND, d, 0)                                                              \
                 : "l"(q), "l"(k))
#else
#define SCORE_STEP(KIND, KEEP, d, q, k)                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8" \
                 " {" FIRST_32 ", " NEXT_32 "}, %64, %65, " KEEP ";" \
                 : THIRTY_TWO(KIND, d, 0), THIRTY_TWO(KIND, d, 32)   \
                 : "l"(q), "l"(k))
#endif
#define VALUE_STEP(KIND, KEEP, d, a, v)                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.u8.u8"      \
                 " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, " KEEP ";" \
                 : THIRTY_TWO(KIND, d, 0)                                \
                 : FOUR("r", (a), 0), "l"(v))

INLINE void score(u32 (&scores)[TILE_KEYS / 2], u64 queries, u64 keys) {
    begin_wgmmas();
    SCORE_STEP("=r", "0", scores, queries, keys);
    UNROLL for (int byte = STEP_BYTES; byte < HEAD; byte += STEP_BYTES) {
        SCORE_STEP("+r", "1", scores, queries + byte / 16, keys + byte / 16);
    }
    finish_wgmmas();
    pin(scores);
}

// The product goes in parts of 64 channels, so that one is added while the next is multiplied.
INLINE void add_values(Rows16& softmax, u32 (&bytes)[TILE_KEYS / 8], u64 values) {
    constexpr int PARTS = HEAD / 64;
    u32 products[PARTS][32];
    pin(bytes);
    begin_wgmmas();
    UNROLL for (int part = 0; part < PARTS; ++part) {
        const u64 first = values + part * 64 * VALUE_KEYS / 16;
        VALUE_STEP("=r", "0", products[part], bytes, first);
        UNROLL for (int key = STEP_BYTES; key < TILE_KEYS; key += STEP_BYTES) {
            const u64 at = first + (key / VALUE_KEYS * HEAD * VALUE_KEYS + key % VALUE_KEYS) / 16;
            VALUE_STEP("+r", "1", products[part], bytes + key / 8, at);
        }
        commit_wgmmas();
    }
    UNROLL for (int part = 0; part < PARTS; ++part) {
        if (part + 1 < PARTS) await_wgmmas<1>();
        else await_wgmmas<0>();
        pin(products[part]);
        softmax.add(0, 32 * part, products[part]);
    }
    pin(bytes);
}

extern "C" __global__ void __launch_bounds__(THREADS, SPARSE ? 3 : 1) attention_sm90(const Problem p) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(p);
    // Through a shuffle, so that the compiler knows it to be the same in every lane.
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    Chosen chosen(p);
    const u32 tiles = SPARSE ? chosen.count() : p.padded_keys / TILE_KEYS;

    // A warp of its own for this would take registers from all the others.
    const auto fetch = [&](u32 tile, u32 more_bytes) {
        const Stage& stage = shared.ring[tile % STAGES];
        const Barrier filled = barrier(shared.filled[tile % STAGES]);
        const i64 key = task.first_key + (SPARSE ? chosen.next() : tile) * TILE_KEYS;
        filled.arrive_expecting(sizeof stage.keys + sizeof stage.values + sizeof stage.notes + more_bytes);
        load_bulk(shared_address(stage.keys), p.keys + key * HEAD, sizeof stage.keys, filled);
        load_bulk(shared_address(stage.notes), p.key_notes + key, sizeof stage.notes, filled);
        load_bulk(shared_address(stage.values), p.values + key * HEAD, sizeof stage.values, filled);
    };
    if (threadIdx.x == 0) {
        if (shared_address(memory) % 1024) __trap();  // The swizzle follows address bits.
        UNROLL for (int stage = 0; stage < STAGES; ++stage) {
            barrier(shared.filled[stage]).initialize(1);
            barrier(shared.drained[stage]).initialize(THREADS);
        }
        publish_barriers();
        publish_to_copies();
        const u32 query_bytes = min(TILE_ROWS, p.padded_tokens - task.first_row) * HEAD;
        fetch(0, query_bytes);
        load_bulk(shared_address(shared.queries), p.queries + task.first_query * HEAD, query_bytes,
                  barrier(shared.filled[0]));
        for (u32 tile = 1; tile < min(tiles, STAGES); ++tile) fetch(tile, 0);
    }
    __syncthreads();

    Rows16 softmax(p, task);
    const u64 queries = matrix_descriptor<HEAD>(shared_address(shared.queries) + warp / 4 * GROUP_ROWS * HEAD);
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
        if (const u32 spent = tile - LAG; warp == 0 && tile >= LAG && spent + STAGES < tiles) {
            barrier(shared.drained[spent % STAGES]).wait(spent / STAGES % 2);
            if (threadIdx.x == 0) fetch(spent + STAGES, 0);
            __syncwarp();
        }
        Stage& stage = shared.ring[tile % STAGES];
        barrier(shared.filled[tile % STAGES]).wait(tile / STAGES % 2);
        if (const u32 reach = tile + chosen.pooled_tiles; SPARSE && reach >= tiles) {
            if (warp == 0) chosen.hide(reinterpret_cast<float4*>(stage.notes)[threadIdx.x], reach - tiles);
            publish_to_copies();
            __syncthreads();
        }
        Rows16::Scores scores;
        Rows16::Bytes bytes;
        score(scores[0], queries, matrix_descriptor<HEAD>(shared_address(stage.keys)));
        softmax.weigh(scores, stage.notes, bytes);
        add_values(softmax, bytes[0], matrix_descriptor<VALUE_KEYS>(shared_address(stage.values)));
        barrier(shared.drained[tile % STAGES]).arrive();
    }
    softmax.write(p, task);
}
