// The way into and out of data-parallel attention, where a rank works on its own rows alone.
// `own` is the header that lists only those. A thread moves one chunk.
#include "operand.cuh"
#include "step.cuh"

KERNEL narrow(const Step* own, const uint4* x, Operand out) {
    const u32 chunk = blockIdx.y * blockDim.x + threadIdx.x;
    const bool wanted = blockIdx.x < own->rows.count && chunk < out.chunks;
    const u64 from = own->first_row + blockIdx.x;
    await_earlier_kernels();
    out.store(blockIdx.x, chunk, wanted ? x[from * out.chunks + chunk] : uint4{});
}

KERNEL widen_rows(const Step* own, const uint4* x, uint4* out, u32 chunks) {
    const u32 chunk = blockIdx.y * blockDim.x + threadIdx.x, from = blockIdx.x - own->first_row;
    const bool is_own = from < own->rows.count;
    await_earlier_kernels();
    if (chunk >= chunks) return;
    out[u64(blockIdx.x) * chunks + chunk] = is_own ? x[u64(from) * chunks + chunk] : uint4{};
}
