// The pipelined product for many rows, where what counts is that the tensor cores never rest.
//
// Each of two warpgroups multiplies 64 rows by the whole band. With FP8 it takes the band in
// halves, and scales one half's sums while the tensor cores work for the other warpgroup.
constexpr bool FEW_ROWS = false, WGMMA_FORM = true;
#include "pipeline.cuh"

static_assert(ROWS == 128 && OUTPUTS == 256 && CONSUMERS == 256 && PRODUCERS == WARPGROUP);
constexpr u32 HALF = OUTPUTS / 2;

struct Shared {
    Ring ring;
    // Where a warp turns its sums into whole chunks. The padding spreads rows over the banks.
    uint4 exchange[CONSUMERS / 32][8][BLOCK_CHUNKS + 1];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// A thread holds two neighbouring outputs of every eight, for two rows that are eight apart.
using Sums = float[OUTPUTS / 8][4];

DEVICE void consume(Sums& sums, Cursor& at, u32 warpgroup) {
    const Descriptor x = describe(at.stage().x[64 * warpgroup]);
#if FP8
    const float* own = at.scales().x + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const float rows[2] = {own[0], own[8]};
    UNROLL for (u32 half = 0; half < 2; half++) {
        float block[HALF / 8][4];
        multiply_step(block, x, describe(at.stage().weights[half * HALF]));
        const float4 four = reinterpret_cast<const float4*>(at.scales().weights)[half];
        const float weights[4] = {four.x, four.y, four.z, four.w};
        wgmma_wait<0>(block);
        if (half == 1) at.release();
        UNROLL for (u32 n = 0; n < HALF / 8; n++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                const float scale = rows[i / 2] * weights[n / 8 * 2 + n % 2];
                sums[half * HALF / 8 + n][i] += scale * block[n][i];
            }
        }
    }
#else
    multiply_step(sums, x, describe(at.stage().weights[0]));
    wgmma_wait<0>(sums);
    at.release();
#endif
}

constexpr u32 NOWHERE = 0xffffffff;

// Stores one block of columns of the warp's 16 rows. Lane `r` has the `place` of row `r`, and
// `pair(n, i)` packs the thread's sums `i` and `i + 1` for chunk `n`.
template <class Pair>
DEVICE void store(Shared& shared, Operand out, u32 place, u32 block, u32 chunks, Pair pair) {
    auto& exchange = shared.exchange[threadIdx.x / 32];
    const u32 lane = threadIdx.x % 32, chunk = block * BLOCK_CHUNKS + lane % 16;
    UNROLL for (u32 lower = 0; lower < 2; lower++) {
        UNROLL for (u32 n = 0; n < BLOCK_CHUNKS; n++) {
            reinterpret_cast<u32*>(&exchange[lane / 4][n])[lane % 4] = pair(n, 2 * lower);
        }
        __syncwarp();
        UNROLL for (u32 pass = 0; pass < 4; pass++) {
            const u32 row = 2 * pass + lane / 16;
            const u32 to = __shfl_sync(ALL_LANES, place, 8 * lower + row);
            out.store(to, chunk, exchange[row][lane % 16], to != NOWHERE && chunk < chunks);
        }
        __syncwarp();
    }
}

DEVICE void consume_item(Shared& shared, Cursor& at, const Product& p, const Item& item,
                         u32 warpgroup) {
    const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 16, band = item.band_index;
    const u32 place = row < item.run.rows ? p.place(item.run, row) : NOWHERE;
    Sums sums = {};
    UNROLL for (u32 n = 0; FP8 && p.bias && n < OUTPUTS / 8; n++) {
        const u32 output = min(band * OUTPUTS + 8 * n, p.columns - 8) + threadIdx.x % 4 * 2;
        UNROLL for (u32 i = 0; i < 4; i++) sums[n][i] = widen(p.bias[output + i % 2]);
    }
    for (u32 step = 0; step < item.end_step; step++) {
        at.await_full(p);
        consume(sums, at, warpgroup);
    }

    if (p.gated) {
        return store(shared, p.out, place, band, p.columns / 16, [&](u32 n, u32 i) {
            const float *gate = sums[2 * n] + i, *up = sums[2 * n + 1] + i;
            return pack(gated(gate[0], up[0]), gated(gate[1], up[1]));
        });
    }
    const Operand without_codes = {p.out.halves, nullptr, nullptr, p.out.chunks};
    UNROLL for (u32 half = 0; half < 2; half++) {
        store(shared, without_codes, place, 2 * band + half, p.columns / 8, [&](u32 n, u32 i) {
            return pack(sums[half * HALF / 8 + n][i], sums[half * HALF / 8 + n][i + 1]);
        });
    }
}

PRODUCT_KERNEL(many_rows) {
    extern __shared__ __align__(1024) Shared shared[];
    const Schedule schedule = start(shared->ring, p, weights, x);
    const u32 warpgroup = warpgroup_index();
    if (warpgroup == CONSUMERS / WARPGROUP) {
        shrink_registers<56>();
        produce(shared->ring, p, schedule, weights, x);
    } else {
        grow_registers<224>();
        await_earlier_kernels();
        Cursor at{shared->ring};
        for (u32 index = schedule.first(); index < schedule.items; index = schedule.after(index)) {
            consume_item(*shared, at, p, schedule.item(p, index), warpgroup);
        }
    }
}
