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

/// SGLang's and vLLM's additions.
const UNSUPPORTED: &[Unsupported] = &[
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
    ("bad_words", &[]),
    ("logits_processors", &[]),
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
    let mut options = Options::read(fields, defaults, length)?;
    options.structure.read_response_format(fields)?;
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
    continuous_usage: bool,
    usage: Usage,
    /// For each sample, whether it has yet to tell of its prompt's cached tokens.
    uncounted: Vec<bool>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    /// SGLang's place for it, and then OpenAI's. Both are left out while there is no reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_tokens_details: Option<CompletionDetails>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Clone, Copy, Serialize)]
struct CompletionDetails {
    reasoning_tokens: usize,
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
    pub fn read(
        fields: &mut Fields,
        job: &mut Job,
        served_model: &str,
        prefix: &str,
    ) -> Result<Self> {
        let model = fields.take("model").map(|model| model.name()).transpose()?;
        let stream_options =
            fields.take("stream_options").map(|field| field.object()).transpose()?;
        let mut stream_options = stream_options.unwrap_or_default();
        let rid = fields.take("rid").map(|rid| rid.name()).transpose()?;
        let id = rid.unwrap_or_else(|| format!("{prefix}-{}", unique_id()));
        job.name(std::iter::repeat(&*id));
        let prompt_tokens = job.prompt_tokens;
        let details = job.app.settings.enable_cache_report.then(PromptDetails::default);
        Ok(Self {
            id,
            created: jiff::Timestamp::now().as_second(),
            model: model.unwrap_or_else(|| served_model.to_owned()),
            include_usage: stream_options.read_or("include_usage", false)?,
            continuous_usage: stream_options.read_or("continuous_usage_stats", false)?,
            usage: Usage {
                prompt_tokens,
                total_tokens: prompt_tokens,
                prompt_tokens_details: details,
                ..Usage::default()
            },
            uncounted: job.leads(),
        })
    }

    pub fn count(&mut self, index: usize, delta: &Delta) {
        if let Some(details) = &mut self.usage.prompt_tokens_details
            && std::mem::take(&mut self.uncounted[index])
        {
            details.cached_tokens += delta.cached_tokens;
        }
        self.usage.completion_tokens += delta.generated.len();
        self.usage.total_tokens += delta.generated.len();
        if delta.aside.reasoning_tokens > 0 {
            let so_far = self.usage.reasoning_tokens.unwrap_or(0);
            let reasoning_tokens = so_far + delta.aside.reasoning_tokens;
            self.usage.reasoning_tokens = Some(reasoning_tokens);
            self.usage.completion_tokens_details = Some(CompletionDetails { reasoning_tokens });
        }
    }

    pub fn chunk(&self, object: &str, choice: impl Serialize, events: &mut Events) {
        let usage = self.continuous_usage.then_some(self.usage);
        events.push(&Reply { usage, ..self.around(object, &[choice]) });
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
    (ending.map(Ending::reason), ending.and_then(Ending::matched))
}
