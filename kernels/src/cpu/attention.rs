//! Causal attention over pages, for prefill and decode alike.
//!
//! A sequence's keys are cut into blocks at fixed positions. A query attends to each block alone,
//! and the blocks' results are merged in order. Neither step depends on which other queries are
//! there, so a row gets the same bits however its prompt was chunked.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use lockstep_common::ids::{PAGE_TOKENS, PageId};

use super::isa::{Kernel, LANES, Lanes};
use super::kv::Kv;
use super::memory::Rows;
use super::pool::Pool;
use super::sequences::{Piece, Sequence};
use super::tile::{self, EMPTY_TILE, MAX_ROWS, PANEL, Run, tile_rows};

const BLOCK_PAGES: usize = 16;
const BLOCK: usize = BLOCK_PAGES * PAGE_TOKENS;

/// Queries in a task. They all use a block while it is in cache.
const TASK_QUERIES: usize = 96;

/// The tokens in a task, when each brings `group` queries.
pub fn tokens_per_task(group: usize) -> usize {
    (TASK_QUERIES / group.max(1) / MAX_ROWS * MAX_ROWS).max(1)
}

/// A query's softmax so far, without its weighted values.
#[derive(Clone, Copy)]
struct Softmax {
    /// The largest score, in powers of two. Weights are relative to it.
    peak: f32,
    total: f32,
}

impl Softmax {
    const EMPTY: Self = Self { peak: f32::NEG_INFINITY, total: 0.0 };

    /// Takes in `next`, and returns the factors for the old and the new weighted values.
    #[inline(always)]
    fn merge(&mut self, next: Self) -> [f32; 2] {
        let fade = (-(self.peak - next.peak).abs()).exp2();
        let [old, new] = if next.peak > self.peak { [fade, 1.0] } else { [1.0, fade] };
        *self = Self { peak: self.peak.max(next.peak), total: self.total * old + next.total * new };
        [old, new]
    }
}

/// Per-thread memory for one task. A query is one head of one token.
#[derive(Default)]
struct Scratch {
    /// Holds a kernel's activations.
    queries: Vec<f32>,
    softmaxes: Vec<Softmax>,
    outputs: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// A task is the queries of one piece that share one KV head.
pub fn attend<K: Kernel>(
    pool: &mut Pool,
    pieces: &[Piece],
    sequences: &[Sequence],
    qkv: &Rows,
    kv: &Kv,
    out: &mut Rows,
) {
    let (group, dim) = (kv.heads.group, kv.heads.dim);
    let out = out.share::<K::Act>();
    pool.run(kv.heads.kv * pieces.len(), |task| {
        let (head, Piece { row, span }) = (task / pieces.len(), pieces[task % pieces.len()]);
        let pages = &sequences[span.slot].pages[..(span.start + span.len).div_ceil(PAGE_TOKENS)];
        let context = Context { kv, head, pages, start: span.start };
        let count = span.len * group;
        let place = |query: usize| (row + query / group, (head * group + query % group) * dim);
        SCRATCH.with_borrow_mut(|Scratch { queries, softmaxes, outputs }| {
            queries.resize(count * dim, 0.0);
            let queries: &mut [K::Act] = &mut bytemuck::cast_slice_mut(queries)[..count * dim];
            softmaxes.splice(.., std::iter::repeat_n(Softmax::EMPTY, count));
            outputs.splice(.., std::iter::repeat_n(0.0, count * dim));
            K::enable(
                #[inline(always)]
                || {
                    for (query, packed) in queries.chunks_exact_mut(dim).enumerate() {
                        let (row, column) = place(query);
                        scale_into::<K>(&qkv.row(row)[column..], 1.0, packed);
                    }
                    context.attend::<K>(queries, softmaxes, outputs);
                    for (query, output) in outputs.chunks_exact(dim).enumerate() {
                        let (row, column) = place(query);
                        // SAFETY: each head of each row is in one task.
                        let out = unsafe { out.part(row, column, dim) };
                        scale_into::<K>(output, softmaxes[query].total.recip(), out);
                    }
                },
            );
        });
    });
}

#[inline(always)]
fn scale_into<K: Kernel>(values: &[f32], factor: f32, out: &mut [K::Act]) {
    for (out, values) in out.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        *out = K::activations(K::V::load(values) * K::V::splat(factor));
    }
}

/// One KV head of one sequence, and the position of the first query.
struct Context<'a> {
    kv: &'a Kv,
    head: usize,
    pages: &'a [PageId],
    start: usize,
}

#[repr(align(64))]
struct Block<T>([[T; BLOCK]; MAX_ROWS]);

