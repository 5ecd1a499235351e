//! Plain Rust on four lanes, which the compiler maps to whatever vectors the target always has.

use std::array;

use half::{bf16, f16};

use super::Simd;
use super::math::polynomial;
use crate::backend::cpu::format::fp8_over_256;

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type V = [f32; 4];

#[inline(always)]
fn lanes<T>(lane: impl Fn(usize) -> T) -> [T; 4] {
    [lane(0), lane(1), lane(2), lane(3)]
}

impl Simd for Portable {
    type Vector = V;
    const LANES: usize = 4;
    const REGISTER_ROWS: usize = 4;
    const PANEL_VECTORS: usize = 2;
    const REGISTER_QUERIES: usize = 2;

    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> V {
        [value; 4]
    }

    #[inline(always)]
    fn add(self, a: V, b: V) -> V {
        lanes(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn sub(self, a: V, b: V) -> V {
        lanes(|i| a[i] - b[i])
    }

    #[inline(always)]
    fn mul(self, a: V, b: V) -> V {
        lanes(|i| a[i] * b[i])
    }

    #[inline(always)]
    fn div(self, a: V, b: V) -> V {
        lanes(|i| a[i] / b[i])
    }

    /// Not fused, since that is a slow library call where the processor cannot do it.
    #[inline(always)]
    fn mul_add(self, a: V, b: V, c: V) -> V {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn max(self, a: V, b: V) -> V {
        self.if_less(b, a, [a, b])
    }

    #[inline(always)]
    fn if_less(self, a: V, b: V, [then, otherwise]: [V; 2]) -> V {
        lanes(|i| if a[i] < b[i] { then[i] } else { otherwise[i] })
    }

    #[inline(always)]
    fn exp2(self, x: V, coefficients: &[f32]) -> V {
        // Floats from 2^23 up are whole, so this sum has `floor(x) + 127` in its low bits.
        let offset = self.splat(8_388_608.0 + 127.0);
        let x = self.max(self.splat(-127.0), x);
        let nearest = self.add(x, offset);
        let below = self.sub(nearest, self.splat(1.0));
        let floor = self.if_less(x, self.sub(nearest, offset), [below, nearest]);
        let fraction = self.sub(x, self.sub(floor, offset));
        let power = lanes(|i| f32::from_bits(floor[i].to_bits() << 23));
        self.mul(polynomial(self, fraction, coefficients), power)
    }

    #[inline(always)]
    fn zip(self, a: V, b: V) -> [V; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }

    #[inline(always)]
    fn sum_lanes(self, vectors: [V; 4]) -> [f32; 4] {
        array::from_fn(|i| vectors[i].iter().sum())
    }

    #[inline(always)]
    fn max_lane(self, [a, b, c, d]: V) -> f32 {
        a.max(b).max(c.max(d))
    }

    intrinsics! {
        unsafe fn load_f32(from: *const f32) -> V { from.cast::<V>().read() }
        unsafe fn load_f16(from: *const u16) -> V { from.cast::<[f16; 4]>().read().map(f16::to_f32) }
        unsafe fn load_bf16(from: *const u16) -> V {
            lanes(|i| f32::from_bits(u32::from(from.add(i).read()) << 16))
        }
        unsafe fn load_u8(from: *const u8) -> V { lanes(|i| from.add(i).read().into()) }
        unsafe fn load_i8(from: *const u8) -> V { lanes(|i| from.add(i).read().cast_signed().into()) }
        unsafe fn load_f8(from: *const u8) -> V { lanes(|i| fp8_over_256(from.add(i).read()).to_f32() * 256.0) }
        unsafe fn load_nibbles(from: *const u8, shift: i32, scale: V) -> V {
            lanes(|i| ((i32::from(from.add(i).read()) >> shift & 15) - 8) as f32 * scale[i])
        }
        unsafe fn splat_f16(from: *const u8) -> V { [from.cast::<f16>().read_unaligned().to_f32_const(); 4] }
        unsafe fn store_f32(to: *mut f32, vector: V) { to.cast::<V>().write(vector) }
        unsafe fn store_f16(to: *mut u16, vector: V) {
            to.cast::<[f16; 4]>().write(vector.map(f16::from_f32))
        }
        unsafe fn store_bf16(to: *mut u16, vector: V) {
            to.cast::<[bf16; 4]>().write(vector.map(bf16::from_f32))
        }
    }
}
