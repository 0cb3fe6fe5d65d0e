//! The models, each written once for both devices.
//!
//! All are one decoder, made of these blocks:
//!
//! | Family       | Attention                         | Feed-forward                         |
//! |--------------|-----------------------------------|--------------------------------------|
//! | Llama, Qwen2 | grouped-query                     | MLP                                  |
//! | Qwen3        | grouped-query, with head norms    | MLP                                  |
//! | Qwen3-MoE    | grouped-query, with head norms    | experts                              |
//! | DeepSeek-V3  | latent                            | MLP, then shared and routed experts  |
//!
//! Every block gives a partial sum, which the decoder adds up over the ranks.

mod attention;
mod decoder;
mod feed_forward;
mod grouped;
mod latent;

use std::ops::Range;

use anyhow::{Result, ensure};
pub use decoder::Decoder;
use lockstep_common::model::ModelConfig;
use lockstep_kernels::{HostMatrix, Loader};

use crate::shard::Layout;
use crate::weights::{Slice, Weights};

/// Everything that a block needs to load its part of itself. Names are those of modules.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub config: &'a ModelConfig,
    pub weights: &'a dyn Weights,
    pub layout: Layout,
}

impl<'a> Source<'a> {
    fn rows(&self, name: &str, shape: [usize; 2], own: Range<usize>) -> Result<HostMatrix<'a>> {
        self.weights.matrix(&format!("{name}.weight"), shape, Slice::Rows(own))
    }

    fn columns(&self, name: &str, shape: [usize; 2], own: Range<usize>) -> Result<HostMatrix<'a>> {
        self.weights.matrix(&format!("{name}.weight"), shape, Slice::Columns(own))
    }

    fn norm<L: Loader>(&self, ops: &mut L, name: &str, width: usize) -> Result<L::Vector> {
        ops.vector(&self.weights.vector(&format!("{name}.weight"), width)?)
    }
}

/// A checkpoint may leave some modules out of its quantisation, but not part of a fused product.
fn ensure_alike<'a>(
    name: &str,
    parts: impl IntoIterator<Item = &'a HostMatrix<'a>>,
    fp8: bool,
) -> Result<()> {
    let alike = parts.into_iter().all(|part| part.is_fp8() == fp8);
    ensure!(alike, "{name} mixes FP8 and 16-bit weights in a way that is not supported");
    Ok(())
}
