//! A rank's stream to the router, as blocking calls. The network has a thread of its own, so it
//! stays answered however long a step takes.

use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Context, Result};
use lockstep_common::settings::cluster_token;
use lockstep_common::telemetry::{one_line, stop_signal};
use lockstep_kernels::Interrupt;
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{Failure, RankEvent, RankHello, RankOrder};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::link::{self, Route};

pub struct Line {
    orders: mpsc::Receiver<Order>,
    pub events: Events,
    /// Called as soon as the router ends an epoch, since this rank may be waiting for a dead peer.
    pub on_prepare: Arc<OnceLock<Interrupt>>,
}

#[derive(Clone)]
pub struct Events(UnboundedSender<RankEvent>);

impl Line {
    pub fn open(router: &Route, rank: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, outgoing) = unbounded_channel();
        let events = Events(sender);
        events.send(Event::Hello(RankHello { rank: rank as u32, process: std::process::id() }));
        let attach = async {
            // Ctrl-C and service managers signal a whole group of processes. This one must outlast
            // a drain, and its supervisor ends it.
            let _ignored = stop_signal()?;
            let outgoing = UnboundedReceiverStream::new(outgoing);
            let request = link::with_token(outgoing, cluster_token().as_deref());
            link::connect(router.endpoint()?).await?.attach(request).await.map_err(link::words)
        };
        let mut incoming =
            runtime.block_on(attach).context("cannot attach to the router")?.into_inner();

        let (sender, orders) = mpsc::channel();
        let on_prepare = Arc::<OnceLock<Interrupt>>::default();
        let interrupt = on_prepare.clone();
        let forward = async move {
            while let Ok(Some(RankOrder { order: Some(order) })) = incoming.message().await {
                if let (Order::Prepare(_), Some(interrupt)) = (&order, interrupt.get()) {
                    interrupt();
                }
                let _ = sender.send(order);
            }
            super::end_process()
        };
        std::thread::Builder::new()
            .name("network".into())
            .spawn(move || runtime.block_on(forward))?;
        Ok(Self { orders, events, on_prepare })
    }

    /// If the router goes, the process ends.
    pub fn next(&self) -> Result<Order> {
        self.orders.recv().context("the network thread has ended")
    }
}

impl Events {
    pub fn send(&self, event: Event) {
        let _ = self.0.send(RankEvent { event: Some(event) });
    }

    /// A failure outside any epoch means that this process cannot serve at all.
    pub fn fail(&self, epoch: Option<u32>, error: &anyhow::Error) {
        self.send(Event::Failure(Failure { epoch, cause: one_line(error) }));
    }
}
