// Causal attention over paged KV on the tensor cores, with a running softmax.
//
// A block works off one piece (see step.cuh) for one KV head. The host gives the shape: each of
// WARPS warps owns STRIPS strips of 16 queries, and fetches one page for every round of keys. Keys
// and values take turns in a ring of SLOTS buffers, so all but one of those are being filled.
#include "pages.cuh"

constexpr int TILE_QUERIES = WARPS * STRIPS * 16;
constexpr int ROUND_KEYS = WARPS * PAGE_TOKENS;
// An unfinished query: its weighted values, then its peak and total weight, padded to 16 bytes.
constexpr int PARTIAL_FLOATS = DIM + 4;

// Without `wanted`, nothing is read and zeros arrive.
DEVICE void copy_async(u32 to, const uint4* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

#define LOAD_SQUARE(name, manner)                                                                 \
    DEVICE uint4 name(u32 from) {                                                                 \
        uint4 bits;                                                                               \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)                     \
                     : "r"(from)                                                                  \
                     : "memory");                                                                 \
        return bits;                                                                              \
    }

LOAD_SQUARE(load_square, "")
LOAD_SQUARE(load_square_transposed, ".trans")

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// What weights are measured from. A query that has met no key yet must not give ∞ - ∞.
DEVICE float origin(float peak) { return peak == NEGATIVE_INFINITY ? 0.0f : peak; }

struct Heads {
    u32 kv, group, own;

    // Where a tile's query is in a buffer with `per_row` heads in each row, counted in heads.
    DEVICE u64 locate(Tile tile, u32 query, u32 per_row) const {
        const u32 index = tile.first_query + query;
        return u64(tile.span_row + index / group) * per_row + own * group + index % group;
    }

    DEVICE u64 partial_at(u32 partial, u32 query) const {
        return ((u64(partial) * kv + own) * TILE_QUERIES + query) * PARTIAL_FLOATS;
    }
};

// Brings in a piece's keys and values, alternately.
struct Ring {
    static constexpr u32 SLOT_BYTES = WARPS * SHEET * 16;

    const uint4* kv;
    const u32* pages;
    Heads heads;
    u32 first_key, end_key, shared;
    u32 fetched = 0;

