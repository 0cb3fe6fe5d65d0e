//! A mixture of experts: the router's product, routing, two grouped products, and their sum.
//!
//! The device keeps a list of visits for each expert, and the products gather their rows by it. So
//! no row is copied, no count reaches the host, and an expert without visits is never read.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use lockstep_common::model::{Routing, Scoring};

use super::Current;
use super::compile::Unit;
use super::device::{ByValue, Device, Kernel};
use super::form::{Form, WIDEST_BAND};
use super::matrix::Matrix;
use super::memory::{Buffer, CHUNK, Operand, Rows, Uploader};
use super::pipeline::{Groups, Pipeline, Product};
use super::product::Products;
use crate::{Dtype, Expert, HostMatrix, Mixture, Setup};

const MAX_EXPERTS: usize = 1024;
/// A lane of a warp holds each.
const MAX_CHOSEN: usize = 32;
/// Above this, cuBLASLt takes the router's product.
const ROUTER_ROWS: usize = 512;
/// What the visits' results may take. A large batch does the columns in slabs that fit, which
/// unlike slabs of rows reads no weight twice.
const RESULTS_BYTES: usize = 128 << 20;
const COMBINE_THREADS: usize = 64;

fn unit(dtype: Dtype) -> Unit {
    Unit::new("experts.cu", dtype, &[("MAX_EXPERTS", MAX_EXPERTS)])
}

/// The forms for the router, and for experts that are 16-bit like it.
fn half_forms(setup: &Setup, hopper: bool) -> impl Iterator<Item = Form> + use<> {
    Form::all(false, hopper && !setup.fp8_weights)
}

/// All that a mixture loads, beyond what dense products do.
pub fn units(setup: &Setup, hopper: bool) -> Vec<Unit> {
    half_forms(setup, hopper)
        .map(|form| form.unit(setup.dtype))
        .chain([unit(setup.dtype)])
        .collect()
}

pub struct Experts {
    router: Matrix,
    bias: Buffer,
    gate_up: Matrix,
    down: Matrix,
}

impl Experts {
    pub(super) fn upload(
        device: &Arc<Device>,
        uploader: &mut Uploader,
        fp8: bool,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<Self> {
        let alike = own.iter().all(|expert| expert.gate.is_fp8() == fp8);
        ensure!(alike, "on CUDA, the experts of a model with FP8 weights must be FP8 too");
        let pairs: Vec<_> = own.iter().map(|expert| [&expert.gate, &expert.up]).collect();
        let downs: Vec<_> = own.iter().map(|expert| &expert.down).collect();
        Ok(Self {
            router: Matrix::upload(device, uploader, &[router])?,
            bias: uploader.buffer(bias)?,
            gate_up: Matrix::interleave(device, uploader, &pairs)?.divided(own.len()),
            down: Matrix::upload(device, uploader, &downs)?.divided(own.len()),
        })
    }
}

/// The `Router` of kernels/experts.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Router {
    addresses: [u64; 2],
    sizes: [u32; 13],
    scale: f32,
}

/// Buffers, or their sizes.
struct Scratch<T> {
    logits: T,
    shares: T,
    counts: T,
    visits: T,
    runs: T,
    /// The visits' inner units, as 16-bit numbers or as codes, and the codes' scales.
    inner: T,
    inner_scales: T,
    results: T,
}

impl Scratch<usize> {
    fn of(setup: &Setup, mixture: &Mixture) -> Self {
        let Mixture { routing, hidden, width, .. } = *mixture;
        // A rank that holds nothing does not even route.
        let rows = if is_empty(mixture) { 0 } else { setup.max_rows };
        let (visits, own, word) = (rows * routing.chosen, mixture.own.len(), size_of::<u32>());
        let [inner, inner_scales] = match setup.fp8_weights {
            true => Rows::quantised_bytes(visits, width),
            false => [visits * width * size_of::<u16>(), 0],
        };
        let column = visits * size_of::<u16>();
        Self {
            // Few rows have their logits in several parts.
            logits: rows.max(4 * ROUTER_ROWS) * routing.experts.next_multiple_of(CHUNK) * word,
            shares: visits * 2 * word,
            counts: (own + 1) * word,
            visits: own * rows * word,
            runs: (1 + own + visits / 16) * 4 * word,
            inner,
            inner_scales,
            results: (column * hidden).min(RESULTS_BYTES.max(column * WIDEST_BAND)),
        }
    }

    fn try_map<T>(self, mut make: impl FnMut(usize) -> Result<T>) -> Result<Scratch<T>> {
        Ok(Scratch {
            logits: make(self.logits)?,
            shares: make(self.shares)?,
            counts: make(self.counts)?,
            visits: make(self.visits)?,
            runs: make(self.runs)?,
            inner: make(self.inner)?,
            inner_scales: make(self.inner_scales)?,
            results: make(self.results)?,
        })
    }
}

/// What [`ExpertSpace::new`] allocates.
pub fn scratch_bytes(setup: &Setup, mixture: &Mixture) -> usize {
    let Scratch { logits, shares, counts, visits, runs, inner, inner_scales, results } =
        Scratch::of(setup, mixture);
    logits + shares + counts + visits + runs + inner + inner_scales + results
}

fn is_empty(mixture: &Mixture) -> bool {
    mixture.own.is_empty() || mixture.width == 0
}

pub struct ExpertSpace {
    mixture: Mixture,
    route: Kernel,
    combine: Kernel,
    scratch: Scratch<Buffer>,
}

