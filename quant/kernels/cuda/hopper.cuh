// Hopper's asynchronous machinery: barriers in shared memory, the tensor copy engine (TMA) and wgmma.
// Shared memory is addressed by 32-bit offsets throughout, as these instructions want.
#pragma once
#include "common.cuh"

// A matrix of bytes, and the box of it that one copy moves. Boxes are 128 bytes wide and are swizzled
// in shared memory; what lies outside the matrix reads as zero and is not written.
struct alignas(64) TensorMap {
    u8 opaque[128];
};
constexpr int BOX_BYTES = 128;

struct Barrier {
    u32 address;

    INLINE void initialize(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    // Arrives at the same barrier in another block of the cluster.
    INLINE void arrive_in(u32 block) const {
        asm volatile(
            "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
            "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
            "r"(block)
            : "memory");
    }
    INLINE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }
    INLINE bool has_passed(u32 parity) const {
        u32 passed;
        asm volatile(
            "{ .reg .pred passed; mbarrier.try_wait.parity.shared::cta.b64 passed, [%1], %2;"
            "  selp.u32 %0, 1, 0, passed; }"
            : "=r"(passed)
            : "r"(address), "r"(parity)
            : "memory");
        return passed;
    }
    // A wait of about ten seconds can only be a bug, and an error is better than a hung card.
    INLINE void wait(u32 parity) const {
        if (has_passed(parity)) return;
        const i64 deadline = clock64() + (1ll << 34);
        while (!has_passed(parity)) {
            if (clock64() > deadline) __trap();
        }
    }
};

INLINE Barrier barrier(const u64& word) { return {shared_address(&word)}; }

// A place in a ring of buffers. The parity tells one lap from the next.
template <int PLACES>
struct Cursor {
    u32 stage = 0, parity = 0;

    INLINE void advance() {
        if (++stage == PLACES) stage = 0, parity ^= 1;
    }
};

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes this thread's writes to shared memory visible to the copy engine.
INLINE void publish_to_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A dense run of bytes, which needs no map.
INLINE void load_bulk(u32 destination, const void* source, u32 bytes, Barrier done) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1], %2, [%3];" ::"r"(destination),
        "l"(source), "r"(bytes), "r"(done.address)
        : "memory");
}

INLINE void load_box(u32 destination, const TensorMap* map, int byte, int row, Barrier done) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
        "l"(map), "r"(byte), "r"(row), "r"(done.address)
        : "memory");
}

// One read of L2 that lands, and counts, at the same offsets in every block of `blocks`, a bit mask.
INLINE void broadcast_box(u32 destination, const TensorMap* map, int byte, int row, Barrier done,
                          u16 blocks) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
        "l"(map), "r"(byte), "r"(row), "r"(done.address), "h"(blocks)
        : "memory");
}

INLINE void store_box(const TensorMap* map, int byte, int row, u32 source) {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        "cp.async.bulk.commit_group;" ::"l"(map),
        "r"(byte), "r"(row), "r"(source)
        : "memory");
}

// Waits until at most PENDING of this thread's stores still have to read shared memory.
template <int PENDING>
INLINE void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a),
                 "r"(b), "r"(c), "r"(d)
                 : "memory");
}

// Describes swizzled rows of 128 or 64 bytes to wgmma: the address and the distance between groups of 8 rows,
// both in units of 16 bytes, and the kind of swizzle.
template <u64 ROW_BYTES = BOX_BYTES>
INLINE u64 matrix_descriptor(u32 address) {
    return (address & 0x3FFFF) >> 4 | 1ull << 16 | ROW_BYTES / 2 << 32 | BOX_BYTES / ROW_BYTES << 62;
}

INLINE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of the committed groups are still running.
template <int PENDING>
INLINE void await_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

INLINE void finish_wgmmas() {
    commit_wgmmas();
    await_wgmmas<0>();
}

// The compiler does not know that wgmma writes its registers late. This keeps their uses on their own
// side of a fence or a wait.
template <int COUNT>
INLINE void pin(u32 (&registers)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}
