//! Decides every step. Events go in, and plans and updates come out; there is no socket, lock or
//! clock, so a test can drive it through any order of events.
//!
//! A sequence has tokens, some of which have KV, and a step narrows that gap within a budget of
//! rows. Prefill, chunks, decode, cache hits and resuming after a retraction are all that one path.
//!
//! Age decides everything. Steps serve the oldest request first, only the youngest is retracted,
//! and every request fits in the pool alone. So the oldest always advances, and each becomes it.

mod forecast;
mod pages;
mod sequence;
#[cfg(test)]
mod simulation;
mod slots;

use std::collections::BTreeMap;

use lockstep_common::ids::{Epoch, PAGE_TOKENS, Slot, StepId, Token};
use lockstep_common::plan::{Advance, Change, STEPS_IN_FLIGHT, StepPlan, StepResult};

use self::forecast::Forecast;
use self::pages::{PagePool, PageTable};
use self::sequence::Sequence;
use self::slots::Slots;
use crate::handle::RequestId;
use crate::request::{Request, Update};

/// What the ranks have room for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    pub slots: usize,
    /// Rows in one step.
    pub step_tokens: usize,
    pub prefix_cache: bool,
}

pub struct Scheduler {
    capacity: Capacity,
    next_step: StepId,
    steps_in_flight: usize,
    /// Ids count up, so both maps are in order of age. All that run are older than all that wait.
    running: BTreeMap<RequestId, Running>,
    waiting: BTreeMap<RequestId, Sequence>,
    pool: PagePool,
    slots: Slots,
    forecast: Forecast,
    /// What the next plan must tell the ranks.
    changes: Vec<(Slot, Change)>,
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

    fn pages_short_of(&self, rows: usize) -> usize {
        (self.planned + rows).div_ceil(PAGE_TOKENS) - self.table.pages().len()
    }
}

impl Scheduler {
    pub fn new(epoch: Epoch, capacity: Capacity) -> Self {
        Self {
            capacity,
            next_step: StepId { epoch, number: 0 },
            steps_in_flight: 0,
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            pool: PagePool::new(capacity.pages),
            slots: Slots::new(capacity.slots),
            forecast: Forecast::new(),
            changes: Vec::new(),
        }
    }

    /// The request's prompt and output must fit in the pool together.
    pub fn submit(&mut self, id: RequestId, request: Request) {
        self.waiting.insert(id, Sequence::new(request));
    }

