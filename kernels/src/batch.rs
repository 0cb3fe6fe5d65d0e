//! The work of one step, as a backend sees it.

use std::ops::Range;

use lockstep_common::grammar::TokenSet;
use lockstep_common::ids::Token;

/// Consecutive tokens of one sequence. They are consecutive rows of the batch too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub slot: usize,
    /// The position of the first token. All tokens before it have KV.
    pub start: usize,
    pub len: usize,
}

/// A row whose logits are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub row: usize,
    pub slot: usize,
    /// The position of the token that the row predicts.
    pub position: usize,
    /// Whether to draw that token and append it to the slot, or to score the one that is there.
    pub sample: bool,
    /// How many of the likeliest tokens to report: at most the vocabulary, and `MAX_TOP_LOGPROBS`.
    pub top: usize,
}

/// What a pick is told at the last moment, as `lockstep_common::steering` defines it.
#[derive(Clone, Debug, Default)]
pub struct Steer {
    /// Its index in the batch.
    pub pick: usize,
    /// Never empty. This and the bias are only for a pick that samples.
    pub allowed: Option<TokenSet>,
    pub bias: Vec<(Token, f32)>,
    /// These take the last places of the pick's `top`.
    pub reported: Vec<Token>,
}

/// One attention group's share of a batch.
#[derive(Clone, Debug)]
pub struct Part {
    pub spans: Range<usize>,
    /// The most that any group has.
    pub most_spans: usize,
}

impl Part {
    /// A group's spans start at `first_of` it, and end where the next group's start.
    pub fn of(group: usize, groups: usize, first_of: impl Fn(usize) -> usize) -> Self {
        let spans = |group| first_of(group)..first_of(group + 1);
        let most_spans = (0..groups).map(|group| spans(group).len()).fold(0, usize::max);
        Self { spans: spans(group), most_spans }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// At most one for each slot.
    pub spans: Vec<Span>,
    /// Under data-parallel attention, the spans whose KV is on this rank. There may be none. Only
    /// their slots have page tables here.
    pub own: Option<Part>,
    /// In order of rows. They are worked off in rounds of `Setup::picks_per_round`.
    pub picks: Vec<Pick>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        rows(&self.spans)
    }

    pub fn own_spans(&self) -> &[Span] {
        self.own.clone().map_or(&self.spans, |own| &self.spans[own.spans])
    }

    pub fn own_rows(&self) -> Range<usize> {
        let first = self.own.as_ref().map_or(0, |own| rows(&self.spans[..own.spans.start]));
        first..first + rows(self.own_spans())
    }

    /// Whether every span is one row, and every row is picked.
    pub fn is_decode(&self) -> bool {
        self.rows() == self.spans.len() && self.picks.len() == self.spans.len()
    }

    /// Each row's slot and position.
    pub fn tokens(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(|span| (0..span.len).map(|row| (span.slot, span.start + row)))
    }
}

fn rows(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}
