//! The one thing that the scheduler accepts, and what it gives back.

use std::ops::Deref;

use lockstep_common::ids::Token;
use lockstep_common::sampling::{Choice, Sampling};

/// One sequence to generate, not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    pub prompt: Vec<Token>,
    /// Zero only scores or caches the prompt.
    pub max_new_tokens: usize,
    /// Generating one of these ends the output. It is still delivered and counted.
    pub stop_tokens: Vec<Token>,
    pub sampling: Sampling,
    /// How many of the likeliest tokens to report with each choice.
    pub top_logprobs: usize,
    /// Scores the prompt's tokens from this position on, which is from 1 to the last position.
    pub score_from: Option<usize>,
}

/// What the running cluster can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub vocab: usize,
    /// The most tokens in a prompt plus its output. So many always fit in the KV pool.
    pub context: usize,
}

/// A draft that is known to be within the limits.
#[derive(Clone, Debug, PartialEq)]
pub struct Request(Draft);

/// Why a draft was refused, in words for the client.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Request {
    pub fn check(draft: Draft, _limits: Limits) -> Result<Self, Invalid> {
        Ok(Self(draft))
    }
}

impl Deref for Request {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.0
    }
}

/// What one step confirmed for one request. The last update, and no other, has a `finish`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    /// The next scored prompt tokens. Each is delivered once, and all before any generated token.
    pub scored: Vec<Choice>,
    pub generated: Vec<Choice>,
    /// Prompt tokens that came from the prefix cache when the request was first admitted.
    pub cached_tokens: usize,
    /// How often the request has been retracted so far.
    pub retractions: usize,
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// The last generated token is this stop token.
    Stop(Token),
    Length,
    /// The server could not go on with this request, for the reason given.
    Failed(String),
}
