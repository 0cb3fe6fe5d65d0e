//! A model's folder without weights, with a small tokenizer of either family.

use lockstep_common::files::ModelFiles;
use lockstep_common::ids::Token;
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::Settings;
use lockstep_router::text::Text;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::server::settings;

pub const BOS: Token = 256;
pub const EOS: Token = 257;
/// The first of the tokens that are longer than a byte.
pub const WORD: Token = 258;
/// The first id that the byte-level tokenizer has free.
pub const MARKER: Token = 261;
/// More than the tokenizers have.
pub const VOCAB: usize = 270;

pub struct Model(TempDir);

/// In both tokenizers, the first 256 ids are the bytes.
pub fn bytes(text: &str) -> Vec<Token> {
    text.bytes().map(Token::from).collect()
}

impl Model {
    /// Its longer tokens are " a", the first two bytes of "€", and the last of those with "x".
    pub fn byte_level() -> Self {
        let mut spare = '\u{100}'..;
        let letters = (0..=255).map(|byte| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
            _ => spare.next().unwrap().to_string(),
        });
        let step = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": true});
        let merges = json!([["Ġ", "a"], ["â", "Ĥ"], ["¬", "x"]]);
        let mut tokenizer = tokenizer(letters.collect(), &["Ġa", "âĤ", "¬x"], merges);
        tokenizer["pre_tokenizer"] = step.clone();
        tokenizer["decoder"] = step;
        Self::with(tokenizer)
    }

    /// Laid out as Llama 2's. Its longer tokens are " a", " ", "a", "  " and "é".
    pub fn sentencepiece() -> Self {
        let letters = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
        let merges = json!([["▁", "a"], ["▁", "▁"]]);
        let mut tokenizer = tokenizer(letters, &["▁a", "▁", "a", "▁▁", "é"], merges);
        tokenizer["model"]["byte_fallback"] = json!(true);
        tokenizer["pre_tokenizer"] = json!({
            "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false,
        });
        tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]});
        Self::with(tokenizer)
    }

    fn with(tokenizer: Value) -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCAB,
            "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
            "num_attention_heads": 1, "max_position_embeddings": 4096, "eos_token_id": EOS,
        });
        let template = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }};\
                        {% if m.role == 'cat' %}{{ raise_exception('no cats') }}{% endif %}\
                        {% endfor %}";
        let named = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
        Self(TempDir::new().unwrap())
            .file("tokenizer.json", tokenizer)
            .file("config.json", config)
            .file("tokenizer_config.json", named)
    }

    /// Adds special tokens, from the id [`MARKER`] on.
    pub fn with_markers(self, markers: &[&str]) -> Self {
        let source = std::fs::read_to_string(self.0.path().join("tokenizer.json")).unwrap();
        let mut tokenizer: Value = source.parse().unwrap();
        for (id, marker) in (MARKER..).zip(markers) {
            let mut token = tokenizer["added_tokens"][0].clone();
            (token["id"], token["content"]) = (json!(id), json!(marker));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
        self.file("tokenizer.json", tokenizer)
    }

    pub fn file(self, name: &str, content: impl ToString) -> Self {
        std::fs::write(self.0.path().join(name), content.to_string()).unwrap();
        self
    }

    pub fn config(&self) -> anyhow::Result<ModelConfig> {
        ModelConfig::read(&ModelFiles::at(self.0.path()))
    }

    pub fn load(&self) -> anyhow::Result<Text> {
        self.load_with(&settings(""))
    }

    pub fn load_with(&self, settings: &Settings) -> anyhow::Result<Text> {
        let files = ModelFiles::at(self.0.path());
        Text::load(&files, &ModelConfig::read(&files)?, settings)
    }

    /// The library's own decoding of a whole sequence.
    pub fn decoder(&self) -> impl Fn(&[Token]) -> String + use<> {
        let tokenizer = tokenizers::from_file(self.0.path().join("tokenizer.json")).unwrap();
        move |tokens| tokenizer.decode(tokens, &Default::default()).unwrap()
    }
}

/// It puts a BOS before every text.
fn tokenizer(letters: Vec<String>, words: &[&str], merges: Value) -> Value {
    let spellings = letters.iter().map(String::as_str).chain(["<s>", "</s>"]);
    let vocab: Value = spellings.chain(words.iter().copied()).zip(0..).collect();
    let special = |id, content| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let single = json!([
        {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
    ]);
    json!({
        "version": "1.0",
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}
