//! A pre-norm transformer decoder, under tensor parallelism.

use anyhow::Result;
use lockstep_kernels::Backend;

use super::Source;
use super::attention::{Attention, Workspace};
use super::mlp::{self, Mlp};
use crate::weights::Slice;

pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: B::Vector,
    /// None where the embedding table serves as the head.
    head: Option<B::Matrix>,
    epsilon: f32,

    // Activations. The first three are `[rows, hidden]`.
    residual: B::Sums,
    /// A block's output. It joins the residual inside the next norm, which saves a pass.
    update: B::Sums,
    normed: B::Operand,
    attention: Workspace<B>,
    mlp_inner: B::Operand,
}

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    attention: Attention<B>,
    mlp_norm: B::Vector,
    mlp: Mlp<B>,
}

impl<B: Backend> Decoder<B> {
    /// Runs the current batch through every layer, and stores its KV in `cache`.
    pub fn forward(&mut self, ops: &mut B, cache: &mut [B::Kv]) -> Result<()> {
        let Self { residual, update, normed, epsilon, .. } = self;
        ops.embed(&self.embedding, residual)?;
        ops.all_reduce(residual)?;
        ops.turn(&mut self.attention.rope)?;
        for (index, (layer, kv)) in self.layers.iter().zip(cache).enumerate() {
            let previous = (index > 0).then_some(&*update);
            ops.add_norm(residual, previous, &layer.attention_norm, *epsilon, normed)?;
            layer.attention.forward(ops, normed, kv, &mut self.attention, update)?;
            ops.all_reduce(update)?;

            ops.add_norm(residual, Some(update), &layer.mlp_norm, *epsilon, normed)?;
            layer.mlp.forward(ops, normed, &mut self.mlp_inner, update)?;
            ops.all_reduce(update)?;
        }
        ops.add_norm(residual, Some(update), &self.final_norm, *epsilon, normed)
    }

    /// Computes the logits for one round of the batch's picks.
    pub fn logits(&self, ops: &mut B, round: usize) -> Result<()> {
        ops.logits(&self.normed, self.head.as_ref().unwrap_or(&self.embedding), round)
    }

    /// The bytes of one KV page over all layers.
    pub fn page_bytes(&self) -> usize {
        self.layers.len() * self.attention.heads.page_bytes()
    }

    pub fn new_cache(&self, ops: &mut B, pages: usize) -> Result<Vec<B::Kv>> {
        self.layers.iter().map(|_| ops.kv(self.attention.heads, pages)).collect()
    }

    pub fn load(ops: &mut B, source: Source) -> Result<Self> {
        let Source { config, weights, shard } = source;
        let attention = Workspace::new(ops, source)?;
        let norm = |ops: &mut B, name: &str| {
            ops.vector(&weights.vector(&format!("{name}.weight"), config.hidden)?)
        };
        let table = |ops: &mut B, name| {
            let rows = Slice::Rows(ops.setup().vocab_rows(shard.rank));
            ops.matrix(&[weights.matrix(name, [config.vocab, config.hidden], rows)?], None)
        };
        let layer = |index| {
            let prefix = format!("model.layers.{index}");
            Ok(Layer {
                attention_norm: norm(ops, &format!("{prefix}.input_layernorm"))?,
                attention: Attention::load(ops, source, &format!("{prefix}.self_attn"))?,
                mlp_norm: norm(ops, &format!("{prefix}.post_attention_layernorm"))?,
                mlp: Mlp::load(ops, source, &format!("{prefix}.mlp"))?,
            })
        };
        Ok(Self {
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            embedding: table(ops, "model.embed_tokens.weight")?,
            final_norm: norm(ops, "model.norm")?,
            head: (!config.tied_embeddings).then(|| table(ops, "lm_head.weight")).transpose()?,
            epsilon: config.norm_epsilon,
            residual: ops.sums(config.hidden)?,
            update: ops.sums(config.hidden)?,
            normed: ops.operand(config.hidden)?,
            attention,
            mlp_inner: ops.operand(mlp::own_units(source).len())?,
        })
    }
}
