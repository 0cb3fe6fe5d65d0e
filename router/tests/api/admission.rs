//! Who gets in, and with how much: the API key, the queue, and the limits that the server sets.

use serde_json::json;

use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::server::{CONTEXT, Server};

#[test]
fn the_key_guards_every_route_but_the_probes() {
    let server = Server::with_flags("--api-key sesame");
    for path in ["/generate", COMPLETIONS, CHAT, "/v1/models", "/nowhere", "/health/more"] {
        assert_eq!(server.post(path, json!({"prompt": "a"})).reply().0, 401, "{path}");
    }
    for wrong in ["sesame", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame"] {
        let (status, reply) = server.get_as(wrong, "/v1/models").reply();
        assert_eq!((status, reply.to_string().contains("sesam")), (401, false), "{wrong}");
    }
    for right in ["Bearer sesame", "bearer  sesame"] {
        server.get_as(right, "/v1/models").ok();
    }
    for open in ["/health", "/live"] {
        server.get(open).ok();
    }
    assert_ne!(server.get("/metrics").reply().0, 401);
    assert!(server.inbox.commands.is_empty());
}

#[test]
fn a_call_is_queued_whole_or_not_at_all() {
    let mut server = Server::with_flags("--max-running-requests 1 --max-queued-requests 2");
    let samples = |n| json!({"prompt": "a", "n": n});
    let (status, reply) = server.post(COMPLETIONS, samples(4)).reply();
    assert_eq!((status, &reply["error"]["param"]), (400, &json!("n")));

    let _unread = server.connect(COMPLETIONS, samples(2));
    let (first, _second) = (server.submitted(), server.submitted());
    assert_eq!(server.post(COMPLETIONS, samples(2)).reply().0, 503);
    assert!(server.inbox.commands.is_empty());

    // The place is the engine's to give back, whether or not the client has read anything.
    first.answer(&[97]);
    drop(first);
    let call = server.post(COMPLETIONS, samples(2));
    (0..2).for_each(|_| server.submitted().answer(&[97]));
    call.ok();
}

#[test]
fn bodies_that_never_come_keep_nobody_out() {
    let mut server = Server::new();
    let _silent: Vec<_> = (0..40).map(|_| server.announce(COMPLETIONS, 16 << 20)).collect();
    server.exchange(COMPLETIONS, json!({"prompt": "a"}), &[97]);
}

#[test]
fn the_output_cap_lowers_every_limit() {
    let mut server = Server::with_flags("--max-output-tokens 7");
    for (path, body, length) in [
        (CHAT, chat(json!({})), 7),
        (CHAT, chat(json!({"max_completion_tokens": 1_000_000})), 7),
        (COMPLETIONS, json!({"prompt": "a", "max_tokens": 6}), 6),
        (COMPLETIONS, json!({"prompt": vec![1; CONTEXT - 3]}), 3),
        ("/generate", json!({"text": "a", "sampling_params": {"max_new_tokens": null}}), 7),
    ] {
        assert_eq!(server.exchange(path, body, &[97]).0.max_new_tokens, length);
    }
}

#[test]
fn auto_truncation_fits_prompts_and_limits_to_the_context() {
    let mut server = Server::with_flags("--allow-auto-truncate");
    let ids: Vec<_> = (0..CONTEXT as u32 + 20).collect();
    for (given, kept) in [(10, 10), (CONTEXT - 1, CONTEXT - 1), (CONTEXT + 20, CONTEXT - 1)] {
        let body = json!({"prompt": ids[..given], "max_tokens": u64::MAX});
        let (request, reply) = server.exchange(COMPLETIONS, body, &[97]);
        assert_eq!((&*request.prompt, request.max_new_tokens), (&ids[..kept], CONTEXT - kept));
        assert_eq!(reply["usage"]["prompt_tokens"], kept);
    }
    let long = json!({"messages": [{"role": "user", "content": "x".repeat(2 * CONTEXT)}]});
    assert_eq!(server.exchange(CHAT, long, &[97]).0.prompt.len(), CONTEXT - 1);
}
