//! Between text and tokens: the tokenizer, the chat template, stop strings, reasoning, tool calls,
//! and what the model's files say about generating. It knows nothing of HTTP or the engine.

mod conversation;
mod detokenizer;
mod patterns;
mod reasoning;
mod splitter;
mod stops;
mod tags;
mod template;
mod tojson;
mod tools;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use lockstep_common::files::ModelFiles;
use lockstep_common::grammar::Grammars;
use lockstep_common::ids::Token;
use lockstep_common::model::{ModelConfig, TokenIds};
use lockstep_common::sampling::Sampling;
use lockstep_common::settings::{SamplingDefaults, Settings};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::conversation::Conversation;
use self::conversation::{Sources, Templates};
pub use self::detokenizer::Detokenizer;
pub use self::patterns::PatternScanner;
pub use self::reasoning::{Opening, Reasoning, Turn};
pub use self::splitter::{Aside, Layout, Splitter};
pub use self::stops::StopScanner;
pub use self::tags::StructuralTag;
pub use self::template::Object;
use self::tools::Format;
pub use self::tools::{CallPart, CallSyntax, Demand, Tool, call_grammar};
pub use self::vocabulary::{Piece, Vocabulary};

/// A draw from the model's own distribution.
pub const PLAIN_SAMPLING: Sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };

pub struct Text {
    pub vocabulary: Vocabulary,
    /// Every token that one of the model's files says ends an answer.
    pub eos_tokens: Vec<Token>,
    /// How the model's makers would have it sampled in chat.
    pub chat_sampling: Sampling,
    pub grammars: Grammars,
    /// None if the model is not known to reason.
    pub reasoning: Option<Reasoning>,
    templates: Option<Templates>,
}

impl Text {
    pub fn load(files: &ModelFiles, model: &ModelConfig, settings: &Settings) -> Result<Self> {
        let vocabulary = Vocabulary::load(files, model.vocab)?;
        let generation: GenerationConfig = optional(files, "generation_config.json")?;
        let config: Object = optional(files, "tokenizer_config.json")?;
        let named_tokens = named_tokens([&optional(files, "special_tokens_map.json")?, &config]);

        let mut eos_tokens = BTreeSet::from_iter(model.eos_tokens.iter().copied());
        eos_tokens.extend(generation.eos_token_id.clone().into_iter().flat_map(TokenIds::into_vec));
        eos_tokens.extend(named_tokens.get("eos_token").and_then(|eos| vocabulary.token(eos)));
        eos_tokens.retain(|&token| (token as usize) < model.vocab);

        let format = Format::named(settings.tool_call_parser.as_deref())?;
        let sources = Sources::find(files, &config, settings.chat_template.as_deref())?;
        let templates = sources.as_ref().map(|it| Templates::new(it, &named_tokens, format));
        let templates = templates.transpose().with_context(|| match &settings.chat_template {
            Some(chosen) => format!("the chat template {chosen}"),
            None => format!("the chat template in {}", files.folder().display()),
        })?;
        let source = sources.as_ref().map_or("", |sources| &sources.0);
        Ok(Self {
            reasoning: Reasoning::choose(
                settings.reasoning_parser.as_deref(),
                source,
                &vocabulary,
            )?,
            vocabulary,
            eos_tokens: Vec::from_iter(eos_tokens),
            chat_sampling: match settings.sampling_defaults {
                SamplingDefaults::Model => generation.sampling(),
                SamplingDefaults::Openai => PLAIN_SAMPLING,
            },
            grammars: Grammars::new(files.clone(), model.vocab),
            templates,
        })
    }

    /// The tokens of a conversation, up to where the model takes over.
    pub fn chat_prompt(&self, conversation: Conversation) -> Result<Vec<Token>> {
        // The template writes the BOS, so the tokenizer must not add another.
        self.vocabulary.encode(&self.templates()?.render(conversation)?, false)
    }

    pub fn tool_format(&self) -> Result<&'static Format> {
        Ok(self.templates()?.tool_format())
    }

    fn templates(&self) -> Result<&Templates> {
        self.templates.as_ref().context("the model has no chat template; see --chat-template")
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
