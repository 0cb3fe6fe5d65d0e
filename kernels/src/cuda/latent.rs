//! Multi-head latent attention, in its absorbed form.
//!
//! Queries grow fourfold in the latent space, so a large batch goes through in slabs of rows. Each
//! is absorbed, attends in place and is expanded before the next begins.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::compile::Unit;
use super::device::{Device, Kernel};
use super::memory::{Buffer, CHUNK, Rows, Uploader};
use super::pass::{Extent, Pass, Shape, paged_unit};
use super::rows::Rope;
use super::tiling::Work;
use super::{Current, Vector};
use crate::{Batch, Dtype, HostMatrix, LatentHeads, LatentNorms, Setup, Span};

/// The latent, plain, rotary and value sizes of kernels/latent.cuh.
const SIZES: [usize; 4] = [512, 128, 64, 128];
const MAX_QUERY_RANK: usize = 1024 * CHUNK;
/// Enough for four tiles on each multiprocessor.
const SLAB_QUERIES: usize = 1 << 15;
/// The rows that the maps take at a time, and the outputs that one of their warps has.
const STRIP_ROWS: usize = 16;
const PATCH_OUTPUTS: usize = 32;
/// The kernels that move results back, each with its blocks for a head and its threads.
const EXPANSIONS: [(&str, usize, usize); 3] =
    [("expand_1", 1, 512), ("expand_4", 4, 128), ("expand_16", 16, 128)];
/// A head is shared out only while there are fewer blocks than this.
const ENOUGH_BLOCKS: usize = 120;

const SHAPE: Shape = Shape {
    file: "latent.cu",
    list: 0,
    key_dim: SIZES[0] + SIZES[2],
    value_dim: SIZES[0],
    threads: 384,
    tile_queries: 64,
    round_keys: 64,
    min_keys: 64,
    slots: 3,
    other_bytes: 11 << 10,
};

/// The kernels for rows, and the attention between them.
pub fn units(setup: &Setup) -> [Unit; 2] {
    [paged_unit("latent_rows.cu", setup, SHAPE.key_dim, &[]), SHAPE.unit(setup)]
}

fn ensure_supported(heads: LatentHeads, hopper: bool) -> Result<()> {
    ensure!(hopper, "on CUDA, MLA needs a Hopper GPU (compute capability 9.0)");
    let sizes = [heads.latent, heads.plain, heads.rotary, heads.value];
    ensure!(
        sizes == SIZES,
        "CUDA has MLA for the latent, plain, rotary and value sizes {SIZES:?}, and this model's \
         are {sizes:?}"
    );
    let rank = heads.query_rank.unwrap_or(0);
    ensure!(rank <= MAX_QUERY_RANK, "CUDA has query ranks up to {MAX_QUERY_RANK}, not {rank}");
    Ok(())
}

/// A decode batch is always one slab.
fn slab_rows(setup: &Setup, heads: LatentHeads) -> usize {
    (SLAB_QUERIES / heads.count.max(1)).clamp(setup.picks_per_round(), setup.max_rows)
}

/// The bytes of a slab and of the partial results, and the most that MLA adds to a step's message.
pub fn sizes(setup: &Setup, heads: LatentHeads) -> [usize; 3] {
    let rows = slab_rows(setup, heads);
    [
        rows * heads.count * heads.latent * size_of::<u16>(),
        SHAPE.partial_bytes(),
        SHAPE.message_bytes(setup, setup.max_rows * heads.count, setup.max_rows.div_ceil(rows)),
    ]
}

pub struct LatentMaps {
    /// `[heads, latent, plain]`
    keys_transposed: Buffer,
    /// `[heads, value, latent]`
    values: Buffer,
}

impl LatentMaps {
    pub(super) fn upload(
        uploader: &mut Uploader,
        dtype: Dtype,
        LatentHeads { count, latent, plain, value, .. }: LatentHeads,
        maps: &HostMatrix,
    ) -> Result<Self> {
        let bits = |row, column| dtype.encode(maps.value(dtype, row, column));
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for first in (0..count).map(|head| head * (plain + value)) {
            for column in 0..latent {
                keys.extend((first..first + plain).map(|row| bits(row, column)));
            }
            for row in first + plain..first + plain + value {
                values.extend((0..latent).map(|column| bits(row, column)));
            }
        }
        Ok(Self { keys_transposed: uploader.buffer(&keys)?, values: uploader.buffer(&values)? })
    }
}

/// One layer's pages, laid out as kernels/pages.cuh says. A rank without heads has none.
pub struct LatentKv(Option<Buffer>);

impl LatentKv {
    pub(super) fn new(
        device: &Arc<Device>,
        setup: &Setup,
        heads: LatentHeads,
        pages: usize,
    ) -> Result<Self> {
        let bytes = pages * setup.page_bytes(heads.cached_values());
        (heads.count > 0).then(|| Buffer::new(device, bytes)).transpose().map(Self)
    }
}

pub struct Latent {
    heads: LatentHeads,
    multiprocessors: usize,
    store: Kernel,
    absorb: Kernel,
    pass: Pass,
    expansions: Vec<Kernel>,
    /// Counts the finished blocks of each strip of a head that is shared out.
    arrivals: Buffer,
    slab_rows: usize,
    /// `[slab rows, heads * latent]`: the absorbed queries, and then what they attended to.
    slab: Rows,
    partials: Buffer,
    /// Those of the current batch.
    slabs: Vec<(Range<usize>, Extent)>,
    pub message_bytes: usize,
}

