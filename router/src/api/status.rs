//! The routes that tell of the server: the probes, and what it serves.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use futures::StreamExt;
use lockstep_common::VERSION;
use lockstep_common::sampling::Sampling;
use lockstep_common::steering::Steering;
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::{App, POLL_EVERY, unique_id};
use crate::handle;
use crate::request::{Draft, Finish, Request};

/// How long `/health_generate` waits for a step.
const SILENCE: Duration = Duration::from_secs(20);

/// SGLang's name for weights that have not been replaced since start-up.
pub const WEIGHT_VERSION: &str = "default";

pub async fn health(State(app): State<Arc<App>>) -> Result<()> {
    match app.engine.state() {
        handle::State::Serving(_) => Ok(()),
        handle::State::Recovering(_) => Err(ApiError::unavailable("lost ranks are being replaced")),
        handle::State::Unavailable(cause) => Err(ApiError::unavailable(cause)),
    }
}

pub async fn health_generate(app: State<Arc<App>>) -> Result<()> {
    health(app.clone()).await?;
    let silent = |_| ApiError::unavailable(format_args!("no step has ended for {SILENCE:?}"));
    tokio::time::timeout(SILENCE, next_step(&app)).await.map_err(silent)?
}

/// Any request's step will do. So a probe never waits in a queue, and adds no work to a busy server.
async fn next_step(app: &App) -> Result<()> {
    let mut figures = app.figures().await?;
    let steps = figures.steps;
    while figures.requests > 0 {
        tokio::time::sleep(POLL_EVERY).await;
        figures = app.figures().await?;
        if figures.steps > steps {
            return Ok(());
        }
    }
    let draft = Draft {
        prompt: vec![0],
        max_new_tokens: 1,
        stop_tokens: Vec::new(),
        sampling: Sampling::GREEDY,
        steering: Steering::default(),
        top_logprobs: 0,
        score_from: None,
    };
    let request = Request::check(draft, app.limits()?).map_err(ApiError::unavailable)?;
    let probes = app.engine.submit(vec![(unique_id(), request)]);
    match probes.map_err(ApiError::unavailable)?[0].next().await.and_then(|update| update.finish) {
        Some(Finish::Failed(cause) | Finish::Unavailable(cause)) => {
            Err(ApiError::unavailable(cause))
        }
        _ => Ok(()),
    }
}

/// Scripts poll this and the next two to learn that the server is up, so they wait for the model.
pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let model = json!({
        "id": app.settings.served_model(),
        "object": "model",
        "created": app.created,
        "owned_by": "lockstep",
        "root": app.settings.served_model(),
        "parent": null,
        "max_model_len": app.limits()?.context,
    });
    Ok(Json(json!({"object": "list", "data": [model]})))
}

pub async fn model_info(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    app.limits()?;
    Ok(Json(json!({
        "model_path": app.settings.model_path,
        "tokenizer_path": app.settings.tokenizer(),
        "served_model_name": app.settings.served_model(),
        "is_generation": true,
        "weight_version": WEIGHT_VERSION,
        "model_type": app.model.model_type,
        "architectures": [app.model.architecture],
        "has_image_understanding": false,
        "has_audio_understanding": false,
        "preferred_sampling_params": null,
    })))
}

/// Secrets are not among the settings that serialise.
pub async fn server_info(State(app): State<Arc<App>>) -> Result<Json<Value>> {
    let (context, figures) = (app.limits()?.context, app.figures().await?);
    let mut info = serde_json::to_value(&app.settings).map_err(ApiError::internal)?;
    info["served_model_name"] = app.settings.served_model().into();
    info["tokenizer_path"] = app.settings.tokenizer().into();
    info["context_length"] = context.into();
    info["max_total_num_tokens"] = figures.pool_tokens.into();
    info["version"] = VERSION.into();
    info["internal_states"] = json!([{"last_gen_throughput": figures.throughput}]);
    Ok(Json(info))
}
