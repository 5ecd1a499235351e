//! NEON on AArch64: 32 registers of 4 lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::Simd;
use super::math::polynomial;

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Neon(()))
    }
}

type V = float32x4_t;

impl Neon {
    intrinsics! {
        fn widen(halves: uint16x4_t) -> V {
            let widened;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) widened, in(vreg) halves,
                options(pure, nomem, nostack));
            widened
        }
    }

    intrinsics! {
        unsafe fn four_signed_bytes(from: *const u8) -> int16x4_t {
            vget_low_s16(vmovl_s8(vcreate_s8(from.cast::<u32>().read_unaligned().into())))
        }
    }
}

impl Simd for Neon {
    type Vector = V;
    const LANES: usize = 4;
    const REGISTER_ROWS: usize = 4;
    const PANEL_VECTORS: usize = 4;
    const REGISTER_QUERIES: usize = 4;

    enable!("neon");

    intrinsics! {
        fn splat(value: f32) -> V { vdupq_n_f32(value) }
        fn add(a: V, b: V) -> V { vaddq_f32(a, b) }
        fn sub(a: V, b: V) -> V { vsubq_f32(a, b) }
        fn mul(a: V, b: V) -> V { vmulq_f32(a, b) }
        fn div(a: V, b: V) -> V { vdivq_f32(a, b) }
        fn mul_add(a: V, b: V, c: V) -> V { vfmaq_f32(c, a, b) }
        fn max(a: V, b: V) -> V { vmaxq_f32(a, b) }
        fn if_less(a: V, b: V, choices: [V; 2]) -> V {
            vbslq_f32(vcltq_f32(a, b), choices[0], choices[1])
        }
        fn exp2(x: V, coefficients: &[f32]) -> V {
            let x = vmaxq_f32(vdupq_n_f32(-127.0), x);
            let floor = vrndmq_f32(x);
            let exponent = vaddq_s32(vcvtq_s32_f32(floor), vdupq_n_s32(127));
            let power = vreinterpretq_f32_s32(vshlq_n_s32::<23>(exponent));
            vmulq_f32(polynomial(Neon(()), vsubq_f32(x, floor), coefficients), power)
        }
        fn zip(a: V, b: V) -> [V; 2] { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
        fn sum_lanes(vectors: [V; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            transmute::<V, [f32; 4]>(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
        fn max_lane(vector: V) -> f32 { vmaxvq_f32(vector) }
    }

    // The intrinsics for `f16` are not stable in the oldest Rust that we support.
    intrinsics! {
        unsafe fn load_f32(from: *const f32) -> V { vld1q_f32(from) }
        unsafe fn load_f16(from: *const u16) -> V { Neon(()).widen(vld1_u16(from)) }
        unsafe fn load_bf16(from: *const u16) -> V {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from)))
        }
        unsafe fn load_u8(from: *const u8) -> V {
            let bytes = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))))
        }
        unsafe fn load_i8(from: *const u8) -> V { vcvtq_f32_s32(vmovl_s16(Neon(()).four_signed_bytes(from))) }
        unsafe fn load_f8(from: *const u8) -> V {
            let bits = vreinterpret_u16_s16(vshl_n_s16::<7>(Neon(()).four_signed_bytes(from)));
            let top = vand_u16(vadd_u16(bits, vdup_n_u16(0x80)), vdup_n_u16(0x4000));
            vmulq_n_f32(Neon(()).widen(veor_u16(bits, top)), 256.0)
        }
        unsafe fn load_nibbles(from: *const u8, shift: i32, scale: V) -> V {
            let shifted = vshl_s16(Neon(()).four_signed_bytes(from), vdup_n_s16(-shift as i16));
            let codes = vsubl_s16(vand_s16(shifted, vdup_n_s16(15)), vdup_n_s16(8));
            vmulq_f32(vcvtq_f32_s32(codes), scale)
        }
        unsafe fn splat_f16(from: *const u8) -> V {
            Neon(()).widen(vdup_n_u16(from.cast::<u16>().read_unaligned()))
        }
        unsafe fn store_f32(to: *mut f32, vector: V) { vst1q_f32(to, vector) }
        unsafe fn store_f16(to: *mut u16, vector: V) {
            let rounded;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) rounded, in(vreg) vector,
                options(pure, nomem, nostack));
            vst1_u16(to, rounded)
        }
        unsafe fn store_bf16(to: *mut u16, vector: V) {
            // Rounding could carry a NaN's payload into its sign, so NaN takes its usual form.
            let is_number = vceqq_f32(vector, vector);
            let bits = vreinterpretq_u32_f32(vbslq_f32(is_number, vector, vdupq_n_f32(f32::NAN)));
            let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
            vst1_u16(to, vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff))))
        }
    }
}