    DEVICE void fetch() {
        const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        const u32 round_key = first_key + fetched / 2 * ROUND_KEYS;
        if (round_key < end_key) {
            // Whatever lies beyond the last key becomes zero, since zero weight times NaN is NaN.
            const u32 key = round_key + warp * PAGE_TOKENS + lane / 2;
            const u32 page = pages[min(key, end_key - 1) / PAGE_TOKENS];
            const uint4* from = kv + sheet_at(page, heads.kv, heads.own, fetched % 2) + lane;
            const u32 to = shared + fetched % SLOTS * SLOT_BYTES + (warp * SHEET + lane) * 16;
            UNROLL for (int i = 0; i < SQUARES; i++) {
                copy_async(to + i * SQUARE * 16, from + i * SQUARE, key < end_key);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        fetched++;
    }

    // Waits for the oldest buffer, and refills the one that every warp has just finished with.
    DEVICE u32 next() {
        asm volatile("cp.async.wait_group %0;" ::"n"(SLOTS - 2) : "memory");
        __syncthreads();
        fetch();
        return shared + fetched % SLOTS * SLOT_BYTES;
    }
};

// A warp's queries. A lane has a part in two queries of each strip, eight apart.
struct Queries {
    float out[STRIPS][2 * SQUARES][4] = {};
    float peak[STRIPS][2], total[STRIPS][2] = {};
    u32 position[STRIPS][2];
    // The softmax weights of the present round, as left operands.
    uint4 weights[STRIPS][WARPS] = {};

    DEVICE void weigh(u32 queries, u32 keys, u32 first_key, bool masked) {
        const u32 lane = threadIdx.x % 32;
        queries += in_square(lane % 16, lane / 16) * 16;
        keys += in_square(lane % 8 + lane / 16 * 8, lane / 8 % 2) * 16;
        float scores[STRIPS][2 * WARPS][4] = {};
        UNROLL for (int i = 0; i < SQUARES; i++) {
            uint4 q[STRIPS];
            UNROLL for (int s = 0; s < STRIPS; s++) {
                q[s] = load_square(queries + (s * SHEET + i * SQUARE) * 16);
            }
            UNROLL for (int page = 0; page < WARPS; page++) {
                const uint4 k = load_square(keys + (page * SHEET + i * SQUARE) * 16);
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    mma(scores[s][2 * page], q[s], k.x, k.y);
                    mma(scores[s][2 * page + 1], q[s], k.z, k.w);
                }
            }
        }
        UNROLL for (int s = 0; s < STRIPS; s++) {
            if (masked) hide_future(s, scores[s], first_key + lane % 4 * 2);
            soften(s, scores[s]);
        }
    }

    DEVICE void hide_future(int s, float (&scores)[2 * WARPS][4], u32 lane_key) {
        UNROLL for (int n = 0; n < 2 * WARPS; n++) {
            UNROLL for (int i = 0; i < 4; i++) {
                if (lane_key + 8 * n + i % 2 > position[s][i / 2]) scores[n][i] = NEGATIVE_INFINITY;
            }
        }
    }

    // Peaks are kept as powers of two, with the scale of the scores folded in.
    DEVICE void soften(int s, float (&scores)[2 * WARPS][4]) {
        const float scale = 1.44269504f / sqrtf(DIM);
        UNROLL for (int h = 0; h < 2; h++) {
            float best = NEGATIVE_INFINITY;
            UNROLL for (int n = 0; n < 2 * WARPS; n++) {
                best = max(best, max(scores[n][2 * h], scores[n][2 * h + 1]));
            }
            best = max(peak[s][h], across_lanes<4>(best, Max()) * scale);
            const float zero = origin(best), fade = power_of_two(peak[s][h] - zero);
            peak[s][h] = best;
            total[s][h] *= fade;
            UNROLL for (int i = 2 * h; i < 2 * h + 2; i++) {
                UNROLL for (int n = 0; n < 2 * SQUARES; n++) out[s][n][i] *= fade;
                UNROLL for (int n = 0; n < 2 * WARPS; n++) {
                    scores[n][i] = power_of_two(scores[n][i] * scale - zero);
                    total[s][h] += scores[n][i];
                }
            }
        }
        UNROLL for (int page = 0; page < WARPS; page++) {
            const float(&a)[4] = scores[2 * page], (&b)[4] = scores[2 * page + 1];
            weights[s][page] = {pack(a[0], a[1]), pack(a[2], a[3]),
                                pack(b[0], b[1]), pack(b[2], b[3])};
        }
    }

    DEVICE void gather(u32 values) {
        const u32 lane = threadIdx.x % 32;
        values += in_square(lane % 16, lane / 16) * 16;
        UNROLL for (int page = 0; page < WARPS; page++) {
            UNROLL for (int i = 0; i < SQUARES; i++) {
                const uint4 v = load_square_transposed(values + (page * SHEET + i * SQUARE) * 16);
                UNROLL for (int s = 0; s < STRIPS; s++) {
                    mma(out[s][2 * i], weights[s][page], v.x, v.y);
                    mma(out[s][2 * i + 1], weights[s][page], v.z, v.w);
                }
            }
        }
    }

    DEVICE void finish(const Piece& piece, Heads heads, u32 first, u32* result, float* partials) {
        const u32 lane = threadIdx.x % 32;
        UNROLL for (int s = 0; s < STRIPS; s++) {
            UNROLL for (int h = 0; h < 2; h++) {
                const float sum = across_lanes<4>(total[s][h], Sum());
                const u32 query = first + 16 * s + 8 * h + lane / 4;
                if (query >= piece.tile.queries) continue;
                if (piece.partial == WHOLE) {
                    const u64 head = heads.locate(piece.tile, query, heads.kv * heads.group);
                    const float share = __fdividef(1.0f, sum);
                    UNROLL for (int n = 0; n < 2 * SQUARES; n++) {
                        result[head * (DIM / 2) + 4 * n + lane % 4] =
                            pack(out[s][n][2 * h] * share, out[s][n][2 * h + 1] * share);
                    }
                } else {
                    const u64 at = heads.partial_at(piece.partial, query);
                    float2* to = reinterpret_cast<float2*>(partials + at);
                    UNROLL for (int n = 0; n < 2 * SQUARES; n++) {
                        to[4 * n + lane % 4] = {out[s][n][2 * h], out[s][n][2 * h + 1]};
                    }
                    if (lane % 4 == 0) to[DIM / 2] = {peak[s][h], sum};
                }
            }
        }
    }
};

KERNEL __launch_bounds__(WARPS * 32)
attend(const Step* step, const uint4* qkv, const uint4* kv, u32* out, float* partials, u32 kv_heads,
       u32 group) {
    extern __shared__ __align__(128) uint4 memory[];
    const List<Piece> pieces = step->attention[SHAPE].pieces;
    const u32 index = blockIdx.x / kv_heads;
    const Piece piece = index < pieces.count ? step->get(pieces, index) : Piece{};
    await_earlier_kernels();
    if (index >= pieces.count) return;

    const Heads heads = {kv_heads, group, blockIdx.x % kv_heads};
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = warp * STRIPS * 16;
    const u32 shared = __cvta_generic_to_shared(memory);
    const u32 own_queries = shared + warp * STRIPS * SHEET * 16;
    // The last query stands in for those that the tile lacks.
    const auto present = [&](u32 query) { return min(first + query, piece.tile.queries - 1); };
    const auto position = [&](u32 query) {
        return piece.span_position + (piece.tile.first_query + present(query)) / group;
    };

    Queries queries;
    UNROLL for (int s = 0; s < STRIPS; s++) {
        const u32 query = present(16 * s + lane / 2);
        const u64 head = heads.locate(piece.tile, query, kv_heads * (group + 2));
        const u32 to = own_queries + (s * SHEET + in_square(lane / 2, lane % 2)) * 16;
        UNROLL for (int i = 0; i < SQUARES; i++) {
            copy_async(to + i * SQUARE * 16, qkv + head * HEAD_CHUNKS + 2 * i + lane % 2, true);
        }
        UNROLL for (int h = 0; h < 2; h++) {
            queries.peak[s][h] = NEGATIVE_INFINITY;
            queries.position[s][h] = position(16 * s + 8 * h + lane / 4);
        }
    }
    Ring ring = {kv, step->pages(piece.slot), heads, piece.first_key, piece.end_key,
                 shared + WARPS * STRIPS * SHEET * 16};
    UNROLL for (int i = 0; i < SLOTS - 1; i++) ring.fetch();

    const u32 earliest = position(0);
    const u32 warp_end = first < piece.tile.queries ? position(STRIPS * 16 - 1) + 1 : 0;
    for (u32 key = piece.first_key; key < piece.end_key; key += ROUND_KEYS) {
        const u32 keys = ring.next();
        if (key < warp_end) queries.weigh(own_queries, keys, key, key + ROUND_KEYS - 1 > earliest);
        const u32 values = ring.next();
        if (key < warp_end) queries.gather(values);
    }
    queries.finish(piece, heads, first, out, partials);
}

// Four numbers of an unfinished query.
struct Partial {
    float4 out = {};
    float peak = NEGATIVE_INFINITY, total = 0.0f;

