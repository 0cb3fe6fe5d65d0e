//! A mixture of experts.
//!
//! The router's logits are exact on every backend, so all must choose the same experts.

use std::ops::Range;

use anyhow::Result;
use lockstep_common::model::{Routing, Scoring};

use super::exact::{Inputs, VOCAB, Weights};
use super::{Case, Seen, alone, matrix, noise};
use crate::{Backend, Dtype, Mixture, Setup};

#[derive(Clone, Debug)]
pub struct Experts {
    pub dtype: Dtype,
    pub fp8: bool,
    pub routing: Routing,
    /// The router repeats itself after so many experts, which then tie with earlier ones.
    pub period: usize,
    pub hidden: usize,
    /// The experts that exist at all. Ranks share them.
    pub held: Range<usize>,
    pub width: usize,
    /// So many tokens have rows that are no numbers, which must not reach the other rows.
    pub spoiled: usize,
    /// The rows of each step.
    pub steps: Vec<usize>,
}

impl Experts {
    pub fn small(dtype: Dtype, fp8: bool) -> Self {
        let routing = Routing {
            scoring: Scoring::Sigmoid,
            experts: 6,
            chosen: 3,
            groups: 3,
            chosen_groups: 2,
            normalised: true,
            scale: 2.5,
        };
        // Each step takes another form of the grouped products.
        let steps = vec![3, 20, 40, 70];
        Self {
            dtype,
            fp8,
            routing,
            period: usize::MAX,
            hidden: 192,
            held: 1..4,
            width: 64,
            spoiled: 0,
            steps,
        }
    }
}

impl Case for Experts {
    fn setup(&self) -> Setup {
        let rows = self.steps.iter().copied().fold(1, usize::max);
        Setup { fp8_weights: self.fp8, ..alone(self.dtype, VOCAB, rows, rows.min(64), rows + 1) }
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (&Self { dtype, fp8, routing, hidden, width, .. }, setup) = (self, *backend.setup());
        let edge = |rank: usize| self.held.start + self.held.len() * rank / setup.ranks;
        let mixture =
            Mixture { routing, hidden, own: edge(setup.rank)..edge(setup.rank + 1), width };
        let unit = 1.0 / hidden.isqrt().next_power_of_two() as f32;
        let router = matrix(dtype, 0..routing.experts, 0..hidden, |expert, column| {
            (2.0 * noise(6, expert % self.period, column)).round() * unit
        });
        let bias = |expert| match routing.scoring {
            Scoring::Sigmoid if expert % 3 > 0 => noise(7, 0, expert) / 4.0,
            _ => 0.0,
        };
        let bias: Vec<_> = (0..routing.experts).map(|expert| bias(expert % self.period)).collect();
        let expert = |index| Weights { dtype, fp8 }.mlp(8 + index as u64, hidden, width, 0..width);
        let own: Vec<_> = mixture.own.clone().map(expert).collect();
        let mut space = backend.expert_space(&mixture)?;
        let experts = backend.experts(&mixture, &router, &bias, &own)?;
        let mut inputs = Inputs::new(backend, hidden, self.spoiled)?;
        let mut out = backend.sums(hidden)?;

        let mut seen = Vec::new();
        for &rows in &self.steps {
            let tokens = inputs.step(backend, rows, |backend, x| {
                backend.mix_experts(x, &experts, &mut space, false, &mut out)?;
                // Steps that are padded to four rows also try adding.
                if rows.next_power_of_two() == 4 {
                    backend.mix_experts(x, &experts, &mut space, true, &mut out)?;
                }
                backend.all_reduce(&mut out)
            })?;
            let values = backend.read(&out)?;
            let sound =
                values.chunks(hidden).zip(tokens).filter(|row| row.1 as usize >= self.spoiled);
            seen.push(Seen::Values("mix_experts", sound.flat_map(|row| row.0).copied().collect()));
        }
        Ok(seen)
    }
}
