//! The CUDA backend.
//!
//! A step is one message to the device, a chain of launches on one stream, and one copy back.
//! Decode batches are padded to a few sizes, and each size replays a recorded graph.

mod attention;
mod blas;
mod compile;
mod device;
mod libraries;
mod load;
mod memory;
mod nccl;
mod plan;
mod product;
mod rows;
mod sampler;
mod steering;
mod step;
mod tiling;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use lockstep_common::ids::{PageId, Token};
use lockstep_common::sampling::Sampling;

use self::attention::{Attention, Kv};
use self::device::Device;
pub use self::libraries::gpu_count;
use self::memory::{Buffer, Pinned, Rows, Uploader};
use self::nccl::{Communicator, Nccl};
pub use self::plan::{compile_ahead, memory_bytes, workspace_bytes};
use self::product::{Matrix, Products};
use self::rows::{Rope, RowKernels};
use self::sampler::{InFlight, Sampler};
use self::step::Messenger;
use crate::twin::{self, Case};
use crate::{Backend, Batch, HeadNorms, Heads, Interrupt, LatentHeads, LatentNorms, Setup, Stage, Steer};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub ordinal: usize,
    /// The share of the GPU's memory that may be in use once the KV pages are allocated.
    pub memory_fraction: f64,
    /// Whether decode steps are recorded and replayed.
    pub graphs: bool,
}

/// Weights `[width]` in the backend's 16-bit type.
pub struct Vector(Buffer);

/// What a launch needs to know of the current step.
#[derive(Clone, Copy)]
struct Current {
    message: u64,
    /// Includes padding, whose rows hold nonsense and reach neither KV pages nor seats.
    rows: usize,
}

/// One rank's GPU. It is used on the thread that made it, which holds the device's context.
pub struct Cuda {
    // These two are dropped first, and in this order: a hung collective would block all the rest.
    graphs: HashMap<(Stage, usize), Option<CudaGraph>>,
    group: Option<Communicator>,
    nccl: Option<Nccl>,

    setup: Setup,
    options: Options,
    /// Whether this is the small backend that a check runs on, which must not check itself again.
    on_trial: bool,
    device: Arc<Device>,
    uploader: Uploader,
    messenger: Messenger,
    row_kernels: RowKernels,
    products: Products,
    /// None on a rank without heads.
    attention: Option<Attention>,
    sampler: Sampler,
    /// The rows of one round of picks.
    picked: Buffer,

    batch: Batch,
    is_decode: bool,
    current: Current,
}

impl Cuda {
    pub fn new(setup: Setup, options: Options) -> Result<Self> {
        ensure!(!setup.fp8_weights && setup.fp8_kv.is_none(), "FP8 does not run on CUDA");
        let cuda = Self::unchecked(Device::open(options.ordinal)?, setup, options)?;
        cuda.check(&twin::Products::small(setup.dtype))?;
        cuda.check(&twin::Choices::small(setup.dtype))?;
        Ok(cuda)
    }

    fn unchecked(device: Arc<Device>, setup: Setup, options: Options) -> Result<Self> {
        let nccl = (setup.ranks > 1).then(Nccl::load).transpose()?;
        let [rows, products, sampling] =
            device.load([rows::unit(setup.dtype), product::unit(setup.dtype), sampler::unit()])?;
        Ok(Self {
            graphs: HashMap::new(),
            group: None,
            nccl,
            setup,
            options,
            uploader: Uploader::new(&device)?,
            messenger: Messenger::new(&device, setup, &rows)?,
            row_kernels: RowKernels::new(&rows)?,
            products: Products::new(&device, setup.dtype, &products)?,
            attention: None,
            sampler: Sampler::new(&device, setup, &sampling)?,
            picked: Buffer::new(&device, 0)?,
            batch: Batch::default(),
            is_decode: false,
            current: Current { message: 0, rows: 0 },
            device,
            on_trial: false,
        })
    }

    /// Compares `case` with its CPU twin, unless the cache says that it has passed on such a GPU.
    fn check(&self, case: &impl Case) -> Result<()> {
        if self.on_trial {
            return Ok(());
        }
        let compare = || {
            let mut small = Self::unchecked(self.device.clone(), case.setup(), self.options)?;
            small.on_trial = true;
            twin::compare(case, &mut small).map(|()| Vec::new())
        };
        let verdict = self.device.cache.get_or(&format!("{case:?}"), compare);
        verdict.map(drop).context("a CUDA kernel failed the check against its CPU twin")
    }

