// Copies into shared memory that report to a `Barrier` when they have landed.
#pragma once
#include "hopper.cuh"

// A stack of matrices of bytes, as tensor_map.rs describes it to Hopper's copy engine (TMA).
struct alignas(64) TensorMap {
    u64 opaque[16];

    DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

    // Copies 128 bytes of each of the map's number of rows, swizzled. What lies outside the matrix
    // arrives as zeros, and counts towards the bytes that `landed` expects.
    DEVICE void load(u32 to, u32 matrix, u32 row, u32 byte, Barrier landed) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(this), "r"(byte), "r"(row),
                     "r"(matrix), "r"(landed.at)
                     : "memory");
    }
};

// Arrives, and makes the phase wait for so many bytes from the copy engine as well.
DEVICE void arrive_expecting(Barrier barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.at),
                 "r"(bytes)
                 : "memory");
}

// Shows the copy engine the barriers that this thread has made.
DEVICE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
}

DEVICE void copy_float_async(u32 to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Arrives once this thread's `cp.async` copies so far have landed, and returns at once.
DEVICE void arrive_after_copies(Barrier barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier.at) : "memory");
}
