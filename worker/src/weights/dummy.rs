//! Random weights, for timing or sizing a model that is not at hand. Every topology gets the same
//! model.

use std::borrow::Cow;

use anyhow::{Context, Result};
use lockstep_common::model::ModelConfig;
use lockstep_common::sampling::{derive_seed, mix};
use lockstep_common::settings::Settings;
use lockstep_kernels::{Dtype, Elements, Fp8, HostMatrix, SCALE_COLUMNS, SCALE_ROWS};

use super::{Slice, Weights, wanted_dtype};

/// How many different matrices there are of each shape.
const STARTS: usize = 1 << 16;

/// More than the rows plus the columns of any projection.
const WIDEST: usize = 1 << 18;

/// Every matrix is a window on one stretch of noise, with each row a step further than the last.
/// So making one costs nothing.
pub struct Dummy {
    dtype: Dtype,
    halves: Vec<u16>,
    /// Empty unless projections are FP8.
    codes: Vec<u8>,
    gain: f32,
}

impl Dummy {
    pub fn new(config: &ModelConfig, settings: &Settings) -> Self {
        let dtype =
            wanted_dtype(settings).unwrap_or(if config.f16 { Dtype::F16 } else { Dtype::Bf16 });
        let gain = (config.hidden as f32).sqrt().recip();
        let values = (0..STARTS + WIDEST + config.vocab).map(|at| noise(0, at));
        Self {
            dtype,
            halves: values.clone().map(|value| dtype.encode(value * gain)).collect(),
            codes: values.filter(|_| config.fp8).map(|value| Fp8::E4m3.encode(value)).collect(),
            gain,
        }
    }
}

fn seed(name: &str) -> u64 {
    name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)))
}

/// From -1 to 1.
fn noise(seed: u64, at: usize) -> f32 {
    derive_seed(seed, at as u64) as i32 as f32 / i32::MAX as f32
}

impl Weights for Dummy {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>> {
        let [rows, columns] = slice.bounds(shape);
        let start = seed(name) as usize % STARTS;
        let window = start + rows.start + columns.start..start + rows.end + columns.end;
        let halves =
            self.halves.get(window.clone()).with_context(|| format!("{name} is too wide"))?;
        let (rows, columns) = (rows.len(), columns.len());
        let elements = match self.codes.get(window).filter(|_| name.contains("_proj")) {
            None => Elements::Half(Cow::Borrowed(halves)),
            Some(codes) => {
                let blocks = rows.div_ceil(SCALE_ROWS) * columns.div_ceil(SCALE_COLUMNS);
                Elements::Fp8 { codes: Cow::Borrowed(codes), scales: vec![self.gain; blocks] }
            }
        };
        Ok(HostMatrix { elements, rows, columns, stride: 1 })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let (centre, seed) = (if name.ends_with("bias") { 0.0 } else { 1.0 }, seed(name));
        Ok((0..len).map(|at| centre + 0.1 * noise(seed, at)).collect())
    }
}
