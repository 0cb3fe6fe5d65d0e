//! SGLang's and vLLM's additions to the routes that generate, and the flags that shape replies.

use lockstep_router::request::Finish;
use serde_json::{Value, json};

use crate::model::{EOS, bytes};
use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::server::{Server, with};

#[test]
fn biases_and_minimum_lengths_reach_the_engine() {
    let mut server = Server::with_flags("--max-output-tokens 5");
    let fields = json!({"prompt": "a", "logit_bias": {"97": -100, "5": 0.5}, "min_tokens": 3});
    let native = json!({"logit_bias": fields["logit_bias"], "min_new_tokens": 9});
    for (path, body, least) in [
        (CHAT, chat(fields.clone()), 3),
        (COMPLETIONS, fields.clone(), 3),
        ("/generate", json!({"text": "a", "sampling_params": native}), 5),
    ] {
        let steering = server.exchange(path, body, &[1]).0.steering.clone();
        assert_eq!((steering.bias, steering.min_new_tokens), (vec![(5, 0.5), (97, -100.0)], least));
    }
}

#[test]
fn chosen_tokens_are_scored_apart_from_the_likeliest() {
    let mut server = Server::new();
    let body = json!({
        "input_ids": bytes("ab"), "return_logprob": true, "logprob_start_len": 0,
        "top_logprobs_num": 1, "token_ids_logprob": [7, 3],
    });
    let info = server.exchange("/generate", body.clone(), &[99]).1["meta_info"].take();
    let chosen = json!([[-7.0, 7, null], [-3.0, 3, null]]);
    assert_eq!(info["input_token_ids_logprobs"], json!([null, chosen]));
    assert_eq!(info["output_token_ids_logprobs"], json!([chosen]));
    assert_eq!(info["output_top_logprobs"], json!([[[-99.0, 99, null]]]));

    let each = json!({"input_ids": [[1], [2]], "token_ids_logprob": [null, [4]]});
    let _unread = server.connect("/generate", with(body, each));
    let reported = [(); 2].map(|()| server.submitted().request.steering.reported.clone());
    assert_eq!(reported, [vec![], vec![4]]);
}

#[test]
fn a_stop_pattern_ends_the_text_after_its_match() {
    let body = json!({"prompt": "a", "stop_regex": ["never", r"\d{2}\."]});
    let (_, reply) = Server::new().exchange(COMPLETIONS, body, &bytes("1. 23. 4"));
    let choice = &reply["choices"][0];
    let summary =
        json!([choice["text"], choice["matched_stop"], reply["usage"]["completion_tokens"]]);
    assert_eq!(summary, json!(["1. 23.", r"\d{2}\.", 6]));
}

#[test]
fn a_stream_can_be_incremental_and_gather_tokens() {
    let mut server = Server::with_flags("--incremental-streaming-output --stream-interval 3");
    let body = json!({"text": "q", "stream": true, "return_logprob": true, "logprob_start_len": 1});
    let call = server.post("/generate", body);
    let running = server.submitted();
    running.send(&bytes("a"), None);
    let mut events = call.events().map(|event| {
        let info = &event["meta_info"];
        let count = |key: &str| info[key].as_array().unwrap().len();
        let logprobs = [count("input_token_logprobs"), count("output_token_logprobs")];
        json!([event["text"], event["output_ids"], info["completion_tokens"], logprobs])
    });
    assert_eq!(events.next().unwrap(), json!(["a", [97], 1, [1, 1]]));
    (98..=100).for_each(|token| running.send(&[token], None));
    assert_eq!(events.next().unwrap(), json!(["bcd", [98, 99, 100], 4, [0, 3]]));
    running.send(&bytes("e"), Some(Finish::Length));
    assert_eq!(events.next().unwrap(), json!(["e", [101], 5, [0, 1]]));
}

#[test]
fn usage_can_run_and_count_each_prompts_cached_tokens_once() {
    let mut server = Server::with_flags("--enable-cache-report");
    let call = server.post(COMPLETIONS, json!({"prompt": ["ab", "cd"], "n": 2}));
    (0..4).for_each(|_| server.submitted().answer(&[97]));
    assert_eq!(call.ok()["usage"]["prompt_tokens_details"], json!({"cached_tokens": 4}));

    let options = json!({"continuous_usage_stats": true});
    let call =
        server.post(COMPLETIONS, json!({"prompt": "a", "stream": true, "stream_options": options}));
    let running = server.submitted();
    running.send(&[97], None);
    let mut usages = call.events().map(|mut event| event["usage"].take());
    assert_eq!(usages.next().unwrap()["completion_tokens"], 1);
    running.send(&[98, 99], None);
    let usage = json!({
        "prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5,
        "prompt_tokens_details": {"cached_tokens": 2},
    });
    assert_eq!(usages.next().unwrap(), usage);
}

#[test]
fn a_random_seed_repeats_a_run_but_not_a_request() {
    let run = |flags| {
        let mut server = Server::with_flags(flags);
        [(); 2].map(|()| server.exchange(COMPLETIONS, json!({"prompt": "a"}), &[1]).0.sampling.seed)
    };
    let seeds = run("--random-seed 42");
    assert_eq!(run("--random-seed 42"), seeds);
    assert_ne!(seeds[0], seeds[1]);
    assert_ne!(run("--random-seed 43"), seeds);
}

/// The limit that a streamed chat gets, and its chunks.
fn benchmark_chat(fields: Value) -> (usize, Vec<Value>) {
    let mut server = Server::new();
    let call = server.post(CHAT, with(json!({"model": "org/name", "stream": true}), fields));
    let running = server.submitted();
    running.answer(&[111, 107, EOS]);
    let mut chunks: Vec<_> = call.events().collect();
    assert_eq!(chunks.pop().unwrap(), "[DONE]");
    (running.request.max_new_tokens, chunks)
}

#[test]
fn vllms_chat_benchmark_gets_its_limit_and_a_usage_chunk_of_its_own() {
    let (limit, chunks) = benchmark_chat(json!({
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "max_completion_tokens": 3, "ignore_eos": true, "stream_options": {"include_usage": true},
    }));
    let (last, others) = chunks.split_last().unwrap();
    assert_eq!(limit, 3);
    assert_eq!(json!([last["choices"], last["usage"]["completion_tokens"]]), json!([[], 3]));
    // It would time any other chunk with empty content as a token.
    let empty =
        others.iter().map(|chunk| &chunk["choices"][0]["delta"]).filter(|it| it["content"] == "");
    assert_eq!(empty.map(|delta| &delta["role"]).collect::<Vec<_>>(), ["assistant"]);
}

#[test]
fn its_2024_form_finds_a_choice_in_every_chunk() {
    for field in ["max_tokens", "max_completion_tokens"] {
        let (limit, chunks) = benchmark_chat(json!({
            "messages": [{"role": "user", "content": "hi"}], "temperature": 0.0, field: 3,
        }));
        let deltas = chunks.iter().map(|chunk| chunk["choices"][0]["delta"].as_object().unwrap());
        let text: String = deltas.filter_map(|delta| delta.get("content")?.as_str()).collect();
        assert_eq!((limit, &*text), (3, "ok"));
    }
}
