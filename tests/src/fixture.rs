//! The small models of fixtures/models, written out as checkpoints. It knows no architecture.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{env, fs};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::cluster::on_gpu;
use crate::reference::{Continuation, ScoredText, Tolerance};
use crate::weights::Tensor;

/// A model, and what transformers computes with it in float32.
#[derive(Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub config: Value,
    shards: usize,
    pub tensors: Vec<Tensor>,
    /// By the rounding that the server does, as fixtures/make.py names it.
    tolerances: BTreeMap<String, Tolerance>,
    pub(crate) scored: Vec<ScoredText>,
    pub(crate) continued: Vec<Continuation>,
}

impl Fixture {
    /// Has DeepSeek-V3's counts of heads and experts, which makes it too large for every test.
    pub const WIDE: &str = "deepseek-v3-wide";

    pub fn named(name: &str) -> Self {
        let config = read(&format!("models/{name}/config.json"));
        let listed: Self = read(&format!("models/{name}/reference.json"));
        let tensors = listed.tensors.into_iter().flat_map(Tensor::one_by_one).collect();
        Self { config, tensors, ..listed }
    }

    /// Every small fixture in turn. A failing test's output ends with the name of the one at fault.
    pub fn all() -> impl Iterator<Item = Self> {
        let folders = fs::read_dir(path("models")).unwrap();
        let mut names: Vec<_> = folders.map(|folder| folder.unwrap().file_name()).collect();
        names.sort();
        names.into_iter().filter(|name| name != Self::WIDE).map(|name| {
            println!("{}", name.display());
            Self::named(name.to_str().unwrap())
        })
    }

    /// For a server that runs in `dtype`, with this `--kv-cache-dtype` if any.
    pub fn tolerance(&self, dtype: Dtype, cache: Option<&str>) -> Tolerance {
        // A GPU multiplies FP8 weights by FP8 activations, and a CPU by 16-bit ones.
        let fp8 = on_gpu() && self.config.get("quantization_config").is_some();
        let dtype = dtype.to_string();
        let rounding = [Some(&*dtype), fp8.then_some("FP8 activations"), cache];
        self.tolerances[&rounding.into_iter().flatten().collect::<Vec<_>>().join(", ")]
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

/// A file or folder, from tests/fixtures.
pub fn path(name: &str) -> PathBuf {
    // A prebuilt test may run in a checkout somewhere else.
    let folder = env::var("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&folder).join("fixtures").join(name)
}

pub(crate) fn read<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap()
}
