//! Finds the router, and keeps this node's ranks running for as long as it is there.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lockstep_common::files::{ModelFiles, Need};
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{LoadFormat, NodeSettings, Settings, TOKEN_VARIABLE};
use lockstep_common::{VERSION, telemetry};
use lockstep_proto::cluster::cluster_client::ClusterClient;
use lockstep_proto::cluster::node_order::Order;
use lockstep_proto::cluster::{NodeHello, Version};
use tokio::process::Command;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::link;
use crate::rank::Launch;

const RETRY: Duration = Duration::from_millis(100);

/// How long a worker tries for a place that is taken: its predecessor may not be missed yet.
const PLACE_PATIENCE: Duration = Duration::from_secs(6);

pub struct Node {
    pub node_rank: usize,
    /// The router's host and port.
    pub router: String,
    pub token: Option<String>,
    /// Where the model is on this node, if not where the router has it.
    pub model_path: Option<String>,
    pub local: NodeSettings,
    /// Settings that the router must share, as JSON by name.
    pub expected: HashMap<String, String>,
}

impl Node {
    /// Is a worker until it is told to stop.
    pub async fn work(&self) -> Result<()> {
        let stop = telemetry::stop_signal()?;
        tokio::select! {
            () = stop => Ok(()),
            outcome = self.supervise() => outcome,
        }
    }

    /// Serves one router after another. It returns only if one refuses or dismisses this node.
    pub async fn supervise(&self) -> Result<()> {
        let mut first_refused = None;
        loop {
            let Err(error) = self.serve_router().await else { continue };
            let status = error.downcast::<Status>()?;
            match status.code() {
                Code::AlreadyExists
                    if first_refused.get_or_insert_with(Instant::now).elapsed()
                        < PLACE_PATIENCE => {}
                Code::AlreadyExists | Code::Unauthenticated | Code::FailedPrecondition => {
                    return Err(link::words(status).context("the router refused this worker"));
                }
                Code::Aborted => return Err(link::words(status).context("the router gave up")),
                _ => {
                    tracing::warn!("lost the router: {}", status.message());
                    first_refused = None;
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn serve_router(&self) -> Result<()> {
        let (router, mut client) = self.find_router().await?;
        let token = self.token.as_deref();
        let described =
            client.describe(link::with_token(Version { version: VERSION.into() }, token)).await?;
        let settings: Settings = serde_json::from_str(&described.into_inner().settings)?;
        let (files, hello) = self.introduce(&settings).await?;
        let mut orders = client.enroll(link::with_token(hello, token)).await?.into_inner();

        // Dropping these ends the ranks.
        let mut ranks = JoinSet::new();
        let condemned = broadcast::Sender::new(settings.tp_size);
        loop {
            let order = tokio::select! {
                order = orders.message() => order?.and_then(|order| order.order),
                Some(failure) = ranks.join_next() => return failure?,
            };
            match order {
                None => return Ok(()),
                Some(Order::Replace(rank)) => _ = condemned.send(rank.process),
                Some(Order::Assignment(assigned)) => {
                    let cores = std::thread::available_parallelism()?.get();
                    for (index, &rank) in assigned.ranks.iter().enumerate() {
                        let launch = Launch {
                            rank: rank as usize,
                            router,
                            model_folder: files.folder().to_owned(),
                            gpu: self.local.base_gpu_id + index,
                            threads: self
                                .local
                                .threads
                                .unwrap_or((cores / assigned.ranks.len()).max(1)),
                            address: self
                                .local
                                .advertise_addr
                                .map_or_else(|| link::own_address(router), Ok)?,
                        };
                        ranks.spawn(keep_running(
                            launch,
                            self.token.clone(),
                            condemned.subscribe(),
                        ));
                    }
                }
            }
        }
    }

    async fn introduce(&self, settings: &Settings) -> Result<(ModelFiles, NodeHello)> {
        let model_path = self.model_path.as_ref().unwrap_or(&settings.model_path);
        let dummy = settings.load_format == LoadFormat::Dummy;
        let files =
            ModelFiles::locate(model_path, if dummy { Need::Description } else { Need::Weights })
                .await?;
        let mut weights = None;
        if !dummy && settings.dist_init_addr.is_some() {
            let files = files.clone();
            weights = Some(tokio::task::spawn_blocking(move || files.weight_digest()).await??);
        }
        let model = serde_json::to_string(&ModelConfig::read(&files)?)?;
        let (node_rank, settings) = (self.node_rank as u32, self.expected.clone());
        Ok((files, NodeHello { node_rank, settings, model, weights }))
    }

    /// Start order is free, so the router may not listen yet, nor its name resolve.
    async fn find_router(&self) -> Result<(SocketAddr, ClusterClient<Channel>)> {
        let mut announced = false;
        loop {
            match tokio::net::lookup_host(&self.router).await {
                Ok(addresses) => {
                    for address in addresses {
                        if let Ok(client) = link::connect(address).await {
                            return Ok((address, client));
                        }
                    }
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    bail!("--dist-init-addr {:?} is not host:port", self.router)
                }
                Err(_) => {}
            }
            if !std::mem::replace(&mut announced, true) {
                tracing::info!("waiting for the router at {}", self.router);
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Starts a rank again whenever it ends, and ends it when the router condemns its process.
async fn keep_running(
    launch: Launch,
    token: Option<String>,
    mut condemned: broadcast::Receiver<u32>,
) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(launch.arguments()?).envs(token.map(|token| (TOKEN_VARIABLE, token)));
    // A rank ends when its standard input closes, which even a killed supervisor's does.
    command.stdin(Stdio::piped()).kill_on_drop(true);
    loop {
        let mut child = command.spawn().context("cannot start a rank")?;
        let (process, _lifeline) = (child.id(), child.stdin.take());
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                Ok(named) = condemned.recv() => if Some(named) == process {
                    child.start_kill()?;
                },
            }
        };
        // If the router has gone, this task is dropped meanwhile.
        tokio::time::sleep(RETRY).await;
        tracing::warn!("rank {} ended with {status}; starting it again", launch.rank);
    }
}
