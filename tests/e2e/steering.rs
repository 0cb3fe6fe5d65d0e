//! A model with random weights writes what its grammar asks for, and nothing else does it harm.

use std::fs;

use lockstep_tests::client::{Client, Generation, greedy};
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::weights::prompt;
use serde_json::{Value, json};
use tempfile::TempDir;

const CHAT: &str = "/v1/chat/completions";
const EOS: u32 = 1;

/// Every value of it is short, so that even a random model comes to the end.
fn schema() -> Value {
    json!({
        "type": "object", "required": ["word", "counts"], "additionalProperties": false,
        "properties": {
            "word": {"type": "string", "maxLength": 4},
            "counts": {"type": "array", "minItems": 1, "maxItems": 3, "items": {"$ref": "#/$defs/count"}},
        },
        "$defs": {"count": {"type": "integer", "minimum": -5, "maximum": 120}},
    })
}

fn fits_schema(text: &str) -> bool {
    let Ok(Value::Object(fields)) = text.parse() else { return false };
    let is_count = |count: &Value| count.as_i64().is_some_and(|it| (-5..=120).contains(&it));
    let are_counts = |it: &Vec<Value>| (1..=3).contains(&it.len()) && it.iter().all(is_count);
    fields.len() == 2
        && fields["word"].as_str().is_some_and(|word| word.chars().count() <= 4)
        && fields["counts"].as_array().is_some_and(are_counts)
}

fn is_digits(text: &str) -> bool {
    text.strip_suffix("€")
        .is_some_and(|it| it.len() == 40 && it.bytes().all(|it| it.is_ascii_digit()))
}

fn is_balanced(text: &str) -> bool {
    let core = text.trim_start_matches('(').trim_end_matches(')');
    ["a", "b"].contains(&core) && text.matches('(').count() == text.matches(')').count()
}

type Judge = fn(&str) -> bool;

