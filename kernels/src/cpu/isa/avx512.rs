//! AVX-512, whose BF16 extension multiplies and adds 32 bf16 values in one instruction.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernel, LANES, Lanes, Pairs, arithmetic, simd};
use crate::Dtype;

pub fn is_present() -> bool {
    is_x86_feature_detected!("avx512bf16")
        && is_x86_feature_detected!("avx512cd")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vbmi")
        && is_x86_feature_detected!("avx512vl")
}

#[derive(Clone, Copy)]
pub struct Zmm(__m512);

macro_rules! apply {
    ($instruction:path, $($operand:expr),*) => {
        Zmm(simd!($instruction($($operand.0),*)))
    };
}

arithmetic!(Zmm, apply, _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Lanes for Zmm {
    const WIDE: bool = true;

    #[inline(always)]
    fn enable<T>(work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512bf16,avx512cd,avx512dq,avx512vbmi,avx512vl")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        simd!(enabled(work))
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(simd!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load(values: &[f32; LANES]) -> Self {
        Self(cast(*values))
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        cast(self.0)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        apply!(_mm512_fmadd_ps, self, factor, term)
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        apply!(_mm512_max_ps, self, other)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        simd!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        simd!(_mm512_reduce_max_ps(self.0))
    }

    #[inline(always)]
    fn split(self) -> [Self; 2] {
        // The rest of an infinity is defined as zero.
        let rest = apply!(_mm512_reduce_ps::<_MM_FROUND_NO_EXC>, self);
        [self - rest, rest]
    }

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        apply!(_mm512_scalef_ps, self, whole)
    }

    #[inline(always)]
    fn widen(pairs: &Pairs, dtype: Dtype) -> [Self; 2] {
        let pairs: __m512i = cast(*pairs);
        simd!(match dtype {
            Dtype::Bf16 => [
                Self(cast(_mm512_slli_epi32::<16>(pairs))),
                Self(cast(_mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)))),
            ],
            Dtype::F16 => [
                Self(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(pairs))),
                Self(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(pairs)))),
            ],
        })
    }
}

/// The low and the high byte of each positive e4m3 code's value over 256, as bf16.
const FP8_BYTES: [[u8; 128]; 2] = {
    let mut bytes = [[0; 128]; 2];
    let mut code = 0;
    while code < 128 {
        let (exponent, mantissa) = (code >> 3, code & 7);
        let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        [_, _, bytes[0][code], bytes[1][code]] = (steps as f32 / 131_072.0).to_le_bytes();
        code += 1;
    }
    bytes
};

/// Multiplies bf16 weights by bf16 activations as they are, at twice the rate of f32.
pub struct NativeBf16;

impl Kernel for NativeBf16 {
    type V = Zmm;
    type Act = u16;
    type Weights = __m512bh;
    const DTYPE: Dtype = Dtype::Bf16;

    #[inline(always)]
    fn weights(pairs: &Pairs) -> __m512bh {
        // SAFETY: both are 64 bytes of plain data.
        unsafe { std::mem::transmute(*pairs) }
    }

    /// By table, because the dot product would flush the subnormals that a plain shift gives.
    #[inline(always)]
    fn fp8_weights(codes: &Pairs, strip: usize) -> __m512bh {
        const HIGH_BYTES: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        let codes: __m512i = cast(*codes);
        let [low, high]: [[__m512i; 2]; 2] = cast(FP8_BYTES);
        Self::weights(&cast(simd!({
            let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
            let high = _mm512_permutex2var_epi8(high[0], codes, high[1]);
            let high = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
            match strip {
                0 => _mm512_mask_blend_epi8(HIGH_BYTES, low, _mm512_slli_epi16::<8>(high)),
                _ => _mm512_mask_blend_epi8(HIGH_BYTES, _mm512_srli_epi16::<8>(low), high),
            }
        })))
    }

    #[inline(always)]
    fn dot(sum: Zmm, weights: __m512bh, x: [u16; 2]) -> Zmm {
        let x = Self::weights(&cast(simd!(_mm512_set1_epi32(cast(x)))));
        Zmm(simd!(_mm512_dpbf16_ps(sum.0, weights, x)))
    }

    #[inline(always)]
    fn activations(values: Zmm) -> [u16; LANES] {
        // SAFETY: the CPU has the instruction, and both types are 32 bytes of plain data.
        unsafe { std::mem::transmute(_mm512_cvtneps_pbh(values.0)) }
    }

    #[inline(always)]
    fn narrow(values: Zmm) -> [u16; LANES] {
        Self::activations(values)
    }
}
