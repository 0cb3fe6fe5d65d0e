//! SGLang's command lines, and the pages that list the flags.

use anyhow::Result;
use clap::{Arg, CommandFactory, Parser};

use super::*;

#[derive(Debug, Parser)]
struct Flags {
    #[command(flatten)]
    cluster: Settings,
    #[command(flatten)]
    node: NodeSettings,
}

fn parse(flags: &str) -> Result<Settings> {
    let words = ["router", "--model", "m"].into_iter().chain(flags.split_whitespace());
    let parsed = layers::parse_from::<Flags>(words.map(Into::into).collect(), Default::default());
    let settings = parsed?.settings.cluster;
    settings.check().map(|()| settings)
}

#[test]
fn prefixes_aliases_and_both_value_forms_work() {
    let flags = "--tp 16 --dp=4 --ep 2 --enable-dp --nccl-init node0:5 --mem-fraction=0.5 \
                 --context-len 99 --quant fp8 --kv-cache-dtype bfloat16 --dtype half --host 0.0.0.0";
    let settings = parse(flags).unwrap();
    assert_eq!((settings.tp_size, settings.attention_groups(), settings.ep_size), (16, 4, 2));
    assert_eq!(settings.dist_init_addr.as_deref(), Some("node0:5"));
    assert_eq!((settings.mem_fraction_static, settings.context_length), (0.5, Some(99)));
    assert_eq!(settings.quantization, Some(Quantization::Fp8));
    assert_eq!(parse("--tp 8 --attn-dp-size 8").unwrap().attention_groups(), 8);
}

#[test]
fn flags_without_a_meaning_are_each_logged() {
    let flags = "--trust-remote-code --pp 1 --schedule-policy lpm --page-size=64 \
                 --attention-backend fa3 --grammar-backend xgrammar --cuda-graph-max-bs 8 \
                 --cuda-graph-bs 1 2 4 --disable-overlap --enable-torch-compile --enable-metrics \
                 --speculative-algo None --speculative-draft-model d --speculative-num-steps 3 \
                 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4 \
                 --speculative-token-map map.pt";
    let settings = parse(flags).unwrap();
    assert_eq!(settings.ignored.0.len(), flags.matches("--").count());
    assert!(settings.ignored.0[0].starts_with("--trust-remote-code has no effect"));
    assert_eq!(Settings { ignored: Ignored::default(), ..settings }, parse("").unwrap());
}

#[test]
fn what_is_lacking_is_refused_by_name() {
    for (flags, named) in [
        ("--speculative-algo EAGLE", "--speculative-algorithm \"EAGLE\" is not supported"),
        ("--enable-lora", "--enable-lora is not supported"),
        ("--lora-paths a=b c=d", "--lora-paths"),
        ("--pipeline-parallel-size 2", "--pp-size"),
        ("--schedule-policy priority", "--schedule-policy"),
        ("--tp 2 --dp 2", "replicas"),
        ("--tp 4 --attn-dp-size 3", "--attn-dp-size"),
        ("--tp 4 --attn-dp-size 4 --enable-dp-attention --dp 2", "contradicts"),
        ("--dtype float32", "'float32' for '--dtype"),
        ("--quantization awq", "'awq' for '--quantization"),
        ("--load-format gguf", "'gguf' for '--load-format"),
        ("--chunked-prefill-size -2", "--chunked-prefill-size"),
    ] {
        let error = parse(flags).unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn a_step_is_the_chunk_within_the_prefill_budget() {
    for (flags, tokens) in [
        ("", 8192),
        ("--max-prefill-tokens 1000", 1000),
        ("--max-prefill-tokens 32768", 8192),
        ("--chunked-prefill-size 32768", 32768),
        ("--chunked-prefill-size -1", 16384),
        ("--chunked-prefill-size=-1 --max-prefill-tokens 65536", 65536),
    ] {
        assert_eq!(parse(flags).unwrap().step_tokens(true), tokens, "{flags}");
    }
}

/// The flags that `--help` hides, or else those that it shows.
fn arguments(hidden: bool) -> Vec<Arg> {
    Flags::command().get_arguments().filter(|arg| arg.is_hide_set() == hidden).cloned().collect()
}

fn names(arg: &Arg) -> impl Iterator<Item = String> {
    let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    names.map(|name| format!("`--{name}`"))
}

fn page(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A setting as docs/settings.md lists it.
fn row(arg: &Arg) -> String {
    let help = arg.get_help().unwrap().to_string();
    let (meaning, default) = match (help.split_once(" [default: "), arg.get_default_values()) {
        (Some((meaning, default)), _) => (meaning, default.trim_end_matches(']')),
        _ if !arg.get_action().takes_values() => (&*help, "off"),
        (None, [default]) => (&*help, default.to_str().unwrap()),
        _ => (&*help, if arg.is_required_set() { "required" } else { "none" }),
    };
    let values = arg.get_possible_values();
    let values: Vec<_> = values.iter().map(|value| format!("`{}`", value.get_name())).collect();
    let values = match values.is_empty() || !arg.get_action().takes_values() {
        true => String::new(),
        false => format!(". One of {}", values.join(", ")),
    };
    format!("| {} | {default} | {meaning}{values} |", names(arg).collect::<Vec<_>>().join(", "))
}

#[test]
fn the_settings_page_lists_every_setting_and_no_other() {
    let rows: Vec<_> = arguments(false).iter().map(row).collect();
    let page = page("settings.md");
    let listed: Vec<_> = page.lines().filter(|line| line.starts_with("| `--")).collect();
    assert!(listed == rows, "docs/settings.md should list:\n{}", rows.join("\n"));
}

#[test]
fn the_sglang_page_names_every_hidden_flag() {
    let page = page("sglang.md");
    for name in arguments(true).iter().flat_map(names) {
        assert!(page.contains(&name), "docs/sglang.md lacks {name}");
    }
}
