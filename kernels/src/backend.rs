//! The interface between a model and a device.

use std::ops::Range;

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::{Choice, Sampling};

use crate::{Batch, Dtype, HostMatrix};

/// The bounds that a backend sizes its buffers by, once.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The type of the weights and of the KV cache.
    pub dtype: Dtype,
    pub rank: usize,
    pub ranks: usize,
    pub vocab: usize,
    /// The most rows in a step.
    pub max_rows: usize,
    /// The most sequences seated at once.
    pub max_slots: usize,
    /// The most tokens in a sequence, counting the last one sampled.
    pub max_context: usize,
}

impl Setup {
    /// The most rows whose logits exist at once. A decode step always fits in one round.
    pub fn picks_per_round(&self) -> usize {
        self.max_slots.max(64).min(self.max_rows)
    }

    /// Vocabulary rows for each rank. Equal shares let one all-gather join the logits.
    pub fn vocab_share(&self) -> usize {
        self.vocab.div_ceil(self.ranks).next_multiple_of(32)
    }

    /// The vocabulary rows that `rank` holds. The last ranks may have fewer than a share, or none.
    pub fn vocab_rows(&self, rank: usize) -> Range<usize> {
        let edge = |rank: usize| (rank * self.vocab_share()).min(self.vocab);
        edge(rank)..edge(rank + 1)
    }
}

/// The attention heads on one rank. Query head `h` reads KV head `h / group`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Zero on a rank that has no share of attention.
    pub kv: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub dim: usize,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.kv * self.group * self.dim
    }

    /// The width of a row of queries, then keys, then values.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv * self.dim
    }

    /// The bytes of one KV page in one layer.
    pub fn page_bytes(&self) -> usize {
        2 * self.kv * self.dim * PAGE_TOKENS * size_of::<u16>()
    }
}

/// RMS norms over each query and key head, applied before the rotation.
pub struct HeadNorms<V> {
    pub query: V,
    pub key: V,
    pub epsilon: f32,
}

/// The parts of a step that can be recorded and replayed. The host can work between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    Forward,
    Sample,
}

/// A step that was handed to the device. Another thread waits for it while the next is launched.
pub trait Pending: Send + 'static {
    /// Blocks until the step is done, and returns a choice for each of its picks.
    fn wait(self) -> Result<Vec<Choice>>;
}

/// One rank's device.
///
/// Operations act on the rows of the current batch, write into buffers that were made at start-up,
/// and never wait for the device. Any width may be zero, since a rank's shard may be empty: a
/// product over no columns is zero.
///
/// The backend keeps each slot's tokens and page table. A token that one step samples is read by
/// the next without passing through the host.
pub trait Backend: Sized {
    /// Weights `[outputs, inputs]`, in whatever layout the device multiplies fastest.
    type Matrix;
    /// Weights `[width]`.
    type Vector;
    /// Activations `[rows, width]` that feed a product.
    type Operand;
    /// Activations `[rows, width]` that a product writes and ranks add up.
    type Sums;
    /// Rotary frequencies, and the angles of the current batch.
    type Rope;
    /// One layer's KV pages.
    type Kv;
    type Pending: Pending;

    fn setup(&self) -> &Setup;

    // Loading.

    /// Stacks `parts`, which have the same number of columns, into one matrix.
    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<Self::Matrix>;
    /// Joins the two halves of a gated unit, for [`Backend::gated_linear`].
    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<Self::Matrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    fn operand(&mut self, width: usize) -> Result<Self::Operand>;
    fn sums(&mut self, width: usize) -> Result<Self::Sums>;
    /// Pair `i` of a head, elements `i` and `i + dim / 2`, turns by `position * frequencies[i]`
    /// (a product in f32, as in transformers) and is multiplied by `scale`.
    fn rope(&mut self, frequencies: &[f32], scale: f32) -> Result<Self::Rope>;
    /// Readies attention for these heads, or says why the device cannot serve them.
    fn prepare_attention(&mut self, heads: Heads) -> Result<()>;
    /// The bytes left for KV pages, now that everything else is allocated.
    fn spare_bytes(&mut self) -> Result<usize>;
    fn kv(&mut self, heads: Heads, pages: usize) -> Result<Self::Kv>;

