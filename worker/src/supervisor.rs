//! Finds the router, and keeps this node's ranks running for as long as it is there.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::Path;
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
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::link::{self, Route};
use crate::rank::Launch;

const RETRY: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How long a worker that is told to stop waits to hear that the router was told so too.
const DRAIN_NOTICE: Duration = Duration::from_secs(2);

/// How long a worker tries for a place that is taken: its predecessor may not be missed yet.
const PLACE_PATIENCE: Duration = Duration::from_secs(6);

pub struct Node {
    pub node_rank: usize,
    /// The router's host and port.
    pub router: String,
    pub token: Option<String>,
    /// Where the model is on this node, if not where the router has it.
    pub model_path: Option<String>,
    /// The same for the tokenizer.
    pub tokenizer_path: Option<String>,
    pub local: NodeSettings,
    /// Settings that the router must share, as JSON by name.
    pub expected: HashMap<String, String>,
}

/// What this node is to a router.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Alone,
    Serving,
    /// Still serving, while the router finishes its last requests.
    Draining,
}

impl Node {
    /// Is a worker until it is told to stop. If the router is stopping too, it sees its drain out.
    pub async fn work(&self) -> Result<()> {
        let (standing, mut seen) = watch::channel(Standing::Alone);
        let stop = telemetry::stop_signal()?;
        let stopped = async {
            stop.await;
            let drained = async {
                let notice = timeout(DRAIN_NOTICE, seen.wait_for(|it| *it != Standing::Serving));
                if notice.await.is_ok() {
                    let _ = seen.wait_for(|it| *it == Standing::Alone).await;
                }
            };
            tokio::select! {
                () = drained => Ok(()),
                () = telemetry::stop_signal()? => Ok(()),
            }
        };
        tokio::select! {
            outcome = stopped => outcome,
            outcome = self.serve_routers(&standing) => outcome,
        }
    }

    /// Runs the ranks of the router whose process this is, until it is dropped.
    pub async fn supervise(&self) -> Result<()> {
        self.serve_routers(&watch::Sender::new(Standing::Alone)).await
    }