/// Requests of each kind of grammar at temperatures from 0 up, and what their text must pass.
fn constrained(count: usize) -> (Vec<Value>, Vec<Judge>) {
    let kinds: [(_, _, Judge); 3] = [
        ("json_schema", schema(), fits_schema),
        ("regex", json!(r"\d{40}€"), is_digits),
        ("ebnf", json!(r#"root ::= "(" root ")" | [ab]"#), is_balanced),
    ];
    let request = |(seed, (field, grammar, judge)): (usize, (&str, Value, Judge))| {
        let mut request = greedy(&prompt(&seed.to_string(), 3 + seed * 7 % 40), 0);
        request["sampling_params"] = json!({
            field: grammar, "max_new_tokens": 100, "ignore_eos": true, "sampling_seed": seed,
            "temperature": (seed * 37 % 20) as f64 / 10.0, "top_p": 0.9, "top_k": 50,
        });
        // Greedy recursion might never end.
        request["sampling_params"]["frequency_penalty"] = json!(2);
        (request, judge)
    };
    kinds.into_iter().cycle().take(count).enumerate().map(request).unzip()
}

/// Runs `count` constrained requests in one batch with a free one, which comes last.
fn assert_obeyed(server: &Client, count: usize) -> Vec<Generation> {
    let (mut requests, judges) = constrained(count);
    requests.push(greedy(&prompt("free", 30), 20));
    let replies = server.generate_together(&requests);
    for (reply, judge) in replies.iter().zip(judges) {
        assert!(judge(&reply.text), "{:?}", reply.text);
        assert_eq!(reply.meta_info.finish_reason, json!({"type": "stop", "matched": EOS}));
    }
    assert_eq!(replies[count].output_ids.len(), 20);
    replies
}

fn model() -> TempDir {
    Fixture::named("qwen3").write()
}

#[test]
fn outputs_match_their_grammars_beside_a_free_one() {
    let model = model();
    // So many that the masks are made on several threads.
    assert_obeyed(&Launch::new(model.path()).serve(""), 18);
}

#[test]
fn on_two_ranks_and_with_chunked_prompts() {
    let model = model();
    for flags in ["--tp 2 --chunked-prefill-size 7", "--tp 2 --enable-dp-attention --dp 2"] {
        assert_obeyed(&Launch::new(model.path()).serve(flags), 3);
    }
}

#[test]
fn a_bias_and_a_minimum_choose_only_among_what_the_grammar_allows() {
    let model = model();
    let server = Launch::new(model.path()).serve("");
    let generate =
        |params: Value| server.generate(&json!({"text": "x", "sampling_params": params}));
    let [b, z] =
        ["b", "z"].map(|letter| generate(json!({"regex": letter})).output_ids[0].to_string());
    let bias = json!({z: 100, EOS.to_string(): 100, b: 50});
    for (least, text) in [(0, "b"), (4, "bbbb"), (9, "bbbbbb")] {
        let params = json!({"regex": "[a-c]{1,6}", "logit_bias": bias, "min_new_tokens": least});
        assert_eq!(generate(params).text, text);
    }
}

#[test]
fn a_request_whose_grammar_cannot_go_on_fails_alone() {
    let model = model();
    let server = Launch::new(model.path()).serve("");
    let z = server.generate(&json!({"text": "x", "sampling_params": {"regex": "z"}})).output_ids[0];
    let stuck = json!({"text": "x", "sampling_params": {"regex": "az", "stop_token_ids": [z]}});
    let (status, reply) = server.send("/generate", &stuck.to_string());
    assert!(status == 500 && reply.contains("no token to choose"), "{reply}");
    assert_obeyed(&server, 1);
}

#[test]
fn forced_calls_fit_their_schema_in_every_format() {
    let model = model();
    let tools =
        json!([{"type": "function", "function": {"name": "tally", "parameters": schema()}}]);
    for parser in ["hermes", "llama3", "deepseekv3"] {
        // The template shows no tools, and their description would be long for a simulated GPU.
        let template = model.path().join("short.jinja");
        fs::write(&template, "Call tally.").unwrap();
        let flags = format!("--tool-call-parser {parser} --chat-template {}", template.display());
        let mut body = json!({"tools": tools, "tool_choice": tools[0], "seed": 1});
        body["messages"] = json!([{"role": "user", "content": "Go"}]);
        let choice = Launch::new(model.path()).serve(&flags).post(CHAT, &body)["choices"][0].take();
        let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else {
            panic!("{choice}")
        };
        assert_eq!(
            json!([call["function"]["name"], choice["finish_reason"]]),
            json!(["tally", "tool_calls"])
        );
        assert!(fits_schema(call["function"]["arguments"].as_str().unwrap()), "{call}");
    }
}

/// The fixture, with `<think>` and `</think>` as tokens, and their ids.
fn thinking_model() -> (TempDir, [usize; 2]) {
    let model = model();
    let path = model.path().join("tokenizer.json");
    let mut tokenizer: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let first = tokenizer["model"]["vocab"].as_object().unwrap().len();
    for (id, marker) in (first..).zip(["<think>", "</think>"]) {
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"], token["special"]) =
            (json!(id), json!(marker), json!(false));
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    fs::write(path, tokenizer.to_string()).unwrap();
    (model, [first, first + 1])
}

/// The answer to a chat with a budget of 6 and a schema, and its count of reasoning tokens.
fn reasoned(server: &Client, bias: Value) -> (String, Value) {
    let mut body = json!({"thinking_token_budget": 6, "json_schema": schema(), "seed": 1});
    (body["messages"], body["logit_bias"]) = (json!([{"role": "user", "content": "Go"}]), bias);
    let mut reply = server.post(CHAT, &body);
    let content = reply["choices"][0]["message"]["content"].as_str().unwrap().to_owned();
    (content, reply["usage"]["reasoning_tokens"].take())
}

#[test]
fn a_model_reasons_if_it_likes_up_to_its_budget_and_then_follows_the_grammar() {
    let (model, [start, end]) = thinking_model();
    let server = Launch::new(model.path()).serve("--reasoning-parser qwen3");
    for (start_bias, end_bias, tokens) in
        [(50, -100, json!(8)), (50, 100, json!(2)), (-100, 0, Value::Null)]
    {
        let bias = json!({start.to_string(): start_bias, end.to_string(): end_bias});
        let (content, counted) = reasoned(&server, bias);
        assert!(fits_schema(&content), "{content:?}");
        assert_eq!(counted, tokens);
    }
    let params = json!({"thinking_token_budget": 2, "max_new_tokens": 6, "ignore_eos": true});
    let free = server.generate(&json!({"text": "<think>", "sampling_params": params})).output_ids;
    assert_eq!((free[2] as usize, free.len()), (end, 6));
}

#[test]
fn a_budget_forces_an_end_of_several_tokens() {
    let model = model();
    let server = Launch::new(model.path()).serve("--reasoning-parser deepseek-r1");
    let (content, counted) = reasoned(&server, json!({}));
    assert!(fits_schema(&content), "{content:?}");
    assert!(counted.as_u64().unwrap() > 6 + 1);
}

mod cpu {
    use super::*;

    #[test]
    fn a_retraction_changes_nothing() {
        let (model, [start, _]) = thinking_model();
        let (mut requests, _) = constrained(6);
        for request in &mut requests[3..] {
            request["input_ids"].as_array_mut().unwrap().push(start.into());
            request["sampling_params"]["thinking_token_budget"] = json!(30);
        }
        let serve = |flags| {
            Launch::on_cpu(model.path()).serve(&format!("--reasoning-parser qwen3 {flags}"))
        };
        let roomy = serve("");
        let cramped = serve("--max-total-tokens 192 --schedule-conservativeness 0");
        let cramped = cramped.generate_together(&requests);
        let retracted =
            |replies: &[Generation]| replies.iter().any(|it| it.meta_info.num_retractions > 0);
        assert!(retracted(&cramped[3..]));
        for (request, cramped) in requests.iter().zip(cramped) {
            let alone = roomy.generate(request);
            assert_eq!(cramped.meta_info.logprobs, alone.meta_info.logprobs);
        }
    }

    #[test]
    fn a_free_request_is_the_same_beside_constrained_ones() {
        let model = model();
        let server = Launch::on_cpu(model.path()).serve("--disable-radix-cache");
        let alone = server.generate(&greedy(&prompt("free", 30), 20));
        assert_eq!(assert_obeyed(&server, 3)[3].meta_info.logprobs, alone.meta_info.logprobs);
    }
}
