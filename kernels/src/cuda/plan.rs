//! What a model will need of a GPU, worked out without one.

use anyhow::{Result, bail};

use super::device::Device;
use crate::Survey;

/// All of a GPU's memory.
pub fn memory_bytes(ordinal: usize) -> Result<usize> {
    Ok(Device::open(ordinal)?.context.mem_get_info()?.1)
}

/// Everything on the GPU but weights and KV pages.
pub fn workspace_bytes(survey: &Survey) -> Result<usize> {
    Ok(2 * survey.setup.max_rows * survey.operands.iter().chain(&survey.sums).sum::<usize>())
}

/// Fills the cache with the modules that these ranks would load, and says how many those are.
pub fn compile_ahead(_: &[Survey], _capability: u32) -> Result<usize> {
    bail!("kernels are compiled only at start-up")
}
