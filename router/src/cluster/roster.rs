//! Which workers are here, and whether one that calls may join.

use std::ops::Range;

use anyhow::Result;
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::Settings;
use lockstep_common::split::share;
use lockstep_proto::cluster::node_order::Order;
use lockstep_proto::cluster::{Assignment, Draining, NodeHello, NodeOrder};
use serde_json::Value;
use tonic::Status;

use super::service::Link;

pub struct Roster {
    settings: Value,
    model: String,
    /// The router's own digest of the weights if it has them, and else the first worker's.
    weights: Option<u64>,
    ranks: usize,
    nodes: Vec<Option<Link<NodeOrder>>>,
    draining: bool,
}

impl Roster {
    pub fn new(settings: &Settings, model: &ModelConfig, weights: Option<u64>) -> Result<Self> {
        Ok(Self {
            settings: serde_json::to_value(settings)?,
            model: serde_json::to_string(model)?,
            weights,
            ranks: settings.tp_size,
            nodes: (0..settings.nnodes).map(|_| None).collect(),
            draining: false,
        })
    }

    pub fn ranks_of(&self, node: usize) -> Range<usize> {
        share(self.ranks, self.nodes.len(), node)
    }

    /// The worker that runs `rank`, if it is here.
    pub fn worker_of(&self, rank: usize) -> Option<&Link<NodeOrder>> {
        self.nodes[(0..self.nodes.len()).find(|&node| self.ranks_of(node).contains(&rank))?]
            .as_ref()
    }

    pub fn workers(&self) -> impl Iterator<Item = &Link<NodeOrder>> {
        self.nodes.iter().flatten()
    }

    pub fn enrol(&mut self, hello: &NodeHello, link: Link<NodeOrder>) {
        let node = hello.node_rank as usize;
        if let Err(cause) = self.examine(hello) {
            tracing::warn!("refused a worker: {cause}");
            return link.end(Status::failed_precondition(cause));
        }
        if self.nodes[node].is_some() {
            return link.end(Status::already_exists(format!("node rank {node} is taken")));
        }
        self.weights = self.weights.or(hello.weights);
        let ranks = self.ranks_of(node).map(|rank| rank as u32).collect();
        link.send(NodeOrder { order: Some(Order::Assignment(Assignment { ranks })) });
        self.nodes[node] = Some(link);
        if self.draining {
            self.announce_drain();
        }
        if self.nodes.len() > 1 {
            tracing::info!(
                "node {node} has joined, {} of {}",
                self.workers().count(),
                self.nodes.len()
            );
        }
    }

    pub fn announce_drain(&mut self) {
        self.draining = true;
        for worker in self.workers() {
            worker.send(NodeOrder { order: Some(Order::Draining(Draining {})) });
        }
    }

    /// Returns the node that the link belonged to.
    pub fn leave(&mut self, link: u64) -> Option<usize> {
        let node =
            self.nodes.iter().position(|node| node.as_ref().is_some_and(|it| it.id == link))?;
        self.nodes[node] = None;
        Some(node)
    }

    fn examine(&self, hello: &NodeHello) -> Result<(), String> {
        let (node, nodes) = (hello.node_rank as usize, self.nodes.len());
        if node >= nodes {
            return Err(format!("--node-rank {node} is not below --nnodes {nodes}"));
        }
        for (name, theirs) in &hello.settings {
            let (flag, ours) = (name.replace('_', "-"), self.settings[name].to_string());
            if *theirs != ours {
                let (flag, theirs) = (flag.escape_debug(), theirs.escape_debug());
                return Err(format!(
                    "--{flag} is {theirs} on node {node}, but {ours} on the router"
                ));
            }
        }
        if hello.model != self.model {
            return Err(format!("node {node} has another model's config.json than the router"));
        }
        if self.weights.is_some() && hello.weights != self.weights {
            return Err(format!("node {node} has other weights than the rest of the cluster"));
        }
        Ok(())
    }
}
