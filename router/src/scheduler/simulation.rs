//! Drives the real scheduler from a seed, against fake ranks that answer late, stall and die while
//! clients come and cancel.
//!
//! The fake keeps a digest of the whole prefix in each place of each page, and checks every one
//! whenever a row attends. So a page that is shared, traded, evicted or reused wrongly fails at once.

use std::collections::{BTreeMap, HashMap};

use lockstep_common::ids::{PageId, Token};
use lockstep_common::plan::{Admission, Change, SlotOutput};
use lockstep_common::sampling::{Choice, Sampling, derive_seed};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::request::{Draft, Limits};

const VOCAB: u32 = 3;
const RARE_STOP: Token = VOCAB;
/// Computing this token kills the ranks.
const POISON: Token = VOCAB + 1;

fn digests(tokens: &[Token]) -> impl Iterator<Item = u64> {
    tokens.iter().scan(0, |digest, &token| {
        *digest = derive_seed(*digest, token.into());
        Some(*digest)
    })
}

fn choice(token: Token, digest: u64) -> Choice {
    Choice { token, logprob: -((digest % 1000) as f32), top: Vec::new() }
}

fn sample(digest: u64, seed: u64) -> Choice {
    let bits = derive_seed(digest, seed);
    choice(if bits.is_multiple_of(50) { RARE_STOP } else { (bits >> 32) as u32 % VOCAB }, digest)
}

/// Everything that a client has been told.
#[derive(Debug, Default, PartialEq)]
struct Answer {
    scored: Vec<Choice>,
    generated: Vec<Choice>,
    finish: Option<Finish>,
}

/// What the request gives with no scheduler at all.
fn alone(draft: &Draft) -> Answer {
    let prefixes: Vec<_> = digests(&draft.prompt).collect();
    let positions = draft.score_from.unwrap_or(usize::MAX)..draft.prompt.len();
    let scored = positions.map(|at| choice(draft.prompt[at], prefixes[at - 1])).collect();
    let mut answer = Answer { scored, generated: Vec::new(), finish: Some(Finish::Length) };
    let mut digest = prefixes[prefixes.len() - 1];
    for _ in 0..draft.max_new_tokens {
        let next = sample(digest, draft.sampling.seed);
        let token = next.token;
        answer.generated.push(next);
        digest = derive_seed(digest, token.into());
        if draft.stop_tokens.contains(&token) {
            answer.finish = Some(Finish::Stop(token));
            break;
        }
    }
    answer
}

#[derive(Default)]
struct FakeRank {
    /// An admission's `cached` moves on as its tokens get KV.
    seats: HashMap<Slot, (Admission, Vec<PageId>)>,
    /// By attention group and page.
    kv: HashMap<(usize, PageId), [u64; PAGE_TOKENS]>,
    groups: usize,
    rows: usize,
}

impl FakeRank {
    /// None if the step killed the ranks.
    fn run(&mut self, plan: StepPlan) -> Option<StepResult> {
        assert!(plan.advances.is_sorted_by_key(|advance| advance.slot.group(self.groups)));
        for (slot, change) in plan.changes {
            match change {
                Change::Admit(admission) => {
                    assert!(self.seats.keys().all(|taken| taken.index != slot.index));
                    self.seats.insert(slot, (*admission, Vec::new()));
                }
                Change::Map { first, pages } => {
                    let table = &mut self.seats.get_mut(&slot).unwrap().1;
                    table.splice(first..table.len().min(first + pages.len()), pages);
                }
                Change::Release => _ = self.seats.remove(&slot).unwrap(),
            }
        }
        let mut writers = HashMap::new();
        for &Advance { slot, tokens } in &plan.advances {
            let (seat, table) = &self.seats[&slot];
            for (at, digest) in digests(&seat.tokens).enumerate().skip(seat.cached).take(tokens) {
                if seat.tokens[at] == POISON {
                    return None;
                }
                let page = (slot.group(self.groups), table[at / PAGE_TOKENS]);
                assert_eq!(*writers.entry(page).or_insert(slot), slot, "two slots write one page");
                self.kv.entry(page).or_default()[at % PAGE_TOKENS..].fill(digest);
                self.rows += 1;
            }
        }
        let outputs = plan.advances.iter().filter_map(|&advance| self.attend(advance)).collect();
        Some(StepResult { id: plan.id, outputs })
    }

