// Operations that take one row at a time, and the writes that seat sequences.
// Widths are counted in 16-byte chunks.
#include "norm.cuh"
#include "step.cuh"

// A given word is always written by the same thread, so a later write wins without any barrier.
// The grid has a power of two of threads.
KERNEL apply_writes(const Step* step) {
    await_earlier_kernels();
    const u32 threads = gridDim.x * blockDim.x, thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (u32 index = 0; index < step->writes.count; index++) {
        const Write write = step->get(step->writes, index);
        for (u32 i = (thread - write.to) & (threads - 1); i < write.words; i += threads) {
            step->slot_words(write.slot)[write.to + i] = step->words()[write.from + i];
        }
    }
}

KERNEL embed(const Step* step, const uint4* table, uint4* out, u32 chunks, u32 first_token,
             u32 tokens) {
    await_earlier_kernels();
    u32 index = tokens;
    if (blockIdx.x < step->rows.count) {
        const Row row = step->get(step->rows, blockIdx.x);
        index = step->tokens(row.slot)[row.position] - first_token;
    }
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
        out[u64(blockIdx.x) * chunks + i] =
            index < tokens ? table[u64(index) * chunks + i] : uint4{};
    }
}

KERNEL __launch_bounds__(1024)
add_norm(uint4* residual, const uint4* update, const uint4* weight, Operand out, float epsilon) {
    const auto added = [&](u32 chunk) { return Eight(update[u64(blockIdx.x) * out.chunks + chunk]); };
    add_and_norm<NORM_CHUNKS>(residual, update != nullptr, added, weight, out, epsilon);
}

// Makes the codes of rows that were written without them.
KERNEL quantise(Operand x) {
    await_earlier_kernels();
    const u32 chunk = blockIdx.y * blockDim.x + threadIdx.x;
    x.store(blockIdx.x, chunk, x.halves[u64(blockIdx.x) * x.chunks + min(chunk, x.chunks - 1)]);
}

KERNEL gather_picks(const Step* step, const uint4* x, uint4* out, u32 chunks, u32 first_pick) {
    await_earlier_kernels();
    const u64 row = step->get(step->picks, first_pick + blockIdx.x).row;
    for (u32 i = threadIdx.x; i < chunks; i += blockDim.x) {
        out[u64(blockIdx.x) * chunks + i] = x[row * chunks + i];
    }
}

// Writes the cosine and sine of each pair's angle.
KERNEL turn(const Step* step, const float* frequencies, float2* angles, u32 pairs, float scale) {
    await_earlier_kernels();
    if (blockIdx.x >= step->rows.count) return;
    const float position = step->get(step->rows, blockIdx.x).position;
    for (u32 i = threadIdx.x; i < pairs; i += blockDim.x) {
        // Whole turns come off in double precision: `sincosf` would need local memory for that.
        const double turns = double(position * frequencies[i]) * 0.15915494309189535;
        float sine, cosine;
        sincospif(2.0 * (turns - rint(turns)), &sine, &cosine);
        angles[u64(blockIdx.x) * pairs + i] = {cosine * scale, sine * scale};
    }
}
