// Sparse int8 attention on mma.sync. A block is 64 queries, since each 64 have their own tiles, and a warp holds
// its 16 in registers. The values have one buffer only, so that three blocks fit a GeForce multiprocessor.
#include "attention_mma.cuh"
#include "attention_sparse.cuh"

static_assert(TILE_ROWS == BLOCK && THREADS == 2 * TILE_ROWS && sizeof(Problem) == PARAMS_BYTES);

struct Shared {
    Keys keys[2];
    u8 values[HEAD * TILE_KEYS];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

using Rows16 = Softmax<1, true>;

extern "C" __global__ void __launch_bounds__(THREADS, 3) attention_sparse_sm80(const Problem p) {
    extern __shared__ __align__(128) u8 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const Task task(p);
    const u32 lane = threadIdx.x % WARP, own = threadIdx.x * CHUNK_BYTES;
    Chosen chosen(p);
    u32 tile = chosen.next(), place = 0;
    shared.keys[0].fetch_from(p.keys, p.key_notes, task.first_key + tile * TILE_KEYS);
    commit_copies();

    const HeldQueries queries(p.queries + task.first_query * HEAD);
    const u32 in_keys = lane_in_keys(lane), in_values = shared_address(shared.values) + lane_in_values(lane);
    Rows16 softmax(p, task);
#pragma unroll 1
    while (true) {
        // The last tile is fetched twice, since a branch there would part the products from the softmax.
        const u32 next = chosen.next();
        // Past this barrier the keys have arrived, and every warp has left the values and the other keys.
        await_copies<0>();
        Keys& keys = shared.keys[place];
        if (tile >= chosen.blocks) chosen.hide(keys.notes, tile - chosen.blocks);
        const u8* values = p.values + (task.first_key + tile * TILE_KEYS) * HEAD;
        fetch<sizeof shared.values>(shared_address(shared.values) + own, values + own);
        commit_copies();
        Rows16::Scores scores;
        Rows16::Bytes bytes;
        queries.score(scores, shared_address(keys.codes) + in_keys);
        shared.keys[place ^= 1].fetch_from(p.keys, p.key_notes, task.first_key + next * TILE_KEYS);
        commit_copies();
        softmax.weigh(scores, keys.notes, bytes);
        await_copies<1>();
        add_values(softmax, bytes, in_values);
        if (tile == chosen.last()) break;
        tile = next;
    }
    softmax.write(p, task);
    await_copies<0>();
}
