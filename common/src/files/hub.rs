//! Downloads from the Hugging Face hub into its standard cache.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use hf_hub::HFClient;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::{ModelFiles, Need};

const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 3] =
    ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"];
const WEIGHTS: [&str; 2] = ["model*.safetensors", super::WEIGHT_INDEX];

/// Whether `text` has the form `owner/name`, or is a bare name as the oldest models have.
pub fn is_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.splitn(2, '/').all(is_part)
}

/// A complete snapshot is used without asking the hub, so that a restart is quick, works offline,
/// and cannot pick up other weights than the rest of the cluster has.
pub async fn snapshot(name: &str, need: Need) -> Result<ModelFiles> {
    let (owner, model) = hf_hub::split_id(name);
    let repository = HFClient::new()?.model(owner, model);
    let cached = repository.snapshot_download().local_files_only(true).send().await;
    if let Some(files) = cached.ok().map(ModelFiles::at).filter(|files| is_complete(files, need)) {
        return Ok(files);
    }
    let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ensure!(!["1", "true", "yes", "on"].contains(&&*offline), "HF_HUB_OFFLINE is set");

    // The required files come last, so that an interrupted download never looks complete.
    let weights: &[&str] = if need == Need::Weights { &WEIGHTS } else { &[] };
    let download = |patterns: &[&str]| {
        let patterns = patterns.iter().map(|&pattern| pattern.to_owned()).collect();
        repository.snapshot_download().allow_patterns(patterns).progress(Bar::new(name)).send()
    };
    download(&OPTIONAL).await?;
    Ok(ModelFiles::at(download(&[&REQUIRED, weights].concat()).await?))
}

fn is_complete(files: &ModelFiles, need: Need) -> bool {
    let has_weights = || files.weight_files().is_ok_and(|all| all.iter().all(|path| path.exists()));
    let has = |name: &str| files.has(name) || name == "config.json" && need == Need::Tokenizer;
    REQUIRED.into_iter().all(has) && (need != Need::Weights || has_weights())
}

/// One bar for all files. The hub reports plain files one by one, and Xet files as a total.
struct Bar {
    bar: ProgressBar,
    received: Mutex<HashMap<Option<String>, u64>>,
}

impl Bar {
    fn new(name: &str) -> Self {
        let layout = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template(layout).expect("the layout is valid"))
            .with_message(name.to_owned())
            .with_finish(ProgressFinish::AndClear);
        Self { bar, received: Mutex::default() }
    }

    fn record(&self, source: Option<&str>, bytes: u64) {
        let mut received = self.received.lock().expect("nothing panics under this lock");
        received.insert(source.map(str::to_owned), bytes);
        self.bar.set_position(received.values().sum());
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                // The bar shows only on a terminal; a log file should say why start-up is slow too.
                if *total_bytes > 1 << 20 && self.bar.length().is_none() {
                    tracing::info!(
                        "downloading {}: {}",
                        self.bar.message(),
                        HumanBytes(*total_bytes)
                    );
                }
                self.bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                for file in files {
                    self.record(Some(&file.filename), file.bytes_completed);
                }
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.record(None, *bytes_completed);
            }
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
