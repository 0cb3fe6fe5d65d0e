//! Asks for the API key, if there is one. Routes are closed unless they are listed here.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use lockstep_common::settings::Secret;
use subtle::ConstantTimeEq;

use super::error::{ApiError, Result};

/// Orchestrators and scrapers call these, and have no key.
const OPEN: [&str; 3] = ["/health", "/live", "/metrics"];

pub async fn guard(
    State(key): State<Arc<Option<Secret>>>,
    call: Request,
    next: Next,
) -> Result<Response> {
    if let Some(Secret(key)) = &*key
        && !OPEN.contains(&call.uri().path())
        && !bearer(&call).is_some_and(|given| given.as_bytes().ct_eq(key.as_bytes()).into())
    {
        let cause = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        return Err(ApiError::new(StatusCode::UNAUTHORIZED, cause));
    }
    Ok(next.run(call).await)
}

fn bearer(call: &Request) -> Option<&str> {
    let (scheme, token) = call.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_start())
}
