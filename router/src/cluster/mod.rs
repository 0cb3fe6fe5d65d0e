//! The router's side of the link to its workers and ranks.

mod group;
mod roster;
mod service;

use std::convert::identity;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_common::files::{ModelFiles, read_text};
use lockstep_common::model::ModelConfig;
use lockstep_common::plan::StepPlan;
use lockstep_common::settings::{self, LoadFormat, Settings, TOKEN_VARIABLE};
use lockstep_proto::cluster::{Configure, PING_EVERY};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use self::group::Group;
pub use self::group::Report;
use self::roster::Roster;
use self::service::{News, Service};

/// With the time between pings, this notices a silent node within four seconds.
const PING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Cluster {
    /// Where workers reach the router, and the token that they need.
    pub address: String,
    pub token: Option<String>,
    group: Group,
    news: mpsc::UnboundedReceiver<News>,
}

impl Cluster {
    /// Starts listening for workers.
    pub async fn start(
        settings: &Settings,
        files: &ModelFiles,
        model: &ModelConfig,
    ) -> Result<Self> {
        ensure!(
            settings.nnodes == 1 || settings.dist_init_addr.is_some(),
            "--nnodes {} needs --dist-init-addr, at which the workers reach the router",
            settings.nnodes
        );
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
        // A certificate is for the host as it was named.
        let host = wanted.rsplit_once(':').map_or(wanted, |(host, _)| host);
        let address = format!("{host}:{}", listener.local_addr()?.port());
        if settings.dist_init_addr.is_some() {
            // A machine's own name often resolves to loopback there, which this line then shows.
            tracing::info!("waiting for workers at {}", listener.local_addr()?);
        }

        let mut shared = settings.clone();
        for path in [&mut shared.model_path].into_iter().chain(&mut shared.tokenizer_path) {
            // Workers may have been started in another directory.
            if let Ok(folder) = std::fs::canonicalize(&*path) {
                *path = folder.to_string_lossy().into_owned();
            }
        }
        let configure = Configure { settings: serde_json::to_string(&shared)? };
        let roster = Roster::new(&shared, model, own_weights(settings, files)?)?;
        let group = Group::new(settings, configure.clone(), roster);
        let (sender, news) = mpsc::unbounded_channel();
        let service = Service { configure, token: token.clone(), news: sender };
        let server = server(settings)?
            .http2_keepalive_interval(Some(PING_EVERY))
            .http2_keepalive_timeout(Some(PING_TIMEOUT))
            .add_service(service.into_server());
        tokio::spawn(
            server.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))),
        );
        Ok(Self { address, token, group, news })
    }

    pub fn send(&mut self, plan: StepPlan) {
        self.group.send(plan);
    }

    /// Safe to cancel. An error means that the cluster cannot start.
    pub async fn next_report(&mut self) -> Result<Report> {
        loop {
            let report = tokio::select! {
                biased;
                news = self.news.recv() => self.group.hear(news.context("the cluster service has stopped")?),
                () = sleep_until(self.group.deadline()) => self.group.expire(),
            };
            if let Some(report) = report? {
                return Ok(report);
            }
        }
    }

    pub fn announce_drain(&mut self) {
        self.group.roster.announce_drain();
    }

    /// Tells the workers why the router stops, so that their logs name the cause too.
    pub async fn dismiss(self, cause: &str) {
        let grace = Duration::from_millis(50);
        let told = self.group.roster.workers().map(|worker| {
            worker.end(Status::aborted(cause));
            worker.closed()
        });
        let _ = tokio::time::timeout(10 * grace, futures::future::join_all(told)).await;
        // gRPC has the message now, but does not say when it has left.
        tokio::time::sleep(grace).await;
    }
}

fn server(settings: &Settings) -> Result<Server> {
    let (Some(chain), Some(key)) = (&settings.cluster_tls_cert, &settings.cluster_tls_key) else {
        return Ok(Server::builder());
    };
    let identity = Identity::from_pem(read_text(chain)?, read_text(key)?);
    let tls = ServerTlsConfig::new().identity(identity).timeout(PING_TIMEOUT);
    Server::builder().tls_config(tls).context("cannot use --cluster-tls-cert and --cluster-tls-key")
}

/// The digest that workers' weights must have, if the router has a copy to take it from.
fn own_weights(settings: &Settings, files: &ModelFiles) -> Result<Option<u64>> {
    if settings.dist_init_addr.is_none() || settings.load_format == LoadFormat::Dummy {
        return Ok(None);
    }
    let mut present = files.weight_files()?.into_iter().map(|path| path.exists());
    // A folder that lacks some is damaged, but the hub's cache may hold a download that is not done.
    let is_folder = Path::new(&settings.model_path).is_dir();
    let has_copy = if is_folder { present.any(identity) } else { present.all(identity) };
    has_copy.then(|| files.weight_digest()).transpose()
}

/// Sleeps for ever if there is no deadline.
pub async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
