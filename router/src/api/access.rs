//! Asks for the API key, if there is one. Routes are closed unless they are listed here.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use lockstep_common::settings::Secret;
use subtle::ConstantTimeEq;

use super::App;
use super::error::{ApiError, Result};

/// Orchestrators and scrapers call these, and have no key.
const OPEN: [&str; 5] = ["/health", "/health_generate", "/ready", "/live", "/metrics"];

pub async fn guard(State(app): State<Arc<App>>, call: Request, next: Next) -> Result<Response> {
    if !OPEN.contains(&call.uri().path()) {
        check(app.settings.api_key.as_ref(), call.headers())?;
    }
    Ok(next.run(call).await)
}

pub fn check(key: Option<&Secret>, headers: &HeaderMap) -> Result<()> {
    if let Some(Secret(key)) = key
        && !bearer(headers).is_some_and(|given| given.as_bytes().ct_eq(key.as_bytes()).into())
    {
        let cause = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, cause));
    }
    Ok(())
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_start())
}
