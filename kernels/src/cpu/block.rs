//! Attention within one block of keys, and how the results of blocks combine.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use lockstep_common::ids::PAGE_TOKENS;

use super::division::Task;
use super::isa::{Kernel, LANES, Lanes, Pairs};
use super::kv::{Geometry, Kv};
use super::tile::{self, EMPTY_TILE, MAX_ROWS, PANEL, Run, tile_rows};

pub const BLOCK_PAGES: usize = 16;
pub const BLOCK: usize = BLOCK_PAGES * PAGE_TOKENS;

#[derive(Clone, Copy)]
struct Softmax {
    /// The largest score, in powers of two. Weights are relative to it.
    peak: f32,
    total: f32,
}

/// Attention over some of the keys, not yet divided by the total weight.
#[derive(Clone, Default)]
pub struct Partial {
    /// Queries before this one see none of those keys.
    first: usize,
    dim: usize,
    softmaxes: Vec<Softmax>,
    /// `[query][dim]`: the weighted values.
    sums: Vec<f32>,
}

impl Partial {
    /// Over no keys at all.
    pub fn reset(&mut self, queries: usize, dim: usize) {
        (self.first, self.dim) = (0, dim);
        self.softmaxes.clear();
        self.softmaxes.resize(queries, Softmax { peak: f32::NEG_INFINITY, total: 0.0 });
        self.sums.clear();
        self.sums.resize(queries * dim, 0.0);
    }

    /// Takes in later keys. Our first query is `next`'s query number `offset`.
    #[inline(always)]
    pub fn merge(&mut self, next: &Self, offset: usize) {
        let ours = self.softmaxes.iter_mut().zip(self.sums.chunks_exact_mut(self.dim));
        let theirs = next.softmaxes.iter().zip(next.sums.chunks_exact(self.dim));
        for ((ours, sums), (theirs, terms)) in ours.zip(theirs.skip(offset)).skip(next.first) {
            let fade = (-(ours.peak - theirs.peak).abs()).exp2();
            let (old, new) = if theirs.peak > ours.peak { (fade, 1.0) } else { (1.0, fade) };
            ours.peak = ours.peak.max(theirs.peak);
            ours.total = ours.total * old + theirs.total * new;
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = *sum * old + term * new);
        }
    }

    /// Each query's total weight and weighted values.
    pub fn totals(&self) -> impl Iterator<Item = (f32, &[f32])> {
        self.softmaxes.iter().map(|softmax| softmax.total).zip(self.sums.chunks_exact(self.dim))
    }
}

/// A task's queries.
pub struct Queries<'a, K: Kernel> {
    /// `[token][query in the group][key_dim]`.
    pub packed: &'a [K::Act],
    pub kv: &'a Kv,
    pub task: &'a Task<'a>,
    /// The task that this thread is likely to do next.
    pub next: &'a Task<'a>,
}

/// A thread's memory for one block.
#[derive(Default)]
pub struct BlockSpace {
    /// A tile's scores, then its weights.
    tile: Vec<Line>,
    unpacked: Vec<Line>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line(Pairs);

fn sized<T: Pod>(lines: &mut Vec<Line>, count: usize) -> &mut [T] {
    lines.resize(count, Line::zeroed());
    bytemuck::cast_slice_mut(lines)
}

impl<K: Kernel> Queries<'_, K> {
    #[inline(always)]
    pub fn attend(&self, block: usize, space: &mut BlockSpace, out: &mut Partial) {
        let Geometry { group, key_dim, value_dim, scale, .. } = self.kv.geometry;
        let (count, scale) = (self.packed.len() / key_dim, scale * self.kv.factor() * LOG2_E);
        let visible =
            |query: usize| (self.task.start + query / group + 1 - block * BLOCK).min(BLOCK);
        (out.first, out.dim) = ((block * BLOCK).saturating_sub(self.task.start) * group, value_dim);
        out.softmaxes.resize(count, Softmax { peak: 0.0, total: 0.0 });
        out.sums.resize(count * value_dim, 0.0);

        let cells = self.cells(block, &mut space.unpacked);
        let (scores, weights) = sized::<[f32; BLOCK]>(&mut space.tile, 2 * MAX_ROWS * BLOCK_PAGES)
            .split_at_mut(MAX_ROWS);
        let weights: &mut [K::Act] = bytemuck::cast_slice_mut(weights);
        let mut sums = EMPTY_TILE;
        for first in (out.first..count).step_by(tile_rows::<K>()) {
            let rows = tile_rows::<K>().min(count - first);
            let pages = visible(first + rows - 1).div_ceil(PAGE_TOKENS);

            for page in (0..pages).step_by(2) {
                let run = [key_run(&cells[page], &cells[page + 1])].into_iter();
                tile::multiply::<K, false>(
                    &self.packed[first * key_dim..],
                    key_dim,
                    rows,
                    run,
                    &mut sums,
                );
                for (scores, sums) in scores.iter_mut().zip(&sums).take(rows) {
                    scores[page * PAGE_TOKENS..][..PANEL].copy_from_slice(sums.as_flattened());
                }
            }

            for row in 0..rows {
                let scores = &mut scores[row][..pages * PAGE_TOKENS];
                scores[visible(first + row)..].fill(f32::NEG_INFINITY);
                out.softmaxes[first + row] = weigh::<K>(scores, scale, &mut weights[row * BLOCK..]);
            }

            for panel in 0..value_dim / PANEL {
                let runs = (0..pages).map(|page| value_run(&cells, page, panel));
                tile::multiply::<K, false>(weights, BLOCK, rows, runs, &mut sums);
                for (row, sums) in (first..first + rows).zip(&sums) {
                    let out = &mut out.sums[row * value_dim + panel * PANEL..][..PANEL];
                    out.copy_from_slice(sums.as_flattened());
                }
            }
        }
    }

