//! A pre-norm transformer decoder, under tensor parallelism.

use anyhow::Result;
use lockstep_kernels::{Backend, Loader};

use super::attention::Attention;
use super::feed_forward::FeedForward;
use super::{Source, ensure_alike};

pub struct Decoder<L: Loader> {
    embedding: L::Matrix,
    /// Two for each layer, before attention and before the feed-forward block, and a last one.
    norms: Vec<L::Vector>,
    epsilon: f32,
    pub attention: Attention<L>,
    feed_forward: FeedForward<L>,
    /// None where the embedding table serves as the head.
    head: Option<L::Matrix>,

    // Activations, `[rows, hidden]`.
    residual: L::Sums,
    /// A block's partial sum. It joins the residual inside the next norm, which saves a pass.
    update: L::Sums,
    normed: L::Operand,
}

impl<B: Backend> Decoder<B> {
    /// Runs the current batch through every layer.
    pub fn forward(&mut self, ops: &mut B) -> Result<()> {
        let Self { residual, update, normed, epsilon, .. } = self;
        ops.embed(&self.embedding, residual)?;
        ops.all_reduce(residual)?;
        self.attention.begin(ops)?;
        ops.add_norm(residual, None, &self.norms[0], *epsilon, normed)?;
        for (layer, [middle_norm, next_norm]) in self.norms[1..].as_chunks().0.iter().enumerate() {
            self.attention.forward(ops, layer, normed, update)?;
            ops.reduce_add_norm(residual, update, middle_norm, *epsilon, normed)?;
            self.feed_forward.forward(ops, layer, normed, update)?;
            ops.reduce_add_norm(residual, update, next_norm, *epsilon, normed)?;
        }
        Ok(())
    }

    /// Computes the logits for one round of the batch's picks.
    pub fn logits(&self, ops: &mut B, round: usize) -> Result<()> {
        ops.logits(&self.normed, self.head.as_ref().unwrap_or(&self.embedding), round)
    }
}

impl<L: Loader> Decoder<L> {
    /// Tells `progress` how many layers are in.
    pub fn load(ops: &mut L, source: Source, mut progress: impl FnMut(usize)) -> Result<Self> {
        let Source { config, layout, .. } = source;
        let mut attention = Attention::new(ops, source)?;
        let mut feed_forward = FeedForward::new(ops, source)?;
        let mut norms = Vec::new();
        for layer in 0..config.layers {
            let name = |part| format!("model.layers.{layer}.{part}");
            norms.push(source.norm(ops, &name("input_layernorm"), config.hidden)?);
            attention.load_layer(ops, source, &name("self_attn"))?;
            norms.push(source.norm(ops, &name("post_attention_layernorm"), config.hidden)?);
            feed_forward.load_layer(ops, source, &name("mlp"))?;
            progress(layer + 1);
        }
        norms.push(source.norm(ops, "model.norm", config.hidden)?);
        let table = |ops: &mut L, name| {
            let own = ops.setup().vocab_rows(layout.world.rank);
            let table = [source.rows(name, [config.vocab, config.hidden], own)?];
            ensure_alike(name, &table, false)?;
            ops.matrix(&table, None)
        };
        Ok(Self {
            embedding: table(ops, "model.embed_tokens")?,
            head: (!config.tied_embeddings).then(|| table(ops, "lm_head")).transpose()?,
            norms,
            epsilon: config.norm_epsilon,
            attention,
            feed_forward,
            residual: ops.sums(config.hidden)?,
            update: ops.sums(config.hidden)?,
            normed: ops.operand(config.hidden)?,
        })
    }

    /// The bytes of one KV page over all layers.
    pub fn page_bytes(&self, ops: &L) -> usize {
        self.norms.len() / 2 * ops.setup().page_bytes(self.attention.cached_values())
    }
}
