//! The soak's clients. Each stream is compared with what its request gave on a quiet server.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use lockstep_common::telemetry::one_line;
use rand::seq::IndexedRandom;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::client::Client;

const REQUESTS: usize = 32;
const CANCELLED_SHARE: f64 = 0.2;
const FAULTS_SHOWN: usize = 5;

pub struct Workload {
    client: Client,
    cases: Vec<(Value, Answer)>,
    exact: bool,
}

#[derive(Debug, Default)]
struct Answer {
    text: String,
    tokens: usize,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    text: String,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: usize,
}

#[derive(Default)]
pub struct Tally {
    pub finished: usize,
    pub cancelled: usize,
    pub lost: usize,
    pub wrong: usize,
    /// The first few that were lost or wrong.
    pub faults: Vec<String>,
}

impl Workload {
    /// Runs each request alone. They differ in length and seed, and share some of their prompts.
    pub async fn record(client: Client, longest: usize, exact: bool) -> Result<Self> {
        let mut cases = Vec::new();
        for number in 1..=REQUESTS {
            let preamble = "The ranks take every step together. ".repeat(number % 4);
            let request = json!({
                "prompt": format!("{preamble}Story {number} begins:"),
                "max_tokens": (longest * number).div_ceil(REQUESTS), "ignore_eos": true,
                "temperature": 0.8, "seed": number,
                "stream": true, "stream_options": {"include_usage": true},
            });
            let mut answer = Answer::default();
            answer.read(&client, &request).await.context("a request fails on its own")?;
            cases.push((request, answer));
        }
        Ok(Self { client, cases, exact })
    }

    /// Opens one stream after another until `end`.
    pub async fn keep_streaming(&self, end: Instant, tally: &RefCell<Tally>) {
        // Cancels fall anywhere in the time that a stream takes, waiting included.
        let mut usual = Duration::from_secs(1);
        while Instant::now() < end {
            let (request, expected) = self.cases.choose(&mut rand::rng()).expect("there are some");
            let cancels = rand::random_bool(CANCELLED_SHARE);
            let limit = if cancels { usual.mul_f64(rand::random()) } else { Duration::MAX };
            let (started, mut answer) = (Instant::now(), Answer::default());
            match timeout(limit, answer.read(&self.client, request)).await {
                Ok(Err(error)) => {
                    tally.borrow_mut().lose(&error);
                    sleep(Duration::from_secs(1)).await;
                }
                Ok(Ok(())) if self.is_whole(&answer, expected) => {
                    tally.borrow_mut().finished += 1;
                    usual = started.elapsed();
                }
                Err(_) if !self.exact || expected.text.starts_with(&answer.text) => {
                    tally.borrow_mut().cancelled += 1;
                }
                _ => tally.borrow_mut().mismatch(&answer, expected),
            }
        }
    }

    fn is_whole(&self, answer: &Answer, expected: &Answer) -> bool {
        answer.tokens == expected.tokens && (!self.exact || answer.text == expected.text)
    }
}

impl Answer {
    async fn read(&mut self, client: &Client, request: &Value) -> Result<()> {
        let mut chunks = client.stream("/v1/completions", request).await?;
        while let Some(Chunk { choices, usage }) = chunks.try_next().await? {
            self.text.extend(choices.into_iter().map(|choice| choice.text));
            self.tokens = usage.map_or(self.tokens, |usage| usage.completion_tokens);
        }
        Ok(())
    }
}

impl Tally {
    fn lose(&mut self, error: &anyhow::Error) {
        self.lost += 1;
        self.note(one_line(error));
    }

    fn mismatch(&mut self, answer: &Answer, expected: &Answer) {
        self.wrong += 1;
        self.note(format!("expected {expected:?}, but got {answer:?}"));
    }

    fn note(&mut self, fault: String) {
        if self.faults.len() < FAULTS_SHOWN {
            self.faults.push(fault);
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { finished, cancelled, lost, wrong, .. } = self;
        write!(formatter, "{finished} finished, {cancelled} cancelled, {lost} lost, {wrong} wrong")
    }
}
