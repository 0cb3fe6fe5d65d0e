//! Reads calls' bodies, and bounds the memory of all that have yet to become requests.

use std::ops::Deref;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::{ApiError, Result};
use super::socket::CLIENT_PATIENCE;

pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_INTAKE_BYTES: usize = 512 << 20;

/// A permit for each byte. They are taken as bytes arrive, so announcing a large body holds none.
pub struct Intake(Arc<Semaphore>);

pub struct Body {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl Intake {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_INTAKE_BYTES)))
    }

    pub async fn read(&self, call: Request) -> Result<Body> {
        let kind =
            call.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
        let body =
            tokio::time::timeout(CLIENT_PATIENCE, self.collect(call)).await.map_err(|_| {
                let cause = format!("the body did not arrive within {CLIENT_PATIENCE:?}");
                ApiError::new(StatusCode::REQUEST_TIMEOUT, cause)
            })??;
        if kind.is_some_and(|kind| !kind.starts_with(b"application/json")) {
            return Err(ApiError::invalid("Content-Type", "expected application/json"));
        }
        Ok(body)
    }

    async fn collect(&self, call: Request) -> Result<Body> {
        let mut body = Body { bytes: Vec::new(), room: self.room_for(0)? };
        let mut chunks = call.into_body().into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| ApiError::invalid("body", error))?;
            if body.len() + chunk.len() > MAX_BODY_BYTES {
                let cause = format!("the body is over {MAX_BODY_BYTES} bytes");
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, cause));
            }
            body.room.merge(self.room_for(chunk.len())?);
            body.bytes.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub fn room_for(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let room = self.0.clone().try_acquire_many_owned(bytes as u32);
        room.map_err(|_| ApiError::unavailable("too many large calls are being read"))
    }
}

impl Deref for Body {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use axum::response::IntoResponse;

    use super::*;

    #[tokio::test]
    async fn bodies_hold_their_room_until_they_are_dropped() {
        let intake = Intake(Arc::new(Semaphore::new(10)));
        let read = |text: &'static str| intake.read(Request::new(text.into()));
        let first = read("123456").await.unwrap();
        assert_eq!(read("12345").await.err().unwrap().into_response().status(), 503);
        assert_eq!(*read("1234").await.unwrap(), *b"1234");
        drop(first);
        assert!(read("1234567890").await.is_ok());
    }
}
