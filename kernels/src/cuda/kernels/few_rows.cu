// The pipelined product for few rows, where what counts is that all SMs stream weights.
//
// The weights are the tensor cores' left operand, whose 64 rows a batch would not fill. Where there
// are too few bands, the inputs are split: blocks leave their parts in the L2 cache, and the last
// one to finish adds them up. 16-bit weights take `cp.async` and `mma`, which keep up with the
// memory and which an A100 has too.
constexpr bool FEW_ROWS = true, WGMMA_FORM = FP8;
#include "pipeline.cuh"

static_assert(OUTPUTS == 64 && CONSUMERS == WARPGROUP && sizeof(Ring) <= SHARED_BYTES);
// The weight rows behind one scale of a gated unit's output.
constexpr u32 GATED_ROWS = 2 * 8 * BLOCK_CHUNKS;

// A thread holds two neighbouring rows of every eight, for two weight rows that are eight apart.
using Sums = float[ROWS / 8][4];
DEVICE u32 own_output() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
DEVICE u32 own_row() { return threadIdx.x % 4 * 2; }

DEVICE void consume(Sums& sums, Cursor& at) {
    const u32 warp = threadIdx.x / 32;
    const Stage& stage = at.stage();
#if FP8
    Sums block;
    multiply_step(block, describe(stage.weights[0]), describe(stage.x[0]));
    const float2 weights = reinterpret_cast<const float2*>(at.scales().weights)[warp];
    float2 x[ROWS / 8];
    UNROLL for (u32 n = 0; n < ROWS / 8; n++) {
        x[n] = *reinterpret_cast<const float2*>(at.scales().x + 8 * n + own_row());
    }
    wgmma_wait<0>(block);
    at.release();
    UNROLL for (u32 n = 0; n < ROWS / 8; n++) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            sums[n][i] += (i < 2 ? weights.x : weights.y) * (i % 2 ? x[n].y : x[n].x) * block[n][i];
        }
    }
#else
    const u32 lane = threadIdx.x % 32;
    const auto square = [&](const uint4* row, u32 chunk) {
        return load_square(shared_address(row + (chunk ^ lane % 8)));
    };
    UNROLL for (u32 chunk = 0; chunk < STEP_CHUNKS; chunk += 2) {
        const uint4 weights = square(stage.weights[16 * warp + lane % 16], chunk + lane / 16);
        UNROLL for (u32 n = 0; n < ROWS / 8; n += 2) {
            const uint4 x = square(stage.x[8 * (n + lane / 16) + lane % 8], chunk + lane / 8 % 2);
            mma(sums[n], weights, x.x, x.y);
            mma(sums[n + 1], weights, x.z, x.w);
        }
    }
    at.release();
#endif
}

// Writes the item's sums: as they are if they are only parts, and otherwise as the result.
DEVICE void store(const Product& p, const Item& item, const Sums& sums, bool parts) {
    const u32 first = item.band_index * p.band, output = first + own_output();
    const u32 end = min(first + p.band, p.columns);
    UNROLL for (u32 i = 0; i < ROWS / 4; i++) {
        const u32 row = i / 2 * 8 + own_row() + i % 2;
        if (row >= item.run.rows || output >= end) continue;
        const u32 place = p.place(item.run, row);
        const float upper = sums[i / 2][i % 2], lower = sums[i / 2][2 + i % 2];
        u16* out = reinterpret_cast<u16*>(p.out.halves + u64(place) * p.out.chunks);
        if (parts) {
            float* to = p.parts + (item.split * p.rows + place) * p.columns + output;
            to[0] = upper;
            if (output + 8 < end) to[8] = lower;
        } else if (p.gated) {
            out[output / 16 * 8 + output % 8] = pack(gated(upper, lower), 0.0f);
        } else {
            const u32 pair = pack(upper, lower);
            out[output] = pair;
            if (output + 8 < end) out[output + 8] = pair >> 16;
        }
    }
}

// A barrier among the consumers, which tells them all whether `flag` was set for any.
DEVICE bool any_consumer(bool flag) {
    u32 any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;\n"
                 "bar.red.or.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(u32(flag)), "n"(CONSUMERS)
                 : "memory");
    return any;
}

// Turns parts into the result, if this item was the last of its team. A team is the splits of one
// band or, in a gated product, of all the bands that one scale of the output depends on.
DEVICE void join(const Product& p, const Schedule& schedule, const Item& item) {
    const u32 width = p.gated ? GATED_ROWS : p.band, team = item.band_index * p.band / width;
    const u32 first = team * width, end = min(first + width, p.columns);
    const u32 members = (end - first + p.band - 1) / p.band * schedule.splits;
    u32* arrivals = p.arrivals + item.run_index * ((p.columns + width - 1) / width) + team;
    any_consumer(false);
    if (!any_consumer(threadIdx.x == 0 && arrives_last(arrivals, members))) return;

    // A gated row takes a warp: the gate's chunks in one half, and the up's in the other.
    const u32 lanes = p.gated ? 32 : OUTPUTS / 8, lane = threadIdx.x % lanes;
    const u32 output = first + (p.gated ? lane % 16 * 16 + lane / 16 * 8 : lane * 8);
    for (u32 base = 0; base < item.run.rows; base += CONSUMERS / lanes) {
        const u32 row = base + threadIdx.x / lanes;
        const bool wanted = row < item.run.rows && output < end;
        const u32 place = wanted ? p.place(item.run, row) : 0;
        Eight sum = join_splits(p.parts + place * p.columns + output, wanted ? schedule.splits : 0,
                                p.rows * p.columns);
        UNROLL for (int i = 0; p.gated && i < 8; i++) {
            sum.at[i] = gated(sum.at[i], __shfl_xor_sync(ALL_LANES, sum.at[i], 16));
        }
        p.out.store(place, output / (p.gated ? 16 : 8), sum.packed(), wanted && lane < 16);
    }
}

PRODUCT_KERNEL(few_rows) {
    extern __shared__ __align__(1024) Ring ring[];
    const Schedule schedule = start(*ring, p, weights, x);
    if (warpgroup_index() > 0) return produce(*ring, p, schedule, weights, x);

    await_earlier_kernels();
    // Without an output, the parts are the result.
    const bool has_output = p.out.halves || p.out.codes;
    const bool parts = schedule.splits > 1 || p.out.codes || !has_output;
    Cursor at{*ring};
    for (u32 index = schedule.first(); index < schedule.items; index = schedule.after(index)) {
        const Item item = schedule.item(p, index);
        Sums sums;
        UNROLL for (u32 half = 0; half < 2; half++) {
            const u32 output = item.band_index * p.band + own_output() + 8 * half;
            const bool biased = p.bias && item.split == 0 && output < p.columns;
            const float bias = biased ? widen(p.bias[output]) : 0.0f;
            UNROLL for (u32 i = 0; i < ROWS / 4; i++) sums[i / 2][2 * half + i % 2] = bias;
        }
        for (u32 step = item.first_step; step < item.end_step; step++) {
            at.await_full(p);
            consume(sums, at);
        }
        store(p, item, sums, parts);
        if (parts && has_output) join(p, schedule, item);
    }
}
