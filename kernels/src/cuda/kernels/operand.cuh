// Rows that feed a product. Where weights are FP8, they are kept a second time as e4m3 codes, with
// a scale for each block of 128 in a row, and whoever writes the rows writes both.
#pragma once
#include "common.cuh"

// The chunks of eight numbers that share a scale. The last block of a row may have fewer.
constexpr u32 BLOCK_CHUNKS = 16;

// Rounds to nearest. The first number is the lowest byte.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
    u32 codes = 0;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"(codes)
        : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
    return codes;
}

// What a kernel gets for an argument of the host's type `Rows`.
struct Operand {
    uint4* halves;  // null where only FP8 products will read the rows
    uint2* codes;   // null without FP8 weights
    float* scales;
    u32 chunks, rows;

    // A product reads one block's scales for many rows at a time.
    DEVICE float& scale(u32 row, u32 block) const { return scales[block * rows + row]; }

    // Writes a chunk, unless it lies beyond the row or is not `wanted`. A whole warp calls this
    // together, and each half of the warp has the chunks of one block of one row.
    DEVICE void store(u64 row, u32 chunk, uint4 bits, bool wanted = true) const {
        const uint4 one[] = {bits};
        store(row, chunk, one, wanted);
    }

    // The same where fewer lanes share a block, and take its chunks in turn.
    template <int HELD>
    DEVICE void store(u64 row, u32 chunk, const uint4 (&bits)[HELD], bool wanted) const {
        constexpr int LANES = BLOCK_CHUNKS / HELD;
        const u64 first = row * chunks + chunk;
        wanted &= chunk < chunks;
        UNROLL for (int held = 0; held < HELD; held++) {
            if (wanted && halves) halves[first + held * LANES] = bits[held];
        }
        if (!codes) return;

        // The floor keeps a block of zeros from dividing by zero.
        float peak = 1e-30f;
        UNROLL for (int held = 0; held < HELD; held++) {
            const Eight values = wanted ? bits[held] : uint4{};
            UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(values.at[i]));
        }
        peak = across_lanes<LANES>(peak, Max());
        if (!wanted) return;
        constexpr float LARGEST = 448.0f;
        const float factor = __fdividef(LARGEST, peak);
        UNROLL for (int held = 0; held < HELD; held++) {
            Eight values = bits[held];
            float (&at)[8] = values.at;
            UNROLL for (int i = 0; i < 8; i++) at[i] *= factor;
            codes[first + held * LANES] = {pack_e4m3(at[0], at[1], at[2], at[3]),
                                           pack_e4m3(at[4], at[5], at[6], at[7])};
        }
        if (chunk % BLOCK_CHUNKS == 0) scale(row, chunk / BLOCK_CHUNKS) = peak * (1.0f / LARGEST);
    }
};
