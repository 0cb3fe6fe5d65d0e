// What MLA does to a row before and after attention: storing its latent, moving its queries into
// the latent space, and moving their results back.
#include "latent.cuh"
#include "operand.cuh"
#include "runs.cuh"

// A row of `down` ends in the latent and the key. The second row of blocks, if there is one, norms
// the compressed query before them. `kv` is null on a rank without heads.
KERNEL __launch_bounds__(1024)
store_latent(const Step* step, const uint4* down, u32 row_chunks, const uint4* latent_norm,
             const uint4* query_norm, float epsilon, const float4* angles, uint4* kv,
             Operand query) {
    const bool is_query = blockIdx.y == 1, padding = blockIdx.x >= step->rows.count;
    const u32 chunk = threadIdx.x, normed = is_query ? query.chunks : LATENT_CHUNKS;
    const Row row = padding ? Row{} : step->get(step->rows, blockIdx.x);
    const uint4 gains = chunk < normed ? (is_query ? query_norm : latent_norm)[chunk] : uint4{};
    await_earlier_kernels();
    if (padding || !(is_query || kv)) return;

    const bool live = chunk < (is_query ? normed : HEAD_CHUNKS);
    down += u64(blockIdx.x) * row_chunks + (is_query ? 0 : row_chunks - HEAD_CHUNKS);
    Eight numbers = live ? down[chunk] : uint4{};
    const u32 page = step->pages(row.slot)[row.position / PAGE_TOKENS];
    if (live && chunk >= normed) numbers = rotated(numbers, angles, blockIdx.x, chunk - normed);
    const float squares = across_block(chunk < normed ? numbers.squares() : 0.0f, Sum());
    if (chunk < normed) numbers.scale(rsqrtf(squares / (8 * normed) + epsilon), gains);
    if (is_query) query.store(blockIdx.x, chunk, numbers.packed());
    else if (live) store_chunk(kv + token_at(page, 1, 0, row.position), chunk, numbers);
}

// TILES times 8 outputs by 128 inputs of a head's map. A warp holds them in registers while strips
// of 16 rows pass by, and loads them before the previous kernel ends. Inputs meet as in product.cu.
template <int TILES> struct Patch {
    uint4 weights[TILES][4];

    DEVICE Patch(const uint4* from, u32 row_chunks) {
        from += threadIdx.x % 32 / 4 * row_chunks + threadIdx.x % 4;
        UNROLL for (int n = 0; n < TILES; n++) {
            UNROLL for (int i = 0; i < 4; i++) weights[n][i] = from[8 * n * row_chunks + 4 * i];
        }
    }

    // `x` has `rows` rows from the strip's first on.
    DEVICE void multiply(float (&sums)[TILES][4], const uint4* x, u32 row_chunks, u32 rows) const {
        const u32 row = threadIdx.x % 32 / 4;
        x += row * row_chunks + threadIdx.x % 4;
        UNROLL for (int i = 0; i < 4; i++) {
            const uint4 u = row < rows ? x[4 * i] : uint4{};
            const uint4 l = row + 8 < rows ? x[8 * row_chunks + 4 * i] : uint4{};
            UNROLL for (int n = 0; n < TILES; n++) {
                mma(sums[n], {u.x, l.x, u.y, l.y}, weights[n][i].x, weights[n][i].y);
                mma(sums[n], {u.z, l.z, u.w, l.w}, weights[n][i].z, weights[n][i].w);
            }
        }
    }
};

// `maps` is `[heads, LATENT, PLAIN]`, and each warp has a patch of it. Within each 32 numbers, the
// result keeps the order of the tensor cores' registers, which is how attention wants it back.
KERNEL __launch_bounds__(128)
absorb(const uint4* projected, u32 row_chunks, const uint4* maps, uint4* out, u32 heads, u32 rows) {
    const u32 index = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    const Patch<4> patch(maps + index * 32 * PLAIN_CHUNKS, PLAIN_CHUNKS);
    await_earlier_kernels();

    projected += index / (LATENT / 32) * QUERY_CHUNKS;
    for (u32 first = 16 * blockIdx.y; first < rows; first += 16 * gridDim.y) {
        float sums[4][4] = {};
        patch.multiply(sums, projected + u64(first) * row_chunks, row_chunks, rows - first);
        UNROLL for (int h = 0; h < 2; h++) {
            const u32 row = first + lane / 4 + 8 * h;
            const auto pair = [&](int n) { return pack(sums[n][2 * h], sums[n][2 * h + 1]); };
            if (row >= rows) continue;
            out[u64(row) * heads * LATENT_CHUNKS + 4 * index + lane % 4] = {pair(0), pair(1),
                                                                            pair(2), pair(3)};
        }
    }
}

