//! Tool calls: how each family of models writes them.
//!
//! One description of a format serves to recognise it in a template, to write it into a prompt, to
//! force it with a grammar, and to parse it.

mod grammar;
mod parser;
mod prompt;

use anyhow::{Result, bail};
use serde_json::Value;

pub use self::grammar::{Demand, call_grammar};
pub use self::parser::{CallParser, CallPart, CallSyntax};
pub use self::prompt::Dialect;

/// A function that the model may call.
pub struct Tool {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    /// Whether even a call that the model chose to make must match the schema.
    pub strict: bool,
}

/// Calls are written as `trigger`, then each `call` with `between` them, then `close`.
///
/// The pieces are cut where a JSON grammar would cut them, so that the two can be alternatives.
#[derive(PartialEq)]
pub struct Format {
    /// A format without one is recognised only at the start of an answer.
    trigger: &'static str,
    /// In these pieces, [`NAME`] and [`ARGUMENTS`] stand for what they say.
    call: &'static [&'static str],
    /// None if there is one call to an answer.
    between: Option<&'static str>,
    close: &'static str,
    /// What the model may write before a call that has no trigger.
    prefix: &'static str,
}

const NAME: &str = "NAME";
const ARGUMENTS: &str = "ARGUMENTS";

#[rustfmt::skip]
const HERMES: Format = Format {
    trigger: "<tool_call>",
    call: &[
        "\n", "{", "\"name\"", ": ", "\"NAME\"", ", ", "\"arguments\"", ": ", ARGUMENTS, "}",
        "\n", "</tool_call>",
    ],
    between: Some("\n<tool_call>"),
    close: "",
    prefix: "",
};

const LLAMA_3: Format = Format {
    trigger: "",
    call: &["{", "\"name\"", ": ", "\"NAME\"", ", ", "\"parameters\"", ": ", ARGUMENTS, "}"],
    between: None,
    close: "",
    prefix: "<|python_tag|>",
};

#[rustfmt::skip]
const DEEPSEEK_V3: Format = Format {
    trigger: "<｜tool▁calls▁begin｜>",
    call: &[
        "<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", NAME, "\n```json\n", ARGUMENTS,
        "\n```", "<｜tool▁call▁end｜>",
    ],
    between: Some("\n"),
    close: "<｜tool▁calls▁end｜>",
    prefix: "",
};

const DEEPSEEK_V3_1: Format = Format {
    call: &["<｜tool▁call▁begin｜>", NAME, "<｜tool▁sep｜>", ARGUMENTS, "<｜tool▁call▁end｜>"],
    between: Some(""),
    ..DEEPSEEK_V3
};

const FORMATS: [&Format; 4] = [&HERMES, &LLAMA_3, &DEEPSEEK_V3, &DEEPSEEK_V3_1];

impl Format {
    /// By a name of SGLang's or vLLM's. None leaves it to the template.
    pub fn named(parser: Option<&str>) -> Result<Option<&'static Self>> {
        Ok(Some(match parser.unwrap_or("auto") {
            "auto" => return Ok(None),
            "hermes" | "qwen" | "qwen25" => &HERMES,
            "llama3" | "llama3_json" => &LLAMA_3,
            "deepseekv3" | "deepseek_v3" => &DEEPSEEK_V3,
            "deepseekv31" | "deepseek_v31" => &DEEPSEEK_V3_1,
            other => bail!(
                "--tool-call-parser: expected auto, deepseekv3, deepseekv31, hermes, llama3, qwen \
                 or qwen25, not {other:?}"
            ),
        }))
    }

    /// The pieces of a call before its arguments, and those after them.
    fn around_arguments(&self) -> (&'static [&'static str], &'static [&'static str]) {
        let at = self.call.iter().position(|&piece| piece == ARGUMENTS);
        let (before, rest) = self.call.split_at(at.expect("every format has arguments"));
        (before, &rest[1..])
    }

    /// A call up to its arguments.
    fn head(&self, name: &str) -> String {
        self.around_arguments().0.concat().replace(NAME, name)
    }

    fn spell_call(&self, name: &str, arguments: &str) -> String {
        self.head(name) + arguments + &self.around_arguments().1.concat()
    }

    /// Calls, each a name and its arguments, as the model would write them.
    fn spell(&self, calls: &[(&str, String)]) -> String {
        let calls = calls.iter().map(|(name, arguments)| self.spell_call(name, arguments));
        let calls = calls.collect::<Vec<_>>().join(self.between.unwrap_or("; "));
        format!("{}{calls}{}", self.trigger, self.close)
    }
}

/// Models and templates differ in the white space that they put around a call's pieces.
fn squeeze(text: &str) -> String {
    text.split_whitespace().collect()
}
