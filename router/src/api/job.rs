//! The one way in: gathers the checked requests that a call asks for, and bounds their sum.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::stream::{self, Stream, StreamExt};
use lockstep_common::grammar::Grammar;
use lockstep_common::ids::Token;
use lockstep_common::sampling::derive_seed;
use lockstep_common::steering::Steering;
use lockstep_common::telemetry::one_line;

use super::App;
use super::error::{ApiError, Result};
use super::fields::Field;
use super::journal::Entry;
use super::options::{Length, Options};
use super::output::{Decoding, Delta, Output};
use crate::handle::Refusal;
use crate::request::{Draft, Limits, Request};
use crate::text::{PatternScanner, Text};

/// The most sequences in one call: prompts times `n`.
const MAX_SAMPLES: usize = 2048;
/// The most prompt tokens, prompt logprobs, biases and stops in one call, over all of its samples.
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

struct Sample {
    /// What the client can abort it by.
    name: String,
    request: Request,
    decoding: Decoding,
    patterns: Option<PatternScanner>,
    /// Whether it is the first of its prompt's.
    leads: bool,
}

pub struct Job {
    pub app: Arc<App>,
    pub text: Arc<Text>,
    limits: Limits,
    samples: Vec<Sample>,
    /// Prompts with the same stop patterns share their automaton.
    scanners: HashMap<Arc<[String]>, PatternScanner>,
    weight: usize,
    grammars: HashSet<Grammar>,
    /// Each prompt counts once, however many samples it has.
    pub prompt_tokens: usize,
}

/// The prompts in a field that holds one, or a batch of them.
pub fn batch<'a>(field: &Field<'a>) -> Result<Vec<Field<'a>>> {
    if field.is_batch() { field.items(MAX_SAMPLES) } else { Ok(vec![field.clone()]) }
}

impl Job {
    pub fn new(app: Arc<App>, limits: Limits) -> Self {
        let (text, (samples, scanners, grammars)) = (app.text.clone(), Default::default());
        Self { app, text, limits, samples, scanners, weight: 0, grammars, prompt_tokens: 0 }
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
        if self.app.settings.allow_auto_truncate {
            tokens.truncate(self.limits.context - 1);
        }
        Prompt { tokens, field: field.path.clone() }
    }

    /// Adds a prompt's `n` samples. Samples are numbered in the order in which they are added.
    pub fn add(&mut self, prompt: &Prompt, options: &Options, scoring: Scoring) -> Result<()> {
        let mut draft = self.draft(&prompt.tokens, options, scoring);
        let (opening, thinking) = options.structure.reasoning(&prompt.tokens, &self.text)?;
        draft.steering.thinking = thinking;
        if let Some(constraint) = &options.structure.constraint {
            draft.steering.grammar = Some(constraint.check(&self.text, &mut self.grammars)?);
        }
        let request = Request::check(draft, self.limits).map_err(|invalid| {
            let (field, cause) = invalid.parts();
            let field = match (field, &options.length) {
                ("prompt", _) => &prompt.field,
                ("max_new_tokens", Length::Asked(_, field)) => field,
                ("min_new_tokens", _) => &options.min_field,
                ("top_logprobs", _) => scoring.top_field,
                _ => field,
            };
            ApiError::invalid(field, cause)
        })?;
        let patterns = self.scanner(&options.stop_patterns)?;
        self.make_room(&request, options)?;
        self.prompt_tokens += prompt.tokens.len();

        let stands_alone = self.stands_alone(prompt, options);
        let interval = options.decoding.interval.or(Some(self.app.settings.stream_interval));
        let mut decoding = Decoding { stands_alone, interval, ..options.decoding.clone() };
        decoding.layout.opening = opening;
        let seed = options.seed.unwrap_or_else(|| self.app.next_seed());
        self.samples.extend((0..options.n as u64).map(|sample| Sample {
            name: String::new(),
            request: request.with_seed(derive_seed(seed, sample)),
            decoding: decoding.clone(),
            patterns: patterns.clone(),
            leads: sample == 0,
        }));
        Ok(())
    }

    fn scanner(&mut self, patterns: &Arc<[String]>) -> Result<Option<PatternScanner>> {
        if !patterns.is_empty() && !self.scanners.contains_key(patterns) {
            let scanner = PatternScanner::new(patterns.clone())
                .map_err(|error| ApiError::invalid("stop_regex", one_line(&error)))?;
            self.weight += scanner.bytes();
            self.scanners.insert(patterns.clone(), scanner);
        }
        Ok(self.scanners.get(patterns).cloned())
    }

