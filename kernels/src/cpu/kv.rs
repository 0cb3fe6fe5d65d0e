//! The KV cache, stored so that attention multiplies it exactly as a product multiplies weights.

use anyhow::Result;
use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use lockstep_common::ids::{PAGE_TOKENS, PageId};

use super::isa::{Kernel, LANES, Lanes, Pairs};
use super::memory::{Arena, Buffer, Shared};
use super::pool::Pool;
use super::sequences::{Own, Piece};
use super::tile::PANEL;
use crate::{Dtype, Fp8, Heads, LatentHeads, Setup};

const _: () = assert!(PAGE_TOKENS == LANES, "a page of keys is one strip");

/// Both kinds of attention in one description. Absorbed MLA has one KV head for all its queries.
#[derive(Clone, Copy)]
pub struct Geometry {
    pub heads: usize,
    /// Queries for each KV head.
    pub group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether a value is the start of its key, and so is not stored.
    pub latent: bool,
    /// Multiplies the scores.
    pub scale: f32,
}

impl From<Heads> for Geometry {
    fn from(Heads { kv, group, dim }: Heads) -> Self {
        let scale = (dim as f32).sqrt().recip();
        Self { heads: kv, group, key_dim: dim, value_dim: dim, latent: false, scale }
    }
}

impl From<LatentHeads> for Geometry {
    fn from(heads: LatentHeads) -> Self {
        Self {
            heads: heads.count.min(1),
            group: heads.count,
            key_dim: heads.cached_values(),
            value_dim: heads.latent,
            latent: true,
            scale: heads.scale,
        }
    }
}

/// `[page][head]` cells, each holding its keys and then its values:
///
/// - keys as `[pair of dimensions][token]`, a strip whose outputs are the tokens;
/// - values as `[panel of dimensions][pair of tokens][dimension]`, panels whose inputs are.
pub struct Kv {
    data: Buffer<u8>,
    cell_bytes: usize,
    fp8: Option<Fp8>,
    pub geometry: Geometry,
}

impl Kv {
    pub fn new(arena: &mut Arena, setup: &Setup, geometry: Geometry, pages: usize) -> Result<Self> {
        let stored = geometry.key_dim + if geometry.latent { 0 } else { geometry.value_dim };
        let cell_bytes = setup.page_bytes(stored);
        let data = arena.allocate(pages * geometry.heads * cell_bytes)?;
        Ok(Self { data, cell_bytes, fp8: setup.fp8_kv, geometry })
    }

    /// Whether a cell must be unpacked before it can be multiplied.
    pub fn is_packed(&self) -> bool {
        self.fp8.is_some() || self.geometry.latent
    }

    /// The length of a cell that can be multiplied.
    pub fn unpacked_len(&self) -> usize {
        (self.geometry.key_dim + self.geometry.value_dim) / 2
    }

    /// What unpacked keys and values must be multiplied by.
    pub fn factor(&self) -> f32 {
        self.fp8.map_or(1.0, Fp8::f16_factor)
    }

    #[inline(always)]
    pub fn cell(&self, page: PageId, head: usize) -> &[Pairs] {
        let index = page.0 as usize * self.geometry.heads + head;
        cast_slice(&self.data[index * self.cell_bytes..][..self.cell_bytes])
    }

    #[inline(always)]
    pub fn unpack<K: Kernel>(&self, cell: &[Pairs], out: &mut [Pairs]) {
        match self.fp8 {
            None => out[..cell.len()].copy_from_slice(cell),
            Some(Fp8::E4m3) => decode::<K>(Fp8::E4m3, cell, out),
            Some(Fp8::E5m2) => decode::<K>(Fp8::E5m2, cell, out),
        }
        if self.geometry.latent {
            let (keys, values) = out.split_at_mut(self.geometry.key_dim / 2);
            values_from_keys(keys, values);
        }
    }

