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
    /// If not zero, this is as many tensors, each with its number for the name's `*`.
    #[serde(default)]
    experts: usize,
}

impl Tensor {
    pub(crate) fn one_by_one(self) -> Vec<Self> {
        let expert = |index: usize| Self {
            name: self.name.replace('*', &index.to_string()),
            experts: 0,
            ..self.clone()
        };
        (0..self.experts.max(1)).map(expert).collect()
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let values = hashes(&self.name).take(self.shape.iter().product()).map(|bits| {
            let unit = (bits >> 40) as f64 / f64::from(1 << 23) - 1.0;
            (self.center + self.spread * unit) as f32
        });
        match self.dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Dtype::F8_E4M3 => values.map(cut_to_e4m3).collect(),
            other => panic!("cannot write {} as {other}", self.name),
        }
    }
}

/// Through an f16 of a 256th the size, whose leading bits are an e4m3's, subnormals included.
fn cut_to_e4m3(value: f32) -> u8 {
    let bits = f16::from_f32(value / 256.0).to_bits();
    (bits >> 8) as u8 & 0x80 | (bits >> 7) as u8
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
