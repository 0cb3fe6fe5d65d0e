//! What cannot be served exactly stops start-up, with one line that names the cause.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use lockstep_tests::client::greedy;
use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::Fixture;
use lockstep_tests::process::Process;
use lockstep_tests::weights::prompt;
use serde_json::json;

const SHARD: &str = "model-00002-of-00003.safetensors";

fn assert_refused(model: &Path, flags: &str, cause: &str) {
    Process::spawn(&mut Launch::new(model).router(flags)).assert_refuses(cause);
}

/// Damage that ranks find must be told once, however many of them find it.
fn assert_ranks_refuse(model: &Path, cause: &str) {
    assert_refused(model, "", cause);
    assert_refused(model, "--tp 2", cause);
}

#[test]
fn dummy_weights_need_no_files() {
    for fixture in Fixture::all() {
        let model = fixture.write_description();
        let server = Launch::new(model.path()).serve("--load-format dummy --tp 2");
        let logprobs = server.generate(&greedy(&prompt("dummy", 20), 5)).meta_info.logprobs;
        let valid = logprobs.output_token_logprobs.iter().filter_map(|entry| entry.0);
        assert_eq!(valid.filter(|&logprob| logprob <= 0.0).count(), 5);
    }
}

#[test]
fn wrong_flags() {
    let model = Fixture::named("llama3").write();
    for (flags, cause) in [
        ("--no-such-flag", "--no-such-flag"),
        ("--tp 0", "--tp"),
        ("--dtype int4", "int4"),
        ("--context-length 1025", "--context-length"),
        ("--tp 2 --nnodes 2", "--dist-init-addr"),
        ("--tp 2 --nnodes 2 --node-rank 0", "--dist-init-addr"),
        ("--node-rank 1", "--dist-init-addr"),
    ] {
        assert_refused(model.path(), flags, cause);
    }
}

#[test]
fn sizes_beyond_reason() {
    let model = Fixture::named("qwen2").write_description();
    for flag in ["--chunked-prefill-size", "--max-running-requests", "--tp-size"] {
        assert_refused(model.path(), &format!("{flag} 2000000000"), flag);
    }
}

#[test]
fn settings_that_are_not_implemented() {
    for (field, value, cause) in [
        ("architectures", json!(["MambaForCausalLM"]), "MambaForCausalLM"),
        ("use_sliding_window", json!(true), "sliding window"),
        ("quantization_config", json!({"quant_method": "gptq", "bits": 4}), "gptq"),
        ("rope_scaling", json!({"rope_type": "longrope"}), "longrope"),
    ] {
        let mut fixture = Fixture::named("qwen2");
        fixture.config[field] = value;
        assert_refused(fixture.write_description().path(), "--load-format dummy", cause);
    }
}

#[test]
fn a_missing_folder() {
    let parent = tempfile::tempdir().unwrap();
    assert_refused(&parent.path().join("nowhere"), "", "nowhere");
}

#[test]
fn a_missing_file() {
    let fixture = Fixture::named("llama3");
    assert_ranks_refuse(fixture.write_description().path(), "model.safetensors");
    for name in ["config.json", "tokenizer.json", SHARD] {
        let model = fixture.write();
        fs::remove_file(model.path().join(name)).unwrap();
        assert_ranks_refuse(model.path(), name);
    }
}

#[test]
fn a_cut_off_file() {
    let fixture = Fixture::named("llama3");
    for name in ["config.json", "tokenizer.json", SHARD] {
        let model = fixture.write();
        let file = File::options().write(true).open(model.path().join(name)).unwrap();
        for length in [file.metadata().unwrap().len() - 2, 20, 0] {
            file.set_len(length).unwrap();
            assert_ranks_refuse(model.path(), name);
        }
    }
}

#[test]
fn a_missing_tensor() {
    for (model, name) in [
        ("llama3", "lm_head.weight"),
        ("qwen2", "model.layers.1.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.2.self_attn.q_norm.weight"),
    ] {
        let mut fixture = Fixture::named(model);
        fixture.tensors.retain(|tensor| tensor.name != name);
        assert_ranks_refuse(fixture.write().path(), name);
    }
}

#[test]
fn a_tensor_of_the_wrong_shape() {
    let name = "model.layers.1.mlp.up_proj.weight";
    // The first has the right size, and the second holds all that any rank would read.
    for shape in [[208, 304], [320, 208]] {
        let mut fixture = Fixture::named("llama3");
        fixture.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap().shape = shape.into();
        assert_ranks_refuse(fixture.write().path(), name);
    }
}

#[test]
fn a_failure_on_another_node() {
    let model = Fixture::named("llama3").write();
    fs::remove_file(model.path().join(SHARD)).unwrap();
    let launch = Launch::new(model.path());
    let router = Process::spawn(&mut launch.router_of(1, ""));
    let _worker = Process::spawn(&mut launch.worker(0));
    router.assert_refuses(SHARD);
}

#[test]
fn a_port_in_use() {
    let model = Fixture::named("llama3").write();
    let launch = Launch::new(model.path());
    let http = TcpListener::bind((Ipv4Addr::LOCALHOST, launch.port)).unwrap();
    Process::spawn(&mut launch.router("")).assert_refuses(&launch.port.to_string());
    drop(http);
    let _rendezvous = TcpListener::bind(&launch.rendezvous).unwrap();
    Process::spawn(&mut launch.router_of(1, "")).assert_refuses(&launch.rendezvous);
}
