//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::sync::Arc;

use axum::response::Response;
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::fields::{Field, Fields, Unsupported};
use super::job::{Job, Prompt, Scoring};
use super::openai::{self, Envelope};
use super::options::Length;
use super::output::{Delta, Ending, Matched};
use super::reply::{Events, Route};
use crate::text::{Object, Text};

const CHUNK: &str = "chat.completion.chunk";
/// The most messages in a conversation, and the most parts in a message.
const MAX_MESSAGES: usize = 1 << 16;

const UNSUPPORTED: &[Unsupported] = &[
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("reasoning_effort", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("add_special_tokens", &["false"]),
    ("echo", &["false"]),
];

pub struct Chat {
    text: Arc<Text>,
    envelope: Envelope,
    logprobs: bool,
    /// For each sample, whether its stream has named the role.
    opened: Vec<bool>,
}

impl Route for Chat {
    fn read(mut fields: Fields, job: &mut Job, served_model: &str) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        let defaults = job.text.chat_sampling;
        let mut options = openai::read_options(&mut fields, defaults, Length::REST_OF_CONTEXT)?;
        options.decoding.stands_alone = true;
        let logprobs = fields.read_or("logprobs", false)?;
        let top = fields.read_or("top_logprobs", 0)?;
        if top > 0 && !logprobs {
            return Err(ApiError::invalid("top_logprobs", "this needs logprobs to be true"));
        }
        let prompt = read_prompt(&mut fields, job)?;
        job.add(&prompt, &options, Scoring { top, top_field: "top_logprobs", prompt_from: None })?;
        let envelope = Envelope::read(&mut fields, job, served_model, "chatcmpl")?;
        Ok(Self { text: job.text.clone(), envelope, logprobs, opened: vec![false; options.n] })
    }

    fn stream(&mut self, index: usize, delta: Delta, events: &mut Events) {
        self.envelope.count(&delta);
        let is_first = !std::mem::replace(&mut self.opened[index], true);
        let mut send = |role, content, logprobs, ending| {
            let delta = Some(Message { role, content });
            let choice = ChatChoice { delta, ..ChatChoice::new(index, logprobs, ending) };
            self.envelope.chunk(CHUNK, choice, events);
        };
        if is_first {
            send(Some("assistant"), Some(""), None, None);
        }
        if !delta.text.is_empty() || self.logprobs && !delta.generated.is_empty() {
            send(None, Some(&delta.text), self.logprobs(&delta), None);
        }
        if delta.ending.is_some() {
            send(None, None, None, delta.ending.as_ref());
        }
    }

    fn end_stream(&self, events: &mut Events) {
        self.envelope.usage_chunk(CHUNK, events);
    }

    fn collect(mut self, outputs: Vec<Delta>) -> Response {
        outputs.iter().for_each(|output| self.envelope.count(output));
        let choices = outputs.iter().enumerate().map(|(index, output)| ChatChoice {
            message: Some(Message { role: Some("assistant"), content: Some(&output.text) }),
            ..ChatChoice::new(index, self.logprobs(output), output.ending.as_ref())
        });
        self.envelope.whole("chat.completion", &choices.collect::<Vec<_>>())
    }
}

fn read_prompt(fields: &mut Fields, job: &Job) -> Result<Prompt> {
    let field = fields.require("messages")?;
    let messages = field.items(MAX_MESSAGES)?;
    if !field.is_list() || messages.is_empty() {
        return Err(field.invalid("expected a list of at least one message"));
    }
    let messages = messages.iter().map(read_message).collect::<Result<_>>()?;
    let mut variables = fields.read_or("chat_template_kwargs", Object::new())?;
    if let Some(wanted) = fields.read::<bool>("add_generation_prompt")? {
        variables.insert("add_generation_prompt".into(), wanted.into());
    }
    let tokens = job.text.chat_prompt(messages, variables).map_err(|error| field.invalid(error))?;
    Ok(job.prompt_of(tokens, &field))
}

/// Templates get the content as one string, and other keys as they came. Clients send nulls for
/// keys that they do not use, which a template that asks `'tool_calls' in message` must not see.
fn read_message(field: &Field) -> Result<Object> {
    let mut fields = field.object()?;
    fields.require("role")?.name()?;
    let parts = match fields.take("content") {
        Some(parts) if parts.is_list() => {
            parts.items(MAX_MESSAGES)?.iter().map(read_part).collect::<Result<_>>()?
        }
        Some(content) => vec![content.parse()?],
        None => Vec::new(),
    };
    let mut message: Object = field.parse()?;
    message.insert("content".into(), parts.join("\n").into());
    message.retain(|_, value| !value.is_null());
    Ok(message)
}

fn read_part(field: &Field) -> Result<String> {
    let mut part = field.object()?;
    match part.require("type")?.name()?.as_str() {
        "text" => part.require("text")?.parse(),
        kind => Err(field.invalid(format_args!("content of type {kind:?} is not supported"))),
    }
}

#[derive(Serialize)]
struct ChatChoice<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message<'a>>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    matched_stop: Option<&'a Matched>,
}

impl<'a> ChatChoice<'a> {
    fn new(index: usize, logprobs: Option<Logprobs<'a>>, ending: Option<&'a Ending>) -> Self {
        let (finish_reason, matched_stop) = openai::finish(ending);
        Self { index, message: None, delta: None, logprobs, finish_reason, matched_stop }
    }
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<&'a str>,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
    /// Only a chosen token has alternatives.
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl Chat {
    fn logprobs(&self, delta: &Delta) -> Option<Logprobs<'_>> {
        let entry = |&(token, logprob): &(Token, f32)| {
            let piece = self.text.vocabulary.piece(token);
            Entry { token: piece.text(), logprob, bytes: &piece.bytes, top_logprobs: None }
        };
        let chosen = |choice: &Choice| Entry {
            top_logprobs: Some(choice.top.iter().map(entry).collect()),
            ..entry(&(choice.token, choice.logprob))
        };
        self.logprobs.then(|| Logprobs { content: delta.generated.iter().map(chosen).collect() })
    }
}
