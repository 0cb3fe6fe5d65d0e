// What all attention kernels do around their main loop: take a piece (see step.cuh), write its
// result, and merge the pieces of a tile whose keys were split.
#pragma once
#include "operand.cuh"
#include "softmax.cuh"
#include "step.cuh"

constexpr u32 VALUE_CHUNKS = VALUE_DIM / 8;
// A piece's result for one query is followed by its level: the logarithm of its total weight.
constexpr u32 PARTIAL_CHUNKS = VALUE_CHUNKS + 2;
// Other heads would share their scales with other blocks, so the host quantises them afterwards.
constexpr bool QUANTISES = DIM % (8 * BLOCK_CHUNKS) == 0;

// The first argument of every kernel here, as pass.rs writes it.
struct Pass {
    const Step* step;
    uint4* partials;
    Operand out;
    u32 first_piece, first_merge;
    u32 kv_heads, group;

    // Finds the block's record, which is empty where a recorded grid is larger than the work.
    template <class T> DEVICE T take(List<T> list, u32 first) const {
        const u32 index = first + blockIdx.x / kv_heads;
        return index < list.count ? step->get(list, index) : T{};
    }

    DEVICE u32 kv_head() const { return blockIdx.x % kv_heads; }

    DEVICE u32 partial_row(u32 partial, u32 query) const {
        return (partial * kv_heads + kv_head()) * TILE_QUERIES + query;
    }

    DEVICE float& level(u32 partial_row) const {
        return *reinterpret_cast<float*>(partials + partial_row * PARTIAL_CHUNKS + VALUE_CHUNKS);
    }

    DEVICE Operand result() const {
        return {out.halves, QUANTISES ? out.codes : nullptr, out.scales, out.chunks, out.rows};
    }
};

// A block's queries. The last stands in for those that the tile lacks.
struct Queries {
    const Pass& pass;
    Tile tile;

    // Idle blocks make room at once, but for one: the next kernel counts on this one having waited.
    DEVICE bool await_unless_idle() const {
        if (tile.queries > 0 || blockIdx.x == 0) await_earlier_kernels();
        return tile.queries > 0;
    }

    DEVICE u32 in_span(u32 query) const { return tile.first_query + min(query, tile.queries - 1); }
    DEVICE u32 row(u32 query) const { return tile.span_row + in_span(query) / pass.group; }

    DEVICE u32 head(u32 query) const {
        return pass.kv_head() * pass.group + in_span(query) % pass.group;
    }

    // Counted in heads, in a buffer whose rows have `more` of them for each KV head than queries.
    DEVICE u64 locate(u32 query, u32 more) const {
        return u64(row(query)) * pass.kv_heads * (pass.group + more) + head(query);
    }
};

