//! The two kinds of attention, and their fields in config.json.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Rope;
use super::file::{Family, check_size};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Attention {
    Grouped(GroupedAttention),
    Latent(LatentAttention),
}

/// `heads / kv_heads` query heads share each KV head.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupedAttention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each query and key head is normed before its rotation.
    pub head_norms: bool,
}

/// DeepSeek's MLA: all heads' keys and values are made from one short latent for each token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LatentAttention {
    pub heads: usize,
    /// Queries go through a bottleneck of this width, if there is one.
    pub query_rank: Option<usize>,
    pub latent: usize,
    /// The parts of a query or key head without and with positions.
    pub plain: usize,
    pub rotary: usize,
    pub value: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

#[derive(Deserialize)]
pub(super) struct GroupedFields {
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    attention_bias: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct LatentFields {
    num_attention_heads: usize,
    /// Null means no bottleneck, but leaving it out means DeepSeek-V3's.
    #[serde(default = "usual_query_rank")]
    q_lora_rank: Option<usize>,
    kv_lora_rank: usize,
    qk_nope_head_dim: usize,
    qk_rope_head_dim: usize,
    v_head_dim: usize,
    attention_bias: Option<bool>,
    rope_interleave: Option<bool>,
}

fn usual_query_rank() -> Option<usize> {
    Some(1536)
}

impl GroupedFields {
    pub fn interpret(self, family: Family, hidden: usize) -> Result<GroupedAttention> {
        let heads = check_size("num_attention_heads", self.num_attention_heads, 1)?;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        );
        let default_dim = if family == Family::Qwen3 { 128 } else { hidden / heads };
        let bias = family != Family::Qwen2 && self.attention_bias == Some(true);
        Ok(GroupedAttention {
            heads,
            kv_heads,
            head_dim: check_size("head_dim", self.head_dim.unwrap_or(default_dim), 32)?,
            qkv_bias: bias || family == Family::Qwen2,
            output_bias: bias,
            head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe),
        })
    }
}

impl LatentFields {
    pub fn interpret(self, rope: &Rope, unit: usize) -> Result<LatentAttention> {
        ensure!(self.attention_bias != Some(true), "attention_bias is not supported with MLA");
        ensure!(self.rope_interleave != Some(false), "rope_interleave: false is not supported");
        let size = |name, size| check_size(name, size, unit.max(32));
        let plain = size("qk_nope_head_dim", self.qk_nope_head_dim)?;
        let rotary = size("qk_rope_head_dim", self.qk_rope_head_dim)?;
        Ok(LatentAttention {
            heads: check_size("num_attention_heads", self.num_attention_heads, 1)?,
            query_rank: self
                .q_lora_rank
                .map(|rank| check_size("q_lora_rank", rank, unit))
                .transpose()?,
            latent: size("kv_lora_rank", self.kv_lora_rank)?,
            plain,
            rotary,
            value: size("v_head_dim", self.v_head_dim)?,
            scale: rope.score_gain / ((plain + rotary) as f32).sqrt(),
        })
    }
}
