//! Puts tools, earlier calls and their results into a form that the model's template will show.
//!
//! What a template can show is found by trying it once. The rest is written into the messages' text.

use serde_json::{Value, json};

use super::{FORMATS, Format, HERMES, squeeze};
use crate::text::Object;
use crate::text::template::ChatTemplate;
use crate::text::tojson::dumps;

/// A word that no template holds.
const PROBE: &str = "probe_7f3a";

/// What a template makes of tools.
pub struct Dialect {
    pub format: &'static Format,
    shows_tools: bool,
    /// How it wants the arguments of earlier calls, or None if it does not show those.
    arguments: Option<Arguments>,
    shows_results: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Arguments {
    Object,
    Text,
}

impl Dialect {
    /// `chosen` is the format, if the user has named one.
    pub fn of(template: &ChatTemplate, chosen: Option<&'static Format>) -> Self {
        let render = |messages: Vec<Value>, tools: Value| {
            let messages =
                [json!({"role": "user", "content": "Hello"})].into_iter().chain(messages);
            let messages = messages.filter_map(|message| message.as_object().cloned()).collect();
            let variables = Object::from_iter([("tools".into(), tools)]);
            squeeze(&template.render(messages, variables).unwrap_or_default())
        };
        let object = json!({"a": 1});
        let call = |content: Value, form| {
            let arguments =
                if form == Arguments::Text { dumps(&object).into() } else { object.clone() };
            let function = json!({"name": PROBE, "arguments": arguments});
            let calls = json!([{"id": "123456789", "type": "function", "function": function}]);
            json!({"role": "assistant", "content": content, "tool_calls": calls})
        };
        let writes = |format: &Format, message| {
            let expected = squeeze(&format.spell_call(PROBE, &dumps(&object)));
            render(vec![message], Value::Null).contains(&expected)
        };
        let forms = [Arguments::Object, Arguments::Text];
        let form = |format| forms.into_iter().find(|&form| writes(format, call("".into(), form)));
        // DeepSeek's first templates show calls only in a message that has no content at all.
        let is_own =
            |format| form(format).is_some() || writes(format, call(Value::Null, Arguments::Text));
        let known = chosen.or_else(|| FORMATS.into_iter().find(|format| is_own(format)));
        let format = known.unwrap_or(&HERMES);

        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": PROBE, "description": "", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let result = |role| {
            let result =
                json!({"role": role, "content": "result_7f3a", "tool_call_id": "123456789"});
            let arguments = form(format).unwrap_or(Arguments::Text);
            render(vec![call("".into(), arguments), result], Value::Null)
        };
        Self {
            format,
            // A template of an unknown format would ask for calls that cannot be parsed.
            shows_tools: known.is_some() && render(Vec::new(), tools).contains(PROBE),
            arguments: form(format),
            // Some templates write out any role, though the model has never seen this one.
            shows_results: known.is_some()
                && result("tool").contains("result_7f3a")
                && result("tool") != result("role_7f3a").replace("role_7f3a", "tool"),
        }
    }

    /// Gives the template `tools`, which are as the client sent them, or describes them itself.
    pub fn offer(&self, tools: Vec<Value>, messages: &mut Vec<Object>, variables: &mut Object) {
        if self.shows_tools {
            variables.insert("tools".into(), tools.into());
            return;
        }
        let functions: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
        let example = self.format.spell(&[("FUNCTION_NAME", r#"{"ARGUMENT": VALUE}"#.into())]);
        let description = format!(
            "You can call these functions, which are described in JSON:\n{}\n\n\
             To call one, write:\n{example}",
            functions.join("\n")
        );
        if messages.first().is_none_or(|first| first["role"] != "system") {
            messages.insert(0, message("system"));
        }
        append(&mut messages[0], "\n\n", &description);
    }

    /// Each message has a `role` and a string as `content`. Each call has a `function` object.
    pub fn adapt(&self, messages: Vec<Object>) -> Vec<Object> {
        let (mut adapted, mut in_results) = (Vec::new(), false);
        for mut next in messages {
            let is_result = next["role"] == "tool" && !self.shows_results;
            if is_result {
                adapted.extend((!in_results).then(|| message("user")));
                let content = next["content"].as_str().unwrap_or_default();
                let result = format!("<tool_response>\n{content}\n</tool_response>");
                append(adapted.last_mut().expect("one was just added"), "\n", &result);
            } else {
                self.adapt_calls(&mut next);
                adapted.push(next);
            }
            in_results = is_result;
        }
        adapted
    }

    fn adapt_calls(&self, message: &mut Object) {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls") else { return };
        let functions = calls.iter_mut().map(|call| &mut call["function"]);
        let Some(form) = self.arguments else {
            let spelled = functions.map(|function| {
                (function["name"].as_str().unwrap_or_default(), as_text(&function["arguments"]))
            });
            let spelled = self.format.spell(&spelled.collect::<Vec<_>>());
            message.remove("tool_calls");
            return append(message, "\n", &spelled);
        };
        for arguments in functions.map(|function| &mut function["arguments"]) {
            let text = as_text(arguments);
            // Arguments that were cut short are not JSON, and stay as they are.
            let object = if form == Arguments::Object { text.parse().ok() } else { None };
            *arguments = object.unwrap_or_else(|| text.into());
        }
    }
}

fn as_text(arguments: &Value) -> String {
    match arguments {
        Value::String(text) if !text.is_empty() => text.clone(),
        Value::String(_) | Value::Null => "{}".into(),
        object => dumps(object),
    }
}

fn message(role: &str) -> Object {
    Object::from_iter([("role".into(), role.into()), ("content".into(), "".into())])
}

fn append(message: &mut Object, separator: &str, more: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() { "" } else { separator }, more]);
    }
}
