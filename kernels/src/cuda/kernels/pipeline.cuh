// What the two forms of a pipelined product share: the division of the work, and the producers.
//
// An item of work is a run of up to ROWS rows, times a band of up to OUTPUTS weight rows, over one
// split of the inputs. A dense product's runs are consecutive rows. A grouped product's runs are
// listed on the device: each has its own expert, and gathers its rows from wherever they are.
//
// Blocks persist and take item after item. PRODUCERS threads fill a ring of STAGES with steps of
// 128 bytes of each row, and run ahead into the next item while CONSUMERS multiply. With FP8, a
// step is one block of scales. A gated matrix has eight rows of gate, then eight of up, and so on.
#pragma once
#include "operand.cuh"
#include "runs.cuh"
#include "tma.cuh"

constexpr u32 STEP_BYTES = 128, STEP_CHUNKS = STEP_BYTES / 16;
// The weight rows that share a scale.
constexpr u32 SCALE_ROWS = 64;
constexpr u32 BAND_SCALES = 8;

// Mirrors pipeline.rs.
struct Product {
    Operand x, out;
    const uint4* weights;
    const float* weight_scales;
    const u16* bias;
    const Runs* runs;  // null in a dense product
    const u32* visits;
    float* parts;
    u32* arrivals;
    u32 rows;            // of `out`
    u32 visits_per_row;  // of `x`
    u32 outputs;         // of one matrix
    u32 first_output, columns;  // the outputs that this launch computes
    u32 gated, band;
    u32 enough_blocks, max_splits, padding;

    // Of a row of weights, and of the form of `x` that meets them.
    DEVICE u32 chunks() const { return FP8 ? x.chunks / 2 : x.chunks; }
    DEVICE u32 steps() const { return (chunks() + STEP_CHUNKS - 1) / STEP_CHUNKS; }

    // Where a run's row is in `out`.
    DEVICE u32 place(Run run, u32 row) const {
        return runs ? visits[run.first + row] : run.first + row;
    }
};

struct Item {
    Run run;
    u32 run_index, band_index, split, first_step, end_step;
};

struct Schedule {
    u32 runs, bands, splits, steps, items;
    // A block takes a batch of consecutive items, and then skips the other blocks' batches.
    u32 batch, blocks;

    DEVICE Schedule(const Product& p) {
        const auto divide_up = [](u32 a, u32 b) { return (a + b - 1) / max(b, 1); };
        runs = p.runs ? p.runs->count : divide_up(p.rows, ROWS);
        bands = divide_up(p.columns, p.band);
        steps = p.steps();
        splits = FEW_ROWS ? max(min(divide_up(p.enough_blocks, runs * bands), p.max_splits), 1) : 1;
        items = runs * bands * splits;
        // Short items go in batches, whose run stays in the L1 cache.
        batch = FEW_ROWS ? max(min(divide_up(items, gridDim.x), 16 / steps), 1) : 1;
        // Fewer blocks that end together beat a last wave too thin to keep the memory busy.
        const u32 batches = divide_up(items, batch);
        blocks = divide_up(batches, divide_up(batches, gridDim.x));
    }

    DEVICE u32 first() const { return blockIdx.x < blocks ? blockIdx.x * batch : items; }

    DEVICE u32 after(u32 index) const {
        return index + 1 + ((index + 1) % batch == 0 ? (blocks - 1) * batch : 0);
    }

    DEVICE Item item(const Product& p, u32 index) const {
        // Blocks that run together cover a panel of runs by a few bands, and share both in L2.
        constexpr u32 PANEL = FEW_ROWS ? 1 : 16;
        const u32 split = index % splits, tile = index / splits;
        const u32 top = tile / (PANEL * bands) * PANEL, within = tile - top * bands;
        const u32 height = FEW_ROWS ? 1 : min(PANEL, runs - top), run = top + within % height;
        return {p.runs ? p.runs->at[run] : Run{0, run * ROWS, min(ROWS, p.rows - run * ROWS)},
                run,
                within / height,
                split,
                steps * split / splits,
                steps * (split + 1) / splits};
    }
};

// Rows are swizzled: chunk `c` of row `r` is in place `c ^ r % 8`.
struct Stage {
    uint4 weights[OUTPUTS][STEP_CHUNKS], x[ROWS][STEP_CHUNKS];
};

