//! The little that differs between instruction sets. Everything else is written once, over these
//! two traits, and compiled for each.
//!
//! Their methods use instructions that the CPU may lack. That is sound because the implementing
//! types are only ever named by [`with_kernel`], after [`Isa::detect`] has vouched for the CPU.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod portable;

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use anyhow::{Result, bail};
use bytemuck::Pod;

use crate::{Dtype, Fp8};

pub const LANES: usize = 16;

/// Two consecutive 16-bit weights, the first in the low half, for each of 16 outputs.
pub type Pairs = [u32; LANES];

/// Sixteen floats in registers.
pub trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// Whether the registers hold a tile of 8 rows by 2 vectors, rather than one of 4 by 1.
    const WIDE: bool;

    /// Calls `work` where this instruction set is enabled. Only code inlined into it benefits.
    fn enable<T>(work: impl FnOnce() -> T) -> T;
    fn splat(value: f32) -> Self;
    fn load(values: &[f32; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The larger in each lane, or `other` where either is NaN.
    fn max(self, other: Self) -> Self;
    /// `self * 2^whole`, for a `whole` from [`Lanes::split`].
    fn times_power(self, whole: Self) -> Self;
    /// The first and the second values of the pairs.
    fn widen(pairs: &Pairs, dtype: Dtype) -> [Self; 2];

    #[inline(always)]
    fn sum(self) -> f32 {
        fold(self.to_array(), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        fold(self.to_array(), |a, b| if a > b { a } else { b })
    }

    /// The nearest whole number, in the form that [`Lanes::times_power`] wants, and the rest.
    #[inline(always)]
    fn split(self) -> [Self; 2] {
        // Adding 1.5 * 2^23 rounds, and leaves a float's biased exponent in the lowest bits.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(-127.0).max(self);
        let whole = x + rounder;
        [whole, x - (whole - rounder)]
    }

    /// `2^self`, up to 127, and exactly zero at minus infinity. The relative error is 6e-5 with 5
    /// `TERMS` of the series, and 2e-7 with 7.
    #[inline(always)]
    fn exp2<const TERMS: usize>(self) -> Self {
        // (ln 2)^n / n!
        const SERIES: [f32; 7] = [
            1.0,
            std::f32::consts::LN_2,
            0.240_226_5,
            0.055_504_11,
            9.618_129e-3,
            1.333_355_8e-3,
            1.540_353e-4,
        ];
        let [whole, fraction] = self.split();
        let mut power = Self::splat(SERIES[TERMS - 1]);
        for term in (0..TERMS - 1).rev() {
            power = power.mul_add(fraction, Self::splat(SERIES[term]));
        }
        power.times_power(whole)
    }
}

/// Folds halves onto each other, which vectorises where a chain would not.
#[inline(always)]
fn fold(mut values: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            values[lane] = join(values[lane], values[lane + half]);
        }
    }
    values[0]
}

/// A way to multiply activations by 16-bit weights.
pub trait Kernel {
    type V: Lanes;
    /// How activations that feed a product are stored.
    type Act: Pod + Send + Sync;
    /// [`Pairs`] in registers.
    type Weights: Copy;
    const DTYPE: Dtype;

    fn weights(pairs: &Pairs) -> Self::Weights;
    /// Decodes one of two strips of e4m3 weights whose bytes alternate. The values come out
    /// divided by [`Fp8::f16_factor`].
    fn fp8_weights(codes: &Pairs, strip: usize) -> Self::Weights;
    /// Adds to each lane of `sum` its pair of weights times the pair `x`.
    fn dot(sum: Self::V, weights: Self::Weights, x: [Self::Act; 2]) -> Self::V;
    fn activations(values: Self::V) -> [Self::Act; LANES];

    /// Rounds to [`Kernel::DTYPE`].
    #[inline(always)]
    fn narrow(values: Self::V) -> [u16; LANES] {
        values.to_array().map(|value| Self::DTYPE.encode(value))
    }

    #[inline(always)]
    fn enable<T>(work: impl FnOnce() -> T) -> T {
        Self::V::enable(work)
    }
}

/// Widens weights to f32 as they are loaded, which any CPU can do with either format.
pub struct Widening<V, const F16: bool>(PhantomData<V>);

