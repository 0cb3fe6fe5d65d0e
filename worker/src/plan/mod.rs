//! What each rank would hold, worked out from config.json alone by loading the model into a
//! [`Survey`]. `router plan` prints it, and a rank checks it before it loads anything.

#[cfg(test)]
mod tests;

use std::fmt::Write;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::{Attention, ModelConfig};
use lockstep_common::settings::{KvDtype, Settings};
use lockstep_kernels::{Dtype, Fp8, Setup, Survey, cuda};

use crate::models::{Decoder, Source};
use crate::shard::Layout;
use crate::weights::{Dummy, Weights};

/// The most ranks that are suggested in place of a layout that does not fit.
const MOST_RANKS: usize = 64;

/// One rank's device, by its bytes.
#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Gpu(usize),
    /// What is free on the node. Buffers there count only once they are used.
    Cpu(usize),
}

pub(crate) fn setup(
    config: &ModelConfig,
    settings: &Settings,
    rank: usize,
    dtype: Dtype,
    on_gpu: bool,
) -> Result<Setup> {
    ensure!(
        settings.kv_cache_dtype != KvDtype::Bf16 || dtype == Dtype::Bf16,
        "--kv-cache-dtype bf16 with float16 weights needs --dtype bfloat16"
    );
    Ok(Setup {
        dtype,
        fp8_weights: config.fp8,
        fp8_kv: match settings.kv_cache_dtype {
            KvDtype::Auto | KvDtype::Bf16 => None,
            KvDtype::Fp8E4m3 => Some(Fp8::E4m3),
            KvDtype::Fp8E5m2 => Some(Fp8::E5m2),
        },
        rank,
        ranks: settings.tp_size,
        vocab: config.vocab,
        max_rows: settings.step_tokens(on_gpu),
        max_slots: settings.max_running_requests,
        max_context: config.context(settings.context_length)?,
    })
}

struct RankPlan {
    layout: Layout,
    survey: Survey,
    page_bytes: usize,
}

/// In bytes.
struct Budget {
    usable: usize,
    weights: usize,
    workspace: usize,
    kv: usize,
    tokens: usize,
}

impl RankPlan {
    fn new(
        config: &ModelConfig,
        settings: &Settings,
        rank: usize,
        weights: &dyn Weights,
        on_gpu: bool,
    ) -> Result<Self> {
        let layout = Layout::new(config, settings, rank);
        let mut survey = Survey::new(setup(config, settings, rank, weights.dtype(), on_gpu)?);
        let model = Decoder::load(&mut survey, Source { config, weights, layout }, drop)?;
        Ok(Self { layout, page_bytes: model.page_bytes(&survey), survey })
    }

    fn budget(&self, settings: &Settings, memory: Memory) -> Budget {
        let (usable, workspace) = match memory {
            Memory::Gpu(bytes) => (
                (bytes as f64 * settings.mem_fraction_static) as usize,
                cuda::workspace_bytes(&self.survey, bytes),
            ),
            Memory::Cpu(bytes) => (bytes, 0),
        };
        let weights = self.survey.weight_bytes;
        let room = usable.saturating_sub(weights + workspace) / self.page_bytes.max(1);
        let pages = room.min(settings.max_total_tokens.unwrap_or(usize::MAX) / PAGE_TOKENS);
        Budget {
            usable,
            weights,
            workspace,
            kv: pages * self.page_bytes,
            tokens: pages * PAGE_TOKENS,
        }
    }
}

/// Refuses a layout in which `rank` has no room for KV, and names one that would fit.
pub(crate) fn ensure_fits(
    config: &ModelConfig,
    settings: &Settings,
    rank: usize,
    memory: Memory,
) -> Result<()> {
    let (weights, on_gpu) = (Dummy::new(config, settings), matches!(memory, Memory::Gpu(_)));
    let budget = |settings: &Settings, rank| {
        let plan = RankPlan::new(config, settings, rank, &weights, on_gpu);
        plan.map(|plan| plan.budget(settings, memory))
    };
    let Budget { usable, weights, workspace, tokens: 0, .. } = budget(settings, rank)? else {
        return Ok(());
    };
    // The first rank never has less than the others.
    let fits = |tp_size: &usize| {
        let mut larger = settings.clone();
        larger.tp_size = *tp_size;
        budget(&larger, 0).is_ok_and(|it| it.tokens > 0)
    };
    let sizes = std::iter::successors(Some(2 * settings.tp_size), |size| Some(2 * size));
    let advice = match sizes.take_while(|&size| size <= MOST_RANKS).find(fits) {
        Some(size) => format!(
            "--tp {size} would fit{}",
            if on_gpu { "" } else { ", with a node for each rank" }
        ),
        None => format!("no --tp up to {MOST_RANKS} would fit"),
    };
    bail!(
        "the model does not fit at --tp {}: a rank's weights take {} and its workspace {}, but it may use only {}; {advice}",
        settings.tp_size,
        gib(weights),
        gib(workspace),
        gib(usable)
    )
}

/// A table of the ranks, and the tokens that fit. An error if none do.
pub fn describe(config: &ModelConfig, settings: &Settings, gpu_bytes: usize) -> Result<String> {
    let memory = Memory::Gpu(gpu_bytes);
    ensure_fits(config, settings, 0, memory)?;
    let row = |cells: [&str; 9]| cells.map(|cell| format!("{cell:>11}")).join(" ") + "\n";
    let mut table = row([
        "rank",
        "group",
        "heads",
        "experts",
        "their units",
        "weights",
        "workspace",
        "KV",
        "tokens",
    ]);
    let (weights, mut pool) = (Dummy::new(config, settings), usize::MAX);
    for rank in 0..settings.tp_size {
        let plan = RankPlan::new(config, settings, rank, &weights, true)?;
        let budget = plan.budget(settings, memory);
        let heads = match config.attention {
            Attention::Grouped(model) => plan.layout.heads(&model).queries,
            Attention::Latent(model) => plan.layout.attention_units(model.heads, model.value),
        };
        let experts =
            config.experts.as_ref().map(|model| plan.layout.experts(model, config.hidden));
        let (experts, units) =
            experts.map_or((0..0, 0..0), |(mixture, units)| (mixture.own, units));
        let tokens = if plan.page_bytes > 0 { budget.tokens.to_string() } else { "-".into() };
        table += &row([
            &rank.to_string(),
            &plan.layout.group.rank.to_string(),
            &span(heads),
            &span(experts),
            &span(units),
            &gib(budget.weights),
            &gib(budget.workspace),
            &gib(budget.kv),
            &tokens,
        ]);
        pool = pool.min(budget.tokens);
    }
    write!(table, "\n{} tokens fit", pool * settings.attention_groups())?;
    if settings.attention_groups() > 1 {
        write!(table, ", {pool} in each attention group")?;
    }
    write!(
        table,
        ", and a request may have {}.",
        pool.min(config.context(settings.context_length)?)
    )?;
    Ok(table)
}

/// Fills the kernel cache with what every rank would compile on a GPU of that compute capability.
/// Returns how many modules that is.
pub fn compile_kernels(
    config: &ModelConfig,
    settings: &Settings,
    capability: u32,
) -> Result<usize> {
    let weights = Dummy::new(config, settings);
    let survey = |rank| Ok(RankPlan::new(config, settings, rank, &weights, true)?.survey);
    cuda::compile_ahead(&(0..settings.tp_size).map(survey).collect::<Result<Vec<_>>>()?, capability)
}

fn gib(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

fn span(range: Range<usize>) -> String {
    if range.is_empty() { "-".into() } else { format!("{}-{}", range.start, range.end - 1) }
}
