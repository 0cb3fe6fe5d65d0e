//! Products of activations and weights, cut into tasks that fit the caches.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::isa::{Kernel, LANES, Lanes, Pairs};
use super::matrix::Matrix;
use super::memory::Rows;
use super::pool::Pool;
use super::tile::{self, EMPTY_TILE, PANEL, Run, Tile, tile_rows};
use crate::SCALE_COLUMNS;

/// The activations that a core keeps in its L2 cache while the weights stream past.
const BLOCK_BYTES: usize = 384 << 10;

/// How far ahead a product fetches when it uses each weight only once.
const STREAM_AHEAD_BYTES: usize = 4 << 10;

/// Some rows of the input by one matrix, into the same rows of the output.
///
/// An operation may be many of these, one for each expert or head. Their matrices have one shape,
/// and their outputs do not overlap.
#[derive(Clone)]
pub struct Product<'a> {
    pub weights: &'a Matrix,
    pub rows: Range<usize>,
    /// Where its inputs and its outputs start in a row.
    pub input_column: usize,
    pub output_column: usize,
}

impl<'a> Product<'a> {
    pub fn whole(weights: &'a Matrix, rows: Range<usize>) -> Self {
        Self { weights, rows, input_column: 0, output_column: 0 }
    }
}

/// Writes `x · weightsᵀ + bias` as sums.
pub fn linear<K: Kernel>(pool: &mut Pool, x: &Rows, products: &[Product], out: &mut Rows) {
    let out = out.share::<f32>();
    multiply::<K>(
        pool,
        x,
        products,
        #[inline(always)]
        |product, row, panel, sums| {
            // SAFETY: each row of each panel is visited once.
            let out = unsafe { out.part(row, product.output_column + panel * PANEL, PANEL) };
            out.copy_from_slice(sums.as_flattened());
            if let Some(bias) = &product.weights.bias {
                out.iter_mut().zip(&bias[panel * PANEL..]).for_each(|(sum, bias)| *sum += bias);
            }
        },
    );
}

/// Writes an operand, of the sums as they are or, if `gated`, of `silu(first strip) * second`.
pub fn linear_to_operand<K: Kernel>(
    pool: &mut Pool,
    x: &Rows,
    products: &[Product],
    gated: bool,
    out: &mut Rows,
) {
    let out = out.share::<K::Act>();
    let width = if gated { LANES } else { PANEL };
    multiply::<K>(
        pool,
        x,
        products,
        #[inline(always)]
        |product, row, panel, [first, second]| {
            // SAFETY: each row of each panel is visited once.
            let out = unsafe { out.part(row, product.output_column + panel * width, width) };
            let (out, first, second) =
                (out.as_chunks_mut().0, K::V::load(first), K::V::load(second));
            if gated {
                let decay = (K::V::splat(-80.0).max(first) * K::V::splat(-LOG2_E)).exp2::<7>();
                out[0] = K::activations(first * second / (K::V::splat(1.0) + decay));
            } else {
                (out[0], out[1]) = (K::activations(first), K::activations(second));
            }
        },
    );
}

/// Calls `finish` with each row's sums for each panel. A task is one panel by one block of rows.
fn multiply<K: Kernel>(
    pool: &mut Pool,
    x: &Rows,
    products: &[Product],
    finish: impl Fn(&Product, usize, usize, &[[f32; LANES]; 2]) + Sync,
) {
    let Some(&Matrix { panels, inputs, .. }) = products.first().map(|first| first.weights) else {
        return;
    };
    let most_rows = (BLOCK_BYTES / (inputs * size_of::<K::Act>()).max(1)).max(64);
    let blocks = products.iter().flat_map(|product| {
        cut(product.rows.clone(), tile_rows::<K>(), most_rows).map(move |rows| (product, rows))
    });
    let blocks: Vec<_> = blocks.collect();
    pool.run(blocks.len() * panels, |task| {
        let ((product, block), panel) = (&blocks[task / panels], task % panels);
        let (pairs, scales) = product.weights.panel(panel);
        K::enable(
            #[inline(always)]
            || {
                let mut sums = EMPTY_TILE;
                let tiles = cut(block.clone(), 1, tile_rows::<K>());
                let count = tiles.len();
                for (index, rows) in tiles.enumerate() {
                    let (stride, x) = (x.stride, &x.rest(rows.start)[product.input_column..]);
                    let run = panel_run(pairs, inputs / 2, index, count);
                    match scales {
                        None => tile::multiply::<K, false>(
                            x,
                            stride,
                            rows.len(),
                            [run].into_iter(),
                            &mut sums,
                        ),
                        Some(scales) => scaled::<K>(x, stride, rows.len(), run, scales, &mut sums),
                    }
                    for (row, sums) in rows.zip(&sums) {
                        finish(product, row, panel, sums);
                    }
                }
            },
        );
    });
}

/// Cuts `rows` into even parts of whole `unit`s, none much longer than `most`.
#[inline(always)]
fn cut(
    rows: Range<usize>,
    unit: usize,
    most: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> {
    let (parts, units) = (rows.len().div_ceil(most), rows.len().div_ceil(unit));
    let edge = move |part| rows.end.min(rows.start + units * part / parts * unit);
    (0..parts).map(move |part| edge(part)..edge(part + 1))
}

/// A whole panel, for one of the `count` tiles that use it. Each fetches its share of the next
/// panel as it works, so that memory and arithmetic overlap.
#[inline(always)]
fn panel_run(pairs: &[Pairs], steps: usize, tile: usize, count: usize) -> Run<'_> {
    let (stride, bytes) = (if pairs.len() > steps { 2 } else { 1 }, size_of_val(pairs));
    let ahead_bytes = (stride * size_of::<Pairs>()).div_ceil(count);
    let distance = if count == 1 { STREAM_AHEAD_BYTES } else { bytes + bytes * tile / count };
    let ahead = pairs.as_ptr().cast::<u8>().wrapping_add(distance);
    Run {
        strips: [pairs, pairs.get(stride - 1..).unwrap_or_default()],
        stride,
        steps,
        ahead,
        ahead_bytes,
    }
}

/// Multiplies by FP8 weights a block at a time, since each block has its own scales.
#[inline(always)]
fn scaled<K: Kernel>(
    x: &[K::Act],
    stride: usize,
    rows: usize,
    panel: Run,
    scales: &[[f32; 2]],
    totals: &mut Tile,
) {
    const STEPS: usize = SCALE_COLUMNS / 2;
    let mut sums = EMPTY_TILE;
    totals[..rows].fill(EMPTY_TILE[0]);
    for (block, (codes, scales)) in panel.strips[0].chunks(STEPS).zip(scales).enumerate() {
        let ahead = panel.ahead.wrapping_add(block * STEPS * panel.ahead_bytes);
        let run = [Run { strips: [codes; 2], steps: codes.len(), ahead, ..panel }].into_iter();
        tile::multiply::<K, true>(&x[block * SCALE_COLUMNS..], stride, rows, run, &mut sums);
        for (totals, sums) in totals.iter_mut().zip(&sums).take(rows) {
            for ((total, sum), &scale) in totals.iter_mut().zip(sums).zip(scales) {
                *total = K::V::load(sum).mul_add(K::V::splat(scale), K::V::load(total)).to_array();
            }
        }
    }
}
