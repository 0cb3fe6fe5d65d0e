// KV pages, for heads of DIM numbers, and their way into shared memory.
//
// A page holds, head by head, its tokens' keys and then their values. MLA has only keys. The host
// defines KV_MANTISSA as 3 for e4m3, as 2 for e5m2, and as 0 for a cache in 16 bits.
#pragma once
#include "step.cuh"

// A chunk is 8 numbers, and a unit is 16 bytes of a page.
constexpr int HEAD_CHUNKS = DIM / 8;
constexpr int UNIT_CHUNKS = KV_MANTISSA ? 2 : 1;
constexpr int HEAD_UNITS = HEAD_CHUNKS / UNIT_CHUNKS;
constexpr int FP8_BIAS = KV_MANTISSA == 3 ? 7 : 15;

// The unit at which a token's numbers begin, in one of the `sheets` that make up its page.
DEVICE u64 token_at(u32 page, u32 sheets, u32 sheet, u32 position) {
    return ((u64(page) * sheets + sheet) * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_UNITS;
}

// As `Fp8::encode`. GPUs before Ada have no instruction for it.
DEVICE u32 to_fp8(float value) {
    const float size = min(fabsf(value), KV_MANTISSA == 3 ? 448.0f : 57344.0f);
    const u32 exponent = max(__float_as_uint(size) >> 23, 128u - FP8_BIAS);
    const u32 rounder = (exponent + 23 - KV_MANTISSA) << 23;
    const u32 steps = __float_as_uint(size + __uint_as_float(rounder)) - rounder;
    const u32 code = ((exponent - (128 - FP8_BIAS)) << KV_MANTISSA) + steps;
    return code | __float_as_uint(value) >> 24 & 0x80;
}

// One half of four codes, as a pair of 16-bit numbers. The bits only have to move into place, and
// an exact product then makes up for the exponent's other bias.
DEVICE u32 from_fp8(u32 codes, int half) {
    constexpr u32 MANTISSA = F16 ? 10 : 7, BIAS = F16 ? 15 : 127, SHIFT = MANTISSA - KV_MANTISSA;
    constexpr u32 BOTH = 0x10001, SIGN = 0x8000;
    u32 pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "r"(half ? 0xb3a2 : 0x9180));
    pair = pair << SHIFT & (SIGN | 0x7f << SHIFT) * BOTH;
    asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;"
        : "+r"(pair)
        : "r"(((2 * BIAS - FP8_BIAS) << MANTISSA) * BOTH), "r"(SIGN * BOTH));
    return pair;
}

DEVICE void store_chunk(uint4* token, u32 chunk, Eight numbers) {
    if constexpr (KV_MANTISSA) {
        u32 words[2] = {};
        UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= to_fp8(numbers.at[i]) << i % 4 * 8;
        reinterpret_cast<uint2*>(token)[chunk] = {words[0], words[1]};
    } else {
        token[chunk] = numbers.packed();
    }
}

DEVICE void turn_pair(float& a, float& b, float cosine, float sine) {
    const float first = a * cosine - b * sine;
    b = b * cosine + a * sine;
    a = first;
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void store_shared(u32 to, uint4 bits) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w)
                 : "memory");
}

// Rows of 16-bit numbers in shared memory, in swizzled blocks of 8 rows by RUN chunks. `ldmatrix`
// reads them without bank conflicts, and where RUN is 8 so does `wgmma`.
template <int CHUNKS> struct Sheet {
    static constexpr u32 RUN = CHUNKS % 8 == 0 ? 8 : 4;
    static constexpr u32 ROW_BYTES = CHUNKS * 16, BLOCK_BYTES = 8 * RUN * 16;

    DEVICE static u32 at(u32 row, u32 chunk) {
        return row / 8 * 8 * ROW_BYTES + chunk / RUN * BLOCK_BYTES +
               (row % 8 * RUN + (chunk % RUN ^ row % 8 * RUN / 8)) * 16;
    }

    // Moves an address on by constants. Within a block, they and its own place share no bits.
    DEVICE static u32 on(u32 address, u32 rows, u32 chunks) {
        const u32 offset = at(rows, chunks);
        return (address ^ offset % (RUN * 16)) + offset / (RUN * 16) * (RUN * 16);
    }
};

using HeadSheet = Sheet<HEAD_CHUNKS>;

// TOKENS tokens of one page, which one warp brings into a sheet. FP8 is widened where it lands, by
// the lane that asked for it, so that takes neither a barrier nor room of its own.
template <int TOKENS> struct Delivery {
    static constexpr int LANES = HEAD_UNITS % 4 ? 2 : HEAD_UNITS % 8 || KV_MANTISSA ? 4 : 8;
    static_assert(TOKENS * LANES % 32 == 0);

    template <class Visit> DEVICE static void each_unit(u32 sheet, Visit visit) {
        const u32 lane = threadIdx.x % 32;
        const u32 own = sheet + HeadSheet::at(lane / LANES, lane % LANES * UNIT_CHUNKS);
        UNROLL for (int token = 0; token < TOKENS; token += 32 / LANES) {
            UNROLL for (int unit = 0; unit < HEAD_UNITS; unit += LANES) {
                visit(HeadSheet::on(own, token, unit * UNIT_CHUNKS), token, unit);
            }
        }
    }

    // Whatever lies at `end_key` or beyond becomes zero, since zero weight times NaN is NaN.
    DEVICE static void order(u32 to, const uint4* kv, const u32* pages, u32 sheets, u32 sheet,
                             u32 first_key, u32 end_key) {
        const u32 key = first_key + threadIdx.x % 32 / LANES;
        const u32 page = pages[min(first_key, end_key - 1) / PAGE_TOKENS];
        const uint4* from = kv + token_at(page, sheets, sheet, key) + threadIdx.x % LANES;
        each_unit(to, [&](u32 to, int token, int unit) {
            copy_async(to, from + token * HEAD_UNITS + unit, key + token < end_key);
        });
    }

    // For when the copies have landed.
    DEVICE static void unpack(u32 sheet) {
        if constexpr (KV_MANTISSA) {
            each_unit(sheet, [](u32 at, int, int) {
                uint4 codes;
                asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(codes.x), "=r"(codes.y), "=r"(codes.z), "=r"(codes.w)
                             : "r"(at)
                             : "memory");
                const auto chunk = [](u32 a, u32 b) {
                    return uint4{from_fp8(a, 0), from_fp8(a, 1), from_fp8(b, 0), from_fp8(b, 1)};
                };
                store_shared(at, chunk(codes.x, codes.y));
                store_shared(at ^ 16, chunk(codes.z, codes.w));
            });
        }
    }
};
