//! Starts routers and workers on loopback, with the commands that a user would type.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Deref;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, process};

use crate::binaries;
use crate::client::Client;
use crate::process::{Process, wait_for};

pub fn on_gpu() -> bool {
    env::var("E2E_DEVICE").is_ok_and(|device| device == "cuda")
}

/// What the processes of one cluster have in common.
pub struct Launch {
    model: OsString,
    device: &'static str,
    variables: Vec<(String, String)>,
    /// Where clients find the router, as in a URL.
    pub host: &'static str,
    pub port: u16,
    /// The value of `--dist-init-addr`.
    pub rendezvous: String,
}

impl Launch {
    /// `model` is a folder or a hub name. The device is `E2E_DEVICE`, or else the CPU.
    pub fn new(model: impl AsRef<OsStr>) -> Self {
        Self {
            model: model.as_ref().to_owned(),
            device: if on_gpu() { "cuda" } else { "cpu" },
            variables: Vec::new(),
            host: "127.0.0.1",
            port: free_port(),
            rendezvous: format!("127.0.0.1:{}", free_port()),
        }
    }

    /// For what only the CPU promises, and for nodes of more than two ranks.
    pub fn on_cpu(model: impl AsRef<OsStr>) -> Self {
        Self { device: "cpu", ..Self::new(model) }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn router(&self, flags: &str) -> Command {
        let mut command = self.command("router");
        command.arg("--model-path").arg(&self.model);
        command.args(["--device", self.device, "--port", &self.port.to_string()]);
        command.args(flags.split_whitespace());
        command
    }

    /// A router that waits for `nodes` workers.
    pub fn router_of(&self, nodes: usize, flags: &str) -> Command {
        self.router(&format!("{flags} --nnodes {nodes} --dist-init-addr {}", self.rendezvous))
    }

    pub fn worker(&self, node: usize) -> Command {
        let mut command = self.command("worker");
        command.args(["--dist-init-addr", &self.rendezvous]);
        as_node(command, node)
    }

    /// One router that runs its ranks itself.
    pub fn serve(&self, flags: &str) -> Cluster {
        self.start([self.router(flags)])
    }

    /// A router, and then a worker for each node.
    pub fn serve_nodes(&self, nodes: usize, flags: &str) -> Cluster {
        let workers = (0..nodes).map(|node| self.worker(node));
        self.start([self.router_of(nodes, flags)].into_iter().chain(workers))
    }

    pub fn start(&self, commands: impl IntoIterator<Item = Command>) -> Cluster {
        self.ready(commands.into_iter().map(|mut command| Process::spawn(&mut command)).collect())
    }

    /// Waits until the processes serve.
    pub fn ready(&self, mut processes: Vec<Process>) -> Cluster {
        let client = Client::new(self.host, self.port);
        wait_for("/health", || {
            assert_eq!(processes.iter_mut().find_map(Process::status), None, "start-up failed");
            client.is_healthy().then_some(())
        });
        Cluster { client, processes }
    }

    pub fn command(&self, binary: &str) -> Command {
        let mut command = binaries::command(binary);
        command.envs(self.variables.clone());
        command
    }
}

/// Makes a command that of a node. NCCL is told so too, since it would see only one machine.
pub fn as_node(mut command: Command, node: usize) -> Command {
    command.args(["--node-rank", &node.to_string()]).env("NCCL_HOSTID", format!("node-{node}"));
    command
}

/// A cluster that serves until it is dropped.
pub struct Cluster {
    client: Client,
    /// In the order in which they were started.
    pub processes: Vec<Process>,
}

impl Deref for Cluster {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// A port below those that the kernel hands out, so that none takes it before the server does.
fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let offset = || process::id() % 100 * 200 + TAKEN.fetch_add(1, Ordering::Relaxed);
    let mut ports = (0..1000).map(|_| (10_000 + offset() % 20_000) as u16);
    ports
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .expect("no free port")
}
