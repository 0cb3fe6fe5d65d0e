//! Multi-head latent attention, always in its absorbed form.
//!
//! A score is `q · (K latent) = (Kᵀ q) · latent`, and a head's output is `V` times the weighted sum
//! of latents. So queries move into the latent space, attend to the cache as it is, and move back.

use anyhow::Result;

use super::attention;
use super::isa::Kernel;
use super::kv::Kv;
use super::linear::{self, Product};
use super::matrix::Matrix;
use super::memory::{Arena, Rows};
use super::norm::{norm_in_place, norm_into, scale_into};
use super::pool::Pool;
use super::rope::Rope;
use super::sequences::Own;
use crate::{Dtype, HostMatrix, LatentHeads, LatentNorms};

/// One matrix for each head.
pub struct LatentMaps {
    /// `[latent, plain]`
    keys_transposed: Vec<Matrix>,
    /// `[value, latent]`
    values: Vec<Matrix>,
}

impl LatentMaps {
    pub fn new(
        arena: &mut Arena,
        pool: &mut Pool,
        dtype: Dtype,
        heads: LatentHeads,
        maps: &HostMatrix,
    ) -> Result<Self> {
        let LatentHeads { count, latent, plain, value, .. } = heads;
        let mut pack = |rows, columns, place: &dyn Fn(usize, usize) -> (usize, usize)| {
            let places =
                (0..rows).flat_map(|row| (0..columns).map(move |column| place(row, column)));
            let values = places.map(|(row, column)| maps.value(dtype, row, column));
            Matrix::stacked(
                arena,
                pool,
                &[HostMatrix::from_values(dtype, rows, columns, values)],
                None,
            )
        };
        let firsts = || (0..count).map(|head| head * (plain + value));
        let keys = firsts().map(|first| pack(latent, plain, &|row, column| (first + column, row)));
        let keys_transposed = keys.collect::<Result<_>>()?;
        let values =
            firsts().map(|first| pack(value, latent, &|row, column| (first + plain + row, column)));
        Ok(Self { keys_transposed, values: values.collect::<Result<_>>()? })
    }
}

pub struct LatentSpace {
    heads: LatentHeads,
    /// `[rows, heads * plain]`
    plain: Rows,
    /// `[rows, heads * (latent + rotary)]`
    absorbed: Rows,
    /// `[rows, heads * latent]`
    attended: Rows,
}

impl LatentSpace {
    pub fn new(arena: &mut Arena, rows: usize, heads: LatentHeads) -> Result<Self> {
        Ok(Self {
            heads,
            plain: Rows::new(arena, rows, heads.count * heads.plain)?,
            absorbed: Rows::new(arena, rows, heads.count * heads.cached_values())?,
            attended: Rows::new(arena, rows, heads.count * heads.latent)?,
        })
    }
}

pub fn store<K: Kernel>(
    pool: &mut Pool,
    own: Own,
    down: &Rows,
    norms: &LatentNorms<Vec<f32>>,
    rope: &Rope,
    kv: &mut Kv,
    query: &mut Rows,
) {
    let (geometry, query) = (kv.geometry, query.share::<K::Act>());
    kv.write::<K>(
        pool,
        own,
        #[inline(always)]
        |row, place| {
            let (compressed, key) = down.row::<f32>(row).split_at(down.width - geometry.key_dim);
            if let Some(weight) = &norms.query {
                // SAFETY: each row is visited once.
                let out = unsafe { query.part(row, 0, weight.len()) };
                norm_into::<K>(compressed, weight, norms.epsilon, out);
            }
            let mut key = key.to_vec();
            let (latent, rotary) = key.split_at_mut(geometry.value_dim);
            norm_in_place::<K::V>(latent, &norms.latent, norms.epsilon);
            rope.rotate_neighbours(row, rotary);
            if geometry.heads > 0 {
                place.store::<K>(0, &key, &[]);
            }
        },
    );
}

pub fn attend<K: Kernel>(
    pool: &mut Pool,
    own: Own,
    queries: &Rows,
    (maps, rope, kv): (&LatentMaps, &Rope, &Kv),
    space: &mut LatentSpace,
    out: &mut Rows,
) {
    let LatentHeads { count, latent, plain, rotary, value, .. } = space.heads;
    let rows = own.spans.iter().map(|span| span.len).sum();
    let (plains, absorbed) = (space.plain.share::<K::Act>(), space.absorbed.share::<f32>());
    pool.run(rows, |row| {
        let heads = queries.row::<f32>(row).chunks_exact(plain + rotary).take(count);
        K::enable(
            #[inline(always)]
            || {
                for (head, query) in heads.enumerate() {
                    // SAFETY: each task has a row of its own.
                    let (plain_part, rotary_part) = unsafe {
                        let after_latent = head * (latent + rotary) + latent;
                        (
                            plains.part(row, head * plain, plain),
                            absorbed.part(row, after_latent, rotary),
                        )
                    };
                    scale_into::<K>(query, 1.0, plain_part);
                    rotary_part.copy_from_slice(&query[plain..]);
                    rope.rotate_neighbours(row, rotary_part);
                }
            },
        );
    });
    let absorb = per_head(&maps.keys_transposed, rows, plain, latent + rotary);
    linear::linear::<K>(pool, &space.plain, &absorb, &mut space.absorbed);
    attention::attend::<K>(pool, own, &space.absorbed, kv, &mut space.attended);
    let expand = per_head(&maps.values, rows, latent, value);
    linear::linear_to_operand::<K>(pool, &space.attended, &expand, false, out);
}

fn per_head(
    maps: &[Matrix],
    rows: usize,
    input_width: usize,
    output_width: usize,
) -> Vec<Product<'_>> {
    let product = |(head, weights)| Product {
        weights,
        rows: 0..rows,
        input_column: head * input_width,
        output_column: head * output_width,
    };
    maps.iter().enumerate().map(product).collect()
}