    /// Gives each sample the id that its client knows it by.
    pub fn name<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        self.samples.iter_mut().zip(names).for_each(|(sample, name)| sample.name = name.into());
    }

    /// Output also stands alone after a prompt that has no text, such as a lone BOS.
    pub fn stands_alone(&self, prompt: &Prompt, options: &Options) -> bool {
        let Decoding { stands_alone, skip_special_tokens, .. } = options.decoding;
        let is_special = |&token: &Token| self.text.vocabulary.piece(token).special;
        stands_alone || skip_special_tokens && prompt.tokens.iter().all(is_special)
    }

    fn draft(&self, prompt: &[Token], options: &Options, scoring: Scoring) -> Draft {
        // Where a grammar ends, nothing else can follow.
        let ignore_eos = options.ignore_eos && options.structure.constraint.is_none();
        let eos_tokens = if ignore_eos { &[][..] } else { &self.text.eos_tokens };
        let room = self.limits.context.saturating_sub(prompt.len());
        let asked = match options.length {
            Length::Asked(tokens, _) => tokens,
            Length::UpTo(tokens) => tokens.min(room),
        };
        let settings = &self.app.settings;
        let length = if settings.allow_auto_truncate { asked.min(room) } else { asked };
        let length = length.min(settings.max_output_tokens.unwrap_or(length));
        // A minimum that suits the client's own limit gives way to the server's.
        let least = options.steering.min_new_tokens;
        let min_new_tokens = if least <= asked { least.min(length) } else { least };
        Draft {
            prompt: prompt.to_vec(),
            max_new_tokens: length,
            stop_tokens: [eos_tokens, &options.stop_tokens].concat(),
            sampling: options.sampling,
            steering: Steering { min_new_tokens, ..options.steering.clone() },
            top_logprobs: scoring.top,
            score_from: scoring.prompt_from.map(|from| from + 1).filter(|&at| at < prompt.len()),
        }
    }

    fn make_room(&mut self, request: &Request, options: &Options) -> Result<()> {
        let prompt = request.prompt.len();
        let Steering { bias, reported, .. } = &request.steering;
        let logprobs = 1 + request.top_logprobs + reported.len();
        let scores = request.score_from.map_or(0, |at| (prompt - at) * logprobs);
        let stop_bytes: usize = options.decoding.stops.iter().map(String::len).sum();
        let stops = request.stop_tokens.len() + stop_bytes;
        self.weight += options.n * (prompt + scores + bias.len() + stops);
        self.weight += request.steering.grammar.as_ref().map_or(0, |grammar| grammar.0.len());
        let excess = if self.samples.len() + options.n > MAX_SAMPLES {
            format!("{MAX_SAMPLES} samples")
        } else if self.weight > MAX_WEIGHT {
            format!("{MAX_WEIGHT} prompt tokens, logprobs, biases and bytes of stops and grammars")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid("n", format_args!("the prompts times n come to more than {excess}")))
    }

    pub fn samples(&self) -> usize {
        self.samples.len()
    }

    /// For each sample, whether it is the first of its prompt's.
    pub fn leads(&self) -> Vec<bool> {
        self.samples.iter().map(|sample| sample.leads).collect()
    }

    pub fn first_prompt(&self) -> &[Token] {
        self.samples.first().map_or(&[], |sample| &sample.request.prompt)
    }

    /// Starts every sample, and gives their output with their numbers as it comes. Dropping the
    /// stream cancels those that have not ended.
    pub fn start(self) -> Result<impl Stream<Item = Result<(usize, Delta)>> + use<>> {
        let Self { app, text, samples, .. } = self;
        let split = |Sample { name, request, decoding, patterns, .. }| {
            let open = || Entry::open(&name, &request, &text.vocabulary);
            let journal = app.settings.log_requests.then(open);
            ((name, request), (decoding, patterns, journal))
        };
        let (requests, ways_out): (_, Vec<_>) = samples.into_iter().map(split).unzip();
        let generations = app.engine.submit(requests).map_err(|refusal| match refusal {
            Refusal::Full => ApiError::unavailable(refusal),
            Refusal::NeverFits(_) => ApiError::invalid("n", refusal),
        })?;
        let start = |(index, (generation, (decoding, patterns, journal)))| {
            let output = Output::new(generation, text.clone(), decoding, patterns, journal);
            output.map(move |delta| Ok((index, delta?)))
        };
        let mut outputs = generations.into_iter().zip(ways_out).enumerate().map(start);
        // Merging streams costs an allocation and a wake-up for each item, which most calls can save.
        Ok(match outputs.len() {
            1 => outputs.next().expect("there is one").left_stream(),
            _ => stream::select_all(outputs).right_stream(),
        })
    }
}
