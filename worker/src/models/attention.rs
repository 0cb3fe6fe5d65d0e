//! Grouped-query attention. Each rank holds some heads, and gives a partial sum of the output.

use anyhow::Result;
use lockstep_kernels::{Backend, HeadNorms, Heads};

use super::Source;
use crate::shard::scale;
use crate::weights::Slice;

pub struct Attention<B: Backend> {
    qkv: B::Matrix,
    norms: Option<HeadNorms<B::Vector>>,
    output: B::Matrix,
}

/// What all attention layers share.
pub struct Workspace<B: Backend> {
    pub heads: Heads,
    pub rope: B::Rope,
    qkv: B::Sums,
    attended: B::Operand,
}

impl<B: Backend> Attention<B> {
    pub fn forward(
        &self,
        ops: &mut B,
        x: &B::Operand,
        kv: &mut B::Kv,
        space: &mut Workspace<B>,
        out: &mut B::Sums,
    ) -> Result<()> {
        ops.linear(x, &self.qkv, &mut space.qkv)?; // [rows, (queries + 2 kv heads) * dim]
        ops.rotate_and_store(&mut space.qkv, self.norms.as_ref(), &space.rope, kv)?;
        ops.attend(&space.qkv, kv, &mut space.attended)?; // [rows, queries * dim]
        ops.linear(&space.attended, &self.output, out)
    }

    pub fn load(ops: &mut B, source: Source, prefix: &str) -> Result<Self> {
        let Source { config, weights, shard } = source;
        let (model, hidden, dim) = (config.attention, config.hidden, config.attention.head_dim);
        let own = shard.heads(&model);

        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        let kv = |name| (name, model.kv_heads, &own.kv);
        for (name, heads, own) in [("q", model.heads, &own.queries), kv("k"), kv("v")] {
            let (name, rows) = (format!("{prefix}.{name}_proj"), scale(own, dim));
            if model.qkv_bias {
                bias.extend(&weights.vector(&format!("{name}.bias"), heads * dim)?[rows.clone()]);
            }
            let shape = [heads * dim, hidden];
            parts.push(weights.matrix(&format!("{name}.weight"), shape, Slice::Rows(rows))?);
        }
        let qkv = ops.matrix(&parts, model.qkv_bias.then_some(&bias))?;

        let columns = Slice::Columns(scale(&own.queries, dim));
        let shape = [hidden, model.heads * dim];
        let output = weights.matrix(&format!("{prefix}.o_proj.weight"), shape, columns)?;
        // The ranks' outputs are added up, so only one of them adds the bias.
        let adds_bias = model.output_bias && shard.rank == 0;
        let bias = adds_bias.then(|| weights.vector(&format!("{prefix}.o_proj.bias"), hidden));
        let output = ops.matrix(&[output], bias.transpose()?.as_deref())?;

        let mut norm = |name| ops.vector(&weights.vector(&format!("{prefix}.{name}.weight"), dim)?);
        let epsilon = config.norm_epsilon;
        let norms = match model.head_norms {
            true => Some(HeadNorms { query: norm("q_norm")?, key: norm("k_norm")?, epsilon }),
            false => None,
        };
        Ok(Self { qkv, norms, output })
    }
}

impl<B: Backend> Workspace<B> {
    pub fn new(ops: &mut B, Source { config, shard, .. }: Source) -> Result<Self> {
        let heads = shard.heads(&config.attention).shape(config.attention.head_dim);
        ops.prepare_attention(heads)?;
        Ok(Self {
            heads,
            rope: ops.rope(&config.rope.frequencies(heads.dim), config.rope.scale)?,
            qkv: ops.sums(heads.qkv_width())?,
            attended: ops.operand(heads.query_width())?,
        })
    }
}