struct alignas(16) Scales {
    float weights[BAND_SCALES], x[ROWS];
};

struct Ring {
    Stage stages[STAGES];
    Scales scales[STAGES];
    u64 full[STAGES], empty[STAGES];
};

// The band's first weight row that each of its scales is for. Gate and up have scales of their own.
DEVICE u32 scaled_row(u32 scale) {
    return FEW_ROWS ? 8 * scale : scale / 2 * SCALE_ROWS + scale % 2 * 8;
}

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A thread's place in the ring.
struct Cursor {
    Ring& ring;
    u32 index = 0, lap = 0;

    DEVICE Stage& stage() const { return ring.stages[index]; }
    DEVICE Scales& scales() const { return ring.scales[index]; }
    DEVICE Barrier full() const { return {shared_address(ring.full + index)}; }
    DEVICE Barrier empty() const { return {shared_address(ring.empty + index)}; }

    DEVICE void advance() {
        if (++index == STAGES) index = 0, lap ^= 1;
    }

    DEVICE void await_full(const Product& p) const {
        full().wait(lap);
        // Gathered rows came by `cp.async`, whose threads do not stay to fence them for `wgmma`.
        if (WGMMA_FORM && p.runs) fence_async_proxy();
    }

    // Called by each consumer warp when all its lanes have finished with the stage.
    DEVICE void release() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) empty().arrive();
        advance();
    }
};

// Readies the ring, and returns the schedule as soon as it can be known.
DEVICE Schedule start(Ring& ring, const Product& p, const TensorMap& weights, const TensorMap& x) {
    if (threadIdx.x < STAGES) {
        const Cursor cursor{ring, threadIdx.x};
        cursor.full().init(PRODUCERS + WGMMA_FORM);
        cursor.empty().init(CONSUMERS / 32);
        if (WGMMA_FORM) publish_barriers();
    }
    if (WGMMA_FORM && threadIdx.x == CONSUMERS) {
        weights.prefetch();
        if (!p.runs) x.prefetch();
    }
    __syncthreads();
    if (p.runs) await_earlier_kernels();
    return Schedule(p);
}

// A producer's part of an item's steps. Eight threads copy a row, where the copy engine does not.
struct Producer {
    static constexpr u32 PASS_ROWS = PRODUCERS / STEP_CHUNKS, ABSENT = 0xffffffff;
    static_assert(PASS_ROWS % 8 == 0 && ROWS <= PRODUCERS, "one swizzle and one scale each");

    const Product& p;
    const Item item;
    const u32 thread = threadIdx.x - CONSUMERS;
    const u32 own_row = thread / STEP_CHUNKS, own_chunk = thread % STEP_CHUNKS;
    const u32 first_row = p.first_output + item.band_index * p.band;
    const u32 band_rows = min(p.band, p.outputs - first_row);
    // In chunks from the start of `x`, and the row whose scale this thread copies.
    u32 sources[ROWS / PASS_ROWS], scaled_source;

    DEVICE void copy(uint4 (*rows)[STEP_CHUNKS], u32 pass, const uint4* row, u32 step) const {
        const u32 chunk = step * STEP_CHUNKS + own_chunk;
        const u32 to = shared_address(&rows[pass * PASS_ROWS + own_row][own_chunk ^ own_row % 8]);
        copy_async(to, row + min(chunk, p.chunks() - 1), chunk < p.chunks());
    }

    DEVICE void load_weights(Cursor at, const TensorMap& map, u32 step) const {
        if (WGMMA_FORM && thread == 0) {
            arrive_expecting(at.full(), (p.band + (p.runs ? 0 : ROWS)) * STEP_BYTES);
            const u32 to = shared_address(at.stage().weights);
            map.load(to, item.run.expert, first_row, step * STEP_BYTES, at.full());
        }
        UNROLL for (u32 pass = 0; !WGMMA_FORM && pass < OUTPUTS / PASS_ROWS; pass++) {
            const u32 row = pass * PASS_ROWS + own_row;
            const u64 from = u64(item.run.expert * p.outputs + first_row + row) * p.chunks();
            if (row < band_rows) copy(at.stage().weights, pass, p.weights + from, step);
        }
        if (FP8 && thread < BAND_SCALES && scaled_row(thread) < band_rows) {
            // The scales are in the checkpoint's order: all of the gate's, and then the up's.
            u32 row = first_row + scaled_row(thread);
            if (p.gated) row = row / 2 + row / 8 % 2 * (p.outputs / 2);
            row += item.run.expert * p.outputs;
            const float* from = p.weight_scales + row / SCALE_ROWS * p.steps() + step;
            copy_float_async(shared_address(at.scales().weights + thread), from);
        }
    }

