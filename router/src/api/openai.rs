//! What OpenAI's two routes share: common fields, and the envelope around their choices.

use axum::Json;
use axum::response::{IntoResponse, Response};
use lockstep_common::sampling::Sampling;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::fields::{Fields, Unsupported};
use super::job::Job;
use super::options::{Length, Options};
use super::output::{Delta, Ending, Matched};
use super::reply::Events;
use super::unique_id;

/// OpenAI's own, then SGLang's and vLLM's additions.
const UNSUPPORTED: &[Unsupported] = &[
    ("response_format", &[r#"{"type": "text"}"#]),
    ("lora_path", &[]),
    ("custom_logit_processor", &[]),
    ("session_params", &["{}"]),
    ("return_hidden_states", &["false"]),
    ("structured_outputs", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("logits_processors", &["[]"]),
    ("use_beam_search", &["false"]),
    ("include_stop_str_in_output", &["false"]),
    ("truncate_prompt_tokens", &[]),
    ("prompt_logprobs", &[]),
    ("prompt_embeds", &[]),
    ("return_token_ids", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
];

pub fn read_options(fields: &mut Fields, defaults: Sampling, length: Length) -> Result<Options> {
    fields.refuse(UNSUPPORTED)?;
    let length = length.unless_in(fields, "max_tokens")?;
    let length = length.unless_in(fields, "max_completion_tokens")?;
    let options = Options::read(fields, defaults, length)?;
    if fields.read_or("best_of", 1)? > options.n {
        return Err(ApiError::invalid("best_of", "a value above n is not supported"));
    }
    Ok(options)
}

/// What every chunk of a reply repeats, and the count of its tokens.
pub struct Envelope {
    id: String,
    created: i64,
    model: String,
    include_usage: bool,
    usage: Usage,
}

#[derive(Clone, Copy, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize)]
struct Reply<'a, C> {
    id: &'a str,
    object: &'a str,
    created: i64,
    model: &'a str,
    choices: &'a [C],
    usage: Option<Usage>,
}

impl Envelope {
    /// `job` already has all of its samples.
    pub fn read(fields: &mut Fields, job: &Job, served_model: &str, prefix: &str) -> Result<Self> {
        let model = fields.take("model").map(|model| model.name()).transpose()?;
        let stream_options =
            fields.take("stream_options").map(|field| field.object()).transpose()?;
        let prompt_tokens = job.prompt_tokens;
        Ok(Self {
            id: format!("{prefix}-{}", unique_id()),
            created: jiff::Timestamp::now().as_second(),
            model: model.unwrap_or_else(|| served_model.to_owned()),
            include_usage: stream_options.unwrap_or_default().read_or("include_usage", false)?,
            usage: Usage { prompt_tokens, completion_tokens: 0, total_tokens: prompt_tokens },
        })
    }

    pub fn count(&mut self, delta: &Delta) {
        self.usage.completion_tokens += delta.generated.len();
        self.usage.total_tokens += delta.generated.len();
    }

    pub fn chunk(&self, object: &str, choice: impl Serialize, events: &mut Events) {
        events.push(&Reply { usage: None, ..self.around(object, &[choice]) });
    }

    pub fn usage_chunk(&self, object: &str, events: &mut Events) {
        if self.include_usage {
            events.push(&self.around::<()>(object, &[]));
        }
    }

    pub fn whole(&self, object: &str, choices: &[impl Serialize]) -> Response {
        Json(self.around(object, choices)).into_response()
    }

    fn around<'a, C>(&'a self, object: &'a str, choices: &'a [C]) -> Reply<'a, C> {
        let Self { id, created, model, usage, .. } = self;
        Reply { id, object, created: *created, model, choices, usage: Some(*usage) }
    }
}

/// A choice's `finish_reason` and `matched_stop`.
pub fn finish(ending: Option<&Ending>) -> (Option<&'static str>, Option<&Matched>) {
    match ending {
        Some(Ending::Stop(matched)) => (Some("stop"), Some(matched)),
        Some(Ending::Length) => (Some("length"), None),
        None => (None, None),
    }
}
