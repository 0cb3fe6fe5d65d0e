//! A bad request gets a 400 that says why, and no other request notices.

use std::thread;

use lockstep_tests::client::{Client, greedy};
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::weights::prompt;
use serde_json::json;

fn send_bad_requests(server: &Client) {
    for path in ["/generate", "/v1/completions", "/v1/chat/completions"] {
        for body in ["", "{", "[]", "{}", &"[".repeat(10_000)] {
            assert_eq!(server.send(path, body).0, 400, "{path} with {body:.20}");
        }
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
