//! Data-parallel attention. Each rank is a group with a run of the slots, and all the heads.

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId};
use lockstep_common::sampling::Sampling;

use super::sequences::advance;
use super::{Case, Seen, alone, batch, gains, launch, matrix, noise, tokens};
use crate::{Backend, Batch, Dtype, Heads, Part, Pending, Setup};

const VOCAB: usize = 70;
const HEADS: Heads = Heads { kv: 1, group: 2, dim: 32 };

#[derive(Clone, Debug)]
pub struct Groups {
    pub dtype: Dtype,
    pub hidden: usize,
    /// For each step, how far each sequence advances.
    pub steps: Vec<Vec<usize>>,
}

impl Case for Groups {
    fn setup(&self) -> Setup {
        let rows = self.steps.iter().map(|lens| lens.iter().sum()).fold(0, usize::max);
        let longest = self.steps.iter().map(|lens| lens.iter().copied().fold(0, usize::max));
        alone(self.dtype, VOCAB, rows, self.steps[0].len(), longest.sum::<usize>() + 1)
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (&Self { dtype, hidden, .. }, setup) = (self, *backend.setup());
        let group_of = |slot: usize| slot * setup.ranks / setup.max_slots;
        let mut weights = |seed, rows, inputs: usize| {
            let value = |row, column| noise(seed, row, column) / (inputs as f32).sqrt();
            backend.matrix(&[matrix(dtype, rows, 0..inputs, value)], None)
        };
        let table = weights(0, setup.vocab_rows(setup.rank), hidden)?;
        let to_heads = weights(1, 0..HEADS.qkv_width(), hidden)?;
        let from_heads = weights(2, 0..hidden, HEADS.query_width())?;
        let norm = backend.vector(&gains(3, hidden))?;
        backend.prepare_attention(HEADS)?;
        let pages = setup.max_context.div_ceil(PAGE_TOKENS);
        let mut kv = backend.kv(HEADS, setup.max_slots * pages)?;
        let mut rope = backend.rope(&[0.7; HEADS.dim / 2], 1.0)?;
        let (mut x, mut own_x) = (backend.operand(hidden)?, backend.operand(hidden)?);
        let mut qkv = backend.sums(HEADS.qkv_width())?;
        let mut attended = backend.operand(HEADS.query_width())?;
        let (mut own_update, mut update) = (backend.sums(hidden)?, backend.sums(hidden)?);
        let mut residual = backend.sums(hidden)?;
        for slot in 0..setup.max_slots {
            let tokens = tokens(slot as u64, setup.max_context, VOCAB);
            backend.admit(slot, &tokens, tokens.len(), Sampling::GREEDY)?;
            if group_of(slot) == setup.rank {
                let table = (0..pages).map(|page| PageId((slot * pages + page) as u32));
                backend.map_pages(slot, 0, &table.collect::<Vec<_>>())?;
            }
        }

        let (mut seen, mut reached) = (Vec::new(), vec![0; setup.max_slots]);
        for lens in &self.steps {
            let spans = advance(&mut reached, lens);
            let first_of = |group| spans.partition_point(|span| group_of(span.slot) < group);
            let own = Some(Part::of(setup.rank, setup.ranks, first_of));
            let batch = Batch { own, ..batch(&spans, false, 0) };
            let pending = launch(backend, batch, &mut x, &table, |backend, x| {
                backend.embed(&table, &mut residual)?;
                backend.all_reduce(&mut residual)?;
                backend.turn(&mut rope)?;
                backend.add_norm(&mut residual, None, &norm, 1e-5, x)?;
                backend.narrow(x, &mut own_x)?;
                backend.linear(&own_x, &to_heads, &mut qkv)?;
                backend.rotate_and_store(&mut qkv, None, &rope, &mut kv)?;
                backend.attend(&qkv, &kv, &mut attended)?;
                backend.linear(&attended, &from_heads, &mut own_update)?;
                backend.widen(&own_update, &mut update)?;
                backend.reduce_add_norm(&mut residual, &mut update, &norm, 0.1, x)
            })?;
            let logprobs = pending.wait()?.iter().map(|choice| choice.logprob).collect();
            seen.push(Seen::Values("the groups' attention", backend.read(&residual)?));
            seen.push(Seen::Values("the norm after it", logprobs));
        }
        Ok(seen)
    }
}
