//! Finds tool calls in a text that arrives in parts.
//!
//! Text that may be the head of a call is held back. Once it names a known tool and its arguments
//! begin, those are passed on as they come. If it turns out to be anything else, it is text again.

use std::collections::BTreeMap;
use std::mem::take;
use std::ops::Bound;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Format, Tool, squeeze};

/// The keys that a call in JSON may start with, where the model strays from its format.
const FIRST_KEYS: [&str; 4] = ["name", "arguments", "parameters", "type"];

/// The next stretch of one call.
#[derive(Debug, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// Only in a call's first part.
    pub name: Option<String>,
    pub arguments: String,
}

impl CallPart {
    /// Joins it to the last of `parts` if that is of the same call.
    pub fn add_to(self, parts: &mut Vec<Self>) {
        match parts.last_mut() {
            Some(last) if last.index == self.index => last.arguments += &self.arguments,
            _ => parts.push(self),
        }
    }
}

/// What the calls to one request's tools look like. Its texts are without white space.
pub struct CallSyntax {
    format: &'static Format,
    names: Vec<String>,
    /// Each way to write a call up to the brace that opens its arguments, with the tool's number.
    heads: BTreeMap<String, usize>,
    /// The starts of calls that can only be judged once their JSON is whole.
    strays: Vec<String>,
    /// What may follow a call's arguments without being text.
    closers: Vec<String>,
    parallel: bool,
}

impl CallSyntax {
    pub fn new(format: &'static Format, tools: &[Tool], parallel: bool) -> Self {
        // A head may stand bare if it starts with a marker of its own, or if there is no trigger.
        let is_json = squeeze(&format.head("")).starts_with('{');
        let mut leads = vec![format.trigger];
        leads.extend((!is_json || format.trigger.is_empty()).then_some(format.prefix));

        let (mut heads, mut strays) = (BTreeMap::new(), Vec::new());
        for lead in leads {
            let head = |tool: &Tool| squeeze(&format!("{lead}{}{{", format.head(&tool.name)));
            heads.extend(tools.iter().map(head).zip(0..));
            strays.extend(
                FIRST_KEYS.iter().filter(|_| is_json).map(|key| format!("{lead}{{\"{key}\"")),
            );
        }
        let closers = format.around_arguments().1.iter().chain([&format.close, &";"]);
        let closers = closers.map(|piece| squeeze(piece)).filter(|piece| !piece.is_empty());
        let names = tools.iter().map(|tool| tool.name.clone()).collect();
        Self { format, names, heads, strays, closers: closers.collect(), parallel }
    }

    pub fn is_marker(&self, text: &str) -> bool {
        let Format { trigger, call, close, prefix, .. } = self.format;
        call.contains(&text) || [trigger, close, prefix].contains(&&text)
    }

    fn may_begin_call(&self, text: &str) -> bool {
        let next = self.heads.range::<str, _>((Bound::Included(text), Bound::Unbounded)).next();
        next.map(|(head, _)| head).into_iter().chain(&self.strays).any(|it| it.starts_with(text))
    }

    /// The name and the arguments, if `json` is a call to a known tool.
    fn read_stray(&self, json: &str) -> Option<(String, String)> {
        #[derive(Deserialize)]
        struct Call<'a> {
            name: String,
            #[serde(borrow, alias = "parameters")]
            arguments: Option<&'a RawValue>,
        }

        let Call { name, arguments } = serde_json::from_str(json).ok()?;
        let arguments = arguments.map_or("{}", RawValue::get);
        // Some models write the arguments as a string that holds them.
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
        (self.names.contains(&name) && arguments.starts_with('{')).then_some((name, arguments))
    }
}

pub struct CallParser {
    syntax: Arc<CallSyntax>,
    state: State,
    /// White space, and then what may be part of a call.
    held: String,
    /// `held` without its white space.
    squeezed: String,
    calls: usize,
    /// Whether there has been text since the start or the last call.
    in_text: bool,
}

enum State {
    Outside,
    Stray(Nesting),
    Arguments(Nesting),
    Done,
}

impl CallParser {
    pub fn new(syntax: Arc<CallSyntax>) -> Self {
        let (held, squeezed) = Default::default();
        Self { syntax, state: State::Outside, held, squeezed, calls: 0, in_text: false }
    }

