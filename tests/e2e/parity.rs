//! Every fixture agrees with transformers, however it is split and whichever kernels run it.

use std::env;
use std::path::Path;

use lockstep_tests::client::{greedy, scoring};
use lockstep_tests::cluster::{Cluster, Launch};
use lockstep_tests::fixture::Fixture;
use lockstep_tests::reference::differences;
use lockstep_tests::weights::prompt;
use safetensors::Dtype;

fn assert_agree(fixtures: impl IntoIterator<Item = Fixture>, serve: impl Fn(&Path) -> Cluster) {
    for fixture in fixtures {
        let folder = fixture.write();
        let cluster = serve(folder.path());
        fixture.assert_parity(&cluster);
        // Recovery would hide a rank that crashes on some batches.
        assert!(cluster.processes.iter().all(|process| !process.output().contains("recovering")));
    }
}

/// A simulated GPU is slow, so most tests give it only the most awkward fixture of each kind.
fn fixtures() -> Box<dyn Iterator<Item = Fixture>> {
    match env::var_os("GPUSIM") {
        Some(_) => Box::new(["llama-yarn", "deepseek-v3-fp8"].into_iter().map(Fixture::named)),
        None => Box::new(Fixture::all()),
    }
}

fn assert_all_agree(serve: impl Fn(&Path) -> Cluster) {
    assert_agree(fixtures(), serve);
}

fn assert_mixtures_agree(serve: impl Fn(&Path) -> Cluster) {
    assert_agree(fixtures().filter(|it| it.config.get("num_experts_per_tok").is_some()), serve);
}

#[test]
fn one_rank() {
    assert_agree(Fixture::all(), |model| Launch::new(model).serve(""));
}

#[test]
fn two_ranks() {
    assert_all_agree(|model| Launch::new(model).serve("--tp 2"));
}

#[test]
fn two_nodes() {
    assert_all_agree(|model| Launch::new(model).serve_nodes(2, "--tp 2"));
}

/// No fixture has four KV heads, and one has only three heads.
#[test]
fn more_ranks_than_kv_heads() {
    assert_all_agree(|model| Launch::new(model).serve_nodes(2, "--tp 4"));
}

#[test]
fn expert_parallelism() {
    assert_mixtures_agree(|model| Launch::new(model).serve("--tp 2 --ep-size 2"));
}

#[test]
fn attention_groups() {
    let flags = "--tp 2 --enable-dp-attention --dp-size 2";
    assert_mixtures_agree(|model| Launch::new(model).serve(flags));
}

#[test]
fn attention_groups_of_two_ranks_with_expert_parallelism() {
    let flags = "--tp 4 --enable-dp-attention --dp-size 2 --ep-size 2";
    assert_mixtures_agree(|model| Launch::new(model).serve_nodes(2, flags));
}

#[test]
fn an_fp8_cache() {
    for (name, cache) in [
        ("qwen3-moe", "fp8_e4m3"),
        ("qwen3-moe", "fp8_e5m2"),
        ("deepseek-v3", "fp8_e5m2"),
        ("deepseek-v3-fp8", "fp8_e4m3"),
    ] {
        println!("{name} with {cache}");
        let (fixture, flags) = (Fixture::named(name), format!("--kv-cache-dtype {cache}"));
        let tolerance = fixture.tolerance(Dtype::BF16, Some(cache));
        fixture.assert_parity_within(tolerance, &Launch::new(fixture.write().path()).serve(&flags));
    }
}

#[test]
fn small_steps_without_graphs() {
    let flags = "--chunked-prefill-size 37 --disable-cuda-graph";
    assert_all_agree(|model| Launch::new(model).serve(flags));
}

#[test]
fn in_the_other_type() {
    for (name, flags, dtype) in
        [("llama3", "--dtype float16", Dtype::F16), ("qwen2", "--dtype bfloat16", Dtype::BF16)]
    {
        let fixture = Fixture::named(name);
        fixture.assert_parity_in(dtype, &Launch::new(fixture.write().path()).serve(flags));
    }
}

mod cpu {
    use super::*;

    #[test]
    fn three_ranks() {
        assert_all_agree(|model| Launch::on_cpu(model).serve("--tp 3"));
    }

    #[test]
    fn more_ranks_than_heads() {
        assert_all_agree(|model| Launch::on_cpu(model).serve("--tp 8"));
    }

    /// Dense models too, and groups that get no request at times.
    #[test]
    fn three_attention_groups() {
        let flags = "--tp 3 --enable-dp-attention --dp-size 3";
        assert_all_agree(|model| Launch::on_cpu(model).serve(flags));
    }

    #[test]
    fn sixteen_ranks_with_deepseeks_counts_of_heads_and_experts() {
        let fixture = Fixture::named(Fixture::WIDE);
        let (model, request) = (fixture.write(), scoring(greedy(&prompt("wide", 60), 1)));
        let scores = |nodes, flags| {
            let server = Launch::on_cpu(model.path()).serve_nodes(nodes, flags);
            fixture.assert_parity(&server);
            server.generate(&request).meta_info.logprobs.input_token_logprobs.split_off(1)
        };
        let alone: Vec<_> = scores(1, "--tp 1").iter().filter_map(|entry| entry.0).collect();
        for flags in ["--tp 16", "--tp 16 --enable-dp-attention --dp-size 4 --ep-size 16"] {
            let errors = differences(&scores(2, flags), &alone);
            fixture.tolerance(Dtype::BF16, None).assert_covers(flags, &errors);
        }
    }

    /// The other tests run the best kernels that this machine has.
    #[test]
    fn simpler_kernels() {
        #[cfg(target_arch = "x86_64")]
        let has_avx2 = is_x86_feature_detected!("avx2");
        #[cfg(not(target_arch = "x86_64"))]
        let has_avx2 = false;

        for isa in ["portable"].into_iter().chain(has_avx2.then_some("avx2")) {
            println!("{isa}");
            assert_all_agree(|model| Launch::on_cpu(model).env("LOCKSTEP_CPU_ISA", isa).serve(""));
        }
    }
}
