//! Makes the ranks look like one machine: it is ready when all are, a step is done when all have
//! done it, and when one is lost the others start a new epoch with its successor.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lockstep_common::ids::{Epoch, PAGE_TOKENS};
use lockstep_common::plan::{StepPlan, StepResult};
use lockstep_common::settings::Settings;
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{
    Configure, Failure, NodeOrder, Offer, Open, Prepare, RankHello, RankOrder, node_order,
};
use tonic::Status;

use super::roster::Roster;
use super::service::{Link, News};

/// A rank that does not answer a new epoch is waited for about as long as loading it again would
/// take, within these bounds.
const GRACE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

/// A worker is dismissed when one of its ranks ends this often in a row before it has loaded.
const FALSE_STARTS: usize = 3;

/// A rank is replaced when it fails to join the others this often in a row.
const FAILED_JOINS: usize = 3;

/// What the engine needs to hear.
pub enum Report {
    Opened {
        epoch: Epoch,
        pages: usize,
        on_gpu: bool,
    },
    Stepped(StepResult),
    /// The open epoch has ended, for this reason. Its steps in flight will never be answered.
    Lost(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Waiting for every rank's offer.
    Gathering,
    /// Waiting for every rank to be ready.
    Opening,
    /// The steps from `answered` up to `sent` are in flight.
    Serving { answered: u64, sent: u64 },
}

pub struct Group {
    pub roster: Roster,
    configure: Configure,
    watchdog: Duration,
    /// The pool never grows, so ranks that survive an epoch can keep theirs.
    pages: usize,
    /// That of the first offer. Ranks on different kinds of device cannot form a group.
    device: Option<String>,
    epoch: Epoch,
    phase: Phase,
    /// When the present wait began.
    since: Instant,
    /// Until then, a failure stops start-up instead of starting a recovery.
    has_served: bool,
    ranks: Vec<Option<Member>>,
    false_starts: Vec<usize>,
}

struct Member {
    hello: RankHello,
    link: Link<RankOrder>,
    attached: Instant,
    load_time: Option<Duration>,
    offer: Option<Offer>,
    ready: bool,
    failed_joins: usize,
    /// Those that some other rank has yet to match.
    results: VecDeque<StepResult>,
}

impl Member {
    fn order(&self, order: Order) {
        self.link.send(RankOrder { order: Some(order) });
    }

    /// How long its offer may take. There is no limit on loading.
    fn grace(&self) -> Option<Duration> {
        self.load_time.filter(|_| self.offer.is_none()).map(|time| time.clamp(GRACE[0], GRACE[1]))
    }
}

/// An error means that the cluster cannot start.
type Outcome = Result<Option<Report>>;

impl Group {
    pub fn new(settings: &Settings, configure: Configure, roster: Roster) -> Self {
        Self {
            roster,
            configure,
            watchdog: settings.watchdog_timeout,
            pages: settings.max_total_tokens.map_or(usize::MAX, |tokens| tokens / PAGE_TOKENS),
            device: None,
            epoch: Epoch::default(),
            phase: Phase::Gathering,
            since: Instant::now(),
            has_served: false,
            ranks: (0..settings.tp_size).map(|_| None).collect(),
            false_starts: vec![0; settings.tp_size],
        }
    }

    pub fn send(&mut self, plan: StepPlan) {
        if let Phase::Serving { answered, sent } = &mut self.phase {
            if answered == sent {
                self.since = Instant::now();
            }
            *sent += 1;
            self.broadcast(Order::Plan(plan.into()));
        }
    }

    pub fn hear(&mut self, news: News) -> Outcome {
        match news {
            News::Enrolled(hello, link) => self.roster.enrol(&hello, link),
            News::NodeLeft { link } => {
                if let Some(node) = self.roster.leave(link) {
                    self.ranks[self.roster.ranks_of(node)].fill_with(|| None);
                    self.false_starts[self.roster.ranks_of(node)].fill(0);
                    return Ok(self.start_over(format!("node {node} is gone")));
                }
            }
            News::Attached(hello, link) => return Ok(self.attach(hello, link)),
            News::FromRank { rank, link, event } => {
                if self
                    .ranks
                    .get(rank)
                    .and_then(Option::as_ref)
                    .is_some_and(|it| it.link.id == link)
                {
                    return self.hear_rank(rank, event);
                }
            }
        }
        Ok(None)
    }

