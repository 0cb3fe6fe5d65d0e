//! Between text and tokens: the tokenizer, the chat template, stop strings, and what the model's
//! files say about generating. It knows nothing of HTTP or the engine.

mod detokenizer;
mod stops;
mod template;
mod tojson;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use lockstep_common::files::ModelFiles;
use lockstep_common::ids::Token;
use lockstep_common::model::{ModelConfig, TokenIds};
use lockstep_common::sampling::Sampling;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::detokenizer::Detokenizer;
pub use self::stops::StopScanner;
use self::template::ChatTemplate;
pub use self::template::Object;
pub use self::vocabulary::{Piece, Vocabulary};

/// A draw from the model's own distribution.
pub const PLAIN_SAMPLING: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

pub struct Text {
    pub vocabulary: Vocabulary,
    /// Every token that one of the model's files says ends an answer.
    pub eos_tokens: Vec<Token>,
    /// How the model's makers would have it sampled in chat.
    pub chat_sampling: Sampling,
    template: Option<ChatTemplate>,
}

impl Text {
    pub fn load(files: &ModelFiles, model: &ModelConfig) -> Result<Self> {
        let vocabulary = Vocabulary::load(files, model.vocab)?;
        let generation: GenerationConfig = optional(files, "generation_config.json")?;
        let config: Object = optional(files, "tokenizer_config.json")?;
        let named_tokens = named_tokens([&optional(files, "special_tokens_map.json")?, &config]);

        let mut eos_tokens = BTreeSet::from_iter(model.eos_tokens.iter().copied());
        eos_tokens.extend(generation.eos_token_id.clone().into_iter().flat_map(TokenIds::into_vec));
        eos_tokens.extend(named_tokens.get("eos_token").and_then(|eos| vocabulary.token(eos)));
        eos_tokens.retain(|&token| (token as usize) < model.vocab);

        let template = template_source(files, &config)?
            .map(|source| ChatTemplate::new(&source, &named_tokens))
            .transpose()
            .with_context(|| format!("the chat template in {}", files.folder().display()))?;
        let (eos_tokens, chat_sampling) = (Vec::from_iter(eos_tokens), generation.sampling());
        Ok(Self { vocabulary, eos_tokens, chat_sampling, template })
    }

    /// The tokens of a conversation, up to where the assistant's answer begins.
    pub fn chat_prompt(&self, messages: Vec<Object>, variables: Object) -> Result<Vec<Token>> {
        let template = self.template.as_ref().context("the model has no chat template")?;
        // The template writes the BOS, so the tokenizer must not add another.
        self.vocabulary.encode(&template.render(messages, variables)?, false)
    }
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

impl GenerationConfig {
    fn sampling(&self) -> Sampling {
        let plain = PLAIN_SAMPLING;
        Sampling {
            temperature: self.temperature.unwrap_or(plain.temperature),
            top_k: self.top_k.and_then(|top_k| top_k.try_into().ok()).unwrap_or(plain.top_k),
            top_p: self.top_p.unwrap_or(plain.top_p),
            min_p: self.min_p.unwrap_or(plain.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(plain.repetition_penalty),
            ..plain
        }
    }
}

fn optional<T: DeserializeOwned + Default>(files: &ModelFiles, name: &str) -> Result<T> {
    if files.has(name) { files.json(name) } else { Ok(T::default()) }
}

/// `bos_token` and its like, written as a string or as an object. The later file wins.
fn named_tokens(files: [&Object; 2]) -> BTreeMap<String, String> {
    let entries = files.into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let spelling = |token: &Value| Some(token.get("content").unwrap_or(token).as_str()?.to_owned());
    entries.filter_map(|(name, token)| Some((name.clone(), spelling(token)?))).collect()
}

/// As in transformers, the file wins, and of several named templates the one named "default".
fn template_source(files: &ModelFiles, config: &Object) -> Result<Option<String>> {
    let file = "chat_template.jinja";
    if files.has(file) {
        return files.text(file).map(Some);
    }
    let source = match config.get("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        source => source,
    };
    Ok(source.and_then(Value::as_str).map(str::to_owned))
}
