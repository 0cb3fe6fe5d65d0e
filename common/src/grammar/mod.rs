//! Structured output. The router compiles a grammar to check it, and each rank to follow it.

mod gbnf;
mod schema;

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
/// llguidance recurses for each rule in a chain, and for each property of an object. The deepest
/// grammars within the limits touch up to half of this without optimisation.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// A grammar in llguidance's Lark syntax, which can also hold regular expressions and JSON schemas.
/// Its first rule is `start`, which no other uses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grammar(pub Arc<str>);

impl Grammar {
    /// `\d` and `\w` are ASCII, as in SGLang.
    pub fn regex(pattern: &str) -> Self {
        Self(format!("start: /{}/", llguidance::regex_to_lark(pattern, "dw")).into())
    }

    pub fn gbnf(source: &str) -> Result<Self> {
        Ok(Self(gbnf::to_lark(source)?.into()))
    }

    pub fn json(schema: Value) -> Result<Self> {
        Ok(Self(format!("start: {}", Self::json_rule(schema)?).into()))
    }

    /// The right-hand side of a rule that matches a value of `schema`.
    ///
    /// There is at most one space, after a comma or a colon. A model that may write any white space
    /// can write it until its length limit.
    pub fn json_rule(mut schema: Value) -> Result<String> {
        if schema == true {
            schema = json!({});
        }
        schema::check(&schema)?;
        schema["x-guidance"] = json!({
            "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
            "coerce_one_of": true,
        });
        Ok(format!("%json {schema}"))
    }

    /// Its rules as part of a larger grammar, in which `name` stands for this one.
    pub fn rules_named(&self, name: &str) -> String {
        self.0.replacen("start", name, 1)
    }
}

/// `text` as a literal in Lark, which is JSON's but for DEL.
pub fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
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

    /// What a token adds to the text, whether it is special or not.
    pub fn bytes(&self, token: Token) -> Result<&[u8]> {
        let bytes = self.factory()?.tok_env().tok_trie().token(token);
        Ok(bytes.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).unwrap_or(bytes))
    }

    fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let bytes = grammar.0.len();
        ensure!(
            bytes <= MAX_GRAMMAR_BYTES,
            "{bytes} bytes are over the limit of {MAX_GRAMMAR_BYTES}"
        );
        let factory = self.factory()?;
        let compile = || {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(grammar.0.to_string()));
            let mut matcher = Matcher::new(Ok(parser?));
            matcher.compute_mask_or_eos().context("the grammar cannot begin")?;
            Ok(matcher)
        };
        let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES);
        let compiled = std::thread::scope(|scope| {
            let outcome = thread.spawn_scoped(scope, compile)?.join();
            outcome.unwrap_or_else(|_| Err(anyhow!("llguidance could not compile the grammar")))
        });
        compiled.map_err(without_listing)
    }

    fn factory(&self) -> Result<&ParserFactory> {
        let factory = self.factory.get_or_init(|| self.index().map_err(|error| one_line(&error)));
        factory.as_ref().map_err(|cause| anyhow!("the tokenizer cannot serve grammars: {cause}"))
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

/// llguidance follows a complaint with numbered lines of Lark, which the client never wrote.
fn without_listing(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let is_listed = |line: &str| {
        line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok())
    };
    let lines = message.lines().take_while(|line| !is_listed(line) && *line != "<backtrace>");
    let message = lines.map(str::trim).collect::<Vec<_>>().join(" ");
    let located = message.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    anyhow!("{}", located.map_or(&*message, |(_, cause)| cause))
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
