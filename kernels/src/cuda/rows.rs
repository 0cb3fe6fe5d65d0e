//! Operations that take one row at a time.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::compile::Unit;
use super::device::{Kernel, Module};
use super::matrix::Matrix;
use super::memory::{Buffer, CHUNK, Rows};
use super::{Current, Vector};
use crate::Dtype;

/// The chunks of a row that one thread of the norm can hold.
const NORM_CHUNKS: usize = 4;
const MAX_THREADS: usize = 1024;

pub fn unit(dtype: Dtype) -> Unit {
    Unit::new("rows.cu", dtype, &[("NORM_CHUNKS", NORM_CHUNKS)])
}

pub struct Rope {
    pub(super) frequencies: Buffer,
    pub(super) pairs: usize,
    pub(super) scale: f32,
    /// `[rows, pairs]` cosines and sines.
    pub(super) angles: Buffer,
}

pub struct RowKernels {
    embed: Kernel,
    add_norm: Kernel,
    quantise: Kernel,
    gather_picks: Kernel,
    turn: Kernel,
}

/// A thread for each item of a row, as far as a block goes.
fn threads(items: usize) -> usize {
    items.next_multiple_of(32).clamp(32, MAX_THREADS)
}

impl RowKernels {
    pub fn new(module: &Module) -> Result<Self> {
        Ok(Self {
            embed: module.kernel("embed")?,
            add_norm: module.kernel("add_norm")?,
            quantise: module.kernel("quantise")?,
            gather_picks: module.kernel("gather_picks")?,
            turn: module.kernel("turn")?,
        })
    }

    /// `table` holds the rows of `tokens`.
    pub fn embed(
        &self,
        step: Current,
        table: &Matrix,
        tokens: Range<usize>,
        out: &Rows,
    ) -> Result<()> {
        assert!(table.inputs == out.width && tokens.len() <= table.outputs);
        let chunks = out.width / CHUNK;
        self.embed.launch(
            [step.rows, 1],
            threads(chunks),
            &[&step.message, &table.weights, &out.buffer, &chunks, &tokens.start, &tokens.len()],
        )
    }

    pub fn add_norm(
        &self,
        step: Current,
        residual: &Rows,
        update: Option<&Rows>,
        weight: &Vector,
        epsilon: f32,
        out: &Rows,
    ) -> Result<()> {
        const WIDEST: usize = MAX_THREADS * NORM_CHUNKS * CHUNK;
        ensure!(out.width <= WIDEST, "CUDA norms rows of up to {WIDEST}, not {}", out.width);
        let (chunks, update) = (out.width / CHUNK, update.map(|update| &update.buffer));
        self.add_norm.launch(
            [step.rows, 1],
            threads(chunks),
            &[&residual.buffer, &update, &weight.0, out, &epsilon],
        )
    }

    /// Gives an operand its codes, if it has any, after a kernel that wrote only its 16-bit rows.
    pub fn quantise(&self, step: Current, x: &Rows) -> Result<()> {
        const THREADS: usize = 128;
        let chunks = if x.quantised.is_some() { x.width / CHUNK } else { 0 };
        self.quantise.launch([step.rows, chunks.div_ceil(THREADS)], THREADS, &[x])
    }

    /// Copies the rows of `picks` next to each other.
    pub fn gather(&self, step: Current, x: &Rows, picks: Range<usize>, out: &Buffer) -> Result<()> {
        let chunks = x.width / CHUNK;
        self.gather_picks.launch(
            [picks.len(), 1],
            threads(chunks),
            &[&step.message, &x.buffer, out, &chunks, &picks.start],
        )
    }

    pub fn turn(&self, step: Current, rope: &Rope) -> Result<()> {
        self.turn.launch(
            [step.rows, 1],
            threads(rope.pairs),
            &[&step.message, &rope.frequencies, &rope.angles, &rope.pairs, &rope.scale],
        )
    }
}
