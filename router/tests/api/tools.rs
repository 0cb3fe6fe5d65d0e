//! Tools on their way into the prompt, and calls on their way out.

use lockstep_common::ids::Token;
use lockstep_router::request::Finish;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::model::{EOS, Model, bytes};
use crate::openai::{CHAT, chat};
use crate::refusals::assert_refused;
use crate::server::{Server, with};
use crate::structure::assert_language;
use crate::templates::{HEADERS, MARKERS, THINKING, prompt, templated};

const SPECIAL: [&str; 8] = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];

/// A chat that offers `get`, which takes an integer `n`, and `get_all`, which takes nothing.
pub fn with_tools(more: Value) -> Value {
    let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let tools = json!([
        {"type": "function", "function": {"name": "get", "parameters": parameters}},
        {"type": "function", "function": {"name": "get_all"}},
    ]);
    with(chat(json!({"tools": tools})), more)
}

/// A call as each family's template writes it.
pub fn spell(parser: &str, calls: &[(&str, &str)]) -> String {
    let each = |spell: fn(&str, &str) -> String, between| {
        calls.iter().map(|(name, it)| spell(name, it)).collect::<Vec<_>>().join(between)
    };
    let marked = match parser {
        "qwen25" => {
            return each(
                |name, it| {
                    format!(
                        "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {it}}}\n</tool_call>"
                    )
                },
                "\n",
            );
        }
        "llama3" => {
            return each(
                |name, it| format!("{{\"name\": \"{name}\", \"parameters\": {it}}}"),
                "; ",
            );
        }
        "deepseekv3" => each(
            |name, it| format!("function<｜tool▁sep｜>{name}\n```json\n{it}\n```"),
            "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>",
        ),
        _ => each(
            |name, it| format!("{name}<｜tool▁sep｜>{it}"),
            "<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
        ),
    };
    format!(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{marked}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )
}

pub const PARSERS: [&str; 4] = ["qwen25", "llama3", "deepseekv3", "deepseekv31"];

/// A message's reasoning, content and calls, and why it ended.
pub fn summary(choice: &Value) -> Value {
    let message = &choice["message"];
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls = calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]]));
    let [reasoning, content] =
        ["reasoning_content", "content"].map(|key| message[key].as_str().unwrap_or_default());
    json!([reasoning, content, calls.collect::<Value>(), choice["finish_reason"]])
}

/// Joins a stream's chunks into one choice, as OpenAI's client does.
pub fn join(chunks: &[Value]) -> Value {
    fn add(whole: &mut Value, part: &Value) {
        match (&mut *whole, part) {
            (Value::String(whole), Value::String(part)) => whole.push_str(part),
            (_, Value::Object(part)) => part.iter().for_each(|(key, it)| add(&mut whole[key], it)),
            (Value::Array(calls), Value::Array(parts)) => {
                for part in parts {
                    let index = part["index"].as_u64().unwrap() as usize;
                    calls.resize(calls.len().max(index + 1), Value::Null);
                    add(&mut calls[index], part);
                }
            }
            (_, Value::Null) => {}
            _ => *whole = part.clone(),
        }
    }
    let mut whole = Value::Null;
    chunks.iter().for_each(|chunk| add(&mut whole, &chunk["choices"][0]));
    whole["message"] = whole["delta"].take();
    whole
}

fn answer(server: &mut Server, body: Value, tokens: &[Token]) -> Value {
    summary(&server.exchange(CHAT, body, &[tokens, &[EOS]].concat()).1["choices"][0])
}

