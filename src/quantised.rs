//! Rows of quantised keys and values, to and from `f32`, on the host.
//!
//! | Type | A row of `D` values is | A value is |
//! |---|---|---|
//! | [`F8E4M3`](DType::F8E4M3) | `D` codes | The code's number, times a scale that is kept apart |
//! | [`Q8_0`](DType::Q8_0) | `D / 32` blocks: an `f16` `d`, and 32 `i8` | `d * code` |
//! | [`Q4_0`](DType::Q4_0) | `D / 32` blocks: `d`, and 16 bytes. Byte `j` holds values `j` (low) and `j + 16` | `d * (nibble - 8)` |
//!
//! ```
//! use waveattn::{DType, quantised};
//!
//! let values: Vec<f32> = (0..32).map(|i| i as f32 - 16.0).collect();
//! let (mut bytes, mut restored) = ([0; 18], [0.0; 32]);
//! quantised::encode(DType::Q4_0, &values, &mut bytes)?;
//! quantised::decode(DType::Q4_0, &bytes, &mut restored)?;
//! assert_eq!(restored[..4], [-16.0, -14.0, -14.0, -12.0]);
//! # Ok::<(), waveattn::Error>(())
//! ```

use std::iter::zip;

use half::f16;

use crate::kernels::dtype::BLOCK_VALUES;
use crate::{DType, Error, Result};

const LARGEST_FP8: f32 = 448.0;
const FP8_NAN: u8 = 0x7f;
/// An fp8 code's bits, moved to the top of an `f16`, are its number over this.
const FP8_OVER_F16: f32 = 256.0;

/// Quantises whole rows. Blocks are rounded as ggml's reference code does, and one that holds a NaN
/// becomes all NaN. fp8 rounds to nearest even and saturates at 448: divide by its scale first.
///
/// # Errors
/// If the type is not quantised, or the two lengths do not fit it.
pub fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) -> Result<()> {
    let block_bytes = check(dtype, values, bytes)?;
    if dtype == DType::F8E4M3 {
        zip(values, bytes).for_each(|(&value, code)| *code = fp8_code(value));
        return Ok(());
    }
    for (values, block) in zip(values.chunks(BLOCK_VALUES), bytes.chunks_mut(block_bytes)) {
        let greater = |top: f32, x: &f32| match x.is_nan() || x.abs() > top.abs() {
            true => *x,
            false => top,
        };
        let top = values.iter().fold(0.0, greater);
        let d = match dtype {
            DType::Q8_0 => top.abs() / 127.0,
            _ => top / -8.0,
        };
        let inverse = if d == 0.0 { 0.0 } else { d.recip() };
        let nibble = |value: f32| ((value * inverse + 8.5) as u8).min(15);
        let (scale, codes) = block.split_at_mut(size_of::<f16>());
        scale.copy_from_slice(&f16::from_f32(d).to_le_bytes());
        for (j, code) in codes.iter_mut().enumerate() {
            *code = match dtype {
                DType::Q8_0 => ((values[j] * inverse).round() as i8).cast_unsigned(),
                _ => nibble(values[j]) | nibble(values[j + BLOCK_VALUES / 2]) << 4,
            };
        }
    }
    Ok(())
}

/// Expands whole rows, exactly. fp8 values still lack their scale.
///
/// # Errors
/// As for [`encode`].
pub fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) -> Result<()> {
    let block_bytes = check(dtype, values, bytes)?;
    if dtype == DType::F8E4M3 {
        zip(values, bytes).for_each(|(value, &code)| *value = fp8_number(code));
        return Ok(());
    }
    for (values, block) in zip(values.chunks_mut(BLOCK_VALUES), bytes.chunks(block_bytes)) {
        let (d, codes) = (f16::from_le_bytes([block[0], block[1]]), &block[2..]);
        for (j, value) in values.iter_mut().enumerate() {
            let code = match dtype {
                DType::Q8_0 => codes[j].cast_signed(),
                _ => (codes[j % 16] >> (j / 16 * 4) & 15).cast_signed() - 8,
            };
            *value = d.to_f32() * f32::from(code);
        }
    }
    Ok(())
}

