//! Floating-point behaviour that the host does not have. Conversions are branch-free so that
//! loops over lanes vectorise.

const SIGN: u32 = 0x8000_0000;
const INFINITY: u32 = 0x7f80_0000;
const QUIET: u32 = 0x0040_0000;
/// The difference of the two formats' exponent biases, in an f32's exponent field.
const REBIAS: u32 = (127 - 15) << 23;
/// 2^-14 as an f32.
const SMALLEST_NORMAL_F16: u32 = 113 << 23;
/// 2^16 as an f32.
const BEYOND_F16: u32 = 143 << 23;

/// Widens the f16 in the low half of `bits`.
#[inline(always)]
pub(crate) fn from_f16(bits: u32) -> f32 {
    let shifted = (bits & 0x7fff) << 13;
    let subnormal =
        f32::from_bits(shifted + SMALLEST_NORMAL_F16) - f32::from_bits(SMALLEST_NORMAL_F16);
    let normal = if shifted >= 0x7c00 << 13 {
        shifted | INFINITY
    } else {
        shifted + REBIAS
    };
    let magnitude = if shifted < 0x0400 << 13 {
        subnormal.to_bits()
    } else {
        normal
    };
    f32::from_bits(magnitude | (bits << 16) & SIGN)
}

/// Widens the bf16 in the low half of `bits`.
#[inline(always)]
pub(crate) fn from_bf16(bits: u32) -> f32 {
    f32::from_bits(bits << 16)
}

/// Widens an OCP `e4m3` code, which has no infinity and one NaN of each sign.
#[inline(always)]
pub(crate) fn from_fp8(code: u8) -> f32 {
    let (sign, magnitude) = (u32::from(code & 0x80), u32::from(code & 0x7f));
    let nan = if magnitude == 0x7f { 0x4000 } else { 0 };
    256.0 * from_f16(sign << 8 | nan | magnitude << 7)
}

/// Rounds to the nearest f16, ties to even.
#[inline(always)]
pub(crate) fn to_f16(value: f32) -> u32 {
    let magnitude = value.to_bits() & !SIGN;
    // An f32 in [0.5, 1) has the spacing of f16's subnormals, so the addition does the rounding.
    let subnormal = (f32::from_bits(magnitude) + 0.5)
        .to_bits()
        .wrapping_sub(0.5f32.to_bits());
    let normal = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(REBIAS) >> 13;
    let finite = if magnitude < SMALLEST_NORMAL_F16 {
        subnormal
    } else {
        normal
    };
    let special = if magnitude > INFINITY {
        0x7e00 | magnitude >> 13 & 0x3ff
    } else {
        0x7c00
    };
    let rounded = if magnitude >= BEYOND_F16 {
        special
    } else {
        finite
    };
    rounded | value.to_bits() >> 16 & 0x8000
}

/// Rounds to an f16 toward zero, so no finite value becomes infinite.
#[inline(always)]
pub(crate) fn to_f16_toward_zero(value: f32) -> u32 {
    let nearest = to_f16(value);
    nearest - u32::from(from_f16(nearest).abs() > value.abs())
}

/// A fused multiply-add of f16 values, in an f32 that rounds to f16 as the exact result does.
pub(crate) fn fma_for_f16(a: f32, b: f32, c: f32) -> f32 {
    // The product is exact; the sum's rounding error is recovered to round to odd instead.
    let product = a * b;
    let sum = product + c;
    let addend = sum - product;
    let error = (product - (sum - addend)) + (c - addend);
    if !sum.is_finite() || error == 0.0 || sum.to_bits() & 1 == 1 {
        sum
    } else if error > 0.0 {
        sum.next_up()
    } else {
        sum.next_down()
    }
}

/// Replaces a subnormal by the zero of its sign.
#[inline(always)]
pub(crate) fn flush(value: f32) -> f32 {
    let bits = value.to_bits();
    f32::from_bits(if bits & INFINITY == 0 {
        bits & SIGN
    } else {
        bits
    })
}

/// The larger operand, with +0 above -0; a NaN loses to a number.
#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    let larger = if a > b || b.is_nan() { a } else { b };
    if a == b {
        f32::from_bits(a.to_bits() & b.to_bits())
    } else {
        larger
    }
}

/// The smaller operand, with -0 below +0; a NaN loses to a number.
#[inline(always)]
pub(crate) fn min(a: f32, b: f32) -> f32 {
    -max(-a, -b)
}

/// IEEE 754-2019 `maximum`: a NaN wins.
#[inline(always)]
pub(crate) fn maximum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() {
        f32::NAN
    } else {
        max(a, b)
    }
}

/// IEEE 754-2019 `minimum`: a NaN wins.
#[inline(always)]
pub(crate) fn minimum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() {
        f32::NAN
    } else {
        min(a, b)
    }
}

pub(crate) fn median(a: f32, b: f32, c: f32) -> f32 {
    if a.is_nan() || b.is_nan() || c.is_nan() {
        min(min(a, b), c)
    } else {
        max(min(a, b), min(max(a, b), c))
    }
}

