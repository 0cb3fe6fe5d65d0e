//! RMS norms.

use super::isa::{Kernel, LANES, Lanes};
use super::memory::Rows;
use super::pool::Pool;

/// Fewer rows than this are not worth another thread's cache misses.
const ROWS_PER_TASK: usize = 8;

pub fn add_norm<K: Kernel>(
    pool: &mut Pool,
    rows: usize,
    residual: &mut Rows,
    update: Option<&Rows>,
    weight: &[f32],
    epsilon: f32,
    out: &mut Rows,
) {
    let width = residual.width;
    let (residual, out) = (residual.share::<f32>(), out.share::<K::Act>());
    pool.run(rows.div_ceil(ROWS_PER_TASK), |task| {
        K::enable(
            #[inline(always)]
            || {
                for row in task * ROWS_PER_TASK..rows.min((task + 1) * ROWS_PER_TASK) {
                    // SAFETY: each task has rows of its own.
                    let (x, out) =
                        unsafe { (residual.part(row, 0, width), out.part(row, 0, width)) };
                    if let Some(update) = update {
                        x.iter_mut().zip(update.row::<f32>(row)).for_each(|(x, term)| *x += term);
                    }
                    norm_into::<K>(x, weight, epsilon, out);
                }
            },
        );
    });
}

#[inline(always)]
pub fn norm_into<K: Kernel>(x: &[f32], weight: &[f32], epsilon: f32, out: &mut [K::Act]) {
    let scale = K::V::splat(inverse_rms::<K::V>(x, epsilon));
    let inputs = x.as_chunks().0.iter().zip(weight.as_chunks().0);
    for (out, (x, weight)) in out.as_chunks_mut().0.iter_mut().zip(inputs) {
        *out = K::activations(K::V::load(x) * scale * K::V::load(weight));
    }
}

/// Fills `out` from the start of `x`.
#[inline(always)]
pub fn scale_into<K: Kernel>(x: &[f32], factor: f32, out: &mut [K::Act]) {
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
        *out = K::activations(K::V::load(x) * K::V::splat(factor));
    }
}

#[inline(always)]
pub fn norm_in_place<V: Lanes>(x: &mut [f32], weight: &[f32], epsilon: f32) {
    let scale = inverse_rms::<V>(x, epsilon);
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
}

#[inline(always)]
fn inverse_rms<V: Lanes>(x: &[f32], epsilon: f32) -> f32 {
    let mut squares = V::splat(0.0);
    for x in x.as_chunks::<LANES>().0 {
        squares = V::load(x).mul_add(V::load(x), squares);
    }
    (squares.sum() / x.len() as f32 + epsilon).sqrt().recip()
}
