// Choosing tokens, as lockstep_common::sampling defines it.
//
// `survey` spreads each pick's vocabulary over the device, and sums up every run of 128 tokens.
// `choose` then gives each pick one block, which reads those summaries and goes back only to the
// runs that matter. Floats are added in a fixed order and atomics add only integers, so all ranks
// make the same choice.
#include "step.cuh"

static_assert(RUN_TOKENS == 4 * 32, "a warp holds a run, four tokens to a lane");
constexpr float LARGEST_FLOAT = 0x1.fffffep127f;

// A float as an integer of the same order, with both zeros equal.
DEVICE u32 level_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float value_at(u32 level) {
    return __uint_as_float(level >> 31 ? level ^ 1u << 31 : ~level);
}

// Orders tokens by value, and the lower id first among equals. Zero is below every token.
using Rating = u64;

DEVICE Rating rate(float value, u32 token) { return u64(level_of(value)) << 32 | ~token; }
DEVICE u32 token_of(Rating rating) { return ~u32(rating); }
DEVICE float value_of(Rating rating) { return value_at(rating >> 32); }

DEVICE u64 mix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

struct Noise {
    u64 key;

    DEVICE Noise(u64 seed, u32 position)
        : key(mix(mix(seed) + (position + 1ull) * 0x9e3779b97f4a7c15)) {}

    DEVICE float operator()(u32 token) const {
        const float distance = (float(u32(mix(key ^ token) >> 32)) + 0.5f) * 0x1p-32f;
        return -logf(-log1pf(-min(distance, 1.0f - 0x1p-23f)));
    }
};

// The best of some tokens, and the sum of their exponentials relative to it.
struct __align__(16) Peak {
    Rating best;
    float mass;
};

// The logits of a round, as the all-gather leaves them: [rank][pick][share].
struct Logits {
    const float* values;
    u32 picks, share, vocab;

    DEVICE const float* at(u32 token) const {
        return values + (u64(token / share) * picks + blockIdx.x) * share + token % share;
    }

    DEVICE u32 runs() const { return (vocab + RUN_TOKENS - 1) / RUN_TOKENS; }
};

// A lane's four tokens of a run. The last run may reach past the vocabulary.
struct Four {
    u32 first, count;
    float values[4];

    template <class Locate> DEVICE Four(u32 run, u32 vocab, Locate locate) {
        first = run * RUN_TOKENS + threadIdx.x % 32 * 4;
        count = first < vocab ? vocab - first : 0;
        const float4 four = count ? *reinterpret_cast<const float4*>(locate(first)) : float4{};
        values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
    }

    template <class Visit> DEVICE void each(Visit visit) {
        UNROLL for (int i = 0; i < 4; i++) {
            if (i < count) visit(first + i, values[i]);
        }
    }

    DEVICE Rating best_up_to(Rating limit) {
        Rating best = 0;
        each([&](u32 token, float value) {
            if (rate(value, token) <= limit) best = max(best, rate(value, token));
        });
        return across_lanes(best, Max());
    }

    DEVICE Peak peak() {
        const Rating best = best_up_to(~0ull);
        float mass = 0.0f;
        each([&](u32, float value) {
            if (value != NEGATIVE_INFINITY) mass += __expf(value - value_of(best));
        });
        return {best, across_lanes(mass, Sum())};
    }
};

DEVICE bool has_top_k(const Seat& seat, u32 vocab) { return seat.top_k > 0 && seat.top_k < vocab; }

DEVICE bool has_cuts(const Seat& seat, u32 vocab) {
    return seat.temperature > 0.0f &&
           (has_top_k(seat, vocab) || seat.top_p < 1.0f || seat.min_p > 0.0f);
}

