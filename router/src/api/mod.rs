//! The HTTP routes. They know the engine only through its handle.
//!
//! A call comes in by a `socket`, passes `access`, and has its `body` read. Its `fields` are read by
//! its route (`generate`, `completions` or `chat`) into a `job` of checked requests. Each request's
//! tokens become text in `output`, and `reply` sends that in the route's shape.

mod access;
mod body;
mod chat;
mod completions;
mod error;
mod fields;
mod generate;
mod job;
mod openai;
mod options;
mod output;
mod reply;
mod socket;

use std::num::NonZero;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use lockstep_common::settings::Settings;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::body::Intake;
use self::error::{ApiError, Result};
use self::fields::Fields;
use self::job::{Job, Trimming};
use self::reply::Route;
pub use self::socket::{listen, serve};
use crate::handle::{self, EngineHandle};
use crate::request::Limits;
use crate::text::Text;

struct App {
    engine: EngineHandle,
    text: Arc<Text>,
    served_model: String,
    created: i64,
    trimming: Trimming,
    intake: Intake,
    /// A permit for each thread that may do blocking work.
    pool: Arc<Semaphore>,
}

pub fn routes(engine: EngineHandle, text: Text, settings: &Settings) -> Router {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let app = App {
        engine,
        text: Arc::new(text),
        served_model: settings.served_model_name.as_ref().unwrap_or(&settings.model_path).clone(),
        created: jiff::Timestamp::now().as_second(),
        trimming: Trimming {
            to_context: settings.allow_auto_truncate,
            max_output: settings.max_output_tokens.unwrap_or(usize::MAX),
        },
        intake: Intake::new(),
        // At least two, so that one huge prompt does not hold up every other.
        pool: Arc::new(Semaphore::new(cores.clamp(2, 16))),
    };
    let refuse = |status| {
        move |method: Method, uri: Uri| async move {
            ApiError::new(status, format_args!("there is no route for {method} {}", uri.path()))
        }
    };
    Router::new()
        .route("/generate", post(answer::<generate::Generate>))
        .route("/v1/completions", post(answer::<completions::Completions>))
        .route("/v1/chat/completions", post(answer::<chat::Chat>))
        .route("/v1/models", get(models))
        .route("/health", get(health))
        .route("/live", get(async || ()))
        .fallback(refuse(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(Arc::new(settings.api_key.clone()), access::guard))
        .with_state(Arc::new(app))
}

impl App {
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
    let mut job = Job::new(app.text.clone(), app.limits()?, app.trimming);
    let served_model = app.served_model.clone();
    let read = app.blocking(move || {
        let mut fields = Fields::parse(&body)?;
        let streamed = fields.read_or("stream", false)?;
        Ok((streamed, R::read(fields, &mut job, &served_model)?, job))
    });
    let (streamed, route, job) = read.await?;
    let samples = job.samples();
    let deltas = job.start(&app.engine)?;
    if streamed {
        return reply::stream(route, deltas).await;
    }
    let outputs = reply::gather(deltas, samples).await?;
    app.blocking(move || Ok(route.collect(outputs))).await
}

async fn health(State(app): State<Arc<App>>) -> Result<()> {
    match app.engine.state() {
        handle::State::Serving(_) => Ok(()),
        handle::State::Recovering(_) => Err(ApiError::unavailable("lost ranks are being replaced")),
        handle::State::Unavailable(cause) => Err(ApiError::unavailable(cause)),
    }
}

/// Benchmarks poll this to learn that the server is up, so it too waits for the model.
async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let model = json!({
        "id": app.served_model,
        "object": "model",
        "created": app.created,
        "owned_by": "lockstep",
        "root": app.served_model,
        "parent": null,
        "max_model_len": app.limits()?.context,
    });
    Ok(Json(json!({"object": "list", "data": [model]})))
}

fn unique_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
