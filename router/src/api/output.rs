//! The one way out: takes a sample's tokens, one at a time, through UTF-8, stop strings, reasoning
//! and tool calls.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt};
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::journal::Entry;
use crate::handle::Generation;
use crate::request::{Finish, Update};
use crate::text::{Aside, Detokenizer, Layout, PatternScanner, Piece, Splitter, StopScanner, Text};

/// How tokens become text.
#[derive(Clone)]
pub struct Decoding {
    pub stops: Arc<[String]>,
    /// Whether the stop string or stop token that ends the text is part of it.
    pub keep_stop: bool,
    pub skip_special_tokens: bool,
    /// Whether the output is a text of its own, rather than the rest of the prompt's.
    pub stands_alone: bool,
    /// The fewest tokens in a stretch that is neither the first nor the last.
    pub interval: Option<usize>,
    pub layout: Layout,
}

/// A stretch of one sample's output: what is new, or all of it so far.
#[derive(Default)]
pub struct Delta {
    /// The prompt's scores, all of which come with the first stretch.
    pub scored: Vec<Choice>,
    pub generated: Vec<Choice>,
    /// It lags behind `generated` while a character, a stop string or a marker may be unfinished.
    pub text: String,
    pub aside: Aside,
    pub cached_tokens: usize,
    pub retractions: usize,
    pub ending: Option<Ending>,
}

#[derive(Clone)]
pub enum Ending {
    Stop(Matched),
    Length,
    Aborted,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Matched {
    Token(Token),
    Text(String),
}

impl Ending {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Stop(_) => "stop",
            Self::Length => "length",
            Self::Aborted => "abort",
        }
    }

    pub fn matched(&self) -> Option<&Matched> {
        match self {
            Self::Stop(matched) => Some(matched),
            Self::Length | Self::Aborted => None,
        }
    }
}

impl Delta {
    pub fn extend(&mut self, next: Self) {
        self.scored.extend(next.scored);
        self.generated.extend(next.generated);
        self.text += &next.text;
        self.aside.extend(next.aside);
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
    patterns: Option<PatternScanner>,
    /// What the latest token decoded to, on its way to the scanner.
    decoded: String,
    /// What the scanner has let through, on its way to the splitter.
    settled: String,
    splitter: Splitter,
    next: Delta,
    /// The tokens that `next` waits for.
    wanted: usize,
    failure: Option<ApiError>,
    journal: Option<Entry>,
}

impl Output {
    pub fn new(
        generation: Generation,
        text: Arc<Text>,
        decoding: Decoding,
        patterns: Option<PatternScanner>,
        journal: Option<Entry>,
    ) -> Self {
        Self {
            generation: Some(generation),
            text,
            detokenizer: Detokenizer::new(decoding.stands_alone),
            scanner: StopScanner::new(decoding.stops.clone(), decoding.keep_stop),
            splitter: Splitter::new(decoding.layout.clone()),
            patterns,
            decoding,
            decoded: String::new(),
            settled: String::new(),
            next: Delta::default(),
            wanted: 1,
            failure: None,
            journal,
        }
    }

    fn absorb(&mut self, update: Update) {
        self.next.scored.extend(update.scored);
        self.next.cached_tokens = update.cached_tokens;
        self.next.retractions = update.retractions;
        for choice in update.generated {
            let piece = self.text.vocabulary.piece(choice.token);
            let is_stop = update.finish == Some(Finish::Stop(choice.token));
            let hidden = is_stop && !self.decoding.keep_stop || self.skips(piece);
            if !hidden {
                self.detokenizer.push(piece, &mut self.decoded);
            }
            self.next.generated.push(choice);
            self.splitter.count_token();
            if let Some(ending) = self.scan() {
                return self.end(ending);
            }
        }
        let ending = match update.finish {
            None => return,
            Some(Finish::Stop(token)) => Ending::Stop(Matched::Token(token)),
            Some(Finish::Length) => Ending::Length,
            Some(Finish::Aborted) => Ending::Aborted,
            Some(Finish::Failed(cause)) => return self.fail(ApiError::internal(cause)),
            Some(Finish::Unavailable(cause)) => return self.fail(ApiError::unavailable(cause)),
        };
        self.detokenizer.finish(&mut self.decoded);
        let ending = self.scan().unwrap_or(ending);
        self.end(ending);
    }

    /// A special token that is a marker or a stop string must get to the stage that looks for it.
    fn skips(&self, piece: &Piece) -> bool {
        piece.special
            && self.decoding.skip_special_tokens
            && !self.splitter.is_marker(piece)
            && !self.decoding.stops.iter().any(|stop| *stop.as_bytes() == *piece.bytes)
    }

    fn fail(&mut self, error: ApiError) {
        (self.failure, self.generation) = (Some(error), None);
    }

    fn scan(&mut self) -> Option<Ending> {
        let stop = self.scanner.push(&self.decoded, &mut self.settled);
        let stop = stop.or_else(|| self.patterns.as_mut()?.push(&self.decoded)).map(str::to_owned);
        self.decoded.clear();
        self.split(false);
        // Where only one call is allowed, the brace that closes it is a stop.
        let stop = stop.or_else(|| self.splitter.is_done().then(|| "}".to_owned()));
        stop.map(|stop| Ending::Stop(Matched::Text(stop)))
    }

    fn split(&mut self, is_last: bool) {
        self.splitter.push(&self.settled, is_last, &mut self.next.text, &mut self.next.aside);
        self.settled.clear();
    }

    fn end(&mut self, ending: Ending) {
        self.scanner.finish(&mut self.settled);
        self.split(true);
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
        let tokens = self.next.generated.len();
        let news = if self.generation.is_some() && tokens < self.wanted {
            return Poll::Pending;
        } else if tokens > 0 || self.next.ending.is_some() {
            self.wanted = self.decoding.interval.unwrap_or(1).max(1);
            Some(Ok(std::mem::take(&mut self.next)))
        } else {
            self.failure.take().map(Err)
        };
        if let (Some(journal), Some(news)) = (&mut self.journal, &news) {
            journal.note(news);
        }
        Poll::Ready(news)
    }
}
