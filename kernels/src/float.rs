//! The narrow floating-point formats.

use half::{bf16, f16};

/// A 16-bit format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
}

impl Dtype {
    /// Rounds to nearest, ties to even.
    #[inline]
    pub fn encode(self, value: f32) -> u16 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_bits(),
            Self::F16 => f16::from_f32(value).to_bits(),
        }
    }

    #[inline]
    pub fn decode(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }
}

/// An 8-bit format, named by its bits of exponent and mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8 {
    E4m3,
    E5m2,
}

impl Fp8 {
    pub const fn max(self) -> f32 {
        match self {
            Self::E4m3 => 448.0,
            Self::E5m2 => 57344.0,
        }
    }

    /// Rounds to nearest, ties to even, and saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let (mantissa, bias) = if self == Self::E4m3 { (3, 7) } else { (2, 15) };
        let size = value.abs().min(self.max());
        // Adding a number whose last bit is worth one step of the format does the rounding.
        let exponent = (size.to_bits() >> 23).max(128 - bias);
        let rounder = f32::from_bits((exponent + 23 - mantissa) << 23);
        let steps = (size + rounder).to_bits() - rounder.to_bits();
        let code = ((exponent - (128 - bias)) << mantissa) + steps;
        code as u8 | (value.to_bits() >> 24) as u8 & 0x80
    }

    pub fn decode(self, code: u8) -> f32 {
        Dtype::F16.decode(self.to_f16_bits(code)) * self.f16_factor()
    }

    /// Either format's bits fit into an f16 with a shift, subnormals included.
    #[inline(always)]
    pub(crate) const fn to_f16_bits(self, code: u8) -> u16 {
        let shifted = (code as u16) << 8;
        match self {
            Self::E4m3 => (shifted as i16 >> 1) as u16 & 0xbfff,
            Self::E5m2 => shifted,
        }
    }

    /// What that f16 must be multiplied by.
    pub(crate) const fn f16_factor(self) -> f32 {
        match self {
            Self::E4m3 => 256.0,
            Self::E5m2 => 1.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_rounds_to_the_nearest_code_and_saturates() {
        let formats = [(Fp8::E4m3, 0x7e, 2f32.powi(-9)), (Fp8::E5m2, 0x7b, 2f32.powi(-16))];
        for (format, last, least) in formats {
            assert_eq!((format.decode(1), format.decode(last)), (least, format.max()));
            assert_eq!(format.encode(f32::NEG_INFINITY), last | 0x80);
            for code in 0..last {
                let middle = (format.decode(code) + format.decode(code + 1)) / 2.0;
                assert_eq!(format.encode(-format.decode(code)), code | 0x80);
                assert_eq!(format.encode(middle.next_down()), code);
                assert_eq!(format.encode(middle), code.next_multiple_of(2));
                assert_eq!(format.encode(middle.next_up()), code + 1);
            }
        }
    }
}