    fn attend(&mut self, Advance { slot, tokens }: Advance) -> Option<SlotOutput> {
        let (seat, table) = self.seats.get_mut(&slot).unwrap();
        let (start, end) = (seat.cached, seat.cached + tokens);
        let stored: Vec<_> = table
            .iter()
            .flat_map(|&page| self.kv[&(slot.group(self.groups), page)])
            .take(end)
            .collect();
        assert!(digests(&seat.tokens[..end]).eq(stored.iter().copied()), "a row reads foreign KV");

        let first = seat.score_from.unwrap_or(usize::MAX).max(start + 1);
        let scored = first..seat.prompt_len.min(end + 1);
        let scored: Vec<_> = scored.map(|at| choice(seat.tokens[at], stored[at - 1])).collect();
        let sampled =
            (end == seat.tokens.len()).then(|| sample(stored[end - 1], seat.sampling.seed));
        seat.cached = end;
        seat.tokens.extend(sampled.iter().map(|choice| choice.token));
        let output =
            SlotOutput { slot, scored, sampled: sampled.into_iter().collect(), failure: None };
        (!output.scored.is_empty() || !output.sampled.is_empty()).then_some(output)
    }
}

struct World {
    scheduler: Scheduler,
    capacity: Capacity,
    /// None between epochs.
    ranks: Option<FakeRank>,
    epochs: u32,
    in_flight: VecDeque<StepPlan>,
    /// Those that have neither finished nor cancelled.
    clients: BTreeMap<RequestId, (Draft, Answer)>,
    next_id: u64,
    retractions: usize,
}

impl World {
    fn new(policy: Policy, capacity: Capacity) -> Self {
        Self {
            scheduler: Scheduler::new(policy),
            capacity,
            ranks: None,
            epochs: 0,
            in_flight: VecDeque::new(),
            clients: BTreeMap::new(),
            next_id: 0,
            retractions: 0,
        }
    }

    fn submit(&mut self, draft: Draft) {
        let context = self.capacity.pages * PAGE_TOKENS;
        let request = Request::check(draft.clone(), Limits { vocab: 100, context }).unwrap();
        self.scheduler.submit(RequestId(self.next_id), request);
        self.clients.insert(RequestId(self.next_id), (draft, Answer::default()));
        self.next_id += 1;
    }

    fn plan(&mut self) {
        if self.ranks.is_none() {
            assert!(self.scheduler.next_plan().is_none());
            self.ranks =
                Some(FakeRank { groups: self.scheduler.lanes.len(), ..FakeRank::default() });
            self.epochs += 1;
            assert!(self.scheduler.open(Epoch(self.epochs), self.capacity).is_empty());
        }
        self.in_flight.extend(std::iter::from_fn(|| self.scheduler.next_plan()));
        assert!(self.in_flight.len() <= STEPS_IN_FLIGHT);
        assert!(self.clients.is_empty() || !self.in_flight.is_empty(), "the scheduler is stuck");
        let rows = |plan: &StepPlan| plan.advances.iter().map(|one| one.tokens).sum::<usize>();
        assert!(self.in_flight.iter().all(|plan| rows(plan) <= self.capacity.step_tokens));
    }

    fn answer(&mut self) {
        let Some((plan, ranks)) = self.in_flight.pop_front().zip(self.ranks.as_mut()) else {
            return;
        };
        match ranks.run(plan) {
            Some(result) => {
                let updates = self.scheduler.confirm(result);
                self.deliver(updates);
            }
            None => self.lose_ranks(),
        }
    }

    fn lose_ranks(&mut self) {
        if self.ranks.take().is_some() {
            self.in_flight.clear();
            let updates = self.scheduler.close();
            self.deliver(updates);
        }
    }

    fn deliver(&mut self, updates: Updates) {
        for (id, update) in updates {
            let (draft, answer) = self.clients.get_mut(&id).expect("an update for nobody");
            answer.scored.extend(update.scored);
            answer.generated.extend(update.generated);
            answer.finish = update.finish;
            match &answer.finish {
                None => continue,
                Some(Finish::Failed(_)) => {
                    assert!(draft.prompt.contains(&POISON), "an innocent failed")
                }
                Some(_) => assert_eq!(*answer, alone(draft)),
            }
            self.retractions += update.retractions;
            self.clients.remove(&id);
        }
    }

    fn audit(&self) {
        self.scheduler.lanes.iter().for_each(Lane::audit);
    }

    fn drain(&mut self) {
        while !self.clients.is_empty() {
            self.plan();
            self.answer();
            self.audit();
        }
        assert!(
            self.scheduler.lanes.iter().all(|lane| lane.load == 0 && lane.running().len() == 0)
        );
    }
}

fn roomy_world(groups: usize, step_tokens: usize) -> World {
    let policy = Policy { groups, slots: 16, prefix_cache: true, conservativeness: 1.0 };
    World::new(policy, Capacity { pages: 100, step_tokens })
}

fn draft(prompt: Vec<Token>, max_new_tokens: usize) -> Draft {
    let (stop_tokens, sampling) = (Vec::new(), Sampling::GREEDY);
    Draft {
        prompt,
        max_new_tokens,
        stop_tokens,
        sampling,
        steering: Default::default(),
        top_logprobs: 0,
        score_from: None,
    }
}

