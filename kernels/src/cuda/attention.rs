//! Grouped-query attention: storing keys and values, and the two shapes of kernel that read them.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::compile::Unit;
use super::device::{Device, Kernel};
use super::memory::{Buffer, CHUNK, Rows};
use super::pass::{Extent, Pass, Shape, paged_unit};
use super::rows::{Rope, RowKernels};
use super::tiling::Work;
use super::{Current, Vector};
use crate::{Batch, HeadNorms, Heads, SCALE_COLUMNS, Setup, Span};

pub const HEAD_SIZES: [usize; 5] = [32, 64, 96, 128, 256];
const ROTATE_THREADS: usize = 128;
/// Spans with at most this many queries for a KV head take the narrow shape, as all decoding does.
const NARROW_QUERIES: usize = 32;

/// One layer's pages, laid out as kernels/pages.cuh says.
pub struct Kv {
    pub(super) pages: Buffer,
    pub(super) heads: Heads,
}

/// The narrow shape is bound by memory: it is a lone warp with a deep queue of pages. The wide one
/// is bound by arithmetic: each key that it loads meets as many queries as registers allow.
fn shapes(dim: usize, hopper: bool) -> [Shape; 2] {
    let on_mma = |list, warps: usize, strips: usize, slots, min_keys| Shape {
        file: "attention.cu",
        list,
        key_dim: dim,
        value_dim: dim,
        threads: 32 * warps,
        tile_queries: 16 * warps * strips,
        round_keys: 16 * warps,
        min_keys,
        slots,
        other_bytes: 16 * warps * strips * dim * size_of::<u16>(),
    };
    let mut wide = on_mma(1, 4, if dim <= 128 { 2 } else { 1 }, 3, 512);
    if hopper && [64, 128].contains(&dim) {
        let (file, slots) = ("prefill.cu", 6);
        wide =
            Shape { file, threads: 384, round_keys: 128, slots, other_bytes: 16 * slots, ..wide };
    }
    [on_mma(0, 1, 1, 8, 64), wide]
}

fn head_lanes(dim: usize) -> usize {
    (dim / 2 / CHUNK).next_power_of_two()
}

/// The kernel that stores KV, then the narrow and the wide attention.
pub fn units(setup: &Setup, dim: usize, hopper: bool) -> [Unit; 3] {
    let [narrow, wide] = shapes(dim, hopper).map(|shape| shape.unit(setup));
    [paged_unit("rotate.cu", setup, dim, &[("HEAD_LANES", head_lanes(dim))]), narrow, wide]
}

/// The bytes of the partial results, and the most that attention adds to a step's message.
pub fn sizes(setup: &Setup, heads: Heads) -> [usize; 2] {
    let queries = setup.max_rows * heads.group;
    let all = [false, true].map(|hopper| shapes(heads.dim, hopper));
    let message = |pair: [Shape; 2]| pair.iter().map(|s| s.message_bytes(setup, queries, 1)).sum();
    [
        all.as_flattened().iter().map(Shape::partial_bytes).fold(0, usize::max),
        all.into_iter().map(message).fold(0, usize::max),
    ]
}

pub struct Attention {
    heads: Heads,
    rotate: Kernel,
    passes: [Pass; 2],
    /// Of the current batch.
    extents: [Extent; 2],
    /// Pieces that wait for their merge. The passes take turns with it.
    partials: Buffer,
    pub message_bytes: usize,
}

impl Attention {
    pub fn new(device: &Arc<Device>, setup: &Setup, heads: Heads) -> Result<Self> {
        ensure!(
            HEAD_SIZES.contains(&heads.dim),
            "CUDA has attention for the head sizes {HEAD_SIZES:?}, and this model's is {}",
            heads.dim
        );
        let [rotate, narrow, wide] = device.load(units(setup, heads.dim, device.is_hopper))?;
        let shapes = shapes(heads.dim, device.is_hopper);
        let pass = |module, shape| Pass::new(module, shape, heads.kv, heads.group);
        let [partial_bytes, message_bytes] = sizes(setup, heads);
        Ok(Self {
            heads,
            rotate: rotate.kernel("rotate_and_store")?,
            passes: [pass(&narrow, shapes[0])?, pass(&wide, shapes[1])?],
            extents: Default::default(),
            partials: Buffer::new(device, partial_bytes)?,
            message_bytes,
        })
    }

    /// Cuts up `batch`. The grids of a decode batch depend on nothing but its `padded_rows`.
    pub fn plan(&mut self, batch: &Batch, padded_rows: usize) -> [Work; 2] {
        let is_narrow =
            |span: &Span| span.len == 1 || span.len * self.heads.group <= NARROW_QUERIES;
        let spans = batch
            .spans
            .iter()
            .scan(0, |rows, &span| Some((std::mem::replace(rows, *rows + span.len), span)));
        let mut work = <[Work; 2]>::default();
        self.extents = [(0, true), (1, false)].map(|(list, narrow)| {
            let own = spans.clone().filter(|(_, span)| is_narrow(span) == narrow);
            let decode_rows = (narrow && batch.is_decode()).then_some(padded_rows);
            self.passes[list].plan(own, decode_rows, &mut work[list])
        });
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

    /// Leaves it to `rows` to quantise heads that are not whole blocks of a scale.
    pub fn attend(
        &self,
        step: Current,
        qkv: &Rows,
        kv: &Kv,
        out: &Rows,
        rows: &RowKernels,
    ) -> Result<()> {
        assert!(kv.heads == self.heads && out.width == self.heads.query_width());
        let scale = (self.heads.dim as f32).sqrt().recip();
        for (pass, extent) in self.passes.iter().zip(self.extents) {
            pass.run(step, extent, (&self.partials, out), scale, &[&kv.pages, &qkv.buffer])?;
        }
        if self.heads.dim.is_multiple_of(SCALE_COLUMNS) { Ok(()) } else { rows.quantise(step, out) }
    }
}
