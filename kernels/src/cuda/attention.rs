//! Paged attention: storing keys and values, and the two shapes of kernel that read them.

use std::sync::Arc;

use anyhow::{Result, ensure};
use lockstep_common::ids::PAGE_TOKENS;

use super::compile::Unit;
use super::device::{Device, Kernel, Module};
use super::memory::{Buffer, CHUNK, Rows};
use super::rows::Rope;
use super::tiling::{Merge, Piece, Tiling, Work};
use super::{Current, Vector};
use crate::{Batch, Dtype, HeadNorms, Heads, Setup, Span};

pub const HEAD_SIZES: [usize; 5] = [32, 64, 96, 128, 256];
const MERGE_TEAMS: usize = 8;
const ROTATE_THREADS: usize = 128;
/// Spans with at most this many queries for a KV head take the narrow shape, as all decoding does.
const NARROW_QUERIES: usize = 32;

/// One layer's pages, laid out as kernels/pages.cuh says.
pub struct Kv {
    pub(super) pages: Buffer,
    pub(super) heads: Heads,
}

/// The build of an attention block. kernels/attention.cu explains the terms.
#[derive(Clone, Copy)]
struct Shape {
    warps: usize,
    strips: usize,
    slots: usize,
    min_keys: usize,
}

impl Shape {
    /// The narrow shape is bound by memory: it is a lone warp with a deep queue of pages. The wide
    /// one is bound by arithmetic: each key that it loads meets as many queries as registers allow.
    fn both(dim: usize) -> [Self; 2] {
        [
            Self { warps: 1, strips: 1, slots: 8, min_keys: 64 },
            Self { warps: 4, strips: if dim <= 128 { 2 } else { 1 }, slots: 3, min_keys: 1024 },
        ]
    }

    fn tile_queries(&self) -> usize {
        self.warps * self.strips * 16
    }
}

fn head_lanes(dim: usize) -> usize {
    (dim / 2 / CHUNK).next_power_of_two()
}

/// The kernel that stores KV, then the narrow and the wide attention.
pub fn units(dtype: Dtype, dim: usize) -> [Unit; 3] {
    let attention = |index: usize| {
        let Shape { warps, strips, slots, .. } = Shape::both(dim)[index];
        let shape = [("SHAPE", index), ("WARPS", warps), ("STRIPS", strips), ("SLOTS", slots)];
        let rest = [("DIM", dim), ("MERGE_TEAMS", MERGE_TEAMS)];
        Unit::new("attention.cu", dtype, &[&shape[..], &rest].concat())
    };
    let rotate = Unit::new("rotate.cu", dtype, &[("DIM", dim), ("HEAD_LANES", head_lanes(dim))]);
    [rotate, attention(0), attention(1)]
}

/// The kernels of one shape, and their grids for the current batch.
struct Pass {
    attend: Kernel,
    merge: Kernel,
    threads: usize,
    tiling: Tiling,
    attend_grid: [usize; 2],
    merge_grid: [usize; 2],
}

impl Pass {
    fn new(module: &Module, shape: Shape, heads: Heads) -> Result<Self> {
        let (threads, round_keys) = (shape.warps * 32, shape.warps * PAGE_TOKENS);
        let held = (shape.tile_queries() + shape.slots * round_keys) * heads.dim;
        let attend = module.kernel("attend")?.with_shared_memory(held * size_of::<u16>())?;
        let tiling = Tiling {
            group: heads.group,
            tile_queries: shape.tile_queries(),
            round_keys,
            min_keys: shape.min_keys,
            target: (attend.resident_blocks(threads)? / heads.kv).max(1),
        };
        let merge = module.kernel("merge")?;
        Ok(Self { attend, merge, threads, tiling, attend_grid: [0; 2], merge_grid: [0; 2] })
    }

    fn size_grids(&mut self, heads: Heads, (pieces, merges): (usize, usize), queries: usize) {
        self.attend_grid = [pieces * heads.kv, 1];
        self.merge_grid = [merges * heads.kv, queries.min(self.tiling.tile_queries)];
    }
}

pub struct Attention {
    heads: Heads,
    rotate: Kernel,
    passes: [Pass; 2],
    /// Pieces that wait for their merge. The passes take turns with it.
    partials: Buffer,
}

