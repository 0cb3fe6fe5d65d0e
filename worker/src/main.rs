use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lockstep_common::settings::{self, LogLevel, NodeSettings};
use lockstep_common::telemetry;
use lockstep_worker::Node;

/// Runs one node's ranks for a Lockstep router, which supplies every other setting.
#[derive(Parser)]
#[command(name = "worker", version)]
struct Flags {
    /// This node's place among the nodes, from 0
    #[arg(long)]
    node_rank: usize,

    /// The host:port that the router was given
    #[arg(long, visible_alias = "nccl-init-addr")]
    dist_init_addr: String,

    /// Where the model is on this node [default: the router's model path]
    #[arg(long, visible_alias = "model")]
    model_path: Option<String>,

    /// Where the tokenizer is on this node [default: the router's tokenizer path]
    #[arg(long)]
    tokenizer_path: Option<String>,

    /// The least severe messages to log
    #[arg(long, value_enum, ignore_case = true, default_value_t = LogLevel::Info)]
    log_level: LogLevel,

    #[command(flatten)]
    local: NodeSettings,
}

fn main() -> ExitCode {
    lockstep_worker::run_if_rank().unwrap_or_else(|| telemetry::exit_code(supervise()))
}

#[tokio::main(flavor = "current_thread")]
async fn supervise() -> Result<()> {
    let flags = settings::parse::<Flags>(std::env::args_os())?.settings;
    telemetry::init(flags.log_level);
    let node = Node {
        node_rank: flags.node_rank,
        router: flags.dist_init_addr,
        token: settings::cluster_token(),
        model_path: flags.model_path,
        tokenizer_path: flags.tokenizer_path,
        local: flags.local,
        expected: Default::default(),
    };
    node.work().await
}
