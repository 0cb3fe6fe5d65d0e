//! The one way out: takes a sample's tokens, one at a time, through UTF-8 and stop strings.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt};
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::Serialize;

use super::error::{ApiError, Result};
use crate::handle::Generation;
use crate::request::{Finish, Update};
use crate::text::{Detokenizer, StopScanner, Text};

/// How tokens become text.
#[derive(Clone)]
pub struct Decoding {
    pub stops: Arc<[String]>,
    /// Whether the stop string or stop token that ends the text is part of it.
    pub keep_stop: bool,
    pub skip_special_tokens: bool,
    /// Whether the output is a text of its own, rather than the rest of the prompt's.
    pub stands_alone: bool,
}

/// A stretch of one sample's output: what is new, or all of it so far.
#[derive(Default)]
pub struct Delta {
    /// The prompt's scores, all of which come with the first stretch.
    pub scored: Vec<Choice>,
    pub generated: Vec<Choice>,
    /// It lags behind `generated` while a character or a possible stop string is unfinished.
    pub text: String,
    pub cached_tokens: usize,
    pub retractions: usize,
    pub ending: Option<Ending>,
}

#[derive(Clone)]
pub enum Ending {
    Stop(Matched),
    Length,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Matched {
    Token(Token),
    Text(String),
}

impl Delta {
    pub fn extend(&mut self, next: Self) {
        self.scored.extend(next.scored);
        self.generated.extend(next.generated);
        self.text += &next.text;
        self.cached_tokens = next.cached_tokens;
        self.retractions = next.retractions;
        self.ending = next.ending;
    }
}

/// A sample's deltas, up to one with an ending, or an error. Each holds all that was waiting, so a
/// slow reader gets fewer and longer ones.
pub struct Output {
    /// Dropped as soon as the output ends, which cancels what the engine is still doing.
    generation: Option<Generation>,
    text: Arc<Text>,
    decoding: Decoding,
    detokenizer: Detokenizer,
    scanner: StopScanner,
    /// What the latest token decoded to, on its way to the scanner.
    decoded: String,
    next: Delta,
    failure: Option<ApiError>,
}

impl Output {
    pub fn new(generation: Generation, text: Arc<Text>, decoding: Decoding) -> Self {
        Self {
            generation: Some(generation),
            text,
            detokenizer: Detokenizer::new(decoding.stands_alone),
            scanner: StopScanner::new(decoding.stops.clone(), decoding.keep_stop),
            decoding,
            decoded: String::new(),
            next: Delta::default(),
            failure: None,
        }
    }

    fn absorb(&mut self, update: Update) {
        self.next.scored.extend(update.scored);
        self.next.cached_tokens = update.cached_tokens;
        self.next.retractions = update.retractions;
        for choice in update.generated {
            let piece = self.text.vocabulary.piece(choice.token);
            let is_stop = update.finish == Some(Finish::Stop(choice.token));
            let hidden = is_stop && !self.decoding.keep_stop
                || piece.special && self.decoding.skip_special_tokens;
            if !hidden {
                self.detokenizer.push(piece, &mut self.decoded);
            }
            self.next.generated.push(choice);
            if let Some(ending) = self.scan() {
                return self.end(ending);
            }
        }
        let ending = match update.finish {
            None => return,
            Some(Finish::Stop(token)) => Ending::Stop(Matched::Token(token)),
            Some(Finish::Length) => Ending::Length,
            Some(Finish::Failed(cause)) => return self.fail(ApiError::internal(cause)),
            Some(Finish::Unavailable(cause)) => return self.fail(ApiError::unavailable(cause)),
        };
        self.detokenizer.finish(&mut self.decoded);
        let ending = self.scan().unwrap_or(ending);
        self.end(ending);
    }

    fn fail(&mut self, error: ApiError) {
        (self.failure, self.generation) = (Some(error), None);
    }

    fn scan(&mut self) -> Option<Ending> {
        let stop = self.scanner.push(&self.decoded, &mut self.next.text);
        self.decoded.clear();
        stop.map(|stop| Ending::Stop(Matched::Text(stop.to_owned())))
    }

    fn end(&mut self, ending: Ending) {
        self.scanner.finish(&mut self.next.text);
        self.next.ending = Some(ending);
        self.generation = None;
    }
}

impl Stream for Output {
    type Item = Result<Delta>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        while let Some(generation) = &mut self.generation
            && let Poll::Ready(Some(update)) = generation.poll_next_unpin(context)
        {
            self.absorb(update);
        }
        if !self.next.generated.is_empty() || self.next.ending.is_some() {
            Poll::Ready(Some(Ok(std::mem::take(&mut self.next))))
        } else if self.generation.is_some() {
            Poll::Pending
        } else {
            Poll::Ready(self.failure.take().map(Err))
        }
    }
}