impl Context<'_> {
    #[inline(always)]
    fn attend<K: Kernel>(
        &self,
        queries: &[K::Act],
        softmaxes: &mut [Softmax],
        outputs: &mut [f32],
    ) {
        let (group, dim) = (self.kv.heads.group, self.kv.heads.dim);
        let mut scores = Block([[0.0; BLOCK]; MAX_ROWS]);
        let mut weights = Block([[K::Act::zeroed(); BLOCK]; MAX_ROWS]);
        let mut sums = EMPTY_TILE;
        for first_page in (0..self.pages.len()).step_by(BLOCK_PAGES) {
            let visible = |query: usize| {
                (self.start + query / group + 1).saturating_sub(first_page * PAGE_TOKENS).min(BLOCK)
            };
            let seeing = (0..softmaxes.len()).find(|&query| visible(query) > 0).unwrap_or(0);
            for first in (seeing..softmaxes.len()).step_by(tile_rows::<K>()) {
                let rows = tile_rows::<K>().min(softmaxes.len() - first);
                let pages = visible(first + rows - 1).div_ceil(PAGE_TOKENS);

                for page in (0..pages).step_by(2) {
                    let run = [self.keys(first_page + page)].into_iter();
                    tile::multiply::<K>(&queries[first * dim..], dim, rows, run, &mut sums);
                    for (scores, sums) in scores.0.iter_mut().zip(&sums).take(rows) {
                        scores[page * PAGE_TOKENS..][..PANEL].copy_from_slice(sums.as_flattened());
                    }
                }

                let mut factors = [[0.0; 2]; MAX_ROWS];
                for row in 0..rows {
                    let scores = &mut scores.0[row][..pages * PAGE_TOKENS];
                    scores[visible(first + row)..].fill(f32::NEG_INFINITY);
                    let block = weigh::<K>(scores, dim, &mut weights.0[row]);
                    factors[row] = softmaxes[first + row].merge(block);
                }

                for panel in 0..dim / PANEL {
                    let runs =
                        (first_page..first_page + pages).map(|page| self.values(page, panel));
                    tile::multiply::<K>(weights.0.as_flattened(), BLOCK, rows, runs, &mut sums);
                    for (row, [old, new]) in factors.into_iter().enumerate().take(rows) {
                        let output = &mut outputs[(first + row) * dim + panel * PANEL..][..PANEL];
                        for (output, sum) in output.iter_mut().zip(sums[row].as_flattened()) {
                            *output = *output * old + sum * new;
                        }
                    }
                }
            }
        }
    }

    /// The last page stands in for any beyond it. Its scores are masked.
    #[inline(always)]
    fn page(&self, index: usize) -> PageId {
        self.pages[index.min(self.pages.len() - 1)]
    }

    /// Two pages of keys. Their values are fetched meanwhile.
    #[inline(always)]
    fn keys(&self, page: usize) -> Run<'_> {
        let pages = [self.page(page), self.page(page + 1)];
        Run {
            strips: pages.map(|page| self.kv.keys(page, self.head)),
            stride: 1,
            steps: self.kv.heads.dim / 2,
            ahead: pages.map(|page| self.kv.values(page, self.head, 0).as_ptr().cast()),
            ahead_bytes: size_of::<[u32; LANES]>(),
        }
    }

    /// One panel of a page of values. As much of the next block's keys is fetched meanwhile.
    #[inline(always)]
    fn values(&self, page: usize, panel: usize) -> Run<'_> {
        let values = self.kv.values(self.page(page), self.head, panel);
        let keys = &self.kv.keys(self.page(page + BLOCK_PAGES), self.head)[panel * values.len()..];
        Run {
            strips: [values, &values[1..]],
            stride: 2,
            steps: PAGE_TOKENS / 2,
            ahead: [keys.as_ptr().cast(), keys[1..].as_ptr().cast()],
            ahead_bytes: size_of::<[u32; PANEL]>(),
        }
    }
}

/// Turns one query's scores in a block into weights.
#[inline(always)]
fn weigh<K: Kernel>(scores: &[f32], dim: usize, weights: &mut [K::Act]) -> Softmax {
    let scale = LOG2_E / (dim as f32).sqrt();
    let scores = scores.as_chunks::<LANES>().0;
    let mut peaks = K::V::splat(f32::NEG_INFINITY);
    for scores in scores {
        peaks = peaks.max(K::V::load(scores));
    }
    let peak = peaks.largest() * scale;
    let mut totals = K::V::splat(0.0);
    for (weights, scores) in weights.as_chunks_mut().0.iter_mut().zip(scores) {
        let powers = K::V::load(scores).mul_add(K::V::splat(scale), K::V::splat(-peak)).exp2::<5>();
        totals = totals + powers;
        *weights = K::activations(powers);
    }
    Softmax { peak, total: totals.sum() }
}
