//! One attention group's requests and pages.
//!
//! A sequence has tokens, some of which have KV, and a step narrows that gap within a budget of
//! rows. Prefill, chunks, decode, cache hits and resuming after a retraction are all that one path.
//!
//! Age decides everything. Steps serve the oldest request first, only the youngest is retracted,
//! and every request fits in the pool alone. So the oldest always advances, and each becomes it.

use std::collections::BTreeMap;

use lockstep_common::ids::{PAGE_TOKENS, Slot, Token};
use lockstep_common::plan::{Advance, Change, SlotOutput};

use super::Policy;
use super::forecast::Forecast;
use super::pages::{PagePool, PageTable};
use super::sequence::Sequence;
use super::slots::Slots;
use crate::handle::RequestId;
use crate::request::Update;

/// Who may be admitted in a step.
#[derive(Clone, Copy)]
pub enum Gate {
    Open,
    Closed,
    Only(RequestId),
}

pub struct Lane {
    prefix_cache: bool,
    /// Ids count up, so both maps are in order of age. All that run are older than all that wait.
    running: BTreeMap<RequestId, Running>,
    waiting: BTreeMap<RequestId, Sequence>,
    pub pool: PagePool,
    pub slots: Slots,
    forecast: Forecast,
    /// The sum of its sequences' sizes.
    pub load: usize,
    /// What the next plan must tell the ranks.
    pub changes: Vec<(Slot, Change)>,
}

/// A seated sequence, and what the steps in flight promise for it.
struct Running {
    sequence: Sequence,
    slot: Slot,
    table: PageTable,
    /// The tokens that will have KV.
    planned: usize,
    /// The tokens that will have been sampled beyond the confirmed ones.
    promised: usize,
}

impl Running {
    /// The rows that it could use in the next step.
    fn gap(&self) -> usize {
        match self.promised < self.sequence.samples_left() {
            true => self.sequence.tokens.len() + self.promised - self.planned,
            false => 0,
        }
    }

    /// Its table, and the tokens that others may share: those confirmed, whose KV is planned.
    fn shareable(&mut self, prefix_cache: bool) -> (&mut PageTable, &[Token]) {
        let count = if prefix_cache { self.planned.min(self.sequence.tokens.len()) } else { 0 };
        (&mut self.table, &self.sequence.tokens[..count])
    }

    fn map_from(&self, first: usize) -> (Slot, Change) {
        (self.slot, Change::Map { first, pages: self.table.pages()[first..].to_vec() })
    }
}

impl Lane {
    /// It has no pages until an epoch opens.
    pub fn new(policy: Policy, group: usize) -> Self {
        Self {
            prefix_cache: policy.prefix_cache,
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            pool: PagePool::new(0),
            slots: Slots::new(policy.slots, group, policy.groups),
            forecast: Forecast::new(policy.conservativeness),
            load: 0,
            changes: Vec::new(),
        }
    }

    pub fn add(&mut self, id: RequestId, sequence: Sequence) {
        self.load += sequence.size();
        self.waiting.insert(id, sequence);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.requeue(id);
        self.load -= self.waiting.remove(&id).map_or(0, |sequence| sequence.size());
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.running.keys().copied()
    }

    pub fn waiting(&self) -> &BTreeMap<RequestId, Sequence> {
        &self.waiting
    }

    /// Takes in a step's output, unless its request has left the slot since.
    pub fn confirm(&mut self, output: SlotOutput) -> Option<(RequestId, Update)> {
        let id = self.slots.occupant(output.slot)?;
        let running = self.running.get_mut(&id)?;
        running.promised -= usize::from(!output.sampled.is_empty());
        let update = running.sequence.confirm(output);
        if update.finish.is_some() {
            self.remove(id);
        }
        Some((id, update))
    }

