//! The fields of a chat that offer tools, and say which of them must be called.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::fields::{Field, Fields};
use super::options::Options;
use super::structure::Constraint;
use crate::text::{CallSyntax, Demand, Object, Text, Tool, call_grammar};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;

enum Choice {
    None,
    Auto,
    Required,
    Named(String),
}

/// Sets `options` up to force and to parse calls, and returns the tools that the prompt must show.
pub fn read(fields: &mut Fields, text: &Text, options: &mut Options) -> Result<Vec<Value>> {
    let (mut tools, sent) = fields.take("tools").map_or(Ok(Default::default()), read_tools)?;
    let choice = fields.take("tool_choice").map_or(Ok(Choice::Auto), read_choice)?;
    let mut parallel = fields.read_or("parallel_tool_calls", true)?;
    let invalid = |cause: &str| Err(ApiError::invalid("tool_choice", cause));
    if let Choice::Named(name) = &choice {
        tools.retain(|tool| tool.name == *name);
        parallel = false;
    }
    let is_forced = match choice {
        Choice::None => return Ok(Vec::new()),
        Choice::Auto if tools.is_empty() => return Ok(Vec::new()),
        Choice::Auto => false,
        _ if tools.is_empty() => return invalid("tools has no such function to call"),
        Choice::Required | Choice::Named(_) => true,
    };
    let format = text.tool_format().map_err(|error| ApiError::invalid("tools", error))?;
    options.decoding.layout.calls = Some(Arc::new(CallSyntax::new(format, &tools, parallel)));

    let asked = options.structure.constraint.take();
    let answer = asked.as_ref().map(|asked| asked.grammar(text)).transpose()?;
    let (field, demand) = match asked.as_ref().zip(answer.as_ref()) {
        Some((asked, _)) if is_forced => {
            return invalid(&format!("a forced call cannot go with {}", asked.field));
        }
        Some((asked, answer)) => (asked.field.as_str(), Demand::CallsOr(answer)),
        None if is_forced => ("tools", Demand::OnlyCalls),
        None if tools.iter().any(|tool| tool.strict) => ("tools", Demand::CallsOrText),
        None => return Ok(sent),
    };
    let grammar = call_grammar(format, &tools, demand, parallel, &text.vocabulary)
        .map_err(|error| ApiError::invalid("tools", format_args!("{error:#}")))?;
    options.structure.constraint = Some(Constraint::new(field, grammar));
    Ok(sent)
}

/// The tools, and each as the client sent it.
fn read_tools(field: Field) -> Result<(Vec<Tool>, Vec<Value>)> {
    if !field.is_list() {
        return Err(field.invalid("expected a list"));
    }
    let mut names = HashSet::new();
    let read = |field: &Field| {
        let tool = read_tool(field)?;
        match names.insert(tool.name.clone()) {
            true => Ok((tool, field.parse::<Value>()?)),
            false => Err(field.invalid(format_args!("another tool is named {}", tool.name))),
        }
    };
    field.bounded()?.items(MAX_TOOLS)?.iter().map(read).collect()
}

fn read_tool(field: &Field) -> Result<Tool> {
    let (name, mut function) = read_function(field)?;
    let mut parameters = match function.read::<Object>("parameters")? {
        Some(schema) if !schema.is_empty() => schema.into(),
        _ => json!({"additionalProperties": false}),
    };
    // Whatever else the schema allows, arguments are an object.
    parameters["type"] = "object".into();
    Ok(Tool { name, parameters, strict: function.read_or("strict", false)? })
}

fn read_choice(field: Field) -> Result<Choice> {
    match field.parse::<String>().as_deref() {
        Ok("none") => Ok(Choice::None),
        Ok("auto") => Ok(Choice::Auto),
        Ok("required") => Ok(Choice::Required),
        Ok(_) => Err(field.invalid("expected none, auto, required or a function")),
        Err(_) => Ok(Choice::Named(read_function(&field)?.0)),
    }
}

/// Reads what a tool, a choice and a call have in common: the function's name, and its other fields.
pub fn read_function<'a>(field: &Field<'a>) -> Result<(String, Fields<'a>)> {
    let mut fields = field.object()?;
    if let Some(kind) = fields.take("type")
        && kind.name()? != "function"
    {
        return Err(kind.invalid("only functions are supported"));
    }
    let mut function = fields.require("function")?.object()?;
    let field = function.require("name")?;
    let name = field.name()?;
    field.at_most(name.len(), MAX_NAME_BYTES, "bytes")?;
    // Formats write a name as it is, inside JSON or between markers.
    let is_plain = |next: char| next.is_alphanumeric() || "_-.:/".contains(next);
    if name.is_empty() || !name.chars().all(is_plain) {
        return Err(field.invalid("expected letters, digits and any of _ - . : /"));
    }
    Ok((name, function))
}
