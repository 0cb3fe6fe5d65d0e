//! Rewrites GBNF, the EBNF of llama.cpp and SGLang, as Lark.
//!
//! The two have the same operators, so only names and literals change. A rule that leads to no
//! recursion becomes a terminal, which llguidance matches as one regular expression.

use std::collections::HashMap;
use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};

/// Rules and groups in brackets. Each may be one more level of recursion for llguidance.
const MAX_GROUPS: usize = 8192;

#[derive(PartialEq)]
enum Word<'a> {
    Name(&'a str),
    Defines,
    /// An operator or a bracket, which Lark spells in the same way.
    Sign(&'a str),
    /// A string or a set of characters, already in Lark.
    Literal(String),
}

pub fn to_lark(source: &str) -> Result<String> {
    let mut reader = Reader(source);
    let words: Result<Vec<_>> = std::iter::from_fn(|| reader.word().transpose()).collect();
    let read = &source[..source.len() - reader.0.len()];
    let words = words.with_context(|| format!("line {}", read.lines().count()))?;
    let groups = words.iter().filter(|word| matches!(word, Word::Defines | Word::Sign("(")));
    ensure!(groups.count() <= MAX_GROUPS, "expected at most {MAX_GROUPS} rules and groups");
    let Rules { numbers, bodies } = Rules::among(&words)?;
    let number = |name: &str| {
        numbers.get(name).copied().with_context(|| format!("there is no rule named {name}"))
    };

    let uses = bodies.iter().map(|body| body.iter().filter_map(Word::name).map(number).collect());
    let is_terminal = terminals(&uses.collect::<Result<Vec<_>>>()?);
    let name = |rule: usize| format!("{}{rule}", if is_terminal[rule] { "RULE" } else { "rule" });

    let mut lark = format!("start: {}", name(number("root")?));
    for (rule, body) in bodies.iter().enumerate() {
        write!(lark, "\n{}:", name(rule))?;
        for word in *body {
            match word {
                Word::Name(used) => write!(lark, " {}", name(number(used)?))?,
                Word::Sign(sign) => write!(lark, " {sign}")?,
                Word::Literal(literal) => write!(lark, " {literal}")?,
                Word::Defines => bail!("expected a rule's name before ::="),
            }
        }
    }
    Ok(lark)
}

impl<'a> Word<'a> {
    fn name(&self) -> Option<&'a str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

struct Rules<'a> {
    numbers: HashMap<&'a str, usize>,
    bodies: Vec<&'a [Word<'a>]>,
}

impl<'a> Rules<'a> {
    /// A rule goes on until the next begins, over any number of lines.
    fn among(mut words: &'a [Word<'a>]) -> Result<Self> {
        let (mut numbers, mut bodies) = (HashMap::new(), Vec::new());
        while let [Word::Name(name), Word::Defines, rest @ ..] = words {
            ensure!(numbers.insert(*name, bodies.len()).is_none(), "{name} is defined twice");
            let next = rest.windows(2).position(|pair| pair[1] == Word::Defines);
            let (body, others) = rest.split_at(next.unwrap_or(rest.len()));
            bodies.push(body);
            words = others;
        }
        ensure!(words.is_empty(), "expected rules of the form name ::= …");
        Ok(Self { numbers, bodies })
    }
}

/// Which rules lead to no recursion, given the rules that each one uses.
fn terminals(uses: &[Vec<usize>]) -> Vec<bool> {
    let mut users = vec![Vec::new(); uses.len()];
    for (user, used) in uses.iter().enumerate() {
        used.iter().for_each(|&rule| users[rule].push(user));
    }
    let mut unsettled: Vec<_> = uses.iter().map(Vec::len).collect();
    let mut settled: Vec<_> = (0..uses.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.into_iter().map(|count| count == 0).collect()
}

/// Holds what is yet to be read.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn word(&mut self) -> Result<Option<Word<'a>>> {
        while self.0.trim_start().starts_with('#') {
            self.0 = self.0.trim_start().split_once('\n').map_or("", |(_, rest)| rest);
        }
        self.0 = self.0.trim_start();
        let (start, Ok(first)) = (self.0, self.char()) else { return Ok(None) };
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        Ok(Some(match first {
            '"' => Word::Literal(self.string()?),
            '[' => Word::Literal(self.set()?),
            '.' => Word::Literal("/(?s:.)/".into()),
            '(' | ')' | '|' | '*' | '+' | '?' => Word::Sign(&start[..1]),
            '{' => {
                self.0 = self.0.trim_start_matches(|c: char| "0123456789, ".contains(c));
                ensure!(self.skip("}"), "expected a count such as {{2}} or {{2,5}}");
                Word::Sign(&start[..start.len() - self.0.len()])
            }
            ':' if self.skip(":=") => Word::Defines,
            _ if is_in_name(first) => {
                self.0 = self.0.trim_start_matches(is_in_name);
                Word::Name(&start[..start.len() - self.0.len()])
            }
            _ => bail!("unexpected {first:?}"),
        }))
    }

    fn string(&mut self) -> Result<String> {
        let mut text = String::new();
        while !self.skip("\"") {
            text.push(self.escaped_char()?);
        }
        Ok(super::quote(&text))
    }

    fn set(&mut self) -> Result<String> {
        let mut set = String::from(if self.skip("^") { "/[^" } else { "/[" });
        while !self.skip("]") {
            write!(set, "\\x{{{:x}}}", u32::from(self.escaped_char()?))?;
            if !self.0.starts_with("-]") && self.skip("-") {
                write!(set, "-\\x{{{:x}}}", u32::from(self.escaped_char()?))?;
            }
        }
        Ok(set + "]/")
    }

    fn escaped_char(&mut self) -> Result<char> {
        if !self.skip("\\") {
            return self.char();
        }
        let digits = match self.char()? {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'f' => return Ok('\x0c'),
            sign if sign.is_ascii_punctuation() => return Ok(sign),
            other => bail!("there is no escape \\{other}"),
        };
        let hex: String = (0..digits).map(|_| self.char()).collect::<Result<_>>()?;
        let code = u32::from_str_radix(&hex, 16).ok().and_then(char::from_u32);
        code.with_context(|| format!("{hex:?} is not the code of a character"))
    }

    fn char(&mut self) -> Result<char> {
        let next = self.0.chars().next().context("a string or a set is not closed")?;
        self.0 = &self.0[next.len_utf8()..];
        Ok(next)
    }

    fn skip(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }
}
