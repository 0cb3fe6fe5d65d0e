//! Random weights, for timing a model that is not at hand. Every topology gets the same model.

use std::borrow::Cow;

use anyhow::Result;
use lockstep_common::sampling::{derive_seed, mix};
use lockstep_kernels::{Dtype, HostMatrix};

use super::{Slice, Weights};

pub struct Dummy {
    dtype: Dtype,
}

impl Dummy {
    pub fn new(dtype: Dtype) -> Self {
        Self { dtype }
    }
}

/// A named stream of values from -1 to 1.
fn noise(name: &str) -> impl Fn(usize) -> f32 {
    let seed = name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)));
    move |at| derive_seed(seed, at as u64) as i32 as f32 / i32::MAX as f32
}

impl Weights for Dummy {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Each row is the one before it moved by a place, so a matrix costs only its edge to make.
    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>> {
        let [rows, columns] = slice.bounds(shape);
        let (noise, gain) = (noise(name), (shape[1] as f32).sqrt().recip());
        let edge = rows.start + columns.start..rows.end + columns.end;
        let bits = Cow::Owned(edge.map(|at| self.dtype.encode(noise(at) * gain)).collect());
        Ok(HostMatrix { bits, rows: rows.len(), columns: columns.len(), stride: 1 })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let centre = if name.ends_with("bias") { 0.0 } else { 1.0 };
        Ok((0..len).map(noise(name)).map(|value| centre + 0.1 * value).collect())
    }
}
