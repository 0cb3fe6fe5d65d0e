//! Chat templates against transformers, whose renderings templates/render.py records.

use std::collections::BTreeMap;

use lockstep_router::text::Object;
use serde::Deserialize;
use serde_json::json;

use crate::model::{Model, bytes};

#[derive(Deserialize)]
struct Case {
    messages: Vec<Object>,
    variables: Object,
    rendered: BTreeMap<String, String>,
}

#[test]
fn templates_render_as_in_transformers() {
    let cases: Vec<Case> = serde_json::from_str(include_str!("templates/rendered.json")).unwrap();
    for (name, source) in [
        ("headers.jinja", include_str!("templates/headers.jinja")),
        ("thinking.jinja", include_str!("templates/thinking.jinja")),
    ] {
        for source in [source.to_owned(), source.replace('\n', "\r\n")] {
            let text = Model::byte_level().file("chat_template.jinja", source).load().unwrap();
            for case in &cases {
                let tokens = text.chat_prompt(case.messages.clone(), case.variables.clone());
                let pieces = tokens.unwrap().into_iter().map(|token| text.vocabulary.piece(token));
                let rendered = pieces.flat_map(|piece| piece.bytes.to_vec()).collect();
                assert_eq!(String::from_utf8(rendered).unwrap(), case.rendered[name]);
            }
        }
    }
}

#[test]
fn of_several_templates_the_default_is_used() {
    let named =
        json!([{"name": "tool_use", "template": "x"}, {"name": "default", "template": "y"}]);
    let model = Model::byte_level().file("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(model.load().unwrap().chat_prompt(Vec::new(), Object::new()).unwrap(), bytes("y"));
}