impl Latent {
    pub fn new(device: &Arc<Device>, setup: &Setup, heads: LatentHeads) -> Result<Self> {
        ensure_supported(heads, device.is_hopper)?;
        let [rows, attention] = device.load(units(setup))?;
        // Heads that need two tiles go as two equal shares where they can.
        let halved = heads.count > SHAPE.tile_queries && heads.count.is_multiple_of(2);
        let shares = if halved { 2 } else { 1 };
        let [_, partial_bytes, message_bytes] = sizes(setup, heads);
        let slab_rows = slab_rows(setup, heads);
        Ok(Self {
            heads,
            multiprocessors: device.multiprocessors,
            store: rows.kernel("store_latent")?,
            absorb: rows.kernel("absorb")?,
            pass: Pass::new(&attention, SHAPE, shares, heads.count / shares)?,
            expansions: EXPANSIONS.iter().map(|form| rows.kernel(form.0)).collect::<Result<_>>()?,
            arrivals: Buffer::zeroed(device, ENOUGH_BLOCKS * size_of::<u32>())?,
            slab_rows,
            slab: Rows::new(device, slab_rows, heads.count * heads.latent)?,
            partials: Buffer::new(device, partial_bytes)?,
            slabs: Vec::new(),
            message_bytes,
        })
    }

    /// Cuts up `batch`. The grids of a decode batch depend on nothing but its `padded_rows`.
    pub fn plan(&mut self, batch: &Batch, padded_rows: usize) -> [Work; 2] {
        let mut work = <[Work; 2]>::default();
        let rows = if self.heads.count > 0 { padded_rows } else { 0 };
        let slabs = (0..rows).step_by(self.slab_rows).map(|first| {
            let slab = first..rows.min(first + self.slab_rows);
            let decode_rows = batch.is_decode().then_some(rows);
            let spans = within(&batch.spans, slab.clone());
            (slab, self.pass.plan(spans, decode_rows, &mut work[SHAPE.list]))
        });
        self.slabs = slabs.collect();
        work
    }

    pub fn store(
        &self,
        step: Current,
        down: &Rows,
        norms: &LatentNorms<Vector>,
        rope: &Rope,
        kv: &LatentKv,
        query: &Rows,
    ) -> Result<()> {
        assert!(down.width == self.heads.down_width() && 2 * rope.pairs == self.heads.rotary);
        self.store.launch(
            [step.rows, 1 + usize::from(norms.query.is_some())],
            (query.width.max(SHAPE.key_dim) / CHUNK).next_multiple_of(32),
            &[
                &step.message,
                &down.buffer,
                &(down.width / CHUNK),
                &norms.latent.0,
                &norms.query.as_ref().map(|norm| &norm.0),
                &norms.epsilon,
                &rope.angles,
                &kv.0.as_ref(),
                query,
            ],
        )
    }

    pub fn attend(
        &self,
        step: Current,
        queries: &Rows,
        (maps, rope, kv): (&LatentMaps, &Rope, &LatentKv),
        out: &Rows,
    ) -> Result<()> {
        let LatentHeads { count, latent, value, scale, .. } = self.heads;
        assert!(queries.width >= self.heads.query_width() && out.width == count * value);
        let (slab, row_chunks) = (&self.slab.buffer, queries.width / CHUNK);
        for (rows, extent) in &self.slabs {
            let skip =
                |buffer: &Buffer, row_bytes| buffer.address + (rows.start * row_bytes) as u64;
            let queries = skip(&queries.buffer, queries.width * size_of::<u16>());
            let angles = skip(&rope.angles, rope.pairs * size_of::<[f32; 2]>());

            // Warps that share a block share their reads, but first all of the GPU must be busy.
            let patches = count * latent / PATCH_OUTPUTS;
            let strips = rows.len().div_ceil(STRIP_ROWS);
            let warps = if patches * strips >= 4 * self.multiprocessors { 4 } else { 1 };
            // As many blocks as fit at once, each of which takes every so many strips.
            let grid = |across: usize, resident: usize| {
                [across, (resident * self.multiprocessors / across).clamp(1, strips)]
            };
            self.absorb.launch(
                grid(patches / warps, 16 / warps),
                32 * warps,
                &[&queries, &row_chunks, &maps.keys_transposed, slab, &count, &rows.len()],
            )?;
            self.pass.run(
                step,
                *extent,
                (&self.partials, &self.slab),
                scale,
                &[&kv.0.as_ref(), slab, &queries, &row_chunks, &angles],
            )?;
            let form = expansion(count * strips);
            let (_, parts, threads) = EXPANSIONS[form];
            self.expansions[form].launch(
                if parts == 1 { grid(count, 1) } else { [count * parts, strips] },
                threads,
                &[slab, &maps.values, out, &rows.start, &rows.len(), &self.arrivals],
            )?;
        }
        Ok(())
    }
}

/// Which of [`EXPANSIONS`] fills the GPU with so many strips of heads. Blocks that share a head all
/// read its rows, so the fewer the better.
fn expansion(strips: usize) -> usize {
    let fills = EXPANSIONS.iter().position(|&(_, parts, _)| parts * strips >= ENOUGH_BLOCKS);
    fills.unwrap_or(EXPANSIONS.len() - 1)
}

/// The parts of `spans` that lie in `rows`, each with its first row among those.
fn within(spans: &[Span], rows: Range<usize>) -> impl Iterator<Item = (usize, Span)> {
    let mut end = 0;
    spans.iter().filter_map(move |span| {
        let first = end;
        end += span.len;
        let own = first.max(rows.start)..end.min(rows.end);
        let part = Span { start: span.start + own.start - first, len: own.len(), ..*span };
        (!own.is_empty()).then(|| (own.start - rows.start, part))
    })
}
