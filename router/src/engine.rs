//! The thin loop that feeds the scheduler: requests from the routes, and news of the ranks.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::time::Instant;

use anyhow::Result;
use lockstep_common::ids::{Epoch, PAGE_TOKENS};
use lockstep_common::settings::Settings;
use tokio::sync::watch;

use crate::cluster::{Cluster, Report, sleep_until};
use crate::handle::{Client, Command, Figures, Inbox, RequestId, SHUTTING_DOWN, State};
use crate::request::{Finish, Limits, Update};
use crate::scheduler::{Capacity, Policy, Scheduler, Updates};
use crate::throughput::Throughput;

const RANKS_LOST: &str = "ranks were lost, and have not come back within --recovery-timeout";

struct Engine<'a> {
    settings: &'a Settings,
    limits: Limits,
    scheduler: Scheduler,
    clients: HashMap<RequestId, Client>,
    state: watch::Sender<State>,
    /// When the ranks were lost, for as long as requests wait for them.
    lost_at: Option<Instant>,
    /// Once the router is told to stop, when the requests that it has must be done.
    drained_by: Option<Instant>,
    steps: u64,
    pool_tokens: usize,
    throughput: Throughput,
}

/// Serves until `stop`, and then finishes the requests that it has. Fails if the cluster cannot
/// start. `limits` are the model's.
pub async fn run(
    cluster: &mut Cluster,
    inbox: Inbox,
    settings: &Settings,
    limits: Limits,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let Inbox { mut commands, state } = inbox;
    let scheduler = Scheduler::new(Policy {
        groups: settings.attention_groups(),
        slots: settings.max_running_requests,
        prefix_cache: !settings.disable_radix_cache,
        conservativeness: settings.schedule_conservativeness as f32,
    });
    let clients = HashMap::new();
    let mut engine = Engine {
        settings,
        limits,
        scheduler,
        clients,
        state,
        lost_at: None,
        drained_by: None,
        steps: 0,
        pool_tokens: 0,
        throughput: Throughput::default(),
    };
    let (mut arrived, mut stop) = (Vec::new(), pin!(stop));
    while engine.drained_by.is_none() || !engine.clients.is_empty() {
        tokio::select! {
            report = cluster.next_report() => engine.hear(report?),
            // All at once, so that requests which arrive together share a step.
            count = commands.recv_many(&mut arrived, usize::MAX) => match count {
                0 => return Ok(()),
                _ => arrived.drain(..).for_each(|command| engine.obey(command)),
            },
            () = sleep_until(engine.lost_at.map(|at| at + settings.recovery_timeout)) => engine.give_up(),
            () = &mut stop, if engine.drained_by.is_none() => {
                engine.drain();
                cluster.announce_drain();
            }
            () = sleep_until(engine.drained_by) => {
                tracing::warn!("--drain-timeout cuts {} requests short", engine.clients.len());
                break;
            }
        }
        while let Some(plan) = engine.scheduler.next_plan() {
            cluster.send(plan);
        }
    }
    Ok(())
}

