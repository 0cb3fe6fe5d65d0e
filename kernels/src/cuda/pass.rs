//! A pass of attention: one kernel that works off pieces, and one that merges those of split tiles.
//!
//! Every kind of attention is launched this way. kernels/pieces.cuh is the other side.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::Current;
use super::compile::Unit;
use super::device::{Argument, ByValue, Kernel, Module};
use super::memory::{Buffer, CHUNK, Operand, Rows};
use super::tiling::{Merge, Piece, Tiling, Work};
use crate::{Fp8, Setup, Span};

const MERGE_THREADS: usize = 256;
/// Buffers are sized without a GPU at hand, so for one that is larger than any so far.
const MOST_MULTIPROCESSORS: usize = 160;
const MOST_SHARED_BYTES: usize = 228 << 10;

/// A source file that knows pages for heads of `dim` numbers.
pub fn paged_unit(
    file: &'static str,
    setup: &Setup,
    dim: usize,
    defines: &[(&'static str, usize)],
) -> Unit {
    let mantissa = match setup.fp8_kv {
        None => 0,
        Some(Fp8::E4m3) => 3,
        Some(Fp8::E5m2) => 2,
    };
    Unit::new(file, setup.dtype, &[&[("DIM", dim), ("KV_MANTISSA", mantissa)], defines].concat())
}

/// The build of a block.
#[derive(Clone, Copy)]
pub struct Shape {
    pub file: &'static str,
    /// Which of the message's lists of work it reads.
    pub list: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub threads: usize,
    pub tile_queries: usize,
    pub round_keys: usize,
    pub min_keys: usize,
    /// Shared memory has so many buffers of a round's keys or values, and then the other bytes.
    pub slots: usize,
    pub other_bytes: usize,
}

impl Shape {
    pub fn unit(&self, setup: &Setup) -> Unit {
        let defines = [
            ("SHAPE", self.list),
            ("VALUE_DIM", self.value_dim),
            ("TILE_QUERIES", self.tile_queries),
            ("ROUND_KEYS", self.round_keys),
            ("SLOTS", self.slots),
            ("MERGE_THREADS", MERGE_THREADS),
        ];
        paged_unit(self.file, setup, self.key_dim, &defines)
    }

    /// Room for the pieces that wait for their merge, in any batch.
    pub fn partial_bytes(&self) -> usize {
        2 * self.most_blocks() * self.tile_queries * (self.value_dim + 2 * CHUNK) * size_of::<u16>()
    }

    /// The most that so many queries for a KV head, cut in so many `parts`, add to a message.
    pub fn message_bytes(&self, setup: &Setup, queries: usize, parts: usize) -> usize {
        let breaks = parts * self.most_blocks();
        let tiles = queries / self.tile_queries + setup.max_slots + parts;
        (tiles + breaks) * size_of::<Piece>() + 2 * breaks * size_of::<Merge>()
    }

    fn shared_bytes(&self) -> usize {
        self.slots * self.round_keys * self.key_dim * size_of::<u16>() + self.other_bytes
    }

    fn most_blocks(&self) -> usize {
        MOST_MULTIPROCESSORS * (MOST_SHARED_BYTES / self.shared_bytes())
    }
}

/// The stretches of a list of work that one launch covers: the pieces, then the merges.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    firsts: [usize; 2],
    counts: [usize; 2],
}

pub struct Pass {
    shape: Shape,
    kv_heads: usize,
    tiling: Tiling,
    attend: Kernel,
    merge: Kernel,
}

impl Pass {
    pub fn new(module: &Module, shape: Shape, kv_heads: usize, group: usize) -> Result<Self> {
        let Shape { tile_queries, round_keys, min_keys, threads, .. } = shape;
        let attend = module.kernel("attend")?.with_shared_memory(shape.shared_bytes())?;
        let lanes = (attend.resident_blocks(threads)?.min(shape.most_blocks()) / kv_heads).max(1);
        let tiling = Tiling { group, tile_queries, round_keys, min_keys, lanes };
        Ok(Self { shape, kv_heads, tiling, attend, merge: module.kernel("merge")? })
    }

    /// Adds the work of `spans`, each with its first row. For a decode batch, which must be alone
    /// in the list, the extent depends on nothing but the rows that it is padded to.
    pub fn plan(
        &self,
        spans: impl Iterator<Item = (usize, Span)>,
        decode_rows: Option<usize>,
        list: &mut Work,
    ) -> Extent {
        let Tiling { group, tile_queries, .. } = self.tiling;
        let (work, firsts) = (self.tiling.cut(spans), [list.pieces.len(), list.merges.len()]);
        let counts = match decode_rows {
            Some(rows) => self.tiling.bounds(rows * group.div_ceil(tile_queries)),
            None => [work.pieces.len(), work.merges.len()],
        };
        list.pieces.extend(work.pieces);
        list.merges.extend(work.merges);
        Extent { firsts, counts }
    }

    /// `scale` multiplies the scores, and `inputs` are the kernel's arguments after it.
    pub fn run(
        &self,
        step: Current,
        Extent { firsts, counts }: Extent,
        (partials, out): (&Buffer, &Rows),
        scale: f32,
        inputs: &[&dyn Argument],
    ) -> Result<()> {
        let Shape { threads, tile_queries, value_dim, .. } = self.shape;
        let record = ByValue(Record {
            addresses: [step.message, partials.address],
            out: out.record,
            sizes: [firsts[0], firsts[1], self.kv_heads, self.tiling.group].map(|size| size as u32),
        });
        let scale = scale * std::f32::consts::LOG2_E;
        let [pieces, merges] = counts.map(|count| count * self.kv_heads);
        self.attend.launch(
            [pieces, 1],
            threads,
            &[&[&record as _, &scale as _], inputs].concat(),
        )?;
        // A merge has two pieces or more, and so a thread for each chunk of its tile.
        let depth = (tile_queries * value_dim / CHUNK).div_ceil(2 * MERGE_THREADS);
        self.merge.launch([merges, depth], MERGE_THREADS, &[&record])
    }
}

/// The `Pass` of kernels/pieces.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    addresses: [u64; 2],
    out: Operand,
    sizes: [u32; 4],
}
