//! Decides every step. Events go in, and plans and updates come out; there is no socket, lock or
//! clock, so a test can drive it through any order of events.
//!
//! Each attention group is a [`Lane`], which does the batching. This module puts their parts of a
//! step together, places requests, and carries them from one epoch to the next.

mod forecast;
mod lane;
mod pages;
mod sequence;
#[cfg(test)]
mod simulation;
mod slots;

use std::collections::{BTreeSet, VecDeque};

use lockstep_common::ids::{Epoch, PAGE_TOKENS, Slot, StepId};
use lockstep_common::plan::{Advance, STEPS_IN_FLIGHT, StepPlan, StepResult};

use self::lane::{Gate, Lane};
use self::pages::PagePool;
use self::sequence::Sequence;
use crate::handle::RequestId;
use crate::request::{Finish, Request, Update};

/// How many tokens of load a group may be ahead by for each token of the prompt that it has cached.
const PREFIX_WORTH: usize = 4;

/// The most steps for which a prefill waits for prefills in the other groups.
const LINE_UP_STEPS: usize = 8;

/// A request that was in flight at so many losses, with no progress between them, runs alone.
const SUSPECT_LOSSES: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Attention groups.
    pub groups: usize,
    /// Over all groups.
    pub slots: usize,
    pub prefix_cache: bool,
    pub conservativeness: f32,
}

/// What the ranks have room for in an epoch.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// In each group.
    pub pages: usize,
    /// Rows in one step, over all groups.
    pub step_tokens: usize,
}

pub type Updates = Vec<(RequestId, Update)>;

pub struct Scheduler {
    lanes: Vec<Lane>,
    /// None between epochs.
    next_step: Option<StepId>,
    step_tokens: usize,
    in_flight: VecDeque<Vec<Advance>>,
    /// While there are any, the oldest of them is all that runs.
    suspects: BTreeSet<RequestId>,
    steps_held: usize,
}

impl Scheduler {
    pub fn new(policy: Policy) -> Self {
        Self {
            lanes: (0..policy.groups).map(|group| Lane::new(policy, group)).collect(),
            next_step: None,
            step_tokens: 0,
            in_flight: VecDeque::new(),
            suspects: BTreeSet::new(),
            steps_held: 0,
        }
    }

    /// Starts an epoch with empty pools. Requests that no longer fit in one fail.
    pub fn open(&mut self, epoch: Epoch, capacity: Capacity) -> Updates {
        (self.next_step, self.step_tokens) =
            (Some(StepId { epoch, number: 0 }), capacity.step_tokens);
        self.lanes.iter_mut().for_each(|lane| lane.pool = PagePool::new(capacity.pages));
        let finish = Finish::Unavailable("the KV pool has shrunk below this request's size".into());
        self.fail_waiting(&finish, |_, sequence| sequence.size() > capacity.pages * PAGE_TOKENS)
    }

    /// Ends an epoch whose ranks were lost. Every running request is retracted, and one that keeps
    /// bringing the ranks down even alone fails.
    pub fn close(&mut self) -> Updates {
        let involved: BTreeSet<_> = self.in_flight().map(|(id, _)| id).collect();
        // A step may also hold a request that has left since, and that may be the guilty one.
        let all_known = self.in_flight().count() == self.in_flight.iter().flatten().count();
        let culprit =
            self.suspects.first().copied().filter(|only| all_known && involved.iter().eq([only]));
        for lane in &mut self.lanes {
            for id in lane.running().collect::<Vec<_>>() {
                let sequence = lane.requeue(id).expect("it was running");
                sequence.retractions += 1;
                sequence.losses += usize::from(involved.contains(&id));
                if sequence.losses >= SUSPECT_LOSSES {
                    self.suspects.insert(id);
                }
            }
            lane.changes.clear();
        }
        self.in_flight.clear();
        self.next_step = None;
        let finish = Finish::Failed("this request keeps bringing the ranks down".into());
        self.fail_waiting(&finish, |id, _| Some(id) == culprit)
    }

    /// Between epochs, fails every request.
    pub fn give_up(&mut self, finish: &Finish) -> Updates {
        self.fail_waiting(finish, |_, _| true)
    }