impl Attention {
    pub fn new(device: &Arc<Device>, dtype: Dtype, heads: Heads) -> Result<Self> {
        ensure!(
            HEAD_SIZES.contains(&heads.dim),
            "CUDA has attention for the head sizes {HEAD_SIZES:?}, and this model's is {}",
            heads.dim
        );
        let [rotate, narrow, wide] = device.load(units(dtype, heads.dim))?;
        let shapes = Shape::both(heads.dim);
        let passes = [Pass::new(&narrow, shapes[0], heads)?, Pass::new(&wide, shapes[1], heads)?];
        let waiting = |pass: &Pass| pass.tiling.max_partials() * pass.tiling.tile_queries;
        let floats = waiting(&passes[0]).max(waiting(&passes[1])) * heads.kv * (heads.dim + 4);
        let partials = Buffer::new(device, floats * size_of::<f32>())?;
        Ok(Self { heads, rotate: rotate.kernel("rotate_and_store")?, passes, partials })
    }

    /// The most bytes that attention adds to a step's message.
    pub fn message_bytes(&self, setup: &Setup) -> usize {
        let bytes = |Pass { tiling, .. }: &Pass| {
            let tiles = setup.max_rows * tiling.group / tiling.tile_queries + setup.max_slots;
            let (pieces, merges) = tiling.bounds(tiles);
            pieces * size_of::<Piece>() + merges * size_of::<Merge>()
        };
        self.passes.iter().map(bytes).sum()
    }

    /// Cuts up `batch`. The grids of a decode batch depend on nothing but its `padded_rows`.
    pub fn plan(&mut self, batch: &Batch, padded_rows: usize) -> [Work; 2] {
        let heads = self.heads;
        let is_narrow = |span: &Span| span.len == 1 || span.len * heads.group <= NARROW_QUERIES;
        let spans = batch
            .spans
            .iter()
            .scan(0, |rows, &span| Some((std::mem::replace(rows, *rows + span.len), span)));
        let [narrow, wide] = &mut self.passes;
        let work = [(&mut *narrow, true), (wide, false)].map(|(pass, narrow)| {
            let own = spans.clone().filter(|(_, span)| is_narrow(span) == narrow);
            let work = pass.tiling.cut(own);
            pass.size_grids(heads, (work.pieces.len(), work.merges.len()), usize::MAX);
            work
        });
        if batch.is_decode() {
            let tiles = padded_rows * heads.group.div_ceil(narrow.tiling.tile_queries);
            narrow.size_grids(heads, narrow.tiling.bounds(tiles), heads.group);
        }
        work
    }

    pub fn rotate_and_store(
        &self,
        step: Current,
        qkv: &Rows,
        norms: Option<&HeadNorms<Vector>>,
        rope: &Rope,
        kv: &Kv,
    ) -> Result<()> {
        let Heads { kv: kv_heads, group, dim } = self.heads;
        assert!(
            kv.heads == self.heads && qkv.width == self.heads.qkv_width() && 2 * rope.pairs == dim
        );
        let blocks = (qkv.width / dim * head_lanes(dim)).div_ceil(ROTATE_THREADS);
        self.rotate.launch(
            [step.rows, blocks],
            ROTATE_THREADS,
            &[
                &step.message,
                &qkv.buffer,
                &norms.map(|norms| &norms.query.0),
                &norms.map(|norms| &norms.key.0),
                &rope.angles,
                &kv.pages,
                &kv_heads,
                &group,
                &norms.map_or(0.0, |norms| norms.epsilon),
            ],
        )
    }

    pub fn attend(&self, step: Current, qkv: &Rows, kv: &Kv, out: &Rows) -> Result<()> {
        let Heads { kv: kv_heads, group, dim } = self.heads;
        assert!(kv.heads == self.heads && out.width == self.heads.query_width());
        let (message, partials, out) = (&step.message, &self.partials, &out.buffer);
        for pass in &self.passes {
            pass.attend.launch(
                pass.attend_grid,
                pass.threads,
                &[message, &qkv.buffer, &kv.pages, out, partials, &kv_heads, &group],
            )?;
            let threads = MERGE_TEAMS * dim / 4;
            pass.merge.launch(
                pass.merge_grid,
                threads,
                &[message, partials, out, &kv_heads, &group],
            )?;
        }
        Ok(())
    }
}
