//! `/generate`, SGLang's native route. Each event of its stream repeats all that came before,
//! unless `--incremental-streaming-output` is set.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::fields::{Field, Fields, Unsupported};
use super::job::{self, Job, Prompt, Scoring};
use super::options::{Length, Options};
use super::output::{Delta, Ending, Matched};
use super::reply::{Events, Route};
use super::status::WEIGHT_VERSION;
use super::unique_id;
use crate::text::{PLAIN_SAMPLING, Text};

const DEFAULT_MAX_NEW_TOKENS: usize = 128;

const UNSUPPORTED: &[Unsupported] = &[
    ("input_embeds", &[]),
    ("image_data", &[]),
    ("video_data", &[]),
    ("audio_data", &[]),
    ("lora_path", &[]),
    ("custom_logit_processor", &[]),
    ("session_params", &["{}"]),
    ("return_hidden_states", &["false"]),
    ("return_routed_experts", &["false"]),
];

pub struct Generate {
    text: Arc<Text>,
    started: Instant,
    /// Whether the reply is a list, and events have an index.
    is_batch: bool,
    text_in_logprobs: bool,
    incremental: bool,
    pub samples: Vec<Sample>,
}

pub struct Sample {
    pub id: String,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    /// `Some` if logprobs are wanted.
    pub scoring: Option<Scoring>,
    /// How many tokens `token_ids_logprob` names.
    reported: usize,
    /// The first prompt token to report, which has no score.
    pub unscored: Option<Token>,
    output: Delta,
}

impl Route for Generate {
    fn read(mut fields: Fields, job: &mut Job, _served_model: &str) -> Result<Self> {
        let started = Instant::now();
        fields.refuse(UNSUPPORTED)?;
        let source = match (fields.take("text"), fields.take("input_ids")) {
            (Some(source), None) | (None, Some(source)) => source,
            _ => return Err(ApiError::invalid("text", "expected either text or input_ids")),
        };
        let prompts = job::batch(&source)?;
        let rid = fields.take("rid");
        let has_own_ids = rid.as_ref().is_some_and(Field::is_list);
        let rids = PerPrompt::read(rid, prompts.len(), |field| field.name())?;
        let options = PerPrompt::read(fields.take("sampling_params"), prompts.len(), |field| {
            read_options(field.object()?)
        })?;
        let default_options = read_options(Fields::default())?;
        let logprobs = LogprobFields::read(&mut fields, prompts.len())?;

        let mut samples = Vec::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let prompt = job.prompt(prompt)?;
            let mut options = options.get(index).unwrap_or(&default_options).clone();
            let scoring = logprobs.scoring(index, &prompt)?;
            let reported = scoring.and(logprobs.reported.get(index));
            options.steering.reported = reported.cloned().flatten().unwrap_or_default();
            job.add(&prompt, &options, scoring.unwrap_or(NO_SCORING))?;
            let from = scoring.and_then(|scoring| scoring.prompt_from);
            for sample in 0..options.n {
                let id = match rids.get(index) {
                    None => unique_id(),
                    Some(rid) if options.n == 1 && (has_own_ids || !source.is_batch()) => {
                        rid.clone()
                    }
                    Some(rid) if has_own_ids => format!("{rid}_{sample}"),
                    Some(rid) => format!("{rid}_{}", samples.len()),
                };
                samples.push(Sample {
                    id,
                    prompt_tokens: prompt.tokens.len(),
                    completion_tokens: 0,
                    scoring,
                    reported: options.steering.reported.len(),
                    unscored: from.and_then(|from| prompt.tokens.get(from).copied()),
                    output: Delta::default(),
                });
            }
        }
        job.name(samples.iter().map(|sample| &*sample.id));
        Ok(Self {
            text: job.text.clone(),
            started,
            is_batch: source.is_batch() || samples.len() > 1,
            text_in_logprobs: fields.read_or("return_text_in_logprobs", false)?,
            incremental: job.app.settings.incremental_streaming_output,
            samples,
        })
    }

    fn stream(&mut self, index: usize, delta: Delta, events: &mut Events) {
        self.samples[index].extend(delta);
        let reply = self.reply(&self.samples[index]);
        events.push(&Reply { index: self.is_batch.then_some(index), ..reply });
        if self.incremental {
            let sample = &mut self.samples[index];
            (sample.unscored, sample.output) = (None, Delta::default());
        }
    }

    fn collect(mut self, outputs: Vec<Delta>) -> Response {
        self.samples.iter_mut().zip(outputs).for_each(|(sample, output)| sample.extend(output));
        let replies: Vec<_> = self.samples.iter().map(|sample| self.reply(sample)).collect();
        if self.is_batch {
            Json(replies).into_response()
        } else {
            Json(&replies[0]).into_response()
        }
    }
}

