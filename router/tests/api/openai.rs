use lockstep_common::sampling::derive_seed;
use serde_json::{Value, json};

use crate::model::{BOS, EOS, Model, WORD, bytes};
use crate::server::{CONTEXT, Server, with};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

pub fn chat(more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "hi"}]}), more)
}

#[test]
fn choices_are_numbered_by_prompt_then_sample_and_prompts_count_once() {
    let mut server = Server::new();
    let body = json!({"model": "any", "prompt": ["a", "bc"], "n": 2, "seed": 7, "best_of": 1});
    let call = server.post(COMPLETIONS, body);
    for (sample, text) in [(0, "w"), (1, "x"), (0, "y"), (1, "z")] {
        let running = server.submitted();
        assert_eq!(running.request.sampling.seed, derive_seed(7, sample));
        assert_eq!(running.request.max_new_tokens, 16);
        running.answer(&bytes(text));
    }
    let reply = call.ok();
    assert_eq!((&reply["object"], &reply["model"]), (&json!("text_completion"), &json!("any")));
    let choice = json!({
        "index": 2, "text": "y", "logprobs": null, "finish_reason": "length", "matched_stop": null,
    });
    assert_eq!(reply["choices"][2], choice);
    assert_eq!(
        reply["usage"],
        json!({"prompt_tokens": 5, "completion_tokens": 4, "total_tokens": 9})
    );
}

#[test]
fn echo_scores_the_prompt_and_keeps_an_entry_for_eos() {
    let body = json!({"prompt": [[97, WORD]], "echo": true, "logprobs": 1, "max_tokens": 1});
    let (_, reply) = Server::new().exchange(COMPLETIONS, body, &[EOS]);
    let logprobs = json!({
        "tokens": ["a", " a", "</s>"],
        "token_logprobs": [null, -258.0, -257.0],
        "top_logprobs": [null, {" a": -258.0}, {"</s>": -257.0}],
        "text_offset": [0, 1, 3],
    });
    assert_eq!(reply["choices"][0]["text"], "a a");
    assert_eq!(reply["choices"][0]["logprobs"], logprobs);
}

#[test]
fn echo_gives_a_text_back_as_it_was_written() {
    let body = json!({"prompt": "é</s>", "echo": true, "logprobs": 2});
    let (_, reply) = Server::new().exchange(COMPLETIONS, body, &bytes("xy"));
    let choice = &reply["choices"][0];
    assert_eq!(choice["text"], "é</s>xy");
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 0, 1, 5, 6]));
    assert_eq!(choice["logprobs"]["top_logprobs"][1], json!({"\u{fffd}": -195.0}));
}

#[test]
fn chat_has_one_bos_and_takes_content_in_every_form() {
    let parts = json!([{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]);
    let messages = json!([{"role": "u", "content": parts}, {"role": "b", "content": null}]);
    let (request, reply) = Server::new().exchange(CHAT, json!({"messages": messages}), &[97, EOS]);
    assert_eq!(request.prompt, [vec![BOS], bytes("u:x\ny;b:;")].concat());
    assert_eq!(request.max_new_tokens, CONTEXT - request.prompt.len());
    let choice = json!({
        "index": 0, "message": {"role": "assistant", "content": "a"}, "logprobs": null,
        "finish_reason": "stop", "matched_stop": EOS,
    });
    assert_eq!((&reply["choices"], &reply["model"]), (&json!([choice]), &json!("tiny")));
}

#[test]
fn either_length_field_is_a_limit_and_the_newer_one_wins() {
    let mut server = Server::new();
    for (fields, limit) in [
        (json!({"max_tokens": 3, "max_completion_tokens": null}), 3),
        (json!({"max_completion_tokens": 4}), 4),
        (json!({"max_tokens": 3, "max_completion_tokens": 4}), 4),
    ] {
        let body = with(chat(json!({"prompt": "a"})), fields);
        for path in [CHAT, COMPLETIONS] {
            assert_eq!(server.exchange(path, body.clone(), &[1]).0.max_new_tokens, limit);
        }
    }
}

#[test]
fn only_chat_takes_its_defaults_from_the_model() {
    let defaults = json!({"temperature": 0.6, "top_k": 20, "top_p": 0.8});
    let mut server = Server::of(&Model::byte_level().file("generation_config.json", defaults));
    let mut sampling = |path| {
        let body = chat(json!({"prompt": "a", "top_p": 0.5, "temperature": null}));
        let sampling = server.exchange(path, body, &[1]).0.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p)
    };
    assert_eq!([sampling(CHAT), sampling(COMPLETIONS)], [(0.6, 20, 0.5), (1.0, 0, 0.5)]);
}

#[test]
fn chat_logprobs_hold_true_bytes() {
    let body = chat(json!({"logprobs": true, "top_logprobs": 1}));
    let (_, reply) = Server::new().exchange(CHAT, body, &[WORD + 1, WORD + 2]);
    let choice = &reply["choices"][0];
    assert_eq!(choice["message"]["content"], "€x");
    let entry = json!({"token": "\u{fffd}x", "logprob": -260.0, "bytes": [0xac, b'x']});
    let expected = with(entry.clone(), json!({"top_logprobs": [entry]}));
    assert_eq!(choice["logprobs"]["content"][1], expected);
}

#[test]
fn a_chat_stream_is_role_content_finish_and_usage_if_asked() {
    let mut server = Server::new();
    for include_usage in [false, true] {
        let options = json!({"stream": true, "stream_options": {"include_usage": include_usage}});
        let call = server.post(CHAT, chat(options));
        server.submitted().answer(&[111, 107, EOS]);
        let mut events: Vec<_> = call.events().collect();
        assert_eq!(events.pop().unwrap(), "[DONE]");
        if include_usage {
            let last = events.pop().unwrap();
            let usage = json!({"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12});
            assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &usage));
        }
        let steps = events.iter().map(|event| {
            assert_eq!(event["object"], "chat.completion.chunk");
            json!([event["choices"][0]["delta"], event["choices"][0]["finish_reason"]])
        });
        let role = json!({"role": "assistant", "content": ""});
        let expected = json!([[role, null], [{"content": "ok"}, null], [{}, "stop"]]);
        assert_eq!(steps.collect::<Value>(), expected);
    }
}

#[test]
fn the_model_is_listed_with_its_context() {
    let list = Server::new().get("/v1/models").ok();
    assert_eq!(
        json!([list["data"][0]["id"], list["data"][0]["max_model_len"]]),
        json!(["tiny", CONTEXT])
    );
}