    /// The group, unless this rank is alone.
    fn peers(&self) -> Result<Option<&Communicator>> {
        ensure!(self.setup.ranks == 1 || self.group.is_some(), "the ranks have not formed a group");
        Ok(self.group.as_ref())
    }

    /// The picks of a round, with padding.
    fn round(&self, round: usize) -> Range<usize> {
        let picks = if self.is_decode { self.current.rows } else { self.batch.picks.len() };
        let edge = |round: usize| picks.min(round * self.setup.picks_per_round());
        edge(round)..edge(round + 1)
    }

    fn record(
        &mut self,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<CudaGraph>> {
        // The stricter mode would fail the thread that waits for the previous step.
        self.device
            .stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outcome = operations(self);
        let graph = self.device.stream.end_capture(CUgraphInstantiate_flags(0));
        outcome?;
        graph.context("cannot record a CUDA graph")
    }

    fn encode(&mut self, values: &[f32]) -> Result<Buffer> {
        let bits: Vec<_> = values.iter().map(|&value| self.setup.dtype.encode(value)).collect();
        self.uploader.buffer(&bits)
    }
}

/// The size that a decode batch is padded to. From 32 rows on, that adds less than a quarter.
fn bucket(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    power.min(rows.next_multiple_of((power / 8).max(8)))
}

impl Backend for Cuda {
    type Pending = InFlight;

    fn spare_bytes(&mut self) -> Result<usize> {
        let (free, total) = self.device.context.mem_get_info()?;
        let usable = (total as f64 * self.options.memory_fraction) as usize;
        Ok(usable.saturating_sub(total - free + plan::late_bytes(&self.setup, total)))
    }

    fn kv(&mut self, heads: Heads, pages: usize) -> Result<Kv> {
        Ok(Kv {
            pages: Buffer::new(&self.device, pages * self.setup.page_bytes(heads.cached_values()))?,
            heads,
        })
    }

    fn latent_kv(&mut self, _: LatentHeads, _: usize) -> Result<()> {
        anyhow::bail!("MLA does not run on CUDA")
    }

    fn interrupt(&self) -> Interrupt {
        Arc::new(|| ())
    }

    fn offer(&mut self) -> Result<Vec<u8>> {
        self.graphs.clear();
        self.group = None;
        match &self.nccl {
            Some(nccl) if self.setup.rank == 0 => nccl.invite(),
            _ => Ok(Vec::new()),
        }
    }

    fn join(&mut self, offers: &[Vec<u8>]) -> Result<()> {
        self.graphs.clear();
        let Some(nccl) = &self.nccl else { return Ok(()) };
        let Setup { rank, ranks, dtype, .. } = self.setup;
        let group = nccl.join(&self.device, offers.first().context("no offers")?, rank, ranks)?;
        // NCCL connects on first use, by size of message. That is better done now than in a step.
        let logits = &self.sampler.logits;
        for count in [32, logits.bytes / size_of::<f32>() / ranks] {
            group.all_reduce(logits.address, count, dtype)?;
            group.all_gather(logits.address, count)?;
        }
        self.group = Some(group);
        Ok(self.device.stream.synchronize()?)
    }

    fn admit(
        &mut self,
        slot: usize,
        tokens: &[Token],
        prompt_len: usize,
        sampling: Sampling,
    ) -> Result<()> {
        self.messenger.admit(slot, tokens, prompt_len, sampling)
    }

    fn map_pages(&mut self, slot: usize, first: usize, pages: &[PageId]) -> Result<()> {
        self.messenger.map_pages(slot, first, pages)
    }

    fn begin(&mut self, batch: Batch) -> Result<()> {
        let mut rows = batch.rows();
        ensure!(rows <= self.setup.max_rows, "a batch of {rows} rows is too large");
        self.is_decode = batch.is_decode();
        if self.is_decode {
            rows = bucket(rows).min(self.setup.picks_per_round());
        }
        let work = self.attention.as_mut().map(|attention| attention.plan(&batch, rows));
        self.messenger.send(&mut self.uploader, &batch, &work.unwrap_or_default())?;
        self.current = Current { message: self.messenger.message.address, rows };
        self.batch = batch;
        Ok(())
    }

