//! The way from tokens to a client's text, and the ways in which it ends.

use std::io::Read;

use lockstep_common::ids::Token;
use lockstep_router::request::Finish;
use lockstep_router::text::Detokenizer;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::model::{BOS, EOS, Model, VOCAB, WORD, bytes};
use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::server::{Server, with};

/// Whole characters spelled as bytes, among longer, special and unknown tokens.
fn tokens(rng: &mut StdRng, stray_bytes: bool) -> Vec<Token> {
    let run = |_| match rng.random_range(0..3) {
        0 => bytes(["a", " ", "é", "€", "😀", "\u{fffd}"].choose(rng).unwrap()),
        1 if stray_bytes => vec![rng.random_range(0..256)],
        _ => vec![rng.random_range(BOS..VOCAB as Token)],
    };
    (0..6).flat_map(run).collect()
}

#[test]
fn a_token_at_a_time_decodes_as_the_whole_does() {
    // Given a run of fallback bytes with one bad byte, the library spoils the whole run.
    for (model, stray_bytes) in [(Model::byte_level(), true), (Model::sentencepiece(), false)] {
        let (vocabulary, decode) = (model.load().unwrap().vocabulary, model.decoder());
        for seed in 0..2000 {
            let tokens = tokens(&mut StdRng::seed_from_u64(seed), stray_bytes);
            let (mut detokenizer, mut text) = (Detokenizer::new(true), String::new());
            let pieces = tokens.iter().map(|&token| vocabulary.piece(token));
            pieces
                .filter(|piece| !piece.special)
                .for_each(|piece| detokenizer.push(piece, &mut text));
            detokenizer.finish(&mut text);
            assert_eq!(text, decode(&tokens), "seed {seed}: {tokens:?}");
        }
    }
}

#[test]
fn a_leading_space_stays_after_a_prompt_and_goes_where_a_text_opens() {
    let mut server = Server::of(&Model::sentencepiece());
    let mut choice = |path, body| server.exchange(path, body, &[WORD, WORD]).1["choices"][0].take();
    assert_eq!(choice(COMPLETIONS, json!({"prompt": "a"}))["text"], " a a");
    assert_eq!(choice(COMPLETIONS, json!({"prompt": [WORD], "echo": true}))["text"], "a a a");
    assert_eq!(choice(COMPLETIONS, json!({"prompt": [BOS]}))["text"], "a a");
    assert_eq!(choice(CHAT, chat(json!({})))["message"]["content"], "a a");
}

#[test]
fn a_stream_cut_anywhere_says_what_the_whole_reply_does() {
    let mut server = Server::new();
    for seed in 0..12 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let tokens = tokens(rng, true);
        let stop: Vec<_> = ["é€", "a ", " a", "😀", "€x", "é "].choose_multiple(rng, 2).collect();
        let body = json!({"prompt": "q", "stop": stop, "logprobs": 0, "ignore_eos": true});
        let (_, whole) = server.exchange(COMPLETIONS, body.clone(), &tokens);
        let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
        for cut in 1..tokens.len() {
            let call = server.post(COMPLETIONS, with(body.clone(), streamed.clone()));
            let running = server.submitted();
            running.send(&tokens[..cut], None);
            // The reply begins only once the first part has gone through.
            let events = call.events();
            running.send(&tokens[cut..], Some(Finish::Length));
            let events: Vec<_> = events.collect();
            let [chunks @ .., usage, _done] = &events[..] else { panic!("{events:?}") };
            let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
            let text: String =
                choices.clone().map(|choice| choice["text"].as_str().unwrap()).collect();
            let offsets = choices.map(|choice| &choice["logprobs"]["text_offset"]);
            let offsets: Vec<_> = offsets.flat_map(|part| part.as_array().unwrap()).collect();
            let matched = &chunks[chunks.len() - 1]["choices"][0]["matched_stop"];
            let want = &whole["choices"][0];
            assert_eq!(
                json!([text, offsets, matched, usage["usage"]]),
                json!([
                    want["text"],
                    want["logprobs"]["text_offset"],
                    want["matched_stop"],
                    whole["usage"]
                ]),
                "seed {seed}, cut {cut}"
            );
        }
    }
}

#[test]
fn a_stop_string_cancels_the_request_and_later_tokens_do_not_count() {
    let mut server = Server::new();
    let call = server.post(COMPLETIONS, json!({"prompt": "q", "stop": "é!"}));
    let running = server.submitted();
    running.send(&bytes("aé!bc"), None);
    assert_eq!(server.cancelled(), running.id);
    let reply = call.ok();
    let choice = &reply["choices"][0];
    let summary = json!([choice["text"], choice["finish_reason"], choice["matched_stop"]]);
    assert_eq!(summary, json!(["a", "stop", "é!"]));
    assert_eq!(reply["usage"]["completion_tokens"], 4);
}

#[test]
fn stops_and_special_tokens_are_kept_on_request() {
    let mut server = Server::new();
    for (params, text) in [
        (json!({"stop_token_ids": [99]}), "ab"),
        (json!({"stop_token_ids": [99], "no_stop_trim": true}), "abc"),
        (json!({"stop": "b", "no_stop_trim": true}), "ab"),
        (json!({"stop": "cd"}), "abc"),
        (json!({"skip_special_tokens": false}), "a<s>bc"),
        (json!({"stop": "<s>"}), "a"),
        (json!({"stop": "<s>", "no_stop_trim": true}), "a<s>"),
        (json!({"stop": "</s>"}), "abc"),
    ] {
        let body = json!({"text": "q", "sampling_params": params});
        assert_eq!(server.exchange("/generate", body, &[97, BOS, 98, 99]).1["text"], text);
    }
}

#[test]
fn a_failure_is_a_500_before_the_first_token_and_an_event_after_it() {
    let mut server = Server::new();
    let failed = || Some(Finish::Failed("no ranks".into()));
    let error = json!({"error": {"message": "no ranks", "type": "server_error", "param": null, "code": 500}});
    for stream in [false, true] {
        let call = server.post(CHAT, chat(json!({"stream": stream, "n": 2})));
        let (first, second) = (server.submitted(), server.submitted());
        first.send(&[], failed());
        assert_eq!(call.reply(), (500, error.clone()));
        assert_eq!(server.cancelled(), second.id);
    }
    let call = server.post(COMPLETIONS, json!({"prompt": "q", "stream": true}));
    server.submitted().send(&[97], failed());
    let events: Vec<Value> = call.events().collect();
    assert_eq!(events[0]["choices"][0]["text"], "a");
    assert_eq!(events[1..], [error, json!("[DONE]")]);
}

#[test]
fn a_client_that_leaves_cancels_its_request() {
    let mut server = Server::new();
    for (stream, begun) in [(false, false), (true, false), (true, true)] {
        let mut socket = server.connect(CHAT, chat(json!({"stream": stream})));
        let running = server.submitted();
        if begun {
            running.send(&[EOS], None);
            socket.read_exact(&mut [0]).unwrap();
        }
        drop(socket);
        assert_eq!(server.cancelled(), running.id);
    }
}
