//! Products of activations and weights, cut into tasks that fit the caches.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::isa::{Kernel, LANES, Lanes};
use super::matrix::Matrix;
use super::memory::Rows;
use super::pool::Pool;
use super::tile::{self, EMPTY_TILE, PANEL, Run, tile_rows};

/// The activations that a core keeps in its L2 cache while the weights stream past.
const BLOCK_BYTES: usize = 384 << 10;

/// How far ahead a product fetches when it uses each weight only once.
const STREAM_AHEAD_BYTES: usize = 4 << 10;

/// Writes `x · weightsᵀ + bias` to `out`, from `first_column` on.
pub fn linear<K: Kernel>(
    pool: &mut Pool,
    x: &Rows,
    rows: usize,
    weights: &Matrix,
    out: &mut Rows,
    first_column: usize,
) {
    let out = out.share::<f32>();
    for_each_tile_row::<K>(
        pool,
        x,
        rows,
        weights,
        #[inline(always)]
        |row, panel, sums| {
            // SAFETY: each row of each panel is visited once.
            let out = unsafe { out.part(row, first_column + panel * PANEL, PANEL) };
            out.copy_from_slice(sums.as_flattened());
            if let Some(bias) = &weights.bias {
                out.iter_mut().zip(&bias[panel * PANEL..]).for_each(|(sum, bias)| *sum += bias);
            }
        },
    );
}

pub fn gated_linear<K: Kernel>(
    pool: &mut Pool,
    x: &Rows,
    rows: usize,
    weights: &Matrix,
    out: &mut Rows,
) {
    let out = out.share::<K::Act>();
    for_each_tile_row::<K>(
        pool,
        x,
        rows,
        weights,
        #[inline(always)]
        |row, panel, [gate, up]| {
            let (gate, up) = (K::V::load(gate), K::V::load(up));
            let decay = (K::V::splat(-80.0).max(gate) * K::V::splat(-LOG2_E)).exp2::<7>();
            let gated = K::activations(gate * up / (K::V::splat(1.0) + decay));
            // SAFETY: each row of each panel is visited once.
            unsafe { out.part(row, panel * LANES, LANES) }.copy_from_slice(&gated);
        },
    );
}

/// Calls `finish` with each row's sums for each panel. A task is one panel by one block of rows.
fn for_each_tile_row<K: Kernel>(
    pool: &mut Pool,
    x: &Rows,
    rows: usize,
    weights: &Matrix,
    finish: impl Fn(usize, usize, &[[f32; LANES]; 2]) + Sync,
) {
    let most_rows = (BLOCK_BYTES / (weights.inputs * size_of::<K::Act>()).max(1)).max(64);
    let blocks = rows.div_ceil(most_rows);
    let block_rows = rows.div_ceil(blocks).next_multiple_of(tile_rows::<K>());
    pool.run(blocks * weights.panels, |task| {
        let (first, panel) = (task / weights.panels * block_rows, task % weights.panels);
        K::enable(
            #[inline(always)]
            || {
                let block = first..rows.min(first + block_rows);
                let mut sums = EMPTY_TILE;
                for (rows, run) in tiles::<K>(block, weights, panel) {
                    let x_rows = x.from_row(rows.start);
                    tile::multiply::<K>(x_rows, x.stride, rows.len(), [run].into_iter(), &mut sums);
                    for (row, sums) in rows.zip(&sums) {
                        finish(row, panel, sums);
                    }
                }
            },
        );
    });
}

/// Cuts a block of rows into even tiles. Each fetches its share of the next panel as it works, so
/// that memory and arithmetic overlap even though only the first tile meets new weights.
#[inline(always)]
fn tiles<K: Kernel>(
    block: Range<usize>,
    weights: &Matrix,
    panel: usize,
) -> impl Iterator<Item = (Range<usize>, Run<'_>)> {
    let pairs = weights.panel(panel);
    let count = block.len().div_ceil(tile_rows::<K>());
    let (steps, panel_bytes) = (weights.inputs / 2, size_of_val(pairs));
    (0..count).map(move |tile| {
        let edge = |tile| block.start + block.len() * tile / count;
        let ahead_bytes = size_of::<[u32; PANEL]>().div_ceil(count);
        let distance = match count {
            1 => STREAM_AHEAD_BYTES,
            _ => panel_bytes + panel_bytes * tile / count,
        };
        let ahead = pairs.as_ptr().cast::<u8>().wrapping_add(distance);
        let run = Run {
            strips: [pairs, pairs.get(1..).unwrap_or_default()],
            stride: 2,
            steps,
            ahead: [ahead, ahead.wrapping_add(ahead_bytes / 2)],
            ahead_bytes,
        };
        (edge(tile)..edge(tile + 1), run)
    })
}