    /// Does nothing if the request has finished.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        self.unseat(id);
    }

    /// Takes in the result of the oldest step in flight.
    pub fn confirm(&mut self, result: StepResult) -> Vec<(RequestId, Update)> {
        self.steps_in_flight -= 1;
        let mut updates = Vec::with_capacity(result.outputs.len());
        for output in result.outputs {
            let Some(id) = self.slots.occupant(output.slot) else { continue };
            let running = self.running.get_mut(&id).expect("an occupant is running");
            running.promised -= usize::from(!output.sampled.is_empty());
            let update = running.sequence.confirm(output);
            if update.finish.is_some() {
                self.unseat(id);
            }
            updates.push((id, update));
        }
        updates
    }

    /// The next step, if there is work for one and room in flight.
    pub fn next_plan(&mut self) -> Option<StepPlan> {
        if self.steps_in_flight == STEPS_IN_FLIGHT {
            return None;
        }
        let mut advances = Vec::with_capacity(self.running.len());
        let mut budget = self.capacity.step_tokens;
        let mut seated = self.running.keys().copied().collect::<Vec<_>>().into_iter();
        let mut reserved = None;
        while budget > 0
            && let Some(id) = seated.next().or_else(|| self.admit(&mut reserved))
            && let Some(advance) = self.advance(id, budget)
        {
            budget -= advance.tokens;
            advances.extend(Some(advance).filter(|advance| advance.tokens > 0));
        }
        if advances.is_empty() {
            return None;
        }
        let id = self.next_step;
        self.next_step.number += 1;
        self.steps_in_flight += 1;
        self.forecast.stepped();
        Some(StepPlan { id, changes: std::mem::take(&mut self.changes), advances })
    }

    /// Gives a sequence up to `budget` rows, retracting younger ones for their pages. None means
    /// that the pool has run out, and nothing younger can advance either.
    fn advance(&mut self, id: RequestId, budget: usize) -> Option<Advance> {
        let running = self.running.get_mut(&id)?;
        let cacheable = cacheable(&running.sequence, running.planned, self.capacity);
        let traded = self.pool.merge(&mut running.table, cacheable);
        let (slot, held) = (running.slot, running.table.pages().len());
        if let Some(first) = traded {
            let pages = running.table.pages()[first..].to_vec();
            self.changes.push((slot, Change::Map { first, pages }));
        }

        let (gap, rows) = (running.gap(), running.gap().min(budget));
        let short = running.pages_short_of(rows);
        while self.pool.available() < short {
            let youngest = *self.running.last_key_value().filter(|(last, _)| **last > id)?.0;
            self.retract(youngest);
        }

        let running = self.running.get_mut(&id)?;
        if short > 0 {
            self.pool.grow(&mut running.table, short);
            let pages = running.table.pages()[held..].to_vec();
            self.changes.push((slot, Change::Map { first: held, pages }));
        }
        running.planned += rows;
        running.promised += usize::from(rows > 0 && rows == gap);
        // Before the step has run, so that requests which arrive together share it.
        let cacheable = self::cacheable(&running.sequence, running.planned, self.capacity);
        self.pool.publish(&mut running.table, cacheable);
        Some(Advance { slot, tokens: rows })
    }

    /// Seats the oldest waiting request, if it is expected to fit beside those that run.
    /// `reserved` carries their expected growth from one admission in a plan to the next.
    fn admit(&mut self, reserved: &mut Option<usize>) -> Option<RequestId> {
        let entry = self.waiting.first_entry().filter(|_| self.slots.has_vacancy())?;
        let growth = |running: &Running| {
            self.forecast.growth(&running.sequence, running.table.pages().len())
        };
        let reserved = *reserved.insert(match *reserved {
            Some(before) => before + self.running.values().next_back().map_or(0, growth),
            None => self.running.values().map(growth).sum(),
        });
        let table = self.pool.find_prefix(entry.get().reusable());
        let needed = self.forecast.growth(entry.get(), table.pages().len());
        if !self.running.is_empty() && reserved + needed > self.pool.available() {
            self.pool.release(table);
            return None;
        }
        let (id, mut sequence) = entry.remove_entry();
        let (slot, cached) = (self.slots.take(id), table.pages().len() * PAGE_TOKENS);
        self.changes.push((slot, Change::Admit(sequence.admission(cached))));
        self.changes.push((slot, Change::Map { first: 0, pages: table.pages().to_vec() }));
        self.running.insert(id, Running { sequence, slot, table, planned: cached, promised: 0 });
        Some(id)
    }

    /// Its finished pages stay cached for as long as the pool allows, and its tokens stay confirmed.
    fn retract(&mut self, id: RequestId) {
        let mut sequence = self.unseat(id).expect("only running requests are retracted");
        sequence.retractions += 1;
        self.waiting.insert(id, sequence);
        self.forecast.retracted();
    }

    fn unseat(&mut self, id: RequestId) -> Option<Sequence> {
        let Running { sequence, slot, mut table, planned, .. } = self.running.remove(&id)?;
        self.pool.merge(&mut table, cacheable(&sequence, planned, self.capacity));
        self.pool.release(table);
        self.slots.vacate(slot);
        self.changes.push((slot, Change::Release));
        Some(sequence)
    }
}

/// The tokens that others may share: those that are confirmed, and whose KV is planned.
fn cacheable(sequence: &Sequence, planned: usize, capacity: Capacity) -> &[Token] {
    &sequence.tokens[..if capacity.prefix_cache { planned.min(sequence.tokens.len()) } else { 0 }]
}
