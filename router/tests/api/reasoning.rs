//! Reasoning on its way out, and what the ranks are told of it.

use lockstep_common::steering::Thinking;
use lockstep_router::request::Finish;
use serde_json::{Value, json};

use crate::model::{EOS, MARKER, Model, bytes};
use crate::openai::{CHAT, chat};
use crate::server::Server;
use crate::templates::{MARKERS, THINKING, templated};
use crate::tools::{spell, summary, with_tools};

/// The reasoning, the content and the count of reasoning tokens, at a token for each byte.
fn split(server: &mut Server, fields: Value, output: &str) -> Value {
    let (_, reply) = server.exchange(CHAT, chat(fields), &bytes(output));
    let (message, usage) = (&reply["choices"][0]["message"], &reply["usage"]);
    assert_eq!(usage["reasoning_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]);
    json!([message["reasoning_content"], message["content"], usage["reasoning_tokens"]])
}

#[test]
fn a_model_may_open_its_own_reasoning_but_only_at_the_start() {
    let server = &mut Server::roomy(&templated(THINKING), "");
    for (output, expected) in [
        ("\n<think>\na<b\n</think>\n\n c</think>", json!(["a<b\n", " c</think>", 21])),
        ("<think>cut</thi", json!(["cut</thi", "", 15])),
        (" <thing> <think>a</think>", json!([null, " <thing> <think>a</think>", null])),
        ("<thi", json!([null, "<thi", null])),
    ] {
        assert_eq!(split(server, json!({}), output), expected);
        let kept = split(server, json!({"separate_reasoning": false}), output);
        assert_eq!(kept, json!([null, output, expected[2]]));
    }
    let off = json!({"chat_template_kwargs": {"enable_thinking": false}});
    assert_eq!(split(server, off, "<think>a"), json!([null, "<think>a", null]));
}

#[test]
fn the_prompt_or_the_flag_may_have_opened_it() {
    let plain = Model::byte_level();
    for (model, flags) in [(&templated(MARKERS), ""), (&plain, "--reasoning-parser deepseek-r1")] {
        let server = &mut Server::roomy(model, flags);
        assert_eq!(split(server, json!({}), "a</think>b"), json!(["a", "b", 9]));
        assert_eq!(split(server, json!({}), "<think>a</think>b"), json!(["a", "b", 16]));
    }
    let unknown = split(&mut Server::new(), json!({}), "<think>a</think>b");
    assert_eq!(unknown, json!([null, "<think>a</think>b", null]));
}

#[test]
fn a_continued_message_is_as_its_text_left_it() {
    let server = &mut Server::roomy(&Model::byte_level(), "--reasoning-parser deepseek-r1");
    for (begun, expected) in [
        ("<think>Well,", json!(["a", "b", 9])),
        ("<think>Well.</think>So", json!([null, "a</think>b", null])),
    ] {
        let messages = json!([{"role": "assistant", "content": begun}]);
        let fields = json!({"messages": messages, "continue_final_message": true});
        assert_eq!(split(server, fields, "a</think>b"), expected);
    }
}

#[test]
fn special_markers_are_seen_and_a_call_inside_reasoning_is_not_made() {
    let model = templated(THINKING).with_markers(&["<think>", "</think>"]);
    let [thought, made] = ["get", "get_all"].map(|name| spell("qwen25", &[(name, "{}")]));
    let tokens = [vec![MARKER], bytes(&thought), vec![MARKER + 1], bytes(&made), vec![EOS]];
    let (_, reply) =
        Server::roomy(&model, "").exchange(CHAT, with_tools(json!({})), &tokens.concat());
    let choice = &reply["choices"][0];
    assert_eq!(summary(choice), json!([thought, "", [["get_all", "{}"]], "tool_calls"]));
    assert_eq!(choice["message"].get("content"), Some(&Value::Null));
}

#[test]
fn reasoning_is_streamed_unless_it_is_to_come_whole() {
    let mut server = Server::roomy(&templated(MARKERS), "");
    for (stream_reasoning, parts) in [(true, &["a", "b"][..]), (false, &["ab"])] {
        let call =
            server.post(CHAT, chat(json!({"stream": true, "stream_reasoning": stream_reasoning})));
        let running = server.submitted();
        running.send(&bytes("a"), None);
        let events = call.events();
        running.send(&bytes("b</think>c"), Some(Finish::Length));
        let deltas = events.skip(1).map(|event| event["choices"][0]["delta"].clone());
        let reasoning = parts.iter().map(|part| json!({"reasoning_content": part}));
        let expected = reasoning.chain([json!({"content": "c"}), json!({}), Value::Null]);
        assert_eq!(deltas.collect::<Value>(), expected.collect::<Value>());
    }
}

#[test]
fn ranks_follow_the_reasoning_only_for_a_grammar_or_a_budget() {
    let model = templated(THINKING).with_markers(&["<think>", "</think>"]);
    let mut server = Server::roomy(&model, "");
    let thinking =
        |start: &[_], budget| Some(Thinking { start: start.into(), end: vec![MARKER + 1], budget });
    let native = |text| json!({"text": text, "sampling_params": {"regex": "a"}});
    let off = json!({"enable_thinking": false});
    for (path, body, expected) in [
        (CHAT, chat(json!({})), None),
        (CHAT, chat(json!({"regex": "a"})), thinking(&[MARKER], None)),
        (CHAT, chat(json!({"thinking_token_budget": 3})), thinking(&[MARKER], Some(3))),
        (CHAT, chat(json!({"regex": "a", "chat_template_kwargs": off})), None),
        ("/generate", native("So"), None),
        ("/generate", native("So <think>\n"), thinking(&[], None)),
    ] {
        assert_eq!(server.exchange(path, body, &[EOS]).0.steering.thinking, expected);
    }
    let (_, reply) = server.exchange("/generate", native("<think>"), &[98, MARKER + 1, 97]);
    assert_eq!(
        json!([reply["text"], reply["meta_info"]["reasoning_tokens"]]),
        json!(["b</think>a", 2])
    );
}
