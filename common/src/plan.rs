//! What the router tells the ranks to do in a step, and what they answer.
//!
//! A sequence has tokens, and the first so many have KV. A step narrows that gap. When the gap
//! closes, the ranks sample one more token, which opens it again by one.

use crate::ids::{PageId, Slot, StepId, Token};
use crate::sampling::{Choice, Sampling};
use crate::steering::Steering;

/// Plans that may be unanswered at once: one runs while the next waits, so no device idles.
pub const STEPS_IN_FLIGHT: usize = 2;

/// Ranks apply the changes in order, then advance every listed slot in one forward pass.
///
/// Steps run in order, and each layer stores the KV of all its rows before any row attends. So a
/// slot may read a page that another slot fills in an earlier step or in the same one, and a page
/// that one plan gives up may be mapped again by the next.
#[derive(Clone, Debug, PartialEq)]
pub struct StepPlan {
    pub id: StepId,
    pub changes: Vec<(Slot, Change)>,
    /// In order of attention group. Every rank gets all of them, since all ranks run every row's
    /// MLP and sample its token.
    pub advances: Vec<Advance>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Seats a sequence. One that was retracted comes back the same way.
    Admit(Box<Admission>),
    /// Sets the slot's page table from entry `first` on, growing it where needed.
    Map { first: usize, pages: Vec<PageId> },
    /// Frees the seat.
    Release,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Admission {
    /// The prompt, then whatever was generated before a retraction.
    pub tokens: Vec<Token>,
    pub prompt_len: usize,
    /// How many leading tokens have KV already: whole pages, and fewer than all the tokens.
    pub cached: usize,
    pub sampling: Sampling,
    pub steering: Steering,
    /// For steering only. It is the router that ends a request.
    pub stop_tokens: Vec<Token>,
    /// How many of the likeliest tokens to report with each choice.
    pub top_logprobs: usize,
    /// Scores the prompt's tokens from this position on. A token is scored by the row before it,
    /// so this is greater than `cached`.
    pub score_from: Option<usize>,
}

/// Computes KV for up to `tokens` more tokens of a slot, whose pages cover them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advance {
    pub slot: Slot,
    pub tokens: usize,
}

/// Every rank answers every plan. All of them sample the same tokens, so only rank 0 lists any.
#[derive(Clone, Debug, PartialEq)]
pub struct StepResult {
    pub id: StepId,
    /// One entry for each slot that scored or sampled something, in the plan's order.
    pub outputs: Vec<SlotOutput>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SlotOutput {
    pub slot: Slot,
    /// The next prompt tokens that were to be scored, in order.
    pub scored: Vec<Choice>,
    /// New tokens, in order. A step that verifies a draft can yield several.
    pub sampled: Vec<Choice>,
    /// Why the sequence cannot go on, in which case its choices mean nothing.
    pub failure: Option<String>,
}