// Four lanes each hold a pair of numbers from four chunks, and get one whole chunk instead.
DEVICE uint4 gather_chunk(u32 (&pairs)[4]) {
    UNROLL for (int bit = 1; bit < 4; bit *= 2) {
        const bool upper = threadIdx.x & bit;
        UNROLL for (int i = 0; i < 4; i++) {
            if (i & bit) continue;
            const u32 got = __shfl_xor_sync(ALL_LANES, upper ? pairs[i] : pairs[i + bit], bit);
            pairs[i] = upper ? got : pairs[i];
            pairs[i + bit] = upper ? pairs[i + bit] : got;
        }
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// A block's piece for one KV head. `first` is the first query of a warp's strip.
struct Job : Queries {
    u32 slot, span_position, first_key, end_key, partial;

    DEVICE static Job take(const Pass& pass) {
        const Piece p = pass.take(pass.step->attention[SHAPE].pieces, pass.first_piece);
        return {{pass, p.tile}, p.slot, p.span_position, p.first_key, p.end_key, p.partial};
    }

    DEVICE const u32* pages() const { return pass.step->pages(slot); }
    DEVICE u32 position(u32 query) const { return span_position + in_span(query) / pass.group; }

    DEVICE Softmax softmax(u32 first) const {
        return {{position(first + lane_query(0)), position(first + lane_query(1))}};
    }

    // Notes the levels if there will be a merge, and returns what makes averages of the sums.
    DEVICE float2 conclude(const Softmax& softmax, u32 first) const {
        float share[2];
        UNROLL for (int h = 0; h < 2; h++) {
            const u32 query = first + lane_query(h);
            const float total = across_lanes<4>(softmax.total[h], Sum());
            share[h] = total == 0.0f ? 0.0f : __fdividef(1.0f, total);
            if (partial != WHOLE && query < tile.queries && threadIdx.x % 4 == 0) {
                pass.level(pass.partial_row(partial, query)) = softmax.peak[h] + __log2f(total);
            }
        }
        return {share[0], share[1]};
    }

    template <int N> DEVICE void write(const float (&out)[N][4], u32 first, u32 chunk = 0) const {
        constexpr int HELD = QUANTISES ? BLOCK_CHUNKS / 4 : 1;
        const bool whole = partial == WHOLE;
        const Operand to = whole ? pass.result() : Operand{pass.partials, {}, {}, PARTIAL_CHUNKS};
        UNROLL for (int h = 0; h < 2; h++) {
            const u32 query = first + lane_query(h);
            const u32 own_row = whole ? row(query) : pass.partial_row(partial, query);
            const u32 own_chunk = whole * head(query) * VALUE_CHUNKS + chunk + threadIdx.x % 4;
            UNROLL for (int n = 0; n < N; n += 4 * HELD) {
                uint4 chunks[HELD];
                UNROLL for (int held = 0; held < HELD; held++) {
                    u32 pairs[4];
                    UNROLL for (int i = 0; i < 4; i++) {
                        const float(&four)[4] = out[n + 4 * held + i];
                        pairs[i] = pack(four[2 * h], four[2 * h + 1]);
                    }
                    chunks[held] = gather_chunk(pairs);
                }
                to.store(own_row, own_chunk + n, chunks, query < tile.queries);
            }
        }
    }
};

// A weighted sum of results, for one chunk of one query.
struct Blend {
    float at[8], peak, total;

    DEVICE void add(const float (&more)[8], float more_peak, float more_total) {
        const float best = max(peak, more_peak);
        const float own = power_of_two(peak - origin(best));
        const float other = power_of_two(more_peak - origin(best));
        UNROLL for (int i = 0; i < 8; i++) at[i] = at[i] * own + more[i] * other;
        total = total * own + more_total * other;
        peak = best;
    }
};

// A tile has `gridDim.y` blocks for each of its pieces, and they share out its chunks. Where each
// gets few, its threads form teams that share out the pieces. So every block reads about as much.
KERNEL __launch_bounds__(MERGE_THREADS) merge(Pass pass) {
    const Merge merge = pass.take(pass.step->attention[SHAPE].merges, pass.first_merge);
    const Queries queries = {pass, merge.tile};
    if (!queries.await_unless_idle()) return;

    const Operand out = pass.result();
    const u32 chunks = merge.tile.queries * VALUE_CHUNKS;
    u32 lanes = out.codes ? BLOCK_CHUNKS : 4;
    while (lanes * merge.partials * gridDim.y < chunks) lanes *= 2;
    const u32 part = (blockIdx.x / pass.kv_heads - merge.first_partial) * gridDim.y + blockIdx.y;
    if (part * lanes >= chunks) return;
    const u32 index = part * lanes + threadIdx.x % lanes;
    const u32 query = min(index, chunks - 1) / VALUE_CHUNKS, chunk = index % VALUE_CHUNKS;

    Blend blend = {{}, NEGATIVE_INFINITY, 0.0f};
#pragma unroll 4
    for (u32 i = threadIdx.x / lanes; i < merge.partials; i += MERGE_THREADS / lanes) {
        const u32 row = pass.partial_row(merge.first_partial + i, query);
        blend.add(Eight(pass.partials[row * PARTIAL_CHUNKS + chunk]).at, pass.level(row), 1.0f);
    }
    __shared__ Blend blends[MERGE_THREADS];
    for (u32 half = MERGE_THREADS / 2; half >= lanes; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) blends[threadIdx.x] = blend;
        __syncthreads();
        if (threadIdx.x < half) {
            const Blend& other = blends[half + threadIdx.x];
            blend.add(other.at, other.peak, other.total);
        }
    }
    Eight average = uint4{};
    UNROLL for (int i = 0; i < 8; i++) average.at[i] = __fdividef(blend.at[i], blend.total);
    out.store(queries.row(query), queries.head(query) * VALUE_CHUNKS + chunk, average.packed(),
              threadIdx.x < lanes && index < chunks);
}
