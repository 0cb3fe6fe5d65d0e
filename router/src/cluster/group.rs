//! Makes the ranks look like one machine: it is ready when all are, and a step is done when all
//! have done it.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::ids::{Epoch, PAGE_TOKENS};
use lockstep_common::model::ModelConfig;
use lockstep_common::plan::{StepPlan, StepResult};
use lockstep_common::settings::Settings;
use lockstep_common::split::share;
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{Assignment, Configure, Offer, Open, Prepare, RankOrder};
use tonic::Status;

use super::service::{News, Outbox, Verdict};

/// What the engine needs to hear.
pub enum Report {
    Opened { epoch: Epoch, pages: usize, on_gpu: bool },
    Stepped(StepResult),
}

pub struct Group {
    configure: Configure,
    max_pages: usize,
    epoch: Epoch,
    nodes: Vec<Option<Outbox<Assignment>>>,
    ranks: Vec<Option<Member>>,
}

struct Member {
    outbox: Outbox<RankOrder>,
    offer: Option<Offer>,
    ready: bool,
    /// Those that some other rank has yet to match.
    results: VecDeque<StepResult>,
}

impl Member {
    /// A rank that has gone is reported by its stream.
    fn order(&self, order: Order) {
        let _ = self.outbox.send(Ok(RankOrder { order: Some(order) }));
    }
}

impl Group {
    pub fn new(settings: &Settings, model: &ModelConfig) -> Result<Self> {
        Ok(Self {
            configure: Configure {
                settings: serde_json::to_string(settings)?,
                model: serde_json::to_string(model)?,
            },
            max_pages: settings.max_total_tokens.map_or(usize::MAX, |tokens| tokens / PAGE_TOKENS),
            epoch: Epoch::default(),
            nodes: (0..settings.nnodes).map(|_| None).collect(),
            ranks: (0..settings.tp_size).map(|_| None).collect(),
        })
    }

    pub fn send(&self, plan: StepPlan) {
        self.broadcast(Order::Plan(plan.into()));
    }

    /// An error means that the group cannot serve any more.
    pub fn hear(&mut self, news: News) -> Result<Option<Report>> {
        match news {
            News::Enrolled { node, outbox, verdict } => self.enrol(node, outbox, verdict),
            News::Attached { rank, outbox, verdict } => self.attach(rank, outbox, verdict),
            News::Said { rank, event } => return self.hear_rank(rank, event),
            News::NodeLeft { node } => bail!("node {node} has left"),
            News::RankLeft { rank } => bail!("rank {rank} has left"),
        }
        Ok(None)
    }

    /// Tells the workers why the router stops, and returns once they have been told.
    pub async fn dismiss(self, cause: &str) {
        for outbox in self.nodes.iter().flatten() {
            let _ = outbox.send(Err(Status::aborted(cause)));
            outbox.closed().await;
        }
    }

    fn enrol(&mut self, node: usize, outbox: Outbox<Assignment>, verdict: Verdict) {
        if claim(&mut self.nodes, node, "node rank", outbox.clone(), verdict) {
            let ranks = share(self.ranks.len(), self.nodes.len(), node).map(|rank| rank as u32);
            let settings = self.configure.settings.clone();
            let _ = outbox.send(Ok(Assignment { ranks: ranks.collect(), settings }));
            if self.nodes.len() > 1 {
                let joined = self.nodes.iter().flatten().count();
                tracing::info!("node {node} has joined, {joined} of {}", self.nodes.len());
            }
        }
    }

    fn attach(&mut self, rank: usize, outbox: Outbox<RankOrder>, verdict: Verdict) {
        let member = Member { outbox, offer: None, ready: false, results: VecDeque::new() };
        if claim(&mut self.ranks, rank, "rank", member, verdict)
            && let Some(member) = &self.ranks[rank]
        {
            member.order(Order::Configure(self.configure.clone()));
            member.order(Order::Prepare(Prepare { epoch: self.epoch.0 }));
        }
    }

    fn hear_rank(&mut self, rank: usize, event: Event) -> Result<Option<Report>> {
        let member = self.ranks[rank].as_mut().context("a rank spoke before it attached")?;
        match event {
            Event::Offer(offer) => {
                member.offer = Some(offer);
                if let Some(offers) = self.offers() {
                    let contacts = offers.iter().map(|offer| offer.contact.clone()).collect();
                    let pages = self.agree(&offers)? as u32;
                    self.broadcast(Order::Open(Open { epoch: self.epoch.0, contacts, pages }));
                }
                Ok(None)
            }
            Event::Ready(_) => {
                member.ready = true;
                let Some(offers) = self.offers().filter(|_| self.all(|member| member.ready)) else {
                    return Ok(None);
                };
                let (pages, on_gpu) = (self.agree(&offers)?, offers[0].device == "cuda");
                Ok(Some(Report::Opened { epoch: self.epoch, pages, on_gpu }))
            }
            Event::Result(result) => {
                member.results.push_back(result.try_into()?);
                if !self.all(|member| !member.results.is_empty()) {
                    return Ok(None);
                }
                // Rank 0 comes last, and its result is the one with the tokens.
                let results =
                    self.ranks.iter_mut().flatten().rev().map(|one| one.results.pop_front());
                Ok(results.fold(None, |_, result| result).map(Report::Stepped))
            }
            Event::Failure(failure) => bail!("rank {rank}: {}", failure.cause),
            Event::Hello(_) => bail!("rank {rank} said hello twice"),
        }
    }

    /// The pool that fits on every rank.
    fn agree(&self, offers: &[&Offer]) -> Result<usize> {
        for (rank, offer) in offers.iter().enumerate() {
            let (first, other) = (&offers[0].device, &offer.device);
            ensure!(
                first == other,
                "rank 0 runs on {first}, but rank {rank} on {other}; set --device"
            );
        }
        Ok(offers.iter().map(|offer| offer.pages as usize).fold(self.max_pages, usize::min))
    }

    fn offers(&self) -> Option<Vec<&Offer>> {
        self.ranks.iter().map(|member| member.as_ref()?.offer.as_ref()).collect()
    }

    fn all(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.ranks.iter().all(|member| member.as_ref().is_some_and(&test))
    }

    fn broadcast(&self, order: Order) {
        let orders = std::iter::repeat_n(order, self.ranks.len());
        self.ranks.iter().flatten().zip(orders).for_each(|(member, order)| member.order(order));
    }
}

/// Gives a caller its place if that exists and is free, and tells it either way.
fn claim<T>(
    places: &mut [Option<T>],
    index: usize,
    kind: &str,
    caller: T,
    verdict: Verdict,
) -> bool {
    let count = places.len();
    let answer = match places.get_mut(index) {
        None => Err(Status::out_of_range(format!("{kind} {index} is not below {count}"))),
        Some(Some(_)) => Err(Status::already_exists(format!("{kind} {index} is taken"))),
        Some(None) => Ok(()),
    };
    let granted = answer.is_ok() & verdict.send(answer).is_ok();
    if granted {
        places[index] = Some(caller);
    }
    granted
}
