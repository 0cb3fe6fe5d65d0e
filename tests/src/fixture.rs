//! The small models of fixtures/models, written out as checkpoints. It knows no architecture.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::reference::{Continuation, ScoredText, Tolerance};
use crate::weights::Tensor;

/// A model, and what transformers computes with it in float32.
#[derive(Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub config: Value,
    shards: usize,
    pub tensors: Vec<Tensor>,
    /// By the type that the model runs in.
    pub(crate) tolerances: BTreeMap<Dtype, Tolerance>,
    pub(crate) scored: Vec<ScoredText>,
    pub(crate) continued: Vec<Continuation>,
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        let config = read(&format!("models/{name}/config.json"));
        Self { config, ..read(&format!("models/{name}/reference.json")) }
    }

    /// Every fixture in turn. A failing test's output ends with the name of the one that failed.
    pub fn all() -> impl Iterator<Item = Self> {
        let folders = fs::read_dir(path("models")).unwrap();
        let mut names: Vec<_> = folders.map(|folder| folder.unwrap().file_name()).collect();
        names.sort();
        names.into_iter().map(|name| {
            println!("{}", name.display());
            Self::named(name.to_str().unwrap())
        })
    }

    /// A folder with everything but the weights.
    pub fn write_description(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            fs::copy(path("tokenizer").join(name), folder.path().join(name)).unwrap();
        }
        folder
    }

    /// A folder laid out as on the hub.
    pub fn write(&self) -> TempDir {
        let folder = self.write_description();
        if self.shards == 1 {
            write_tensors(&folder.path().join("model.safetensors"), &self.tensors);
            return folder;
        }
        let mut weight_map = Map::new();
        let shards = self.tensors.chunks(self.tensors.len().div_ceil(self.shards));
        for (number, tensors) in (1..).zip(shards) {
            let file = format!("model-{number:05}-of-{:05}.safetensors", self.shards);
            write_tensors(&folder.path().join(&file), tensors);
            weight_map.extend(tensors.iter().map(|tensor| (tensor.name.clone(), json!(file))));
        }
        let index = json!({"metadata": {}, "weight_map": weight_map});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        folder
    }
}

fn write_tensors(path: &Path, tensors: &[Tensor]) {
    let contents: Vec<_> = tensors.iter().map(Tensor::bytes).collect();
    let views = tensors.iter().zip(&contents).map(|(tensor, bytes)| {
        (&tensor.name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
    });
    let metadata = HashMap::from([("format".into(), "pt".into())]);
    safetensors::serialize_to_file(views, Some(metadata), path).unwrap();
}

fn path(name: &str) -> PathBuf {
    // A prebuilt test may run in a checkout somewhere else.
    let folder = std::env::var("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&folder).join("fixtures").join(name)
}

pub(crate) fn read<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap()
}
