//! The one way in: gathers the checked requests that a call asks for, and bounds their sum.

use std::sync::Arc;

use futures::stream::{self, Stream, StreamExt};
use lockstep_common::ids::Token;
use lockstep_common::sampling::derive_seed;

use super::error::{ApiError, Result};
use super::fields::Field;
use super::options::{Length, Options};
use super::output::{Decoding, Delta, Output};
use crate::handle::{EngineHandle, Refusal};
use crate::request::{Draft, Limits, Request};
use crate::text::Text;

/// The most sequences in one call: prompts times `n`.
const MAX_SAMPLES: usize = 2048;
/// The most prompt tokens, prompt logprobs and stops in one call, over all of its samples.
const MAX_WEIGHT: usize = 1 << 24;

pub struct Prompt {
    pub tokens: Vec<Token>,
    /// The field that it came from.
    pub field: String,
}

/// Which log-probabilities are wanted beyond the chosen tokens' own.
#[derive(Clone, Copy)]
pub struct Scoring {
    pub top: usize,
    /// The field that `top` came from.
    pub top_field: &'static str,
    /// The first prompt position to report. As there is none before it, it has no score.
    pub prompt_from: Option<usize>,
}

/// What the server cuts short without complaint.
#[derive(Clone, Copy)]
pub struct Trimming {
    /// Whether prompts and the clients' own limits give way to the context.
    pub to_context: bool,
    pub max_output: usize,
}

pub struct Job {
    pub text: Arc<Text>,
    limits: Limits,
    trimming: Trimming,
    samples: Vec<(Request, Decoding)>,
    weight: usize,
    /// Each prompt counts once, however many samples it has.
    pub prompt_tokens: usize,
}

/// The prompts in a field that holds one, or a batch of them.
pub fn batch<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    if field.is_batch() { field.items(MAX_SAMPLES) } else { Ok(vec![field.clone()]) }
}

impl Job {
    pub fn new(text: Arc<Text>, limits: Limits, trimming: Trimming) -> Self {
        Self { text, limits, trimming, samples: Vec::new(), weight: 0, prompt_tokens: 0 }
    }

    /// Reads a prompt that is a string or a list of token ids.
    pub fn prompt(&self, field: &Field) -> Result<Prompt> {
        let tokens = if field.is_list() {
            field.parse()?
        } else {
            let tokens = self.text.vocabulary.encode(&field.parse::<String>()?, true);
            tokens.map_err(|error| field.invalid(error))?
        };
        Ok(self.prompt_of(tokens, field))
    }

    /// A prompt that is trimmed keeps its start, and leaves room for one token.
    pub fn prompt_of(&self, mut tokens: Vec<Token>, field: &Field) -> Prompt {
        if self.trimming.to_context {
            tokens.truncate(self.limits.context - 1);
        }
        Prompt { tokens, field: field.path.clone() }
    }

    /// Adds a prompt's `n` samples. Samples are numbered in the order in which they are added.
    pub fn add(&mut self, prompt: &Prompt, options: &Options, scoring: Scoring) -> Result<()> {
        let draft = self.draft(&prompt.tokens, options, scoring);
        let request = Request::check(draft, self.limits).map_err(|invalid| {
            let (field, cause) = invalid.parts();
            let field = match (field, &options.length) {
                ("prompt", _) => &prompt.field,
                ("max_new_tokens", Length::Asked(_, field)) => field,
                ("top_logprobs", _) => scoring.top_field,
                _ => field,
            };
            ApiError::invalid(field, cause)
        })?;
        self.make_room(&request, options)?;
        self.prompt_tokens += prompt.tokens.len();

        let stands_alone = self.stands_alone(prompt, options);
        let decoding = Decoding { stands_alone, ..options.decoding.clone() };
        let seed = options.seed.unwrap_or_else(rand::random);
        for sample in 0..options.n as u64 {
            self.samples.push((request.with_seed(derive_seed(seed, sample)), decoding.clone()));
        }
        Ok(())
    }

    /// Output also stands alone after a prompt that has no text, such as a lone BOS.
    pub fn stands_alone(&self, prompt: &Prompt, options: &Options) -> bool {
        let Decoding { stands_alone, skip_special_tokens, .. } = options.decoding;
        let is_special = |&token: &Token| self.text.vocabulary.piece(token).special;
        stands_alone || skip_special_tokens && prompt.tokens.iter().all(is_special)
    }

    fn draft(&self, prompt: &[Token], options: &Options, scoring: Scoring) -> Draft {
        let eos_tokens = if options.ignore_eos { &[][..] } else { &self.text.eos_tokens };
        let length = match options.length {
            Length::Asked(tokens, _) if !self.trimming.to_context => tokens,
            Length::Asked(tokens, _) | Length::UpTo(tokens) => {
                tokens.min(self.limits.context.saturating_sub(prompt.len()))
            }
        };
        Draft {
            prompt: prompt.to_vec(),
            max_new_tokens: length.min(self.trimming.max_output),
            stop_tokens: [eos_tokens, &options.stop_tokens].concat(),
            sampling: options.sampling,
            steering: options.steering.clone(),
            top_logprobs: scoring.top,
            score_from: scoring.prompt_from.map(|from| from + 1).filter(|&at| at < prompt.len()),
        }
    }

    fn make_room(&mut self, request: &Request, options: &Options) -> Result<()> {
        let prompt = request.prompt.len();
        let scores = request.score_from.map_or(0, |at| (prompt - at) * (1 + request.top_logprobs));
        let stop_bytes: usize = options.decoding.stops.iter().map(String::len).sum();
        self.weight += options.n * (prompt + scores + request.stop_tokens.len() + stop_bytes);
        let excess = if self.samples.len() + options.n > MAX_SAMPLES {
            format!("{MAX_SAMPLES} samples")
        } else if self.weight > MAX_WEIGHT {
            format!("{MAX_WEIGHT} prompt tokens, prompt logprobs and bytes of stop strings")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid("n", format_args!("the prompts times n come to more than {excess}")))
    }

    pub fn samples(&self) -> usize {
        self.samples.len()
    }

    /// Starts every sample, and gives their output with their numbers as it comes. Dropping the
    /// stream cancels those that have not ended.
    pub fn start(
        self,
        engine: &EngineHandle,
    ) -> Result<impl Stream<Item = Result<(usize, Delta)>> + use<>> {
        let (requests, decodings): (_, Vec<_>) = self.samples.into_iter().unzip();
        let generations = engine.submit(requests).map_err(|refusal| match refusal {
            Refusal::Full => ApiError::unavailable(refusal),
            Refusal::NeverFits(_) => ApiError::invalid("n", refusal),
        })?;
        let start = |(index, (generation, decoding))| {
            let output = Output::new(generation, self.text.clone(), decoding);
            output.map(move |delta| Ok((index, delta?)))
        };
        Ok(stream::select_all(generations.into_iter().zip(decodings).enumerate().map(start)))
    }
}
