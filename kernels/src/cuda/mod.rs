//! The CUDA backend.
//!
//! A step is one message to the device, a chain of launches on one stream, and one copy back.
//! Decode batches are padded to a few sizes, and each size replays a recorded graph.

mod alarm;
mod attention;
mod blas;
mod compile;
mod device;
mod experts;
mod form;
mod graphs;
mod group;
mod latent;
mod libraries;
mod load;
mod mailbox;
mod matrix;
mod memory;
mod nccl;
mod own_rows;
mod pass;
mod pipeline;
mod plan;
mod product;
mod rows;
mod sampler;
mod steering;
mod step;
mod tensor_map;
mod tiling;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::{PageId, Token};
use lockstep_common::sampling::Sampling;

use self::attention::{Attention, Kv};
use self::device::Device;
use self::experts::{ExpertSpace, Experts};
use self::graphs::{Graphs, bucket};
use self::group::Group;
use self::latent::{Latent, LatentKv, LatentMaps};
pub use self::libraries::gpu_count;
use self::matrix::Matrix;
use self::memory::{Buffer, Pinned, Rows, Uploader};
use self::own_rows::OwnRows;
pub use self::plan::{compile_ahead, memory_bytes, workspace_bytes};
use self::product::Products;
use self::rows::{Rope, RowKernels};
use self::sampler::{InFlight, Sampler};
use self::step::Messenger;
use crate::twin::{self, Case};
use crate::{
    Backend, Batch, HeadNorms, Heads, Interrupt, LatentHeads, LatentNorms, Setup, Stage, Steer,
};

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
#[derive(Clone, Copy, Default)]
struct Current {
    message: u64,
    /// Includes padding, whose rows hold nonsense and reach neither KV pages nor seats.
    rows: usize,
}

/// One rank's GPU. It is used on the thread that made it, which holds the device's context.
pub struct Cuda {
    // These two are dropped first, and in this order: a hung collective would block all the rest.
    graphs: Graphs,
    group: Group,

    setup: Setup,
    options: Options,
    /// Whether this is the small backend that a check runs on, which must not check itself again.
    on_trial: bool,
    device: Arc<Device>,
    uploader: Uploader,
    messenger: Messenger,
    row_kernels: RowKernels,
    own_rows: OwnRows,
    products: Products,
    /// None on a rank without heads.
    attention: Option<Attention>,
    latent: Option<Latent>,
    sampler: Sampler,
    /// The rows of one round of picks.
    picked: Buffer,

    batch: Batch,
    is_decode: bool,
    whole: Current,
    own: Current,
    /// What operations see: `own` between `narrow` and `widen`, and otherwise `whole`.
    current: Current,
}

impl Cuda {
    pub fn new(setup: Setup, options: Options) -> Result<Self> {
        let cuda = Self::unchecked(Device::open(options.ordinal)?, setup, options)?;
        cuda.check(&twin::Products::small(setup.dtype))?;
        cuda.check(&twin::Choices::small(setup.dtype))?;
        if setup.fp8_weights {
            cuda.check(&twin::BlockProducts::small(setup.dtype))?;
        }
        Ok(cuda)
    }

