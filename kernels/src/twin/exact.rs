//! Inputs and weights for which quantising activations to FP8 loses nothing.
//!
//! The CPU multiplies FP8 weights by unquantised activations. A GPU agrees with it to the last few
//! bits only if each block of 128 activations is one number times small powers of two, or zero.

use std::ops::Range;

use anyhow::Result;
use lockstep_common::sampling::{Sampling, derive_seed};

use super::{batch, launch, matrix, noise, tokens};
use crate::{
    Backend, Dtype, Elements, Expert, Fp8, HostMatrix, Pending, SCALE_COLUMNS, SCALE_ROWS, Span,
};

pub const VOCAB: usize = 61;

/// One of 1, ½, ¼…, of which there are `count`.
fn power(seed: u64, row: usize, column: usize, count: u64) -> f32 {
    1.0 / (1 << (derive_seed(derive_seed(seed, row as u64), column as u64) % count)) as f32
}

/// Turns each step's tokens into an operand that every backend holds exactly.
pub struct Inputs<B: Backend> {
    table: B::Matrix,
    gains: B::Vector,
    residual: B::Sums,
    x: B::Operand,
}

impl<B: Backend> Inputs<B> {
    /// Beside an epsilon of this squared, the norm's sum of squares rounds away.
    const GAIN: f32 = 8192.0;

    /// Rows and blocks differ in size, so that their scales do. The rows of tokens below
    /// `spoiled` are no numbers.
    pub fn new(backend: &mut B, hidden: usize, spoiled: usize) -> Result<Self> {
        let setup = *backend.setup();
        let table = matrix(setup.dtype, setup.vocab_rows(setup.rank), 0..hidden, |row, column| {
            let size = power(0, row, column / SCALE_COLUMNS, 2) * power(1, row, column, 2);
            if row < spoiled { f32::NAN } else { size.copysign(noise(2, row, column)) }
        });
        Ok(Self {
            table: backend.matrix(&[table], None)?,
            gains: backend.vector(&vec![Self::GAIN; hidden])?,
            residual: backend.sums(hidden)?,
            x: backend.operand(hidden)?,
        })
    }

    /// Runs a step of `rows`, and returns their tokens. It is a decode step if the slots allow.
    pub fn step(
        &mut self,
        backend: &mut B,
        rows: usize,
        forward: impl FnOnce(&mut B, &B::Operand) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let len = if rows <= backend.setup().max_slots { 1 } else { rows };
        let spans: Vec<_> = (0..rows / len).map(|slot| Span { slot, start: 0, len }).collect();
        let tokens = tokens(rows as u64, rows + 1, VOCAB);
        for slot in 0..spans.len() {
            backend.admit(slot, &tokens[slot..][..=len], len + 1, Sampling::GREEDY)?;
        }
        let Self { table, gains, residual, x } = self;
        let pending = launch(backend, batch(&spans, false, 0), x, table, |backend, x| {
            backend.embed(table, residual)?;
            backend.all_reduce(residual)?;
            backend.add_norm(residual, None, gains, Self::GAIN * Self::GAIN, x)?;
            forward(backend, x)
        })?;
        pending.wait().map(|_| tokens[..rows].to_vec())
    }
}

/// Makes the weights of a case, in FP8 or in 16 bits.
#[derive(Clone, Copy)]
pub struct Weights {
    pub dtype: Dtype,
    pub fp8: bool,
}

impl Weights {
    /// `value` is rounded to e4m3, times `size`. Each block splits that between its codes and its
    /// scale in another way.
    fn matrix(
        self,
        seed: u64,
        [rows, columns]: [Range<usize>; 2],
        size: f32,
        value: impl Fn(usize, usize) -> f32,
    ) -> HostMatrix<'static> {
        let rounded = |row, column| Fp8::E4m3.decode(Fp8::E4m3.encode(value(row, column)));
        if !self.fp8 {
            return matrix(self.dtype, rows, columns, |row, column| rounded(row, column) * size);
        }
        let shrink = |row, column| power(seed, row / SCALE_ROWS, column / SCALE_COLUMNS, 6);
        let places = |steps: [usize; 2]| {
            let columns = columns.clone().step_by(steps[1]);
            rows.clone()
                .step_by(steps[0])
                .flat_map(move |row| columns.clone().map(move |c| (row, c)))
        };
        let code = |(row, column)| Fp8::E4m3.encode(rounded(row, column) / shrink(row, column));
        let scale = |(row, column)| size * shrink(row, column);
        let elements = Elements::Fp8 {
            codes: places([1, 1]).map(code).collect(),
            scales: places([SCALE_ROWS, SCALE_COLUMNS]).map(scale).collect(),
        };
        HostMatrix { elements, rows: rows.len(), columns: columns.len(), stride: columns.len() }
    }

    /// A part of a matrix of noise that has so many `inputs`.
    pub fn dense(self, seed: u64, part: [Range<usize>; 2], inputs: usize) -> HostMatrix<'static> {
        let size = (inputs.max(1) as f32).sqrt().recip();
        self.matrix(seed, part, size, |row, column| noise(seed, row, column))
    }

    /// The units `own` of an MLP that has `width`. The units of a block have the same gate or
    /// none, and each unit's up projection picks one input.
    pub fn mlp(self, seed: u64, hidden: usize, width: usize, own: Range<usize>) -> Expert<'static> {
        let [gate, up, down] = [0, 1, 2].map(|index| derive_seed(seed, index));
        let part = [own.clone(), 0..hidden];
        let gate_value = |row: usize, column| match noise(gate, row, hidden) < -0.75 {
            true => 0.0,
            false => noise(gate, row / SCALE_COLUMNS, column),
        };
        let picks = tokens(up, width, hidden);
        let up_value = |row: usize, column| match picks[row] as usize == column {
            true => power(up, row, hidden, 2),
            false => 0.0,
        };
        Expert {
            gate: self.matrix(gate, part.clone(), 2.0 / (hidden as f32).sqrt(), gate_value),
            up: self.matrix(up, part, 3.0, up_value),
            down: self.dense(down, [0..hidden, own], width),
        }
    }
}
