//! The grammars that requests ask for, judged by the texts that they let through.

use lockstep_router::request::Request;
use serde_json::{Map, Value, json};

use crate::model::{EOS, Model};
use crate::openai::{CHAT, COMPLETIONS, chat};
use crate::refusals::assert_refused;
use crate::server::{Server, with};

/// Checks that the request's grammar lets through each of `good`, and none of `bad`.
pub fn assert_language(model: &Model, request: &Request, good: &[&str], bad: &[&str]) {
    let (text, grammar) = (model.load().unwrap(), request.steering.grammar.as_ref().unwrap());
    let matches = |sample: &str| {
        let mut parser = text.grammars.parser(grammar).unwrap();
        let follows = |token: u32| {
            let (allowed, _) = parser.allowed().unwrap();
            allowed.0[token as usize / 32] >> (token % 32) & 1 == 1 && parser.consume(token).is_ok()
        };
        let tokens = text.vocabulary.encode(sample, false).unwrap();
        tokens.into_iter().all(follows) && parser.allowed().unwrap().1
    };
    good.iter().for_each(|sample| assert!(matches(sample), "{sample:?} fails {}", grammar.0));
    bad.iter().for_each(|sample| assert!(!matches(sample), "{sample:?} passes {}", grammar.0));
}

fn assert_field(fields: Value, good: &[&str], bad: &[&str]) {
    let model = Model::byte_level().with_markers(&["<|call|>"]);
    let (request, _) = Server::of(&model).exchange(CHAT, chat(fields), &[EOS]);
    assert_language(&model, &request, good, bad);
}

