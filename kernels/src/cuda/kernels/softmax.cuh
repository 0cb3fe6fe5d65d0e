// The causal running softmax of a strip: 16 queries that belong to one warp.
//
// Scores and sums are laid out as the tensor cores leave them, so a lane has a part in two queries,
// eight apart. Scores are exponents of two, once the host's scale has multiplied them.
#pragma once
#include "common.cuh"

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// What weights are measured from. A query that has met no key yet must not give ∞ - ∞.
DEVICE float origin(float peak) { return peak == NEGATIVE_INFINITY ? 0.0f : peak; }

// Which of a strip's queries is a lane's first or second.
DEVICE u32 lane_query(int half) { return threadIdx.x % 32 / 4 + 8 * half; }

struct Softmax {
    u32 position[2];
    float peak[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
    // Of this lane's keys alone.
    float total[2] = {};

    // Turns a round's scores into weights, and returns what the sums so far must fade by.
    template <int N> DEVICE float2 weigh(float (&scores)[N][4], u32 first_key, float scale) {
        if (__any_sync(ALL_LANES, first_key + 8 * N - 1 > position[0])) {
            hide_future(scores, first_key + threadIdx.x % 4 * 2);
        }
        float fade[2];
        UNROLL for (int h = 0; h < 2; h++) {
            float best = NEGATIVE_INFINITY;
            UNROLL for (int n = 0; n < N; n++) {
                best = max(best, max(scores[n][2 * h], scores[n][2 * h + 1]));
            }
            best = max(peak[h], across_lanes<4>(best, Max()) * scale);
            const float zero = origin(best);
            fade[h] = power_of_two(peak[h] - zero);
            peak[h] = best;
            total[h] *= fade[h];
            UNROLL for (int n = 0; n < N; n++) {
                UNROLL for (int i = 2 * h; i < 2 * h + 2; i++) {
                    scores[n][i] = power_of_two(scores[n][i] * scale - zero);
                    total[h] += scores[n][i];
                }
            }
        }
        return {fade[0], fade[1]};
    }

    template <int N> DEVICE void hide_future(float (&scores)[N][4], u32 lane_key) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const int last = position[i / 2] - lane_key - i % 2;
            UNROLL for (int n = 0; n < N; n++) {
                if (8 * n > last) scores[n][i] = NEGATIVE_INFINITY;
            }
        }
    }
};

// Multiplies the sums of a lane's two queries.
template <int N> DEVICE void rescale(float (&sums)[N][4], float2 factor) {
    UNROLL for (int n = 0; n < N; n++) {
        UNROLL for (int i = 0; i < 4; i++) sums[n][i] *= i < 2 ? factor.x : factor.y;
    }
}

// Rounds sums into left operands for the next product.
template <int N> DEVICE void to_operands(const float (&sums)[2 * N][4], uint4 (&operands)[N]) {
    UNROLL for (int n = 0; n < N; n++) {
        const float(&a)[4] = sums[2 * n], (&b)[4] = sums[2 * n + 1];
        operands[n] = {pack(a[0], a[1]), pack(a[2], a[3]), pack(b[0], b[1]), pack(b[2], b[3])};
    }
}
