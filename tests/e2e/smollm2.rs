//! A real chat model, loaded by its name on the hub, answers as it does in transformers.

use lockstep_tests::cluster::Launch;
use lockstep_tests::reference::{Chats, differences};
use serde_json::json;

fn assert_answers(launch: fn(String) -> Launch, flags: &str) {
    let Chats { model, tolerance, chats } = Chats::smollm2();
    let server = launch(model.clone()).serve(flags);
    let mut errors = Vec::new();
    for chat in &chats {
        // An answer that ends by itself must do so without the limit's help.
        let limit = chat.answer_ids.len() + if chat.finish_reason == "stop" { 10 } else { 0 };
        let reply = server.generate(&json!({
            "text": chat.prompt, "return_logprob": true, "logprob_start_len": 0,
            "sampling_params": {"temperature": 0, "max_new_tokens": limit},
        }));
        let logprobs = reply.meta_info.logprobs;
        let prompt_ids = logprobs.input_token_logprobs.iter().map(|entry| entry.1);
        assert_eq!(prompt_ids.collect::<Vec<_>>(), chat.prompt_ids);
        assert_eq!((&reply.text, &reply.output_ids), (&chat.answer, &chat.answer_ids));
        assert_eq!(reply.meta_info.finish_reason["type"], chat.finish_reason);
        errors.extend(differences(&logprobs.output_token_logprobs, &chat.logprobs));

        let request = json!({
            "model": model, "messages": chat.messages, "temperature": 0, "max_tokens": limit,
        });
        let reply = server.post("/v1/chat/completions", &request);
        assert_eq!(reply["choices"][0]["message"]["content"], chat.answer);
        assert_eq!(reply["usage"]["prompt_tokens"], chat.prompt_ids.len());
    }
    tolerance.assert_covers("answers", &errors);
}

#[test]
fn on_one_rank() {
    assert_answers(Launch::new, "");
}

#[test]
fn on_two_ranks() {
    assert_answers(Launch::new, "--tp 2");
}

#[test]
fn on_three_ranks() {
    assert_answers(Launch::on_cpu, "--tp 3");
}
