//! The last stage of the way out: sets an output's reasoning and tool calls aside from its text.

use std::sync::Arc;

use super::Piece;
use super::reasoning::{self, Opening, ReasoningParser};
use super::tools::{CallParser, CallPart, CallSyntax};

/// What an output may hold beside plain text.
#[derive(Clone, Default)]
pub struct Layout {
    pub opening: Option<Opening>,
    /// Otherwise the reasoning is only counted, and stays in the text as it was written.
    pub separate_reasoning: bool,
    pub calls: Option<Arc<CallSyntax>>,
}

/// What a stretch of output holds beside its text.
#[derive(Debug, Default, PartialEq)]
pub struct Aside {
    pub reasoning: String,
    /// These include the markers.
    pub reasoning_tokens: usize,
    /// At most one part of each call, in order.
    pub calls: Vec<CallPart>,
    /// Whether the output has ended, with calls that are all whole.
    pub called: bool,
}

impl Aside {
    pub fn extend(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.reasoning_tokens += next.reasoning_tokens;
        next.calls.into_iter().for_each(|part| part.add_to(&mut self.calls));
        self.called = next.called;
    }
}

pub struct Splitter {
    layout: Layout,
    reasoning: ReasoningParser,
    /// Tokens that are not yet known to be reasoning.
    uncounted: usize,
    /// On its way from one parser to the other.
    answer: String,
    calls: Option<CallParser>,
}

impl Splitter {
    pub fn new(layout: Layout) -> Self {
        Self {
            reasoning: ReasoningParser::new(layout.opening, !layout.separate_reasoning),
            uncounted: 0,
            answer: String::new(),
            calls: layout.calls.clone().map(CallParser::new),
            layout,
        }
    }

    /// Whether it must see this token even where special tokens are skipped.
    pub fn is_marker(&self, piece: &Piece) -> bool {
        let text = piece.text();
        self.layout.opening.is_some() && reasoning::MARKERS.contains(&&*text)
            || self.layout.calls.as_ref().is_some_and(|calls| calls.is_marker(&text))
    }

    /// Takes the next part of the output. With `is_last`, it gives up what was held back.
    pub fn push(&mut self, part: &str, is_last: bool, text: &mut String, aside: &mut Aside) {
        let (_, had_ended) = self.reasoning.progress();
        let reasoning =
            if self.layout.separate_reasoning { &mut aside.reasoning } else { &mut *text };
        self.reasoning.push(part, reasoning, &mut self.answer);
        if is_last {
            self.reasoning.finish(reasoning, &mut self.answer);
        }
        if self.reasoning.progress().0 && !had_ended {
            aside.reasoning_tokens += std::mem::take(&mut self.uncounted);
        }
        match &mut self.calls {
            None => text.push_str(&self.answer),
            Some(calls) => {
                calls.push(&self.answer, text, &mut aside.calls);
                aside.called = (is_last || calls.is_done()) && calls.finish(text);
            }
        }
        self.answer.clear();
    }

    /// Comes before each token's text.
    pub fn count_token(&mut self) {
        self.uncounted += 1;
    }

    /// Whether the one call that was allowed is whole, which ends the output.
    pub fn is_done(&self) -> bool {
        self.calls.as_ref().is_some_and(CallParser::is_done)
    }
}
