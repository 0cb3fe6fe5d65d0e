//! Holds calls to their format, and their arguments to their schemas.

use std::fmt::Write;

use anyhow::{Context, Result};
use lockstep_common::grammar::Grammar;
use serde_json::json;

use super::{Format, NAME, Tool};
use crate::text::Vocabulary;
use crate::text::tags::{ANY_TEXT, literal, text_until};

/// What the model may write in place of calls.
pub enum Demand<'a> {
    OnlyCalls,
    CallsOr(&'a Grammar),
    CallsOrText,
}

pub fn call_grammar(
    format: &Format,
    tools: &[Tool],
    demand: Demand,
    parallel: bool,
    vocabulary: &Vocabulary,
) -> Result<Grammar> {
    let lark = |text: &str| literal(text, vocabulary);
    let (trigger, prefix) = (lark(format.trigger)?, lark(format.prefix)?);
    let mut rules = match demand {
        Demand::OnlyCalls => format!("start: {trigger} calls"),
        Demand::CallsOr(answer) => {
            format!("start: ({prefix})? {trigger} calls | answer\n{}", answer.rules_named("answer"))
        }
        Demand::CallsOrText if format.trigger.is_empty() => {
            format!(r"start: ({prefix})? calls | /\s*[^\s{{](?s:.*)/")
        }
        Demand::CallsOrText => {
            let lead = text_until("lead", format.trigger, vocabulary)?;
            format!("start: lead calls | {ANY_TEXT}{lead}")
        }
    };
    rules += "\ncalls: call";
    if let Some(between) = format.between.filter(|_| parallel) {
        write!(rules, " ({} call)*", lark(between)?)?;
    }
    write!(rules, " {}\ncall: ", lark(format.close)?)?;

    let (before, after) = format.around_arguments();
    for (index, tool) in tools.iter().enumerate() {
        let pieces = |pieces: &[&str]| -> Result<String> {
            let pieces = pieces.iter().map(|piece| lark(&piece.replace(NAME, &tool.name)));
            Ok(pieces.collect::<Result<Vec<_>>>()?.join(" "))
        };
        let is_held = tool.strict || matches!(demand, Demand::OnlyCalls);
        let schema = if is_held { tool.parameters.clone() } else { json!({"type": "object"}) };
        let arguments = Grammar::json_rule(schema).with_context(|| tool.name.clone())?;
        let bar = if index == 0 { "" } else { " | " };
        write!(rules, "{bar}{} {arguments} {}", pieces(before)?, pieces(after)?)?;
    }
    Ok(Grammar(rules.into()))
}
