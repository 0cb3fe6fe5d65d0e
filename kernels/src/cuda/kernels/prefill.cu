// Grouped-query prefill on `wgmma`.
//
// One warpgroup fills a ring of SLOTS buffers with keys and values, alternately. The other two own
// 64 queries each, and take turns on the tensor cores, so that one's softmax hides behind the
// other's products.
#include "hopper.cuh"
#include "pages.cuh"
#include "pieces.cuh"

static_assert(TILE_QUERIES == 128 && ROUND_KEYS == 128 && HeadSheet::RUN == 8);

// Item `2 r` is the keys of round `r`, and the next is their values.
struct Ring {
    static constexpr u32 SLOT_BYTES = ROUND_KEYS * HeadSheet::ROW_BYTES;

    u32 shared;

    DEVICE u32 slot(u32 item) const { return shared + item % SLOTS * SLOT_BYTES; }

    DEVICE Barrier full(u32 item) const {
        return {shared + SLOTS * SLOT_BYTES + item % SLOTS * 16};
    }

    DEVICE Barrier empty(u32 item) const { return {full(item).at + 8}; }

    DEVICE Descriptor take(u32 item) const {
        full(item).wait(item / SLOTS % 2);
        return Descriptor::at(slot(item), 8 * HeadSheet::ROW_BYTES, HeadSheet::BLOCK_BYTES);
    }

    DEVICE void give_back(u32 item) const {
        if (threadIdx.x % 32 == 0) empty(item).arrive();
    }
};

DEVICE u32 count_rounds(const Job& job) {
    return (job.end_key - job.first_key + ROUND_KEYS - 1) / ROUND_KEYS;
}

// An item is handed over when the next has been ordered, so two are under way.
DEVICE void deliver(const Job& job, Ring ring, const uint4* kv, const u32* pages) {
    const auto each_page = [&](u32 item, auto visit) {
        UNROLL for (int i = 0; i < ROUND_KEYS; i += 4 * PAGE_TOKENS) {
            const u32 token = i + threadIdx.x / 32 * PAGE_TOKENS;
            visit(ring.slot(item) + token * HeadSheet::ROW_BYTES, token);
        }
    };
    const u32 items = 2 * count_rounds(job);
    for (u32 item = 0; item <= items; item++) {
        if (item < items) {
            ring.empty(item).wait(item / SLOTS % 2 ^ 1);
            each_page(item, [&](u32 to, u32 token) {
                const u32 key = job.first_key + item / 2 * ROUND_KEYS + token;
                Delivery<PAGE_TOKENS>::order(to, kv, pages, 2 * job.pass.kv_heads,
                                             2 * job.pass.kv_head() + item % 2, key, job.end_key);
            });
        }
        commit_copies();
        if (item == 0) continue;
        await_copies<1>();
        each_page(item - 1, [](u32 at, u32) { Delivery<PAGE_TOKENS>::unpack(at); });
        if constexpr (KV_MANTISSA) fence_async_proxy();
        ring.full(item - 1).arrive();
    }
}

struct Strip {
    uint4 queries[DIM / 16], weights[ROUND_KEYS / 16];
    float scores[ROUND_KEYS / 8][4] = {}, out[DIM / 8][4] = {};

    DEVICE void load(const Job& job, u32 first, const u32* qkv) {
        const auto head = [&](int half) {
            const u64 at = job.locate(first + lane_query(half), 2);
            return qkv + at * (DIM / 2) + threadIdx.x % 4;
        };
        const u32 *upper = head(0), *lower = head(1);
        UNROLL for (int i = 0; i < DIM / 16; i++) {
            queries[i] = {upper[8 * i], lower[8 * i], upper[8 * i + 4], lower[8 * i + 4]};
        }
    }

    DEVICE void score(Descriptor keys) {
        wgmma_begin(scores, queries);
        UNROLL for (int i = 0; i < DIM / 16; i++) {
            wgmma<false>(scores, queries[i], keys + HeadSheet::at(0, 2 * i), i > 0);
        }
        wgmma_commit();
    }

    DEVICE void gather(Descriptor values) {
        wgmma_begin(out, weights);
        UNROLL for (int i = 0; i < ROUND_KEYS / 16; i++) {
            wgmma<true>(out, weights[i], values + HeadSheet::at(16 * i, 0), true);
        }
        wgmma_commit();
    }
};

// Each round's scores are weighed while the values of the round before are being gathered.
DEVICE void work(const Job& job, Ring ring, u32 team, float scale, const u32* qkv) {
    const u32 first = (threadIdx.x - WARPGROUP) / 32 * 16, rounds = count_rounds(job);
    const NamedBarrier own_turn = {1 + team, 2 * WARPGROUP}, other_turn = {2 - team, 2 * WARPGROUP};
    Strip strip;
    strip.load(job, first, qkv);
    Softmax softmax = job.softmax(first);
    const Descriptor first_keys = ring.take(0);
    fence_async_proxy();
    if (team == 1) own_turn.arrive_and_wait();
    strip.score(first_keys);
    other_turn.arrive();
    wgmma_wait<0>(strip.scores);
    ring.give_back(0);
    softmax.weigh(strip.scores, job.first_key, scale);
    to_operands(strip.scores, strip.weights);
    Descriptor values = ring.take(1);

    for (u32 round = 1; round < rounds; round++) {
        const Descriptor keys = ring.take(2 * round);
        fence_async_proxy();
        own_turn.arrive_and_wait();
        strip.score(keys);
        strip.gather(values);
        other_turn.arrive();
        wgmma_wait<1>(strip.scores);
        ring.give_back(2 * round);
        const float2 fade = softmax.weigh(strip.scores, job.first_key + round * ROUND_KEYS, scale);
        pin(strip.scores);
        // The loop in here keeps the assembler from moving the wait below ahead of the softmax.
        values = ring.take(2 * round + 1);
        wgmma_wait<0>(strip.out, strip.weights);
        ring.give_back(2 * round - 1);
        rescale(strip.out, fade);
        to_operands(strip.scores, strip.weights);
    }

    fence_async_proxy();
    if (team == 0) own_turn.arrive_and_wait();
    strip.gather(values);
    wgmma_wait<0>(strip.out, strip.weights);
    rescale(strip.out, job.conclude(softmax, first));
    job.write(strip.out, first);
}

KERNEL __launch_bounds__(3 * WARPGROUP, 1)
attend(Pass pass, float scale, const uint4* kv, const u32* qkv) {
    extern __shared__ __align__(1024) uint4 memory[];
    const Job job = Job::take(pass);
    const Ring ring = {u32(__cvta_generic_to_shared(memory))};
    if (threadIdx.x < SLOTS) {
        ring.full(threadIdx.x).init(WARPGROUP);
        ring.empty(threadIdx.x).init(2 * WARPGROUP / 32);
    }
    __syncthreads();
    if (!job.await_unless_idle()) return;

    const u32 role = warpgroup_index();
    if (role == 0) {
        shrink_registers<40>();
        deliver(job, ring, kv, job.pages());
    } else {
        grow_registers<232>();
        work(job, ring, role - 1, scale, qkv);
    }
}
