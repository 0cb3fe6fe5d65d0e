//! What SGLang's users type and call, on a real engine.

use std::fs;

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::Process;
use lockstep_tests::weights::prompt;
use serde_json::json;

#[test]
fn a_flush_empties_the_cache_once_an_abort_has_ended_the_last_request() {
    let model = Fixture::named("llama3").write();
    let flags = "--trust-remote-code --chunked-prefill-size -1 --max-running-requests 1";
    let server = Launch::new(model.path()).serve(flags);
    let request = greedy(&prompt("cached", 129), 2);
    let cached = || server.generate(&request).meta_info.cached_tokens;
    assert_eq!([cached(), cached()], [0, 128]);

    // One runs and the others wait, which keeps any device busy for long after the first token.
    let mut long = greedy(&prompt("long", 8), 1000);
    long["sampling_params"]["n"] = 128.into();
    (long["rid"], long["stream"], long["return_logprob"]) =
        ("long".into(), true.into(), false.into());
    let events = server.stream("/generate", &long);
    assert_eq!(server.status("/health_generate"), Some(200));
    assert_eq!(server.send("/abort_request", r#"{"rid": "lon"}"#).0, 200);
    assert_eq!(server.status("/flush_cache"), Some(400));
    assert_eq!(server.send("/abort_request", r#"{"rid": "long"}"#).0, 200);
    let is_abort =
        |event: &serde_json::Value| event["meta_info"]["finish_reason"]["type"] == "abort";
    assert_eq!(events.filter(is_abort).count(), 128);

    assert_eq!(server.send("/flush_cache", ""), (200, "Cache flushed.\n".into()));
    assert_eq!([cached(), cached()], [0, 128]);
    assert_eq!(server.status("/health_generate"), Some(200));
    let info = server.get("/server_info");
    assert!(info["internal_states"][0]["last_gen_throughput"].as_f64().unwrap() > 0.0);
    assert!(info["max_total_num_tokens"].as_u64() >= info["context_length"].as_u64());
}

#[test]
fn the_router_and_the_ranks_take_the_tokenizer_from_its_own_path() {
    let fixture = Fixture::named("llama3");
    let (model, tokenizer) = (fixture.write(), fixture.write_description());
    fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    fs::remove_file(tokenizer.path().join("config.json")).unwrap();
    let flags = format!("--tokenizer-path {}", tokenizer.path().display());
    let server = Launch::new(model.path()).serve_nodes(1, &flags);
    let reply = server.generate(&json!({"text": "a", "sampling_params": {"regex": "abc"}}));
    assert_eq!(reply.text, "abc");
}

#[test]
fn a_script_for_any_number_of_nodes_needs_no_address_for_one() {
    let fixture = Fixture::named("llama3");
    let model = fixture.write();
    fixture.assert_parity(&Launch::new(model.path()).serve("--nnodes 1 --node-rank 0"));
}

#[test]
fn flags_that_the_model_contradicts() {
    let model = Fixture::named("llama3").write();
    for (flags, cause) in [
        ("--quantization fp8", "needs an FP8 checkpoint"),
        ("--kv-cache-dtype bf16 --dtype half", "needs --dtype bfloat16"),
    ] {
        Process::spawn(&mut Launch::new(model.path()).router(flags)).assert_refuses(cause);
    }
    let model = Fixture::named("qwen3-fp8").write();
    Launch::new(model.path()).serve("--quantization fp8 --kv-cache-dtype bf16 --dtype bfloat16");
}
