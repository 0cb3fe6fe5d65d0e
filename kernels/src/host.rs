//! Weights on their way to a device.

use std::borrow::Cow;

use half::{bf16, f16};

/// A 16-bit floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
}

impl Dtype {
    /// Rounds to nearest, ties to even.
    pub fn encode(self, value: f32) -> u16 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_bits(),
            Self::F16 => f16::from_f32(value).to_bits(),
        }
    }

    pub fn decode(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }
}

/// A window on a row-major matrix in the backend's [`Dtype`], usually inside a mapped file.
#[derive(Clone, Debug)]
pub struct HostMatrix<'a> {
    pub bits: Cow<'a, [u16]>,
    pub rows: usize,
    pub columns: usize,
    /// The distance between rows. Rows may overlap.
    pub stride: usize,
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
        Self { bits, rows, columns, stride: columns }
    }

    pub fn row(&self, row: usize) -> &[u16] {
        &self.bits[row * self.stride..][..self.columns]
    }
}
