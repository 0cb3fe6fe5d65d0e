//! Chat templates against transformers, whose renderings templates/render.py records.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::Model;
use crate::openai::{CHAT, chat};
use crate::server::{Server, settings};

pub const HEADERS: &str = include_str!("templates/headers.jinja");
pub const THINKING: &str = include_str!("templates/thinking.jinja");
pub const MARKERS: &str = include_str!("templates/markers.jinja");

pub fn templated(source: &str) -> Model {
    Model::byte_level().file("chat_template.jinja", source)
}

/// The text of the prompt that a chat makes.
pub fn prompt(model: &Model, flags: &str, body: Value) -> String {
    let (request, _) = Server::roomy(model, flags).exchange(CHAT, body, &[97]);
    let vocabulary = model.load().unwrap().vocabulary;
    let pieces = request.prompt.iter().flat_map(|&token| vocabulary.piece(token).bytes.to_vec());
    String::from_utf8(pieces.collect()).unwrap()
}

#[derive(Deserialize)]
struct Case {
    body: Value,
    rendered: BTreeMap<String, String>,
}

#[test]
fn templates_render_as_in_transformers() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("templates/rendered.json")).unwrap();
    for (name, source) in
        [("headers.jinja", HEADERS), ("thinking.jinja", THINKING), ("markers.jinja", MARKERS)]
    {
        for model in [templated(source), templated(&source.replace('\n', "\r\n"))] {
            for case in &cases {
                assert_eq!(prompt(&model, "", case.body.clone()), case.rendered[name]);
            }
        }
    }
}

#[test]
fn a_template_is_chosen_by_the_tools_or_by_the_flag() {
    let named = json!([
        {"name": "tool_use", "template": "x {{ tools[0].function.name }}"},
        {"name": "default", "template": "y"},
        {"name": "rag", "template": "z"},
    ]);
    let model = Model::byte_level().file("tokenizer_config.json", json!({"chat_template": named}));
    let with_tools = chat(json!({"tools": [{"function": {"name": "f"}}]}));
    assert_eq!(prompt(&model, "", chat(json!({}))), "y");
    assert_eq!(prompt(&model, "--tool-call-parser hermes", with_tools), "x f");
    assert_eq!(prompt(&model, "--chat-template rag", chat(json!({}))), "z");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}{{ messages[0].content }}!\r\n").unwrap();
    let flags = format!("--chat-template {}", file.path().display());
    assert_eq!(prompt(&model, &flags, chat(json!({}))), "hi!");
}

#[test]
fn an_unknown_name_stops_loading_and_lists_the_known_ones() {
    for (flag, known) in [
        ("--chat-template", "default"),
        ("--tool-call-parser", "deepseekv3"),
        ("--reasoning-parser", "qwen3"),
    ] {
        let loaded = Model::byte_level().load_with(&settings(&format!("{flag} other")));
        let message = loaded.err().unwrap().to_string();
        assert!(message.starts_with(flag) && message.contains(known), "{message}");
    }
}

#[test]
fn the_models_sampling_defaults_can_be_left_aside() {
    let model = Model::byte_level().file("generation_config.json", json!({"temperature": 0.6}));
    let mut server = Server::roomy(&model, "--sampling-defaults openai");
    assert_eq!(server.exchange(CHAT, chat(json!({})), &[97]).0.sampling.temperature, 1.0);
}
