//! The models, each written once for both devices.
//!
//! Llama, Qwen2 and Qwen3 are one decoder. They differ only in attention's biases and head norms.

mod attention;
mod decoder;
mod mlp;

pub use decoder::Decoder;
use lockstep_common::model::ModelConfig;

use crate::shard::Shard;
use crate::weights::Weights;

/// Everything that a block needs to load its part of itself.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub config: &'a ModelConfig,
    pub weights: &'a dyn Weights,
    pub shard: Shard,
}
