//! Chooses the chat template, and makes a prompt's text of a conversation and its tools.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::files::{ModelFiles, read_text};
use serde_json::Value;

use super::Object;
use super::template::ChatTemplate;
use super::tools::{Dialect, Format};

/// Put after a message that is to be continued, to find where it ends in the rendered text. The
/// space shows whether the template trims the message.
const SENTINEL: &str = "END_OF_THE_MESSAGE_7f3a ";

#[derive(Default)]
pub struct Conversation {
    /// Each has a `role`, and a string as its `content`.
    pub messages: Vec<Object>,
    /// As the client sent them.
    pub tools: Vec<Value>,
    pub variables: Object,
    /// Whether the model goes on with the last message, rather than starting its own.
    pub continued: bool,
}

/// The source of a model's template, and that of a second one if it has one for tools.
pub struct Sources(pub String, Option<String>);

impl Sources {
    /// `chosen` is a file, or the name of one of the model's templates. Otherwise, as in
    /// transformers, the model's file wins over those in `config`.
    pub fn find(files: &ModelFiles, config: &Object, chosen: Option<&str>) -> Result<Option<Self>> {
        let mut named = match config.get("chat_template") {
            Some(Value::String(source)) => BTreeMap::from([("default", source.clone())]),
            Some(Value::Array(entries)) => entries.iter().filter_map(entry).collect(),
            _ => BTreeMap::new(),
        };
        if files.has("chat_template.jinja") {
            named = BTreeMap::from([("default", files.text("chat_template.jinja")?)]);
        }
        let Some(chosen) = chosen else {
            return Ok(named.remove("default").map(|plain| Self(plain, named.remove("tool_use"))));
        };
        let source = match named.remove(chosen) {
            Some(source) => source,
            None if Path::new(chosen).exists() => read_text(Path::new(chosen))?,
            None => bail!(
                "--chat-template: {chosen:?} is neither a Jinja file nor one of the model's \
                 templates, which are {:?}",
                Vec::from_iter(named.into_keys())
            ),
        };
        Ok(Some(Self(source, None)))
    }
}

fn entry(entry: &Value) -> Option<(&str, String)> {
    Some((entry["name"].as_str()?, entry["template"].as_str()?.to_owned()))
}

pub struct Templates {
    plain: (ChatTemplate, Dialect),
    for_tools: Option<(ChatTemplate, Dialect)>,
}

impl Templates {
    pub fn new(
        Sources(plain, for_tools): &Sources,
        named_tokens: &BTreeMap<String, String>,
        format: Option<&'static Format>,
    ) -> Result<Self> {
        let compile = |source: &String| -> Result<_> {
            let template = ChatTemplate::new(source, named_tokens)?;
            let dialect = Dialect::of(&template, format);
            Ok((template, dialect))
        };
        Ok(Self { plain: compile(plain)?, for_tools: for_tools.as_ref().map(compile).transpose()? })
    }

    pub fn tool_format(&self) -> &'static Format {
        self.for_tools.as_ref().unwrap_or(&self.plain).1.format
    }

    pub fn render(&self, conversation: Conversation) -> Result<String> {
        let Conversation { mut messages, tools, mut variables, continued } = conversation;
        let for_tools = self.for_tools.as_ref().filter(|_| !tools.is_empty());
        let (template, dialect) = for_tools.unwrap_or(&self.plain);
        if continued
            && let Some(Value::String(content)) =
                messages.last_mut().map(|last| &mut last["content"])
        {
            content.push_str(SENTINEL);
            variables.insert("add_generation_prompt".into(), false.into());
        }
        let mut messages = dialect.adapt(messages);
        let tool = tools.first().and_then(|tool| tool["function"]["name"].as_str());
        let tool = tool.map(str::to_owned);
        if tool.is_some() {
            dialect.offer(tools, &mut messages, &mut variables);
        }
        let mut text = template.render(messages, variables)?;
        if continued {
            let end = text.rfind(SENTINEL.trim_end());
            let end =
                end.context("the model's chat template leaves out the message to continue")?;
            let is_trimmed = !text[end..].starts_with(SENTINEL);
            text.truncate(if is_trimmed { text[..end].trim_end().len() } else { end });
        }
        ensure!(
            tool.is_none_or(|name| text.contains(&name)),
            "the model's chat template has no place for the tools"
        );
        Ok(text)
    }
}
