//! `/v1/completions`.

use std::borrow::Cow;
use std::sync::Arc;

use axum::response::Response;
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::{Serialize, Serializer};

use super::error::Result;
use super::fields::{Fields, Unsupported};
use super::job::{self, Job, Scoring};
use super::openai::{self, Envelope};
use super::options::Length;
use super::output::{Delta, Matched};
use super::reply::{Events, Route};
use crate::text::{Detokenizer, PLAIN_SAMPLING, Piece, Text, Vocabulary};

const OBJECT: &str = "text_completion";
const DEFAULT_MAX_TOKENS: usize = 16;
const UNSUPPORTED: &[Unsupported] = &[("suffix", &[r#""""#]), ("add_special_tokens", &["true"])];

pub struct Completions {
    text: Arc<Text>,
    envelope: Envelope,
    samples: Vec<Sample>,
}

#[derive(Clone)]
struct Sample {
    /// Until it has been sent.
    echo: Option<Arc<Echo>>,
    /// `Some` if logprobs are wanted.
    cursor: Option<Cursor>,
}

/// The prompt, as the start of a choice.
struct Echo {
    text: String,
    /// It has no score.
    first_token: Token,
    offsets: Vec<usize>,
}

/// Where the next token starts in a choice's text, in characters.
#[derive(Clone)]
struct Cursor {
    detokenizer: Detokenizer,
    skip_special_tokens: bool,
    offset: usize,
}

impl Route for Completions {
    fn read(mut fields: Fields, job: &mut Job, served_model: &str) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        let length = Length::UpTo(DEFAULT_MAX_TOKENS);
        let options = openai::read_options(&mut fields, PLAIN_SAMPLING, length)?;
        let (echo, top) = (fields.read_or("echo", false)?, fields.read("logprobs")?);
        let prompt_from = (echo && top.is_some()).then_some(0);
        let scoring = Scoring { top: top.unwrap_or(0), top_field: "logprobs", prompt_from };
        let skip_special_tokens = options.decoding.skip_special_tokens;

        let mut samples = Vec::new();
        for field in job::batch(&fields.require("prompt")?)? {
            let prompt = job.prompt(&field)?;
            job.add(&prompt, &options, scoring)?;
            let echo = echo.then(|| {
                let (vocabulary, written) = (&job.text.vocabulary, field.parse().ok());
                Arc::new(Echo::new(vocabulary, &prompt.tokens, written, skip_special_tokens))
            });
            let cursor = top.map(|_| Cursor {
                detokenizer: Detokenizer::new(job.stands_alone(&prompt, &options)),
                skip_special_tokens,
                offset: echo.as_ref().map_or(0, |echo| echo.text.chars().count()),
            });
            samples.extend(std::iter::repeat_n(Sample { echo, cursor }, options.n));
        }
        let envelope = Envelope::read(&mut fields, job, served_model, "cmpl")?;
        Ok(Self { text: job.text.clone(), envelope, samples })
    }

    fn stream(&mut self, index: usize, delta: Delta, events: &mut Events) {
        self.envelope.count(index, &delta);
        let choice = self.samples[index].choice(index, &delta, &self.text.vocabulary);
        self.envelope.chunk(OBJECT, choice, events);
    }

    fn end_stream(&self, events: &mut Events) {
        self.envelope.usage_chunk(OBJECT, events);
    }

    fn collect(mut self, outputs: Vec<Delta>) -> Response {
        let mut choices = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            self.envelope.count(index, output);
            choices.push(self.samples[index].choice(index, output, &self.text.vocabulary));
        }
        self.envelope.whole(OBJECT, &choices)
    }
}

impl Echo {
    /// A prompt that was `written` as text comes back as it was written.
    fn new(
        vocabulary: &Vocabulary,
        tokens: &[Token],
        written: Option<String>,
        skip_special_tokens: bool,
    ) -> Self {
        let mut cursor =
            Cursor { detokenizer: Detokenizer::new(true), skip_special_tokens, offset: 0 };
        let (mut decoded, mut offsets) = (String::new(), Vec::new());
        for piece in tokens.iter().map(|&token| vocabulary.piece(token)) {
            if let Some(written) = &written {
                // Only the special tokens that the tokenizer added take up no room.
                let rest = written.as_bytes().get(decoded.len()..).unwrap_or_default();
                cursor.skip_special_tokens = !rest.starts_with(&piece.bytes);
            }
            offsets.push(cursor.pass(piece, &mut decoded));
        }
        cursor.detokenizer.finish(&mut decoded);
        Self { text: written.unwrap_or(decoded), first_token: tokens[0], offsets }
    }
}

impl Cursor {
    /// Adds a token to `text`, and returns its offset.
    fn pass(&mut self, piece: &Piece, text: &mut String) -> usize {
        let (offset, start) = (self.offset, text.len());
        if !(piece.special && self.skip_special_tokens) {
            self.detokenizer.push(piece, text);
        }
        self.offset += text[start..].chars().count();
        offset
    }
}

#[derive(Serialize)]
struct TextChoice<'a> {
    index: usize,
    text: Cow<'a, str>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    matched_stop: Option<&'a Matched>,
}

#[derive(Default, Serialize)]
struct Logprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top<'a>>>,
    text_offset: Vec<usize>,
}

/// The likeliest tokens, as a map from their text.
struct Top<'a>(&'a Choice, &'a Vocabulary);

impl Serialize for Top<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(choice, vocabulary) = self;
        let mut entries = Vec::with_capacity(choice.top.len());
        for &(token, logprob) in &choice.top {
            // Parts of characters all read as U+FFFD, and the likeliest of them keeps the key.
            let text = vocabulary.piece(token).text();
            if entries.iter().all(|(taken, _)| *taken != text) {
                entries.push((text, logprob));
            }
        }
        serializer.collect_map(entries)
    }
}

impl Sample {
    fn choice<'a>(
        &mut self,
        index: usize,
        delta: &'a Delta,
        vocabulary: &'a Vocabulary,
    ) -> TextChoice<'a> {
        let echo = self.echo.take();
        let logprobs = self.cursor.as_mut().map(|cursor| {
            let mut logprobs = Logprobs::default();
            let mut push = |token, choice: Option<&'a Choice>, offset| {
                logprobs.tokens.push(vocabulary.piece(token).text());
                logprobs.token_logprobs.push(choice.map(|choice| choice.logprob));
                logprobs.top_logprobs.push(choice.map(|choice| Top(choice, vocabulary)));
                logprobs.text_offset.push(offset);
            };
            if let Some(echo) = &echo {
                push(echo.first_token, None, 0);
                for (choice, &offset) in delta.scored.iter().zip(&echo.offsets[1..]) {
                    push(choice.token, Some(choice), offset);
                }
            }
            let mut decoded = String::new();
            for choice in &delta.generated {
                let offset = cursor.pass(vocabulary.piece(choice.token), &mut decoded);
                push(choice.token, Some(choice), offset);
            }
            logprobs
        });
        let text = match echo {
            Some(echo) => Cow::Owned(echo.text.clone() + &delta.text),
            None => Cow::Borrowed(delta.text.as_str()),
        };
        let (finish_reason, matched_stop) = openai::finish(delta.ending.as_ref());
        TextChoice { index, text, logprobs, finish_reason, matched_stop }
    }
}
