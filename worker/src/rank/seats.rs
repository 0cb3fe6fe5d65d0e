//! Turns plans, which speak of sequences, into batches, which speak of rows.

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::Slot;
use lockstep_common::plan::{Advance, Change, SlotOutput};
use lockstep_common::sampling::Choice;
use lockstep_kernels::{Backend, Batch, Pick, Span};

use crate::shard::Shard;

/// The lengths of the seated sequences. Their tokens are on the device.
pub struct Seats {
    seats: Vec<Option<Seat>>,
    /// This rank's attention group.
    group: Shard,
}

#[derive(Clone)]
struct Seat {
    /// Tokens that the sequence will have when the launched steps are done.
    len: usize,
    /// How many of those will have KV.
    computed: usize,
    scored: std::ops::Range<usize>,
    top_logprobs: usize,
}

/// Whose choices a step will return.
pub struct Receipt(Vec<Claim>);

struct Claim {
    slot: Slot,
    scored: usize,
    sampled: usize,
}

impl Seats {
    pub fn new(slots: usize, group: Shard) -> Self {
        Self { seats: vec![None; slots], group }
    }

    pub fn apply(&mut self, ops: &mut impl Backend, slot: Slot, change: Change) -> Result<()> {
        let index = slot.index as usize;
        match change {
            Change::Admit(new) => {
                self.seats[index] = Some(Seat {
                    len: new.tokens.len(),
                    computed: new.cached,
                    scored: new.score_from.unwrap_or(new.prompt_len)..new.prompt_len,
                    top_logprobs: new.top_logprobs,
                });
                ops.admit(index, &new.tokens, new.prompt_len, new.sampling)
            }
            Change::Map { .. } if slot.group(self.group.ranks) != self.group.rank => Ok(()),
            Change::Map { first, pages } => ops.map_pages(index, first, &pages),
            Change::Release => {
                self.seats[index] = None;
                Ok(())
            }
        }
    }

    pub fn advance(&mut self, advances: &[Advance]) -> Result<(Batch, Receipt)> {
        let (mut batch, mut claims, mut first_row) = (Batch::default(), Vec::new(), 0);
        for advance in advances {
            let slot = advance.slot.index as usize;
            let seat = self.seats[slot].as_mut().context("a plan advances an empty slot")?;
            let (start, end) = (seat.computed, seat.len.min(seat.computed + advance.tokens));
            ensure!(start < end, "a plan advances a slot by nothing");

            // The row at one position predicts the token at the next.
            let pick = |position: usize| Pick {
                row: first_row + position - 1 - start,
                slot,
                position,
                sample: position == seat.len,
                top: seat.top_logprobs,
            };
            let scored = seat.scored.start.max(start + 1)..seat.scored.end.min(end + 1);
            let sampled = (end == seat.len).then_some(end);
            let claim =
                Claim { slot: advance.slot, scored: scored.len(), sampled: sampled.iter().len() };
            batch.picks.extend(scored.chain(sampled).map(pick));
            batch.spans.push(Span { slot, start, len: end - start });

            (seat.computed, seat.len) = (end, seat.len + claim.sampled);
            first_row += end - start;
            claims.extend(Some(claim).filter(|claim| claim.scored + claim.sampled > 0));
        }
        let Shard { rank: own, ranks: groups } = self.group;
        let first_of =
            |group| advances.partition_point(|advance| advance.slot.group(groups) < group);
        batch.own = (groups > 1).then(|| first_of(own)..first_of(own + 1));
        Ok((batch, Receipt(claims)))
    }
}

impl Receipt {
    pub fn distribute(self, choices: Vec<Choice>) -> Vec<SlotOutput> {
        let mut choices = choices.into_iter();
        let output = |claim: Claim| SlotOutput {
            slot: claim.slot,
            scored: choices.by_ref().take(claim.scored).collect(),
            sampled: choices.by_ref().take(claim.sampled).collect(),
        };
        self.0.into_iter().map(output).collect()
    }
}