impl Sample {
    fn extend(&mut self, delta: Delta) {
        self.completion_tokens += delta.generated.len();
        self.output.extend(delta);
    }
}

fn read_options(mut fields: Fields) -> Result<Options> {
    let length = match fields.is_null("max_new_tokens") {
        true => Length::REST_OF_CONTEXT,
        false => Length::UpTo(DEFAULT_MAX_NEW_TOKENS).unless_in(&mut fields, "max_new_tokens")?,
    };
    let options = Options::read(&mut fields, PLAIN_SAMPLING, length)?;
    fields.refuse_the_rest()?;
    Ok(options)
}

/// A field that is absent, or has one value for all prompts, or a list with one for each.
struct PerPrompt<T>(Vec<T>);

impl<T> PerPrompt<T> {
    fn read(field: Option<Field>, prompts: usize, parse: fn(&Field) -> Result<T>) -> Result<Self> {
        let Some(field) = field else { return Ok(Self(Vec::new())) };
        let items = field.items(prompts)?;
        if field.is_list() && items.len() != prompts {
            return Err(
                field.invalid(format_args!("expected one item for each of {prompts} prompts"))
            );
        }
        items.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    fn get(&self, prompt: usize) -> Option<&T> {
        self.0.get(prompt).or(self.0.first())
    }
}

const NO_SCORING: Scoring = Scoring { top: 0, top_field: "top_logprobs_num", prompt_from: None };

struct LogprobFields {
    wanted: PerPrompt<bool>,
    top: PerPrompt<usize>,
    start: PerPrompt<i64>,
    reported: PerPrompt<Option<Vec<Token>>>,
}

impl LogprobFields {
    fn read(fields: &mut Fields, prompts: usize) -> Result<Self> {
        Ok(Self {
            wanted: PerPrompt::read(fields.take("return_logprob"), prompts, |field| field.parse())?,
            top: PerPrompt::read(fields.take("top_logprobs_num"), prompts, |field| field.parse())?,
            start: PerPrompt::read(fields.take("logprob_start_len"), prompts, |field| {
                field.parse()
            })?,
            reported: match fields.take("token_ids_logprob") {
                // A plain list of ids is one value for all prompts.
                Some(field) if let Ok(tokens) = field.parse() => PerPrompt(vec![Some(tokens)]),
                field => PerPrompt::read(field, prompts, |field| field.parse())?,
            },
        })
    }