    pub fn push(&mut self, part: &str, text: &mut String, calls: &mut Vec<CallPart>) {
        for next in part.chars() {
            match &mut self.state {
                State::Outside => self.hold(next, text, calls),
                State::Stray(nesting) => {
                    self.held.push(next);
                    if nesting.closes_with(next) {
                        self.judge_stray(text, calls);
                    }
                }
                State::Arguments(nesting) => {
                    let (index, arguments) = (self.calls - 1, next.into());
                    CallPart { index, name: None, arguments }.add_to(calls);
                    if nesting.closes_with(next) {
                        self.end_call();
                    }
                }
                State::Done => return,
            }
        }
    }

    /// Whether the one call that was allowed is whole.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Ends the text, and says whether there were calls and the last was whole.
    pub fn finish(&mut self, text: &mut String) -> bool {
        let is_closing = matches!(self.state, State::Outside) && self.may_close();
        if !is_closing {
            text.push_str(&take(&mut self.held));
        }
        self.calls > 0 && !matches!(self.state, State::Arguments(_))
    }

    fn hold(&mut self, next: char, text: &mut String, calls: &mut Vec<CallPart>) {
        self.held.push(next);
        if next.is_whitespace() {
            return;
        }
        self.squeezed.push(next);
        while !self.squeezed.is_empty() && !self.recognise(text, calls) {
            // The first character that is held is text, but a call may begin at a later one.
            let first = self.squeezed.remove(0);
            let end = self.held.len() - self.held.trim_start().len() + first.len_utf8();
            text.extend(self.held.drain(..end));
            self.in_text = true;
        }
    }

    /// Acts on what is held, or says that it is not the start of anything.
    fn recognise(&mut self, text: &mut String, calls: &mut Vec<CallPart>) -> bool {
        let (syntax, squeezed) = (&self.syntax, self.squeezed.as_str());
        if self.may_close() {
            if syntax.closers.contains(&self.squeezed) {
                self.forget();
            }
        } else if self.in_text && squeezed.starts_with('{') {
            // JSON in the middle of prose is not a call.
            return false;
        } else if let Some(&tool) = syntax.heads.get(squeezed) {
            self.begin_call(syntax.names[tool].clone(), "{".into(), calls);
            self.state = State::Arguments(Nesting { depth: 1, ..Nesting::default() });
        } else if !syntax.may_begin_call(squeezed) {
            if !syntax.strays.iter().any(|start| squeezed.starts_with(start)) {
                return false;
            }
            let mut nesting = Nesting::default();
            match self.held.chars().any(|next| nesting.closes_with(next)) {
                true => self.judge_stray(text, calls),
                false => self.state = State::Stray(nesting),
            }
            self.squeezed.clear();
        }
        true
    }

    /// Whether what is held may be the rest of the last call.
    fn may_close(&self) -> bool {
        let mut closers = self.syntax.closers.iter();
        self.calls > 0 && !self.in_text && closers.any(|it| it.starts_with(&self.squeezed))
    }

    fn judge_stray(&mut self, text: &mut String, calls: &mut Vec<CallPart>) {
        match self.syntax.read_stray(self.held.trim_start_matches(|next| next != '{')) {
            Some((name, arguments)) => {
                self.begin_call(name, arguments, calls);
                self.end_call();
            }
            None => {
                text.push_str(&take(&mut self.held));
                (self.state, self.in_text) = (State::Outside, true);
            }
        }
    }

    fn begin_call(&mut self, name: String, arguments: String, calls: &mut Vec<CallPart>) {
        calls.push(CallPart { index: self.calls, name: Some(name), arguments });
        (self.calls, self.in_text) = (self.calls + 1, false);
        self.forget();
    }

    fn end_call(&mut self) {
        self.state = if self.syntax.parallel { State::Outside } else { State::Done };
    }

    fn forget(&mut self) {
        self.held.clear();
        self.squeezed.clear();
    }
}

/// Follows the braces of a JSON object, to find its end.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn closes_with(&mut self, next: char) -> bool {
        match next {
            _ if take(&mut self.escaped) => {}
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => {
                self.depth -= 1;
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}