// Counts the block's tokens in the sequence so far, and penalises them.
DEVICE void penalise(Four& four, const Seat& seat, const u32* history, u32 length) {
    constexpr u32 TOKENS = SURVEY_THREADS * 4, IN_PROMPT = 1u << 31;
    __shared__ u32 counts[TOKENS];
    for (u32 i = threadIdx.x; i < TOKENS; i += SURVEY_THREADS) counts[i] = 0;
    __syncthreads();
    for (u32 i = threadIdx.x; i < length; i += SURVEY_THREADS) {
        const u32 index = history[i] - blockIdx.y * TOKENS;
        if (index >= TOKENS) continue;
        if (i < seat.prompt_len) atomicOr(&counts[index], IN_PROMPT);
        else atomicAdd(&counts[index], 1);
    }
    __syncthreads();
    four.each([&](u32 token, float& value) {
        const u32 seen = counts[token % TOKENS], times = seen & ~IN_PROMPT;
        const float repetition = seen ? seat.repetition_penalty : 1.0f;
        value = value > 0.0f ? value / repetition : __fmul_rn(value, repetition);
        if (times) value -= __fmul_rn(times, seat.frequency_penalty) + seat.presence_penalty;
    });
}

// Places in the steering words, which steering.rs writes. Without a set of allowed tokens, all are.
struct Steer {
    u32 allowed_at, bias_at, biases, reported_at, reported;
};

DEVICE Steer steer_of(const u32* steering, u32 pick) {
    return pick < steering[0] ? reinterpret_cast<const Steer*>(steering + 1)[pick] : Steer{};
}

DEVICE void apply(const Steer& steer, const u32* steering, Four& four) {
    for (u32 i = 0; i < steer.biases; i++) {
        const u32* pair = steering + steer.bias_at + 2 * i;
        if (pair[0] - four.first >= 4) continue;
        four.each([&](u32 token, float& value) {
            if (token == pair[0]) value += __uint_as_float(pair[1]);
        });
    }
    if (!steer.allowed_at) return;
    four.each([&](u32 token, float& value) {
        if (!(steering[steer.allowed_at + token / 32] >> token % 32 & 1)) value = NEGATIVE_INFINITY;
    });
}

// Each pick gets a peak for every run of its logits, and then one for every run of its scores:
// the logits after penalties and temperature. Where nothing is cut, the noise is added at once.
KERNEL __launch_bounds__(SURVEY_THREADS)
survey(const Step* step, const u32* steering, const float* values, float* scores, Peak* peaks,
       u32 first_pick, u32 picks, u32 share, u32 vocab) {
    await_earlier_kernels();
    if (first_pick + blockIdx.x >= step->picks.count) return;
    const Pick pick = step->get(step->picks, first_pick + blockIdx.x);
    const Seat seat = step->seat(pick.slot);
    const Logits logits = {values, picks, share, vocab};
    const u32 runs = logits.runs(), run = (blockIdx.y * SURVEY_THREADS + threadIdx.x) / 32;
    const bool reports = run < runs && threadIdx.x % 32 == 0;
    peaks += u64(blockIdx.x) * 2 * runs + run;

    Four four(run, vocab, [&](u32 token) { return logits.at(token); });
    Peak peak = four.peak();
    if (reports) peaks[0] = peak;
    if (!pick.sample) return;

    const bool penalised = seat.frequency_penalty != 0.0f || seat.presence_penalty != 0.0f ||
                           seat.repetition_penalty != 1.0f;
    if (penalised) penalise(four, seat, step->tokens(pick.slot), pick.position);
    const Steer steer = steer_of(steering, first_pick + blockIdx.x);
    apply(steer, steering, four);
    if (seat.temperature > 0.0f) {
        four.each([&](u32, float& value) { value = min(value / seat.temperature, LARGEST_FLOAT); });
        if (!has_cuts(seat, vocab)) {
            const Noise noise(seat.seed, pick.position);
            four.each([&](u32 token, float& value) { value += noise(token); });
        } else if (four.count) {
            scores += u64(blockIdx.x) * runs * RUN_TOKENS + four.first;
            *reinterpret_cast<float4*>(scores) = {
                four.values[0], four.values[1], four.values[2], four.values[3]};
        }
    }
    if (penalised || steer.allowed_at || steer.biases || seat.temperature > 0.0f) peak = four.peak();
    if (reports) peaks[runs] = peak;
}