/// Returns the bytes that stand for [`BLOCK_VALUES`] values.
fn check(dtype: DType, values: &[f32], bytes: &[u8]) -> Result<usize> {
    let block_bytes = (dtype.stored_width(BLOCK_VALUES)).filter(|_| dtype.is_quantised());
    let refusal = || Error::dtype("the row", dtype, "must be fp8, q8_0 or q4_0");
    let block_bytes = block_bytes.ok_or_else(refusal)?;
    if dtype.stored_width(values.len()) != Some(bytes.len()) {
        let lengths = format!("{} values in {} bytes", values.len(), bytes.len());
        let rule = format!("{dtype} keeps {BLOCK_VALUES} values in {block_bytes} bytes");
        return Err(Error::value("the row", lengths, rule));
    }
    Ok(block_bytes)
}

fn fp8_number(code: u8) -> f32 {
    let half = f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7);
    match code & 0x7f {
        FP8_NAN => f32::NAN,
        _ => half.to_f32() * FP8_OVER_F16,
    }
}

fn fp8_code(value: f32) -> u8 {
    if value.is_nan() {
        return FP8_NAN;
    }
    let size = value.abs().min(LARGEST_FP8);
    // Each power of two has 8 steps, and the subnormals have those of the least.
    let exponent = ((size.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (size * 2_f32.powi(3 - exponent)).round_ties_even() as i32;
    (8 * (exponent + 6) + steps) as u8 | u8::from(value.is_sign_negative()) << 7
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_ocp_numbers_and_rounds_to_nearest_even() {
        let known = [(0x01, 1.0 / 512.0), (0x38, 1.0), (0xfe, -448.0)];
        assert!(known.iter().all(|&(code, x)| fp8_number(code) == x));
        for code in 0..0x7e {
            let [low, high] = [code, code + 1].map(fp8_number);
            let middle = f32::midpoint(low, high);
            let codes = [low, middle.next_down(), middle, middle.next_up()].map(fp8_code);
            assert_eq!(codes, [code, code, code + code % 2, code + 1]);
            assert_eq!(fp8_code(-high), 0x81 + code);
        }
        assert_eq!([1e9, f32::NEG_INFINITY].map(fp8_code), [0x7e, 0xfe]);
        assert!(fp8_number(0xff).is_nan() && fp8_number(fp8_code(f32::NAN)).is_nan());
    }

    #[test]
    fn blocks_have_ggmls_bytes() {
        let mut values = [0.0; 32];
        (values[0], values[1], values[16], values[17]) = (127.0, -2.5, -127.0, 63.5);
        let (mut q8, mut q4) = ([0; 34], [0; 18]);
        encode(DType::Q8_0, &values, &mut q8).unwrap();
        assert_eq!(q8[..5], [0x00, 0x3c, 127, 253, 0]);
        // The first of the largest sets the sign of `d`, and its opposite is cut to 15.
        encode(DType::Q4_0, &values, &mut q4).unwrap();
        assert_eq!(q4[..5], [0xf0, 0xcb, 0xf0, 0x48, 0x88]);
        decode(DType::Q4_0, &q4, &mut values).unwrap();
        assert_eq!([0, 16, 17].map(|j| values[j]), [127.0, -111.125, 63.5]);
    }

    #[test]
    fn a_nan_stays_one_and_wrong_lengths_are_refused() {
        let (mut values, mut bytes) = ([1.0; 32], [0; 34]);
        values[3] = f32::NAN;
        encode(DType::Q8_0, &values, &mut bytes).unwrap();
        decode(DType::Q8_0, &bytes, &mut values).unwrap();
        assert!(values.iter().all(|value| value.is_nan()));
        assert!(encode(DType::Q4_0, &values, &mut bytes).is_err());
        assert!(decode(DType::F16, &bytes[..32], &mut values).is_err());
    }
}