/// The `clamp` modifier: to [0, 1], with NaN becoming 0.
pub(crate) fn saturate(value: f32) -> f32 {
    min(max(value, 0.0), 1.0)
}

/// `v_exp_f32`: 2^x within an ulp, subnormal results flushed.
#[inline(always)]
pub(crate) fn exp2(x: f32) -> f32 {
    /// Adding this leaves an f32's integer part in the low bits of its encoding.
    const ROUNDER: f32 = 12_582_912.0;
    /// ln(2)^n / n!, from n = 7 down to 1.
    const SERIES: [f32; 7] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];
    let bounded = x.clamp(-126.0, 128.0);
    let rounded = bounded + ROUNDER;
    let fraction = bounded - (rounded - ROUNDER);
    let mut sum = 0f32;
    for coefficient in SERIES {
        sum = sum.mul_add(fraction, coefficient);
    }
    let power = sum
        .mul_add(fraction, 1.0)
        .to_bits()
        .wrapping_add(rounded.to_bits() << 23);
    let power = if x < -126.0 {
        0.0
    } else {
        f32::from_bits(power)
    };
    if x.is_nan() { f32::NAN } else { power }
}

pub(crate) fn ldexp(value: f32, exponent: i32) -> f32 {
    (f64::from(value) * 2f64.powi(exponent.clamp(-400, 400))) as f32
}

/// The mantissa in [0.5, 1) and its exponent; zeros, infinities and NaNs have exponent 0.
pub(crate) fn frexp(value: f32) -> (f32, i32) {
    if value == 0.0 || !value.is_finite() {
        return (value, 0);
    }
    let exponent = (f64::from(value).to_bits() >> 52 & 0x7ff) as i32 - 1022;
    (ldexp(value, -exponent), exponent)
}

/// The bit of `v_cmp_class` for a float with fields of these widths.
pub(crate) fn class(bits: u32, exponent_bits: u32, mantissa_bits: u32) -> u32 {
    let mantissa = bits & ((1 << mantissa_bits) - 1);
    let largest_exponent = (1 << exponent_bits) - 1;
    let rank = match (bits >> mantissa_bits & largest_exponent, mantissa) {
        (0, 0) => 0,
        (0, _) => 1,
        (exponent, _) if exponent < largest_exponent => 2,
        (_, 0) => 3,
        _ => return mantissa >> (mantissa_bits - 1),
    };
    let negative = bits >> (exponent_bits + mantissa_bits) & 1 == 1;
    if negative { 5 - rank } else { 6 + rank }
}

fn biased_exponent(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xff) as i32
}

/// `v_div_scale_f32`: `value` scaled out of the subnormal range, and whether the quotient will
/// need scaling back.
pub(crate) fn div_scale(value: f32, denominator: f32, numerator: f32) -> (f32, bool) {
    let is_tiny = |quotient: f64| quotient != 0.0 && quotient.abs() < f64::from(f32::MIN_POSITIVE);
    let scale_only = |operand, by| {
        if value == operand {
            ldexp(value, by)
        } else {
            value
        }
    };
    let tiny_reciprocal = is_tiny(1.0 / f64::from(denominator));
    let tiny_quotient = is_tiny(f64::from(numerator) / f64::from(denominator));
    if numerator == 0.0 || denominator == 0.0 {
        (f32::NAN, false)
    } else if biased_exponent(numerator) - biased_exponent(denominator) >= 96 {
        (scale_only(denominator, 64), true)
    } else if denominator.is_subnormal() {
        (ldexp(value, 64), false)
    } else if tiny_reciprocal && tiny_quotient {
        // The guide prints +64, which would overflow a denominator that is above 2^126.
        (scale_only(denominator, -64), true)
    } else if tiny_reciprocal {
        (ldexp(value, -64), false)
    } else if tiny_quotient {
        (scale_only(numerator, 64), true)
    } else if biased_exponent(numerator) <= 23 {
        (ldexp(value, 64), false)
    } else {
        (value, false)
    }
}

/// `v_div_fmas_f32`. The guide prints a factor of 2^32, but the division sequence is correctly
/// rounded only if this undoes [`div_scale`]: 2^64 for a large quotient, 2^-64 for a small one.
pub(crate) fn div_fmas(a: f32, b: f32, quotient: f32, scaled: bool) -> f32 {
    if !scaled {
        return a.mul_add(b, quotient);
    }
    let factor = 2f64.powi(if biased_exponent(quotient) >= 127 {
        64
    } else {
        -64
    });
    (f64::from(a).mul_add(b.into(), quotient.into()) * factor) as f32
}

/// `v_div_fixup`: the special cases of a division.
pub(crate) fn div_fixup(quotient: f32, denominator: f32, numerator: f32) -> f32 {
    let exact = numerator / denominator;
    if let Some(nan) = [numerator, denominator].into_iter().find(|x| x.is_nan()) {
        f32::from_bits(nan.to_bits() | QUIET)
    } else if exact == 0.0 || !exact.is_finite() {
        exact
    } else {
        quotient.copysign(exact)
    }
}
