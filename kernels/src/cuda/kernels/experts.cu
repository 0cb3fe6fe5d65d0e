// The two ends of a mixture of experts: routing rows to experts, and adding up what comes back.
//
// Rows join an expert's list in whatever order they come. No result depends on that order, since a
// product treats every row of every run alike.
#include "runs.cuh"
#include "step.cuh"

// Mirrors experts.rs, and `Routing` in the model's config says what routing means.
struct Router {
    const float *logits, *bias;
    u32 splits, split_stride, row_stride;  // of the logits
    u32 experts, chosen, groups, chosen_groups, softmax, normalised;
    u32 first_own, own;
    u32 list_length, run_rows;
    float scale;
};

// A visit's share of its row, if this rank has a part of its expert.
struct alignas(8) Share {
    float weight;
    u32 here;
};

// Orders as merits do, a NaN too. Zero is left for what cannot be chosen.
DEVICE u32 key_of(float merit) {
    const u32 bits = __float_as_uint(merit);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1);
}

// One row's experts and groups. One warp works on them, and its lanes meet after each pass.
struct alignas(16) Ballot {
    float scores[MAX_EXPERTS], merits[MAX_EXPERTS];
    u32 keys[MAX_EXPERTS], group_keys[MAX_EXPERTS];
    bool dropped[MAX_EXPERTS];

    template <class Visit> DEVICE static void each(u32 count, Visit visit) {
        _Pragma("unroll 4") for (u32 i = threadIdx.x; i < count; i += 32) visit(i);
        __syncwarp();
    }

    // Expects the biases in `merits`.
    DEVICE void score(const Router& r, const float* logits) {
        each(r.row_stride / 8, [&](u32 chunk) {
            const Eight sums = join_splits(logits + 8 * chunk, r.splits, r.split_stride);
            UNROLL for (int i = 0; i < 8; i++) scores[8 * chunk + i] = sums.at[i];
        });
        float peak = NEGATIVE_INFINITY, total = 0.0f;
        if (r.softmax) {
            each(r.experts, [&](u32 i) { peak = fmaxf(peak, scores[i]); });
            peak = across_lanes(peak, Max());
            each(r.experts, [&](u32 i) { total += scores[i] = expf(scores[i] - peak); });
            total = across_lanes(total, Sum());
        }
        each(r.experts, [&](u32 i) {
            scores[i] = r.softmax ? scores[i] / total : 1.0f / (1.0f + expf(-scores[i]));
            keys[i] = key_of(merits[i] += scores[i]);
        });
    }

    DEVICE void drop_groups(const Router& r) {
        const u32 size = r.experts / r.groups;
        each(r.groups, [&](u32 group) {
            float best = NEGATIVE_INFINITY, second = NEGATIVE_INFINITY;
            // Each lane starts at another member, and so in another bank.
            u32 member = group % size;
            _Pragma("unroll 8") for (u32 i = 0; i < size; i++) {
                const float merit = merits[group * size + member];
                second = fmaxf(second, fminf(best, merit));
                best = fmaxf(best, merit);
                member = member + 1 == size ? 0 : member + 1;
            }
            group_keys[group] = key_of(size > 1 ? best + second : best);
        });
        each(r.groups, [&](u32 group) {
            u32 better = 0;
            for (u32 other = 0; other < r.groups; other++) {
                const u32 theirs = group_keys[other], own = group_keys[group];
                better += theirs > own || (theirs == own && other < group);
            }
            dropped[group] = better >= r.chosen_groups;
        });
        each(r.experts, [&](u32 i) { keys[i] = dropped[i / size] ? 0 : keys[i]; });
    }

    // Returns the `i`th best expert to lane `i`.
    DEVICE u32 choose(const Router& r) {
        u32 own = 0;
        for (u32 turn = 0; turn < r.chosen; turn++) {
            u32 key = 0, expert = 0;
            each(r.experts, [&](u32 i) {
                if (keys[i] > key) key = keys[i], expert = i;
            });
            const bool leads = key == __reduce_max_sync(ALL_LANES, key);
            expert = __reduce_min_sync(ALL_LANES, leads ? expert : MAX_EXPERTS);
            if (threadIdx.x == turn) own = expert;
            // Only this lane reads that key.
            if (threadIdx.x == expert % 32) keys[expert] = 0;
        }
        return own;
    }
};