    fn unchecked(device: Arc<Device>, setup: Setup, options: Options) -> Result<Self> {
        let Setup { dtype, .. } = setup;
        let [rows, own_rows, products, sampling] = device.load([
            rows::unit(dtype),
            own_rows::unit(dtype),
            product::unit(dtype),
            sampler::unit(),
        ])?;
        Ok(Self {
            graphs: Graphs::new(),
            group: Group::new(&device, setup)?,
            setup,
            options,
            uploader: Uploader::new(&device)?,
            messenger: Messenger::new(&device, setup, &rows)?,
            row_kernels: RowKernels::new(&rows)?,
            own_rows: OwnRows::new(&own_rows)?,
            products: Products::new(&device, &setup, &products)?,
            attention: None,
            latent: None,
            sampler: Sampler::new(&device, setup, &sampling)?,
            picked: Buffer::new(&device, 0)?,
            batch: Batch::default(),
            is_decode: false,
            whole: Current::default(),
            own: Current::default(),
            current: Current::default(),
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

    fn latent(&self) -> &Latent {
        self.latent.as_ref().expect("MLA's space is made while a model loads")
    }

    /// The picks of a round, with padding.
    fn round(&self, round: usize) -> Range<usize> {
        let picks = if self.is_decode { self.current.rows } else { self.batch.picks.len() };
        let edge = |round: usize| picks.min(round * self.setup.picks_per_round());
        edge(round)..edge(round + 1)
    }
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

    fn latent_kv(&mut self, heads: LatentHeads, pages: usize) -> Result<LatentKv> {
        LatentKv::new(&self.device, &self.setup, heads, pages)
    }

    fn interrupt(&self) -> Interrupt {
        let alarm = self.group.alarm.clone();
        Arc::new(move || alarm.raise())
    }

    fn offer(&mut self) -> Result<Vec<u8>> {
        self.group.leave(std::mem::take(&mut self.graphs))?;
        self.messenger.clear();
        self.group.offer()
    }

    fn join(&mut self, offers: &[Vec<u8>]) -> Result<()> {
        self.graphs.clear();
        self.group.join(offers, &self.sampler.logits)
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
        let (own, own_rows) = own_rows::part_of(&batch, rows);
        let work = self.attention.as_mut().map(|attention| attention.plan(&own, own_rows));
        let work = work.or_else(|| Some(self.latent.as_mut()?.plan(&own, own_rows)));
        self.messenger.send(&mut self.uploader, &batch, &work.unwrap_or_default())?;
        let [whole, own] = self.messenger.headers();
        self.whole = Current { message: whole, rows };
        self.own = Current { message: own, rows: own_rows };
        (self.current, self.batch) = (self.whole, batch);
        Ok(())
    }

    fn stage(
        &mut self,
        stage: Stage,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.group.alarm.check()?;
        match self.options.graphs && self.is_decode {
            true => self.replay(stage, operations),
            false => operations(self),
        }
    }

    fn steer(&mut self, steers: Vec<Steer>) -> Result<()> {
        self.sampler.steer(&mut self.uploader, &steers)
    }

    fn submit(&mut self) -> Result<InFlight> {
        self.sampler.collect(&self.batch.picks, self.group.alarm.witness()?)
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

    fn reduce_add_norm(
        &mut self,
        residual: &mut Rows,
        update: &mut Rows,
        weight: &Vector,
        epsilon: f32,
        out: &mut Rows,
    ) -> Result<()> {
        if let Some(mailbox) = self.group.mailbox_for(self.current, update) {
            return mailbox.reduce_add_norm(self.current, (residual, update), weight, epsilon, out);
        }
        self.all_reduce(update)?;
        self.add_norm(residual, Some(update), weight, epsilon, out)
    }

    fn linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        self.products.linear(self.current.rows, x, weights, out)
    }

    fn gated_linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        self.products.gated(self.current.rows, x, weights, out)?;
        // Only an FP8 product makes its own codes.
        if weights.scales.is_some() { Ok(()) } else { self.row_kernels.quantise(self.current, out) }
    }

    fn mix_experts(
        &mut self,
        x: &Rows,
        experts: &Experts,
        space: &mut ExpertSpace,
        add: bool,
        out: &mut Rows,
    ) -> Result<()> {
        space.mix(&mut self.products, self.current, x, experts, add, out)
    }

    fn narrow(&mut self, x: &Rows, out: &mut Rows) -> Result<()> {
        self.current = self.own;
        self.own_rows.narrow(self.own, x, out)
    }

    fn widen(&mut self, x: &Rows, out: &mut Rows) -> Result<()> {
        self.current = self.whole;
        self.own_rows.widen(self.own, self.whole, x, out)
    }

    fn turn(&mut self, rope: &mut Rope) -> Result<()> {
        self.row_kernels.turn(self.own, rope)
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
        attention.attend(self.current, qkv, kv, out, &self.row_kernels)
    }

    fn store_latent(
        &mut self,
        down: &Rows,
        norms: &LatentNorms<Vector>,
        rope: &Rope,
        kv: &mut LatentKv,
        query: &mut Rows,
    ) -> Result<()> {
        self.latent().store(self.current, down, norms, rope, kv, query)
    }

    fn attend_latent(
        &mut self,
        queries: &Rows,
        maps: &LatentMaps,
        rope: &Rope,
        kv: &LatentKv,
        _: &mut (),
        out: &mut Rows,
    ) -> Result<()> {
        self.latent().attend(self.current, queries, (maps, rope, kv), out)
    }

    fn all_reduce(&mut self, x: &mut Rows) -> Result<()> {
        let Some(group) = self.group.peers()? else { return Ok(()) };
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
        let own = self.group.peers()?.map_or(all, |group| group.own_part(all, rows * share));
        self.products.logits(rows, picked, head, own, share)?;
        self.group.peers()?.map_or(Ok(()), |group| group.all_gather(all, rows * share))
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
