//! A quick digest of a checkpoint, to catch a node that has other weights by mistake.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::Xxh3;

use super::ModelFiles;

/// A checkpoint up to this size is read whole. A larger one is sampled evenly.
const BUDGET: u64 = 512 << 20;
const SAMPLE: u64 = 256 << 10;

impl ModelFiles {
    pub fn weight_digest(&self) -> Result<u64> {
        let (paths, mut digest) = (self.weight_files()?, Xxh3::new());
        for path in &paths {
            add(&mut digest, path, BUDGET / paths.len() as u64)
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        Ok(digest.digest())
    }
}

fn add(digest: &mut Xxh3, path: &Path, budget: u64) -> Result<()> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    digest.update(&len.to_le_bytes());
    let mut buffer = vec![0; SAMPLE as usize];
    for start in (0..len).step_by((SAMPLE * len.div_ceil(budget).max(1)) as usize) {
        let sample = &mut buffer[..SAMPLE.min(len - start) as usize];
        file.read_exact_at(sample, start)?;
        digest.update(sample);
    }
    Ok(())
}
