//! config.json's own field names, and what each family means by leaving one out.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::attention::{GroupedFields, LatentFields};
use super::experts::ExpertFields;
use super::rope::Rope;
use super::{Attention, ModelConfig, TokenIds};

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    DeepseekV3,
}

const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "LlamaForCausalLM", "llama"),
    (Family::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Family::Qwen3, "Qwen3ForCausalLM", "qwen3"),
    (Family::Qwen3Moe, "Qwen3MoeForCausalLM", "qwen3_moe"),
    (Family::DeepseekV3, "DeepseekV3ForCausalLM", "deepseek_v3"),
];

#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    mlp_bias: Option<bool>,
    eos_token_id: Option<TokenIds>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

pub fn interpret(json: Value) -> Result<ModelConfig> {
    let (family, architecture, model_type) = family(&json)?;
    let fields: Fields = read(&json)?;
    fields.refuse_unimplemented(family)?;
    let fp8 = fields.quantization_config.as_ref().map(check_fp8).transpose()?.is_some();
    // What the products step by: a vector of 16, or half a block of FP8.
    let unit = if fp8 { 64 } else { 16 };
    let hidden = check_size("hidden_size", fields.hidden_size, unit)?;
    let layers = check_size("num_hidden_layers", fields.num_hidden_layers, 1)?;

    let trained_context = fields.max_position_embeddings.unwrap_or(match family {
        Family::Llama => 2048,
        Family::DeepseekV3 => 4096,
        Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => 32768,
    });
    let rope = Rope::new(read(&json)?, trained_context)?;
    let attention = if family == Family::DeepseekV3 {
        Attention::Latent(read::<LatentFields>(&json)?.interpret(&rope, unit)?)
    } else {
        let grouped = read::<GroupedFields>(&json)?.interpret(family, hidden)?;
        check_size("head_dim", grouped.head_dim, unit)?;
        Attention::Grouped(grouped)
    };
    let experts = match family {
        Family::Qwen3Moe | Family::DeepseekV3 => {
            read::<ExpertFields>(&json)?.interpret(family, layers, unit)?
        }
        Family::Llama | Family::Qwen2 | Family::Qwen3 => None,
    };
    Ok(ModelConfig {
        architecture: architecture.to_owned(),
        model_type: model_type.to_owned(),
        vocab: check_size("vocab_size", fields.vocab_size, 1)?,
        hidden,
        layers,
        attention,
        mlp_width: check_size("intermediate_size", fields.intermediate_size, unit)?,
        experts,
        fp8,
        f16: json["dtype"] == "float16" || json["torch_dtype"] == "float16",
        norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
        max_context: check_size("max_position_embeddings", rope.context(trained_context), 1)?,
        rope,
        tied_embeddings: fields.tie_word_embeddings.unwrap_or(false),
        eos_tokens: fields.eos_token_id.map(TokenIds::into_vec).unwrap_or_default(),
    })
}

/// Reads some of the fields. An error names the one at fault.
fn read<T: DeserializeOwned>(json: &Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(json)?)
}

/// The class decides, since one `model_type` also covers classifiers and embedding models.
fn family(json: &Value) -> Result<(Family, &'static str, &'static str)> {
    let name = json["architectures"][0].as_str().or(json["model_type"].as_str());
    let name = name.context("neither `architectures` nor `model_type` is given")?;
    match FAMILIES.iter().find(|&&(_, class, model_type)| name == class || name == model_type) {
        Some(&known) => Ok(known),
        None => {
            let known = FAMILIES.map(|(_, class, _)| class).join(", ");
            bail!("the architecture {name:?} is not supported; these are: {known}")
        }
    }
}

impl Fields {
    fn refuse_unimplemented(&self, family: Family) -> Result<()> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act {activation:?} is not supported"
        );
        ensure!(self.mlp_bias != Some(true), "mlp_bias is not supported");
        ensure!(
            self.use_sliding_window != Some(true)
                || family != Family::Qwen3Moe
                    && self.max_window_layers >= Some(self.num_hidden_layers),
            "use_sliding_window: sliding window attention is not supported"
        );
        match self.layer_types.iter().flatten().find(|kind| *kind != "full_attention") {
            Some(kind) => bail!("layer_types: {kind:?} layers are not supported"),
            None => Ok(()),
        }
    }
}

fn check_fp8(quantization: &Value) -> Result<()> {
    let wanted = [
        ("quant_method", json!("fp8"), true),
        ("weight_block_size", json!([128, 128]), true),
        ("fmt", json!("e4m3"), false),
        ("activation_scheme", json!("dynamic"), false),
    ];
    for (name, wanted, required) in wanted {
        let given = &quantization[name];
        ensure!(
            *given == wanted || given.is_null() && !required,
            "quantization_config: {name} {given} is not supported, only {wanted}"
        );
    }
    Ok(())
}

pub fn check_size(name: &str, size: usize, unit: usize) -> Result<usize> {
    const LARGEST: usize = 1 << 24;
    ensure!((1..=LARGEST).contains(&size), "{name} is {size}, outside 1 to {LARGEST}");
    ensure!(size.is_multiple_of(unit), "{name} is {size}, which is not a multiple of {unit}");
    Ok(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn llama_with(changes: Value) -> Result<ModelConfig> {
        let mut json = json!({
            "architectures": ["LlamaForCausalLM"], "vocab_size": 101, "hidden_size": 256,
            "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4,
        });
        json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        interpret(json)
    }

    #[test]
    fn old_and_new_rope_fields_mean_the_same() {
        let old = json!({"rope_theta": 1e6, "rope_scaling":
            {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}});
        let new = json!({"rope_scaling": null, "rope_parameters": {"rope_theta": 1e6,
            "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}});
        let config = llama_with(old).unwrap();
        assert_eq!(config, llama_with(new).unwrap());
        assert_eq!(config.max_context, 8192);
    }

    #[test]
    fn families_fill_in_what_is_left_out() {
        let attention = |class| llama_with(json!({"architectures": [class]})).unwrap().attention;
        let summary = |attention| match attention {
            Attention::Grouped(a) => (a.kv_heads, a.head_dim, a.qkv_bias, a.head_norms),
            Attention::Latent(_) => panic!("latent attention"),
        };
        assert_eq!(summary(attention("LlamaForCausalLM")), (4, 64, false, false));
        assert_eq!(summary(attention("Qwen2ForCausalLM")), (4, 64, true, false));
        assert_eq!(summary(attention("Qwen3ForCausalLM")), (4, 128, false, true));
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        let cases = [
            (json!({"architectures": ["LlamaForSequenceClassification"]}), "Classification"),
            (json!({"use_sliding_window": true, "max_window_layers": 1}), "sliding window"),
            (json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_attention"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}), "dynamic"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"quantization_config": {"quant_method": "fp8"}}), "weight_block_size"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"mlp_bias": true}), "mlp_bias"),
            (json!({"num_key_value_heads": 0}), "num_key_value_heads"),
            (json!({"hidden_size": "wide"}), "hidden_size"),
        ];
        for (changes, cause) in cases {
            let error = llama_with(changes).unwrap_err().to_string();
            assert!(error.contains(cause), "{error:?} does not name {cause}");
        }
    }
}
