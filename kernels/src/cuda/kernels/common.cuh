// What every kernel shares: 16-bit numbers, reductions and the hand-over between kernels.
//
// The host defines F16 as 1 for half precision and as 0 for bfloat16. No CUDA header is used, so
// NVRTC is all that a machine needs.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NEGATIVE_INFINITY __uint_as_float(0xff800000)

#if F16
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

constexpr u32 ALL_LANES = 0xffffffff;

// From Hopper on, a kernel starts while those before it still run, which hides its launch. Every
// thread calls this, and may read only weights and the step's message until it returns. No pointer
// is `__restrict__`, since that would let the compiler move loads ahead of the wait.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float widen(u16 bits) {
#if F16
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    return __uint_as_float(u32(bits) << 16);
#endif
}

// The eight numbers of a 16-byte access.
struct Eight {
    float at[8];

    DEVICE Eight(uint4 bits) {
        const u32 pairs[4] = {bits.x, bits.y, bits.z, bits.w};
        UNROLL for (int i = 0; i < 8; i++) at[i] = widen(pairs[i / 2] >> i % 2 * 16);
    }

    DEVICE uint4 packed() const {
        return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
    }

    DEVICE float squares() const {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < 8; i++) sum += at[i] * at[i];
        return sum;
    }

    DEVICE void scale(float factor, Eight weights) {
        UNROLL for (int i = 0; i < 8; i++) at[i] *= factor * weights.at[i];
    }
};

DEVICE float gated(float gate, float up) { return __fdividef(gate, 1.0f + __expf(-gate)) * up; }

// sums[16×8] += a[16×16] · b[16×8] on the tensor cores. Lane `4 g + t` holds columns `2 t` and
// `2 t + 1` of the sums: row `g` in the first two, and row `g + 8` in the others.
DEVICE void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8×8 quarters of such operands, from shared memory. Each lane names one of their rows.
#define LOAD_SQUARE(name, manner)                                                                 \
    DEVICE uint4 name(u32 from) {                                                                 \
        uint4 bits;                                                                               \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)                     \
                     : "r"(from)                                                                  \
                     : "memory");                                                                 \
        return bits;                                                                              \
    }

LOAD_SQUARE(load_square, "")
LOAD_SQUARE(load_square_transposed, ".trans")

// Without `wanted`, nothing is read and zeros arrive.
DEVICE void copy_async(u32 to, const uint4* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

// Reduces each run of `LANES` lanes, in a fixed order. All of them get the result.
template <int LANES = 32, class T, class Join> DEVICE T across_lanes(T value, Join join) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// The same over a block, for a `join` to which zero makes no difference.
template <class T, class Join> DEVICE T across_block(T value, Join join) {
    __shared__ T of_warp[32];
    const u32 lane = threadIdx.x % 32;
    value = across_lanes(value, join);
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < blockDim.x / 32 ? of_warp[lane] : T(0);
    __syncthreads();
    return across_lanes(value, join);
}
