//! The HTTP routes and the gRPC service. They know the engine only through its handle.
//!
//! A call comes in by a `socket`, passes `access`, and has its `body` read. Its `fields` are read by
//! its route (`generate`, `completions` or `chat`) into a `job` of checked requests. Each request's
//! tokens become text in `output`, and `reply` sends that in the route's shape. `grpc` joins
//! that way at `generate`. The other routes are in `status`, `control` and `tokens`.

mod access;
mod body;
mod chat;
mod completions;
mod control;
mod error;
mod fields;
mod generate;
mod grpc;
mod job;
mod journal;
mod messages;
mod openai;
mod options;
mod output;
mod reply;
mod socket;
mod status;
mod structure;
mod tokens;
mod tools;

use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Router, middleware};
use lockstep_common::model::ModelConfig;
use lockstep_common::sampling::derive_seed;
use lockstep_common::settings::Settings;
use tokio::sync::Semaphore;

use self::body::Intake;
use self::error::{ApiError, Result};
use self::fields::Fields;
pub use self::grpc::serve as serve_grpc;
use self::job::Job;
use self::reply::Route;
pub use self::socket::{listen, serve};
use crate::handle::{Command, EngineHandle, Figures, SHUTTING_DOWN};
use crate::request::Limits;
use crate::text::Text;

/// How often a route that waits for the engine to change asks it again.
const POLL_EVERY: Duration = Duration::from_millis(20);

/// What all calls share, over HTTP and gRPC.
pub struct App {
    engine: EngineHandle,
    text: Arc<Text>,
    model: ModelConfig,
    settings: Settings,
    created: i64,
    /// The prompts so far that brought no seed.
    unseeded: AtomicU64,
    intake: Intake,
    /// A permit for each thread that may do blocking work.
    pool: Arc<Semaphore>,
}

pub fn routes(app: Arc<App>) -> Router {
    let refuse = |status| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(status, format_args!("there is no route for {method} {}", uri.path()))
        }
    };
    Router::new()
        .route("/generate", post(answer::<generate::Generate>))
        .route("/v1/completions", post(answer::<completions::Completions>))
        .route("/v1/chat/completions", post(answer::<chat::Chat>))
        .route("/tokenize", post(tokens::tokenize))
        .route("/v1/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/v1/detokenize", post(tokens::detokenize))
        .route("/abort_request", post(control::abort_request))
        .route("/flush_cache", get(control::flush_cache).post(control::flush_cache))
        .route("/start_profile", get(control::profile).post(control::profile))
        .route("/stop_profile", get(control::profile).post(control::profile))
        .route("/v1/models", get(status::models))
        .route("/model_info", get(status::model_info))
        .route("/get_model_info", get(status::model_info))
        .route("/server_info", get(status::server_info))
        .route("/get_server_info", get(status::server_info))
        .route("/health", get(status::health))
        .route("/ready", get(status::health))
        .route("/health_generate", get(status::health_generate))
        .route("/live", get(async || ()))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(app.clone(), access::guard))
        .with_state(app)
}

impl App {
    pub fn new(
        engine: EngineHandle,
        text: Text,
        model: ModelConfig,
        settings: Settings,
    ) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Arc::new(Self {
            engine,
            text: Arc::new(text),
            model,
            settings,
            created: jiff::Timestamp::now().as_second(),
            unseeded: AtomicU64::new(0),
            intake: Intake::new(),
            // At least two, so that one huge prompt does not hold up every other.
            pool: Arc::new(Semaphore::new(cores.clamp(2, 16))),
        })
    }

    async fn figures(&self) -> Result<Figures> {
        self.engine.ask(Command::Inspect).await.ok_or_else(|| ApiError::unavailable(SHUTTING_DOWN))
    }

    fn next_seed(&self) -> u64 {
        let Some(seed) = self.settings.random_seed else { return rand::random() };
        derive_seed(seed as u64, self.unseeded.fetch_add(1, Ordering::Relaxed))
    }

    /// Lets `read` fill a new job, where it may block.
    async fn prepare<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&mut Job) -> Result<T> + Send + 'static,
    ) -> Result<(T, Job)> {
        let mut job = Job::new(self.clone(), self.limits()?);
        self.blocking(move || Ok((read(&mut job)?, job))).await
    }

    fn limits(&self) -> Result<Limits> {
        self.engine.state().limits().map_err(ApiError::unavailable)
    }

    /// Runs work that grows with a call's size away from the threads that stream.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.pool.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let task = tokio::task::spawn_blocking(move || {
            // The work holds the permit, because it goes on even if the client leaves.
            let _permit = permit;
            work()
        });
        task.await.map_err(ApiError::internal)?
    }
}

/// When a client disconnects, this future or the stream that it returned is dropped, and with it
/// the call's requests.
async fn answer<R: Route>(State(app): State<Arc<App>>, call: Request) -> Result<Response> {
    let body = app.intake.read(call).await?;
    let served_model = app.settings.served_model().to_owned();
    let prepared = app.prepare(move |job| {
        let mut fields = Fields::parse(&body)?;
        Ok((fields.read_or("stream", false)?, R::read(fields, job, &served_model)?))
    });
    let ((streamed, route), job) = prepared.await?;
    let samples = job.samples();
    let deltas = job.start()?;
    if streamed {
        return reply::stream(route, deltas).await;
    }
    let outputs = reply::gather(deltas, samples).await?;
    app.blocking(move || Ok(route.collect(outputs))).await
}

fn unique_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