    fn stage(
        &mut self,
        stage: Stage,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !(self.options.graphs && self.is_decode) {
            return operations(self);
        }
        let key = (stage, self.current.rows);
        if !self.graphs.contains_key(&key) {
            let graph = self.record(operations)?;
            self.graphs.insert(key, graph);
        }
        Ok(self.graphs[&key].iter().try_for_each(CudaGraph::launch)?)
    }

    fn steer(&mut self, steers: Vec<Steer>) -> Result<()> {
        self.sampler.steer(&mut self.uploader, &steers)
    }

    fn submit(&mut self) -> Result<InFlight> {
        self.sampler.collect(&self.batch.picks)
    }

    fn embed(&mut self, table: &Matrix, out: &mut Rows) -> Result<()> {
        self.row_kernels.embed(self.current, table, self.setup.vocab_rows(self.setup.rank), out)
    }

    fn add_norm(
        &mut self,
        residual: &mut Rows,
        update: Option<&Rows>,
        weight: &Vector,
        epsilon: f32,
        out: &mut Rows,
    ) -> Result<()> {
        self.row_kernels.add_norm(self.current, residual, update, weight, epsilon, out)
    }

    fn linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        self.products.linear(self.current.rows, x, weights, out)
    }

    fn gated_linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        self.products.gated(self.current.rows, x, weights, out)?;
        self.row_kernels.quantise(self.current, out)
    }

    fn mix_experts(&mut self, _: &Rows, _: &(), _: &mut (), _: bool, _: &mut Rows) -> Result<()> {
        anyhow::bail!("MoE does not run on CUDA")
    }

    fn narrow(&mut self, _: &Rows, _: &mut Rows) -> Result<()> {
        anyhow::bail!("data-parallel attention does not run on CUDA")
    }

    fn widen(&mut self, _: &Rows, _: &mut Rows) -> Result<()> {
        anyhow::bail!("data-parallel attention does not run on CUDA")
    }

    fn turn(&mut self, rope: &mut Rope) -> Result<()> {
        self.row_kernels.turn(self.current, rope)
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Rows,
        norms: Option<&HeadNorms<Vector>>,
        rope: &Rope,
        kv: &mut Kv,
    ) -> Result<()> {
        let Some(attention) = &self.attention else { return Ok(()) };
        attention.rotate_and_store(self.current, qkv, norms, rope, kv)
    }

    fn attend(&mut self, qkv: &Rows, kv: &Kv, out: &mut Rows) -> Result<()> {
        let Some(attention) = &self.attention else { return Ok(()) };
        attention.attend(self.current, qkv, kv, out)
    }

    fn store_latent(
        &mut self,
        _: &Rows,
        _: &LatentNorms<Vector>,
        _: &Rope,
        _: &mut (),
        _: &mut Rows,
    ) -> Result<()> {
        anyhow::bail!("MLA does not run on CUDA")
    }

    fn attend_latent(
        &mut self,
        _: &Rows,
        _: &(),
        _: &Rope,
        _: &(),
        _: &mut (),
        _: &mut Rows,
    ) -> Result<()> {
        anyhow::bail!("MLA does not run on CUDA")
    }

    fn all_reduce(&mut self, x: &mut Rows) -> Result<()> {
        let Some(group) = self.peers()? else { return Ok(()) };
        group.all_reduce(x.buffer.address, self.current.rows * x.width, self.setup.dtype)
    }

    fn logits(&mut self, x: &Rows, head: &Matrix, round: usize) -> Result<()> {
        let picks = self.round(round);
        let (rows, share, all) =
            (picks.len(), self.setup.vocab_share(), self.sampler.logits.address);
        let mut picked = x.buffer.address;
        if !self.is_decode {
            self.row_kernels.gather(self.current, x, picks, &self.picked)?;
            picked = self.picked.address;
        }
        let own = self.peers()?.map_or(all, |group| group.own_part(all, rows * share));
        self.products.logits(rows, picked, head, own, share)?;
        self.peers()?.map_or(Ok(()), |group| group.all_gather(all, rows * share))
    }

    fn choose(&mut self, round: usize) -> Result<()> {
        self.sampler.choose(self.current, self.round(round))
    }

    fn read(&mut self, x: &Rows) -> Result<Vec<f32>> {
        let bytes = self.batch.rows() * x.width * size_of::<u16>();
        let mut copy = Pinned::new(&self.device, bytes)?;
        copy.download(&x.buffer, bytes)?;
        Ok(copy.contents()?.iter().map(|&bits| self.setup.dtype.decode(bits)).collect())
    }
}