#[test]
fn every_format_is_parsed_whether_or_not_its_markers_are_special() {
    let calls = [("get", r#"{"n": {"s": "}\"</b>\\"}}"#), ("get_all", "{}")];
    for model in [Model::byte_level(), Model::byte_level().with_markers(&SPECIAL)] {
        let vocabulary = model.load().unwrap().vocabulary;
        for parser in PARSERS {
            let mut server = Server::roomy(&model, &format!("--tool-call-parser {parser}"));
            let lead = if parser == "llama3" { "See. <|python_tag|>" } else { "See.\n" };
            let text = format!("{lead}{}\n", spell(parser, &calls));
            let tokens = vocabulary.encode(&text, false).unwrap();
            let all = answer(&mut server, with_tools(json!({})), &tokens);
            assert_eq!(all, json!(["", "See.", calls, "tool_calls"]), "{parser}");
            let one =
                answer(&mut server, with_tools(json!({"parallel_tool_calls": false})), &tokens);
            assert_eq!(one, json!(["", "See.", calls[..1], "tool_calls"]), "{parser}");
        }
    }
}

#[test]
fn the_format_is_the_one_that_the_template_writes() {
    let first_deepseek = MARKERS
        .replace("turn['tool_calls'] is not none", "turn['content'] is none")
        .replace("'[says]' + turn['content'] + '<", "'<");
    let later_deepseek = MARKERS
        .replace(
            "call['type'] + '<｜tool▁sep｜>' + call['function']['name']",
            "call['function']['name']",
        )
        .replace(r"\n```json\n", "<｜tool▁sep｜>")
        .replace(r"\n```", "");
    for (template, parser) in [
        (THINKING, "qwen25"),
        (HEADERS, "llama3"),
        (MARKERS, "deepseekv3"),
        (&first_deepseek, "deepseekv3"),
        (&later_deepseek, "deepseekv31"),
    ] {
        let (model, call) = (templated(template), spell(parser, &[("get", r#"{"n": 1}"#)]));
        let mut server = Server::roomy(&model, "--reasoning-parser none");
        let parsed = answer(&mut server, with_tools(json!({})), &bytes(&call));
        assert_eq!(parsed, json!(["", "", [["get", r#"{"n": 1}"#]], "tool_calls"]), "{parser}");
        assert!(prompt(&model, "", with_tools(history())).contains(&call), "{parser}");
    }
}

fn history() -> Value {
    let call = json!({"id": "1", "function": {"name": "get", "arguments": r#"{"n": 1}"#}});
    json!({"messages": [
        {"role": "user", "content": "hi", "tool_calls": []},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "content": "one", "tool_call_id": "1"},
        {"role": "tool", "content": "two", "tool_call_id": "1"},
    ]})
}

#[test]
fn a_template_that_knows_no_tools_gets_them_as_text() {
    let expected = r#"<s>system:You can call these functions, which are described in JSON:
{"name": "get", "parameters": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}}
{"name": "get_all"}

To call one, write:
<tool_call>
{"name": "FUNCTION_NAME", "arguments": {"ARGUMENT": VALUE}}
</tool_call>;user:hi;assistant:<tool_call>
{"name": "get", "arguments": {"n": 1}}
</tool_call>;user:<tool_response>
one
</tool_response>
<tool_response>
two
</tool_response>;"#;
    let model = Model::byte_level();
    assert_eq!(prompt(&model, "", with_tools(history())), expected);
    assert_eq!(prompt(&model, "", with_tools(json!({"tool_choice": "none"}))), "<s>user:hi;");

    let server = Server::roomy(&templated("{{ messages[-1].content }}"), "");
    assert_refused(&server, CHAT, with_tools(json!({})), &[("messages", json!({}))]);
}

#[test]
fn calls_that_stray_from_the_format_are_still_calls() {
    let mut server = Server::roomy(&Model::byte_level(), "");
    for (call, arguments) in [
        (r#"{"name":"get","arguments":{"n":1}"#, r#"{"n":1}"#),
        (r#"{"arguments": {"n": 1}, "name": "get"}"#, r#"{"n": 1}"#),
        (r#"{"type": "function", "name": "get", "parameters": {}}"#, "{}"),
        (r#"{"name": "get", "arguments": "{\"n\": 1}"}"#, r#"{"n": 1}"#),
        (r#"{"name": "get"}"#, "{}"),
    ] {
        let text = format!("Use <tool_call> <tool_call>{call}</tool_call> Done.");
        let parsed = answer(&mut server, with_tools(json!({})), &bytes(&text));
        assert_eq!(
            parsed,
            json!(["", "Use <tool_call> Done.", [["get", arguments]], "tool_calls"])
        );
    }
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    for parser in PARSERS {
        let mut server =
            Server::roomy(&Model::byte_level(), &format!("--tool-call-parser {parser}"));
        let call = spell(parser, &[("get", "{}")]);
        let mut texts = vec![
            spell(parser, &[("put", "{}")]),
            spell(parser, &[("get", "[1]")]),
            call[..call.find("get").unwrap() + 2].into(),
            " {\"name\": \"Ada\", \"age\": 36} \n".into(),
            format!("Such as {}", spell("llama3", &[("get", "{}")])),
        ];
        texts.push(texts.concat());
        for text in texts {
            let parsed = answer(&mut server, with_tools(json!({})), &bytes(&text));
            assert_eq!(parsed, json!(["", text, [], "stop"]), "{parser}");
        }
        let unasked =
            answer(&mut server, with_tools(json!({"tool_choice": "none"})), &bytes(&call));
        assert_eq!(unasked, json!(["", call, [], "stop"]));
    }
}

#[test]
fn arguments_stream_as_they_come_and_only_the_first_part_names_the_call() {
    let mut server = Server::roomy(&Model::byte_level(), "");
    let call = server.post(CHAT, with_tools(json!({"stream": true})));
    let running = server.submitted();
    running.send(&bytes("<tool_call>{\"name\": \"get\", \"arguments\": {\"n\""), None);
    let mut choices = call.events().map(|mut event| event["choices"][0].take()).skip(1);
    let first = choices.next().unwrap()["delta"].take();
    let id = first["tool_calls"][0]["id"].as_str().unwrap();
    assert!(id.starts_with("call_") && id.len() == 29, "{id}");
    let part = |id: Value, name: Value, arguments| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"tool_calls": [{"index": 0, "id": id, "type": "function", "function": function}]})
    };
    assert_eq!(first, part(json!(id), json!("get"), "{\"n\""));
    running.send(&bytes(": 1"), Some(Finish::Length));
    assert_eq!(choices.next().unwrap()["delta"], part(Value::Null, Value::Null, ": 1"));
    assert_eq!(choices.next().unwrap()["finish_reason"], "length");
}

#[test]
fn output_cut_anywhere_gives_the_same_text_stop_reasoning_and_calls() {
    let model = templated(THINKING);
    for (seed, parser) in (0..12).zip(PARSERS.into_iter().cycle()) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut server = Server::roomy(&model, &format!("--tool-call-parser {parser}"));
        let call = spell(parser, &[("get", "{\"é\": \"}\"}")]);
        let near_miss = &call[..call.find("get").unwrap()];
        let pieces = [&call, &call, near_miss, "é€ ", "\n", "</thi", "ST", "STOP"];
        let answer: String = pieces.choose_multiple(rng, 3).copied().collect();
        let opening =
            ["", "<thin", "<think>\né</think>\n", "\n<think></th</think>"].choose(rng).unwrap();
        let tokens = [bytes(opening), bytes(&answer), vec![EOS]].concat();
        let body = with_tools(json!({
            "stop": "STOP", "parallel_tool_calls": rng.random_bool(0.7),
            "separate_reasoning": rng.random_bool(0.7), "stream_reasoning": rng.random::<bool>(),
        }));
        let (_, whole) = server.exchange(CHAT, body.clone(), &tokens);
        let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
        for cut in 1..tokens.len() {
            let call = server.post(CHAT, with(body.clone(), streamed.clone()));
            let running = server.submitted();
            running.send(&tokens[..cut], None);
            let events = call.events();
            running.send(&tokens[cut..], Some(Finish::Stop(EOS)));
            let events: Vec<_> = events.collect();
            let [chunks @ .., usage, _done] = &events[..] else { panic!("{events:?}") };
            let facts = |choice, reply: &Value| {
                json!([summary(choice), choice["matched_stop"], reply["usage"]])
            };
            let joined = join(chunks);
            assert_eq!(
                facts(&joined, usage),
                facts(&whole["choices"][0], &whole),
                "seed {seed}, cut {cut}"
            );
        }
    }
}

#[test]
fn grammars_hold_calls_to_the_format_and_the_schemas() {
    let (one, all, wrong) = (("get", r#"{"n": 1}"#), ("get_all", "{}"), ("get", r#"{"n": "1"}"#));
    let named = json!({"type": "function", "function": {"name": "get"}});
    let mut strict = with_tools(json!({}));
    strict["tools"][0]["function"]["strict"] = json!(true);
    let answer =
        json!({"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"});
    for model in [Model::byte_level(), Model::byte_level().with_markers(&SPECIAL)] {
        for parser in PARSERS {
            let mut server = Server::roomy(&model, &format!("--tool-call-parser {parser}"));
            let mut check = |body, good: &[&str], bad: &[&str]| {
                assert_language(&model, &server.exchange(CHAT, body, &[EOS]).0, good, bad);
            };
            let [one, all, wrong, extra, both] =
                [&[one][..], &[all], &[wrong], &[("get_all", one.1)], &[one, all]]
                    .map(|calls| spell(parser, calls));
            // Llama's templates take one call to a message.
            let (several, led) = match parser {
                "llama3" => (&one, format!("<|python_tag|>{one}")),
                _ => (&both, format!("See. {one}")),
            };
            let required = json!({"tool_choice": "required"});
            check(
                with_tools(required.clone()),
                &[&one, &all, several],
                &["", "Hi", &wrong, &extra],
            );
            check(
                with_tools(with(required, json!({"parallel_tool_calls": false}))),
                &[&one],
                &[&both],
            );
            check(with_tools(json!({"tool_choice": named})), &[&one], &[&all, &both, &wrong]);
            check(strict.clone(), &["Hi <b>", &one, &led, &extra], &[&wrong]);
            let good = [r#"{"name": "Ada"}"#, r#"{"name": "get"}"#, &one, &wrong];
            check(with_tools(json!({"json_schema": answer})), &good, &["Hi", "{}"]);
        }
    }
}

#[test]
fn bad_tools_are_refused_by_field() {
    let function = |function: Value| json!({"type": "function", "function": function});
    let f = function(json!({"name": "f"}));
    let unsatisfiable = function(
        json!({"name": "f", "parameters": {"required": ["a"], "properties": {"a": false}}}),
    );
    let cases = [
        ("tools", json!({"tools": f})),
        ("tools[1]", json!({"tools": [f, f]})),
        ("tools[0].type", json!({"tools": [{"type": "web_search"}]})),
        ("tools[0].function.name", json!({"tools": [function(json!({"name": "a\"b"}))]})),
        ("tools", json!({"tools": [unsatisfiable], "tool_choice": "required"})),
        ("tool_choice", json!({"tool_choice": "any"})),
        ("tool_choice", json!({"tool_choice": f})),
        ("tool_choice", json!({"tool_choice": "required", "regex": "a"})),
        (
            "messages[0].tool_calls[0].function",
            json!({"messages": [{"role": "a", "tool_calls": [{}]}]}),
        ),
        (
            "continue_final_message",
            json!({"continue_final_message": true, "add_generation_prompt": true}),
        ),
    ];
    let model = Model::byte_level();
    assert_refused(&Server::roomy(&model, ""), CHAT, with_tools(json!({})), &cases);
}
