//! The router's side of the link to its workers and ranks.

mod group;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::ModelConfig;
use lockstep_common::plan::StepPlan;
use lockstep_common::settings::{self, Settings, TOKEN_VARIABLE};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use self::group::Group;
pub use self::group::Report;
use self::service::{News, Service};

/// A peer that is cut off, or stopped, fails to answer a ping and counts as gone.
const PING_EVERY: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Cluster {
    /// Where workers reach the router, and the token that they need.
    pub address: SocketAddr,
    pub token: Option<String>,
    group: Group,
    news: mpsc::UnboundedReceiver<News>,
}

impl Cluster {
    /// Starts listening for workers.
    pub async fn start(settings: &Settings, model: &ModelConfig) -> Result<Self> {
        check_layout(settings)?;
        let wanted = settings.dist_init_addr.as_deref().unwrap_or("127.0.0.1:0");
        let context = || format!("cannot listen at --dist-init-addr {wanted}");
        let candidates: Vec<_> =
            tokio::net::lookup_host(wanted).await.with_context(context)?.collect();
        // The router's own ranks are its only callers then, so no other user of the machine may be.
        let private =
            || settings.dist_init_addr.is_none().then(|| format!("{:x}", rand::random::<u128>()));
        let token = settings::cluster_token().or_else(private);
        ensure!(
            token.is_some() || candidates.iter().all(|address| address.ip().is_loopback()),
            "--dist-init-addr {wanted} is beyond loopback, so set {TOKEN_VARIABLE} to the same \
             secret on every node"
        );
        let listener = TcpListener::bind(&*candidates).await.with_context(context)?;
        let address = listener.local_addr()?;

        let mut shared = settings.clone();
        if let Ok(folder) = std::fs::canonicalize(&settings.model_path) {
            // Workers may have been started in another directory.
            shared.model_path = folder.to_string_lossy().into_owned();
        }
        let group = Group::new(&shared, model)?;
        let (sender, news) = mpsc::unbounded_channel();
        let service = Service { settings: Arc::new(shared), token: token.clone(), news: sender };
        let server = Server::builder()
            .http2_keepalive_interval(Some(PING_EVERY))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(service.into_server());
        tokio::spawn(
            server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))),
        );
        Ok(Self { address, token, group, news })
    }

    pub fn send(&self, plan: StepPlan) {
        self.group.send(plan);
    }

    /// Safe to cancel. An error means that the cluster cannot serve any more.
    pub async fn next_report(&mut self) -> Result<Report> {
        loop {
            let news = self.news.recv().await.context("the cluster service has stopped")?;
            if let Some(report) = self.group.hear(news)? {
                return Ok(report);
            }
        }
    }

    /// Tells the workers why the router stops, so that their logs name the cause too.
    pub async fn dismiss(self, cause: &str) {
        let grace = Duration::from_millis(50);
        let _ = tokio::time::timeout(10 * grace, self.group.dismiss(cause)).await;
        // gRPC has the message now, but does not say when it has left.
        tokio::time::sleep(grace).await;
    }
}

fn check_layout(settings: &Settings) -> Result<()> {
    let Settings { tp_size, nnodes, .. } = *settings;
    ensure!(
        tp_size >= nnodes,
        "--tp-size {tp_size} leaves some of --nnodes {nnodes} without a rank"
    );
    ensure!(
        nnodes == 1 || settings.dist_init_addr.is_some(),
        "--nnodes {nnodes} needs --dist-init-addr, at which the workers reach the router"
    );
    ensure!(
        settings.max_total_tokens.is_none_or(|tokens| tokens >= PAGE_TOKENS),
        "--max-total-tokens must be at least one page, {PAGE_TOKENS}"
    );
    Ok(())
}
