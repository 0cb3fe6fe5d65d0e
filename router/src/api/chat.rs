//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::sync::Arc;

use axum::response::Response;
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use serde::Serialize;

use super::error::{ApiError, Result};
use super::fields::{Fields, Unsupported};
use super::job::{Job, Scoring};
use super::openai::{self, Envelope};
use super::options::Length;
use super::output::{Delta, Ending, Matched};
use super::reply::{Events, Route};
use super::{messages, tools, unique_id};
use crate::text::{CallPart, Text};

const CHUNK: &str = "chat.completion.chunk";

const UNSUPPORTED: &[Unsupported] = &[
    ("functions", &[]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("reasoning_effort", &[]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("documents", &[]),
    ("chat_template", &[]),
    ("add_special_tokens", &["false"]),
    ("echo", &["false"]),
];

pub struct Chat {
    text: Arc<Text>,
    envelope: Envelope,
    logprobs: bool,
    stream_reasoning: bool,
    samples: Vec<Stream>,
}

/// How far one sample's stream has come.
#[derive(Clone, Default)]
struct Stream {
    has_role: bool,
    /// What has yet to be sent.
    reasoning: String,
}

impl Route for Chat {
    fn read(mut fields: Fields, job: &mut Job, served_model: &str) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        let defaults = job.text.chat_sampling;
        let mut options = openai::read_options(&mut fields, defaults, Length::REST_OF_CONTEXT)?;
        options.decoding.stands_alone = true;
        options.decoding.layout.separate_reasoning = fields.read_or("separate_reasoning", true)?;
        let logprobs = fields.read_or("logprobs", false)?;
        let top = fields.read_or("top_logprobs", 0)?;
        if top > 0 && !logprobs {
            return Err(ApiError::invalid("top_logprobs", "this needs logprobs to be true"));
        }
        let tools = tools::read(&mut fields, &job.text, &mut options)?;
        let (tokens, turn, field) = messages::read(&mut fields, &job.text, tools)?;
        options.structure.turn = turn;
        let prompt = job.prompt_of(tokens, &field);
        job.add(&prompt, &options, Scoring { top, top_field: "top_logprobs", prompt_from: None })?;
        Ok(Self {
            text: job.text.clone(),
            envelope: Envelope::read(&mut fields, job, served_model, "chatcmpl")?,
            logprobs,
            stream_reasoning: fields.read_or("stream_reasoning", true)?,
            samples: vec![Stream::default(); options.n],
        })
    }

    fn stream(&mut self, index: usize, delta: Delta, events: &mut Events) {
        self.envelope.count(index, &delta);
        let sample = &mut self.samples[index];
        let is_first = !std::mem::replace(&mut sample.has_role, true);
        let answers = !delta.text.is_empty() || !delta.aside.calls.is_empty();
        sample.reasoning += &delta.aside.reasoning;
        let reasoning = match self.stream_reasoning || answers || delta.ending.is_some() {
            true => std::mem::take(&mut sample.reasoning),
            false => String::new(),
        };

        let mut logprobs = self.logprobs(&delta).filter(|_| !delta.generated.is_empty());
        let mut send = |delta, choice: ChatChoice| {
            self.envelope.chunk(CHUNK, ChatChoice { index, delta: Some(delta), ..choice }, events);
        };
        if is_first {
            let role = Message { role: Some("assistant"), ..Message::saying("") };
            send(role, ChatChoice::default());
        }
        // Clients expect one kind of thing in a chunk. The first chunk has the logprobs.
        let mut scored = || ChatChoice { logprobs: logprobs.take(), ..ChatChoice::default() };
        if !reasoning.is_empty() {
            send(Message { reasoning_content: &reasoning, ..Message::default() }, scored());
        }
        if !delta.text.is_empty() {
            send(Message::saying(&delta.text), scored());
        }
        for part in &delta.aside.calls {
            send(Message { tool_calls: vec![Call::from(part)], ..Message::default() }, scored());
        }
        if logprobs.is_some() {
            send(Message::saying(""), ChatChoice { logprobs, ..ChatChoice::default() });
        }
        if delta.ending.is_some() {
            send(Message::default(), ChatChoice::ending(&delta));
        }
    }

    fn end_stream(&self, events: &mut Events) {
        self.envelope.usage_chunk(CHUNK, events);
    }

    fn collect(mut self, outputs: Vec<Delta>) -> Response {
        outputs.iter().enumerate().for_each(|(index, output)| self.envelope.count(index, output));
        let choices = outputs.iter().enumerate().map(|(index, output)| {
            let Delta { text, aside, .. } = output;
            let message = Some(Message {
                role: Some("assistant"),
                content: Some((!text.is_empty() || aside.calls.is_empty()).then_some(text)),
                reasoning_content: &aside.reasoning,
                tool_calls: aside.calls.iter().map(Call::from).collect(),
            });
            let logprobs = self.logprobs(output);
            ChatChoice { index, message, logprobs, ..ChatChoice::ending(output) }
        });
        self.envelope.whole("chat.completion", &choices.collect::<Vec<_>>())
    }
}

#[derive(Default, Serialize)]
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
    fn ending(last: &'a Delta) -> Self {
        let (finish_reason, matched_stop) = match &last.ending {
            Some(Ending::Stop(_)) if last.aside.called => (Some("tool_calls"), None),
            ending => openai::finish(ending.as_ref()),
        };
        Self { finish_reason, matched_stop, ..Self::default() }
    }
}

#[derive(Default, Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// It is null in a message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call<'a>>,
}

impl<'a> Message<'a> {
    fn saying(content: &'a str) -> Self {
        Self { content: Some(Some(content)), ..Self::default() }
    }
}

/// Clients join the strings of a call's parts, so only the first has the id and the name.
#[derive(Serialize)]
struct Call<'a> {
    index: usize,
    id: Option<String>,
    r#type: &'static str,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    name: Option<&'a str>,
    arguments: &'a str,
}

impl<'a> From<&'a CallPart> for Call<'a> {
    fn from(part: &'a CallPart) -> Self {
        Self {
            index: part.index,
            id: part.name.as_ref().map(|_| format!("call_{:.24}", unique_id())),
            r#type: "function",
            function: Function { name: part.name.as_deref(), arguments: &part.arguments },
        }
    }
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