// The best in this thread's share of the runs.
DEVICE Rating own_best(const Peak* peaks, u32 runs) {
    Rating best = 0;
    for (u32 run = threadIdx.x; run < runs; run += CHOOSE_THREADS) {
        best = max(best, peaks[run].best);
    }
    return best;
}

DEVICE Peak join_peaks(const Peak* peaks, u32 runs) {
    const Rating best = across_block(own_best(peaks, runs), Max());
    float mass = 0.0f;
    for (u32 run = threadIdx.x; run < runs; run += CHOOSE_THREADS) {
        mass += peaks[run].mass * __expf(value_of(peaks[run].best) - value_of(best));
    }
    return {best, across_block(mass, Sum())};
}

// The sum of `value` over this thread and all before it.
DEVICE u64 running_sum(u64 value) {
    __shared__ u64 of_warp[CHOOSE_THREADS / 32];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    if (lane == 31) of_warp[warp] = value;
    __syncthreads();
    return value + across_lanes(lane < warp ? of_warp[lane] : 0, Sum());
}

// The scores of a pick that has cuts. A cut is a floor: the lowest level that survives.
struct Scores {
    const float* values;
    const Peak* peaks;
    u32 runs, vocab;
    Peak all;

    DEVICE float top() const { return value_of(all.best); }
    DEVICE u32 floor_at(float value) const { return min(level_of(value), u32(all.best >> 32)); }

    template <class Visit> DEVICE void each_from(u32 floor, Visit visit) const {
        constexpr u32 WARPS = CHOOSE_THREADS / 32;
        for (u32 first = threadIdx.x / 32; first < runs; first += CHOOSE_THREADS) {
            const u32 own = first + threadIdx.x % 32 * WARPS;
            u32 reaching = __ballot_sync(ALL_LANES, own < runs && peaks[own].best >> 32 >= floor);
            for (; reaching; reaching &= reaching - 1) {
                const u32 run = first + (__ffs(reaching) - 1) * WARPS;
                Four four(run, vocab, [&](u32 token) { return values + token; });
                four.each([&](u32 token, float value) {
                    if (level_of(value) >= floor) visit(token, value);
                });
            }
        }
    }

    // Raises `floor` as far as it goes while the tokens on and above it weigh `needed`. Each pass
    // sorts the levels still in question into a bin for each thread, and keeps one bin.
    template <class Weigh> DEVICE u32 raise(u32 floor, u64 needed, Weigh weigh) const {
        // Shared memory has no native 64-bit addition, so the carry is passed by hand.
        __shared__ u32 low[CHOOSE_THREADS], high[CHOOSE_THREADS];
        __shared__ u64 still_needed;
        for (u32 ceiling = all.best >> 32; floor < ceiling;) {
            const u32 shift = 32 - __clz((ceiling - floor) / CHOOSE_THREADS);
            low[threadIdx.x] = high[threadIdx.x] = 0;
            __syncthreads();
            each_from(floor, [&](u32, float value) {
                if (level_of(value) > ceiling) return;
                const u32 bin = (ceiling - level_of(value)) >> shift;
                const u64 weight = weigh(value);
                const u32 carried = (atomicAdd(&low[bin], u32(weight)) + weight) >> 32;
                if (carried) atomicAdd(&high[bin], carried);
            });
            __syncthreads();
            const u64 own = u64(high[threadIdx.x]) << 32 | low[threadIdx.x];
            const u64 through = running_sum(own), before = through - own;
            if (before < needed && needed <= through) still_needed = needed - before;
            const u32 bin = __syncthreads_count(through < needed);
            if (bin == CHOOSE_THREADS) break;
            needed = still_needed;
            ceiling -= bin << shift;
            floor = ceiling - min(ceiling - floor, (1u << shift) - 1);
        }
        return floor;
    }

