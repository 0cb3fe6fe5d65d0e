//! Starts a node's ranks, watches them, and takes them along when it goes.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lockstep_common::VERSION;
use lockstep_common::files::{ModelFiles, Need};
use lockstep_common::settings::{LoadFormat, NodeSettings, Settings, TOKEN_VARIABLE};
use lockstep_proto::cluster::NodeHello;
use lockstep_proto::cluster::cluster_client::ClusterClient;
use tokio::process::Command;
use tokio::task::JoinSet;
use tonic::transport::Channel;

use crate::link;
use crate::rank::Launch;

const RETRY: Duration = Duration::from_millis(100);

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
    /// Runs until the router goes or a rank does.
    pub async fn supervise(&self) -> Result<()> {
        let (router, mut client) = self.find_router().await?;
        let hello = NodeHello {
            node_rank: self.node_rank as u32,
            version: VERSION.to_owned(),
            settings: self.expected.clone(),
        };
        let enrolment = client.enroll(link::with_token(hello, self.token.as_deref())).await;
        let mut orders =
            enrolment.map_err(link::words).context("the router refused this worker")?.into_inner();
        let assignment = orders.message().await.map_err(link::words)?.context("the router left")?;
        let settings: Settings = serde_json::from_str(&assignment.settings)?;

        let model_path = self.model_path.as_ref().unwrap_or(&settings.model_path);
        let dummy = settings.load_format == LoadFormat::Dummy;
        let need = if dummy { Need::Description } else { Need::Weights };
        let files = ModelFiles::locate(model_path, need).await?;

        let cores = std::thread::available_parallelism()?.get();
        let mut ranks = JoinSet::new();
        for (index, &rank) in assignment.ranks.iter().enumerate() {
            let launch = Launch {
                rank: rank as usize,
                router,
                model_folder: files.folder().to_owned(),
                gpu: self.local.base_gpu_id + index,
                threads: self.local.threads.unwrap_or((cores / assignment.ranks.len()).max(1)),
                address: self.local.advertise_addr.map_or_else(|| link::own_address(router), Ok)?,
            };
            let mut child = self.command(&launch)?.spawn().context("cannot start a rank")?;
            ranks.spawn(async move {
                let _lifeline = child.stdin.take();
                (rank, child.wait().await)
            });
        }
        tokio::select! {
            biased;
            end = orders.message() => end.map(drop).map_err(link::words).context("the router stopped"),
            Some(exit) = ranks.join_next() => {
                let (rank, status) = exit?;
                bail!("rank {rank} ended with {}", status?)
            }
        }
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

    fn command(&self, launch: &Launch) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(launch.arguments()?)
            .envs(self.token.iter().map(|token| (TOKEN_VARIABLE, token)));
        // A rank ends when its standard input closes, which even a killed supervisor's does.
        command.stdin(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }
}