// A head's numbers share a scale. So of the `blocks` that have each written some of them, for
// `rows` rows of a strip, the last to finish quantises them all.
DEVICE void quantise_head(Operand out, u32 head, u32 first_row, u32 rows, u32* arrivals,
                          u32 blocks) {
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(arrivals, blocks))) return;
    const u32 chunk = head * BLOCK_CHUNKS + threadIdx.x % BLOCK_CHUNKS;
    for (u32 row = threadIdx.x / BLOCK_CHUNKS; row < 16; row += blockDim.x / BLOCK_CHUNKS) {
        const u64 at = first_row + row;
        const uint4 bits = row < rows ? out.halves[at * out.chunks + chunk] : uint4{};
        out.store(at, chunk, bits, row < rows);
    }
}

// `maps` is `[heads, VALUE, LATENT]`, and PARTS blocks share out a head's outputs. A block has a
// warp for each band of those and each quarter of the latent, and adds up the quarters.
template <u32 PARTS>
DEVICE void expand(const uint4* attended, const uint4* maps, Operand out, u32 first_row, u32 rows,
                   u32* arrivals) {
    static_assert(VALUE == 8 * BLOCK_CHUNKS && LATENT == 4 * VALUE);
    constexpr u32 CHUNKS = BLOCK_CHUNKS / PARTS, TILES = CHUNKS < 4 ? CHUNKS : 4;
    constexpr u32 BANDS = CHUNKS / TILES;
    const u32 head = blockIdx.x / PARTS, heads = gridDim.x / PARTS, lane = threadIdx.x % 32;
    const u32 band = threadIdx.x / 32 % BANDS, quarter = threadIdx.x / 32 / BANDS;
    const u32 first_output = 8 * (blockIdx.x * CHUNKS + band * TILES);
    const Patch<TILES> patch(maps + first_output * LATENT_CHUNKS + 16 * quarter, LATENT_CHUNKS);
    await_earlier_kernels();

    __shared__ __align__(16) float2 quarters[4][16][4 * CHUNKS + 4];
    const Operand own = PARTS == 1 ? out : Operand{out.halves, {}, {}, out.chunks};
    const u32 row_chunks = heads * LATENT_CHUNKS;
    attended += head * LATENT_CHUNKS + 16 * quarter;
    for (u32 first = 16 * blockIdx.y; first < rows; first += 16 * gridDim.y) {
        float sums[TILES][4] = {};
        patch.multiply(sums, attended + u64(first) * row_chunks, row_chunks, rows - first);
        __syncthreads();
        UNROLL for (int n = 0; n < TILES; n++) {
            UNROLL for (int h = 0; h < 2; h++) {
                quarters[quarter][lane / 4 + 8 * h][4 * (band * TILES + n) + lane % 4] = {
                    sums[n][2 * h], sums[n][2 * h + 1]};
            }
        }
        __syncthreads();
        const u32 row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        if (row < 16) {
            Eight sum = uint4{};
            UNROLL for (int q = 0; q < 4; q++) {
                const float* from = &quarters[q][row][4 * chunk].x;
                UNROLL for (int i = 0; i < 8; i++) sum.at[i] += from[i];
            }
            own.store(first_row + first + row, blockIdx.x * CHUNKS + chunk, sum.packed(),
                      first + row < rows);
        }
        if (PARTS > 1 && out.codes) {
            u32* counter = arrivals + first / 16 * heads + head;
            quantise_head(out, head, first_row + first, rows - first, counter, PARTS);
        }
    }
}

#define EXPAND(PARTS, THREADS)                                                           \
    KERNEL __launch_bounds__(THREADS)                                                    \
    expand_##PARTS(const uint4* attended, const uint4* maps, Operand out, u32 first_row, \
                   u32 rows, u32* arrivals) {                                            \
        expand<PARTS>(attended, maps, out, first_row, rows, arrivals);                   \
    }

EXPAND(1, 512)
EXPAND(4, 128)
EXPAND(16, 128)
