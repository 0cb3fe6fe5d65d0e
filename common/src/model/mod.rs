//! A model's shape, read from config.json as any release of transformers writes it.
//!
//! A setting that would change the model's arithmetic, and that Lockstep does not implement, is
//! refused here, before anything is loaded.

mod attention;
mod experts;
mod file;
mod rope;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::attention::{Attention, GroupedAttention, LatentAttention};
pub use self::experts::{Experts, Routing, Scoring};
pub use self::rope::Rope;
use crate::files::ModelFiles;
use crate::ids::Token;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    pub architecture: String,
    pub model_type: String,
    pub vocab: usize,
    pub hidden: usize,
    pub layers: usize,
    pub attention: Attention,
    /// The inner width of the layers that have no experts.
    pub mlp_width: usize,
    pub experts: Option<Experts>,
    /// Whether projections are e4m3, with a scale for each block of 128 by 128.
    pub fp8: bool,
    /// Whether config.json calls the weights f16. Where there are weights, they decide.
    pub f16: bool,
    pub norm_epsilon: f32,
    pub rope: Rope,
    /// Whether the embedding table is also the output head.
    pub tied_embeddings: bool,
    /// The most tokens that the model was made for.
    pub max_context: usize,
    /// config.json's own. generation_config.json and the tokenizer may name more.
    pub eos_tokens: Vec<Token>,
}

/// A field that holds one token id or a list of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
pub enum TokenIds {
    One(Token),
    Many(Vec<Token>),
}

impl TokenIds {
    pub fn into_vec(self) -> Vec<Token> {
        match self {
            Self::One(token) => vec![token],
            Self::Many(tokens) => tokens,
        }
    }
}

impl ModelConfig {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let name = "config.json";
        file::interpret(files.json(name)?).with_context(|| files.path(name).display().to_string())
    }

    /// The context to serve, given the one that was asked for.
    pub fn context(&self, wanted: Option<usize>) -> Result<usize> {
        let context = wanted.unwrap_or(self.max_context);
        ensure!(
            context <= self.max_context,
            "--context-length {context} is beyond the model's {} tokens",
            self.max_context
        );
        Ok(context)
    }
}
