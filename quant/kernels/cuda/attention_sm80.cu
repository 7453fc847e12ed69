// Int8 attention on mma.sync, for sm_80 and later. Two blocks fit the 100 KB of a GeForce multiprocessor.
#include "attention_mma.cuh"

static_assert(TILE_ROWS == THREADS / WARP * STRIPS * 16 && PADDING % TILE_ROWS == 0);
static_assert(STAGES == 2 && sizeof(Problem) == PARAMS_BYTES);

struct Stage {
    u8 keys[TILE_KEYS * HEAD], values[HEAD * TILE_KEYS];
    float2 notes[TILE_KEYS];
};

struct Shared {
    u8 queries[TILE_ROWS * HEAD];
    Stage ring[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_sm80(const Problem p) {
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

    const u32 in_queries = shared_address(shared.queries) + lane_in_queries(lane);
    const u32 in_keys = lane_in_keys(lane), in_values = lane_in_values(lane);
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
