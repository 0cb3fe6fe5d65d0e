//! The inner loop of every product: of the linear layers, and of both halves of attention.
//!
//! Each output is one chain of additions in order of the inner index. So its bits do not depend on
//! how many rows share its tile, which is what makes results independent of the batch.

use super::isa::{Kernel, LANES, Lanes, Pairs, prefetch};

/// Outputs in a tile: two strips of one vector each.
pub const PANEL: usize = 2 * LANES;

/// The most rows in any kernel's tile.
pub const MAX_ROWS: usize = 8;

pub type Tile = [[[f32; LANES]; 2]; MAX_ROWS];

pub const EMPTY_TILE: Tile = [[[0.0; LANES]; 2]; MAX_ROWS];

pub const fn tile_rows<K: Kernel>() -> usize {
    if K::V::WIDE { MAX_ROWS } else { 4 }
}

/// A stretch of the inner index over which the right operand is laid out evenly.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Step `i` of each strip is at `i * stride`. FP8 weights have both strips in the first.
    pub strips: [&'a [Pairs]; 2],
    pub stride: usize,
    pub steps: usize,
    /// What to prefetch meanwhile, `ahead_bytes` of it in each step.
    pub ahead: *const u8,
    pub ahead_bytes: usize,
}

/// Multiplies `rows` rows of `x`, which are `stride` apart, by the runs laid end to end.
#[inline(always)]
pub fn multiply<'a, K: Kernel, const FP8: bool>(
    x: &[K::Act],
    stride: usize,
    rows: usize,
    runs: impl Iterator<Item = Run<'a>> + Clone,
    out: &mut Tile,
) {
    macro_rules! with_rows {
        ($($count:literal)*) => {
            match rows {
                $($count if $count <= tile_rows::<K>() => {
                    if K::V::WIDE {
                        strips::<K, FP8, $count, 2>(x, stride, 0, runs, out);
                    } else {
                        strips::<K, FP8, $count, 1>(x, stride, 0, runs.clone(), out);
                        strips::<K, FP8, $count, 1>(x, stride, 1, runs, out);
                    }
                })*
                _ => unreachable!("a tile of {rows} rows"),
            }
        };
    }
    with_rows!(1 2 3 4 5 6 7 8)
}

/// With its sizes constant, the loops over rows and strips unroll and the sums stay in registers.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "closures would not inherit the instruction set")]
fn strips<'a, K: Kernel, const FP8: bool, const ROWS: usize, const STRIPS: usize>(
    x: &[K::Act],
    stride: usize,
    first: usize,
    runs: impl Iterator<Item = Run<'a>>,
    out: &mut Tile,
) {
    let mut sums = [[K::V::splat(0.0); STRIPS]; ROWS];
    let mut done = 0;
    for run in runs.filter(|run| run.steps > 0) {
        assert!((ROWS - 1) * stride + 2 * (done + run.steps) <= x.len());
        assert!(run.strips.iter().all(|strip| (run.steps - 1) * run.stride < strip.len()));
        for step in 0..run.steps {
            let mut weights = [K::weights(&[0; LANES]); STRIPS];
            for strip in 0..STRIPS {
                prefetch(run.ahead.wrapping_add(
                    step * run.ahead_bytes + (first + strip) * (run.ahead_bytes / 2),
                ));
                let source = run.strips[if FP8 { 0 } else { first + strip }];
                // SAFETY: in bounds by the second assertion.
                let pairs = unsafe { source.get_unchecked(step * run.stride) };
                weights[strip] =
                    if FP8 { K::fp8_weights(pairs, first + strip) } else { K::weights(pairs) };
            }
            for row in 0..ROWS {
                // SAFETY: in bounds by the first assertion.
                let pair = unsafe { *x.as_ptr().add(row * stride + 2 * (done + step)).cast() };
                for strip in 0..STRIPS {
                    sums[row][strip] = K::dot(sums[row][strip], weights[strip], pair);
                }
            }
        }
        done += run.steps;
    }
    for row in 0..ROWS {
        for strip in 0..STRIPS {
            out[row][first + strip] = sums[row][strip].to_array();
        }
    }
}