    /// Serves one router after another. It returns only if one refuses or dismisses this node.
    async fn serve_routers(&self, standing: &watch::Sender<Standing>) -> Result<()> {
        let (mut first_refused, mut unanswered) = (None, 0u64);
        loop {
            let Err(error) = self.serve_router(standing).await;
            let had_joined = standing.send_replace(Standing::Alone) != Standing::Alone;
            let status = error.downcast::<Status>()?;
            match status.code() {
                Code::AlreadyExists
                    if first_refused.get_or_insert_with(Instant::now).elapsed()
                        < PLACE_PATIENCE => {}
                Code::AlreadyExists | Code::Unauthenticated | Code::FailedPrecondition => {
                    return Err(link::words(status).context("the router refused this worker"));
                }
                Code::Aborted => return Err(link::words(status).context("the router gave up")),
                _ if had_joined => {
                    tracing::warn!("lost the router: {}", status.message());
                    (first_refused, unanswered) = (None, 0);
                }
                _ => {
                    unanswered += 1;
                    if unanswered.is_power_of_two() {
                        tracing::warn!(
                            "{} hung up; if it uses TLS, this node needs --cluster-tls-ca",
                            self.router
                        );
                    }
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn serve_router(&self, standing: &watch::Sender<Standing>) -> Result<Infallible> {
        let (route, mut client) = self.find_router().await?;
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
            match order.ok_or_else(|| Status::unavailable("it has closed the stream"))? {
                Order::Assignment(assigned) => {
                    standing.send_replace(Standing::Serving);
                    for launch in self.launches(&assigned.ranks, &route, &files)? {
                        let token = self.token.clone();
                        ranks.spawn(keep_running(launch, token, condemned.subscribe()));
                    }
                }
                Order::Replace(rank) => _ = condemned.send(rank.process),
                Order::Draining(_) => _ = standing.send_replace(Standing::Draining),
            }
        }
    }

    fn launches(&self, ranks: &[u32], route: &Route, files: &ModelFiles) -> Result<Vec<Launch>> {
        let NodeSettings { base_gpu_id, threads, advertise_addr, .. } = self.local;
        let cores = std::thread::available_parallelism()?.get();
        let address = advertise_addr.map_or_else(|| link::own_address(route.address), Ok)?;
        let launch = |(gpu, &rank): (usize, &u32)| Launch {
            rank: rank as usize,
            router: route.clone(),
            files: files.clone(),
            gpu,
            threads: threads.unwrap_or((cores / ranks.len()).max(1)),
            address,
        };
        Ok((base_gpu_id..).zip(ranks).map(launch).collect())
    }

    async fn introduce(&self, settings: &Settings) -> Result<(ModelFiles, NodeHello)> {
        let model_path = self.model_path.as_ref().unwrap_or(&settings.model_path);
        let dummy = settings.load_format == LoadFormat::Dummy;
        let files =
            ModelFiles::locate(model_path, if dummy { Need::Description } else { Need::Weights })
                .await?;
        let tokenizer_path = self.tokenizer_path.as_ref().or(settings.tokenizer_path.as_ref());
        let files = files.with_tokenizer(tokenizer_path.map(String::as_str)).await?;
        let mut weights = None;
        if !dummy && settings.dist_init_addr.is_some() {
            let files = files.clone();
            weights = Some(tokio::task::spawn_blocking(move || files.weight_digest()).await??);
        }
        let model = serde_json::to_string(&ModelConfig::read(&files)?)?;
        let (node_rank, settings) = (self.node_rank as u32, self.expected.clone());
        Ok((files, NodeHello { node_rank, settings, model, weights, version: VERSION.into() }))
    }

    /// Start order is free, so the router may not listen yet, nor its name resolve.
    async fn find_router(&self) -> Result<(Route, ClusterClient<Channel>)> {
        let host = self.router.rsplit_once(':').map_or("", |(host, _)| host);
        let host = host.trim_matches(['[', ']']);
        let mut announced = false;
        loop {
            let addresses = match tokio::net::lookup_host(&self.router).await {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    bail!("--dist-init-addr {:?} is not host:port", self.router)
                }
                found => found.into_iter().flatten(),
            };
            for address in addresses {
                let authority = self.local.cluster_tls_ca.clone();
                let route = Route { address, host: host.to_owned(), authority };
                match link::connect(route.endpoint()?).await {
                    Ok(client) => return Ok((route, client)),
                    Err(error) if link::is_mistrust(&error) => {
                        let cause = error.root_cause();
                        bail!("cannot trust {} with --cluster-tls-ca: {cause}", self.router)
                    }
                    Err(_) => {}
                }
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
) -> Result<Infallible> {
    let mut command = own_program()?;
    command.args(launch.arguments()?).envs(token.map(|token| (TOKEN_VARIABLE, token)));
    // A rank ends when its standard input closes, which even a killed supervisor's does.
    command.stdin(Stdio::piped()).kill_on_drop(true).env_remove("LOCKSTEP_API_KEY");
    let mut pause = Duration::ZERO;
    loop {
        let mut child = command.spawn().context("cannot start a rank")?;
        let (started, process, _lifeline) = (Instant::now(), child.id(), child.stdin.take());
        let status = loop {
            tokio::select! {
                status = child.wait() => break status?,
                named = condemned.recv() => match named {
                    Ok(named) if Some(named) == process => child.start_kill()?,
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                    Err(closed) => bail!(closed),
                },
            }
        };
        // A rank that cannot even reach the router must not be started at full speed for ever.
        let at_once = started.elapsed() < Duration::from_secs(1);
        pause = if at_once { (2 * pause).clamp(RETRY, LONGEST_PAUSE) } else { RETRY };
        // If the router has gone, this task is dropped meanwhile.
        tokio::time::sleep(pause).await;
        tracing::warn!("rank {} ended with {status}; starting it again", launch.rank);
    }
}

/// This very program, even after an upgrade has replaced its file.
fn own_program() -> Result<Command> {
    let path = std::env::current_exe()?;
    let mut command =
        Command::new(if cfg!(target_os = "linux") { Path::new("/proc/self/exe") } else { &path });
    command.arg0(path);
    Ok(command)
}
