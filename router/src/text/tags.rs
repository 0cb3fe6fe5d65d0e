//! Grammars that mix text with markers, which may be special tokens and then match no text.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use lockstep_common::grammar::{Grammar, quote};
use serde::Deserialize;
use serde_json::Value;

use super::Vocabulary;

const MAX_TAGS: usize = 512;
pub const ANY_TEXT: &str = "/(?s:.*)/";

/// Free text in which a trigger, once written, must grow into one of the structures.
#[derive(Deserialize)]
pub struct StructuralTag {
    structures: Vec<Structure>,
    triggers: Vec<String>,
}

#[derive(Deserialize)]
struct Structure {
    begin: String,
    schema: Value,
    end: String,
}

impl StructuralTag {
    pub fn grammar(&self, vocabulary: &Vocabulary) -> Result<Grammar> {
        let Self { structures, triggers } = self;
        ensure!(
            [structures.len(), triggers.len()].iter().all(|count| (1..=MAX_TAGS).contains(count)),
            "expected from 1 to {MAX_TAGS} structures, and as many triggers at most"
        );
        let (mut tags, mut rules) = (Vec::new(), String::new());
        let mut leads = vec![None; triggers.len()];
        for (index, Structure { begin, schema, end }) in structures.iter().enumerate() {
            let starts = |trigger: &String| !trigger.is_empty() && begin.starts_with(trigger);
            let trigger = triggers.iter().position(starts);
            let trigger = trigger.with_context(|| format!("no trigger starts {begin:?}"))?;
            if leads[trigger].is_none() {
                let name = format!("lead{trigger}");
                rules += &text_until(&name, &triggers[trigger], vocabulary)?;
                leads[trigger] = Some(name);
            }
            let rest = literal(&begin[triggers[trigger].len()..], vocabulary)?;
            let (value, end) = (Grammar::json_rule(schema.clone())?, literal(end, vocabulary)?);
            write!(rules, "\ntag{index}: lead{trigger} {rest} {value} {end}")?;
            tags.push(format!("tag{index}"));
        }
        Ok(Grammar(format!("start: ({})* {ANY_TEXT}{rules}", tags.join(" | ")).into()))
    }
}

/// A rule, on a new line, for any text up to and including the first `trigger`.
pub fn text_until(name: &str, trigger: &str, vocabulary: &Vocabulary) -> Result<String> {
    let (parts, has_special) = parts(trigger, vocabulary)?;
    // Text never runs over a special token, so only a trigger of plain text has to cut it short.
    Ok(format!("\n{name}{}: {ANY_TEXT} {parts}", if has_special { "" } else { "[lazy]" }))
}

/// Lark for exactly `text`.
pub fn literal(text: &str, vocabulary: &Vocabulary) -> Result<String> {
    Ok(parts(text, vocabulary)?.0)
}

/// Also says whether a special token is among them.
fn parts(mut text: &str, vocabulary: &Vocabulary) -> Result<(String, bool)> {
    let mut parts = String::new();
    for token in vocabulary.encode(text, false)? {
        if vocabulary.has(token)
            && let piece = vocabulary.piece(token)
            && piece.special
            && let Some((before, after)) = text.split_once(&*piece.text())
        {
            write!(parts, "{} <[{token}]> ", quote(before))?;
            text = after;
        }
    }
    let has_special = !parts.is_empty();
    Ok((parts + &quote(text), has_special))
}
