// Sparse int8 attention on mma.sync. A block is two warps, since each 64 queries have their own tiles. Four blocks
// fit a GeForce multiprocessor with no byte to spare, so each buffer is filled while the other product runs:
//
//     computing:  q k^T, softmax | p v      | q k^T, softmax | p v
//     arriving:   v              | next k   | v              | next k
//
// The keys' notes wait in registers, and then take the place of the keys.
#include "attention_mma.cuh"
#include "attention_sparse.cuh"

static_assert(TILE_ROWS == BLOCK && THREADS == TILE_KEYS && sizeof(Problem) == PARAMS_BYTES);

struct Shared {
    u8 queries[TILE_ROWS * HEAD];
    union {
        u8 keys[TILE_KEYS * HEAD];
        float4 notes[THREADS / WARP][WARP];  // Each warp has its own, and so need not wait for the other.
    };
    u8 values[HEAD * TILE_KEYS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 4) attention_sparse_sm80(const Problem p) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(p);
    const u32 lane = threadIdx.x % WARP, own = threadIdx.x * CHUNK_BYTES;
    Chosen chosen(p);
    float4 notes;
    const auto fetch_keys = [&](u32 tile) {
        const i64 first = task.first_key + tile * TILE_KEYS;
        fetch<sizeof shared.keys>(shared_address(shared.keys) + own, p.keys + first * HEAD + own);
        commit_copies();
        notes = __ldcg(reinterpret_cast<const float4*>(p.key_notes + first) + lane);
    };
    fetch<sizeof shared.queries>(shared_address(shared.queries) + own, p.queries + task.first_query * HEAD + own);
    u32 tile = chosen.next();
    fetch_keys(tile);

    const u32 in_queries = shared_address(shared.queries) + lane_in_queries(lane);
    const u32 in_keys = shared_address(shared.keys) + lane_in_keys(lane);
    const u32 in_values = shared_address(shared.values) + lane_in_values(lane);
    Rows32 softmax(p, task);
#pragma unroll 1
    while (true) {
        if (tile >= chosen.blocks) chosen.hide(notes, tile - chosen.blocks);
        // The last tile is fetched twice, since a branch there would part the softmax from the product.
        const u32 next = chosen.next();
        await_copies<0>();
        const u8* values = p.values + (task.first_key + tile * TILE_KEYS) * HEAD;
        fetch<sizeof shared.values>(shared_address(shared.values) + own, values + own);
        commit_copies();
        Rows32::Scores scores;
        Rows32::Bytes bytes;
        score(scores, in_queries, in_keys);
        __syncthreads();
        float4* const own_notes = shared.notes[threadIdx.x / WARP];
        own_notes[lane] = notes;
        __syncwarp();
        softmax.weigh(scores, reinterpret_cast<const float2*>(own_notes), bytes);
        await_copies<0>();
        fetch_keys(next);
        add_values(softmax, bytes, in_values);
        if (tile == chosen.last()) break;
        tile = next;
    }
    softmax.write(p, task);
    await_copies<0>();
}
