//! A bad request gets a 400 that says why, and no other request notices.

use std::thread;

use lockstep_tests::client::{Client, greedy, scoring};
use lockstep_tests::cluster::{Launch, on_gpu};
use lockstep_tests::damage::overwrite_embedding;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::weights::prompt;
use serde_json::{Value, json};

fn send_bad_requests(server: &Client) {
    for path in ["/generate", "/v1/completions", "/v1/chat/completions"] {
        for body in ["", "{", "[]", "{}", &"[".repeat(10_000)] {
            assert_eq!(server.send(path, body).0, 400, "{path} with {body:.20}");
        }
    }
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    for (path, body) in [
        ("/generate", format!(r#"{{"input_ids": {deep}}}"#)),
        ("/v1/completions", format!(r#"{{"prompt": "a", "stop": {deep}}}"#)),
        ("/v1/chat/completions", format!(r#"{{"messages": [{{"role": "user", "x": {deep}}}]}}"#)),
    ] {
        assert_eq!(server.send(path, &body).0, 400, "{path}");
    }
    for (request, cause) in [
        (json!({"input_ids": []}), "input_ids"),
        (json!({"input_ids": [5, 515]}), "515"),
        (json!({"input_ids": [5, -1]}), "input_ids"),
        (json!({"input_ids": [[5, 6], [9999]]}), "9999"),
        (json!({"text": 7}), "text"),
        (json!({"text": "a", "return_logprob": true, "logprob_start_len": 9}), "logprob_start_len"),
        (json!({"text": "a", "return_logprob": true, "top_logprobs_num": 1 << 30}), "logprobs"),
    ] {
        server.assert_rejects("/generate", &request, cause);
    }
    for (name, value) in [
        ("temperature", json!(-1)),
        ("temperature", json!("hot")),
        ("top_p", json!(0)),
        ("top_k", json!(0)),
        ("min_p", json!(2)),
        ("frequency_penalty", json!(3)),
        ("repetition_penalty", json!(0)),
        ("max_new_tokens", json!(-1)),
        ("n", json!(1u64 << 40)),
        ("stop_token_ids", json!([515])),
        ("no_such_parameter", json!(1)),
    ] {
        let request = json!({"text": "a", "sampling_params": {name: value}});
        server.assert_rejects("/generate", &request, name);
    }
    let endless = json!({"model": "any", "prompt": "a", "max_tokens": u64::MAX, "stream": true});
    assert_eq!(server.send("/v1/completions", &endless.to_string()).0, 400);
    let silence = json!({"model": "any", "messages": []});
    server.assert_rejects("/v1/chat/completions", &silence, "messages");
}

#[test]
fn bad_requests_harm_nothing() {
    let model = Fixture::named("llama3").write();
    let server = Launch::on_cpu(model.path()).serve("--tp 2");
    let bystander = || server.generate(&greedy(&prompt("bystander", 30), 200)).meta_info.logprobs;
    let expected = bystander();
    thread::scope(|scope| {
        let meanwhile = scope.spawn(bystander);
        send_bad_requests(&server);
        assert_eq!(meanwhile.join().unwrap(), expected);
    });
    assert!(server.is_healthy());
    assert_eq!(bystander(), expected);
}

#[test]
fn logits_that_are_not_numbers_fail_only_their_request() {
    const POISON: u32 = 300;
    let model = Fixture::named("llama3").write();
    overwrite_embedding(model.path(), POISON as usize, f32::NAN);
    // The pool is so small that every page is soon used again.
    let server = Launch::new(model.path()).serve("--tp 2 --max-total-tokens 128");
    let bystander = |name| server.generate(&greedy(&prompt(name, 5), 20)).meta_info.logprobs;
    let expected = ["first", "second"].map(bystander);

    let poisoned = |length| greedy(&[vec![POISON], prompt("rest", length)].concat(), 10);
    let assert_fails = |request: Value| {
        let (status, reply) = server.send("/generate", &request.to_string());
        assert!(status == 500 && reply.contains("not finite"), "{status}: {reply}");
    };
    let mut sampled = poisoned(116);
    sampled["sampling_params"] = json!({"max_new_tokens": 10, "top_p": 0.9, "top_k": 5});
    for request in [poisoned(117), scoring(poisoned(100)), sampled, poisoned(0)] {
        assert_fails(request);
        assert_eq!(["first", "second"].map(bystander), expected);
    }
    thread::scope(|scope| {
        let meanwhile = scope.spawn(|| bystander("first"));
        while !meanwhile.is_finished() {
            assert_fails(poisoned(3));
        }
        let beside = meanwhile.join().unwrap();
        assert!(on_gpu() || beside == expected[0]);
    });
    assert!(!server.processes[0].output().contains("recovering"));
}
