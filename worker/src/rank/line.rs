//! A rank's stream to the router, as blocking calls. The network has a thread of its own, so it
//! stays answered however long a step takes.

use std::net::SocketAddr;
use std::sync::mpsc;

use anyhow::{Context, Result};
use lockstep_common::settings::cluster_token;
use lockstep_common::telemetry::one_line;
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{Failure, RankEvent, RankHello, RankOrder};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::link;

pub struct Line {
    orders: mpsc::Receiver<Order>,
    pub events: Events,
}

#[derive(Clone)]
pub struct Events(UnboundedSender<RankEvent>);

impl Line {
    pub fn open(router: SocketAddr, rank: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (sender, outgoing) = unbounded_channel();
        let events = Events(sender);
        events.send(Event::Hello(RankHello { rank: rank as u32 }));
        let attach = async {
            let outgoing = UnboundedReceiverStream::new(outgoing);
            let request = link::with_token(outgoing, cluster_token().as_deref());
            link::connect(router).await?.attach(request).await.map_err(link::words)
        };
        let mut incoming =
            runtime.block_on(attach).context("cannot attach to the router")?.into_inner();

        let (sender, orders) = mpsc::channel();
        let forward = async move {
            while let Ok(Some(RankOrder { order: Some(order) })) = incoming.message().await
                && sender.send(order).is_ok()
            {}
        };
        std::thread::Builder::new()
            .name("network".into())
            .spawn(move || runtime.block_on(forward))?;
        Ok(Self { orders, events })
    }

    /// None once the router has gone.
    pub fn next(&self) -> Option<Order> {
        self.orders.recv().ok()
    }
}

impl Events {
    /// If the router has gone, [`Line::next`] says so.
    pub fn send(&self, event: Event) {
        let _ = self.0.send(RankEvent { event: Some(event) });
    }

    pub fn fail(&self, error: &anyhow::Error) {
        self.send(Event::Failure(Failure { cause: one_line(error) }));
    }
}
