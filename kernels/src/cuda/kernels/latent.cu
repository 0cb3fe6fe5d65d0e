// Absorbed multi-head latent attention on `wgmma`, for decoding and for prefill.
//
// A key is a latent and then a rotary part, and the latent is its value too. The sums of 64 queries
// fill the registers of two warpgroups, the gatherers, which also fetch the keys. The third, the
// scorer, keeps the queries in its own registers. That leaves shared memory to three rounds of
// keys: one being gathered, one being scored and one on its way.
#include "hopper.cuh"
#include "latent.cuh"
#include "pieces.cuh"

static_assert(TILE_QUERIES == 64 && ROUND_KEYS == 64 && SLOTS == 3);
using RotarySheet = Sheet<ROTARY_CHUNKS>;
// Scoring goes by steps of 16 numbers. Registers hold the queries for all of the latent's but one.
constexpr int HELD_STEPS = LATENT / 16 - 1;

// The block's shared memory, and the barriers at which it changes hands. It is all the 227 KiB that
// a block may have, so `attend` can have no static shared memory.
struct Room {
    static constexpr u32 SLOT_BYTES = ROUND_KEYS * HeadSheet::ROW_BYTES;

    u32 shared;

    DEVICE u32 keys(u32 slot) const { return shared + slot * SLOT_BYTES; }
    // A round's weights replace its keys' rotary parts, which have been scored by then.
    DEVICE u32 weights(u32 slot) const { return keys(slot) + HeadSheet::at(0, LATENT_CHUNKS); }
    DEVICE u32 rotary_queries() const { return keys(SLOTS); }
    DEVICE u32 spare_step() const { return keys(SLOTS) + TILE_QUERIES * RotarySheet::ROW_BYTES; }

    // What this lane's sums are multiplied by before a slot is gathered, or in the end.
    DEVICE float2& factors(u32 slot = SLOTS) const {
        const u32 all = spare_step() + TILE_QUERIES * 32;
        float2* pairs = static_cast<float2*>(__cvta_shared_to_generic(all));
        return pairs[(slot * WARPGROUP + threadIdx.x % WARPGROUP) / 4];
    }

    DEVICE static Descriptor describe(u32 address) {
        return Descriptor::at(address, 8 * HeadSheet::ROW_BYTES, HeadSheet::BLOCK_BYTES);
    }

    DEVICE static NamedBarrier scorers() { return {1, WARPGROUP}; }
    DEVICE static NamedBarrier gatherers() { return {2, 2 * WARPGROUP}; }
    DEVICE static NamedBarrier landed(u32 slot) { return {3 + slot, 3 * WARPGROUP}; }
    DEVICE static NamedBarrier weighed(u32 slot = SLOTS) { return {6 + slot, 3 * WARPGROUP}; }
};

DEVICE u32 next_slot(u32 slot) { return slot == SLOTS - 1 ? 0 : slot + 1; }

struct QuerySource {
    // As `absorb` leaves them.
    const uint4* absorbed;
    // Rows of `row_chunks`, which start with the heads as they were projected.
    const uint4* projected;
    u32 row_chunks;
    const float4* angles;

    DEVICE void rotate(const Job& job, u32 sheet) const {
        const u32 chunk = threadIdx.x % ROTARY_CHUNKS;
        constexpr u32 AT_ONCE = WARPGROUP / ROTARY_CHUNKS;
        uint4 turned[TILE_QUERIES / AT_ONCE];
        UNROLL for (int i = 0; i < TILE_QUERIES / AT_ONCE; i++) {
            const u32 query = i * AT_ONCE + threadIdx.x / ROTARY_CHUNKS;
            const u32 row = job.row(query), at = job.head(query) * QUERY_CHUNKS + PLAIN_CHUNKS;
            const Eight part = projected[u64(row) * row_chunks + at + chunk];
            turned[i] = rotated(part, angles, row, chunk).packed();
        }
        const u32 to = sheet + RotarySheet::at(threadIdx.x / ROTARY_CHUNKS, chunk);
        UNROLL for (int i = 0; i < TILE_QUERIES / AT_ONCE; i++) {
            store_shared(RotarySheet::on(to, i * AT_ONCE, 0), turned[i]);
        }
    }

    DEVICE void load(const Job& job, u32 first, uint4 (&operands)[LATENT / 16]) const {
        const auto head = [&](int half) {
            const u64 at = job.locate(first + lane_query(half), 0);
            return absorbed + at * LATENT_CHUNKS + threadIdx.x % 4;
        };
        const uint4 *upper = head(0), *lower = head(1);
        UNROLL for (int i = 0; i < LATENT / 32; i++) {
            const uint4 u = upper[4 * i], l = lower[4 * i];
            operands[2 * i] = {u.x, l.x, u.y, l.y};
            operands[2 * i + 1] = {u.z, l.z, u.w, l.w};
        }
    }
};

DEVICE void store_square(u32 to, uint4 bits) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
}

