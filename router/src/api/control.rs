//! The routes that act on the server: on its cache, and on the requests that it has.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use serde::Deserialize;

use super::error::{ApiError, Result};
use super::fields::Fields;
use super::{App, POLL_EVERY};
use crate::handle::{Command, SHUTTING_DOWN};

#[derive(Deserialize)]
pub struct Patience {
    /// Seconds to wait for the server to have no requests.
    #[serde(default)]
    timeout: f64,
}

pub async fn flush_cache(
    State(app): State<Arc<App>>,
    query: Result<Query<Patience>, QueryRejection>,
) -> Result<&'static str> {
    let timeout = query.ok().map(|query| query.timeout).filter(|&seconds| seconds >= 0.0);
    let timeout =
        timeout.ok_or_else(|| ApiError::invalid("timeout", "expected seconds, from 0 up"))?;
    let started = Instant::now();
    loop {
        match app.engine.ask(Command::Flush).await {
            None => return Err(ApiError::unavailable(SHUTTING_DOWN)),
            Some(true) => return Ok("Cache flushed.\n"),
            Some(false) if started.elapsed().as_secs_f64() >= timeout => {
                let cause = "the cache was not flushed, as requests are running or waiting";
                return Err(ApiError::new(StatusCode::BAD_REQUEST, cause));
            }
            Some(false) => tokio::time::sleep(POLL_EVERY).await,
        }
    }
}

pub async fn abort_request(State(app): State<Arc<App>>, call: Request) -> Result<()> {
    let body = app.intake.read(call).await?;
    let read = app.blocking(move || {
        let mut fields = Fields::parse(&body)?;
        match fields.read_or("abort_all", false)? {
            true => Ok(None),
            false => fields.require("rid")?.name().map(Some),
        }
    });
    app.engine.abort(read.await?);
    Ok(())
}

pub async fn profile() -> ApiError {
    ApiError::new(StatusCode::NOT_IMPLEMENTED, "profiling is not supported")
}
