//! Weights as a function of tensor name and index. fixtures/weights.py computes the same values.

use half::{bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;

/// Values spread evenly over `center` ± `spread`, then rounded to `dtype`.
#[derive(Clone, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    center: f64,
    spread: f64,
}

impl Tensor {
    pub(crate) fn bytes(&self) -> Vec<u8> {
        let values = hashes(&self.name).take(self.shape.iter().product()).map(|bits| {
            let unit = (bits >> 40) as f64 / f64::from(1 << 23) - 1.0;
            (self.center + self.spread * unit) as f32
        });
        match self.dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            other => panic!("cannot write {} as {other}", self.name),
        }
    }
}

/// Ordinary tokens that every model has. Different names give unrelated prompts.
pub fn prompt(name: &str, length: usize) -> Vec<u32> {
    hashes(name).take(length).map(|bits| 32 + (bits % 224) as u32).collect()
}

/// SplitMix64, seeded with the FNV-1a hash of `name`.
fn hashes(name: &str) -> impl Iterator<Item = u64> {
    let absorb = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let seed = name.bytes().fold(0xcbf2_9ce4_8422_2325, absorb);
    (1u64..).map(move |index| {
        let bits = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    })
}
