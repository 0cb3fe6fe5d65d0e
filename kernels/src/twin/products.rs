//! The dense half of a layer: embedding, norms, products and the sums between ranks.

use anyhow::Result;
use lockstep_common::sampling::Sampling;

use super::{Case, Seen, alone, batch, gains, launch, matrix, noise, tokens};
use crate::{Backend, Batch, Dtype, Part, Pending, Setup, Span};

const VOCAB: usize = 45;

#[derive(Clone, Debug)]
pub struct Products {
    pub dtype: Dtype,
    pub hidden: usize,
    /// A multiple of 16, in units of which ranks share it.
    pub inner: usize,
    /// The rows of each step. Every row is a sequence, so each step is a decode step.
    pub steps: Vec<usize>,
}

impl Products {
    pub fn small(dtype: Dtype) -> Self {
        Self { dtype, hidden: 144, inner: 48, steps: vec![1, 11, 19] }
    }
}

impl Case for Products {
    fn setup(&self) -> Setup {
        let rows = self.steps.iter().copied().fold(1, usize::max);
        alone(self.dtype, VOCAB, rows, rows, 2)
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (&Self { dtype, hidden, inner, .. }, setup) = (self, *backend.setup());
        let edge = |rank: usize| inner / 16 * rank / setup.ranks * 16;
        let own = edge(setup.rank)..edge(setup.rank + 1);
        let weights = |seed, rows, columns, inputs: usize| {
            matrix(dtype, rows, columns, |row, column| {
                noise(seed, row, column) / (inputs as f32).sqrt()
            })
        };
        let table =
            backend.matrix(&[weights(0, setup.vocab_rows(setup.rank), 0..hidden, 1)], None)?;
        let [gate, up] = [1, 2].map(|seed| weights(seed, own.clone(), 0..hidden, hidden));
        let gate_up = backend.gated_matrix(&gate, &up)?;
        let down = backend.matrix(&[weights(3, 0..hidden, own.clone(), inner)], None)?;
        let stacked = [weights(4, 0..16, 0..hidden, hidden), weights(5, 0..24, 0..hidden, hidden)];
        let biased = backend.matrix(&stacked, Some(&gains(6, 40)))?;
        let norm = backend.vector(&gains(7, hidden))?;
        let (mut x, mut activated) = (backend.operand(hidden)?, backend.operand(own.len())?);
        let (mut residual, mut update) = (backend.sums(hidden)?, backend.sums(hidden)?);
        let mut projected = backend.sums(40)?;
        let (mut own_x, mut own_projected) = (backend.operand(hidden)?, backend.sums(40)?);
        let mut widened = backend.sums(40)?;

        let mut seen = Vec::new();
        for (step, &rows) in self.steps.iter().enumerate() {
            let spans: Vec<_> = (0..rows).map(|slot| Span { slot, start: 0, len: 1 }).collect();
            for slot in 0..rows {
                backend.admit(
                    slot,
                    &tokens((step + 8 * slot) as u64, 2, VOCAB),
                    2,
                    Sampling::GREEDY,
                )?;
            }
            let own = Part { spans: rows / 3..rows - rows / 2, most_spans: rows.div_ceil(2) };
            let batch = Batch { own: Some(own), ..batch(&spans, false, 0) };
            let pending = launch(backend, batch, &mut x, &table, |backend, x| {
                backend.embed(&table, &mut residual)?;
                backend.all_reduce(&mut residual)?;
                backend.add_norm(&mut residual, None, &norm, 1e-5, x)?;
                backend.gated_linear(x, &gate_up, &mut activated)?;
                backend.linear(&activated, &down, &mut update)?;
                backend.all_reduce(&mut update)?;
                backend.add_norm(&mut residual, Some(&update), &norm, 0.1, x)?;
                backend.linear(x, &biased, &mut projected)?;
                backend.narrow(x, &mut own_x)?;
                backend.linear(&own_x, &biased, &mut own_projected)?;
                backend.widen(&own_projected, &mut widened)
            })?;
            let logprobs = pending.wait()?.iter().map(|choice| choice.logprob).collect();
            seen.push(Seen::Values("gated_linear and linear", backend.read(&update)?));
            seen.push(Seen::Values("embed and add_norm", backend.read(&residual)?));
            seen.push(Seen::Values("linear with a bias", backend.read(&projected)?));
            seen.push(Seen::Values("narrow and widen", backend.read(&widened)?));
            seen.push(Seen::Values("logits", logprobs));
        }
        Ok(seen)
    }
}
