//! Weights on their way to a device.

use std::borrow::Cow;

use crate::{Dtype, Fp8};

/// The columns that share an FP8 scale, in weights and in activations.
pub const SCALE_COLUMNS: usize = 128;

/// The rows that share an FP8 scale here. Checkpoints have 128, but a head, and so a shard or a
/// stacked part, may start in the middle of a block.
pub const SCALE_ROWS: usize = 64;

/// A window on a row-major matrix, usually inside a mapped file.
#[derive(Clone, Debug)]
pub struct HostMatrix<'a> {
    pub elements: Elements<'a>,
    pub rows: usize,
    pub columns: usize,
    /// The distance between rows. Rows may overlap.
    pub stride: usize,
}

#[derive(Clone, Debug)]
pub enum Elements<'a> {
    /// In the backend's [`Dtype`].
    Half(Cow<'a, [u16]>),
    /// e4m3, to be multiplied by `scales[row / SCALE_ROWS][column / SCALE_COLUMNS]`. Rows and
    /// columns are multiples of 64, so the last block of a row may be half of one.
    Fp8 { codes: Cow<'a, [u8]>, scales: Vec<f32> },
}

impl HostMatrix<'_> {
    /// Rounds a dense matrix of `rows` by `columns` values.
    pub fn from_values(
        dtype: Dtype,
        rows: usize,
        columns: usize,
        values: impl Iterator<Item = f32>,
    ) -> Self {
        let bits = values.take(rows * columns).map(|value| dtype.encode(value)).collect();
        Self { elements: Elements::Half(bits), rows, columns, stride: columns }
    }

    pub fn is_fp8(&self) -> bool {
        matches!(self.elements, Elements::Fp8 { .. })
    }

    pub fn row_bytes(&self, row: usize) -> &[u8] {
        match &self.elements {
            Elements::Half(bits) => {
                bytemuck::cast_slice(&bits[row * self.stride..][..self.columns])
            }
            Elements::Fp8 { codes, .. } => &codes[row * self.stride..][..self.columns],
        }
    }

    /// One for each block of the row's columns, or none for 16-bit weights.
    pub fn row_scales(&self, row: usize) -> &[f32] {
        let blocks = self.columns.div_ceil(SCALE_COLUMNS);
        match &self.elements {
            Elements::Half(_) => &[],
            Elements::Fp8 { scales, .. } => &scales[row / SCALE_ROWS * blocks..][..blocks],
        }
    }

    pub fn value(&self, dtype: Dtype, row: usize, column: usize) -> f32 {
        let at = row * self.stride + column;
        match &self.elements {
            Elements::Half(bits) => dtype.decode(bits[at]),
            Elements::Fp8 { codes, .. } => {
                Fp8::E4m3.decode(codes[at]) * self.row_scales(row)[column / SCALE_COLUMNS]
            }
        }
    }
}
