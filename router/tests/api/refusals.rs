use lockstep_router::handle::State;
use lockstep_router::request::Limits;
use serde_json::{Value, json};

use crate::model::{Model, VOCAB};
use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::server::{CONTEXT, Server, with};

/// Checks that each change to `base` is a 400 that names its field and never reaches the engine.
pub fn assert_refused(server: &Server, path: &str, base: Value, cases: &[(&str, Value)]) {
    for (field, change) in cases {
        let (status, reply) = server.post(path, with(base.clone(), change.clone())).reply();
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)), "{reply}");
        let message = reply["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(field) && message.len() < 1100, "{message}");
    }
    assert!(server.inbox.commands.is_empty());
}

#[test]
fn bad_completions_are_refused_by_field() {
    let cases = [
        ("prompt", json!({"prompt": null})),
        ("prompt", json!({"prompt": []})),
        ("prompt", json!({"prompt": [-1]})),
        ("prompt", json!({"prompt": 5})),
        ("prompt", json!({"prompt": vec![1; CONTEXT]})),
        ("prompt", json!({"prompt": vec!["a"; 2049]})),
        ("prompt[1]", json!({"prompt": [[1], [VOCAB]]})),
        ("max_tokens", json!({"max_tokens": CONTEXT - 1, "stream": true})),
        ("max_tokens", json!({"max_tokens": -1})),
        ("temperature", json!({"temperature": "hot".repeat(1000)})),
        ("temperature", json!({"temperature": 1e300})),
        ("top_k", json!({"top_k": 0})),
        ("seed", json!({"seed": 1.5})),
        ("logprobs", json!({"logprobs": 33})),
        ("n", json!({"n": 0})),
        ("n", json!({"n": 129})),
        ("n", json!({"n": 128, "prompt": vec!["a"; 17]})),
        ("n", json!({"n": 128, "prompt": ["a", "b"], "stop": vec!["s".repeat(1024); 64]})),
        ("stop", json!({"stop": vec!["s"; 65]})),
        ("stop", json!({"stop": "s".repeat(1025)})),
        ("stop[1]", json!({"stop": ["s", ""]})),
        ("stop_token_ids", json!({"stop_token_ids": [VOCAB]})),
        ("stream_options.include_usage", json!({"stream_options": {"include_usage": 1}})),
        ("suffix", json!({"suffix": "end"})),
        ("best_of", json!({"best_of": 2})),
        ("logit_bias", json!({"logit_bias": {"one": 5}})),
        ("logit_bias", json!({"logit_bias": {"1": 101}})),
        ("min_tokens", json!({"min_tokens": 17})),
        ("stop_regex", json!({"stop_regex": "(a"})),
        ("stop_regex", json!({"stop_regex": "a{1000}{1000}"})),
    ];
    assert_refused(&Server::new(), COMPLETIONS, json!({"prompt": "a"}), &cases);
}

#[test]
fn bad_chats_are_refused_by_field() {
    let image = json!([{"type": "image_url", "image_url": {"url": "data:"}}]);
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        ("messages", json!({"messages": []})),
        ("messages", json!({"messages": [{"role": "cat"}]})),
        ("messages", json!({"messages": [{"role": "user", "content": "x".repeat(CONTEXT)}]})),
        ("messages[0].role", json!({"messages": [{"content": "hi"}]})),
        ("messages[0].content", json!({"messages": [{"role": "user", "content": 1}]})),
        ("messages[0].content[0]", json!({"messages": [{"role": "user", "content": image}]})),
        ("max_completion_tokens", json!({"max_completion_tokens": u64::MAX})),
        ("top_logprobs", json!({"top_logprobs": 1})),
        ("chat_template_kwargs", json!({"chat_template_kwargs": {"deep": deep}})),
        ("tools[0].function", json!({"tools": [{"type": "function"}]})),
        ("tool_choice", json!({"tool_choice": "required"})),
        ("response_format.type", json!({"response_format": {"type": "yaml"}})),
    ];
    assert_refused(&Server::new(), CHAT, chat(json!({})), &cases);
    let untemplated = Server::of(&Model::byte_level().file("tokenizer_config.json", "{}"));
    assert_refused(&untemplated, CHAT, chat(json!({})), &[("messages", json!({}))]);
}