    DEVICE void absorb(float4 more, float2 scale) {
        const float best = max(peak, scale.x);
        const float own = power_of_two(peak - origin(best));
        const float other = power_of_two(scale.x - origin(best));
        out = {out.x * own + more.x * other, out.y * own + more.y * other,
               out.z * own + more.z * other, out.w * own + more.w * other};
        total = total * own + scale.y * other;
        peak = best;
    }
};

// Joins the pieces of one query. MERGE_TEAMS teams each take a share of them first.
KERNEL __launch_bounds__(MERGE_TEAMS * DIM / 4)
merge(const Step* step, const float* partials, uint2* out, u32 kv_heads, u32 group) {
    const List<Merge> merges = step->attention[SHAPE].merges;
    const u32 index = blockIdx.x / kv_heads, query = blockIdx.y;
    const Merge merge = index < merges.count ? step->get(merges, index) : Merge{};
    await_earlier_kernels();
    if (query >= merge.tile.queries) return;

    const Heads heads = {kv_heads, group, blockIdx.x % kv_heads};
    const u32 team = threadIdx.x / (DIM / 4), column = threadIdx.x % (DIM / 4);
    Partial sum;
#pragma unroll 4
    for (u32 i = team; i < merge.partials; i += MERGE_TEAMS) {
        const float* from = partials + heads.partial_at(merge.first_partial + i, query);
        sum.absorb(reinterpret_cast<const float4*>(from)[column],
                   *reinterpret_cast<const float2*>(from + DIM));
    }

    __shared__ float4 outs[MERGE_TEAMS][DIM / 4];
    __shared__ float2 scales[MERGE_TEAMS];
    outs[team][column] = sum.out;
    if (column == 0) scales[team] = {sum.peak, sum.total};
    __syncthreads();
    if (team > 0) return;
    UNROLL for (int i = 1; i < MERGE_TEAMS; i++) sum.absorb(outs[i][column], scales[i]);
    const float share = __fdividef(1.0f, sum.total);
    out[heads.locate(merge.tile, query, kv_heads * group) * (DIM / 4) + column] = {
        pack(sum.out.x * share, sum.out.y * share), pack(sum.out.z * share, sum.out.w * share)};
}
