// The residual add and RMS norm of a block's row.
#pragma once
#include "operand.cuh"

// A thread holds up to `HELD` chunks, so the row stays in registers between the sum and the scaling.
// `update(chunk)` gives what is added, if the row is `updated`. This awaits the earlier kernels.
template <int HELD, class Update>
DEVICE void add_and_norm(uint4* residual, bool updated, Update update, const uint4* weight,
                         const Operand& out, float epsilon) {
    const u32 chunks = out.chunks;
    uint4 weights[HELD] = {}, values[HELD] = {};
    const u64 row = u64(blockIdx.x) * chunks;
    const auto each_chunk = [&](auto visit) {
        UNROLL for (int held = 0; held < HELD; held++) {
            const u32 chunk = held * blockDim.x + threadIdx.x;
            if (chunk < chunks) visit(held, chunk);
        }
    };
    each_chunk([&](int held, u32 chunk) { weights[held] = weight[chunk]; });
    await_earlier_kernels();

    float squares = 0.0f;
    each_chunk([&](int held, u32 chunk) {
        values[held] = residual[row + chunk];
        if (updated) {
            Eight added = update(chunk), sum = values[held];
            UNROLL for (int i = 0; i < 8; i++) sum.at[i] += added.at[i];
            residual[row + chunk] = values[held] = sum.packed();
        }
        squares += Eight(values[held]).squares();
    });
    const float factor = rsqrtf(across_block(squares, Sum()) / (8 * chunks) + epsilon);
    UNROLL for (int held = 0; held < HELD; held++) {
        if (held * blockDim.x >= chunks) break;
        Eight normed = values[held];
        normed.scale(factor, weights[held]);
        out.store(blockIdx.x, held * blockDim.x + threadIdx.x, normed.packed());
    }
}
