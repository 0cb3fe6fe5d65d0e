//! Multi-head latent attention. Each rank holds some of the heads, and every token's whole latent.

use std::ops::Range;

use anyhow::Result;
use lockstep_common::model::LatentAttention;
use lockstep_kernels::{Backend, LatentHeads, LatentNorms, Loader};

use super::{Source, ensure_alike};
use crate::shard::{Layout, scale};

/// The two inner norms do not follow `rms_norm_eps`.
const EPSILON: f32 = 1e-6;

pub struct Latent<L: Loader> {
    all_heads: usize,
    own: Range<usize>,
    pub heads: LatentHeads,
    layers: Vec<Layer<L>>,
    cache: Vec<L::LatentKv>,
    /// `[rows, query + latent + rotary]`
    down: L::Sums,
    /// `[rows, query rank]`
    compressed_query: L::Operand,
    /// `[rows, heads * (plain + rotary)]`
    queries: L::Sums,
    space: L::LatentSpace,
    /// `[rows, heads * value]`
    attended: L::Operand,
}

struct Layer<L: Loader> {
    down: L::Matrix,
    norms: LatentNorms<L::Vector>,
    /// None where `down` gives the queries themselves.
    query_up: Option<L::Matrix>,
    maps: L::LatentMaps,
    output: L::Matrix,
}

impl<B: Backend> Latent<B> {
    pub fn forward(
        &mut self,
        ops: &mut B,
        layer: usize,
        x: &B::Operand,
        rope: &B::Rope,
        out: &mut B::Sums,
    ) -> Result<()> {
        let (layer, kv) = (&self.layers[layer], &mut self.cache[layer]);
        ops.linear(x, &layer.down, &mut self.down)?;
        ops.store_latent(&self.down, &layer.norms, rope, kv, &mut self.compressed_query)?;
        let mut queries = &self.down;
        if let Some(query_up) = &layer.query_up {
            ops.linear(&self.compressed_query, query_up, &mut self.queries)?;
            queries = &self.queries;
        }
        ops.attend_latent(queries, &layer.maps, rope, kv, &mut self.space, &mut self.attended)?;
        ops.linear(&self.attended, &layer.output, out)
    }

    pub fn allocate_cache(&mut self, ops: &mut B, pages: usize) -> Result<()> {
        self.cache.clear();
        self.cache =
            self.layers.iter().map(|_| ops.latent_kv(self.heads, pages)).collect::<Result<_>>()?;
        Ok(())
    }
}

impl<L: Loader> Latent<L> {
    pub fn new(ops: &mut L, layout: Layout, model: LatentAttention) -> Result<Self> {
        let LatentAttention { heads: all_heads, query_rank, latent, plain, rotary, value, scale } =
            model;
        let own = layout.attention_units(all_heads, value);
        let heads =
            LatentHeads { count: own.len(), query_rank, latent, plain, rotary, value, scale };
        Ok(Self {
            all_heads,
            own,
            heads,
            layers: Vec::new(),
            cache: Vec::new(),
            down: ops.sums(heads.down_width())?,
            compressed_query: ops.operand(query_rank.unwrap_or(0))?,
            queries: ops.sums(query_rank.map_or(0, |_| heads.query_width()))?,
            space: ops.latent_space(heads)?,
            attended: ops.operand(heads.count * value)?,
        })
    }

    pub fn load_layer(&mut self, ops: &mut L, source: Source, name: &str) -> Result<()> {
        let LatentHeads { query_rank, latent, plain, rotary, value, .. } = self.heads;
        let (hidden, part) = (source.config.hidden, |part: &str| format!("{name}.{part}"));
        let whole = |name, rows| source.rows(&part(name), [rows, hidden], 0..rows);
        let own_heads = |name, head: usize, inputs| {
            source.rows(&part(name), [self.all_heads * head, inputs], scale(&self.own, head))
        };

        let (query_down, query_norm, query_up) = match query_rank {
            None => (own_heads("q_proj", plain + rotary, hidden)?, None, None),
            Some(rank) => (
                whole("q_a_proj", rank)?,
                Some(source.norm(ops, &part("q_a_layernorm"), rank)?),
                Some(ops.matrix(&[own_heads("q_b_proj", plain + rotary, rank)?], None)?),
            ),
        };
        let down = [query_down, whole("kv_a_proj_with_mqa", latent + rotary)?];
        ensure_alike(name, &down, down[0].is_fp8())?;
        let latent_norm = source.norm(ops, &part("kv_a_layernorm"), latent)?;
        let shape = [hidden, self.all_heads * value];
        let output = source.columns(&part("o_proj"), shape, scale(&self.own, value))?;
        let layer = Layer {
            down: ops.matrix(&down, None)?,
            norms: LatentNorms { query: query_norm, latent: latent_norm, epsilon: EPSILON },
            query_up,
            maps: ops.latent_maps(self.heads, &own_heads("kv_b_proj", plain + value, latent)?)?,
            output: ops.matrix(&[output], None)?,
        };
        self.layers.push(layer);
        Ok(())
    }
}
