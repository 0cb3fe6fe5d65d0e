//! The interface between a model and a device.

use std::sync::Arc;

use anyhow::Result;
use lockstep_common::ids::{PageId, Token};
use lockstep_common::sampling::{Choice, Sampling};

use crate::{Batch, HeadNorms, Heads, LatentHeads, LatentNorms, Loader, Steer};

/// Makes a rank's collectives fail instead of waiting for a peer that is gone, until it next
/// offers to join a group. It may be called from any thread, at any time, and does not block.
pub type Interrupt = Arc<dyn Fn() + Send + Sync>;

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
pub trait Backend: Loader {
    type Pending: Pending;

    /// The bytes left for KV pages, now that everything else is allocated.
    fn spare_bytes(&mut self) -> Result<usize>;
    fn kv(&mut self, heads: Heads, pages: usize) -> Result<Self::Kv>;
    fn latent_kv(&mut self, heads: LatentHeads, pages: usize) -> Result<Self::LatentKv>;

    // Forming a group, once in each epoch.

    fn interrupt(&self) -> Interrupt;
    /// Leaves the present group and drops its unfinished steps, even a half-launched one. Returns
    /// what peers need to form the next group with this rank.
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
    /// Steers some of the batch's picks, which are listed in order. It comes before every
    /// [`Stage::Sample`], even if there are none.
    fn steer(&mut self, steers: Vec<Steer>) -> Result<()>;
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
    /// [`Backend::all_reduce`] on `update`, then [`Backend::add_norm`]. `update` is used up.
    fn reduce_add_norm(
        &mut self,
        residual: &mut Self::Sums,
        update: &mut Self::Sums,
        weight: &Self::Vector,
        epsilon: f32,
        out: &mut Self::Operand,
    ) -> Result<()> {
        self.all_reduce(update)?;
        self.add_norm(residual, Some(update), weight, epsilon, out)
    }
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
    /// Routes each row, and writes the weighted sum of what this rank holds of its experts to
    /// `out`, or adds it. A row's experts are added in the order in which they were chosen.
    fn mix_experts(
        &mut self,
        x: &Self::Operand,
        experts: &Self::Experts,
        space: &mut Self::ExpertSpace,
        add: bool,
        out: &mut Self::Sums,
    ) -> Result<()>;
    /// Replaces `x` on every rank by its sum over the ranks.
    fn all_reduce(&mut self, x: &mut Self::Sums) -> Result<()>;
    /// Computes the logits of one round of picks from this rank's vocabulary rows, and gathers the
    /// rest from its peers.
    fn logits(&mut self, x: &Self::Operand, head: &Self::Matrix, round: usize) -> Result<()>;
    /// Makes the choices of the round whose logits were just computed.
    fn choose(&mut self, round: usize) -> Result<()>;

    // Attention. It acts on this rank's own rows, which are all of them unless `Batch::own` says
    // otherwise. It must then stand between `narrow` and `widen`.

    /// Copies the own rows of `x` to the top of `out`. Until `widen`, operations see only those.
    fn narrow(&mut self, x: &Self::Operand, out: &mut Self::Operand) -> Result<()>;
    /// Puts the own rows back in their places in `out`, with zeros in all other rows.
    fn widen(&mut self, x: &Self::Sums, out: &mut Self::Sums) -> Result<()>;
    /// Works out the angles for the positions of this rank's own rows, once for all layers.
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
    /// Takes rows of [`LatentHeads::down_width`]. Norms the compressed query, if there is one, into
    /// `query`; norms the latent, rotates the key, and stores both. In MLA, pair `i` of a rotary
    /// part is its elements `2i` and `2i + 1`.
    fn store_latent(
        &mut self,
        down: &Self::Sums,
        norms: &LatentNorms<Self::Vector>,
        rope: &Self::Rope,
        kv: &mut Self::LatentKv,
        query: &mut Self::Operand,
    ) -> Result<()>;
    /// Rotates the query heads that the rows of `queries` start with, and attends causally. Whether
    /// `maps` are absorbed into queries and outputs or expand the latents is the device's choice.
    fn attend_latent(
        &mut self,
        queries: &Self::Sums,
        maps: &Self::LatentMaps,
        rope: &Self::Rope,
        kv: &Self::LatentKv,
        space: &mut Self::LatentSpace,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Waits for the device and copies the batch's rows of `x` out. For checks, never for serving.
    fn read(&mut self, x: &Self::Sums) -> Result<Vec<f32>>;
}
