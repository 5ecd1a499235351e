//! How real cards round the sum in a WMMA. Each step cuts its terms to a grid three bits finer than
//! the largest can hold in f32, so a long sum drifts. The rules are those that AMD's rocjitsu
//! project inferred from a gfx1100 and a gfx1201 (ROCm/rocm-systems, issue 12056 and
//! `tests/fixtures/float_dot`). Every value here is exact in f64. NaN payloads are not modelled.

/// How far below its factors' exponents a product keeps bits.
const PRODUCT_GRID: f64 = 1.0 / (1 << 24) as f64;
/// How far below the largest term's exponent a sum keeps bits.
const SUM_GRID: f64 = 1.0 / (1 << 26) as f64;
const LEAST_NORMAL_F32: f64 = f32::MIN_POSITIVE as f64;
const LEAST_NORMAL_F16: f64 = 1.0 / (1 << 14) as f64;

/// The power of two at or below a magnitude, or 0.
#[inline(always)]
fn leading_bit(value: f64) -> f64 {
    f64::from_bits(value.to_bits() & f64::INFINITY.to_bits())
}

/// `f64::max` without its care for NaN, which vectorises poorly.
#[inline(always)]
fn larger(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

#[inline(always)]
fn flushed(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE {
        0_f32.copysign(value)
    } else {
        value
    }
}

#[derive(Clone, Copy)]
pub(super) struct Product {
    value: f64,
    grid: f64,
}

impl Product {
    #[inline(always)]
    pub fn new(a: f32, b: f32, bf16: bool) -> Product {
        let least = if bf16 {
            LEAST_NORMAL_F32
        } else {
            LEAST_NORMAL_F16
        };
        let (a, b) = (f64::from(a), f64::from(b));
        let grid = larger(leading_bit(a), least) * larger(leading_bit(b), least) * PRODUCT_GRID;
        Product {
            value: a * b,
            grid: if a * b == 0.0 { 0.0 } else { grid },
        }
    }

    /// gfx11 reads subnormal bf16 factors as zero.
    #[inline(always)]
    pub fn of_gfx11(a: f32, b: f32, bf16: bool) -> Product {
        Product::new(flushed(a), flushed(b), bf16)
    }
}

/// One of the eight steps of a gfx11 WMMA. Terms are cut toward zero, and one whose sign opposes
/// the sum's is negated without a carry, so both kinds shrink the sum.
#[inline(always)]
pub(super) fn gfx11_step(sum: f32, [first, second]: [Product; 2]) -> f32 {
    let sum = f64::from(flushed(sum));
    let largest = larger(sum.abs(), larger(first.value.abs(), second.value.abs()));
    let grid = larger(
        leading_bit(largest) * SUM_GRID,
        larger(first.grid, second.grid),
    );
    let direction = 1_f64.copysign(sum);
    let units = |term: f64| {
        let along = term * direction / grid;
        along.trunc() - if along.is_sign_negative() { 1.0 } else { 0.0 }
    };
    let total = (units(sum) + units(first.value) + units(second.value)) * direction * grid;
    let plain = sum + first.value + second.value;
    let is_ordinary = plain.is_finite() && grid != 0.0;
    flushed(if is_ordinary { total } else { plain } as f32) + 0.0
}

/// One of the four steps of a gfx12 WMMA. Terms are cut toward minus infinity: first within each
/// pair of products, and then beside the sum.
#[inline(always)]
pub(super) fn gfx12_step(sum: f32, [p0, p1, p2, p3]: [Product; 4]) -> f32 {
    let cut = |term: f64, grid: f64| (term / grid).floor() * grid;
    let join = |first: Product, second: Product| {
        let grid = larger(larger(first.grid, second.grid), f64::MIN_POSITIVE);
        let value = cut(first.value, grid) + cut(second.value, grid);
        Product { value, grid }
    };
    let (sum, low, high) = (f64::from(sum), join(p0, p1), join(p2, p3));
    let grid = larger(
        larger(leading_bit(sum), LEAST_NORMAL_F32) * SUM_GRID,
        larger(low.grid, high.grid),
    );
    let kept = if sum.abs() < grid { 0.0 } else { sum };
    let total = cut(kept, grid) + cut(low.value, grid) + cut(high.value, grid);
    let plain = sum + p0.value + p1.value + p2.value + p3.value;
    (if plain.is_finite() { total } else { plain }) as f32 + 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn product(a: f32, b: f32) -> Product {
        Product::new(a, b, false)
    }

    /// The results are a Radeon Pro W7900's, as rocjitsu reports them.
    #[test]
    fn gfx11_misses_small_sums_of_mixed_signs_as_a_card_does() {
        let step = |sum, [a, b, c, d]: [f32; 4]| gfx11_step(sum, [product(a, b), product(c, d)]);
        assert_eq!(step(0.0, [1.0, 0.0, 1.0, 1.0]), 1.0);
        assert_eq!(step(0.0, [-1.0, 0.0, 1.0, 1.0]), 1_f32.next_down());
        assert_eq!(step(-0.0, [1.0, 0.0, 1.0, 1.0]), 1_f32.next_up());
        assert_eq!(step(-1.0, [3.0, 8.0, 8.0, 4.0]), 55_f32.next_up());
        assert_eq!(step(-2.0, [1.0; 4]), 2_f32.powi(-23));
        assert_eq!(step(1.0, [-8.0, 8.0, 8.0, 8.0]), 1.0 - 2_f32.powi(-18));
    }

    #[test]
    fn gfx12_keeps_small_sums_exact() {
        let zero = product(0.0, 0.0);
        let products = [product(3.0, 8.0), product(8.0, 4.0), zero, zero];
        assert_eq!(gfx12_step(-1.0, products), 55.0);
        assert_eq!(gfx12_step(-1.0, [zero; 4]), -1.0);
    }

    #[test]
    fn what_lies_below_the_grid_is_cut_before_rounding() {
        // Together these pass half of the sum's last place, by less than the grid.
        let (half, sliver) = (product(1.0, 1.0), product(0.125, 1.0));
        let (sum, zero) = (2_f32.powi(24), product(0.0, 0.0));
        assert_eq!((f64::from(sum) + 1.125) as f32, sum + 2.0);
        assert_eq!(gfx11_step(sum, [half, sliver]), sum);
        assert_eq!(gfx12_step(sum, [half, sliver, zero, zero]), sum);
    }

    #[test]
    fn infinities_and_nan_pass_through() {
        let (one, zero) = (product(1.0, 1.0), product(0.0, 0.0));
        let (infinite, invalid) = (product(f32::INFINITY, -1.0), product(f32::INFINITY, 0.0));
        assert_eq!(gfx11_step(1.0, [one, infinite]), f32::NEG_INFINITY);
        assert_eq!(gfx12_step(f32::INFINITY, [one; 4]), f32::INFINITY);
        assert!(gfx11_step(0.0, [zero, invalid]).is_nan());
        assert!(gfx12_step(0.0, [one, one, one, invalid]).is_nan());
    }
}
