//! Turns plans, which speak of sequences, into batches, which speak of rows.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lockstep_common::grammar::Grammars;
use lockstep_common::ids::Slot;
use lockstep_common::plan::{Advance, Change, SlotOutput};
use lockstep_common::sampling::Choice;
use lockstep_common::steering::Steering;
use lockstep_common::telemetry::one_line;
use lockstep_kernels::{Backend, Batch, Part, Pick, Span, Steer};
use rayon::prelude::*;

use super::guide::Guide;
use crate::shard::Shard;

/// With fewer guides than this in a step, waking other threads costs more than it saves.
const GUIDES_PER_THREAD: usize = 8;

/// The lengths of the seated sequences. Their tokens are on the device.
pub struct Seats {
    seats: Vec<Option<Seat>>,
    /// This rank's attention group.
    group: Shard,
}

struct Seat {
    slot: Slot,
    /// Tokens that the sequence will have when the launched steps are done.
    len: usize,
    /// How many of those will have KV.
    computed: usize,
    /// The positions to score. They end with the prompt.
    scored: Range<usize>,
    top_logprobs: usize,
    guide: Option<Guide>,
}

/// Whose choices a step will return.
pub struct Receipt(Vec<Claim>);

struct Claim {
    slot: Slot,
    /// Its first pick in the batch.
    first: usize,
    scored: usize,
    sampled: usize,
    failure: Option<String>,
}

impl Seats {
    pub fn new(slots: usize, group: Shard) -> Self {
        Self { seats: (0..slots).map(|_| None).collect(), group }
    }

    pub fn apply(&mut self, ops: &mut impl Backend, slot: Slot, change: Change) -> Result<()> {
        let index = slot.index as usize;
        match change {
            Change::Admit(new) => {
                let new = *new;
                let output = &new.tokens[new.prompt_len..];
                self.seats[index] = Some(Seat {
                    slot,
                    len: new.tokens.len(),
                    computed: new.cached,
                    scored: new.score_from.unwrap_or(new.prompt_len)..new.prompt_len,
                    top_logprobs: new.top_logprobs + new.steering.reported.len(),
                    guide: (new.steering != Steering::default()).then(|| {
                        Guide::new(new.steering, new.stop_tokens, ops.setup().vocab, output)
                    }),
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
            let claim = Claim {
                slot: advance.slot,
                first: batch.picks.len(),
                scored: scored.len(),
                sampled: sampled.iter().len(),
                failure: None,
            };
            batch.picks.extend(scored.chain(sampled).map(pick));
            batch.spans.push(Span { slot, start, len: end - start });

            (seat.computed, seat.len) = (end, seat.len + claim.sampled);
            first_row += end - start;
            claims.extend(Some(claim).filter(|claim| claim.scored + claim.sampled > 0));
        }
        let Shard { rank: own, ranks: groups } = self.group;
        let first_of =
            |group| advances.partition_point(|advance| advance.slot.group(groups) < group);
        batch.own = (groups > 1).then(|| Part::of(own, groups, first_of));
        Ok((batch, Receipt(claims)))
    }

    /// Whether the step samples for a guide that must be told every token.
    pub fn follows_output(&self, receipt: &Receipt) -> bool {
        let guide = |claim: &Claim| self.seats[claim.slot.index as usize].as_ref()?.guide.as_ref();
        receipt
            .0
            .iter()
            .filter(|claim| claim.sampled > 0)
            .filter_map(guide)
            .any(Guide::follows_output)
    }

    /// Tells those guides what an earlier step sampled.
    pub fn learn(&mut self, outputs: &[SlotOutput]) {
        for output in outputs {
            let seat = self.seats[output.slot.index as usize]
                .as_mut()
                .filter(|seat| seat.slot == output.slot);
            if let Some(guide) =
                seat.and_then(|seat| seat.guide.as_mut()).filter(|guide| guide.follows_output())
            {
                output.sampled.iter().for_each(|choice| guide.push(choice.token));
            }
        }
    }

    /// What the guides say about the step's picks. One that cannot go on fails its own request.
    pub fn steer(&mut self, receipt: &mut Receipt, grammars: &Grammars) -> Vec<Steer> {
        let mut seats: Vec<_> = self.seats.iter_mut().map(Option::as_mut).collect();
        let guided = receipt.0.iter_mut().filter_map(|claim| {
            let seat = seats[claim.slot.index as usize].take()?;
            Some((claim, seat.len.saturating_sub(seat.scored.end + 1), seat.guide.as_mut()?))
        });
        let guided: Vec<_> = guided.collect();
        let steer = |(claim, generated, guide): (&mut Claim, usize, &mut Guide)| {
            claim.steer(generated, guide, grammars)
        };
        match guided.len() < 2 * GUIDES_PER_THREAD {
            true => guided.into_iter().flat_map(steer).collect(),
            false => guided
                .into_par_iter()
                .with_min_len(GUIDES_PER_THREAD)
                .flat_map_iter(steer)
                .collect(),
        }
    }
}

impl Claim {
    fn steer(&mut self, generated: usize, guide: &mut Guide, grammars: &Grammars) -> Vec<Steer> {
        let reporting =
            |pick| Steer { pick, reported: guide.steering.reported.clone(), ..Steer::default() };
        let mut steers: Vec<_> =
            (self.first..).take(self.scored + self.sampled).map(reporting).collect();
        if let Some(steer) = steers.last_mut().filter(|_| self.sampled > 0) {
            steer.bias.clone_from(&guide.steering.bias);
            match guide.allowed(generated, grammars) {
                Ok(allowed) => steer.allowed = allowed,
                Err(error) => self.failure = Some(one_line(&error)),
            }
        }
        steers
    }
}

impl Receipt {
    pub fn distribute(self, choices: Vec<Choice>) -> Vec<SlotOutput> {
        let mut choices = choices.into_iter();
        let output = |claim: Claim| SlotOutput {
            slot: claim.slot,
            scored: choices.by_ref().take(claim.scored).collect(),
            sampled: choices.by_ref().take(claim.sampled).collect(),
            failure: claim.failure,
        };
        self.0.into_iter().map(output).collect()
    }
}
