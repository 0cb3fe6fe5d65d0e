// Products with a few rows, where all that counts is how fast the weights stream in.
//
// A block owns two bands of 8 weight rows, and its warps share out the inputs. A sum does not care
// in which order it meets the inputs, so 16 consecutive bytes of a weight row serve a lane as two
// tensor-core operands just as they arrive. Only the final sum passes through shared memory.
#include "common.cuh"

static_assert(PRODUCT_ROWS == 16, "the batch is the tensor cores' left operand");
constexpr int WARPS = PRODUCT_THREADS / 32;
// A warp loads four chunks of each row at once, and does so this many times in a turn.
constexpr int LOADS = 4;
constexpr int TURN_CHUNKS = 4 * LOADS;

enum Epilogue { PLAIN, GATED, WIDE };

// Weights are read once, so they leave the L1 cache to the activations.
DEVICE uint4 stream(const uint4* from) {
    uint4 bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(from));
    return bits;
}

// A lane's part of one row in one turn. Only `left` chunks of the row remain, and then zeros.
template <bool STREAMED> struct Turn {
    uint4 at[LOADS];

    DEVICE Turn(const uint4* from, int left) {
        UNROLL for (int i = 0; i < LOADS; i++) {
            at[i] = 4 * i >= left ? uint4{} : STREAMED ? stream(from + 4 * i) : from[4 * i];
        }
    }
};

DEVICE void accumulate(float (&sums)[4], Turn<false> upper, Turn<false> lower, Turn<true> weights) {
    UNROLL for (int i = 0; i < LOADS; i++) {
        const uint4 u = upper.at[i], l = lower.at[i], w = weights.at[i];
        mma(sums, {u.x, l.x, u.y, l.y}, w.x, w.y);
        mma(sums, {u.z, l.z, u.w, l.w}, w.z, w.w);
    }
}

DEVICE float2 sum_over_warps(const float2 (&parts)[WARPS][32]) {
    float2 sum = {};
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const float2 part = parts[warp][threadIdx.x % 32];
        sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
}

// `outputs` is a multiple of 8. A gated matrix has that many rows of gate and then as many of up,
// and a block takes a band of each.
template <Epilogue EPILOGUE>
DEVICE void product(const uint4* x, const uint4* weights, const u32* bias, void* out, u32 rows,
                    u32 chunks, u32 outputs, u32 out_stride) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 row = blockIdx.y * PRODUCT_ROWS + lane / 4, first = warp * TURN_CHUNKS + lane % 4;
    const u32 band = blockIdx.x * (EPILOGUE == GATED ? 8 : 16);
    const u32 other_band = EPILOGUE == GATED ? outputs + band : min(band + 8, outputs - 8);
    const uint4* one = weights + u64(band + lane / 4) * chunks + first;
    const uint4* other = weights + u64(other_band + lane / 4) * chunks + first;
    x += u64(row) * chunks + first;

    // In the end, four warps each finish one half of the batch in one band.
    const u32 own_half = warp % 2, own_band = warp / 2;
    const u32 column = band + 8 * own_band + lane % 4 * 2;
    const u32 biases = bias && column < outputs ? bias[column / 2] : 0;

    // The first weights are on their way while the previous kernel finishes.
    int left = chunks - first;
    Turn<true> now[2] = {{one, left}, {other, left}};
    await_earlier_kernels();

    float sums[2][4] = {};
    constexpr int STRIDE = WARPS * TURN_CHUNKS;
    for (u32 base = warp * TURN_CHUNKS; base < chunks; base += STRIDE) {
        const Turn<false> upper(x, row < rows ? left : 0);
        const Turn<false> lower(x + 8 * u64(chunks), row + 8 < rows ? left : 0);
        x += STRIDE, one += STRIDE, other += STRIDE, left -= STRIDE;
        const Turn<true> next[2] = {{one, left}, {other, left}};
        UNROLL for (int i = 0; i < 2; i++) {
            accumulate(sums[i], upper, lower, now[i]);
            now[i] = next[i];
        }
    }

    __shared__ float2 parts[2][2][WARPS][32];
    UNROLL for (int i = 0; i < 2; i++) {
        parts[i][0][warp][lane] = {sums[i][0], sums[i][1]};
        parts[i][1][warp][lane] = {sums[i][2], sums[i][3]};
    }
    __syncthreads();
    if (own_band >= (EPILOGUE == GATED ? 1 : 2)) return;
    if (row + 8 * own_half >= rows || column >= outputs) return;
    float2 sum = sum_over_warps(parts[own_band][own_half]);
    sum = {sum.x + widen(biases), sum.y + widen(biases >> 16)};
    if (EPILOGUE == GATED) {
        const float2 up = sum_over_warps(parts[1][own_half]);
        sum = {gated(sum.x, up.x), gated(sum.y, up.y)};
    }
    const u64 pair = (u64(row + 8 * own_half) * out_stride + column) / 2;
    if (EPILOGUE == WIDE) static_cast<float2*>(out)[pair] = sum;
    else static_cast<u32*>(out)[pair] = pack(sum.x, sum.y);
}

#define PRODUCT(name, epilogue)                                                                   \
    KERNEL __launch_bounds__(PRODUCT_THREADS, 2)                                                  \
    name(const uint4* x, const uint4* weights, const u32* bias, void* out, u32 rows, u32 chunks,  \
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
