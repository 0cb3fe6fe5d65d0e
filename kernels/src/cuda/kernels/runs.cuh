// What passes between the kernels of a mixture of experts.
#pragma once
#include "common.cuh"

// Visit `row * chosen + i` is a row's call on its `i`th expert. Each own expert has a list of its
// visits, and a run is a stretch of one such list.
struct alignas(16) Run {
    u32 expert, first, rows;
};

struct Runs {
    u32 count;
    Run at[1];
};

// Adds up eight sums from each of `count` splits, which are `stride` apart, in a fixed order.
DEVICE Eight join_splits(const float* first, u32 count, u32 stride) {
    constexpr u32 IN_FLIGHT = 8;
    Eight sum = uint4{};
    for (u32 base = 0; base < count; base += IN_FLIGHT) {
        float4 parts[IN_FLIGHT][2] = {};
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            const float4* from = reinterpret_cast<const float4*>(first + (base + i) * stride);
            if (base + i < count) parts[i][0] = from[0], parts[i][1] = from[1];
        }
        UNROLL for (u32 i = 0; i < 2 * IN_FLIGHT; i++) {
            const float4 part = parts[i / 2][i % 2];
            float* at = sum.at + i % 2 * 4;
            at[0] += part.x, at[1] += part.y, at[2] += part.z, at[3] += part.w;
        }
    }
    return sum;
}

// Counts an arrival, and tells the last of `count`, who then sees what the others wrote before
// theirs. One thread may arrive for others behind a barrier. The counter is zero again afterwards.
DEVICE bool arrives_last(u32* counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}