    DEVICE u32 top_k_floor(u32 k) const {
        // A level that `k` threads' runs reach has `k` tokens, and rules out most other runs.
        const u32 own = own_best(peaks, runs) >> 32;
        u32 floor = 0;
        for (int drop = 1; drop <= 32 && floor == 0; drop++) {
            const u32 level = floor_at(top() - drop);
            if (__syncthreads_count(own >= level) >= k) floor = level;
        }
        return raise(floor, k, [](float) { return 1ull; });
    }

    DEVICE u32 top_p_floor(u32 floor, float p) const {
        float mass = all.mass;
        if (floor > 0) {
            float own = 0.0f;
            each_from(floor, [&](u32, float value) { own += __expf(value - top()); });
            mass = across_block(own, Sum());
        }
        // Tokens below this level could not make up `1 - p` even if there were no others.
        floor = max(floor, floor_at(top() + logf((1.0f - p) * mass / vocab) - 1.0f));
        constexpr float UNIT = 0x1p40f;
        return raise(floor, max(u64(p * mass * UNIT), 1ull),
                     [&](float value) { return u64(__expf(value - top()) * UNIT); });
    }

    DEVICE u32 draw(const Seat& seat, u32 position) const {
        u32 floor = has_top_k(seat, vocab) ? top_k_floor(seat.top_k) : 0;
        if (seat.top_p < 1.0f) floor = top_p_floor(floor, seat.top_p);
        if (seat.min_p > 0.0f) floor = max(floor, floor_at(top() + logf(seat.min_p)));
        const Noise noise(seat.seed, position);
        Rating best = 0;
        each_from(floor, [&](u32 token, float value) {
            best = max(best, rate(value - top() + noise(token), token));
        });
        return token_of(across_block(best, Max()));
    }
};

struct Entry {
    u32 token;
    float logprob;
};

// Writes the pick's token, then its likeliest ones, then those that it was asked to report.
KERNEL __launch_bounds__(CHOOSE_THREADS, 1)
choose(const Step* step, const u32* steering, const float* values, const float* scores, Peak* peaks,
       Entry* results, u32 first_pick, u32 picks, u32 share, u32 vocab) {
    await_earlier_kernels();
    if (first_pick + blockIdx.x >= step->picks.count) return;
    const Pick pick = step->get(step->picks, first_pick + blockIdx.x);
    const Logits logits = {values, picks, share, vocab};
    const u32 runs = logits.runs();
    peaks += u64(blockIdx.x) * 2 * runs;
    results += pick.result_at;

    const Peak all = join_peaks(peaks, runs);
    const auto entry = [&](u32 token) {
        return Entry{token, *logits.at(token) - value_of(all.best) - logf(all.mass)};
    };
    u32* place = step->tokens(pick.slot) + pick.position;
    if (pick.sample) {
        const Seat seat = step->seat(pick.slot);
        const Scores cut = {scores + u64(blockIdx.x) * runs * RUN_TOKENS, peaks + runs, runs, vocab,
                            join_peaks(peaks + runs, runs)};
        const u32 token =
            has_cuts(seat, vocab) ? cut.draw(seat, pick.position) : token_of(cut.all.best);
        if (threadIdx.x == 0) *place = token;
    }
    if (threadIdx.x == 0) results[0] = entry(*place);

    const Steer steer = steer_of(steering, first_pick + blockIdx.x);
    const u32 likeliest = pick.top - steer.reported;
    if (threadIdx.x < steer.reported) {
        results[1 + likeliest + threadIdx.x] = entry(steering[steer.reported_at + threadIdx.x]);
    }

    // The best of all the runs is reported, and the next best of its run takes its place.
    for (u32 i = 1; i <= likeliest; i++) {
        const Rating best = across_block(own_best(peaks, runs), Max());
        if (threadIdx.x < 32) {
            const u32 run = token_of(best) / RUN_TOKENS;
            Four four(run, vocab, [&](u32 token) { return logits.at(token); });
            const Rating next = four.best_up_to(best - 1);
            if (threadIdx.x == 0) {
                peaks[run].best = next;
                results[i] = entry(token_of(best));
            }
        }
        __syncthreads();
    }
}