#[test]
fn a_schema_is_taken_in_every_spelling_on_every_route() {
    let schema = json!({
        "type": "object", "required": ["n"], "additionalProperties": false,
        "properties": {"n": {"$ref": "#/$defs/a%20digit"}, "next": {"$ref": "#"}},
        "$defs": {"a digit": {"type": "integer", "minimum": 0, "maximum": 9}},
    });
    let format = json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}});
    let model = Model::byte_level();
    let mut server = Server::of(&model);
    for (path, body) in [
        (CHAT, chat(json!({"response_format": format}))),
        (CHAT, chat(json!({"json_schema": schema}))),
        (COMPLETIONS, json!({"prompt": "a", "response_format": format, "ignore_eos": true})),
        ("/generate", json!({"text": "a", "sampling_params": {"json_schema": schema.to_string()}})),
    ] {
        let (request, _) = server.exchange(path, body, &[EOS]);
        assert_eq!(request.stop_tokens, [EOS]);
        let good = [r#"{"n": 1}"#, r#"{"n":1, "next":{"n":2}}"#];
        assert_language(&model, &request, &good, &["{}", r#"{"n": 10}"#, r#"{"n":  1}"#]);
    }
    let object = json!({"response_format": {"type": "json_object"}});
    assert_field(object, &["{}", r#"{"a": [1, "é\n", null]}"#], &["[]", "{", "{} "]);
}

#[test]
fn a_regex_matches_the_whole_text() {
    let good = ["12/a_\n", "1.5/é\n"];
    assert_field(json!({"regex": r"^[\d.]+/(\w+|é)\n$"}), &good, &["", "١/a\n", "1/a\nb"]);
}

#[test]
fn gbnf_means_what_it_does_in_llama_cpp() {
    let sums = r#"
        # A comment with "a quote
        root ::= sum-of ws "=" ws   # and another
                 [0-9]{1,3}
        sum-of ::= Term (ws [-+] ws Term)*
        Term ::= [a-z_]+ | "(" ws sum-of ws ")"
        ws ::= | " "
    "#;
    let good = ["a=1", "a_b + (c-(d)) = 123", "( a )=0"];
    assert_field(json!({"ebnf": sums}), &good, &["a=", "a=1234", "(a=1", "a  =1", "a,b=1"]);

    let escapes =
        r##"root ::= "\"#\x7f\u00e9\\/\n" [^\]\x00-\x1f^-] . [a-c]{2,} "x"{ 2 } ("y" |)"##;
    let good = ["\"#\x7fé\\/\n€\nabxx", "\"#\x7fé\\/\na😀cccxxy"];
    let bad = ["\"#\x7fé\\/\n]\nabxx", "\"#\x7fé\\/\n-\nabxx", "\"#\x7fé\\/\na\naxx"];
    assert_field(json!({"ebnf": escapes}), &good, &bad);

    // A lexer that took each literal on its own would lose the second.
    assert_field(
        json!({"ebnf": r#"root ::= "ab" | "a" "bc" | [a-z]+ "z""#}),
        &["ab", "abc", "zz"],
        &["z"],
    );
}

#[test]
fn a_trigger_must_grow_into_a_structure() {
    let structure = |begin, kind| json!({"begin": begin, "schema": {"type": kind}, "end": "</f>"});
    let tag = json!({
        "type": "structural_tag", "triggers": ["<f=", "<|call|>"],
        "structures": [
            structure("<f=a>", "integer"), structure("<f=b>", "null"), structure("<|call|>c", "boolean"),
        ],
    });
    let good = ["", "any <f text", "x<f=a>1</f> y <f=b>null</f>", "x <|call|>ctrue</f>."];
    let bad = ["<f=", "<f=c>1</f>", "<f=a>null</f>", "<f=a>1", "<|call|>d"];
    assert_field(json!({"response_format": tag}), &good, &bad);
    assert_field(json!({"structural_tag": tag.to_string()}), &good, &bad);
}

/// A schema of `count` definitions, each made of a reference to the next.
fn chain(count: usize, link: fn(Value) -> Value) -> Value {
    let next = |index| json!({"$ref": format!("#/$defs/{index}")});
    let links = (0..count).map(|index| (index.to_string(), link(next(index + 1))));
    let last = (count.to_string(), json!({"type": "object"}));
    with(next(0), json!({"$defs": links.chain([last]).collect::<Map<_, _>>()}))
}

fn keys(count: usize, name: fn(usize) -> String) -> Map<String, Value> {
    (0..count).map(|key| (name(key), json!({}))).collect()
}

#[test]
fn bad_and_huge_grammars_are_refused_by_field() {
    let schema = |schema: Value| ("json_schema", json!({"json_schema": schema}));
    let regex = |regex: &str| ("regex", json!({"regex": regex}));
    let ebnf = |ebnf: &str| ("ebnf", json!({"ebnf": ebnf}));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "{}").unwrap();
    let doubling = |next: Value| {
        let merged = json!({"allOf": [next, {"type": "object"}]});
        json!({"type": "object", "properties": {"a": merged, "b": merged}})
    };
    let either = json!({"anyOf": [{"minLength": 1}, {"maxLength": 5}]});
    let cases = [
        schema(json!("{")),
        schema(json!(5)),
        schema(json!({"type": "thing"})),
        schema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
        schema(json!({"type": "array", "uniqueItems": true})),
        schema(json!({"$ref": "#"})),
        schema(json!({"$ref": "#/$defs/none"})),
        schema(json!({"$ref": format!("file://{}", file.path().display())})),
        schema(json!({"$ref": "other.json"})),
        schema(json!({"items": {"$id": "other.json", "items": {"$ref": "#"}}})),
        schema((0..200).fold(json!({}), |inner, _| json!({"items": inner}))),
        schema(chain(5000, |next| next)),
        schema(chain(60, doubling)),
        schema(json!({"type": "string", "allOf": vec![either; 60]})),
        schema(json!({"properties": keys(1025, |key| key.to_string())})),
        schema(
            json!({"allOf": vec![json!({"properties": keys(1001, |key| key.to_string())}); 10]}),
        ),
        schema(json!({"patternProperties": keys(129, |key| format!("^{key}$"))})),
        schema(json!({"const": "x".repeat(300_000)})),
        regex("a("),
        regex(r"(a)\1"),
        regex("a(?=b)"),
        regex(r"[^\s\S]"),
        regex(&format!("{}a{}", "(".repeat(50_000), ")".repeat(50_000))),
        regex(&"a".repeat(2 << 20)),
        ebnf(""),
        ebnf("root = a"),
        ebnf("root ::= other"),
        ebnf("root ::= \"a"),
        ebnf("root ::= [z-a]"),
        ebnf("root ::= \"a\" root ::= \"b\""),
        ebnf("root ::= root"),
        ebnf(&format!("root ::= {}\"a\"{}", "(".repeat(8000), ")".repeat(8000))),
        ebnf(&format!("root ::= {}", "(\"a\")".repeat(8192))),
        ("structural_tag", json!({"structural_tag": {"structures": [], "triggers": []}})),
        ("regex", json!({"json_schema": {}, "regex": "a"})),
        ("response_format", json!({"regex": "a", "response_format": {"type": "json_object"}})),
        ("response_format.json_schema", json!({"response_format": {"type": "json_schema"}})),
        ("thinking_token_budget", json!({"thinking_token_budget": 5})),
    ];
    let model = Model::byte_level();
    let mut server = Server::of(&model);
    assert_refused(&server, CHAT, chat(json!({})), &cases);
    server.exchange(CHAT, chat(json!({"regex": "a"})), &[EOS]);
}

#[test]
fn grammars_that_make_the_compiler_recurse_are_served() {
    let links = (0..8190).map(|rule| format!("r{rule} ::= r{}\n", rule + 1));
    let chained = format!("root ::= r0\n{} r8190 ::= \"b\" r8190?", String::from_iter(links));
    let optional = keys(500, |key| key.to_string());
    let model = Model::byte_level();
    let mut server = Server::of(&model);
    for fields in [
        json!({"ebnf": chained}),
        json!({"json_schema": {"properties": optional}}),
        json!({"json_schema": chain(80, |next| json!({"items": next}))}),
        json!({"json_schema": {"type": "array", "maxItems": 1_000_000_000}}),
        json!({"regex": "((a{1000}){1000}){1000}"}),
        json!({"regex": "[ab]*a[ab]{200}"}),
    ] {
        assert!(server.exchange(CHAT, chat(fields), &[EOS]).0.steering.grammar.is_some());
    }
}
