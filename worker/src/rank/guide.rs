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
    phase: Phase,
    /// The text before the answer, and the number of tokens in it.
    preamble: (Vec<u8>, usize),
    /// With the number of the answer's tokens that it has seen.
    parser: Option<(Parser, usize)>,
}

/// What the output has come to, and at which of its tokens that began.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It may yet open its reasoning.
    Undecided,
    Reasoning(usize),
    Answer(usize),
}

impl Guide {
    /// `output` is what was generated before a retraction.
    pub fn new(
        steering: Steering,
        stop_tokens: Vec<Token>,
        vocab: usize,
        output: &[Token],
    ) -> Self {
        let phase = match &steering.thinking {
            None => Phase::Answer(0),
            Some(thinking) if thinking.start.is_empty() => Phase::Reasoning(0),
            Some(_) => Phase::Undecided,
        };
        let (output, preamble) = (output.to_vec(), Default::default());
        Self { steering, stop_tokens, vocab, output, phase, preamble, parser: None }
    }

    /// Whether it must be told each token before it can rule on the next.
    pub fn follows_output(&self) -> bool {
        self.steering.grammar.is_some() || !matches!(self.phase, Phase::Answer(_))
    }

    pub fn push(&mut self, token: Token) {
        self.output.push(token);
    }

    /// The tokens allowed after `generated` others, or None for all.
    pub fn allowed(&mut self, generated: usize, grammars: &Grammars) -> Result<Option<TokenSet>> {
        let may_stop = generated >= self.steering.min_new_tokens;
        if self.output.last().is_some_and(|last| self.stop_tokens.contains(last)) {
            // This step was planned before the router knew. Its token is thrown away.
            return Ok(None);
        }
        self.find_phase(grammars)?;
        if let Some(token) = self.forced() {
            let mut only = TokenSet::uniform(self.vocab, false);
            only.set(token, true);
            return Ok(Some(only));
        }
        let (mut allowed, may_end) = match (&self.steering.grammar, self.phase) {
            (None, _) if may_stop => return Ok(None),
            // An answer is still owed, if there is a grammar for it.
            (None, _) | (Some(_), Phase::Reasoning(_)) => {
                (TokenSet::uniform(self.vocab, true), self.steering.grammar.is_none())
            }
            (Some(grammar), phase) => {
                let from = if let Phase::Answer(from) = phase { from } else { 0 };
                let (parser, seen) = match &mut self.parser {
                    Some(parser) => parser,
                    none => none.insert((grammars.parser(grammar)?, 0)),
                };
                self.output[from + *seen..].iter().try_for_each(|&token| parser.consume(token))?;
                *seen = self.output.len() - from;
                parser.allowed().context("the grammar is too complex to follow")?
            }
        };
        if self.phase == Phase::Undecided
            && let (Some(thinking), []) = (&self.steering.thinking, &self.output[..])
        {
            allowed.set(thinking.start[0], true);
        }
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

    /// Looks for the markers in the text, as the router does: a model can spell them in many ways.
    fn find_phase(&mut self, grammars: &Grammars) -> Result<()> {
        let Some(thinking) = &self.steering.thinking else { return Ok(()) };
        let spell = |tokens: &[Token]| -> Result<Vec<u8>> {
            let pieces = tokens.iter().map(|&token| grammars.bytes(token));
            Ok(pieces.collect::<Result<Vec<_>>>()?.concat().trim_ascii().to_vec())
        };
        let (text, seen) = &mut self.preamble;
        while *seen < self.output.len() && !matches!(self.phase, Phase::Answer(_)) {
            let before = text.len();
            text.extend(grammars.bytes(self.output[*seen])?);
            *seen += 1;
            if self.phase == Phase::Undecided {
                let (start, text) = (spell(&thinking.start)?, text.trim_ascii_start());
                if text.starts_with(&start) {
                    (self.phase, self.parser) = (Phase::Reasoning(*seen), None);
                } else if !start.starts_with(text) {
                    self.phase = Phase::Answer(0);
                }
            } else {
                let end = spell(&thinking.end)?;
                let recent = &text[before.saturating_sub(end.len())..];
                if (0..recent.len()).any(|at| recent[at..].starts_with(&end)) {
                    self.phase = Phase::Answer(*seen);
                }
            }
        }
        Ok(())
    }

    /// The next token of a marker: the end once the budget is spent, or a start that has been begun
    /// where a grammar would not let it go on.
    fn forced(&self) -> Option<Token> {
        let Thinking { start, end, budget } = self.steering.thinking.as_ref()?;
        let generated = self.output.len();
        match self.phase {
            Phase::Undecided if generated > 0 && self.steering.grammar.is_some() => {
                start.strip_prefix(&self.output[..])?.first().copied()
            }
            Phase::Reasoning(from) => end.get((generated - from).checked_sub((*budget)?)?).copied(),
            _ => None,
        }
    }
}
