//! Attention of either kind, for all rows or, when it is data-parallel, for this group's.

use anyhow::Result;
use lockstep_common::model::Attention as Kind;
use lockstep_kernels::{Backend, Loader};

use super::Source;
use super::grouped::Grouped;
use super::latent::Latent;

/// Every layer's attention, with its KV cache.
pub struct Attention<L: Loader> {
    layers: Layers<L>,
    rope: L::Rope,
    /// The input and the output of this group's rows, if there are several groups.
    own_rows: Option<(L::Operand, L::Sums)>,
}

enum Layers<L: Loader> {
    Grouped(Grouped<L>),
    Latent(Latent<L>),
}

impl<B: Backend> Attention<B> {
    pub fn begin(&mut self, ops: &mut B) -> Result<()> {
        ops.turn(&mut self.rope)
    }

    /// Other groups' rows come out as zeros, so the all-reduce that follows also gathers the groups.
    pub fn forward(
        &mut self,
        ops: &mut B,
        layer: usize,
        x: &B::Operand,
        out: &mut B::Sums,
    ) -> Result<()> {
        let mut attend = |ops: &mut B, x: &B::Operand, out: &mut B::Sums| match &mut self.layers {
            Layers::Grouped(layers) => layers.forward(ops, layer, x, &self.rope, out),
            Layers::Latent(layers) => layers.forward(ops, layer, x, &self.rope, out),
        };
        let Some((own_x, own_out)) = &mut self.own_rows else { return attend(ops, x, out) };
        ops.narrow(x, own_x)?;
        attend(ops, own_x, own_out)?;
        ops.widen(own_out, out)
    }

    pub fn allocate_cache(&mut self, ops: &mut B, pages: usize) -> Result<()> {
        match &mut self.layers {
            Layers::Grouped(layers) => layers.allocate_cache(ops, pages),
            Layers::Latent(layers) => layers.allocate_cache(ops, pages),
        }
    }
}

impl<L: Loader> Attention<L> {
    /// With no layers yet.
    pub fn new(ops: &mut L, source: Source) -> Result<Self> {
        let Source { config, layout, .. } = source;
        let (layers, rotary) = match config.attention {
            Kind::Grouped(model) => {
                (Layers::Grouped(Grouped::new(ops, layout, model)?), model.head_dim)
            }
            Kind::Latent(model) => (Layers::Latent(Latent::new(ops, layout, model)?), model.rotary),
        };
        let own_rows = match layout.group.ranks {
            1 => None,
            _ => Some((ops.operand(config.hidden)?, ops.sums(config.hidden)?)),
        };
        Ok(Self {
            layers,
            rope: ops.rope(&config.rope.frequencies(rotary), config.rope.scale)?,
            own_rows,
        })
    }

    pub fn load_layer(&mut self, ops: &mut L, source: Source, name: &str) -> Result<()> {
        match &mut self.layers {
            Layers::Grouped(layers) => layers.load_layer(ops, source, name),
            Layers::Latent(layers) => layers.load_layer(ops, source, name),
        }
    }

    /// What a token leaves in one layer's cache on this rank.
    pub fn cached_values(&self) -> usize {
        match &self.layers {
            Layers::Grouped(layers) => layers.heads.cached_values(),
            Layers::Latent(layers) => layers.heads.cached_values(),
        }
    }
}
