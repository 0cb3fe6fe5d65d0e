//! Reads a JSON body a field at a time, so that every complaint names its field.
//!
//! Values stay as the client's own text until they are asked for. Routes can then share the
//! reading of common fields, and a field that may be one thing or a list is parsed only once.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::{ApiError, Result};

/// The most bytes in a value that should be a word or two, such as a name that replies repeat.
const MAX_SHORT_BYTES: usize = 1024;

/// The most values in a field that is built as a tree, where each can cost a kilobyte.
const MAX_TREE_VALUES: usize = 1 << 18;

/// A field that would change the result and is not implemented, with the JSON values, if any, at
/// which it changes nothing.
pub type Unsupported = (&'static str, &'static [&'static str]);

/// An object's fields that have not been read yet. A null is the same as no field.
#[derive(Clone, Default)]
pub struct Fields<'a> {
    prefix: String,
    values: BTreeMap<String, Option<&'a RawValue>>,
}

#[derive(Clone)]
pub struct Field<'a> {
    pub path: String,
    json: &'a str,
}

impl<'a> Fields<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self> {
        let values = serde_json::from_slice(body).map_err(|error| {
            ApiError::invalid("body", format_args!("expected a JSON object: {error}"))
        })?;
        Ok(Self { prefix: String::new(), values })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn has(&self, name: &str) -> bool {
        matches!(self.values.get(name), Some(Some(_)))
    }

    /// For the rare field whose null means something.
    pub fn is_null(&self, name: &str) -> bool {
        matches!(self.values.get(name), Some(None))
    }

    pub fn take(&mut self, name: &str) -> Option<Field<'a>> {
        let json = self.values.remove(name)??.get();
        Some(Field { path: self.path(name), json })
    }

    pub fn require(&mut self, name: &str) -> Result<Field<'a>> {
        self.take(name).ok_or_else(|| ApiError::invalid(&self.path(name), "this field is required"))
    }

    pub fn read<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        self.take(name).map(|field| field.parse()).transpose()
    }

    pub fn read_or<T: Deserialize<'a>>(&mut self, name: &str, default: T) -> Result<T> {
        Ok(self.read(name)?.unwrap_or(default))
    }

    pub fn refuse(&mut self, unsupported: &[Unsupported]) -> Result<()> {
        for (name, neutral) in unsupported {
            let Some(field) = self.take(name) else { continue };
            // An empty list asks for nothing, and neither does a null for each prompt.
            if field.parse::<Vec<()>>().is_ok() {
                continue;
            }
            // A neutral value is short, so a long one is not worth building.
            let value =
                if field.json.len() <= MAX_SHORT_BYTES { field.parse()? } else { Value::Null };
            let is_value = |json: &&str| {
                let neutral: Value = json.parse().expect("neutral values are JSON");
                neutral == value || neutral.is_number() && neutral.as_f64() == value.as_f64()
            };
            if !neutral.iter().any(is_value) {
                return Err(field.invalid("this field is not supported"));
            }
        }
        Ok(())
    }

    pub fn refuse_the_rest(self) -> Result<()> {
        match self.values.iter().find(|(_, value)| value.is_some()) {
            Some((name, _)) => Err(ApiError::invalid(&self.path(name), "there is no such field")),
            None => Ok(()),
        }
    }
}

impl<'a> Field<'a> {
    pub fn invalid(&self, cause: impl Display) -> ApiError {
        ApiError::invalid(&self.path, cause)
    }

    pub fn parse<T: Deserialize<'a>>(&self) -> Result<T> {
        serde_json::from_str(self.json).map_err(|error| {
            // The position counts from the start of the value, which would mislead.
            let position = format!(" at line {} column {}", error.line(), error.column());
            self.invalid(error.to_string().trim_end_matches(&position))
        })
    }

    pub fn name(&self) -> Result<String> {
        let name: String = self.parse()?;
        self.at_most(name.len(), MAX_SHORT_BYTES, "bytes")?;
        Ok(name)
    }

    pub fn object(&self) -> Result<Fields<'a>> {
        Ok(Fields { prefix: format!("{}.", self.path), values: self.parse()? })
    }

    /// Comes before parsing a field of the client's own shape into trees.
    pub fn bounded(self) -> Result<Self> {
        // Outside strings, every value but the outermost follows a comma or an opening bracket.
        let unescaped = self.json.replace(r"\\", "").replace(r#"\""#, "");
        let outside = unescaped.split('"').step_by(2);
        let values = outside.map(|part| part.matches([',', '[', '{']).count()).sum();
        self.at_most(values, MAX_TREE_VALUES, "values").map(|()| self)
    }

    pub fn bytes(&self) -> usize {
        self.json.len()
    }

    pub fn is_list(&self) -> bool {
        self.json.starts_with('[')
    }

    /// Whether this is a list of strings or of lists, rather than of token ids.
    pub fn is_batch(&self) -> bool {
        self.json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['[', '"']))
    }

    /// The items of a list. Anything else counts as a list of one.
    pub fn items(&self, most: usize) -> Result<Vec<Self>> {
        if !self.is_list() {
            return Ok(vec![self.clone()]);
        }
        let items: Vec<&RawValue> = self.parse()?;
        self.at_most(items.len(), most, "items")?;
        let field = |(index, item): (usize, &'a RawValue)| Self {
            path: format!("{}[{index}]", self.path),
            json: item.get(),
        };
        Ok(items.into_iter().enumerate().map(field).collect())
    }

    pub fn at_most(&self, count: usize, most: usize, unit: &str) -> Result<()> {
        if count > most {
            return Err(self.invalid(format_args!("expected at most {most} {unit}, not {count}")));
        }
        Ok(())
    }
}
