//! What a model will need of a GPU, worked out without one.
//!
//! Each part of the backend names its own units and sizes its own buffers. This adds them up.

use std::collections::HashSet;

use anyhow::Result;

use super::compile::{Compiler, Unit};
use super::device::Device;
use super::memory::Rows;
use super::sampler::Sampler;
use super::step::Messenger;
use super::{attention, experts, latent, libraries, mailbox, own_rows, product, rows, sampler};
use crate::{Setup, Survey};

/// All of a GPU's memory.
pub fn memory_bytes(ordinal: usize) -> Result<usize> {
    Device::memory_bytes(ordinal)
}

/// Everything on a GPU of `gpu_bytes` but weights and KV pages.
pub fn workspace_bytes(survey: &Survey, gpu_bytes: usize) -> usize {
    // The driver's own memory, the kernels' code, and what allocations are rounded up by.
    let context = (gpu_bytes / 64).min(3 << 29);
    context + buffer_bytes(survey) + late_bytes(&survey.setup, gpu_bytes)
}

/// The room kept for what is allocated after the KV pages: graphs and cuBLASLt's kernels, and in a
/// group NCCL's buffers.
pub fn late_bytes(setup: &Setup, gpu_bytes: usize) -> usize {
    (gpu_bytes / 16).min(1 << 30) * if setup.ranks > 1 { 3 } else { 1 }
}

/// What loading the model allocates.
fn buffer_bytes(survey: &Survey) -> usize {
    let setup = &survey.setup;
    let rows = |width: usize| setup.max_rows * width * size_of::<u16>();
    let operand = |width| Rows::operand_bytes(setup.max_rows, width, setup.fp8_weights);
    let widest_operand = survey.operands.iter().copied().fold(0, usize::max);
    let parts = [
        survey.operands.iter().copied().map(operand).sum(),
        survey.sums.iter().copied().map(rows).sum(),
        setup.picks_per_round() * widest_operand * size_of::<u16>(),
        setup.max_rows * survey.rotary_pairs * size_of::<[f32; 2]>(),
        survey.heads.map_or(0, |heads| attention::sizes(setup, heads).iter().sum()),
        survey.latent_heads.map_or(0, |heads| latent::sizes(setup, heads).iter().sum()),
        product::scratch_bytes(survey),
        survey.mixture.as_ref().map_or(0, |mixture| experts::scratch_bytes(setup, mixture)),
        mailbox::bytes(setup),
        Messenger::bytes(setup),
        Sampler::bytes(setup),
    ];
    parts.iter().sum()
}

/// What a rank compiles at start-up, for its model and for the checks against the CPU.
fn units(survey: &Survey, hopper: bool) -> Vec<Unit> {
    let dtype = survey.setup.dtype;
    let mut units = vec![rows::unit(dtype), sampler::unit()];
    units.extend(product::units(&survey.setup, hopper));
    units.push(own_rows::unit(dtype));
    units.extend(mailbox::unit(&survey.setup));
    if let Some(heads) = survey.heads.filter(|heads| heads.query_width() > 0) {
        units.extend(attention::units(&survey.setup, heads.dim, hopper));
    }
    if survey.latent_heads.is_some() && hopper {
        units.extend(latent::units(&survey.setup));
    }
    if survey.mixture.is_some() {
        units.extend(experts::units(&survey.setup, hopper));
    }
    units
}

/// Fills the cache with the modules that these ranks would load, and says how many those are.
/// It needs NVRTC and no driver. A `capability` of 9.0 is written 90.
pub fn compile_ahead(ranks: &[Survey], capability: u32) -> Result<usize> {
    libraries::check_nvrtc()?;
    let units: HashSet<_> = ranks.iter().flat_map(|rank| units(rank, capability == 90)).collect();
    Ok(Compiler::new(capability)?.cubins(&Vec::from_iter(&units))?.len())
}