    /// When [`Group::expire`] is due. The watchdog times single steps, so no request is too long.
    pub fn deadline(&self) -> Option<Instant> {
        let has_loaded =
            |rank: &Option<Member>| rank.as_ref().is_some_and(|it| it.load_time.is_some());
        let patience = match self.phase {
            // While the group waits for a rank to load anyway, a slow one costs it nothing.
            Phase::Gathering if !self.ranks.iter().all(has_loaded) => return None,
            Phase::Gathering => self.members().filter_map(Member::grace).min()?,
            Phase::Serving { answered, sent } if answered == sent => return None,
            Phase::Serving { .. } => self.watchdog,
            // Forming a group is no step, and may take longer than any.
            Phase::Opening => self.watchdog.max(GRACE[1]),
        };
        Some(self.since + patience)
    }

    pub fn expire(&mut self) -> Outcome {
        let waited = self.since.elapsed();
        let late = |is_late: &dyn Fn(&Member) -> bool| {
            let ranks = self.members().filter(|member| is_late(member));
            ranks.map(|member| member.hello.rank as usize).collect::<Vec<_>>()
        };
        let (ranks, what) = match self.phase {
            Phase::Gathering => {
                let Some(&rank) =
                    late(&|member| member.grace().is_some_and(|it| it <= waited)).first()
                else {
                    return Ok(None);
                };
                return self.replace(rank, format!("rank {rank} is stuck"));
            }
            Phase::Opening => (late(&|member| !member.ready), "joining the other ranks".to_owned()),
            Phase::Serving { answered, .. } => {
                (late(&|member| member.results.is_empty()), format!("step {answered}"))
            }
        };
        let ranks = ranks.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", ");
        self.fail(format!("watchdog: {ranks} did not finish {what} in {waited:.1?}"))
    }

    fn attach(&mut self, hello: RankHello, link: Link<RankOrder>) -> Option<Report> {
        let rank = hello.rank as usize;
        self.roster.worker_of(rank)?;
        // Its predecessor's stream may not have ended yet.
        let lost = self.ranks[rank]
            .take()
            .and_then(|_| self.start_over(format!("rank {rank} has restarted")));
        let member = self.ranks[rank].insert(Member {
            hello,
            link,
            attached: Instant::now(),
            load_time: None,
            offer: None,
            ready: false,
            failed_joins: 0,
            results: VecDeque::new(),
        });
        member.order(Order::Configure(self.configure.clone()));
        member.order(Order::Prepare(Prepare { epoch: self.epoch.0 }));
        lost
    }

    fn hear_rank(&mut self, rank: usize, event: Option<Event>) -> Outcome {
        let (epoch, Some(member)) = (self.epoch.0, &mut self.ranks[rank]) else { return Ok(None) };
        match event {
            None => self.replace(rank, format!("rank {rank} is gone")),
            Some(Event::Failure(Failure { cause, epoch: None })) => {
                ensure!(self.has_served, "rank {rank}: {cause}");
                self.replace(rank, format!("rank {rank}: {cause}"))
            }
            Some(Event::Failure(failure)) if failure.epoch == Some(epoch) => {
                let cause = format!("rank {rank}: {}", failure.cause);
                member.failed_joins += usize::from(!member.ready);
                match member.failed_joins {
                    FAILED_JOINS.. => self.replace(rank, cause),
                    _ => self.fail(cause),
                }
            }
            Some(Event::Offer(offer)) if offer.epoch == epoch => {
                let (ours, theirs) =
                    (self.device.get_or_insert(offer.device.clone()), &offer.device);
                if ours != theirs {
                    let cause = format!(
                        "rank {rank} runs on {theirs}, but others on {ours}; set --device or LOCKSTEP_CPU_ISA"
                    );
                    self.ranks[rank] = None;
                    return self.dismiss_worker(rank, cause).map(|()| None);
                }
                member.load_time.get_or_insert(member.attached.elapsed());
                member.offer = Some(offer);
                self.false_starts[rank] = 0;
                self.open_if_gathered();
                Ok(None)
            }
            Some(Event::Ready(ready)) if ready.epoch == epoch => {
                (member.ready, member.failed_joins) = (true, 0);
                if !self.members().all(|member| member.ready) {
                    return Ok(None);
                }
                (self.phase, self.has_served) = (Phase::Serving { answered: 0, sent: 0 }, true);
                let on_gpu = self.device.as_deref() == Some("cuda");
                Ok(Some(Report::Opened { epoch: self.epoch, pages: self.pages, on_gpu }))
            }
            Some(Event::Result(result)) if result.epoch == epoch => {
                member.results.push_back(result.try_into()?);
                Ok(self.finished_step().map(Report::Stepped))
            }
            // Left over from an earlier epoch.
            Some(_) => Ok(None),
        }
    }