impl<V: Lanes, const F16: bool> Kernel for Widening<V, F16> {
    type V = V;
    type Act = f32;
    type Weights = [V; 2];
    const DTYPE: Dtype = if F16 { Dtype::F16 } else { Dtype::Bf16 };

    #[inline(always)]
    fn weights(pairs: &Pairs) -> [V; 2] {
        V::widen(pairs, Self::DTYPE)
    }

    #[inline(always)]
    fn fp8_weights(codes: &Pairs, strip: usize) -> [V; 2] {
        let mut halves: [u16; 2 * LANES] = bytemuck::cast(*codes);
        for half in &mut halves {
            *half = Fp8::E4m3.to_f16_bits((*half >> (8 * strip)) as u8);
        }
        V::widen(&bytemuck::cast(halves), Dtype::F16)
    }

    #[inline(always)]
    fn dot(sum: V, [first, second]: [V; 2], x: [f32; 2]) -> V {
        second.mul_add(V::splat(x[1]), first.mul_add(V::splat(x[0]), sum))
    }

    #[inline(always)]
    fn activations(values: V) -> [f32; LANES] {
        values.to_array()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// With the BF16 extension: Zen 4, Sapphire Rapids and later.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

impl Isa {
    const VARIABLE: &str = "LOCKSTEP_CPU_ISA";

    /// Those that this CPU has, fastest first.
    pub fn available() -> Vec<Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512, avx512::is_present()),
            #[cfg(target_arch = "x86_64")]
            (Self::Avx2, avx2::is_present()),
            (Self::Portable, true),
        ];
        all.into_iter().filter_map(|(isa, present)| present.then_some(isa)).collect()
    }

    /// The fastest, or the fastest up to the one that the environment names.
    pub fn detect() -> Result<Self> {
        let names = ["avx512", "avx2", "portable"];
        let limit = std::env::var(Self::VARIABLE).unwrap_or_else(|_| names[0].into());
        let Some(first) = names.iter().position(|&name| name == limit) else {
            bail!("{} is {limit:?}, but must be one of {}", Self::VARIABLE, names.join(", "));
        };
        let allowed = |isa: &Self| names[first..].contains(&&*format!("{isa:?}").to_lowercase());
        Ok(Self::available().into_iter().find(allowed).unwrap_or(Self::Portable))
    }
}

/// Calls a function with the kernel for an [`Isa`] and a [`Dtype`] as its type parameter.
macro_rules! with_kernel {
    ($isa:expr, $dtype:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {{
        use $crate::Dtype::{Bf16, F16};
        use $crate::cpu::isa::{self, Isa, Widening, portable::Array};
        match ($isa, $dtype) {
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, Bf16) => $($function)::+::<isa::avx512::NativeBf16>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx512, F16) => $($function)::+::<Widening<isa::avx512::Zmm, true>>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2, Bf16) => $($function)::+::<Widening<isa::avx2::Ymm2, false>>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            (Isa::Avx2, F16) => $($function)::+::<Widening<isa::avx2::Ymm2, true>>($($argument),*),
            (Isa::Portable, Bf16) => $($function)::+::<Widening<Array, false>>($($argument),*),
            (Isa::Portable, F16) => $($function)::+::<Widening<Array, true>>($($argument),*),
        }
    }};
}
pub(super) use with_kernel;

/// Implements `+`, `-`, `*` and `/` as `$apply!(operation, left, right)`.
macro_rules! arithmetic {
    ($type:ty, $apply:ident, $add:path, $sub:path, $mul:path, $div:path) => {
        arithmetic!($type, $apply, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    ($type:ty, $apply:ident, $($trait:ident $method:ident $operation:path),*) => {$(
        impl std::ops::$trait for $type {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                $apply!($operation, self, other)
            }
        }
    )*};
}
use arithmetic;

/// Evaluates vector instructions.
#[cfg(target_arch = "x86_64")]
macro_rules! simd {
    ($instructions:expr) => {
        // SAFETY: the CPU has them; see the top of this module.
        unsafe { $instructions }
    };
}
#[cfg(target_arch = "x86_64")]
use simd;

/// Asks for the cache line at `address`, which need not be valid, to be brought near.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    simd!(std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1));
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
