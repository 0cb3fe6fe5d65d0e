//! No request generates more than it, or the context, allows.

use std::thread;

use lockstep_tests::client::{Client, greedy};
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::weights::prompt;
use serde_json::{Value, json};

/// The usage of a request that nothing but a limit can stop.
fn usage(server: &Client, path: &str, mut request: Value) -> Value {
    request["model"] = "any".into();
    request["ignore_eos"] = true.into();
    let reply = server.post(path, &request);
    assert_eq!(reply["choices"][0]["finish_reason"], "length", "{request}");
    reply["usage"].clone()
}

fn chat_usage(server: &Client, mut request: Value) -> Value {
    request["messages"] = json!([{"role": "user", "content": "Go on for ever."}]);
    usage(server, "/v1/chat/completions", request)
}

fn assert_context_is(context: usize, server: &Client) {
    assert_eq!(server.get("/v1/models")["data"][0]["max_model_len"], context);
    assert_eq!(chat_usage(server, json!({}))["total_tokens"], context);

    let ids = prompt("long", context - 10);
    assert_eq!(server.generate(&greedy(&ids, 10)).output_ids.len(), 10);
    server.assert_rejects("/generate", &greedy(&ids, 11), &context.to_string());
    let too_long = greedy(&prompt("longer", context + 1), 0);
    server.assert_rejects("/generate", &too_long, &context.to_string());

    let mut unlimited = greedy(&ids, 0);
    unlimited["sampling_params"]["max_new_tokens"] = Value::Null;
    assert_eq!(server.generate(&unlimited).output_ids.len(), 10);
}

#[test]
fn output_ends_at_the_requested_length() {
    let model = Fixture::named("llama3").write();
    let server = Launch::new(model.path()).serve("");
    for length in [0, 1, 2, 17] {
        let reply = server.generate(&greedy(&prompt("short", 5), length));
        assert_eq!((reply.output_ids.len(), reply.meta_info.completion_tokens), (length, length));
        assert_eq!(reply.meta_info.finish_reason, json!({"type": "length", "length": length}));
    }
    for (request, length) in [
        (json!({"max_tokens": 3}), 3),
        (json!({"max_completion_tokens": 5}), 5),
        (json!({"max_tokens": 9, "max_completion_tokens": 4}), 4),
    ] {
        assert_eq!(chat_usage(&server, request)["completion_tokens"], length);
    }
    for (request, length) in
        [(json!({"prompt": "Go"}), 16), (json!({"prompt": "Go", "max_tokens": 7}), 7)]
    {
        assert_eq!(usage(&server, "/v1/completions", request)["completion_tokens"], length);
    }
}

#[test]
fn the_context_is_the_models() {
    let mut fixture = Fixture::named("qwen3");
    fixture.config["max_position_embeddings"] = 150.into();
    assert_context_is(150, &Launch::new(fixture.write().path()).serve(""));
}

#[test]
fn a_flag_lowers_the_context() {
    let model = Fixture::named("llama3").write();
    assert_context_is(101, &Launch::new(model.path()).serve("--context-length 101"));
}

#[test]
fn a_small_pool_lowers_the_context() {
    let model = Fixture::named("llama3").write();
    let server = Launch::new(model.path()).serve("--max-total-tokens 128");
    assert_context_is(128, &server);
    server.processes[0].wait_to_log("the context is lowered from 1024");
}

/// A chain that has hung SGLang: limits that were ignored, a pool that ran out, and a resumption.
#[test]
fn a_crowd_in_a_tiny_pool_all_finish_and_the_watchdog_stays_silent() {
    const POOL: usize = 384;
    let model = Fixture::named("llama3").write();
    let flags = format!("--tp 2 --max-total-tokens {POOL} --chunked-prefill-size 32");
    let server = &Launch::on_cpu(model.path()).serve_nodes(2, &(flags + " --watchdog-timeout 20"));
    thread::scope(|scope| {
        for client in 0..64 {
            scope.spawn(move || match client {
                0 | 32 => assert_eq!(chat_usage(server, json!({}))["total_tokens"], POOL),
                _ => {
                    let usage = chat_usage(server, json!({"max_completion_tokens": 20 + client}));
                    assert_eq!(usage["completion_tokens"], 20 + client);
                }
            });
        }
    });
    let log = server.processes[0].output();
    assert!(!log.contains("watchdog") && !log.contains("recovering"));
}

#[test]
fn requests_beyond_the_running_limit_wait_their_turn() {
    let fixture = Fixture::named("llama3");
    fixture.assert_parity(&Launch::new(fixture.write().path()).serve("--max-running-requests 2"));
}
