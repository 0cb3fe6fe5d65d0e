//! An HTTP client for routes that stream server-sent events.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, BoxStream};
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt};
use reqwest::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: String,
    api_key: Option<String>,
}

impl Client {
    /// A call fails once the server has been silent for `patience`.
    pub fn new(url: &str, api_key: Option<String>, patience: Duration) -> Result<Self> {
        let http = reqwest::Client::builder().no_proxy().read_timeout(patience).build()?;
        Ok(Self { http, url: url.trim_end_matches('/').to_owned(), api_key })
    }

    pub async fn health(&self) -> Result<StatusCode> {
        let reply = self.http.get(format!("{}/health", self.url)).send().await?;
        let status = reply.status();
        // Only a connection whose reply was read is used again.
        reply.bytes().await?;
        Ok(status)
    }

    /// A call's events. It is an error if they end without `[DONE]`, or if one is not a `T`.
    /// Dropping the stream disconnects.
    pub async fn stream<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<BoxStream<'static, Result<T>>> {
        let mut call = self.http.post(format!("{}{path}", self.url)).json(body);
        if let Some(key) = &self.api_key {
            call = call.bearer_auth(key);
        }
        let reply = call.send().await?;
        let status = reply.status();
        ensure!(status.is_success(), "{status}: {}", reply.text().await?);
        let lines =
            Box::pin(reply.bytes_stream()).map_err(io::Error::other).into_async_read().lines();
        let events = stream::try_unfold(lines, async |mut lines| {
            while let Some(line) = lines.try_next().await? {
                match line.strip_prefix("data:").map(str::trim) {
                    Some("[DONE]") => return Ok(None),
                    Some(data) => {
                        let event = serde_json::from_str(data);
                        return Ok(Some((event.with_context(|| format!("got {data}"))?, lines)));
                    }
                    None => {}
                }
            }
            bail!("the stream ended without [DONE]")
        });
        Ok(events.boxed())
    }
}