    // Rows beyond the run keep what the stage held. That spoils only sums which nobody stores.
    DEVICE void find_rows() {
        const auto source = [&](u32 row, u32 factor) {
            if (row >= item.run.rows) return ABSENT;
            return p.place(item.run, row) / p.visits_per_row * factor;
        };
        UNROLL for (u32 pass = 0; pass < ROWS / PASS_ROWS; pass++) {
            sources[pass] = source(pass * PASS_ROWS + own_row, p.chunks());
        }
        scaled_source = source(thread, 1);
    }

    DEVICE void load_rows(Cursor at, const TensorMap& map, u32 step) const {
        if (WGMMA_FORM && !p.runs) {
            const u32 to = shared_address(at.stage().x);
            if (thread == 0) map.load(to, 0, item.run.first, step * STEP_BYTES, at.full());
        } else {
            const uint4* x = FP8 ? reinterpret_cast<const uint4*>(p.x.codes) : p.x.halves;
            UNROLL for (u32 pass = 0; pass < ROWS / PASS_ROWS; pass++) {
                if (sources[pass] != ABSENT) copy(at.stage().x, pass, x + sources[pass], step);
            }
        }
        if (FP8 && scaled_source != ABSENT) {
            const float* from = &p.x.scale(scaled_source, step);
            copy_float_async(shared_address(at.scales().x + thread), from);
        }
    }
};

DEVICE void produce(Ring& ring, const Product& p, const Schedule& schedule,
                    const TensorMap& weights, const TensorMap& x) {
    // The first weights are on their way while the previous kernel finishes.
    u32 ahead = 0;
    if (FEW_ROWS && !p.runs && schedule.first() < schedule.items) {
        const Producer producer{p, schedule.item(p, schedule.first())};
        const Item& item = producer.item;
        for (; ahead < min(STAGES, item.end_step - item.first_step); ahead++) {
            producer.load_weights({ring, ahead}, weights, item.first_step + ahead);
        }
    }
    await_earlier_kernels();

    Cursor at{ring};
    for (u32 index = schedule.first(); index < schedule.items; index = schedule.after(index)) {
        Producer producer{p, schedule.item(p, index)};
        producer.find_rows();
        for (u32 step = producer.item.first_step; step < producer.item.end_step; step++) {
            at.empty().wait(at.lap ^ 1);
            if (ahead > 0) ahead--;
            else producer.load_weights(at, weights, step);
            producer.load_rows(at, x, step);
            arrive_after_copies(at.full());
            at.advance();
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A stage's rows from `row` on, as an operand of `wgmma`.
DEVICE Descriptor describe(const uint4* row) {
    return Descriptor::at(shared_address(row), 8 * STEP_BYTES);
}

// Multiplies one step. The tensor cores keep few bits when they add FP8 products, so those start
// from zero in each step, and the caller adds them up in f32 as it applies the scales.
template <int N> DEVICE void multiply_step(float (&sums)[N][4], Descriptor a, Descriptor b) {
    wgmma_begin(sums);
    UNROLL for (u32 byte = 0; byte < STEP_BYTES; byte += 32) {
        if constexpr (FP8) wgmma_e4m3(sums, a + byte, b + byte, byte > 0);
        else wgmma<false>(sums, a + byte, b + byte, true);
    }
    wgmma_commit();
}

#if FP8
#define NAME(form) fp8_##form
#else
#define NAME(form) half_##form
#endif

#define PRODUCT_KERNEL(form)                                                                      \
    KERNEL __launch_bounds__(CONSUMERS + PRODUCERS, RESIDENT)                                     \
    NAME(form)(const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap x,    \
               const __grid_constant__ Product p)