impl ExpertSpace {
    pub(super) fn new(
        device: &Arc<Device>,
        pipeline: &mut Pipeline,
        setup: Setup,
        mixture: &Mixture,
    ) -> Result<Self> {
        let Routing { experts, chosen, .. } = mixture.routing;
        ensure!(
            experts <= MAX_EXPERTS,
            "CUDA routes among up to {MAX_EXPERTS} experts, not {experts}"
        );
        ensure!(
            chosen <= MAX_CHOSEN,
            "CUDA sends a token to up to {MAX_CHOSEN} experts, not {chosen}"
        );
        pipeline.prepare(half_forms(&setup, device.is_hopper))?;
        let [module] = device.load([unit(setup.dtype)])?;
        Ok(Self {
            mixture: mixture.clone(),
            route: module.kernel("route")?,
            combine: module.kernel("combine")?,
            scratch: Scratch::of(&setup, mixture).try_map(|bytes| Buffer::zeroed(device, bytes))?,
        })
    }

    pub(super) fn mix(
        &self,
        products: &mut Products,
        step: Current,
        x: &Rows,
        experts: &Experts,
        add: bool,
        out: &Rows,
    ) -> Result<()> {
        let Mixture { routing: Routing { chosen, .. }, hidden, width, .. } = self.mixture;
        assert!(x.width == hidden && out.width == hidden);
        if is_empty(&self.mixture) {
            return if add { Ok(()) } else { self.combine(step, 0, 0..hidden, false, out) };
        }
        let (scratch, visits) = (&self.scratch, step.rows * chosen);
        let gate_up = Product::dense(visits, x.record, &experts.gate_up);
        let form = self.form(&products.pipeline, step, &gate_up);
        self.route(products, step, x, experts, form)?;

        let groups = |visits_per_row| {
            let (runs, visits) = (scratch.runs.address, scratch.visits.address);
            Some(Groups { form, runs, visits, visits_per_row })
        };
        let inner = match form.fp8 {
            true => {
                Operand::new(0, visits, width).quantised([&scratch.inner, &scratch.inner_scales])
            }
            false => Operand::new(scratch.inner.address, visits, width),
        };
        products.pipeline.multiply(&Product { groups: groups(chosen), ..gate_up }, inner)?;

        let fitting = scratch.results.bytes / (visits * size_of::<u16>());
        let slab = if fitting >= hidden { hidden } else { fitting / WIDEST_BAND * WIDEST_BAND };
        for first in (0..hidden).step_by(slab) {
            let outputs = first..hidden.min(first + slab);
            let results = Operand::new(scratch.results.address, visits, outputs.len());
            let down = Product::dense(visits, inner, &experts.down);
            let down = Product { outputs: outputs.clone(), groups: groups(1), ..down };
            products.pipeline.multiply(&down, results)?;
            self.combine(step, chosen, outputs, add, out)?;
        }
        Ok(())
    }

    /// The least form whose runs hold twice an expert's fair share, so that most experts are read
    /// once.
    fn form(&self, pipeline: &Pipeline, step: Current, gate_up: &Product) -> Form {
        let task = gate_up.task();
        let wanted = step.rows.min(2 * task.rows / self.mixture.routing.experts);
        let mut forms = pipeline.forms(task.fp8).filter(|&form| task.allows(form));
        let largest = forms.clone().last().expect("some form fits any task");
        forms.find(|form| form.rows >= wanted).unwrap_or(largest)
    }

    fn route(
        &self,
        products: &mut Products,
        step: Current,
        x: &Rows,
        Experts { router, bias, .. }: &Experts,
        form: Form,
    ) -> Result<()> {
        let Scratch { logits, shares, counts, visits, runs, .. } = &self.scratch;
        let splits = if step.rows > ROUTER_ROWS {
            products.logits(step.rows, x.buffer.address, router, logits.address, router.outputs)?;
            1
        } else {
            products
                .pipeline
                .multiply_in_parts(&Product::dense(step.rows, x.record, router), logits)?
        };
        let Mixture { routing, own, .. } = &self.mixture;
        let sizes = [
            splits,
            step.rows * router.outputs,
            router.outputs,
            routing.experts,
            routing.chosen,
            routing.groups,
            routing.chosen_groups,
            (routing.scoring == Scoring::Softmax).into(),
            routing.normalised.into(),
            own.start,
            own.len(),
            step.rows,
            form.rows,
        ];
        let record = Router {
            addresses: [logits.address, bias.address],
            sizes: sizes.map(|size| size as u32),
            scale: routing.scale,
        };
        self.route.launch(
            [step.rows, 1],
            32,
            &[&step.message, &ByValue(record), shares, counts, visits, runs],
        )
    }

    fn combine(
        &self,
        step: Current,
        chosen: usize,
        columns: Range<usize>,
        add: bool,
        out: &Rows,
    ) -> Result<()> {
        let Scratch { shares, results, .. } = &self.scratch;
        let first = out.buffer.address + (columns.start * size_of::<u16>()) as u64;
        let (chunks, stride) = (columns.len() / CHUNK, out.width / CHUNK);
        self.combine.launch(
            [step.rows, chunks.div_ceil(COMBINE_THREADS)],
            COMBINE_THREADS,
            &[shares, results, &first, &chosen, &chunks, &stride, &usize::from(add)],
        )
    }
}
