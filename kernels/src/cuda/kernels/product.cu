// Products with a few rows, where all that counts is how fast the weights stream in.
//
// The weights are the tensor cores' 16-row operand and the batch is the 8-column one. A block owns
// 16 weight rows, and its warps share out the inputs. A sum does not care in which order it meets
// the inputs, so each lane loads 16 consecutive bytes of both operands straight into its fragments,
// and nothing passes through shared memory before the final sum.
#include "common.cuh"

constexpr int WARPS = PRODUCT_THREADS / 32;
constexpr int TILES = PRODUCT_ROWS / 8;
// A warp takes 32 inputs in a load, and this many loads in a batch.
constexpr int LOADS = 4;

enum Epilogue { PLAIN, GATED, WIDE };

// Weights are read once, so they leave the L1 cache to the activations.
DEVICE uint4 stream(const uint4* from) {
    uint4 bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(from));
    return bits;
}

// A lane's part of two weight rows.
struct Weights {
    uint4 upper[LOADS], lower[LOADS];

    DEVICE Weights(const uint4* upper_row, const uint4* lower_row, u32 first, u32 chunks) {
        UNROLL for (int i = 0; i < LOADS; i++) {
            const u32 chunk = first + 4 * i;
            upper[i] = chunk < chunks ? stream(upper_row + chunk) : uint4{};
            lower[i] = chunk < chunks ? stream(lower_row + chunk) : uint4{};
        }
    }
};

// `outputs` is a multiple of 8. A gated matrix has that many rows of gate, then as many of up.
template <Epilogue EPILOGUE>
DEVICE void product(const uint4* x, const uint4* weights, const u16* bias, void* out, u32 rows,
                    u32 chunks, u32 outputs, u32 out_stride) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 first_row = blockIdx.y * PRODUCT_ROWS;
    const u32 upper = blockIdx.x * (EPILOGUE == GATED ? 8 : 16) + lane / 4;
    const u32 lower = EPILOGUE == GATED ? outputs + upper : min(upper + 8, outputs - 1);
    const uint4* upper_row = weights + u64(upper) * chunks;
    const uint4* lower_row = weights + u64(lower) * chunks;

    // The first weights are on their way while the previous kernel finishes.
    Weights now(upper_row, lower_row, warp * 4 * LOADS + lane % 4, chunks);
    const float upper_bias = bias ? widen(bias[upper]) : 0.0f;
    const float lower_bias = bias ? widen(bias[lower]) : 0.0f;
    await_earlier_kernels();

    float sums[TILES][4] = {};
    for (u32 base = warp * 4 * LOADS; base < chunks; base += WARPS * 4 * LOADS) {
        const u32 first = base + lane % 4;
        uint4 inputs[TILES][LOADS];
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const u32 row = first_row + 8 * tile + lane / 4;
            UNROLL for (int i = 0; i < LOADS; i++) {
                const u32 chunk = first + 4 * i;
                inputs[tile][i] = row < rows && chunk < chunks ? x[u64(row) * chunks + chunk] : uint4{};
            }
        }
        const Weights next(upper_row, lower_row, first + WARPS * 4 * LOADS, chunks);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            if (first_row + 8 * tile >= rows) break;
            UNROLL for (int i = 0; i < LOADS; i++) {
                const uint4 u = now.upper[i], l = now.lower[i], b = inputs[tile][i];
                mma(sums[tile], {u.x, l.x, u.y, l.y}, b.x, b.y);
                mma(sums[tile], {u.z, l.z, u.w, l.w}, b.z, b.w);
            }
        }
        now = next;
    }

    __shared__ float4 parts[TILES][WARPS][32];
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        parts[tile][warp][lane] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
    }
    __syncthreads();
    if (warp >= TILES) return;
    float4 total = {upper_bias, upper_bias, lower_bias, lower_bias};
    UNROLL for (int from = 0; from < WARPS; from++) {
        const float4 part = parts[warp][from][lane];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }

    const auto put = [&](u32 row, u32 column, float value) {
        if (row >= rows || column >= outputs) return;
        const u64 at = u64(row) * out_stride + column;
        if (EPILOGUE == WIDE) static_cast<float*>(out)[at] = value;
        else static_cast<u16*>(out)[at] = narrow(value);
    };
    const u32 row = first_row + 8 * warp + lane % 4 * 2;
    if (EPILOGUE == GATED) {
        put(row, upper, gated(total.x, total.z));
        put(row + 1, upper, gated(total.y, total.w));
    } else {
        put(row, upper, total.x);
        put(row + 1, upper, total.y);
        put(row, upper + 8, total.z);
        put(row + 1, upper + 8, total.w);
    }
}

#define PRODUCT(name, epilogue)                                                                   \
    KERNEL __launch_bounds__(PRODUCT_THREADS, 2)                                                  \
    name(const uint4* x, const uint4* weights, const u16* bias, void* out, u32 rows, u32 chunks,  \
         u32 outputs, u32 out_stride) {                                                           \
        product<epilogue>(x, weights, bias, out, rows, chunks, outputs, out_stride);              \
    }

PRODUCT(product_plain, PLAIN)
PRODUCT(product_gated, GATED)
PRODUCT(product_wide, WIDE)

// Finishes a large gated product, whose rows hold `chunks` of gate and then as many of up.
KERNEL activate(const uint4* halves, uint4* out, u32 chunks) {
    await_earlier_kernels();
    const u32 chunk = blockIdx.y * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    const u64 row = u64(blockIdx.x) * chunks;
    Eight gate = halves[2 * row + chunk], up = halves[2 * row + chunks + chunk];
    UNROLL for (int i = 0; i < 8; i++) gate.at[i] = gated(gate.at[i], up.at[i]);
    out[row + chunk] = gate.packed();
}
