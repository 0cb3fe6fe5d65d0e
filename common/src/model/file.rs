//! config.json's own field names, and what each family means by leaving one out.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::rope::{Rope, RopeFields};
use super::{Attention, ModelConfig, TokenIds};

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

const FAMILIES: [(Family, &str, &str); 3] = [
    (Family::Llama, "LlamaForCausalLM", "llama"),
    (Family::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Family::Qwen3, "Qwen3ForCausalLM", "qwen3"),
];

#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    eos_token_id: Option<TokenIds>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

pub fn interpret(json: Value) -> Result<ModelConfig> {
    let (family, architecture) = family(&json)?;
    let fields: Fields = serde_path_to_error::deserialize(&json)?;
    fields.refuse_unimplemented()?;
    let default_context = if family == Family::Llama { 2048 } else { 32768 };
    let trained_context = fields.max_position_embeddings.unwrap_or(default_context);
    let rope_fields: RopeFields = serde_path_to_error::deserialize(&json)?;
    let rope = Rope::new(rope_fields, trained_context)?;
    let config = ModelConfig {
        architecture: architecture.to_owned(),
        vocab: fields.vocab_size,
        hidden: fields.hidden_size,
        layers: fields.num_hidden_layers,
        attention: fields.attention(family)?,
        mlp_width: fields.intermediate_size,
        norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
        max_context: rope.context(trained_context),
        rope,
        tied_embeddings: fields.tie_word_embeddings.unwrap_or(false),
        eos_tokens: fields.eos_token_id.map(TokenIds::into_vec).unwrap_or_default(),
    };
    check_sizes(&config)?;
    Ok(config)
}

/// The class decides, since one `model_type` also covers classifiers and embedding models.
fn family(json: &Value) -> Result<(Family, &'static str)> {
    let name = json["architectures"][0].as_str().or(json["model_type"].as_str());
    let name = name.context("neither `architectures` nor `model_type` is given")?;
    match FAMILIES.iter().find(|&&(_, class, model_type)| name == class || name == model_type) {
        Some(&(family, class, _)) => Ok((family, class)),
        None => {
            let known = FAMILIES.map(|(_, class, _)| class).join(", ");
            bail!("the architecture {name:?} is not supported; these are: {known}")
        }
    }
}

impl Fields {
    fn refuse_unimplemented(&self) -> Result<()> {
        if let Some(quantization) = &self.quantization_config {
            let method = &quantization["quant_method"];
            bail!("quantization_config: the quantization method {method} is not supported");
        }
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act {activation:?} is not supported"
        );
        ensure!(self.mlp_bias != Some(true), "mlp_bias is not supported");
        ensure!(
            self.use_sliding_window != Some(true)
                || self.max_window_layers >= Some(self.num_hidden_layers),
            "use_sliding_window: sliding window attention is not supported"
        );
        match self.layer_types.iter().flatten().find(|kind| *kind != "full_attention") {
            Some(kind) => bail!("layer_types: {kind:?} layers are not supported"),
            None => Ok(()),
        }
    }

    fn attention(&self, family: Family) -> Result<Attention> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        );
        let default_dim = if family == Family::Qwen3 { 128 } else { self.hidden_size / heads };
        let bias = family != Family::Qwen2 && self.attention_bias == Some(true);
        Ok(Attention {
            heads,
            kv_heads,
            head_dim: self.head_dim.unwrap_or(default_dim),
            qkv_bias: bias || family == Family::Qwen2,
            output_bias: bias,
            head_norms: family == Family::Qwen3,
        })
    }
}

fn check_sizes(config: &ModelConfig) -> Result<()> {
    const LARGEST: usize = 1 << 24;
    let sizes = [
        ("vocab_size", config.vocab, 1),
        ("num_hidden_layers", config.layers, 1),
        ("num_attention_heads", config.attention.heads, 1),
        ("max_position_embeddings", config.max_context, 1),
        ("hidden_size", config.hidden, 16),
        ("intermediate_size", config.mlp_width, 16),
        ("head_dim", config.attention.head_dim, 32),
    ];
    for (name, size, unit) in sizes {
        ensure!((1..=LARGEST).contains(&size), "{name} is {size}, outside 1 to {LARGEST}");
        ensure!(size.is_multiple_of(unit), "{name} is {size}, which is not a multiple of {unit}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
        let summary = |a: Attention| (a.kv_heads, a.head_dim, a.qkv_bias, a.head_norms);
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
