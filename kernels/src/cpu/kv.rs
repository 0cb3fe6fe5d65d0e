//! The KV cache, stored so that attention multiplies it exactly as a product multiplies weights.

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId};

use super::isa::{Kernel, LANES, Lanes, Pairs};
use super::memory::{Arena, Buffer, Rows, Shared};
use super::norm::norm_in_place;
use super::pool::Pool;
use super::rope::Rope;
use super::sequences::{Piece, Sequence};
use super::tile::PANEL;
use crate::{HeadNorms, Heads};

const _: () = assert!(PAGE_TOKENS == LANES, "a page of keys is one strip");

/// `[page][head]`, each holding its keys and then its values:
///
/// - keys as `[pair of dimensions][token]`, a strip whose outputs are the tokens;
/// - values as `[panel of dimensions][pair of tokens][dimension]`, panels whose inputs are.
pub struct Kv {
    data: Buffer<Pairs>,
    pub heads: Heads,
}

impl Kv {
    pub fn new(arena: &mut Arena, heads: Heads, pages: usize) -> Result<Self> {
        Ok(Self { data: arena.allocate(pages * heads.kv * heads.dim)?, heads })
    }

    #[inline(always)]
    pub fn keys(&self, page: PageId, head: usize) -> &[Pairs] {
        &self.data[self.cell(page, head) * self.heads.dim..][..self.heads.dim / 2]
    }

    /// One panel of a page's values.
    #[inline(always)]
    pub fn values(&self, page: PageId, head: usize, panel: usize) -> &[Pairs] {
        let values = self.cell(page, head) * self.heads.dim + self.heads.dim / 2;
        &self.data[values + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    #[inline(always)]
    fn cell(&self, page: PageId, head: usize) -> usize {
        page.0 as usize * self.heads.kv + head
    }
}

/// Each of `pieces` lies within one page.
pub fn rotate_and_store<K: Kernel>(
    pool: &mut Pool,
    pieces: &[Piece],
    sequences: &[Sequence],
    qkv: &mut Rows,
    norms: Option<&HeadNorms<Vec<f32>>>,
    rope: &Rope,
    kv: &mut Kv,
) {
    let (heads, width) = (kv.heads, qkv.width);
    let (dim, cell_len) = (heads.dim, 2 * heads.dim * PAGE_TOKENS);
    let pages = Shared::<u16>::new(bytemuck::cast_slice_mut(&mut kv.data), heads.kv * cell_len);
    let qkv = qkv.share::<f32>();
    pool.run(pieces.len(), |task| {
        let Piece { row, span } = pieces[task];
        let page = sequences[span.slot].pages[span.start / PAGE_TOKENS];
        // SAFETY: a page has one writer, and the pieces of a span are in different pages.
        let page = unsafe { pages.part(page.0 as usize, 0, pages.stride) };
        if span.start.is_multiple_of(PAGE_TOKENS) {
            // Attention gives unused places a weight of zero, which would not cancel an old NaN.
            page.fill(0);
        }
        K::enable(
            #[inline(always)]
            || {
                for (row, position) in (row..).zip(span.start..span.start + span.len) {
                    // SAFETY: each piece has rows of its own.
                    let qkv = unsafe { qkv.part(row, 0, width) };
                    let (turning, values) = qkv.split_at_mut(width - heads.kv * dim);
                    for (index, head) in turning.chunks_exact_mut(dim).enumerate() {
                        if let Some(HeadNorms { query, key, epsilon }) = norms {
                            let weight = if index < heads.kv * heads.group { query } else { key };
                            norm_in_place::<K::V>(head, weight, *epsilon);
                        }
                        rope.rotate(row, head);
                    }
                    let keys = turning[heads.query_width()..].chunks_exact(dim);
                    let new = keys.zip(values.chunks_exact(dim));
                    for (cell, (key, value)) in page.chunks_exact_mut(cell_len).zip(new) {
                        store::<K>(cell, position % PAGE_TOKENS, key, value);
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn store<K: Kernel>(cell: &mut [u16], token: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = cell.split_at_mut(cell.len() / 2);
    let keys: &mut [[[[u16; 2]; PAGE_TOKENS]; LANES / 2]] = bytemuck::cast_slice_mut(keys);
    for (steps, key) in keys.iter_mut().zip(key.as_chunks().0) {
        for (step, pair) in steps.iter_mut().zip(K::narrow(K::V::load(key)).as_chunks().0) {
            step[token] = *pair;
        }
    }
    let values: &mut [[[Pairs; 2]; PAGE_TOKENS / 2]] = bytemuck::cast_slice_mut(values);
    let shift = token % 2 * 16;
    for (panel, value) in values.iter_mut().zip(value.as_chunks::<PANEL>().0) {
        for (pairs, value) in panel[token / 2].iter_mut().zip(value.as_chunks().0) {
            for (pair, bits) in pairs.iter_mut().zip(K::narrow(K::V::load(value))) {
                *pair = *pair & !(0xffff << shift) | u32::from(bits) << shift;
            }
        }
    }
}
