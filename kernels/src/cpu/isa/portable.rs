//! Plain arrays, which the compiler turns into whatever vectors the target has, such as NEON's.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::{LANES, Lanes, Pairs, arithmetic};
use crate::Dtype;

#[derive(Clone, Copy)]
pub struct Array([f32; LANES]);

macro_rules! apply {
    ($operation:expr, $($operand:expr),*) => {
        Array(from_fn(|lane| $operation($($operand.0[lane]),*)))
    };
}

arithmetic!(Array, apply, Add::add, Sub::sub, Mul::mul, Div::div);

impl Lanes for Array {
    const WIDE: bool = false;

    #[inline(always)]
    fn enable<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        Self(*values)
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, a fused multiply-add is a slow library call.
        match cfg!(target_arch = "aarch64") {
            true => apply!(f32::mul_add, self, factor, term),
            false => self * factor + term,
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        apply!(|a, b| if a > b { a } else { b }, self, other)
    }

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        self * apply!(|value: f32| f32::from_bits(value.to_bits() << 23), whole)
    }

    #[inline(always)]
    fn widen(pairs: &Pairs, dtype: Dtype) -> [Self; 2] {
        // Takes a value from the upper half of `bits`, without the branches of an exact decoder.
        let upper = |bits: u32| match dtype {
            Dtype::Bf16 => f32::from_bits(bits & 0xffff_0000),
            Dtype::F16 => {
                let moved = (bits as i32 >> 3) as u32 & 0x8fff_e000;
                let not_finite = if moved & 0x0f80_0000 == 0x0f80_0000 { 0x7000_0000 } else { 0 };
                f32::from_bits(moved | not_finite) * 2f32.powi(127 - 15)
            }
        };
        [Self(from_fn(|lane| upper(pairs[lane] << 16))), Self(from_fn(|lane| upper(pairs[lane])))]
    }
}
