//! The processes that a soak starts. It kills no others.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use lockstep_common::settings::TOKEN_VARIABLE;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, sleep_until};

use crate::client::Client;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    /// Starts a router and workers for this model, from the folder of this program
    #[arg(long, required_unless_present = "url", conflicts_with = "url")]
    model_path: Option<String>,

    /// Workers to start, with a rank each
    #[arg(long, default_value_t = 2, conflicts_with = "url")]
    nnodes: usize,

    /// More flags for the router that is started
    #[arg(last = true, conflicts_with = "url")]
    router_flags: Vec<String>,

    /// Uses a router that is already running
    #[arg(long)]
    url: Option<String>,

    /// With --url: the command of a worker to run, kill and run again. It may be repeated
    #[arg(long, conflicts_with = "model_path")]
    worker: Vec<String>,

    /// With --url: the router's process on this machine, whose memory is then watched
    #[arg(long, conflicts_with = "model_path")]
    router_pid: Option<u32>,
}

pub struct Cluster {
    pub url: String,
    pub router_id: Option<u32>,
    router: Option<Process>,
    workers: Vec<Process>,
}

struct Process {
    command: Command,
    child: Child,
}

impl Cluster {
    pub fn start(flags: &Flags, streams: usize) -> Result<Self> {
        let Some(url) = flags.url.clone() else { return Self::start_local(flags, streams) };
        let worker = |line: &String| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().context("--worker is empty")?);
            command.args(words);
            Process::start(command)
        };
        let workers = flags.worker.iter().map(worker).collect::<Result<_>>()?;
        Ok(Self { url, router_id: flags.router_pid, router: None, workers })
    }

    fn start_local(flags: &Flags, streams: usize) -> Result<Self> {
        let ([http, rendezvous], nodes) = (free_addresses()?, flags.nnodes);
        let (own, token) = (std::env::current_exe()?, format!("{:x}", rand::random::<u128>()));
        let command = |name, words: String| {
            let mut command = Command::new(own.with_file_name(name));
            command.arg(format!("--dist-init-addr={rendezvous}")).args(words.split_whitespace());
            command.env(TOKEN_VARIABLE, &token);
            command
        };
        let port = http.port();
        let shape = format!("--tp {nodes} --nnodes {nodes} --max-running-requests {streams}");
        let mut router = command("router", format!("--port {port} {shape} --model-path"));
        router.args(&flags.model_path).args(&flags.router_flags);
        let router = Process::start(router)?;
        let worker = |node| {
            Process::start(command("worker", format!("--node-rank {node} --base-gpu-id {node}")))
        };
        Ok(Self {
            url: format!("http://{http}"),
            router_id: router.child.id(),
            router: Some(router),
            workers: (0..nodes).map(worker).collect::<Result<_>>()?,
        })
    }

    pub async fn wait_until_healthy(&mut self, client: &Client, patience: Duration) -> Result<()> {
        let start = Instant::now();
        while !client.health().await.is_ok_and(|status| status.is_success()) {
            self.check()?;
            ensure!(start.elapsed() < patience, "{} is not healthy after {patience:?}", self.url);
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// Kills and replaces each worker in turn, once in the middle of every period. Returns how many.
    pub async fn disrupt(&mut self, period: Duration, end: Instant) -> Result<usize> {
        let (mut next, mut kills) = (Instant::now() + period / 2, 0);
        for node in (0..self.workers.len()).cycle() {
            if next >= end {
                break;
            }
            sleep_until(next).await;
            self.check()?;
            let Process { command, child } = &mut self.workers[node];
            child.kill().await?;
            *child = command.spawn()?;
            (next, kills) = (next + period, kills + 1);
        }
        Ok(kills)
    }

    fn check(&mut self) -> Result<()> {
        for Process { command, child } in self.router.iter_mut().chain(&mut self.workers) {
            if let Some(status) = child.try_wait()? {
                bail!("{} ended with {status}", command.as_std().get_program().display());
            }
        }
        Ok(())
    }
}

impl Process {
    fn start(mut command: Command) -> Result<Self> {
        let child = command.kill_on_drop(true).spawn();
        let program = command.as_std().get_program().display();
        Ok(Self { child: child.with_context(|| format!("cannot start {program}"))?, command })
    }
}

fn free_addresses() -> Result<[SocketAddr; 2]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (first, second) = (bind()?, bind()?);
    Ok([first.local_addr()?, second.local_addr()?])
}
