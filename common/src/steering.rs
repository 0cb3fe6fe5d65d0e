//! What a request may say about its tokens beyond how to draw them.
//!
//! Steering acts after the penalties and before the temperature: the bias is added, and tokens that
//! are not allowed are removed. Log-probabilities stay the model's own.

use crate::grammar::Grammar;
use crate::ids::Token;

/// The most tokens that one request may bias.
pub const MAX_BIASES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// The answer must match it. Stop tokens are allowed exactly where it may end.
    pub grammar: Option<Grammar>,
    /// Added to these tokens' logits. No token is listed twice.
    pub bias: Vec<(Token, f32)>,
    /// Stop tokens are not allowed before so many tokens, unless the grammar allows nothing else.
    pub min_new_tokens: usize,
    pub thinking: Option<Thinking>,
    /// Tokens to report with every choice, in this order, after the likeliest ones in its `top`.
    pub reported: Vec<Token>,
}

/// The output may start with reasoning. The grammar is for the answer that follows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thinking {
    /// The tokens with which the model may open the reasoning, or none if the prompt has opened it.
    pub start: Vec<Token>,
    /// The tokens that end the reasoning. There is at least one.
    pub end: Vec<Token>,
    /// After so many tokens of reasoning, its end is forced.
    pub budget: Option<usize>,
}
