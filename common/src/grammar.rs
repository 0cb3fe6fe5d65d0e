//! Structured output. The router compiles a grammar to check it, and each rank to follow it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::files::ModelFiles;
use crate::ids::Token;
use crate::telemetry::one_line;

pub const MAX_GRAMMAR_BYTES: usize = 256 << 10;

/// Compiled grammars that are kept. When there are more, all are forgotten.
const CACHED: usize = 64;

/// A grammar in llguidance's Lark syntax, which can also hold regular expressions and JSON schemas.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grammar(pub Arc<str>);

impl Grammar {
    pub fn regex(pattern: &str) -> Self {
        Self(format!("start: /{}/", llguidance::regex_to_lark(pattern, "")).into())
    }

    pub fn json(schema: Value) -> Self {
        Self(format!("start: {}", Self::json_rule(schema)).into())
    }

    /// The right-hand side of a rule that matches a value of `schema`.
    ///
    /// There is at most one space, after a comma or a colon. A model that may write any white space
    /// can write it until its length limit.
    pub fn json_rule(mut schema: Value) -> String {
        if schema == true {
            schema = json!({});
        }
        if let Some(fields) = schema.as_object_mut() {
            let layout = json!({
                "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            });
            fields.insert("x-guidance".into(), layout);
        }
        format!("%json {schema}")
    }
}

/// Compiles grammars for one vocabulary, which is indexed when the first is asked for.
pub struct Grammars {
    files: ModelFiles,
    vocab: usize,
    factory: OnceLock<Result<ParserFactory, String>>,
    compiled: Mutex<HashMap<Grammar, Matcher>>,
}

impl Grammars {
    /// `files` has the tokenizer, and `vocab` is the model's size.
    pub fn new(files: ModelFiles, vocab: usize) -> Self {
        Self { files, vocab, factory: OnceLock::new(), compiled: Mutex::default() }
    }

    /// A parser at the start of `grammar`, or why there can be none. This blocks for as long as
    /// llguidance's limits allow.
    pub fn parser(&self, grammar: &Grammar) -> Result<Parser> {
        let compiled = || self.compiled.lock().expect("nothing panics under this lock");
        let cached = compiled().get(grammar).map(Matcher::deep_clone);
        let matcher = match cached {
            Some(matcher) => matcher,
            None => {
                let matcher = self.compile(grammar)?;
                let mut compiled = compiled();
                if compiled.len() == CACHED {
                    compiled.clear();
                }
                compiled.insert(grammar.clone(), matcher.deep_clone());
                matcher
            }
        };
        Ok(Parser { matcher, vocab: self.vocab })
    }

    fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let bytes = grammar.0.len();
        ensure!(
            bytes <= MAX_GRAMMAR_BYTES,
            "{bytes} bytes are over the limit of {MAX_GRAMMAR_BYTES}"
        );
        let factory = self.factory.get_or_init(|| self.index().map_err(|error| one_line(&error)));
        let factory = factory
            .as_ref()
            .map_err(|cause| anyhow!("the tokenizer cannot serve grammars: {cause}"))?;
        let parser = factory.create_parser(TopLevelGrammar::from_lark(grammar.0.to_string()))?;
        let mut matcher = Matcher::new(Ok(parser));
        matcher.compute_mask_or_eos().context("no text matches")?;
        Ok(matcher)
    }

    /// One token past the model's own stands for the end, since a request has its own stop tokens.
    fn index(&self) -> Result<ParserFactory> {
        let mut words =
            llguidance::token_bytes_from_tokenizer_json(&self.files.json("tokenizer.json")?)?;
        words.resize(self.vocab, Vec::new());
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end of grammar>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, self.vocab as u32), &words);
        let mut factory =
            ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        // Errors would otherwise quote the output.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// A place in a grammar.
pub struct Parser {
    matcher: Matcher,
    vocab: usize,
}

impl Parser {
    pub fn consume(&mut self, token: Token) -> Result<()> {
        self.matcher.consume_token(token)
    }

    /// The tokens that may come next, and whether the text may end here instead.
    pub fn allowed(&mut self) -> Result<(TokenSet, bool)> {
        let mut mask = self.matcher.compute_mask_or_eos()?;
        let may_end = mask.get(self.vocab);
        mask.set(self.vocab, false);
        Ok((TokenSet(mask.as_slice()[..self.vocab.div_ceil(32)].to_vec()), may_end))
    }
}

/// Token `t` is bit `t % 32` of word `t / 32`.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSet(pub Vec<u32>);

impl TokenSet {
    pub fn uniform(vocab: usize, allowed: bool) -> Self {
        Self(vec![if allowed { u32::MAX } else { 0 }; vocab.div_ceil(32)])
    }

    pub fn set(&mut self, token: Token, allowed: bool) {
        let (word, bit) = (&mut self.0[token as usize / 32], token % 32);
        *word = *word & !(1 << bit) | u32::from(allowed) << bit;
    }

    /// Whether it has no token below `vocab`.
    pub fn is_empty(&self, vocab: usize) -> bool {
        let first = self.0.iter().enumerate().find(|(_, word)| **word != 0);
        first.is_none_or(|(index, word)| index * 32 + word.trailing_zeros() as usize >= vocab)
    }
}
