//! The half of a device that a model meets while it loads.

use anyhow::Result;

use crate::{Heads, HostMatrix, LatentHeads, Mixture, Setup};

/// RMS norms over each query and key head, applied before the rotation.
pub struct HeadNorms<V> {
    pub query: V,
    pub key: V,
    pub epsilon: f32,
}

/// RMS norms over MLA's compressed query and its latent.
pub struct LatentNorms<V> {
    pub query: Option<V>,
    pub latent: V,
    pub epsilon: f32,
}

/// `down · (silu(gate · x) * (up · x))`.
pub struct Expert<'a> {
    pub gate: HostMatrix<'a>,
    pub up: HostMatrix<'a>,
    pub down: HostMatrix<'a>,
}

/// Takes weights into a device's own layouts, and makes every buffer that a step will use.
///
/// Matrices that are handed over together are all FP8 or all 16-bit, a router apart. A method that
/// is given a shape which the device cannot serve says why.
pub trait Loader: Sized {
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
    type LatentKv;
    /// One layer's maps from the latent to each head's key and value.
    type LatentMaps;
    /// Scratch memory that all MLA layers share.
    type LatentSpace;
    /// One layer's router and experts.
    type Experts;
    /// Scratch memory that all mixtures share.
    type ExpertSpace;

    fn setup(&self) -> &Setup;

    /// Stacks `parts`, which have the same number of columns, into one matrix.
    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<Self::Matrix>;
    /// Joins the two halves of a gated unit, for `Backend::gated_linear`.
    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<Self::Matrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    fn operand(&mut self, width: usize) -> Result<Self::Operand>;
    fn sums(&mut self, width: usize) -> Result<Self::Sums>;
    /// Pair `i` of a head, elements `i` and `i + dim / 2`, turns by `position * frequencies[i]`
    /// (a product in f32, as in transformers) and is multiplied by `scale`.
    fn rope(&mut self, frequencies: &[f32], scale: f32) -> Result<Self::Rope>;
    fn prepare_attention(&mut self, heads: Heads) -> Result<()>;

    fn latent_space(&mut self, heads: LatentHeads) -> Result<Self::LatentSpace>;
    /// `maps` is `[heads * (plain + value), latent]`. They are kept in 16 bits even if they come in
    /// FP8, since absorbing multiplies by their transpose, across the blocks of their scales.
    fn latent_maps(&mut self, heads: LatentHeads, maps: &HostMatrix) -> Result<Self::LatentMaps>;

    fn expert_space(&mut self, mixture: &Mixture) -> Result<Self::ExpertSpace>;
    /// `router` is `[all experts, hidden]` in 16 bits, and its logits are kept in f32. `bias` has
    /// an entry for every expert. `own` has this rank's.
    fn experts(
        &mut self,
        mixture: &Mixture,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<Self::Experts>;
}