    /// Adds this group's part of a step to `advances`.
    pub fn plan(&mut self, mut budget: usize, gate: Gate, advances: &mut Vec<Advance>) {
        let mut seated = self.running().collect::<Vec<_>>().into_iter();
        let mut reserved = None;
        while budget > 0
            && let Some(id) = seated.next().or_else(|| self.admit(gate, &mut reserved))
            && let Some(advance) = self.advance(id, budget)
        {
            budget -= advance.tokens;
            advances.extend(Some(advance).filter(|advance| advance.tokens > 0));
        }
        self.forecast.stepped();
    }

    /// Gives a sequence up to `budget` rows, retracting younger ones for their pages. None means
    /// that the pool has run out, and nothing younger can advance either.
    fn advance(&mut self, id: RequestId, budget: usize) -> Option<Advance> {
        let running = self.running.get_mut(&id)?;
        let (table, tokens) = running.shareable(self.prefix_cache);
        self.changes.extend(self.pool.merge(table, tokens).map(|first| running.map_from(first)));

        let (gap, held) = (running.gap(), running.table.pages().len());
        let rows = gap.min(budget);
        let short = (running.planned + rows).div_ceil(PAGE_TOKENS) - held;
        while self.pool.available() < short {
            let youngest = *self.running.last_key_value().filter(|(last, _)| **last > id)?.0;
            self.requeue(youngest)?.retractions += 1;
            self.forecast.retracted();
        }

        let running = self.running.get_mut(&id)?;
        if short > 0 {
            self.pool.grow(&mut running.table, short);
            self.changes.push(running.map_from(held));
        }
        running.planned += rows;
        running.promised += usize::from(rows > 0 && rows == gap);
        // Before the step has run, so that requests which arrive together share it.
        let (table, tokens) = running.shareable(self.prefix_cache);
        self.pool.publish(table, tokens);
        Some(Advance { slot: running.slot, tokens: rows })
    }

    /// Seats the oldest waiting request, if it is expected to fit beside those that run.
    /// `reserved` carries their expected growth from one admission in a plan to the next.
    fn admit(&mut self, gate: Gate, reserved: &mut Option<usize>) -> Option<RequestId> {
        let (&id, sequence) = match gate {
            Gate::Open if self.slots.has_vacancy() => self.waiting.first_key_value(),
            Gate::Only(id) => self.waiting.get_key_value(&id),
            Gate::Open | Gate::Closed => None,
        }?;
        let growth = |running: &Running| {
            self.forecast.growth(&running.sequence, running.table.pages().len())
        };
        let reserved = *reserved.insert(match *reserved {
            Some(before) => before + self.running.values().next_back().map_or(0, growth),
            None => self.running.values().map(growth).sum(),
        });
        let table = self.pool.hold_prefix(sequence.reusable());
        let needed = self.forecast.growth(sequence, table.pages().len());
        if !self.running.is_empty() && reserved + needed > self.pool.available() {
            self.pool.release(table);
            return None;
        }
        let mut sequence = self.waiting.remove(&id).expect("it was found among the waiting");
        let (slot, cached) = (self.slots.take(id), table.pages().len() * PAGE_TOKENS);
        self.changes.push((slot, Change::Admit(sequence.admission(cached).into())));
        let running = Running { sequence, slot, table, planned: cached, promised: 0 };
        self.changes.push(running.map_from(0));
        self.running.insert(id, running);
        Some(id)
    }

    /// Makes a running request wait again. Its confirmed tokens stay, and its finished pages stay
    /// cached for as long as the pool allows.
    pub fn requeue(&mut self, id: RequestId) -> Option<&mut Sequence> {
        let mut running = self.running.remove(&id)?;
        let (table, tokens) = running.shareable(self.prefix_cache);
        self.pool.merge(table, tokens);
        self.pool.release(running.table);
        self.slots.vacate(running.slot);
        self.changes.push((running.slot, Change::Release));
        Some(self.waiting.entry(id).or_insert(running.sequence))
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.pool.audit(self.running.values().map(|running| &running.table));
        let sequences =
            self.running.values().map(|running| &running.sequence).chain(self.waiting.values());
        assert_eq!(self.load, sequences.map(Sequence::size).sum::<usize>());
    }
}