    // Forming a group, once in each epoch.

    /// Leaves the present group, and returns what peers need to form the next one with this rank.
    fn offer(&mut self) -> Result<Vec<u8>>;
    /// Forms the group from every rank's offer. Recorded stages are dropped.
    fn join(&mut self, offers: &[Vec<u8>]) -> Result<()>;

    // A step. These take effect in order with the operations, even while earlier steps still run.

    /// Seats a sequence. Its first `prompt_len` tokens are the prompt.
    fn admit(
        &mut self,
        slot: usize,
        tokens: &[Token],
        prompt_len: usize,
        sampling: Sampling,
    ) -> Result<()>;
    /// Sets a slot's page table from entry `first` on. Pages may hold anything at all before
    /// their first token is stored, and that never shows in a result.
    fn map_pages(&mut self, slot: usize, first: usize, pages: &[PageId]) -> Result<()>;
    /// Makes `batch`, which has at least one row, the current one.
    fn begin(&mut self, batch: Batch) -> Result<()>;
    /// Runs `operations`, or replays a recording of them. For a given stage and a batch that
    /// [`Batch::is_decode`], they must always be the same operations on the same buffers.
    fn stage(
        &mut self,
        stage: Stage,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()>;
    /// Ends the step.
    fn submit(&mut self) -> Result<Self::Pending>;

    // Operations.

    /// Looks up each row's token in this rank's vocabulary rows; other tokens give zeros.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Sums) -> Result<()>;
    /// `residual += update`, then `out = rms_norm(residual) * weight`.
    fn add_norm(
        &mut self,
        residual: &mut Self::Sums,
        update: Option<&Self::Sums>,
        weight: &Self::Vector,
        epsilon: f32,
        out: &mut Self::Operand,
    ) -> Result<()>;
    /// `out = x · weightsᵀ + bias`.
    fn linear(
        &mut self,
        x: &Self::Operand,
        weights: &Self::Matrix,
        out: &mut Self::Sums,
    ) -> Result<()>;
    /// `out = silu(x · gateᵀ) * (x · upᵀ)`.
    fn gated_linear(
        &mut self,
        x: &Self::Operand,
        weights: &Self::Matrix,
        out: &mut Self::Operand,
    ) -> Result<()>;
    /// Works out the angles for the batch's positions, once for all layers.
    fn turn(&mut self, rope: &mut Self::Rope) -> Result<()>;
    /// Norms and rotates queries and keys, leaves the queries in `qkv`, and stores keys and values.
    fn rotate_and_store(
        &mut self,
        qkv: &mut Self::Sums,
        norms: Option<&HeadNorms<Self::Vector>>,
        rope: &Self::Rope,
        kv: &mut Self::Kv,
    ) -> Result<()>;
    /// Causal attention of the queries in `qkv` over each row's own sequence, scaled by `dim^-½`.
    fn attend(&mut self, qkv: &Self::Sums, kv: &Self::Kv, out: &mut Self::Operand) -> Result<()>;
    /// Replaces `x` on every rank by its sum over the ranks.
    fn all_reduce(&mut self, x: &mut Self::Sums) -> Result<()>;
    /// Computes the logits of one round of picks from this rank's vocabulary rows, and gathers the
    /// rest from its peers.
    fn logits(&mut self, x: &Self::Operand, head: &Self::Matrix, round: usize) -> Result<()>;
    /// Makes the choices of the round whose logits were just computed.
    fn choose(&mut self, round: usize) -> Result<()>;

    /// Waits for the device and copies the batch's rows of `x` out. For checks, never for serving.
    fn read(&mut self, x: &Self::Sums) -> Result<Vec<f32>>;
}
