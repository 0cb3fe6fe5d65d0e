// Hopper's own instructions: barriers between warps that play different roles, and `wgmma`.
#pragma once
#include "common.cuh"

// The four warps that issue a `wgmma` together.
constexpr u32 WARPGROUP = 128;

// The shuffle tells the compiler that the lanes of a warp agree.
DEVICE u32 warpgroup_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

// The warpgroups of a block can trade registers, once they have gone their separate ways.
template <int REGISTERS> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// One of a block's 16 hardware barriers, of which `__syncthreads` has the first.
struct NamedBarrier {
    u32 id, threads;

    DEVICE void arrive() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
    }

    DEVICE void arrive_and_wait() const {
        asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
    }
};

// An A100 has `mbarrier` too, but can only poll it.
#if __CUDA_ARCH__ >= 900
#define PHASE_TEST "try_wait"
#else
#define PHASE_TEST "test_wait"
#endif

// An `mbarrier`, by its address in shared memory.
struct Barrier {
    u32 at;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory");
    }

    // Waits for the end of a phase with this parity. At first, an odd phase has just ended.
    DEVICE void wait(u32 parity) const {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier." PHASE_TEST ".parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again; }" ::"r"(at), "r"(parity)
                     : "memory");
    }
};

// `wgmma` reads shared memory by another path than stores and `cp.async` write it, and this must
// come between. Whoever stores calls it before the barrier that hands the data over. After copies
// the readers may, behind that barrier, since a writer might be held up by its later copies.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand in shared memory, made of blocks of 8 rows by 128 swizzled bytes. `down` bytes lead to
// the next 8 rows and, in a transposed operand, `across` bytes to the next 128 bytes of a row.
struct Descriptor {
    u64 bits;

    DEVICE static Descriptor at(u32 address, u32 down, u32 across = 16) {
        return {1ull << 62 | u64(down / 16) << 32 | across / 16 << 16 | address % (1 << 18) / 16};
    }

    // One made of plain blocks of 8 rows by 16 bytes.
    DEVICE static Descriptor unswizzled(u32 address, u32 down, u32 across) {
        return {at(address, down, across).bits & ~(3ull << 62)};
    }

    DEVICE Descriptor operator+(u32 bytes) const {
        return {bits >> 32 << 32 | u32(bits) + bytes / 16};
    }
};

// Keeps the compiler from moving a use of these registers past the fence or the wait next to it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

DEVICE void pin(uint4& value) {
    asm volatile("" : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)::"memory");
}

template <class T, int N> DEVICE void pin(T (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) pin(values[i]);
}

// Opens a batch of products, given the registers of theirs that other instructions have touched.
template <class... T> DEVICE void wgmma_begin(T&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING batches are unfinished, and gives back the others' registers.
template <int PENDING, class... T> DEVICE void wgmma_wait(T&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(registers), ...);
}

// A thread's sums for so many columns, as operands of `asm`, and their places in its text.
#define SUMS_8(sums, n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(sums, n) SUMS_8(sums, n), SUMS_8(sums, n + 1)
#define SUMS_32(sums, n) SUMS_16(sums, n), SUMS_16(sums, n + 2)
#define SUMS_64(sums, n) SUMS_32(sums, n), SUMS_32(sums, n + 4)
#define SUMS_128(sums, n) SUMS_64(sums, n), SUMS_64(sums, n + 8)
#define SUMS_256(sums, n) SUMS_128(sums, n), SUMS_128(sums, n + 16)
#define TEN_PLACES(t)                                                                      \
    "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t \
    "8, %" #t "9, "
#define PLACES_TO_29 TEN_PLACES() TEN_PLACES(1) TEN_PLACES(2)
#define PLACES_TO_59 PLACES_TO_29 TEN_PLACES(3) TEN_PLACES(4) TEN_PLACES(5)
#define PLACES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLACES_32 TEN_PLACES() "%10, %11, %12, %13, %14, %15"
#define PLACES_64 PLACES_TO_29 "%30, %31"
#define PLACES_128 PLACES_TO_59 "%60, %61, %62, %63"
#define PLACES_256                                                                      \
    PLACES_TO_59 TEN_PLACES(6) TEN_PLACES(7) TEN_PLACES(8) TEN_PLACES(9) TEN_PLACES(10) \
        TEN_PLACES(11) "%120, %121, %122, %123, %124, %125, %126, %127"

// sums[64×N] = a[64×16] · bᵀ, plus the sums so far if `add`. `b` has N rows, or 16 if TRANSPOSED.
// Each warp has 16 rows of the sums, and of an `a` in registers, laid out as for `mma`.
#define WGMMA(N, Left, add_place, other_places, ...)                                              \
    template <bool TRANSPOSED>                                                                    \
    DEVICE void wgmma(float (&sums)[N / 8][4], Left a, Descriptor b, bool add) {                  \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_place ", 0;\n"                     \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT        \
                     " {" PLACES_##N "}, " other_places "; }"                                     \
                     : SUMS_##N(sums, 0)                                                          \
                     : "r"(u32(add)), "n"(int(TRANSPOSED)), "l"(b.bits), __VA_ARGS__);            \
    }

WGMMA(64, Descriptor, "%32", "%35, %34, add, 1, 1, 0, %33", "l"(a.bits))
WGMMA(256, Descriptor, "%128", "%131, %130, add, 1, 1, 0, %129", "l"(a.bits))
WGMMA(64, uint4, "%32", "{%35, %36, %37, %38}, %34, add, 1, 1, %33", "r"(a.x), "r"(a.y), "r"(a.z),
      "r"(a.w))
WGMMA(128, uint4, "%64", "{%67, %68, %69, %70}, %66, add, 1, 1, %65", "r"(a.x), "r"(a.y), "r"(a.z),
      "r"(a.w))

// The same for e4m3 operands in shared memory, whose rows have 32 numbers.
#define WGMMA_E4M3(N, add_place, other_places)                                                    \
    DEVICE void wgmma_e4m3(float (&sums)[N / 8][4], Descriptor a, Descriptor b, bool add) {       \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_place ", 0;\n"                     \
                     "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"                   \
                     " {" PLACES_##N "}, " other_places ", add, 1, 1; }"                          \
                     : SUMS_##N(sums, 0)                                                          \
                     : "r"(u32(add)), "l"(a.bits), "l"(b.bits));                                  \
    }

WGMMA_E4M3(16, "%8", "%9, %10")
WGMMA_E4M3(32, "%16", "%17, %18")
WGMMA_E4M3(64, "%32", "%33, %34")
WGMMA_E4M3(128, "%64", "%65, %66")
