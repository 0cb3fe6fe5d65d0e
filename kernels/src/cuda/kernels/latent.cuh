// The sizes of multi-head latent attention, and its rotation.
#pragma once
#include "pages.cuh"

constexpr int LATENT = 512, PLAIN = 128, ROTARY = 64, VALUE = 128;
static_assert(DIM == LATENT + ROTARY);
constexpr int LATENT_CHUNKS = LATENT / 8, PLAIN_CHUNKS = PLAIN / 8, ROTARY_CHUNKS = ROTARY / 8;
constexpr int QUERY_CHUNKS = PLAIN_CHUNKS + ROTARY_CHUNKS;

// Turns one chunk of a row's rotary part, in which neighbours pair up.
DEVICE Eight rotated(Eight numbers, const float4* angles, u32 row, u32 chunk) {
    UNROLL for (int i = 0; i < 2; i++) {
        const float4 two = angles[(u64(row) * ROTARY_CHUNKS + chunk) * 2 + i];
        turn_pair(numbers.at[4 * i], numbers.at[4 * i + 1], two.x, two.y);
        turn_pair(numbers.at[4 * i + 2], numbers.at[4 * i + 3], two.z, two.w);
    }
    return numbers;
}