    /// Calls `fill` with each row and its place in the cache. A task is the rows of one page.
    pub fn write<K: Kernel>(
        &mut self,
        pool: &mut Pool,
        own: Own,
        fill: impl Fn(usize, &mut Place) + Sync,
    ) {
        let pieces = own.pieces(PAGE_TOKENS);
        let (fp8, cell_bytes) = (self.fp8, self.cell_bytes);
        let pages = Shared::new(&mut self.data, self.geometry.heads * cell_bytes);
        pool.run(pieces.len(), |task| {
            let Piece { row, span } = pieces[task];
            let page = own.sequences[span.slot].pages[span.start / PAGE_TOKENS];
            // SAFETY: a page has one writer, and the pieces of a span are in different pages.
            let page = unsafe { pages.part(page.0 as usize, 0, pages.stride) };
            let mut place = Place { page, cell_bytes, fp8, token: span.start % PAGE_TOKENS };
            if place.token == 0 {
                // Attention gives unused places a weight of zero, which would not cancel a NaN.
                place.page.fill(0);
            }
            K::enable(
                #[inline(always)]
                || {
                    for row in row..row + span.len {
                        fill(row, &mut place);
                        place.token += 1;
                    }
                },
            );
        });
    }
}

/// One token's place in a page.
pub struct Place<'a> {
    page: &'a mut [u8],
    cell_bytes: usize,
    fp8: Option<Fp8>,
    token: usize,
}

impl Place<'_> {
    /// `value` is empty for a latent.
    #[inline(always)]
    pub fn store<K: Kernel>(&mut self, head: usize, key: &[f32], value: &[f32]) {
        let cell = &mut self.page[head * self.cell_bytes..][..self.cell_bytes];
        match self.fp8 {
            Some(fp8) => scatter(
                cell,
                self.token,
                key,
                value,
                #[inline(always)]
                |x| x.map(|x| fp8.encode(x)),
            ),
            None => scatter(
                cast_slice_mut(cell),
                self.token,
                key,
                value,
                #[inline(always)]
                |x| K::narrow(K::V::load(x)),
            ),
        }
    }
}

#[inline(always)]
fn scatter<T: Pod>(
    cell: &mut [T],
    token: usize,
    key: &[f32],
    value: &[f32],
    encode: impl Fn(&[f32; LANES]) -> [T; LANES],
) {
    let (keys, values) = cell.split_at_mut(key.len() * PAGE_TOKENS);
    let keys: &mut [[[[T; 2]; PAGE_TOKENS]; LANES / 2]] = cast_slice_mut(keys);
    for (steps, key) in keys.iter_mut().zip(key.as_chunks().0) {
        for (step, pair) in steps.iter_mut().zip(encode(key).as_chunks().0) {
            step[token] = *pair;
        }
    }
    let values: &mut [[[[[T; 2]; LANES]; 2]; PAGE_TOKENS / 2]] = cast_slice_mut(values);
    for (panel, value) in values.iter_mut().zip(value.as_chunks::<PANEL>().0) {
        for (strip, value) in panel[token / 2].iter_mut().zip(value.as_chunks().0) {
            for (pair, element) in strip.iter_mut().zip(encode(value)) {
                pair[token % 2] = element;
            }
        }
    }
}

#[inline(always)]
fn decode<K: Kernel>(fp8: Fp8, cell: &[Pairs], out: &mut [Pairs]) {
    for (out, codes) in out.iter_mut().zip(cast_slice::<_, [u8; 2 * LANES]>(cell)) {
        let mut halves = [0; 2 * LANES];
        for (half, &code) in halves.iter_mut().zip(codes) {
            *half = fp8.to_f16_bits(code);
        }
        *out = cast(halves);
        if K::DTYPE == Dtype::Bf16 {
            // Three bits of mantissa fit into bf16, so cutting loses nothing.
            let [firsts, seconds] = K::V::widen(out, Dtype::F16);
            let pairs = firsts.to_array().into_iter().zip(seconds.to_array());
            for (out, (first, second)) in out.iter_mut().zip(pairs) {
                *out = first.to_bits() >> 16 | second.to_bits();
            }
        }
    }
}

/// Transposes, in squares of two dimensions by two tokens.
#[inline(always)]
fn values_from_keys(keys: &[Pairs], values: &mut [Pairs]) {
    type Square = [u16; 4];
    let keys: &[[[Square; PAGE_TOKENS / 2]; PANEL / 2]] = cast_slice(keys);
    let values: &mut [[[Square; PANEL / 2]; PAGE_TOKENS / 2]] = cast_slice_mut(values);
    for (values, keys) in values.iter_mut().zip(keys) {
        for (tokens, values) in values.iter_mut().enumerate() {
            for (value, keys) in values.iter_mut().zip(keys) {
                let [a, b, c, d] = keys[tokens];
                *value = [a, c, b, d];
            }
        }
    }
}
