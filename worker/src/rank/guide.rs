//! Works out, for one steered sequence, which tokens may come next.

use anyhow::{Context, Result, ensure};
use lockstep_common::grammar::{Grammars, Parser, TokenSet};
use lockstep_common::ids::Token;
use lockstep_common::steering::{Steering, Thinking};

pub struct Guide {
    pub steering: Steering,
    stop_tokens: Vec<Token>,
    vocab: usize,
    /// The output so far, if [`Guide::follows_output`].
    output: Vec<Token>,
    /// Where the answer starts in it, once the reasoning has ended.
    answer_from: Option<usize>,
    /// With the number of the answer's tokens that it has seen.
    parser: Option<(Parser, usize)>,
}

impl Guide {
    /// `output` is what was generated before a retraction.
    pub fn new(
        steering: Steering,
        stop_tokens: Vec<Token>,
        vocab: usize,
        output: &[Token],
    ) -> Self {
        let answer_from = steering.thinking.is_none().then_some(0);
        let mut guide =
            Self { steering, stop_tokens, vocab, output: Vec::new(), answer_from, parser: None };
        output.iter().for_each(|&token| guide.push(token));
        guide
    }

    /// Whether it must be told each token before it can rule on the next.
    pub fn follows_output(&self) -> bool {
        self.steering.grammar.is_some() || self.answer_from.is_none()
    }

    pub fn push(&mut self, token: Token) {
        self.output.push(token);
        let ended = |thinking: &Thinking| self.output.ends_with(&thinking.end);
        if self.answer_from.is_none() && self.steering.thinking.as_ref().is_some_and(ended) {
            self.answer_from = Some(self.output.len());
        }
    }

    /// The tokens allowed after `generated` others, or None for all.
    pub fn allowed(&mut self, generated: usize, grammars: &Grammars) -> Result<Option<TokenSet>> {
        let may_stop = generated >= self.steering.min_new_tokens;
        if self.output.last().is_some_and(|last| self.stop_tokens.contains(last)) {
            // This step was planned before the router knew. Its token is thrown away.
            return Ok(None);
        }
        if let Some(token) = self.forced(generated) {
            let mut only = TokenSet::uniform(self.vocab, false);
            only.set(token, true);
            return Ok(Some(only));
        }
        let (mut allowed, may_end) = match (&self.steering.grammar, self.answer_from) {
            (None, _) if may_stop => return Ok(None),
            // An answer is still owed, if there is a grammar for it.
            (None, _) | (Some(_), None) => {
                (TokenSet::uniform(self.vocab, true), self.steering.grammar.is_none())
            }
            (Some(grammar), Some(from)) => {
                let (parser, seen) = match &mut self.parser {
                    Some(parser) => parser,
                    none => none.insert((grammars.parser(grammar)?, 0)),
                };
                self.output[from + *seen..].iter().try_for_each(|&token| parser.consume(token))?;
                *seen = self.output.len() - from;
                parser.allowed().context("the grammar is too complex to follow")?
            }
        };
        self.stop_tokens.iter().for_each(|&token| allowed.set(token, false));
        if may_end && (may_stop || allowed.is_empty(self.vocab)) {
            self.stop_tokens.iter().for_each(|&token| allowed.set(token, true));
        }
        ensure!(
            !allowed.is_empty(self.vocab),
            "the grammar and the stop tokens leave no token to choose"
        );
        Ok(Some(allowed))
    }

    /// The next token of the reasoning's end, once its budget is spent.
    fn forced(&self, generated: usize) -> Option<Token> {
        let Thinking { end, budget } =
            self.steering.thinking.as_ref().filter(|_| self.answer_from.is_none())?;
        end.get(generated.checked_sub((*budget)?)?).copied()
    }
}
