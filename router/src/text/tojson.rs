//! The `tojson` filter of chat templates, which is Python's `json.dumps`.
//!
//! Models were trained on its spacing and its escapes, so any other JSON gives other tokens.

use minijinja::value::{Kwargs, Serde};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

pub fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<minijinja::Value> = options.get("separators")?;
    let (comma, colon) = match separators {
        Some(pair) => minijinja::value::from_args::<(Serde<_>,)>(&[pair])?.0.0,
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut value = serde_json::to_value(value)
        .map_err(|error| Error::new(ErrorKind::BadSerialization, error.to_string()))?;
    if flag("sort_keys")? {
        value.sort_all_objects();
    }
    let mut writer = Writer { indent, comma, colon, text: String::new() };
    writer.value(&value, 0);
    let text = if flag("ensure_ascii")? { ascii(&writer.text) } else { writer.text };
    options.assert_all_used()?;
    Ok(text)
}

/// `json.dumps` as it is without options, but for keeping Unicode.
pub fn dumps(value: &Value) -> String {
    let (comma, colon) = (", ".into(), ": ".into());
    let mut writer = Writer { indent: None, comma, colon, text: String::new() };
    writer.value(value, 0);
    writer.text
}

struct Writer {
    indent: Option<usize>,
    comma: String,
    colon: String,
    text: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) if !items.is_empty() => {
                self.members(['[', ']'], items.iter().map(|item| (None, item)), depth);
            }
            Value::Object(entries) if !entries.is_empty() => {
                let entries = entries.iter().map(|(key, item)| (Some(key.as_str()), item));
                self.members(['{', '}'], entries, depth);
            }
            _ => match value.as_f64().filter(|_| value.is_f64()) {
                Some(number) => self.text += &float(number),
                None => self.text += &value.to_string(),
            },
        }
    }

    fn members<'a>(
        &mut self,
        [open, close]: [char; 2],
        members: impl Iterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
    ) {
        self.text.push(open);
        for (index, (key, item)) in members.enumerate() {
            if index > 0 {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.text += &Value::from(key).to_string();
                self.text += &self.colon;
            }
            self.value(item, depth + 1);
        }
        self.new_line(depth);
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

/// Python turns to exponents where Rust does, but gives them a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let sign = if exponent.starts_with('-') { '-' } else { '+' };
    format!("{digits}e{sign}{:0>2}", exponent.trim_start_matches('-'))
}

fn ascii(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => escaped.push(byte.into()),
            _ => escaped += &format!("\\u{unit:04x}"),
        }
    }
    escaped
}
