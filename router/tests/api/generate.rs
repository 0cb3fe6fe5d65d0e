use lockstep_common::sampling::{Sampling, derive_seed};
use lockstep_router::handle::State;
use lockstep_router::request::Finish;
use lockstep_router::request::Limits;
use serde_json::{Value, json};

use crate::model::{BOS, EOS, Model, WORD, bytes};
use crate::server::{CONTEXT, Server, with};

#[test]
fn answers_with_text_ids_and_meta_info() {
    let body = json!({"text": "hello a", "rid": "mine", "lora_path": null, "unheard_of": 1});
    let (request, mut reply) = Server::new().exchange("/generate", body, &[104, 105, EOS]);
    assert_eq!(request.prompt, [vec![BOS], bytes("hello"), vec![WORD]].concat());
    assert_eq!(request.sampling.temperature, 1.0);
    assert!(reply["meta_info"]["e2e_latency"].take().is_f64());
    let meta_info = json!({
        "id": "mine", "finish_reason": {"type": "stop", "matched": EOS}, "prompt_tokens": 7,
        "completion_tokens": 3, "cached_tokens": 2, "reasoning_tokens": 0,
        "weight_version": "default", "num_retractions": 0, "e2e_latency": null,
    });
    assert_eq!(reply, json!({"text": "hi", "output_ids": [104, 105, EOS], "meta_info": meta_info}));
}

#[test]
fn sampling_params_reach_the_engine() {
    let params = json!({
        "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "frequency_penalty": -1,
        "presence_penalty": 2, "repetition_penalty": 1.5, "sampling_seed": -1, "ignore_eos": true,
        "stop_token_ids": [5], "stop": null, "min_new_tokens": 0, "json_schema": null,
    });
    let body = json!({"input_ids": [1], "sampling_params": params});
    let (request, _) = Server::new().exchange("/generate", body, &[1]);
    let sampling = Sampling {
        temperature: 0.5,
        top_k: 7,
        top_p: 0.9,
        min_p: 0.1,
        frequency_penalty: -1.0,
        presence_penalty: 2.0,
        repetition_penalty: 1.5,
        seed: derive_seed(u64::MAX, 0),
    };
    assert_eq!((request.sampling, &request.stop_tokens), (sampling, &vec![5]));
}

#[test]
fn the_length_is_the_clients_or_a_default_that_fits() {
    let mut server = Server::new();
    let mut length = |context, params| {
        let limits = server.inbox.state.borrow().limits().unwrap();
        server.inbox.state.send_replace(State::Serving(Limits { context, ..limits }));
        let body = json!({"input_ids": [1, 2], "sampling_params": params});
        server.exchange("/generate", body, &[]).0.max_new_tokens
    };
    assert_eq!(length(1000, json!({})), 128);
    assert_eq!(length(1000, json!({"max_new_tokens": null})), 998);
    assert_eq!(length(1000, json!({"max_new_tokens": 0})), 0);
    assert_eq!(length(CONTEXT, Value::Null), CONTEXT - 2);
}

#[test]
fn every_eos_id_of_the_model_stops() {
    let model = Model::byte_level()
        .file("generation_config.json", json!({"eos_token_id": [9, 3, 100_000]}))
        .file("tokenizer_config.json", json!({"eos_token": "<s>"}));
    let (request, reply) = Server::of(&model).exchange("/generate", json!({"text": ""}), &[97, 9]);
    assert_eq!(request.stop_tokens, [3, 9, BOS, EOS]);
    assert_eq!(reply["text"], "a");
}

#[test]
fn logprobs_cover_the_prompt_from_the_place_asked() {
    let mut server = Server::new();
    let mut meta_info = |more| {
        let body = with(json!({"input_ids": bytes("abc"), "return_logprob": true}), more);
        server.exchange("/generate", body, &[100]).1["meta_info"].take()
    };
    let info = meta_info(
        json!({"logprob_start_len": 1, "top_logprobs_num": 2, "return_text_in_logprobs": true}),
    );
    assert_eq!(info["input_token_logprobs"], json!([[null, 98, "b"], [-99.0, 99, "c"]]));
    assert_eq!(info["input_top_logprobs"], json!([null, [[-99.0, 99, "c"], [-100.0, 100, "d"]]]));
    assert_eq!(info["output_token_logprobs"], json!([[-100.0, 100, "d"]]));
    assert_eq!(info["output_top_logprobs"], json!([[[-100.0, 100, "d"], [-101.0, 101, "e"]]]));
    for (start, entries) in [
        (0, json!([[null, 97, null], [-98.0, 98, null], [-99.0, 99, null]])),
        (2, json!([[null, 99, null]])),
        (3, json!([])),
        (-1, json!([])),
    ] {
        assert_eq!(meta_info(json!({"logprob_start_len": start}))["input_token_logprobs"], entries);
    }
}

#[test]
fn a_batch_has_its_own_params_and_keeps_its_order() {
    let mut server = Server::new();
    let params = json!([{"max_new_tokens": 1, "n": 2}, {"max_new_tokens": 5}]);
    let body = json!({"input_ids": [[1], [2, 3]], "sampling_params": params, "rid": "r"});
    let call = server.post("/generate", with(body, json!({"return_logprob": [false, true]})));
    let running = [(); 3].map(|()| server.submitted());
    assert_eq!(running.each_ref().map(|running| running.request.max_new_tokens), [1, 1, 5]);
    assert_ne!(running[0].request.sampling.seed, running[1].request.sampling.seed);
    for (running, text) in running.iter().zip(["x", "y", "z"]).rev() {
        running.answer(&bytes(text));
    }
    let replies = call.ok();
    let summary = replies.as_array().unwrap().iter().map(|reply| {
        let info = &reply["meta_info"];
        json!([reply["text"], info["id"], info["output_token_logprobs"].is_array()])
    });
    let expected = json!([["x", "r_0", false], ["y", "r_1", false], ["z", "r_2", true]]);
    assert_eq!(summary.collect::<Value>(), expected);
}

#[test]
fn a_stream_is_cumulative() {
    let mut server = Server::new();
    let call = server.post("/generate", json!({"text": ["q"], "stream": true}));
    let running = server.submitted();
    running.send(&bytes("a"), None);
    let mut events = call.events();
    let summary = |event: Value| {
        json!([
            event["index"],
            event["text"],
            event["output_ids"],
            event["meta_info"]["finish_reason"]
        ])
    };
    assert_eq!(summary(events.next().unwrap()), json!([0, "a", [97], null]));
    running.send(&bytes("b"), Some(Finish::Length));
    let length = json!({"type": "length", "length": 2});
    assert_eq!(summary(events.next().unwrap()), json!([0, "ab", [97, 98], length]));
    assert_eq!(events.collect::<Value>(), json!(["[DONE]"]));
}
