//! Sends a job's output to the client: as server-sent events, or collected into one reply.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::error::Result;
use super::fields::Fields;
use super::job::Job;
use super::output::Delta;

/// A write takes in waiting events until it is this long.
const WRITE_BYTES: usize = 64 << 10;

/// What is particular to one route: its fields, and the shape of its replies.
pub trait Route: Sized + Send + 'static {
    /// Adds the call's samples to `job`. It runs where it may block.
    fn read(fields: Fields, job: &mut Job, served_model: &str) -> Result<Self>;

    /// Writes the events for the next stretch of one sample.
    fn stream(&mut self, index: usize, delta: Delta, events: &mut Events);

    /// Writes what follows once every sample has ended.
    fn end_stream(&self, _events: &mut Events) {}

    /// The reply to a call that is not streamed, from the whole output of each sample.
    fn collect(self, outputs: Vec<Delta>) -> Response;
}

/// The bytes of one write.
pub struct Events(Vec<u8>);

impl Events {
    pub fn push(&mut self, event: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, event).expect("events have only strings as keys");
        self.0.extend_from_slice(b"\n\n");
    }
}

pub trait Deltas: Stream<Item = Result<(usize, Delta)>> + Send + Unpin + 'static {}
impl<S: Stream<Item = Result<(usize, Delta)>> + Send + Unpin + 'static> Deltas for S {}

pub async fn gather(mut deltas: impl Deltas, samples: usize) -> Result<Vec<Delta>> {
    let mut outputs: Vec<_> = (0..samples).map(|_| Delta::default()).collect();
    while let Some((index, delta)) = deltas.try_next().await? {
        outputs[index].extend(delta);
    }
    Ok(outputs)
}

pub async fn stream(route: impl Route, mut deltas: impl Deltas) -> Result<Response> {
    // The status waits for the first token, so that an early failure gets a real one.
    let first = deltas.try_next().await?;
    let deltas = stream::iter(first.map(Ok)).chain(deltas);
    let writes = stream::unfold(Some((route, deltas)), |open| async {
        let (mut route, mut deltas) = open?;
        let mut events = Events(Vec::with_capacity(512));
        let more = next_write(&mut route, &mut deltas, &mut events).await;
        Some((Ok::<_, Infallible>(events.0), more.then_some((route, deltas))))
    });
    let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
    Ok((headers, Body::from_stream(writes)).into_response())
}

/// Waits for one delta and adds those that are ready too. Returns whether the stream goes on.
async fn next_write(route: &mut impl Route, deltas: &mut impl Deltas, events: &mut Events) -> bool {
    let mut next = deltas.next().await;
    while let Some(Ok((index, delta))) = next {
        route.stream(index, delta, events);
        let has_room = events.0.len() < WRITE_BYTES;
        match has_room.then(|| deltas.next().now_or_never()).flatten() {
            Some(ready) => next = ready,
            None => return true,
        }
    }
    match next {
        Some(Err(error)) => events.push(&error.body()),
        _ => route.end_stream(events),
    }
    events.0.extend_from_slice(b"data: [DONE]\n\n");
    false
}
