//! A model's folder: the user's own, or a snapshot in the Hugging Face cache.

mod digest;
mod hub;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";
const TOKENIZER_FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// Which of a hub model's files a process needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The tokenizer and the chat template.
    Tokenizer,
    /// Those and the configuration.
    Description,
    /// Those and the weights.
    Weights,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelFiles {
    folder: PathBuf,
    tokenizer_folder: Option<PathBuf>,
}

impl ModelFiles {
    /// Finds a model by folder or hub name, and downloads what the cache lacks.
    pub async fn locate(model_path: &str, need: Need) -> Result<Self> {
        if Path::new(model_path).is_dir() {
            return Ok(Self::at(model_path));
        }
        ensure!(hub::is_name(model_path), "the model path {model_path:?} is not a folder");
        hub::snapshot(model_path, need).await.with_context(|| {
            format!("the model path {model_path:?} is not a folder, and downloading it failed")
        })
    }

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), tokenizer_folder: None }
    }

    /// Takes the tokenizer's files from another folder or hub name, if one is given.
    pub async fn with_tokenizer(self, path: Option<&str>) -> Result<Self> {
        let Some(path) = path else { return Ok(self) };
        let tokenizer = Self::locate(path, Need::Tokenizer).await.context("--tokenizer-path")?;
        Ok(Self { tokenizer_folder: Some(tokenizer.folder), ..self })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        let other = self.tokenizer_folder.as_ref().filter(|_| TOKENIZER_FILES.contains(&name));
        other.unwrap_or(&self.folder).join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn text(&self, name: &str) -> Result<String> {
        read_text(&self.path(name))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        let mut parser = serde_json::Deserializer::from_str(&text);
        let context = || format!("cannot read {}", self.path(name).display());
        let value = serde_path_to_error::deserialize(&mut parser).with_context(context)?;
        parser.end().with_context(context)?;
        Ok(value)
    }

    /// The safetensors files that the checkpoint consists of, whether they are there or not.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        // Like transformers, prefer the single file to an index that an earlier save left behind.
        if self.has(WEIGHTS) || !self.has(WEIGHT_INDEX) {
            return Ok(vec![self.path(WEIGHTS)]);
        }
        let index: Index = self.json(WEIGHT_INDEX)?;
        let names: BTreeSet<_> = index.weight_map.into_values().collect();
        Ok(names.iter().map(|name| self.path(name)).collect())
    }
}

/// Reads a UTF-8 file, without the byte order mark that Windows editors put first.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
