//! The feed-forward half of a layer: an MLP, routed experts, or both. Shared experts are an MLP.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use anyhow::Result;
use lockstep_common::model::{Experts, Scoring};
use lockstep_kernels::{Backend, Expert, Loader};

use super::{Source, ensure_alike};

/// Every layer's feed-forward block.
pub struct FeedForward<L: Loader> {
    layers: Vec<Layer<L>>,
    /// `[rows, width]`, for each inner width that an MLP has on this rank.
    inner: BTreeMap<usize, L::Operand>,
    expert_space: Option<L::ExpertSpace>,
}

struct Layer<L: Loader> {
    mlp: Option<Mlp<L>>,
    experts: Option<L::Experts>,
}

struct Mlp<L: Loader> {
    gate_up: L::Matrix,
    down: L::Matrix,
    width: usize,
}

impl<B: Backend> FeedForward<B> {
    pub fn forward(
        &mut self,
        ops: &mut B,
        layer: usize,
        x: &B::Operand,
        out: &mut B::Sums,
    ) -> Result<()> {
        let Layer { mlp, experts } = &self.layers[layer];
        if let Some(mlp) = mlp {
            let inner =
                self.inner.get_mut(&mlp.width).expect("loading made a buffer of this width");
            ops.gated_linear(x, &mlp.gate_up, inner)?;
            ops.linear(inner, &mlp.down, out)?;
        }
        if let Some((experts, space)) = experts.as_ref().zip(self.expert_space.as_mut()) {
            ops.mix_experts(x, experts, space, mlp.is_some(), out)?;
        }
        Ok(())
    }
}

impl<L: Loader> FeedForward<L> {
    /// With no layers yet.
    pub fn new(ops: &mut L, Source { config, layout, .. }: Source) -> Result<Self> {
        let space = |model| ops.expert_space(&layout.experts(model, config.hidden).0);
        let expert_space = config.experts.as_ref().map(space).transpose()?;
        Ok(Self { layers: Vec::new(), inner: BTreeMap::new(), expert_space })
    }

    pub fn load_layer(&mut self, ops: &mut L, source: Source, name: &str) -> Result<()> {
        let sparse = source
            .config
            .experts
            .as_ref()
            .filter(|model| model.layers.contains(&self.layers.len()));
        let (mlp_name, width) = match sparse {
            None => (name.to_owned(), source.config.mlp_width),
            Some(model) => (format!("{name}.shared_experts"), model.shared_width),
        };
        let mlp = (width > 0).then(|| self.load_mlp(ops, source, &mlp_name, width)).transpose()?;
        let experts = sparse.map(|model| load_experts(ops, source, name, model)).transpose()?;
        self.layers.push(Layer { mlp, experts });
        Ok(())
    }

    fn load_mlp(
        &mut self,
        ops: &mut L,
        source: Source,
        name: &str,
        width: usize,
    ) -> Result<Mlp<L>> {
        let Expert { gate, up, down } = read(source, name, width, source.layout.inner(width))?;
        ensure_alike(name, [&up], gate.is_fp8())?;
        if let Entry::Vacant(place) = self.inner.entry(gate.rows) {
            place.insert(ops.operand(gate.rows)?);
        }
        Ok(Mlp {
            gate_up: ops.gated_matrix(&gate, &up)?,
            down: ops.matrix(&[down], None)?,
            width: gate.rows,
        })
    }
}

fn load_experts<L: Loader>(
    ops: &mut L,
    source: Source,
    name: &str,
    model: &Experts,
) -> Result<L::Experts> {
    let (count, hidden) = (model.routing.experts, source.config.hidden);
    let (mixture, inner) = source.layout.experts(model, hidden);
    let router = source.rows(&format!("{name}.gate"), [count, hidden], 0..count)?;
    let bias = match model.routing.scoring {
        Scoring::Sigmoid => {
            source.weights.vector(&format!("{name}.gate.e_score_correction_bias"), count)?
        }
        Scoring::Softmax => vec![0.0; count],
    };
    let expert =
        |index| read(source, &format!("{name}.experts.{index}"), model.width, inner.clone());
    let own: Vec<_> = mixture.own.clone().map(expert).collect::<Result<_>>()?;
    ensure_alike(name, [&router], false)?;
    ensure_alike(
        name,
        own.iter().flat_map(|one| [&one.gate, &one.up, &one.down]),
        source.config.fp8,
    )?;
    ops.experts(&mixture, &router, &bias, &own)
}

fn read<'a>(source: Source<'a>, name: &str, width: usize, own: Range<usize>) -> Result<Expert<'a>> {
    let hidden = source.config.hidden;
    Ok(Expert {
        gate: source.rows(&format!("{name}.gate_proj"), [width, hidden], own.clone())?,
        up: source.rows(&format!("{name}.up_proj"), [width, hidden], own.clone())?,
        down: source.columns(&format!("{name}.down_proj"), [hidden, width], own)?,
    })
}
