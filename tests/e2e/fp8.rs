//! FP8 costs a real model little, and a checkpoint that is not as DeepSeek's are is refused.

use std::fs;

use lockstep_tests::cluster::Launch;
use lockstep_tests::fixture::{self, Fixture};
use lockstep_tests::process::Process;
use lockstep_tests::reference::Chats;
use lockstep_tests::weights::Tensor;
use safetensors::Dtype;
use serde_json::json;

const EXPERT: &str = "model.layers.1.mlp.experts.14.down_proj.weight";

fn assert_refused(cause: &str, damage: impl FnOnce(&mut Fixture)) {
    let mut fixture = Fixture::named("deepseek-v3-fp8");
    damage(&mut fixture);
    let model = fixture.write();
    Process::spawn(&mut Launch::new(model.path()).router("")).assert_refuses(cause);
}

fn tensor<'a>(fixture: &'a mut Fixture, name: &str) -> &'a mut Tensor {
    fixture.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
}

#[test]
fn missing_scales() {
    for weight in [EXPERT, "model.layers.0.self_attn.kv_b_proj.weight"] {
        let name = format!("{weight}_scale_inv");
        assert_refused(&name, |fixture| fixture.tensors.retain(|tensor| tensor.name != name));
    }
}

#[test]
fn misshapen_scales() {
    let name = format!("{EXPERT}_scale_inv");
    // Transposed, without the partial blocks, and one for the whole matrix.
    for shape in [vec![2, 3], vec![2, 1], vec![]] {
        assert_refused(&name, |fixture| tensor(fixture, &name).shape = shape);
    }
}

#[test]
fn another_kind_of_quantization() {
    for (field, value) in [
        ("weight_block_size", json!([64, 64])),
        ("activation_scheme", json!("static")),
        ("fmt", json!("e5m2")),
    ] {
        assert_refused(field, |fixture| fixture.config["quantization_config"][field] = value);
    }
}

#[test]
fn weights_that_the_config_does_not_describe() {
    assert_refused("F8_E4M3", |fixture| fixture.config["quantization_config"] = json!(null));
    assert_refused("model.layers.1.mlp", |fixture| tensor(fixture, EXPERT).dtype = Dtype::BF16);
}

mod smollm2 {
    use super::*;

    fn perplexity(cache: &str) -> f64 {
        let server =
            Launch::new(Chats::smollm2().model).serve(&format!("--kv-cache-dtype {cache}"));
        let reply = server.generate(&json!({
            "text": fs::read_to_string(fixture::path("essay.txt")).unwrap(),
            "return_logprob": true, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 0},
        }));
        let scored = &reply.meta_info.logprobs.input_token_logprobs[1..];
        let sum: f64 = scored.iter().map(|entry| entry.0.unwrap()).sum();
        let perplexity = (-sum / scored.len() as f64).exp();
        println!("{cache}: a perplexity of {perplexity:.3} over {} tokens", scored.len());
        perplexity
    }

    #[test]
    fn an_fp8_cache_keeps_the_perplexity() {
        let [plain, e4m3, e5m2] = ["auto", "fp8_e4m3", "fp8_e5m2"].map(perplexity);
        assert!(e4m3 != plain && e5m2 != e4m3, "the flag makes no difference");
        assert!((e4m3 / plain - 1.0).abs() < 0.02);
    }
}
