//! Reasoning: text between `<think>` and `</think>` at the start of an output.

use anyhow::{Result, bail};
use lockstep_common::ids::Token;
use lockstep_common::steering::Thinking;

use super::{StopScanner, Vocabulary};

const START: &str = "<think>";
const END: &str = "</think>";
pub const MARKERS: [&str; 2] = [START, END];
/// Enough of a prompt to hold a marker and the white space after it.
const TAIL_TOKENS: usize = 16;

/// How a model reasons.
pub struct Reasoning {
    start: Vec<Token>,
    end: Vec<Token>,
    /// Whether its answers begin inside the reasoning even where the prompt does not show it.
    always: bool,
}

/// How an output that may hold reasoning begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opening {
    /// Inside the reasoning.
    Open,
    /// With the marker, if the model chooses to reason.
    Optional,
}

/// What an output follows.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Turn {
    /// A prompt of the client's own making.
    #[default]
    Raw,
    New,
    /// The part of a message that the client wrote, which may have left its reasoning open.
    Continued(Option<Opening>),
}

impl Turn {
    pub fn continuing(content: &str) -> Self {
        match content.rfind(START) > content.rfind(END) {
            true => Self::Continued(Some(Opening::Open)),
            false if content.is_empty() => Self::New,
            false => Self::Continued(None),
        }
    }
}

impl Reasoning {
    /// `parser` is a name of SGLang's or vLLM's. Without one, the template shows if there is any.
    pub fn choose(
        parser: Option<&str>,
        template: &str,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Self>> {
        let always = match parser.unwrap_or("auto").replace('_', "-").as_str() {
            "auto" if MARKERS.iter().any(|marker| template.contains(marker)) => false,
            "auto" | "none" => return Ok(None),
            "qwen3" | "deepseek-v3" => false,
            "qwen3-thinking" | "deepseek-r1" => true,
            other => bail!(
                "--reasoning-parser: expected auto, none, deepseek-r1, deepseek-v3, qwen3 or \
                 qwen3-thinking, not {other:?}"
            ),
        };
        let (start, end) = (vocabulary.encode(START, false)?, vocabulary.encode(END, false)?);
        Ok(Some(Self { start, end, always }))
    }

    /// None if the time for reasoning is past.
    pub fn opening(
        &self,
        prompt: &[Token],
        turn: Turn,
        vocabulary: &Vocabulary,
    ) -> Option<Opening> {
        let tail = prompt[prompt.len().saturating_sub(TAIL_TOKENS)..].iter();
        let tail = tail.filter(|&&token| vocabulary.has(token));
        let tail: String = tail.map(|&token| vocabulary.piece(token).text()).collect();
        match turn {
            Turn::Continued(opening) => opening,
            _ if tail.trim_end().ends_with(END) => None,
            _ if tail.trim_end().ends_with(START) => Some(Opening::Open),
            Turn::New if self.always => Some(Opening::Open),
            _ => Some(Opening::Optional),
        }
    }

    /// What the ranks need to follow it.
    pub fn thinking(&self, opening: Opening, budget: Option<usize>) -> Thinking {
        let start = if opening == Opening::Open { Vec::new() } else { self.start.clone() };
        Thinking { start, end: self.end.clone(), budget }
    }
}

/// Parts the reasoning from the answer, in a text that arrives in parts.
pub struct ReasoningParser {
    state: State,
    /// Whether the markers, and the line breaks after them, are kept as part of the reasoning.
    verbatim: bool,
    after_marker: bool,
}

enum State {
    /// Holds white space, and then what may become the opening marker.
    Starting {
        opening: Opening,
        space: String,
        marker: String,
    },
    Reasoning(StopScanner),
    Answer {
        reasoned: bool,
    },
}

impl ReasoningParser {
    pub fn new(opening: Option<Opening>, verbatim: bool) -> Self {
        let starting =
            |opening| State::Starting { opening, space: String::new(), marker: String::new() };
        let state = opening.map_or(State::Answer { reasoned: false }, starting);
        Self { state, verbatim, after_marker: false }
    }

    /// Whether the text so far holds reasoning, and whether that has ended.
    pub fn progress(&self) -> (bool, bool) {
        match self.state {
            State::Starting { opening, .. } => (opening == Opening::Open, false),
            State::Reasoning(_) => (true, false),
            State::Answer { reasoned } => (reasoned, true),
        }
    }

    pub fn push(&mut self, mut part: &str, reasoning: &mut String, answer: &mut String) {
        // A character at a time, as a marker can end anywhere in the part.
        while let Some(next) = part.chars().next() {
            let (this, rest) = part.split_at(next.len_utf8());
            self.after_marker &= next == '\n';
            match &mut self.state {
                _ if self.after_marker => reasoning.extend(self.verbatim.then_some(next)),
                State::Starting { space, marker, .. } => {
                    let is_space = marker.is_empty() && next.is_ascii_whitespace();
                    if is_space { space } else { &mut *marker }.push(next);
                    if marker == START || !START.starts_with(&**marker) {
                        self.begin(reasoning, answer);
                    }
                }
                State::Reasoning(scanner) => {
                    if scanner.push(this, reasoning).is_some() {
                        (self.state, self.after_marker) = (State::Answer { reasoned: true }, true);
                    }
                }
                State::Answer { .. } => return answer.push_str(part),
            }
            part = rest;
        }
    }

    /// Ends the text, and gives up what was held back.
    pub fn finish(&mut self, reasoning: &mut String, answer: &mut String) {
        self.begin(reasoning, answer);
        if let State::Reasoning(scanner) = &mut self.state {
            scanner.finish(reasoning);
        }
    }

    /// Settles how the text begins, if that is still open.
    fn begin(&mut self, reasoning: &mut String, answer: &mut String) {
        let State::Starting { opening, space, marker } = &self.state else { return };
        let (held, is_marker) = (format!("{space}{marker}"), marker == START);
        self.state = match is_marker || *opening == Opening::Open {
            true => State::Reasoning(StopScanner::new([END.into()].into(), self.verbatim)),
            false => State::Answer { reasoned: false },
        };
        self.after_marker = is_marker;
        if !is_marker {
            self.push(&held, reasoning, answer);
        } else if self.verbatim {
            reasoning.push_str(&held);
        }
    }
}
