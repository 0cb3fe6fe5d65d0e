//! Attention within one block of keys, and how the results of blocks combine.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use lockstep_common::ids::{PAGE_TOKENS, PageId};

use super::isa::{Kernel, LANES, Lanes, Pairs};
use super::kv::{Geometry, Kv};
use super::tile::{self, EMPTY_TILE, MAX_ROWS, PANEL, Run, tile_rows};

const BLOCK_PAGES: usize = 16;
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
    #[inline(always)]
    pub fn merge(&mut self, next: &Self) {
        let ours = self.softmaxes.iter_mut().zip(self.sums.chunks_exact_mut(self.dim));
        let theirs = next.softmaxes.iter().zip(next.sums.chunks_exact(self.dim));
        for ((ours, sums), (theirs, terms)) in ours.zip(theirs).skip(next.first) {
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

/// Queries of consecutive tokens, and the KV head that they read.
pub struct Queries<'a, K: Kernel> {
    /// `[token][query in the group][key_dim]`.
    pub packed: &'a [K::Act],
    /// The first token's position.
    pub start: usize,
    pub kv: &'a Kv,
    pub head: usize,
    pub pages: &'a [PageId],
}

#[repr(align(64))]
struct Aligned<T>([[T; BLOCK]; MAX_ROWS]);

impl<K: Kernel> Queries<'_, K> {
    #[inline(always)]
    pub fn attend(&self, block: usize, unpacked: &mut Vec<Pairs>, out: &mut Partial) {
        let Geometry { group, key_dim, value_dim, scale, .. } = self.kv.geometry;
        let (count, scale) = (self.packed.len() / key_dim, scale * self.kv.factor() * LOG2_E);
        let visible = |query: usize| (self.start + query / group + 1 - block * BLOCK).min(BLOCK);
        (out.first, out.dim) = ((block * BLOCK).saturating_sub(self.start) * group, value_dim);
        out.softmaxes.resize(count, Softmax { peak: 0.0, total: 0.0 });
        out.sums.resize(count * value_dim, 0.0);

        let cells = self.cells(block, unpacked);
        let mut scores = Aligned([[0.0; BLOCK]; MAX_ROWS]);
        let mut weights = Aligned([[K::Act::zeroed(); BLOCK]; MAX_ROWS]);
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
                for (scores, sums) in scores.0.iter_mut().zip(&sums).take(rows) {
                    scores[page * PAGE_TOKENS..][..PANEL].copy_from_slice(sums.as_flattened());
                }
            }

            for row in 0..rows {
                let scores = &mut scores.0[row][..pages * PAGE_TOKENS];
                scores[visible(first + row)..].fill(f32::NEG_INFINITY);
                out.softmaxes[first + row] = weigh::<K>(scores, scale, &mut weights.0[row]);
            }

            for panel in 0..value_dim / PANEL {
                let runs = cells[..pages].iter().map(|cell| value_run(cell, panel));
                tile::multiply::<K, false>(weights.0.as_flattened(), BLOCK, rows, runs, &mut sums);
                for (row, sums) in (first..first + rows).zip(&sums) {
                    let out = &mut out.sums[row * value_dim + panel * PANEL..][..PANEL];
                    out.copy_from_slice(sums.as_flattened());
                }
            }
        }
    }

    /// The block's pages. The last page stands in for any beyond it, whose scores are masked.
    #[inline(always)]
    fn cells<'b>(&'b self, block: usize, unpacked: &'b mut Vec<Pairs>) -> [Cell<'b>; BLOCK_PAGES] {
        let (pages, len) = (&self.pages[block * BLOCK_PAGES..], self.kv.unpacked_len());
        let stored = |page: usize| self.kv.cell(pages[page.min(pages.len() - 1)], self.head);
        if self.kv.is_packed() {
            unpacked.resize(BLOCK_PAGES * len, [0; LANES]);
            for (page, out) in unpacked.chunks_exact_mut(len).enumerate().take(pages.len()) {
                self.kv.unpack::<K>(stored(page), out);
            }
        }
        std::array::from_fn(|page| {
            let cell =
                if self.kv.is_packed() { &unpacked[page * len..][..len] } else { stored(page) };
            let (keys, values) = cell.split_at(self.kv.geometry.key_dim / 2);
            Cell { keys, values, next: stored(page + BLOCK_PAGES).as_ptr() }
        })
    }
}

struct Cell<'a> {
    keys: &'a [Pairs],
    values: &'a [Pairs],
    /// Its counterpart in the next block.
    next: *const Pairs,
}

/// Two pages of keys. Their values are fetched meanwhile.
#[inline(always)]
fn key_run<'a>(first: &Cell<'a>, second: &Cell<'a>) -> Run<'a> {
    Run {
        strips: [first.keys, second.keys],
        stride: 1,
        steps: first.keys.len(),
        ahead: [first.values.as_ptr().cast(), second.values.as_ptr().cast()],
        ahead_bytes: size_of::<Pairs>(),
    }
}

/// One panel of a page of values. As much of the next block is fetched meanwhile.
#[inline(always)]
fn value_run<'a>(cell: &Cell<'a>, panel: usize) -> Run<'a> {
    let (values, next) =
        (&cell.values[panel * PAGE_TOKENS..], cell.next.wrapping_add(panel * PAGE_TOKENS));
    Run {
        strips: [values, &values[1..]],
        stride: 2,
        steps: PAGE_TOKENS / 2,
        ahead: [next.cast(), next.wrapping_add(1).cast()],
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
