//! The fields that give an output its structure: a grammar for the answer, and reasoning before it.

use std::collections::HashSet;
use std::sync::Arc;

use lockstep_common::grammar::{Grammar, MAX_GRAMMAR_BYTES};
use lockstep_common::ids::Token;
use lockstep_common::steering::Thinking;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::error::{ApiError, Result};
use super::fields::{Field, Fields};
use crate::text::{Opening, StructuralTag, Text, Turn};

/// The most grammars that one call may have compiled.
const MAX_GRAMMARS: usize = 256;
/// Room for a schema that is indented, or is written inside a string.
const MAX_SOURCE_BYTES: usize = 4 * MAX_GRAMMAR_BYTES;
const BUDGET: &str = "thinking_token_budget";

#[derive(Clone, Default)]
pub struct Structure {
    pub constraint: Option<Constraint>,
    /// The most tokens of reasoning.
    budget: Option<usize>,
    pub turn: Turn,
}

/// What the answer must match.
#[derive(Clone)]
pub struct Constraint {
    /// The field that it came from.
    pub field: String,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Grammar(Grammar),
    /// Its grammar depends on the tokenizer.
    Tag(Arc<StructuralTag>),
}

impl Structure {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let mut structure = Self { budget: fields.read(BUDGET)?, ..Self::default() };
        for name in ["json_schema", "regex", "ebnf", "structural_tag"] {
            let Some(field) = fields.take(name) else { continue };
            field.at_most(field.bytes(), MAX_SOURCE_BYTES, "bytes")?;
            let source = match name {
                "json_schema" => grammar(&field, Grammar::json(embedded(&field)?))?,
                "regex" => Source::Grammar(Grammar::regex(&field.parse::<String>()?)),
                "ebnf" => grammar(&field, Grammar::gbnf(&field.parse::<String>()?))?,
                _ => Source::Tag(Arc::new(embedded(&field)?)),
            };
            structure.constrain(&field, source)?;
        }
        Ok(structure)
    }

    /// Reads OpenAI's way to ask for the same.
    pub fn read_response_format(&mut self, fields: &mut Fields) -> Result<()> {
        let Some(field) = fields.take("response_format") else { return Ok(()) };
        field.at_most(field.bytes(), MAX_SOURCE_BYTES, "bytes")?;
        let mut format = field.object()?;
        let kind = format.require("type")?;
        let source = match kind.name()?.as_str() {
            "text" => return Ok(()),
            "json_object" => grammar(&field, Grammar::json(json!({"type": "object"})))?,
            "json_schema" => {
                let schema = format.require("json_schema")?.object()?.require("schema")?;
                grammar(&field, Grammar::json(embedded(&schema)?))?
            }
            "structural_tag" => Source::Tag(Arc::new(field.parse()?)),
            _ => {
                return Err(
                    kind.invalid("expected text, json_object, json_schema or structural_tag")
                );
            }
        };
        self.constrain(&field, source)
    }

    fn constrain(&mut self, field: &Field, source: Source) -> Result<()> {
        match self.constraint.replace(Constraint { field: field.path.clone(), source }) {
            Some(other) => Err(field.invalid(format_args!("this cannot go with {}", other.field))),
            None => Ok(()),
        }
    }

    /// How the output after `prompt` begins, and what the ranks must know of that.
    pub fn reasoning(
        &self,
        prompt: &[Token],
        text: &Text,
    ) -> Result<(Option<Opening>, Option<Thinking>)> {
        let Some(reasoning) = &text.reasoning else {
            let cause = "the model is not known to reason; see --reasoning-parser";
            return self.budget.map_or(Ok((None, None)), |_| Err(ApiError::invalid(BUDGET, cause)));
        };
        // After a raw prompt the whole text is to match, unless the client expects reasoning.
        let is_bare = self.turn == Turn::Raw && self.constraint.is_some() && self.budget.is_none();
        let opening = reasoning.opening(prompt, self.turn, &text.vocabulary);
        let opening = opening.filter(|&opening| opening == Opening::Open || !is_bare);
        let is_steered = self.constraint.is_some() || self.budget.is_some();
        let thinking = opening.map(|opening| reasoning.thinking(opening, self.budget));
        Ok((opening, thinking.filter(|_| is_steered)))
    }
}

impl Constraint {
    pub fn new(field: &str, grammar: Grammar) -> Self {
        Self { field: field.into(), source: Source::Grammar(grammar) }
    }

    pub fn grammar(&self, text: &Text) -> Result<Grammar> {
        match &self.source {
            Source::Grammar(grammar) => Ok(grammar.clone()),
            Source::Tag(tag) => tag.grammar(&text.vocabulary).map_err(|error| self.invalid(error)),
        }
    }

    /// Compiles it, unless it is among those that the call has `checked`, so that no rank gets a
    /// grammar that fails.
    pub fn check(&self, text: &Text, checked: &mut HashSet<Grammar>) -> Result<Grammar> {
        let grammar = self.grammar(text)?;
        if checked.insert(grammar.clone()) {
            if checked.len() > MAX_GRAMMARS {
                return Err(
                    self.invalid(format_args!("a call has at most {MAX_GRAMMARS} grammars"))
                );
            }
            text.grammars.parser(&grammar).map_err(|error| self.invalid(error))?;
        }
        Ok(grammar)
    }

    fn invalid(&self, cause: impl std::fmt::Display) -> ApiError {
        ApiError::invalid(&self.field, format_args!("{cause:#}"))
    }
}

fn grammar(field: &Field, made: anyhow::Result<Grammar>) -> Result<Source> {
    made.map(Source::Grammar).map_err(|error| field.invalid(format_args!("{error:#}")))
}

/// SGLang's clients write JSON inside a string, and others write it in place.
fn embedded<T: DeserializeOwned>(field: &Field) -> Result<T> {
    match field.parse()? {
        Value::String(json) => serde_json::from_str(&json),
        value => serde_json::from_value(value),
    }
    .map_err(|error| field.invalid(error))
}