    fn open_if_gathered(&mut self) {
        let offers = self.ranks.iter().map(|member| member.as_ref()?.offer.as_ref());
        let Some(offers) = offers.collect::<Option<Vec<_>>>() else { return };
        self.pages = offers.iter().map(|offer| offer.pages as usize).fold(self.pages, usize::min);
        let contacts = offers.iter().map(|offer| offer.contact.clone()).collect();
        self.broadcast(Order::Open(Open {
            epoch: self.epoch.0,
            contacts,
            pages: self.pages as u32,
        }));
        (self.phase, self.since) = (Phase::Opening, Instant::now());
    }

    fn finished_step(&mut self) -> Option<StepResult> {
        let all_done = self.members().all(|member| !member.results.is_empty());
        let (true, Phase::Serving { answered, .. }) = (all_done, &mut self.phase) else {
            return None;
        };
        (*answered, self.since) = (*answered + 1, Instant::now());
        // Rank 0 comes last, and its result is the one with the tokens.
        self.ranks.iter_mut().flatten().rev().fold(None, |_, member| member.results.pop_front())
    }

    /// Has a rank's worker kill it, if it still runs, and start it again.
    fn replace(&mut self, rank: usize, cause: String) -> Outcome {
        let Some(member) = self.ranks[rank].take() else { return Ok(None) };
        self.false_starts[rank] += usize::from(member.load_time.is_none());
        if self.false_starts[rank] >= FALSE_STARTS {
            let times = format!("a rank ended {FALSE_STARTS} times while loading");
            self.dismiss_worker(rank, format!("{times}; the last time, {cause}"))?;
        } else if let Some(worker) = self.roster.worker_of(rank) {
            worker.send(NodeOrder { order: Some(node_order::Order::Replace(member.hello)) });
        }
        Ok(self.start_over(cause))
    }

    /// Makes room for a better node. A router that has served keeps its clients waiting for one.
    fn dismiss_worker(&mut self, rank: usize, cause: String) -> Result<()> {
        ensure!(self.has_served, cause);
        tracing::warn!("dismissed a worker: {cause}");
        if let Some(worker) = self.roster.worker_of(rank) {
            worker.end(Status::aborted(cause));
        }
        Ok(())
    }

    fn fail(&mut self, cause: String) -> Outcome {
        ensure!(self.has_served, cause);
        Ok(self.start_over(cause))
    }

    /// Offers are used up once an epoch opens, so from then on any change needs a new one.
    fn start_over(&mut self, cause: String) -> Option<Report> {
        let before = std::mem::replace(&mut self.phase, Phase::Gathering);
        if before != Phase::Gathering {
            (self.epoch.0, self.since) = (self.epoch.0 + 1, Instant::now());
            for member in self.ranks.iter_mut().flatten() {
                (member.offer, member.ready) = (None, false);
                member.results.clear();
            }
            self.broadcast(Order::Prepare(Prepare { epoch: self.epoch.0 }));
        }
        if let Phase::Serving { answered, .. } = before {
            return Some(Report::Lost(format!("{cause}, at step {answered}")));
        }
        tracing::warn!("{cause}");
        None
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.ranks.iter().flatten()
    }

    fn broadcast(&self, order: Order) {
        let orders = std::iter::repeat_n(order, self.ranks.len());
        self.members().zip(orders).for_each(|(member, order)| member.order(order));
    }
}