    /// The block's pages. The last page stands in for any beyond it, whose scores are masked.
    #[inline(always)]
    fn cells<'b>(&'b self, block: usize, unpacked: &'b mut Vec<Line>) -> [Cell<'b>; BLOCK_PAGES] {
        let (pages, len) = (&self.task.pages[block * BLOCK_PAGES..], self.kv.unpacked_len());
        let stored = |page: usize| self.kv.cell(pages[page.min(pages.len() - 1)], self.task.head);
        let next_pages = &self.next.pages[self.next.blocks.start * BLOCK_PAGES..];
        let ahead = |page: usize| {
            let later = page + BLOCK_PAGES.min(self.task.pages.len());
            match later.checked_sub(pages.len()).and_then(|beyond| next_pages.get(beyond)) {
                Some(&page) => self.kv.cell(page, self.next.head),
                None => stored(later),
            }
        };
        let unpacked = sized::<Pairs>(unpacked, BLOCK_PAGES * len);
        if self.kv.is_packed() {
            for (page, out) in unpacked.chunks_exact_mut(len).enumerate().take(pages.len()) {
                self.kv.unpack::<K>(stored(page), out);
            }
        }
        std::array::from_fn(|page| {
            let cell =
                if self.kv.is_packed() { &unpacked[page * len..][..len] } else { stored(page) };
            let (keys, values) = cell.split_at(self.kv.geometry.key_dim / 2);
            Cell { keys, values, next: ahead(page).as_ptr() }
        })
    }
}

struct Cell<'a> {
    keys: &'a [Pairs],
    values: &'a [Pairs],
    /// The cell that is read one block later.
    next: *const Pairs,
}

/// Two pages of keys. Meanwhile, the first one's counterpart is fetched whole.
#[inline(always)]
fn key_run<'a>(first: &Cell<'a>, second: &Cell<'a>) -> Run<'a> {
    Run {
        strips: [first.keys, second.keys],
        stride: 1,
        steps: first.keys.len(),
        ahead: first.next.cast(),
        ahead_bytes: 2 * size_of::<Pairs>(),
    }
}

/// One panel of a page of values. Between them, a pair's runs fetch the second one's counterpart.
#[inline(always)]
fn value_run<'a>(cells: &[Cell<'a>; BLOCK_PAGES], page: usize, panel: usize) -> Run<'a> {
    let values = &cells[page].values[panel * PAGE_TOKENS..][..PAGE_TOKENS];
    let ahead = cells[page | 1].next.wrapping_add((2 * panel + page % 2) * PAGE_TOKENS).cast();
    Run {
        strips: [values, &values[1..]],
        stride: 2,
        steps: PAGE_TOKENS / 2,
        ahead,
        ahead_bytes: 2 * size_of::<Pairs>(),
    }
}

/// Turns one query's scores into weights.
#[inline(always)]
fn weigh<K: Kernel>(scores: &[f32], scale: f32, weights: &mut [K::Act]) -> Softmax {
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
