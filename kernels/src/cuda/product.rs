//! Matrix products: our own kernel for a few rows, and cuBLASLt for more.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::blas::{Blas, Problem};
use super::compile::Unit;
use super::device::{Device, Kernel, Module};
use super::memory::{Buffer, CHUNK, Rows, Uploader};
use crate::{Dtype, HostMatrix};

/// The most rows that the streaming kernel takes in one pass over the weights.
const FEW_ROWS: usize = 16;
const THREADS: usize = 256;

pub fn unit(dtype: Dtype) -> Unit {
    Unit::new("product.cu", dtype, &[("PRODUCT_ROWS", FEW_ROWS), ("PRODUCT_THREADS", THREADS)])
}

/// Row-major weights. A gated matrix is its gate above its up projection.
pub struct Matrix {
    pub(super) weights: Buffer,
    pub(super) bias: Option<Buffer>,
    pub(super) inputs: usize,
    /// Whole chunks: an odd vocabulary gets rows of zeros, which keeps it on the fast kernels.
    pub(super) outputs: usize,
}

impl Matrix {
    pub(super) fn upload(
        device: &Arc<Device>,
        uploader: &mut Uploader,
        parts: &[&HostMatrix],
    ) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.columns);
        ensure!(
            parts.iter().all(|part| part.columns == inputs),
            "stacked matrices differ in width"
        );
        let outputs = parts.iter().map(|part| part.rows).sum::<usize>().next_multiple_of(CHUNK);
        let weights = Rows::new(device, outputs, inputs)?.buffer;
        if inputs > 0 {
            let rows = parts.iter().flat_map(|part| (0..part.rows).map(|row| part.row_bytes(row)));
            uploader.send(&weights, rows)?;
        }
        Ok(Self { weights, bias: None, inputs, outputs })
    }
}

pub struct Products {
    plain: Kernel,
    gated: Kernel,
    wide: Kernel,
    activate: Kernel,
    blas: Blas,
    /// Both halves of a large gated product, before the activation.
    pub halves: Buffer,
}

impl Products {
    pub fn new(device: &Arc<Device>, dtype: Dtype, module: &Module) -> Result<Self> {
        Ok(Self {
            plain: module.kernel("product_plain")?,
            gated: module.kernel("product_gated")?,
            wide: module.kernel("product_wide")?,
            activate: module.kernel("activate")?,
            blas: Blas::new(device, dtype)?,
            halves: Buffer::new(device, 0)?,
        })
    }

    pub fn linear(&mut self, rows: usize, x: &Rows, matrix: &Matrix, out: &Rows) -> Result<()> {
        assert!(x.width == matrix.inputs && out.width == matrix.outputs);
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