/// Prompts are cut from a few stems, and seeds repeat, so prefixes and whole outputs coincide.
fn random_draft(rng: &mut SmallRng, context: usize) -> Draft {
    let (stem, len) = (rng.random_range(0..3), rng.random_range(1..context.min(100)));
    let own_from = rng.random_range(0..2 * len);
    let token = |at| match at < own_from {
        true => derive_seed(stem, at as u64) as u32 % VOCAB,
        false => rng.random_range(0..VOCAB),
    };
    let mut draft =
        draft((0..len).map(token).collect(), rng.random_range(0..=(context - len).min(80)));
    draft.sampling = Sampling { temperature: 1.0, seed: rng.random_range(0..2), ..draft.sampling };
    if rng.random_bool(0.02) {
        draft.prompt[rng.random_range(0..len)] = POISON;
    }
    draft.stop_tokens.extend(rng.random_bool(0.5).then_some(RARE_STOP));
    draft.score_from = (len > 1 && rng.random_bool(0.2)).then(|| rng.random_range(1..len));
    draft
}

/// Returns how many retractions the finished requests went through.
fn simulate(seed: u64) -> usize {
    let mut rng = SmallRng::seed_from_u64(seed);
    let policy = Policy {
        groups: rng.random_range(1..4),
        slots: rng.random_range(3..12),
        prefix_cache: rng.random_bool(0.9),
        conservativeness: rng.random_range(0.0..2.0),
    };
    let capacity = Capacity {
        pages: rng.random_range(1..24),
        step_tokens: [5, 16, 37, 200][rng.random_range(0..4)],
    };
    let mut world = World::new(policy, capacity);
    for _ in 0..300 {
        match rng.random_range(0..200) {
            0..12 => world.submit(random_draft(&mut rng, capacity.pages * PAGE_TOKENS)),
            12..16 => {
                let id = RequestId(rng.random_range(0..=world.next_id));
                world.clients.remove(&id);
                world.scheduler.cancel(id);
            }
            // A suspect that dies alone counts as guilty, so chance spares the suspects.
            16..18 if world.scheduler.suspects.is_empty() => world.lose_ranks(),
            18..100 => world.plan(),
            _ => world.answer(),
        }
        world.audit();
    }
    world.drain();
    world.retractions
}

/// `SIMULATION_SEEDS=100000` runs more of them.
#[test]
fn every_request_gets_what_it_would_get_alone() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(1000, |count| count.parse().unwrap());
    let run = |seed| {
        std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let retractions: usize = (0..seeds).map(run).sum();
    assert!(retractions as u64 > seeds, "only {retractions} retractions were exercised");
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    for step_tokens in [7, 64, 1000] {
        let mut world = roomy_world(1, step_tokens);
        for own in 0..8 {
            world.submit(draft([vec![1; 10 * PAGE_TOKENS], vec![10 + own; 5]].concat(), 1));
        }
        world.drain();
        assert_eq!(world.ranks.unwrap().rows, 10 * PAGE_TOKENS + 8 * 5);
    }
}

#[test]
fn a_request_goes_to_the_group_that_has_its_prefix_unless_that_is_far_busier() {
    let mut world = roomy_world(2, 1000);
    (1..3).for_each(|token| world.submit(draft(vec![token; 100], 1)));
    world.drain();
    let waiting = |world: &World| [0, 1].map(|group| world.scheduler.lanes[group].waiting().len());
    (0..3).for_each(|_| world.submit(draft(vec![2; 100], 1)));
    assert_eq!(waiting(&world), [0, 3]);
    (0..9).for_each(|_| world.submit(draft(vec![2; 100], 1)));
    assert_eq!(waiting(&world), [4, 8]);
}

#[test]
fn a_prefill_waits_a_few_steps_for_one_in_the_other_group() {
    for (company, expected_steps) in [(false, LINE_UP_STEPS), (true, 0)] {
        let mut world = roomy_world(2, 1000);
        (1..3).for_each(|token| world.submit(draft(vec![token; 10], 100)));
        world.plan();
        (0..=usize::from(company)).for_each(|_| world.submit(draft(vec![0; 50], 1)));
        let admits = |_: &usize| {
            world.answer();
            world.plan();
            world.in_flight[1].advances.len() > 2
        };
        assert_eq!((0..100).find(admits), Some(expected_steps));
    }
}

#[test]
fn a_step_may_yield_several_tokens_but_never_passes_the_limit() {
    let mut world = roomy_world(1, 8);
    world.submit(draft(vec![1], 3));
    world.plan();
    let StepPlan { id, advances, .. } = &world.in_flight[0];
    let sampled: Vec<_> = (0..5).map(|token| choice(token, 0)).collect();
    let output = SlotOutput {
        slot: advances[0].slot,
        scored: Vec::new(),
        sampled: sampled.clone(),
        failure: None,
    };
    let (_, update) = &world.scheduler.confirm(StepResult { id: *id, outputs: vec![output] })[0];
    assert_eq!((&update.generated[..], &update.finish), (&sampled[..3], &Some(Finish::Length)));
}
