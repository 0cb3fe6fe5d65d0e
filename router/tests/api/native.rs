//! SGLang's routes that generate nothing.

use lockstep_router::handle::{Command, Figures, State};
use lockstep_router::request::Finish;
use serde_json::json;

use crate::model::{BOS, EOS, VOCAB, WORD, bytes};
use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::server::{CONTEXT, Server};

#[test]
fn the_server_tells_of_itself_in_both_spellings_and_keeps_its_key() {
    let mut server = Server::with_flags("--api-key sesame --tp 2 --kv-cache-dtype fp8_e4m3");
    for prefix in ["/", "/get_"] {
        let call = server.get_as("Bearer sesame", &format!("{prefix}server_info"));
        server.show(Figures { pool_tokens: 640, throughput: 2.5, ..Figures::default() });
        let info = call.ok();
        assert!(!info.to_string().contains("sesame"));
        let expected = json!({
            "tp_size": 2, "kv_cache_dtype": "fp8_e4m3", "watchdog_timeout": 300.0,
            "context_length": CONTEXT, "max_total_num_tokens": 640, "tokenizer_path": "tiny",
            "internal_states": [{"last_gen_throughput": 2.5}],
        });
        expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&info[key], value));

        let info = server.get_as("Bearer sesame", &format!("{prefix}model_info")).ok();
        let model = json!([info["tokenizer_path"], info["model_type"], info["architectures"]]);
        assert_eq!(model, json!(["tiny", "llama", ["LlamaForCausalLM"]]));
        assert_eq!(server.get(&format!("{prefix}server_info")).reply().0, 401);
    }
    server.inbox.state.send_replace(State::Unavailable("the model is not ready"));
    for path in ["/model_info", "/server_info", "/ready", "/health_generate"] {
        assert_eq!(server.get_as("Bearer sesame", path).reply().0, 503, "{path}");
    }
}

#[test]
fn the_generating_probe_adds_work_only_to_an_idle_server() {
    let mut server = Server::with_flags("--api-key sesame");
    for (finish, status) in [(Finish::Length, 200), (Finish::Failed("NaN".into()), 503)] {
        let call = server.get("/health_generate");
        server.show(Figures::default());
        server.submitted().send(&[], Some(finish));
        assert_eq!(call.reply().0, status);
    }
    let call = server.get("/health_generate");
    for steps in [7, 7, 8] {
        server.show(Figures { requests: 1, steps, ..Figures::default() });
    }
    call.ok();
    assert!(server.inbox.commands.is_empty());
}

#[test]
fn a_flush_waits_only_as_long_as_it_is_told_to() {
    let mut server = Server::new();
    for (query, answers, status) in [
        ("", &[true][..], 200),
        ("", &[false], 400),
        ("?timeout=60", &[false, false, true], 200),
        ("?timeout=-1", &[], 400),
        ("?timeout=soon", &[], 400),
    ] {
        let call = server.post(&format!("/flush_cache{query}"), "");
        for &flushed in answers {
            let Command::Flush(answer) = server.command() else { panic!("expected a flush") };
            answer.send(flushed).unwrap();
        }
        assert_eq!(call.reply().0, status, "{query}");
    }
}

#[test]
fn requests_answer_to_their_ids_and_end_with_what_they_have() {
    let mut server = Server::new();
    let call = server.post("/generate", json!({"text": ["a", "b"], "rid": "r1"}));
    let running = [(); 2].map(|()| server.submitted());
    let answers = |name| running.each_ref().map(|running| running.client.answers_to(name));
    assert_eq!(
        ["r1", "r1_1", "r", ""].map(answers),
        [[true; 2], [false, true], [false; 2], [false; 2]]
    );
    running.iter().for_each(|running| running.send(&bytes("x"), Some(Finish::Aborted)));
    let reply = call.ok()[0].take();
    let reason =
        json!({"type": "abort", "message": "Aborted", "status_code": null, "err_type": null});
    assert_eq!((&reply["text"], &reply["meta_info"]["finish_reason"]), (&json!("x"), &reason));

    for path in [CHAT, COMPLETIONS] {
        let call = server.post(path, chat(json!({"prompt": "a", "rid": "mine"})));
        let running = server.submitted();
        assert!(running.client.answers_to("mine"));
        running.send(&[], Some(Finish::Aborted));
        let reply = call.ok();
        assert_eq!(
            json!([reply["id"], reply["choices"][0]["finish_reason"]]),
            json!(["mine", "abort"])
        );
    }
    assert_eq!(server.post("/abort_request", "{}").reply().0, 400);
}

#[test]
fn tokens_go_there_and_back_whatever_the_context() {
    let mut server = Server::new();
    let tokenize = |server: &Server, body| server.post("/tokenize", body).ok();
    let expected = json!({"tokens": [BOS, 104, WORD], "count": 3, "max_model_len": CONTEXT});
    assert_eq!(tokenize(&server, json!({"prompt": "h a", "model": "any"})), expected);
    let batch = tokenize(&server, json!({"prompt": ["ab", ""], "add_special_tokens": false}));
    assert_eq!(json!([batch["tokens"], batch["count"]]), json!([[[97, 98], []], [2, 0]]));

    let (request, _) = server.exchange(CHAT, chat(json!({})), &[97]);
    assert_eq!(tokenize(&server, chat(json!({})))["tokens"], json!(request.prompt));
    let long = json!({"messages": [{"role": "u", "content": "x".repeat(2 * CONTEXT)}]});
    assert_eq!(tokenize(&server, long)["count"], 2 * CONTEXT + 4);

    let detokenize = |body| server.post("/v1/detokenize", body).reply();
    let tokens = [WORD + 1, WORD + 2, EOS];
    assert_eq!(detokenize(json!({"tokens": tokens})).1, json!({"text": "€x", "prompt": "€x"}));
    let kept = detokenize(json!({"tokens": [tokens, []], "skip_special_tokens": false}));
    assert_eq!(kept.1["text"], json!(["€x</s>", ""]));
    let (status, reply) = detokenize(json!({"tokens": [[1], [VOCAB]]}));
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("tokens[1]")));
}

#[test]
fn profiling_is_refused() {
    let server = Server::new();
    for path in ["/start_profile", "/stop_profile"] {
        assert_eq!([server.get(path).reply().0, server.post(path, "").reply().0], [501; 2]);
    }
}
