//! The gated feed-forward block. Each rank holds some inner units, and gives a partial sum.

use std::ops::Range;

use anyhow::Result;
use lockstep_kernels::Backend;

use super::Source;
use crate::weights::Slice;

/// The least that both devices' products step by.
const UNIT: usize = 16;

pub struct Mlp<B: Backend> {
    gate_up: B::Matrix,
    down: B::Matrix,
}

/// The inner units that this rank holds.
pub fn own_units(source: Source) -> Range<usize> {
    source.shard.units(source.config.mlp_width, UNIT)
}

impl<B: Backend> Mlp<B> {
    pub fn forward(
        &self,
        ops: &mut B,
        x: &B::Operand,
        inner: &mut B::Operand,
        out: &mut B::Sums,
    ) -> Result<()> {
        ops.gated_linear(x, &self.gate_up, inner)?;
        ops.linear(inner, &self.down, out)
    }

    pub fn load(ops: &mut B, source: Source, prefix: &str) -> Result<Self> {
        let (width, hidden) = (source.config.mlp_width, source.config.hidden);
        let read = |name, shape, slice| {
            source.weights.matrix(&format!("{prefix}.{name}.weight"), shape, slice)
        };
        let gate = read("gate_proj", [width, hidden], Slice::Rows(own_units(source)))?;
        let up = read("up_proj", [width, hidden], Slice::Rows(own_units(source)))?;
        let down = read("down_proj", [hidden, width], Slice::Columns(own_units(source)))?;
        Ok(Self { gate_up: ops.gated_matrix(&gate, &up)?, down: ops.matrix(&[down], None)? })
    }
}
