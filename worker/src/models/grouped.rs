//! Grouped-query attention. Each rank holds some of the heads.

use anyhow::Result;
use lockstep_common::model::GroupedAttention;
use lockstep_kernels::{Backend, HeadNorms, Heads, Loader};

use super::{Source, ensure_alike};
use crate::shard::{HeadShard, Layout, scale};

pub struct Grouped<L: Loader> {
    model: GroupedAttention,
    own: HeadShard,
    pub heads: Heads,
    layers: Vec<Layer<L>>,
    cache: Vec<L::Kv>,
    /// `[rows, (query heads + 2 KV heads) * dim]`
    qkv: L::Sums,
    /// `[rows, query heads * dim]`
    attended: L::Operand,
}

struct Layer<L: Loader> {
    qkv: L::Matrix,
    norms: Option<HeadNorms<L::Vector>>,
    output: L::Matrix,
}

impl<B: Backend> Grouped<B> {
    pub fn forward(
        &mut self,
        ops: &mut B,
        layer: usize,
        x: &B::Operand,
        rope: &B::Rope,
        out: &mut B::Sums,
    ) -> Result<()> {
        let (layer, kv) = (&self.layers[layer], &mut self.cache[layer]);
        ops.linear(x, &layer.qkv, &mut self.qkv)?;
        ops.rotate_and_store(&mut self.qkv, layer.norms.as_ref(), rope, kv)?;
        ops.attend(&self.qkv, kv, &mut self.attended)?;
        ops.linear(&self.attended, &layer.output, out)
    }

    pub fn allocate_cache(&mut self, ops: &mut B, pages: usize) -> Result<()> {
        self.cache.clear();
        self.cache =
            self.layers.iter().map(|_| ops.kv(self.heads, pages)).collect::<Result<_>>()?;
        Ok(())
    }
}

impl<L: Loader> Grouped<L> {
    pub fn new(ops: &mut L, layout: Layout, model: GroupedAttention) -> Result<Self> {
        let own = layout.heads(&model);
        let heads = own.shape(model.head_dim);
        ops.prepare_attention(heads)?;
        let (qkv, attended) = (ops.sums(heads.qkv_width())?, ops.operand(heads.query_width())?);
        Ok(Self { model, own, heads, layers: Vec::new(), cache: Vec::new(), qkv, attended })
    }

    pub fn load_layer(&mut self, ops: &mut L, source: Source, name: &str) -> Result<()> {
        let (Self { model, own, .. }, Source { config, weights, .. }) = (&*self, source);
        let (hidden, dim) = (config.hidden, model.head_dim);

        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        let kv = |part| (part, model.kv_heads, &own.kv);
        for (part, heads, own) in [("q", model.heads, &own.queries), kv("k"), kv("v")] {
            let (name, rows) = (format!("{name}.{part}_proj"), scale(own, dim));
            if model.qkv_bias {
                bias.extend(&weights.vector(&format!("{name}.bias"), heads * dim)?[rows.clone()]);
            }
            parts.push(source.rows(&name, [heads * dim, hidden], rows)?);
        }
        ensure_alike(name, &parts, parts[0].is_fp8())?;
        let qkv = ops.matrix(&parts, model.qkv_bias.then_some(&bias))?;

        let shape = [hidden, model.heads * dim];
        let output = source.columns(&format!("{name}.o_proj"), shape, scale(&own.queries, dim))?;
        // The ranks' outputs are added up, so only the one with the first head adds the bias.
        let adds_bias = model.output_bias && own.queries.contains(&0);
        let bias = adds_bias.then(|| weights.vector(&format!("{name}.o_proj.bias"), hidden));
        let output = ops.matrix(&[output], bias.transpose()?.as_deref())?;

        let mut norm = |part| source.norm(ops, &format!("{name}.{part}_norm"), dim);
        let norms = match model.head_norms {
            true => {
                Some(HeadNorms { query: norm("q")?, key: norm("k")?, epsilon: config.norm_epsilon })
            }
            false => None,
        };
        self.layers.push(Layer { qkv, norms, output });
        Ok(())
    }
}
