//! Puts the router together. Only this binary knows the worker crate; the library does not.

mod tools;

use std::collections::HashMap;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use futures::FutureExt;
use lockstep_common::files::{ModelFiles, Need};
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{self, NodeSettings, Parsed, Settings};
use lockstep_common::telemetry;
use lockstep_router::cluster::Cluster;
use lockstep_router::handle::EngineHandle;
use lockstep_router::request::Limits;
use lockstep_router::text::Text;
use lockstep_router::{api, engine};
use lockstep_worker::Node;
use tokio::sync::oneshot;

/// Settings that may differ when the same command runs on every node.
const PER_NODE: [&str; 7] =
    ["model_path", "tokenizer_path", "host", "port", "grpc_port", "dist_init_addr", "log_level"];

/// After a drain, how long clients have to read what is left of their replies.
const LAST_READS: Duration = Duration::from_secs(5);

/// Serves a language model over HTTP, on this machine or across several.
#[derive(Parser)]
#[command(name = "router", version, after_help = tools::HELP)]
struct Flags {
    #[command(flatten)]
    settings: Settings,

    /// Also runs this node's ranks; above 0, runs only those, as `worker` does
    #[arg(long)]
    node_rank: Option<usize>,

    #[command(flatten)]
    local: NodeSettings,
}

fn main() -> ExitCode {
    lockstep_worker::run_if_rank().unwrap_or_else(|| telemetry::exit_code(run()))
}

#[tokio::main]
async fn run() -> Result<()> {
    if let Some(outcome) = tools::run(std::env::args_os().skip(1).collect()).await {
        return outcome;
    }
    let Parsed { settings: Flags { settings, node_rank, local }, given } =
        settings::parse(std::env::args_os())?;
    telemetry::init(settings.log_level);
    settings.ignored.log();
    ensure!(
        node_rank.unwrap_or(0) == 0 || settings.dist_init_addr.is_some(),
        "a --node-rank above 0 needs --dist-init-addr, at which it reaches the router"
    );
    ensure!(
        node_rank.is_none()
            || settings.cluster_tls_cert.is_none()
            || local.cluster_tls_ca.is_some(),
        "--node-rank with --cluster-tls-cert needs --cluster-tls-ca"
    );
    let node = Node {
        node_rank: node_rank.unwrap_or(0),
        router: settings.dist_init_addr.clone().unwrap_or_default(),
        token: settings::cluster_token(),
        model_path: Some(settings.model_path.clone()),
        tokenizer_path: settings.tokenizer_path.clone(),
        local,
        expected: shared_settings(&settings, &given)?,
    };
    match node_rank {
        Some(1..) => node.work().await,
        Some(0) => serve(&settings, Some(node)).await,
        None => serve(&settings, settings.dist_init_addr.is_none().then_some(node)).await,
    }
}

async fn serve(settings: &Settings, own_node: Option<Node>) -> Result<()> {
    settings.check()?;
    let files = ModelFiles::locate(&settings.model_path, Need::Description).await?;
    let files = files.with_tokenizer(settings.tokenizer_path.as_deref()).await?;
    let model = ModelConfig::read(&files)?;
    settings.check_against(&model)?;
    let limits = Limits { vocab: model.vocab, context: model.context(settings.context_length)? };
    let listener = api::listen(&settings.host, settings.port).await?;
    let grpc_listener = match settings.grpc_port {
        Some(port) => Some(api::listen(&settings.host, port).await?),
        None => None,
    };
    let mut cluster = Cluster::start(settings, &files, &model).await?;
    let (handle, inbox) =
        EngineHandle::new(settings.max_running_requests + settings.max_queued_requests);

    let (router, token) = (cluster.address.clone(), cluster.token.clone());
    let ranks = async {
        let Some(node) = own_node else { return std::future::pending().await };
        Node { router, token, ..node }.supervise().await
    };
    let (close, closed) = oneshot::channel();
    // The tokenizer loads while the ranks do.
    let mut http = pin!(async {
        let (wanted, closed) = (settings.clone(), closed.map(drop).shared());
        let load = move || {
            let text = Text::load(&files, &model, &wanted)?;
            anyhow::Ok(api::App::new(handle, text, model, wanted))
        };
        let app = tokio::task::spawn_blocking(load).await??;
        let grpc = async {
            let Some(listener) = grpc_listener else { return Ok(()) };
            api::serve_grpc(listener, app.clone(), closed.clone()).await
        };
        tokio::try_join!(api::serve(listener, api::routes(app.clone()), closed.clone()), grpc)
            .map(drop)
    });
    let (stop, mut hurry) = (telemetry::stop_signal()?, pin!(second_signal()));
    let outcome = tokio::select! {
        biased;
        // Workers are not dismissed for this, and wait for the next router.
        outcome = &mut hurry => return outcome,
        outcome = &mut http => outcome,
        outcome = ranks => outcome,
        outcome = engine::run(&mut cluster, inbox, settings, limits, stop) => outcome,
    };
    if let Err(error) = &outcome {
        cluster.dismiss(&telemetry::one_line(error)).await;
        return outcome;
    }
    let _ = close.send(());
    tokio::select! {
        outcome = hurry => outcome,
        outcome = tokio::time::timeout(LAST_READS, http) => outcome.unwrap_or(Ok(())),
    }
}

/// The first signal starts a drain, which this one cuts short.
async fn second_signal() -> Result<()> {
    telemetry::stop_signal()?.await;
    telemetry::stop_signal()?.await;
    bail!("stopped by a second signal, before the drain had ended")
}

/// The settings that were given here and that the whole cluster shares, as JSON by name.
fn shared_settings(settings: &Settings, given: &[String]) -> Result<HashMap<String, String>> {
    let values = serde_json::to_value(settings)?;
    let shared = given.iter().filter(|name| !PER_NODE.contains(&name.as_str()));
    Ok(shared.filter_map(|name| Some((name.clone(), values.get(name)?.to_string()))).collect())
}
