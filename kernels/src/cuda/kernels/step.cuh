// The message that describes a step, and the seats that outlast it. step.rs writes both.
//
// Kernels take counts from the message and not from their grid, so one recorded launch serves
// every batch that fits it.
#pragma once
#include "common.cuh"

constexpr u32 PAGE_TOKENS = 16;

// In the seats' memory, a seat is followed by its page table and then by its tokens.
struct Seat {
    u64 seed;
    float temperature, top_p, min_p, frequency_penalty, presence_penalty, repetition_penalty;
    u32 top_k, prompt_len;
};

struct Row {
    u32 slot, position;
};

struct Pick {
    u32 row, slot, position, sample, top;
    u32 result_at;
};

// Copies words from the message into a slot's part of the seats.
struct Write {
    u32 slot, to, from, words;
};

// Queries that read the same keys. Those of a span are counted token by token, and within a token
// by the heads of a group.
struct Tile {
    u32 span_row, first_query, queries;
};

// A tile's attention over some of its keys.
struct Piece {
    Tile tile;
    u32 slot, span_position, first_key, end_key;
    u32 partial;  // where the result waits for a merge, or WHOLE
};

constexpr u32 WHOLE = 0xffffffff;

struct Merge {
    Tile tile;
    u32 first_partial, partials;
};

template <class T> struct List {
    u32 at, count;
};

struct AttentionWork {
    List<Piece> pieces;
    List<Merge> merges;
};

// A message starts with two of these. They differ in their rows: the first has the whole batch, and
// the second those whose KV is on this rank. Attention's work counts rows as the second does.
struct Step {
    u32* seats;
    u32 seat_words, tokens_at;
    u32 headers_before, first_row;
    List<Row> rows;
    List<Pick> picks;
    List<Write> writes;
    AttentionWork attention[2];

    DEVICE const u32* words() const { return reinterpret_cast<const u32*>(this - headers_before); }

    template <class T> DEVICE T get(List<T> list, u32 index) const {
        return reinterpret_cast<const T*>(words() + list.at)[index];
    }

    DEVICE u32* slot_words(u32 slot) const {
        __builtin_assume(__isGlobal(seats));
        return seats + u64(slot) * seat_words;
    }

    DEVICE Seat seat(u32 slot) const { return *reinterpret_cast<Seat*>(slot_words(slot)); }
    DEVICE const u32* pages(u32 slot) const { return slot_words(slot) + sizeof(Seat) / 4; }
    DEVICE u32* tokens(u32 slot) const { return slot_words(slot) + tokens_at; }
};
