//! Every error that a client sees, in OpenAI's shape or as a gRPC status.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// A parser's complaint quotes what it was given, which can be megabytes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    pub message: String,
    field: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: abridge(message.to_string()), field: None }
    }

    /// A 400 that names the field at fault.
    pub fn invalid(field: &str, cause: impl Display) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format_args!("{field}: {cause}"));
        Self { field: Some(abridge(field.to_owned())), ..error }
    }

    pub fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn unavailable(cause: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    }

    /// The body of a reply, or an event in a stream that has already begun.
    pub fn body(&self) -> Value {
        let Self { status, message, field } = self;
        let kind = if status.is_client_error() { "invalid_request_error" } else { "server_error" };
        json!({"error": {"message": message, "type": kind, "param": field, "code": status.as_u16()}})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, advice, Json(self.body())).into_response()
    }
}

impl From<ApiError> for tonic::Status {
    fn from(error: ApiError) -> Self {
        match error.status {
            StatusCode::UNAUTHORIZED => Self::unauthenticated(error.message),
            StatusCode::SERVICE_UNAVAILABLE => Self::unavailable(error.message),
            status if status.is_client_error() => Self::invalid_argument(error.message),
            _ => Self::internal(error.message),
        }
    }
}

fn abridge(mut text: String) -> String {
    if text.len() > MAX_MESSAGE_BYTES {
        let half = MAX_MESSAGE_BYTES / 2;
        let middle = text.floor_char_boundary(half)..text.ceil_char_boundary(text.len() - half);
        text.replace_range(middle, "…");
    }
    text
}
