//! Dense products. 16-bit weights have a kernel for a few rows, and cuBLASLt for more. FP8 weights
//! go through the pipeline.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::blas::{self, Blas, Problem};
use super::compile::Unit;
use super::device::{Device, Kernel, Module};
use super::form::Form;
use super::matrix::Matrix;
use super::memory::{Buffer, CHUNK, Rows};
use super::pipeline::{self, Pipeline, Product};
use crate::{Dtype, Setup, Survey};

/// The most rows that the streaming kernel takes in one pass over the weights.
const FEW_ROWS: usize = 16;
const THREADS: usize = 256;

pub fn unit(dtype: Dtype) -> Unit {
    Unit::new("product.cu", dtype, &[("PRODUCT_ROWS", FEW_ROWS), ("PRODUCT_THREADS", THREADS)])
}

fn fp8_forms(setup: &Setup, hopper: bool) -> impl Iterator<Item = Form> {
    Form::all(true, hopper).filter(move |_| setup.fp8_weights && hopper)
}

/// All that dense products load.
pub fn units(setup: &Setup, hopper: bool) -> Vec<Unit> {
    fp8_forms(setup, hopper).map(|form| form.unit(setup.dtype)).chain([unit(setup.dtype)]).collect()
}

/// Of both halves of a large gated product with 16-bit weights.
pub fn halves_bytes(setup: &Setup, outputs: usize) -> usize {
    setup.max_rows * outputs * size_of::<u16>()
}

/// What [`Products`] holds once the surveyed model is loaded.
pub fn scratch_bytes(survey: &Survey) -> usize {
    let gated = survey.matrices.iter().filter(|matrix| matrix.gated && !matrix.fp8);
    let halves =
        halves_bytes(&survey.setup, gated.map(|matrix| matrix.outputs).fold(0, usize::max));
    let pipelined = survey.setup.fp8_weights || survey.mixture.is_some();
    blas::WORKSPACE_BYTES + halves + if pipelined { pipeline::SCRATCH_BYTES } else { 0 }
}

pub struct Products {
    plain: Kernel,
    gated: Kernel,
    wide: Kernel,
    activate: Kernel,
    blas: Blas,
    pub pipeline: Pipeline,
    /// Both halves of a large gated product, before the activation.
    pub halves: Buffer,
}

impl Products {
    pub fn new(device: &Arc<Device>, setup: &Setup, module: &Module) -> Result<Self> {
        let mut pipeline = Pipeline::new(device, setup.dtype)?;
        if setup.fp8_weights {
            ensure!(device.is_hopper, "FP8 weights need compute capability 9.0, as an H100 has");
            pipeline.prepare(fp8_forms(setup, device.is_hopper))?;
        }
        Ok(Self {
            plain: module.kernel("product_plain")?,
            gated: module.kernel("product_gated")?,
            wide: module.kernel("product_wide")?,
            activate: module.kernel("activate")?,
            blas: Blas::new(device, setup.dtype)?,
            pipeline,
            halves: Buffer::new(device, 0)?,
        })
    }

    pub fn linear(&mut self, rows: usize, x: &Rows, matrix: &Matrix, out: &Rows) -> Result<()> {
        assert!(x.width == matrix.inputs && out.width == matrix.outputs);
        if matrix.scales.is_some() {
            return self.pipeline.multiply(&Product::dense(rows, x.record, matrix), out.record);
        }
        self.multiply(Problem::new(rows, matrix), x.buffer.address, matrix, out.buffer.address)
    }

    /// Writes f32 rows that are `stride` apart.
    pub fn logits(
        &mut self,
        rows: usize,
        x: u64,
        head: &Matrix,
        out: u64,
        stride: usize,
    ) -> Result<()> {
        ensure!(head.bias.is_none(), "CUDA has no output head with a bias");
        assert!(head.outputs <= stride);
        self.multiply(Problem { stride, wide: true, ..Problem::new(rows, head) }, x, head, out)
    }

    pub fn gated(&mut self, rows: usize, x: &Rows, matrix: &Matrix, out: &Rows) -> Result<()> {
        assert!(x.width == matrix.inputs && 2 * out.width == matrix.outputs);
        if matrix.scales.is_some() {
            return self.pipeline.multiply(&Product::dense(rows, x.record, matrix), out.record);
        }
        let (problem, x) = (Problem::new(rows, matrix), x.buffer.address);
        if rows <= FEW_ROWS {
            let problem = Problem { outputs: out.width, stride: out.width, ..problem };
            return stream(&self.gated, 8, problem, x, matrix, out.buffer.address);
        }
        self.multiply(problem, x, matrix, self.halves.address)?;
        let chunks = out.width / CHUNK;
        let grid = [rows, chunks.div_ceil(THREADS)];
        self.activate.launch(grid, THREADS, &[&self.halves, &out.buffer, &chunks])
    }

    fn multiply(&mut self, problem: Problem, x: u64, matrix: &Matrix, out: u64) -> Result<()> {
        // cuBLASLt refuses empty matrices.
        if problem.rows <= FEW_ROWS || problem.inputs == 0 || problem.outputs == 0 {
            let kernel = if problem.wide { &self.wide } else { &self.plain };
            return stream(kernel, 16, problem, x, matrix, out);
        }
        self.blas.multiply(problem, x, matrix, out)
    }
}

fn stream(
    kernel: &Kernel,
    block_outputs: usize,
    problem: Problem,
    x: u64,
    matrix: &Matrix,
    out: u64,
) -> Result<()> {
    let Problem { rows, inputs, outputs, stride, .. } = problem;
    kernel.launch(
        [outputs.div_ceil(block_outputs), rows.div_ceil(FEW_ROWS)],
        THREADS,
        &[
            &x,
            &matrix.weights,
            &matrix.bias.as_ref(),
            &out,
            &rows,
            &(inputs / CHUNK),
            &outputs,
            &stride,
        ],
    )
}