    /// The request's prompt and output must fit in a pool together.
    pub fn submit(&mut self, id: RequestId, request: Request) {
        let sequence = Sequence::new(request);
        let cost = |lane: &Lane| {
            let cached = lane.pool.prefix(sequence.reusable()).count() * PAGE_TOKENS;
            lane.load + PREFIX_WORTH * (sequence.tokens.len() - cached)
        };
        let lane = self.lanes.iter_mut().min_by_key(|lane| cost(lane));
        lane.expect("there is at least one group").add(id, sequence);
    }

    /// Does nothing if the request has finished.
    pub fn cancel(&mut self, id: RequestId) {
        self.lanes.iter_mut().for_each(|lane| lane.remove(id));
        self.suspects.remove(&id);
    }

    /// Ends requests whose clients are still there to be told.
    pub fn abort(&mut self, ids: &BTreeSet<RequestId>) -> Updates {
        for lane in &mut self.lanes {
            ids.iter().for_each(|&id| _ = lane.requeue(id));
        }
        self.fail_waiting(&Finish::Aborted, |id, _| ids.contains(&id))
    }

    /// Forgets every cached prefix, unless there are requests. Returns whether it did.
    pub fn flush(&mut self) -> bool {
        let is_idle = self.lanes.iter().all(|lane| lane.load == 0);
        if is_idle {
            self.lanes.iter_mut().for_each(|lane| lane.pool.forget());
        }
        is_idle
    }

    /// Takes in the result of the oldest step in flight.
    pub fn confirm(&mut self, result: StepResult) -> Updates {
        self.in_flight.pop_front();
        let mut updates = Vec::with_capacity(result.outputs.len());
        for output in result.outputs {
            let group = self.group(output.slot);
            let Some((id, update)) = self.lanes[group].confirm(output) else { continue };
            if self.suspects.remove(&id) {
                // It has got further, so it makes way for the next suspect.
                self.lanes[group].requeue(id);
            }
            updates.push((id, update));
        }
        updates
    }

    /// The next step, if there is work for one and room in flight.
    pub fn next_plan(&mut self) -> Option<StepPlan> {
        let id = self.next_step.filter(|_| self.in_flight.len() < STEPS_IN_FLIGHT)?;
        let (gate, budget) = (self.gate(), self.step_tokens / self.lanes.len());
        let mut advances = Vec::new();
        self.lanes.iter_mut().for_each(|lane| lane.plan(budget, gate, &mut advances));
        if advances.is_empty() {
            return None;
        }
        self.steps_held = if matches!(gate, Gate::Closed) { self.steps_held + 1 } else { 0 };
        self.next_step = Some(StepId { number: id.number + 1, ..id });
        self.in_flight.push_back(advances.clone());
        let changes = self.lanes.iter_mut().flat_map(|lane| lane.changes.drain(..)).collect();
        Some(StepPlan { id, changes, advances })
    }

    /// The requests in the unanswered steps, with their rows in each.
    pub fn in_flight(&self) -> impl Iterator<Item = (RequestId, usize)> {
        let occupant = |slot| self.lanes[self.group(slot)].slots.occupant(slot);
        self.in_flight
            .iter()
            .flatten()
            .filter_map(move |one| Some((occupant(one.slot)?, one.tokens)))
    }

    /// A step is as slow as its slowest group. So while all groups decode, a prefill waits a little
    /// for company, and they slow one step instead of one each.
    fn gate(&self) -> Gate {
        if let Some(&suspect) = self.suspects.first() {
            return Gate::Only(suspect);
        }
        let all_busy = self.lanes.iter().all(|lane| lane.running().len() > 0);
        let prefilling = self.lanes.iter().filter(|lane| !lane.waiting().is_empty()).count();
        let lonely = (1..self.lanes.len()).contains(&prefilling);
        if all_busy && lonely && self.steps_held < LINE_UP_STEPS {
            Gate::Closed
        } else {
            Gate::Open
        }
    }

    fn group(&self, slot: Slot) -> usize {
        slot.group(self.lanes.len())
    }

    fn fail_waiting(
        &mut self,
        finish: &Finish,
        fails: impl Fn(RequestId, &Sequence) -> bool,
    ) -> Updates {
        let waiting = self.lanes.iter().flat_map(|lane| lane.waiting());
        let failure = |(&id, sequence): (_, &Sequence)| {
            fails(id, sequence)
                .then(|| (id, Update { finish: Some(finish.clone()), ..sequence.update() }))
        };
        let updates: Updates = waiting.filter_map(failure).collect();
        updates.iter().for_each(|&(id, _)| self.cancel(id));
        updates
    }
}
