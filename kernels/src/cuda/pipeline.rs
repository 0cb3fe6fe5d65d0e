//! Launches pipelined products: FP8 or 16-bit, dense or grouped by expert.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::device::{Argument, ByValue, Device, Kernel};
use super::form::{Cut, Form, Task, enough_blocks};
use super::matrix::Matrix;
use super::memory::{Buffer, Operand};
use super::tensor_map::{SPAN_BYTES, TensorMap};
use crate::{Dtype, SCALE_COLUMNS};

const PARTS_BYTES: usize = 32 << 20;
/// A counter for each team of blocks. Teams are either few, or each has a block's worth of parts.
const ARRIVALS_BYTES: usize = PARTS_BYTES / SCALE_COLUMNS;
pub const SCRATCH_BYTES: usize = PARTS_BYTES + ARRIVALS_BYTES;

/// The `Product` of kernels/pipeline.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    x: Operand,
    out: Operand,
    addresses: [u64; 7],
    sizes: [u32; 10],
}

/// Where the device lists a grouped product's rows. See kernels/runs.cuh.
#[derive(Clone, Copy)]
pub struct Groups {
    pub form: Form,
    pub runs: u64,
    pub visits: u64,
    /// The visits that read the same row of `x`.
    pub visits_per_row: usize,
}

pub struct Product<'a> {
    pub x: Operand,
    pub matrix: &'a Matrix,
    /// Those that are computed. The first lands in the first column of the result.
    pub outputs: Range<usize>,
    /// Of the result. A grouped product has one for each visit.
    pub rows: usize,
    pub groups: Option<Groups>,
}

impl<'a> Product<'a> {
    pub fn dense(rows: usize, x: Operand, matrix: &'a Matrix) -> Self {
        Self { x, matrix, outputs: 0..matrix.outputs, rows, groups: None }
    }

    /// As it is cut when its parts have the shared scratch memory.
    pub fn task(&self) -> Task {
        Task {
            fp8: self.matrix.scales.is_some(),
            gated: self.matrix.interleaved,
            rows: self.rows,
            outputs: self.outputs.len(),
            steps: self.matrix.row_bytes().div_ceil(SPAN_BYTES),
            room: PARTS_BYTES / size_of::<f32>(),
        }
    }
}

pub struct Pipeline {
    device: Arc<Device>,
    dtype: Dtype,
    /// Each with the most blocks that it is launched with.
    kernels: HashMap<Form, (Kernel, usize)>,
    parts: Buffer,
    arrivals: Buffer,
}

impl Pipeline {
    /// It has no kernels or memory until it is prepared.
    pub fn new(device: &Arc<Device>, dtype: Dtype) -> Result<Self> {
        let (parts, arrivals) = (Buffer::new(device, 0)?, Buffer::new(device, 0)?);
        Ok(Self { device: device.clone(), dtype, kernels: HashMap::new(), parts, arrivals })
    }

    pub fn prepare(&mut self, forms: impl Iterator<Item = Form>) -> Result<()> {
        let forms: Vec<_> = forms.collect();
        let units: Vec<_> = forms.iter().map(|form| form.unit(self.dtype)).collect();
        for (form, module) in forms.into_iter().zip(self.device.load_all(&units)?) {
            let kernel = module.kernel(form.kernel_name())?;
            let kernel = kernel.with_shared_memory(form.shared_bytes())?;
            let resident = kernel.resident_blocks(form.threads().iter().sum())?;
            self.kernels.insert(form, (kernel, resident.min(2 * self.device.multiprocessors)));
        }
        self.parts.reserve(PARTS_BYTES)?;
        self.arrivals.reserve(ARRIVALS_BYTES)
    }

    /// The prepared forms, from the fewest rows to the most.
    pub fn forms(&self, fp8: bool) -> impl Iterator<Item = Form> + Clone {
        Form::all(fp8, true).filter(|form| self.kernels.contains_key(form))
    }

    pub fn multiply(&self, product: &Product, out: Operand) -> Result<()> {
        // An idle attention group has no rows.
        if product.rows == 0 {
            return Ok(());
        }
        let task = product.task();
        let cut = match product.groups {
            Some(groups) => task.grouped(groups.form),
            None => task.dense(self.forms(task.fp8), self.device.multiprocessors),
        };
        self.launch(product, cut, out, &self.parts)
    }

    /// Leaves a dense product as `[splits, rows, outputs]` in f32, for the next kernel to add up.
    /// Returns the splits.
    pub fn multiply_in_parts(&self, product: &Product, parts: &Buffer) -> Result<usize> {
        let task = Task { room: parts.bytes / size_of::<f32>(), ..product.task() };
        let forms = self.forms(task.fp8).filter(|form| form.is_few());
        let cut = task.dense(forms, self.device.multiprocessors);
        self.launch(product, cut, Operand::zeroed(), parts).map(|()| cut.splits)
    }

    fn launch(&self, product: &Product, cut: Cut, out: Operand, parts: &Buffer) -> Result<()> {
        let &Product { x, matrix, ref outputs, rows, groups } = product;
        let [mut weight_map, mut x_map] = [TensorMap::zeroed(); 2];
        if cut.form.uses_maps() {
            let shape = [matrix.count, matrix.outputs, matrix.row_bytes()];
            weight_map = TensorMap::new(matrix.weights.address, shape, cut.band)?;
            if groups.is_none() {
                x_map = TensorMap::new(x.codes, [1, rows, matrix.inputs], cut.form.rows)?;
            }
        }
        let addresses = [
            matrix.weights.address,
            matrix.scales.as_ref().bits(),
            matrix.bias.as_ref().bits(),
            groups.map_or(0, |groups| groups.runs),
            groups.map_or(0, |groups| groups.visits),
            parts.address,
            self.arrivals.address,
        ];
        let sizes = [
            rows,
            groups.map_or(1, |groups| groups.visits_per_row),
            matrix.outputs,
            outputs.start,
            outputs.len(),
            matrix.interleaved.into(),
            cut.band,
            enough_blocks(self.device.multiprocessors),
            cut.splits,
            0,
        ];
        let record = Record { x, out, addresses, sizes: sizes.map(|size| size as u32) };
        let (kernel, blocks) = &self.kernels[&cut.form];
        kernel.launch(
            [cut.items.min(*blocks), 1],
            cut.form.threads().iter().sum(),
            &[&ByValue(weight_map), &ByValue(x_map), &ByValue(record)],
        )
    }
}
