// The layout of KV pages, for heads of DIM numbers.
//
// A page holds, head by head, keys and then values, each as DIM / 16 squares of 16 tokens by 16
// numbers. A square is one warp-wide copy and one `ldmatrix`. It is stored already swizzled, so
// copies are linear and shared memory is read without bank conflicts.
#pragma once
#include "step.cuh"

constexpr int SQUARES = DIM / 16;
// In 16-byte chunks.
constexpr int SQUARE = 32;
constexpr int HEAD_CHUNKS = DIM / 8;
constexpr int SHEET = SQUARES * SQUARE;

// Where a square keeps one half of a token's 16 numbers.
DEVICE u32 in_square(u32 token, u32 half) { return 2 * token + (half ^ (token / 4 % 2)); }

// Where one head's keys (`side` 0) or values (`side` 1) begin in a page.
DEVICE u64 sheet_at(u32 page, u32 kv_heads, u32 head, u32 side) {
    return ((u64(page) * kv_heads + head) * 2 + side) * SHEET;
}
