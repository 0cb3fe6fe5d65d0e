//! The fields of a chat that make its prompt.

use lockstep_common::ids::Token;
use serde_json::Value;

use super::error::{ApiError, Result};
use super::fields::{Field, Fields};
use super::tools::read_function;
use crate::text::{Conversation, Object, Text, Turn};

/// The most messages in a conversation, and the most parts or calls in a message.
const MAX_MESSAGES: usize = 1 << 16;

/// The prompt, how the output relates to it, and the field to blame for it.
pub fn read<'a>(
    fields: &mut Fields<'a>,
    text: &Text,
    tools: Vec<Value>,
) -> Result<(Vec<Token>, Turn, Field<'a>)> {
    let field = fields.require("messages")?.bounded()?;
    let messages = field.items(MAX_MESSAGES)?;
    if !field.is_list() || messages.is_empty() {
        return Err(field.invalid("expected a list of at least one message"));
    }
    let messages: Vec<_> = messages.iter().map(read_message).collect::<Result<_>>()?;
    let variables = fields.take("chat_template_kwargs");
    let mut variables = variables.map_or(Ok(Object::new()), |it| it.bounded()?.parse())?;
    let continued = fields.read_or("continue_final_message", false)?;
    if let Some(wanted) = fields.read::<bool>("add_generation_prompt")? {
        if wanted && continued {
            let cause = "this cannot go with add_generation_prompt";
            return Err(ApiError::invalid("continue_final_message", cause));
        }
        variables.insert("add_generation_prompt".into(), wanted.into());
    }
    let begun = messages.last().filter(|_| continued).and_then(|last| last["content"].as_str());
    let turn = begun.map_or(Turn::New, Turn::continuing);
    let tokens = text.chat_prompt(Conversation { messages, tools, variables, continued });
    Ok((tokens.map_err(|error| field.invalid(error))?, turn, field))
}

/// Templates get the content as one string, and other keys as they came. Clients send nulls and
/// empty lists for keys that they do not use, which `'tool_calls' in message` must not see.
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
    let calls = fields.take("tool_calls").map_or(Ok(Vec::new()), |it| it.items(MAX_MESSAGES))?;
    let calls: Vec<_> = calls.iter().map(read_call).collect::<Result<_>>()?;
    let mut message: Object = field.parse()?;
    message.insert("content".into(), parts.join("\n").into());
    message.insert("tool_calls".into(), (!calls.is_empty()).then_some(calls).into());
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

fn read_call(field: &Field) -> Result<Value> {
    read_function(field)?;
    let mut call: Value = field.parse()?;
    call["type"] = "function".into();
    Ok(call)
}
