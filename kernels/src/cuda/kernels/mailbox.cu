// An all-reduce inside one node, fused with the residual add and the norm.
//
// Every rank writes its rows straight into each peer's mailbox, and adds up what arrives in its own.
// A word announces itself by no longer being EMPTY. So no word's meaning depends on another's, and
// there is no flag to order by a fence, which would cost a round trip over the link.
//
// A thread empties the words that it has read, and a place has two sides that it uses in turn. That
// is enough. A peer comes back to a side only after it has finished the turn between, for which it
// needed this rank's words of that turn. Those were sent after the kernel that emptied the side had
// ended, and a GPU's own writes and its peers' meet in its L2 cache.
#include "norm.cuh"

// Two NaNs, for which a sender puts two others.
constexpr u32 EMPTY = 0xffffffff, OTHER_NANS = 0x7fff7fff;
// The alarm is in the host's memory, which is slow to read.
constexpr u32 POLLS_PER_ALARM = 256;

struct Mailboxes {
    uint4* of_rank[RANKS];

    // A mailbox is [2 sides][senders][ROWS][CHUNKS].
    DEVICE uint4* place(u32 to, u32 side, u32 from) const {
        return of_rank[to] + ((side * RANKS + from) * ROWS + blockIdx.x) * CHUNKS + threadIdx.x;
    }
};

// Each of the four words is atomic on its own, and no more is needed.
DEVICE void post(uint4* place, uint4 words) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(place), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

DEVICE uint4 peek(const uint4* place) {
    uint4 words;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(place)
                 : "memory");
    return words;
}

DEVICE bool has_arrived(uint4 words) {
    return max(max(words.x, words.y), max(words.z, words.w)) != EMPTY;
}

DEVICE uint4 sendable(uint4 words) {
    const auto word = [](u32 word) { return word == EMPTY ? OTHER_NANS : word; };
    return {word(words.x), word(words.y), word(words.z), word(words.w)};
}

// Each thread keeps its own turn on the device, so a recorded launch can be replayed.
DEVICE u32 take_turn(unsigned char* turns) {
    unsigned char& turn = turns[(blockIdx.y * ROWS + blockIdx.x) * CHUNKS + threadIdx.x];
    const u32 side = turn;
    turn = side ^ 1;
    return side;
}

// The grid is [rows, RANKS], since one multiprocessor cannot fill the links. A row's last block
// receives, and the others send to one peer each. Senders start first and wait for nobody.
KERNEL __launch_bounds__(CHUNKS, 1)
reduce_add_norm(const __grid_constant__ Mailboxes mailboxes, u32 rank, unsigned char* turns,
                const volatile u32* alarm, uint4* residual, const uint4* update,
                const uint4* weight, Operand out, float epsilon) {
    const uint4* own = update + u64(blockIdx.x) * out.chunks;
    const u32 to = (rank + 1 + blockIdx.y) % RANKS;
    if (to != rank) {
        await_earlier_kernels();
        if (threadIdx.x >= out.chunks) return;
        const uint4 words = own[threadIdx.x];
        post(mailboxes.place(to, take_turn(turns), rank), sendable(words));
        return;
    }

    const auto receive = [&](u32 chunk) {
        const uint4 words = own[chunk];
        const u32 side = take_turn(turns);
        uint4 parts[RANKS];
        UNROLL for (u32 from = 0; from < RANKS; from++) parts[from] = sendable(words);
        for (u32 polls = 1;; polls++) {
            UNROLL for (u32 from = 0; from < RANKS; from++) {
                if (from != rank) parts[from] = peek(mailboxes.place(rank, side, from));
            }
            bool complete = true;
            UNROLL for (u32 from = 0; from < RANKS; from++) complete &= has_arrived(parts[from]);
            if (complete || (polls % POLLS_PER_ALARM == 0 && *alarm % 2 == 1)) break;
        }
        // In the order of the ranks, so that all of them get the same bits.
        Eight sum = uint4{};
        UNROLL for (u32 from = 0; from < RANKS; from++) {
            if (from != rank) post(mailboxes.place(rank, side, from), {EMPTY, EMPTY, EMPTY, EMPTY});
            const Eight part = parts[from];
            UNROLL for (int i = 0; i < 8; i++) sum.at[i] += part.at[i];
        }
        return sum;
    };
    add_and_norm<1>(residual, true, receive, weight, out, epsilon);
}
