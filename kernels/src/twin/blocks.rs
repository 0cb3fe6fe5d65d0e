//! Products with FP8 weights, and the quantising of their operands.

use anyhow::Result;

use super::exact::{Inputs, VOCAB, Weights};
use super::{Case, Seen, alone, gains};
use crate::{Backend, Dtype, SCALE_COLUMNS, Setup};

/// Widths are multiples of 64.
#[derive(Clone, Debug)]
pub struct BlockProducts {
    pub dtype: Dtype,
    pub hidden: usize,
    /// Of an MLP, which ranks share in whole blocks.
    pub inner: usize,
    /// Whether the MLP's gate and up are FP8 like all the rest.
    pub fp8_gate: bool,
    /// Of a stacked product with a bias.
    pub outputs: usize,
    /// The rows of each step.
    pub steps: Vec<usize>,
}

impl BlockProducts {
    pub fn small(dtype: Dtype) -> Self {
        // On an H100, each step takes another form of the product with a bias.
        let steps = vec![3, 60, 100, 470];
        Self { dtype, hidden: 192, inner: 192, fp8_gate: true, outputs: 4160, steps }
    }
}

impl Case for BlockProducts {
    fn setup(&self) -> Setup {
        let rows = self.steps.iter().copied().fold(1, usize::max);
        Setup { fp8_weights: true, ..alone(self.dtype, VOCAB, rows, rows.min(64), rows + 1) }
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (&Self { dtype, hidden, inner, outputs, .. }, setup) = (self, *backend.setup());
        let blocks = inner.div_ceil(SCALE_COLUMNS);
        let edge = |rank: usize| inner.min(blocks * rank / setup.ranks * SCALE_COLUMNS);
        let own = edge(setup.rank)..edge(setup.rank + 1);
        let weights = Weights { dtype, fp8: true };
        let mlp = |fp8| Weights { dtype, fp8 }.mlp(3, hidden, inner, own.clone());
        let front = mlp(self.fp8_gate);
        let gate_up = backend.gated_matrix(&front.gate, &front.up)?;
        let down = if self.fp8_gate { front.down } else { mlp(true).down };
        let down = backend.matrix(&[down], None)?;
        let parts = [0..64, 64..outputs].map(|rows| weights.dense(4, [rows, 0..hidden], hidden));
        let biased = backend.matrix(&parts, Some(&gains(5, outputs)))?;
        let mut inputs = Inputs::new(backend, hidden, 0)?;
        let mut activated = backend.operand(own.len())?;
        let (mut update, mut projected) = (backend.sums(hidden)?, backend.sums(outputs)?);

        let mut seen = Vec::new();
        for &rows in &self.steps {
            inputs.step(backend, rows, |backend, x| {
                backend.gated_linear(x, &gate_up, &mut activated)?;
                backend.linear(&activated, &down, &mut update)?;
                backend.all_reduce(&mut update)?;
                backend.linear(x, &biased, &mut projected)
            })?;
            seen.push(Seen::Values("FP8 gated_linear and linear", backend.read(&update)?));
            seen.push(Seen::Values("FP8 linear with a bias", backend.read(&projected)?));
        }
        Ok(seen)
    }
}