#[test]
fn too_many_values_are_refused_but_commas_in_a_string_are_none() {
    let (mut server, many) = (Server::new(), vec![0; 1 << 18]);
    let messages = |note: Value| json!({"messages": [{"role": "\\", "note": note}]});
    let cases = [
        ("messages", messages(json!(many))),
        ("chat_template_kwargs", json!({"chat_template_kwargs": {"many": many}})),
        ("tools", json!({"tools": [{"function": {"name": "f", "parameters": {"enum": many}}}]})),
    ];
    assert_refused(&server, CHAT, chat(json!({})), &cases);
    let (_, reply) = server.exchange(CHAT, messages(format!("\"{many:?}").into()), &[97]);
    assert_eq!(reply["choices"][0]["message"]["content"], "a");
}

#[test]
fn bad_native_calls_are_refused_by_field() {
    let params = |params: Value| json!({"sampling_params": params});
    let cases = [
        ("text", json!({"text": null})),
        ("text", json!({"input_ids": [1]})),
        ("input_ids", json!({"text": null, "input_ids": []})),
        ("sampling_params", params(json!([]))),
        ("sampling_params.max_tokens", params(json!({"max_tokens": 5}))),
        ("sampling_params.max_new_tokens", params(json!({"max_new_tokens": CONTEXT}))),
        ("sampling_params.regex", params(json!({"regex": "a("}))),
        ("logprob_start_len", json!({"return_logprob": true, "logprob_start_len": 3})),
        ("top_logprobs_num", json!({"return_logprob": true, "top_logprobs_num": 33})),
        ("rid", json!({"rid": "r".repeat(1025)})),
        ("image_data", json!({"image_data": "cat.png"})),
        ("lora_path", json!({"lora_path": [null, "adapter"]})),
    ];
    assert_refused(&Server::new(), "/generate", json!({"text": "a"}), &cases);
}

#[test]
fn a_token_that_only_the_tokenizer_has_is_refused() {
    let server = Server::new();
    server.inbox.state.send_replace(State::Serving(Limits { vocab: 258, context: CONTEXT }));
    assert_refused(&server, COMPLETIONS, json!({}), &[("prompt", json!({"prompt": " a"}))]);
}

#[test]
fn neutral_values_of_unsupported_fields_are_accepted() {
    let neutral = json!({
        "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logit_bias": {},
        "min_tokens": 0, "lora_path": null, "user": "anyone",
    });
    let (_, reply) = Server::new().exchange(CHAT, chat(neutral), &[97]);
    assert_eq!(reply["choices"][0]["message"]["content"], "a");
    let nulls = json!({"text": ["q"], "lora_path": [null], "image_data": [null], "audio_data": []});
    assert_eq!(Server::new().exchange("/generate", nulls, &[97]).1[0]["text"], "a");
}

#[test]
fn each_kind_of_error_has_its_status() {
    let server = Server::new();
    let valid = || json!({"prompt": "a"}).to_string();
    let mut replies = vec![
        (400, server.post(COMPLETIONS, "{").reply()),
        (400, server.post(COMPLETIONS, "[]").reply()),
        (400, server.post_as("text/plain", COMPLETIONS, valid()).reply()),
        (413, server.post(COMPLETIONS, " ".repeat((16 << 20) + 1)).reply()),
        (404, server.get("/nowhere").reply()),
        (405, server.get(COMPLETIONS).reply()),
    ];
    assert_eq!(server.get("/health").reply().0, 200);
    server.inbox.state.send_replace(State::Unavailable("the model is not ready"));
    replies.push((503, server.get("/health").reply()));
    replies.push((503, server.post(COMPLETIONS, valid()).reply()));
    assert_eq!(server.get("/live").reply().0, 200);
    for (expected, (status, reply)) in replies {
        assert_eq!((status, &reply["error"]["code"]), (expected, &json!(expected)));
    }
}

#[test]
fn a_broken_file_stops_loading_with_one_line_that_names_it() {
    for (file, content, named) in [
        ("tokenizer.json", "{\"model\":", "tokenizer.json"),
        ("generation_config.json", "{\"eos_token_id\": \"x\"}", "generation_config.json"),
        ("chat_template.jinja", "{% if %}", "chat template"),
    ] {
        let error = Model::byte_level().file(file, content).load().err().unwrap();
        let line = format!("{error:#}");
        assert!(line.contains(named) && !line.contains('\n'), "{line}");
    }
}
