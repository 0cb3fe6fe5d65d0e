// Head norms, the rotation and the KV store, in one pass over a row of queries, keys and values.
#include "pages.cuh"

// A lane takes one chunk from each half of a head, so both numbers of a pair are its own.
constexpr int HALF = HEAD_CHUNKS / 2;
static_assert(HALF <= HEAD_LANES);

KERNEL rotate_and_store(const Step* step, uint4* qkv, const uint4* query_norm,
                        const uint4* key_norm, const float4* angles, uint4* kv, u32 kv_heads,
                        u32 group, float epsilon) {
    const u32 thread = blockIdx.y * blockDim.x + threadIdx.x;
    const u32 head = thread / HEAD_LANES, chunk = thread % HEAD_LANES;
    const u32 query_heads = kv_heads * group, heads = query_heads + 2 * kv_heads;
    const bool padding = blockIdx.x >= step->rows.count;
    const Row row = padding ? Row{} : step->get(step->rows, blockIdx.x);
    await_earlier_kernels();
    if (padding) return;

    const bool live = head < heads && chunk < HALF;
    const u32 page = step->pages(row.slot)[row.position / PAGE_TOKENS];
    uint4* own = qkv + (u64(blockIdx.x) * heads + head) * HEAD_CHUNKS + chunk;
    Eight low = live ? own[0] : uint4{}, high = live ? own[HALF] : uint4{};
    const float squares = across_lanes<HEAD_LANES>(low.squares() + high.squares(), Sum());
    if (!live) return;

    const bool is_query = head < query_heads, is_value = head >= query_heads + kv_heads;
    if (!is_value) {
        if (const uint4* norm = is_query ? query_norm : key_norm) {
            const float factor = rsqrtf(squares / DIM + epsilon);
            low.scale(factor, norm[chunk]);
            high.scale(factor, norm[HALF + chunk]);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            const float4 two = angles[(u64(blockIdx.x) * HALF + chunk) * 4 + i];
            turn_pair(low.at[2 * i], high.at[2 * i], two.x, two.y);
            turn_pair(low.at[2 * i + 1], high.at[2 * i + 1], two.z, two.w);
        }
    }

    if (is_query) {
        own[0] = low.packed();
        own[HALF] = high.packed();
        return;
    }
    const u32 kv_head = head - query_heads - is_value * kv_heads;
    uint4* token = kv + token_at(page, 2 * kv_heads, 2 * kv_head + is_value, row.position);
    store_chunk(token, chunk, low);
    store_chunk(token, HALF + chunk, high);
}