    fn scoring(&self, index: usize, prompt: &Prompt) -> Result<Option<Scoring>> {
        if self.wanted.get(index) != Some(&true) {
            return Ok(None);
        }
        let (start, tokens) = (*self.start.get(index).unwrap_or(&-1), prompt.tokens.len());
        if !(-1..=tokens as i64).contains(&start) {
            let cause =
                format!("expected -1 or a place in the prompt's {tokens} tokens, not {start}");
            return Err(ApiError::invalid("logprob_start_len", cause));
        }
        let top = *self.top.get(index).unwrap_or(&0);
        Ok(Some(Scoring { top, prompt_from: start.try_into().ok(), ..NO_SCORING }))
    }
}

#[derive(Serialize)]
struct Reply<'a> {
    text: &'a str,
    output_ids: Vec<Token>,
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize)]
struct MetaInfo<'a> {
    id: &'a str,
    finish_reason: Option<FinishReason<'a>>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    reasoning_tokens: usize,
    weight_version: &'static str,
    num_retractions: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    #[serde(flatten)]
    logprobs: Option<Logprobs<'a>>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum FinishReason<'a> {
    Stop { matched: &'a Matched },
    Length { length: usize },
    Abort { message: &'static str, status_code: (), err_type: () },
}

#[derive(Serialize)]
struct Logprobs<'a> {
    input_token_logprobs: Vec<Entry<'a>>,
    output_token_logprobs: Vec<Entry<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<Vec<Option<Vec<Entry<'a>>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Vec<Vec<Entry<'a>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_ids_logprobs: Option<Vec<Option<Vec<Entry<'a>>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_ids_logprobs: Option<Vec<Vec<Entry<'a>>>>,
}

type Entry<'a> = (Option<f32>, Token, Option<Cow<'a, str>>);

impl Generate {
    fn reply<'a>(&'a self, sample: &'a Sample) -> Reply<'a> {
        let Sample { completion_tokens, ref output, .. } = *sample;
        let meta_info = MetaInfo {
            id: &sample.id,
            finish_reason: output.ending.as_ref().map(|ending| match ending {
                Ending::Stop(matched) => FinishReason::Stop { matched },
                Ending::Length => FinishReason::Length { length: completion_tokens },
                Ending::Aborted => {
                    FinishReason::Abort { message: "Aborted", status_code: (), err_type: () }
                }
            }),
            prompt_tokens: sample.prompt_tokens,
            completion_tokens,
            cached_tokens: output.cached_tokens,
            reasoning_tokens: output.aside.reasoning_tokens,
            weight_version: WEIGHT_VERSION,
            num_retractions: output.retractions,
            e2e_latency: output.ending.as_ref().map(|_| self.started.elapsed().as_secs_f64()),
            logprobs: sample.scoring.map(|scoring| self.logprobs(sample, scoring.top)),
        };
        let output_ids = output.generated.iter().map(|choice| choice.token).collect();
        Reply { text: &output.text, output_ids, meta_info, index: None }
    }

    fn logprobs(&self, sample: &Sample, top: usize) -> Logprobs<'_> {
        let entry = |token, logprob| {
            (
                logprob,
                token,
                self.text_in_logprobs.then(|| self.text.vocabulary.piece(token).text()),
            )
        };
        let own = |choice: &Choice| entry(choice.token, Some(choice.logprob));
        let (unscored, Delta { scored, generated, .. }) = (sample.unscored, &sample.output);
        // A choice lists the likeliest tokens, and then those of `token_ids_logprob`.
        let lists = |part: Range<usize>| {
            let list = |choice: &Choice| -> Vec<_> {
                choice.top[part.clone()]
                    .iter()
                    .map(|&(token, logprob)| entry(token, Some(logprob)))
                    .collect()
            };
            let input = unscored.map(|_| None).into_iter().chain(scored.iter().map(list).map(Some));
            (input.collect(), generated.iter().map(list).collect())
        };
        let (input_top_logprobs, output_top_logprobs) = (top > 0).then(|| lists(0..top)).unzip();
        let (input_token_ids_logprobs, output_token_ids_logprobs) =
            (sample.reported > 0).then(|| lists(top..top + sample.reported)).unzip();
        let first = unscored.map(|token| entry(token, None)).into_iter();
        Logprobs {
            input_token_logprobs: first.chain(scored.iter().map(own)).collect(),
            output_token_logprobs: generated.iter().map(own).collect(),
            input_top_logprobs,
            output_top_logprobs,
            input_token_ids_logprobs,
            output_token_ids_logprobs,
        }
    }
}
