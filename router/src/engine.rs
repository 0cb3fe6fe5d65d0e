//! The thin loop that feeds the scheduler: requests from the routes, and results from the ranks.

use std::collections::HashMap;

use anyhow::{Result, bail};
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::settings::Settings;
use tokio::sync::mpsc::UnboundedSender;

use crate::cluster::{Cluster, Report};
use crate::handle::{Command, Inbox, RequestId};
use crate::request::{Limits, Update};
use crate::scheduler::{Capacity, Scheduler};

struct Engine {
    scheduler: Scheduler,
    clients: HashMap<RequestId, UnboundedSender<Update>>,
}

/// Serves until the cluster fails or the routes are gone. `limits` are the model's own.
pub async fn run(
    cluster: &mut Cluster,
    mut inbox: Inbox,
    settings: &Settings,
    mut limits: Limits,
) -> Result<()> {
    let Report::Opened { epoch, pages, on_gpu } = cluster.next_report().await? else {
        bail!("the ranks took a step before they were ready");
    };
    let capacity = Capacity {
        pages,
        slots: settings.max_running_requests,
        step_tokens: settings.step_tokens(on_gpu),
        prefix_cache: !settings.disable_radix_cache,
    };
    let mut engine = Engine { scheduler: Scheduler::new(epoch, capacity), clients: HashMap::new() };

    let pool = pages * PAGE_TOKENS;
    if pool < limits.context {
        tracing::warn!(
            "the context is lowered from {} to the KV pool's {pool} tokens",
            limits.context
        );
        limits.context = pool;
    }
    inbox.limits.send_replace(Some(limits));
    tracing::info!("ready, with a context of {} tokens and a KV pool of {pool}", limits.context);

    let mut commands = Vec::new();
    loop {
        tokio::select! {
            report = cluster.next_report() => engine.hear(report?)?,
            // All at once, so that requests which arrive together share a step.
            count = inbox.commands.recv_many(&mut commands, usize::MAX) => match count {
                0 => return Ok(()),
                _ => commands.drain(..).for_each(|command| engine.obey(command)),
            },
        }
        while let Some(plan) = engine.scheduler.next_plan() {
            cluster.send(plan);
        }
    }
}

impl Engine {
    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit { id, request, updates } => {
                self.clients.insert(id, updates);
                self.scheduler.submit(id, request);
            }
            Command::Cancel(id) => {
                self.clients.remove(&id);
                self.scheduler.cancel(id);
            }
        }
    }

    fn hear(&mut self, report: Report) -> Result<()> {
        let Report::Stepped(result) = report else { bail!("the ranks were ready twice") };
        for (id, update) in self.scheduler.confirm(result) {
            let finished = update.finish.is_some();
            // A client that has gone has also sent a cancel.
            let _ = self.clients[&id].send(update);
            if finished {
                self.clients.remove(&id);
            }
        }
        Ok(())
    }
}
