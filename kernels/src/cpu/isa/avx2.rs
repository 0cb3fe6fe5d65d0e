//! AVX2 with FMA and F16C, two registers to a vector.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Lanes, Pairs, arithmetic, simd};
use crate::Dtype;

pub fn is_present() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

#[derive(Clone, Copy)]
pub struct Ymm2([__m256; 2]);

macro_rules! apply {
    ($instruction:path, $($operand:expr),*) => {
        Ymm2(simd!([$instruction($($operand.0[0]),*), $instruction($($operand.0[1]),*)]))
    };
}

arithmetic!(Ymm2, apply, _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Lanes for Ymm2 {
    const WIDE: bool = false;

    #[inline(always)]
    fn enable<T>(work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        simd!(enabled(work))
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([simd!(_mm256_set1_ps(value)); 2])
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
        apply!(_mm256_fmadd_ps, self, factor, term)
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        apply!(_mm256_max_ps, self, other)
    }

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        let [low, high]: [__m256i; 2] = cast(whole.0);
        self * Self(cast(simd!([_mm256_slli_epi32::<23>(low), _mm256_slli_epi32::<23>(high)])))
    }

    #[inline(always)]
    fn widen(pairs: &Pairs, dtype: Dtype) -> [Self; 2] {
        let [low, high]: [__m256i; 2] = cast(*pairs);
        let (low, high) = (widen_eight(low, dtype), widen_eight(high, dtype));
        [Self([low[0], high[0]]), Self([low[1], high[1]])]
    }
}

#[inline(always)]
fn widen_eight(pairs: __m256i, dtype: Dtype) -> [__m256; 2] {
    simd!(match dtype {
        Dtype::Bf16 => cast([
            _mm256_slli_epi32::<16>(pairs),
            _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)),
        ]),
        Dtype::F16 => {
            // Sorts firsts before seconds within each 128-bit lane, then across the lanes.
            let order: [u8; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
            let sorted = _mm256_shuffle_epi8(pairs, cast([order; 2]));
            let [firsts, seconds]: [__m128i; 2] =
                cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(sorted));
            [_mm256_cvtph_ps(firsts), _mm256_cvtph_ps(seconds)]
        }
    })
}
