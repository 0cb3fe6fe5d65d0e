//! Renders a conversation with the model's chat template, in the Jinja that transformers sets up.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::tojson::tojson;

/// A template's variables, or one message.
pub type Object = serde_json::Map<String, serde_json::Value>;

const NAME: &str = "chat_template";

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// `named_tokens` are `bos_token` and its like, which templates read as variables.
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        // An error goes to the client, and should not carry a listing of the template.
        jinja.set_debug(false);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_filter("tojson", tojson);
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        // In Python, None cannot be iterated, and whatever has a length and items is a sequence.
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            use ValueKind::{Map, Seq, String, Undefined};
            matches!(value.kind(), Seq | Map | String | Undefined)
        });
        jinja.add_global("add_generation_prompt", true);
        jinja.add_global("tools", ());
        jinja.add_global("documents", ());
        for (name, token) in named_tokens {
            jinja.add_global(name.clone(), token.as_str());
        }
        jinja.add_template_owned(NAME, plain_jinja(source))?;
        Ok(Self(jinja))
    }

    pub fn render(&self, messages: Vec<Object>, mut variables: Object) -> Result<String> {
        variables.insert("messages".into(), messages.into());
        let text = self.0.get_template(NAME)?.render(Serde(&variables));
        text.map_err(|error| anyhow!("the model's chat template refused them: {error}"))
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Python's Jinja reads CRLF as LF. `generation` blocks only mark text for training.
fn plain_jinja(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for open in ["{%", "{%-"] {
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            source = source.replace(&format!("{open} {tag} "), &format!("{open} {plain} "));
        }
    }
    source
}
