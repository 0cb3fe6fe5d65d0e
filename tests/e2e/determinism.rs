//! On CPU, a request's tokens and logprobs are the same to the bit whatever else goes on.

use std::ffi::OsStr;

use lockstep_tests::client::{Generation, greedy, scoring};
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::reference::Chats;
use lockstep_tests::weights::prompt;
use serde_json::{Value, json};

const NEW_TOKENS: usize = 100;
/// Holds any one request, and all the prompts, but far from all the output.
const SMALL_POOL: usize = 320;

fn sampled(ids: &[u32], seed: u64) -> Value {
    let mut request = greedy(ids, NEW_TOKENS);
    request["sampling_params"] = json!({
        "max_new_tokens": NEW_TOKENS, "ignore_eos": true, "sampling_seed": seed,
        "temperature": 1.2, "top_k": 40, "top_p": 0.95, "min_p": 0.01,
        "frequency_penalty": 0.3, "presence_penalty": 0.2, "repetition_penalty": 1.1,
    });
    request
}

fn requests() -> [Value; 5] {
    [
        greedy(&prompt("a", 1), NEW_TOKENS),
        scoring(greedy(&prompt("b", 45), NEW_TOKENS)),
        sampled(&prompt("c", 37), 1),
        sampled(&prompt("c", 37), 2),
        greedy(&prompt("d", 70), NEW_TOKENS),
    ]
}

fn assert_deterministic(model: &OsStr, topology: &str, step_sizes: &[usize]) {
    let serve = |flags: &str| Launch::on_cpu(model).serve(&format!("{topology} {flags}"));
    let requests = requests();

    let uncached = serve("--disable-radix-cache");
    let alone = requests.each_ref().map(|request| uncached.generate(request));
    assert_ne!(alone[2].output_ids, alone[3].output_ids, "the seed makes no difference");
    let assert_same = |how: &str, replies: &[Generation]| {
        for (index, (reply, alone)) in replies.iter().zip(&alone).enumerate() {
            assert_eq!(reply.output_ids, alone.output_ids, "request {index} {how}");
            assert_eq!(reply.meta_info.logprobs, alone.meta_info.logprobs, "request {index} {how}");
        }
    };
    assert_same("in a batch", &uncached.generate_together(&requests));
    drop(uncached);

    for size in step_sizes {
        let server = serve(&format!("--chunked-prefill-size {size}"));
        assert_same(&format!("in steps of {size}"), &server.generate_together(&requests));
        let again = server.generate_together(&requests);
        assert!(again[2..].iter().all(|reply| reply.meta_info.cached_tokens > 0));
        assert_same("from the cache", &again);
    }

    let cramped = serve(&format!("--max-total-tokens {SMALL_POOL}")).generate_together(&requests);
    assert!(cramped[2..4].iter().any(|reply| reply.meta_info.num_retractions > 0));
    assert_same("after a retraction", &cramped);
}

#[test]
fn on_one_rank() {
    for fixture in Fixture::all() {
        assert_deterministic(fixture.write().path().as_os_str(), "", &[1, 7, 33]);
    }
}

/// With three terms, the order of an all-reduce's sum shows.
#[test]
fn on_three_ranks() {
    assert_deterministic(Fixture::named("llama-yarn").write().path().as_os_str(), "--tp 3", &[19]);
}

#[test]
fn with_an_fp8_cache() {
    for (name, cache) in [("deepseek-v3-fp8", "fp8_e4m3"), ("qwen3-moe", "fp8_e5m2")] {
        let model = Fixture::named(name).write();
        assert_deterministic(model.path().as_os_str(), &format!("--kv-cache-dtype {cache}"), &[19]);
    }
}

#[test]
fn with_experts_on_three_ranks() {
    let model = Fixture::named("deepseek-v3-fp8").write();
    assert_deterministic(model.path().as_os_str(), "--tp 3 --ep-size 3", &[19]);
}

/// Threads divide a lone decode's keys among them, but a prefill's queries.
#[test]
fn in_a_long_context() {
    let model = Fixture::named("deepseek-v3-fp8").write();
    let opening = prompt("long", 1270);
    for cache in ["auto", "fp8_e4m3"] {
        let server =
            Launch::on_cpu(model.path()).serve(&format!("--threads 2 --kv-cache-dtype {cache}"));
        let decoded = server.generate(&greedy(&opening, 20));
        let prefilled =
            server.generate(&scoring(greedy(&[&*opening, &decoded.output_ids].concat(), 0)));
        assert_eq!(
            prefilled.meta_info.logprobs.input_token_logprobs[opening.len()..],
            decoded.meta_info.logprobs.output_token_logprobs,
            "{cache}"
        );
    }
}

#[test]
fn with_a_real_model() {
    assert_deterministic(Chats::smollm2().model.as_ref(), "", &[19]);
}

#[test]
fn whatever_the_number_of_threads() {
    let model = Fixture::named("qwen3").write();
    let [one, three] = ["--threads 1", "--threads 3"].map(|flags| {
        let replies = Launch::on_cpu(model.path()).serve(flags).generate_together(&requests());
        replies.into_iter().map(|reply| reply.meta_info.logprobs).collect::<Vec<_>>()
    });
    assert_eq!(one, three);
}

/// KV that decoding wrote must equal what a prefill of the same tokens writes.
#[test]
fn when_a_conversation_goes_on() {
    let model = Fixture::named("qwen3").write();
    let server = Launch::on_cpu(model.path()).serve("");
    let opening = prompt("opening", 20);
    let answer = server.generate(&greedy(&opening, 60)).output_ids;
    let request = greedy(&[opening.clone(), answer, prompt("reply", 9)].concat(), 20);

    let continued = server.generate(&request).meta_info;
    assert!(continued.cached_tokens > opening.len(), "the answer was not cached");
    let fresh = Launch::on_cpu(model.path()).serve("").generate(&request).meta_info;
    assert_eq!(continued.logprobs, fresh.logprobs);
}
