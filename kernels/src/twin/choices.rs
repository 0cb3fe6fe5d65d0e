//! Sampling, on a model whose logits are a column of its head, chosen by the last token.
//!
//! Those logits are exact on every backend, and being 16-bit numbers they are full of ties. No step
//! is waited for until all are launched, so each reads the tokens of the last on the device.

use anyhow::Result;
use lockstep_common::grammar::TokenSet;
use lockstep_common::sampling::{MAX_TOP_LOGPROBS, Sampling, derive_seed};

use super::{Case, Seen, alone, batch, launch, matrix, noise, tokens};
use crate::{Backend, Batch, Dtype, Pending, Pick, Setup, Span, Steer};

const WIDTH: usize = 16;

#[derive(Clone, Debug)]
pub struct Choices {
    pub dtype: Dtype,
    pub vocab: usize,
    /// One for each sequence.
    pub samplings: Vec<Sampling>,
    /// The length of each prompt. The first step scores all of its tokens.
    pub prompt: usize,
    /// The decode steps after that. Each leaves out one more sequence, down to half of them.
    pub steps: usize,
    /// A token, and the logit that it has wherever the last token is odd.
    pub outlier: Option<(usize, f32)>,
}

impl Choices {
    /// Has each kind of penalty and cut, alone and together.
    pub fn small(dtype: Dtype) -> Self {
        let warm = Sampling { temperature: 0.8, ..Sampling::GREEDY };
        let penalised = |sampling| Sampling {
            frequency_penalty: 0.7,
            presence_penalty: -1.5,
            repetition_penalty: 1.3,
            ..sampling
        };
        let samplings = [
            penalised(Sampling { top_k: 40, top_p: 0.9, min_p: 0.01, ..warm }),
            penalised(Sampling::GREEDY),
            Sampling { top_p: 0.6, ..warm },
            Sampling { top_k: 3, ..warm },
            Sampling { min_p: 0.3, ..warm },
            warm,
            Sampling::GREEDY,
        ];
        Self {
            dtype,
            vocab: 1101,
            samplings: samplings.to_vec(),
            prompt: 2,
            steps: 2,
            outlier: None,
        }
    }

    fn logit(&self, token: usize, column: usize) -> f32 {
        match self.outlier {
            Some((outlier, logit)) if token == outlier && column % 2 == 1 => logit,
            _ => (0..4).map(|seed| 2.0 * noise(seed, token, column)).sum(),
        }
    }
}

/// Steers picks in each way and in none, and leaves some whole batches alone.
pub(super) fn steers(batch: &Batch, vocab: usize) -> Vec<Steer> {
    let steer = |(index, pick): (usize, &Pick)| {
        let seed = derive_seed(pick.slot as u64, pick.position as u64);
        let mut steer =
            Steer { pick: index, reported: tokens(seed, pick.top / 2, vocab), ..Steer::default() };
        if pick.sample && seed & 1 == 1 {
            let mut allowed = TokenSet::uniform(vocab, false);
            tokens(seed, 1 + index * 50, vocab)
                .into_iter()
                .for_each(|token| allowed.set(token, true));
            steer.allowed = Some(allowed);
        }
        if pick.sample && seed & 2 == 2 {
            steer.bias = (0..vocab)
                .step_by(1 + vocab / 90)
                .map(|token| (token as u32, (token % 9) as f32 - 3.0))
                .collect();
        }
        (pick.position % 4 != 0).then_some(steer)
    };
    batch.picks.iter().enumerate().filter_map(steer).collect()
}

impl Case for Choices {
    fn setup(&self) -> Setup {
        let slots = self.samplings.len();
        alone(self.dtype, self.vocab, slots * self.prompt, slots, self.prompt + self.steps + 1)
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (setup, slots) = (*backend.setup(), self.samplings.len());
        let own = setup.vocab_rows(setup.rank);
        let one_hot = |token: usize, column: usize| f32::from(token % WIDTH == column);
        let table = backend.matrix(&[matrix(self.dtype, own.clone(), 0..WIDTH, one_hot)], None)?;
        let head = matrix(self.dtype, own, 0..WIDTH, |token, column| self.logit(token, column));
        let head = backend.matrix(&[head], None)?;
        // The norm makes a lone one among 16 numbers into 4.
        let norm = backend.vector(&[0.25; WIDTH])?;
        let (mut x, mut embedded) = (backend.operand(WIDTH)?, backend.sums(WIDTH)?);
        for (slot, &sampling) in self.samplings.iter().enumerate() {
            let seed = derive_seed(sampling.seed, slot as u64);
            let prompt = tokens(seed, self.prompt, self.vocab);
            backend.admit(slot, &prompt, self.prompt, Sampling { seed, ..sampling })?;
        }

        let spans: Vec<_> =
            (0..slots).map(|slot| Span { slot, start: 0, len: self.prompt }).collect();
        let mut prefill = batch(&spans, true, 0);
        let pick = |(row, (slot, position)): (usize, (usize, usize))| {
            let top = if row == 0 { MAX_TOP_LOGPROBS.min(self.vocab) } else { row % 3 };
            Pick { row, slot, position: position + 1, sample: position + 1 == self.prompt, top }
        };
        prefill.picks = prefill.tokens().enumerate().map(pick).collect();
        let decodes = (0..self.steps).map(|step| {
            let running = 0..slots.saturating_sub(step).max(slots.div_ceil(2));
            let spans: Vec<_> =
                running.map(|slot| Span { slot, start: self.prompt + step, len: 1 }).collect();
            batch(&spans, true, step % 2)
        });

        let mut launched = Vec::new();
        for batch in std::iter::once(prefill).chain(decodes) {
            launched.push(launch(backend, batch, &mut x, &head, |backend, x| {
                backend.embed(&table, &mut embedded)?;
                backend.all_reduce(&mut embedded)?;
                backend.add_norm(&mut embedded, None, &norm, 0.0, x)
            })?);
        }
        launched.into_iter().map(|step| step.wait().map(Seen::Choices)).collect()
    }
}