// Cuts the experts' lists into runs, and empties them for the next layer.
DEVICE void list_runs(const Router& r, u32* counts, Runs* runs, u32* copy) {
    Ballot::each(r.own, [&](u32 i) { copy[i] = counts[i]; });
    Ballot::each(r.own, [&](u32 i) { counts[i] = 0; });
    const u32 lane = threadIdx.x, each = (r.own + 31) / 32;
    const u32 first = lane * each, end = min(first + each, r.own);
    u32 own_runs = 0;
    for (u32 i = first; i < end; i++) own_runs += (copy[i] + r.run_rows - 1) / r.run_rows;
    u32 so_far = own_runs;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, so_far, distance);
        if (lane >= distance) so_far += earlier;
    }
    if (lane == 31) runs->count = so_far;
    Run* to = runs->at + (so_far - own_runs);
    for (u32 i = first; i < end; i++) {
        for (u32 row = 0; row < copy[i]; row += r.run_rows) {
            *to++ = {i, i * r.list_length + row, min(r.run_rows, copy[i] - row)};
        }
    }
}

// A block is one warp, and routes one row. `counts` has an entry for each own expert, and then one
// that finds the last block. Padding visits nobody.
KERNEL __launch_bounds__(32)
route(const Step* step, const __grid_constant__ Router r, Share* shares, u32* counts, u32* visits,
      Runs* runs) {
    __shared__ Ballot ballot;
    const u32 row = blockIdx.x, lane = threadIdx.x, visit = row * r.chosen + lane;
    const bool is_padding = row >= step->rows.count;
    Ballot::each(r.experts, [&](u32 i) { ballot.merits[i] = r.bias[i]; });
    await_earlier_kernels();

    Share share = {};
    if (!is_padding) {
        ballot.score(r, r.logits + u64(row) * r.row_stride);
        if (r.chosen_groups < r.groups) ballot.drop_groups(r);
        const u32 expert = ballot.choose(r), own = expert - r.first_own;
        const float score = lane < r.chosen ? ballot.scores[expert] : 0.0f;
        const float total = across_lanes(score, Sum()) + 1e-20f;
        const float factor = r.normalised ? r.scale / total : r.scale;
        share = {score * factor, lane < r.chosen && own < r.own};
        if (share.here) visits[own * r.list_length + atomicAdd(counts + own, 1)] = visit;
    }
    if (lane < r.chosen) shares[visit] = share;

    __syncwarp();
    const bool is_last = lane == 0 && (gridDim.x == 1 || arrives_last(counts + r.own, gridDim.x));
    __syncwarp();
    if (__any_sync(ALL_LANES, is_last)) list_runs(r, counts, runs, ballot.keys);
}

// Adds up each row's visits in the order of choice, for `chunks` of the columns of `out`.
KERNEL combine(const Share* shares, const uint4* results, uint4* out, u32 chosen, u32 chunks,
               u32 out_stride, u32 add) {
    constexpr u32 IN_FLIGHT = 8;
    await_earlier_kernels();
    const u32 row = blockIdx.x, chunk = blockIdx.y * blockDim.x + threadIdx.x;
    if (chunk >= chunks) return;
    out += u64(row) * out_stride + chunk;
    Eight sum = add ? *out : uint4{};
    for (u32 first = row * chosen, end = first + chosen; first < end; first += IN_FLIGHT) {
        Share share[IN_FLIGHT];
        uint4 result[IN_FLIGHT];
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            share[i] = first + i < end ? shares[first + i] : Share{};
        }
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            result[i] = share[i].here ? results[u64(first + i) * chunks + chunk] : uint4{};
        }
        UNROLL for (u32 i = 0; i < IN_FLIGHT; i++) {
            const Eight term = result[i];
            const float weight = share[i].here ? share[i].weight : 0.0f;
            UNROLL for (int j = 0; j < 8; j++) sum.at[j] += weight * term.at[j];
        }
    }
    *out = sum.packed();
}
