//! The sizes that operations are specialised for.

use std::ops::Range;

use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::Routing;

use crate::{Dtype, Fp8};

/// The bounds that a backend sizes its buffers by, once.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The type of activations, of weights that are not FP8, and by default of the KV cache.
    pub dtype: Dtype,
    /// Whether any matrix is FP8. A device that multiplies FP8 by FP8 then has every operation that
    /// writes an operand quantise it too.
    pub fp8_weights: bool,
    /// Stores KV in this format instead, unscaled and saturating.
    pub fp8_kv: Option<Fp8>,
    pub rank: usize,
    pub ranks: usize,
    pub vocab: usize,
    /// The most rows in a step.
    pub max_rows: usize,
    /// The most sequences seated at once.
    pub max_slots: usize,
    /// The most tokens in a sequence, counting the last one sampled.
    pub max_context: usize,
}

impl Setup {
    /// The most rows whose logits exist at once. A decode step always fits in one round.
    pub fn picks_per_round(&self) -> usize {
        self.max_slots.max(64).min(self.max_rows)
    }

    /// The bytes of one KV page in one layer, where a token leaves `values` in the cache.
    pub fn page_bytes(&self, values: usize) -> usize {
        PAGE_TOKENS * values * if self.fp8_kv.is_some() { 1 } else { 2 }
    }

    /// Vocabulary rows for each rank. Equal shares let one all-gather join the logits.
    pub fn vocab_share(&self) -> usize {
        self.vocab.div_ceil(self.ranks).next_multiple_of(32)
    }

    /// The vocabulary rows that `rank` holds. The last ranks may have fewer than a share, or none.
    pub fn vocab_rows(&self, rank: usize) -> Range<usize> {
        let edge = |rank: usize| (rank * self.vocab_share()).min(self.vocab);
        edge(rank)..edge(rank + 1)
    }
}

/// The attention heads on one rank. Query head `h` reads KV head `h / group`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Zero on a rank that has no share of attention.
    pub kv: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub dim: usize,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.kv * self.group * self.dim
    }

    /// The width of a row of queries, then keys, then values.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv * self.dim
    }

    /// What a token leaves in one layer's cache.
    pub fn cached_values(&self) -> usize {
        2 * self.kv * self.dim
    }
}

/// One rank's heads of multi-head latent attention (MLA).
///
/// A token caches one latent vector and one rotary key, which all heads share. A head's plain key
/// and its value are linear maps of the latent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentHeads {
    /// Zero on a rank that has no share of attention.
    pub count: usize,
    /// The width of the compressed query, if queries are compressed.
    pub query_rank: Option<usize>,
    pub latent: usize,
    /// A query head is a plain part and then a rotary part.
    pub plain: usize,
    pub rotary: usize,
    pub value: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

impl LatentHeads {
    pub fn query_width(&self) -> usize {
        self.count * (self.plain + self.rotary)
    }

    /// The width of a row of the query (compressed, or else every head's), the latent and the key.
    pub fn down_width(&self) -> usize {
        self.query_rank.unwrap_or(self.query_width()) + self.cached_values()
    }

    pub fn cached_values(&self) -> usize {
        self.latent + self.rotary
    }
}

/// One rank's part of a mixture of experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    pub routing: Routing,
    pub hidden: usize,
    /// The experts that this rank holds a part of.
    pub own: Range<usize>,
    /// The inner units that it holds of each.
    pub width: usize,
}