impl Engine<'_> {
    fn obey(&mut self, command: Command) {
        match command {
            // The state can change between a route's look at it and this.
            Command::Submit { id, request, client } => match self.state.borrow().limits() {
                Ok(limits) if request.prompt.len() + request.max_new_tokens <= limits.context => {
                    self.clients.insert(id, client);
                    self.scheduler.submit(id, *request);
                }
                refusal => {
                    let cause = refusal.err().unwrap_or("the context has just been lowered");
                    let finish = Some(Finish::Unavailable(cause.into()));
                    client.finish(Update { finish, ..Update::default() });
                }
            },
            Command::Cancel(id) => {
                self.clients.remove(&id);
                self.scheduler.cancel(id);
            }
            Command::Abort(name) => {
                let is_named =
                    |client: &Client| name.as_ref().is_none_or(|it| client.answers_to(it));
                let named = self.clients.iter().filter(|(_, client)| is_named(client));
                let updates = self.scheduler.abort(&named.map(|(&id, _)| id).collect());
                self.deliver(updates);
            }
            Command::Flush(answer) => _ = answer.send(self.scheduler.flush()),
            Command::Inspect(answer) => _ = answer.send(self.figures()),
        }
        self.count(0);
    }

    fn figures(&self) -> Figures {
        let Self { steps, pool_tokens, .. } = *self;
        Figures {
            requests: self.clients.len(),
            steps,
            pool_tokens,
            throughput: self.throughput.last,
        }
    }

    fn count(&mut self, tokens: usize) {
        self.throughput.record(Instant::now(), tokens, !self.clients.is_empty());
    }

    fn hear(&mut self, report: Report) {
        let updates = match report {
            Report::Stepped(result) => {
                self.steps += 1;
                self.scheduler.confirm(result)
            }
            Report::Opened { epoch, pages, on_gpu } => self.open(epoch, pages, on_gpu),
            Report::Lost(cause) => {
                tracing::warn!("{cause}, with {} in flight; recovering", self.in_flight());
                self.lost_at = Some(Instant::now());
                self.publish(State::Recovering(self.limits));
                self.scheduler.close()
            }
        };
        self.deliver(updates);
    }

    fn open(&mut self, epoch: Epoch, pages: usize, on_gpu: bool) -> Updates {
        let (pool, context) = (pages * PAGE_TOKENS, self.limits.context);
        self.pool_tokens = pool;
        if pool < context {
            tracing::warn!("the context is lowered from {context} to the KV pool's {pool} tokens");
            self.limits.context = pool;
        }
        let (context, pools) = (self.limits.context, pool * self.settings.attention_groups());
        match self.lost_at.take() {
            Some(at) => tracing::info!("recovered after {:.1?}", at.elapsed()),
            None => tracing::info!("ready, with a context of {context} tokens and KV for {pools}"),
        }
        self.publish(State::Serving(self.limits));
        self.scheduler
            .open(epoch, Capacity { pages, step_tokens: self.settings.step_tokens(on_gpu) })
    }

    /// Stops keeping clients waiting. The ranks are still welcome back.
    fn give_up(&mut self) {
        tracing::error!("{RANKS_LOST}");
        self.lost_at = None;
        self.publish(State::Unavailable(RANKS_LOST));
        let updates = self.scheduler.give_up(&Finish::Unavailable(RANKS_LOST.into()));
        self.deliver(updates);
    }

    fn drain(&mut self) {
        tracing::info!("stopping once {} requests have finished", self.clients.len());
        self.publish(State::Unavailable(SHUTTING_DOWN));
        self.drained_by = Some(Instant::now() + self.settings.drain_timeout);
    }

    /// Nothing that the ranks do opens the routes again during a drain.
    fn publish(&self, state: State) {
        if self.drained_by.is_none() {
            self.state.send_replace(state);
        }
    }

    fn in_flight(&self) -> String {
        const LISTED: usize = 8;
        let mut requests = BTreeMap::new();
        self.scheduler
            .in_flight()
            .for_each(|(id, rows)| *requests.entry(id.0).or_insert(0) += rows);
        let listed =
            requests.iter().take(LISTED).map(|(id, rows)| format!("request {id}: {rows} tokens"));
        let more = if requests.len() > LISTED { ", …" } else { "" };
        format!("{} requests ({}{more})", requests.len(), listed.collect::<Vec<_>>().join(", "))
    }

    fn deliver(&mut self, updates: Updates) {
        let tokens = updates.iter().map(|(_, update)| update.generated.len()).sum();
        for (id, update) in updates {
            match update.finish {
                None => self.clients[&id].send(update),
                Some(_) => self.clients.remove(&id).expect("it finishes once").finish(update),
            }
        }
        self.count(tokens);
    }
}
