// Grouped-query attention on `mma.sync`: decoding on every GPU, and prefill on all but Hopper.
//
// Each of a block's warps owns STRIPS strips of queries, and fetches one page for every round of
// keys. Keys and values take turns in a ring of SLOTS buffers, so all but one of those are being
// filled.
#include "pages.cuh"
#include "pieces.cuh"

constexpr int WARPS = ROUND_KEYS / PAGE_TOKENS, STRIPS = TILE_QUERIES / 16 / WARPS;
// One `ldmatrix` reads a square of 16 rows by 16 numbers.
constexpr int SQUARES = DIM / 16;

// Brings in a piece's keys and values, alternately.
struct Ring {
    static constexpr u32 SLOT_BYTES = ROUND_KEYS * HeadSheet::ROW_BYTES;

    const Job& job;
    const uint4* kv;
    const u32* pages;
    u32 shared;
    u32 fetched = 0;

    DEVICE u32 slot(u32 index) const { return shared + index % SLOTS * SLOT_BYTES; }
    DEVICE static u32 own_token() { return WARPS > 1 ? threadIdx.x / 32 * PAGE_TOKENS : 0; }

    DEVICE void fetch() {
        const u32 round_key = job.first_key + fetched / 2 * ROUND_KEYS;
        if (round_key < job.end_key) {
            Delivery<PAGE_TOKENS>::order(slot(fetched) + own_token() * HeadSheet::ROW_BYTES, kv,
                                         pages, 2 * job.pass.kv_heads,
                                         2 * job.pass.kv_head() + fetched % 2,
                                         round_key + own_token(), job.end_key);
        }
        commit_copies();
        fetched++;
    }

    // Waits for the oldest buffer, and refills the one that every warp has just finished with.
    DEVICE u32 next() {
        const u32 oldest = slot(fetched + 1);
        await_copies<SLOTS - 2>();
        Delivery<PAGE_TOKENS>::unpack(oldest + own_token() * HeadSheet::ROW_BYTES);
        __syncthreads();
        fetch();
        return oldest;
    }
};

// A warp's queries.
struct Strips {
    float out[STRIPS][2 * SQUARES][4] = {};
    Softmax softmax[STRIPS];
    // Those of the present round.
    uint4 weights[STRIPS][WARPS] = {};

    DEVICE void weigh(u32 queries, u32 keys, u32 first_key, float scale) {
        const u32 lane = threadIdx.x % 32;
        queries += HeadSheet::at(lane % 16, lane / 16);
        keys += HeadSheet::at(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        float scores[STRIPS][2 * WARPS][4] = {};
        UNROLL for (int i = 0; i < SQUARES; i++) {
            uint4 q[STRIPS];
            UNROLL for (int s = 0; s < STRIPS; s++) {
                q[s] = load_square(HeadSheet::on(queries, 16 * s, 2 * i));
            }
            UNROLL for (int page = 0; page < WARPS; page++) {
                const uint4 k = load_square(HeadSheet::on(keys, 16 * page, 2 * i));
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    mma(scores[s][2 * page], q[s], k.x, k.y);
                    mma(scores[s][2 * page + 1], q[s], k.z, k.w);
                }
            }
        }
        UNROLL for (int s = 0; s < STRIPS; s++) {
            rescale(out[s], softmax[s].weigh(scores[s], first_key, scale));
            to_operands(scores[s], weights[s]);
        }
    }

    DEVICE void gather(u32 values) {
        const u32 lane = threadIdx.x % 32;
        values += HeadSheet::at(lane % 16, lane / 16);
        UNROLL for (int page = 0; page < WARPS; page++) {
            UNROLL for (int i = 0; i < SQUARES; i++) {
                const uint4 v = load_square_transposed(HeadSheet::on(values, 16 * page, 2 * i));
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    mma(out[s][2 * i], weights[s][page], v.x, v.y);
                    mma(out[s][2 * i + 1], weights[s][page], v.z, v.w);
                }
            }
        }
    }
};

KERNEL __launch_bounds__(WARPS * 32)
attend(Pass pass, float scale, const uint4* kv, const uint4* qkv) {
    extern __shared__ __align__(128) uint4 memory[];
    const Job job = Job::take(pass);
    if (!job.await_unless_idle()) return;

    const u32 lane = threadIdx.x % 32, first = threadIdx.x / 32 * STRIPS * 16;
    const u32 shared = __cvta_generic_to_shared(memory);
    const u32 own_queries = shared + first * HeadSheet::ROW_BYTES;
    Strips strips;
    UNROLL for (int s = 0; s < STRIPS; s++) {
        const u64 head = job.locate(first + 16 * s + lane / 2, 2);
        const u32 to = own_queries + HeadSheet::at(16 * s + lane / 2, lane % 2);
        UNROLL for (int i = 0; i < HEAD_CHUNKS; i += 2) {
            copy_async(HeadSheet::on(to, 0, i), qkv + head * HEAD_CHUNKS + i + lane % 2, true);
        }
        strips.softmax[s] = job.softmax(first + 16 * s);
    }
    Ring ring = {job, kv, job.pages(), shared + TILE_QUERIES * HeadSheet::ROW_BYTES};
    UNROLL for (int i = 0; i < SLOTS - 1; i++) ring.fetch();

    const u32 warp_end = first < job.tile.queries ? job.position(first + STRIPS * 16 - 1) + 1 : 0;
    for (u32 key = job.first_key; key < job.end_key; key += ROUND_KEYS) {
        const u32 keys = ring.next();
        if (key < warp_end) strips.weigh(own_queries, keys, key, scale);
        const u32 values = ring.next();
        if (key < warp_end) strips.gather(values);
    }
    UNROLL for (int s = 0; s < STRIPS; s++) {
        rescale(strips.out[s], job.conclude(strips.softmax[s], first + 16 * s));
        job.write(strips.out[s], first + 16 * s);
    }
}