DEVICE void score(const Job& job, Room room, QuerySource source, float scale) {
    const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    source.rotate(job, room.rotary_queries());
    uint4 queries[LATENT / 16];
    source.load(job, first, queries);
    pin(queries);
    store_square(room.spare_step() + first * 16 + lane % 16 * 16 + lane / 16 * TILE_QUERIES * 16,
                 queries[HELD_STEPS]);
    fence_async_proxy();
    const Descriptor spare = Descriptor::unswizzled(room.spare_step(), 128, TILE_QUERIES * 16);
    const Descriptor rotary = Descriptor::at(room.rotary_queries(), RotarySheet::BLOCK_BYTES);
    Softmax softmax = job.softmax(first);

    float scores[ROUND_KEYS / 8][4] = {};
    u32 slot = 0;
    for (u32 key = job.first_key; key < job.end_key; key += ROUND_KEYS, slot = next_slot(slot)) {
        const Descriptor keys = room.describe(room.keys(slot));
        room.landed(slot).arrive_and_wait();
        // For the copied keys, which the gatherers too read only after this.
        fence_async_proxy();
        wgmma_begin(scores);
        UNROLL for (int i = 0; i < DIM / 16; i++) {
            const Descriptor part = keys + HeadSheet::at(0, 2 * i);
            if (i < HELD_STEPS) wgmma<false>(scores, queries[i], part, i > 0);
            else if (i == HELD_STEPS) wgmma<false>(scores, spare, part, true);
            else wgmma<false>(scores, rotary + (i - LATENT / 16) * 32, part, true);
        }
        wgmma_commit();
        wgmma_wait<0>(scores);

        const float2 fade = softmax.weigh(scores, key, scale);
        uint4 weights[ROUND_KEYS / 16];
        to_operands(scores, weights);
        room.scorers().arrive_and_wait();
        const u32 to = room.weights(slot) + HeadSheet::at(first + lane % 16, lane / 16);
        UNROLL for (int i = 0; i < ROUND_KEYS / 16; i++) {
            store_square(HeadSheet::on(to, 0, 2 * i), weights[i]);
        }
        if (lane % 4 == 0) room.factors(slot) = fade;
        fence_async_proxy();
        room.weighed(slot).arrive();
    }
    const float2 shares = job.conclude(softmax, first);
    if (lane % 4 == 0) room.factors() = shares;
    room.weighed().arrive();
}

// Each of the two teams has half of the latent, and each of their warps fetches 8 keys of a round.
DEVICE void gather(const Job& job, Room room, u32 team, const uint4* kv, const u32* pages) {
    const u32 token = (threadIdx.x - WARPGROUP) / 32 * 8;
    const auto own_keys = [&](u32 slot) { return room.keys(slot) + token * HeadSheet::ROW_BYTES; };
    const auto order = [&](u32 slot, u32 key) {
        if (key < job.end_key) {
            Delivery<8>::order(own_keys(slot), kv, pages, 1, 0, key + token, job.end_key);
        }
        commit_copies();
    };
    const auto hand_over = [&](u32 slot) {
        Delivery<8>::unpack(own_keys(slot));
        if constexpr (KV_MANTISSA) fence_async_proxy();
        room.landed(slot).arrive();
    };
    UNROLL for (int i = 0; i < SLOTS; i++) order(i, job.first_key + i * ROUND_KEYS);
    await_copies<SLOTS - 1>();
    hand_over(0);

    float out[LATENT / 2 / 8][4] = {};
    const u32 first_chunk = team * (LATENT_CHUNKS / 2);
    u32 slot = 0;
    for (u32 key = job.first_key; key < job.end_key; key += ROUND_KEYS, slot = next_slot(slot)) {
        if (key + ROUND_KEYS < job.end_key) {
            await_copies<SLOTS - 2>();
            hand_over(next_slot(slot));
        }
        const Descriptor weights = room.describe(room.weights(slot));
        const Descriptor values = room.describe(room.keys(slot) + HeadSheet::at(0, first_chunk));
        room.weighed(slot).arrive_and_wait();
        rescale(out, room.factors(slot));
        wgmma_begin(out);
        UNROLL for (int i = 0; i < ROUND_KEYS / 16; i++) {
            wgmma<true>(out, weights + 32 * i, values + HeadSheet::at(16 * i, 0), true);
        }
        wgmma_commit();
        wgmma_wait<0>(out);
        room.gatherers().arrive_and_wait();
        order(slot, key + SLOTS * ROUND_KEYS);
    }
    room.weighed().arrive_and_wait();
    rescale(out, room.factors());
    job.write(out, threadIdx.x % WARPGROUP / 32 * 16, first_chunk);
}

// The "KV heads" here are only shares of the query heads, whose blocks run side by side and so meet
// each other's keys in the L2 cache. `out` may be `absorbed`: a tile is read before it is written.
KERNEL __launch_bounds__(3 * WARPGROUP, 1)
attend(Pass pass, float scale, const uint4* kv, const uint4* absorbed, const uint4* projected,
       u32 row_chunks, const float4* angles) {
    extern __shared__ __align__(1024) uint4 memory[];
    const Job job = Job::take(pass);
    if (!job.await_unless_idle()) return;

    const Room room = {u32(__cvta_generic_to_shared(memory))};
    const u32 role = warpgroup_index();
    if (role == 0) {
        grow_registers<184>();
        score(job, room, {absorbed, projected, row_chunks, angles}, scale);
    } else {
        shrink_registers<160>();
        gather(job, room, role - 1, kv, job.pages());
    }
}
