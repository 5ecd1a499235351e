//! AVX-512 F, BW, DQ and VL: 32 registers of 16 lanes.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Simd;
use super::math::polynomial;

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Avx512(()))
    }
}

type V = __m512;

impl Simd for Avx512 {
    type Vector = V;
    const LANES: usize = 16;
    const REGISTER_ROWS: usize = 8;
    const PANEL_VECTORS: usize = 2;
    const REGISTER_QUERIES: usize = 4;

    enable!("avx512f,avx512bw,avx512dq,avx512vl");

    intrinsics! {
        fn splat(value: f32) -> V { _mm512_set1_ps(value) }
        fn add(a: V, b: V) -> V { _mm512_add_ps(a, b) }
        fn sub(a: V, b: V) -> V { _mm512_sub_ps(a, b) }
        fn mul(a: V, b: V) -> V { _mm512_mul_ps(a, b) }
        fn div(a: V, b: V) -> V { _mm512_div_ps(a, b) }
        fn mul_add(a: V, b: V, c: V) -> V { _mm512_fmadd_ps(a, b, c) }
        fn max(a: V, b: V) -> V { _mm512_max_ps(a, b) }
        fn if_less(a: V, b: V, choices: [V; 2]) -> V {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), choices[1], choices[0])
        }
        fn exp2(x: V, coefficients: &[f32]) -> V {
            // `reduce` gives `x - floor(x)`, and `scalef` multiplies by `2^floor(x)`.
            let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
            let normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, _mm512_set1_ps(-126.0));
            _mm512_maskz_scalef_ps(normal, polynomial(Avx512(()), fraction, coefficients), x)
        }
        fn zip(a: V, b: V) -> [V; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
        fn sum_lanes(vectors: [V; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ac = _mm512_add_ps(_mm512_unpacklo_ps(a, c), _mm512_unpackhi_ps(a, c));
            let bd = _mm512_add_ps(_mm512_unpacklo_ps(b, d), _mm512_unpackhi_ps(b, d));
            let quarters = _mm512_add_ps(_mm512_unpacklo_ps(ac, bd), _mm512_unpackhi_ps(ac, bd));
            let high = _mm512_extractf32x8_ps::<1>(quarters);
            let halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), high);
            let high = _mm256_extractf128_ps::<1>(halves);
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), high))
        }
        fn max_lane(vector: V) -> f32 { _mm512_reduce_max_ps(vector) }
    }

    intrinsics! {
        unsafe fn load_f32(from: *const f32) -> V { _mm512_loadu_ps(from) }
        unsafe fn load_f16(from: *const u16) -> V { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        unsafe fn load_bf16(from: *const u16) -> V {
            let widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(widened))
        }
        unsafe fn load_u8(from: *const u8) -> V {
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())))
        }
        unsafe fn load_i8(from: *const u8) -> V {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        }
        unsafe fn load_f8(from: *const u8) -> V {
            let bits = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            let top = _mm256_and_si256(_mm256_add_epi16(bits, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
            _mm512_mul_ps(_mm512_cvtph_ps(_mm256_xor_si256(bits, top)), _mm512_set1_ps(256.0))
        }
        // A vector holds all that a nibble can stand for, and a permutation reads only four bits.
        unsafe fn load_nibbles(from: *const u8, shift: i32, scale: V) -> V {
            let codes = _mm512_setr_ps(-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.);
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            _mm512_permutexvar_ps(_mm512_srlv_epi32(bytes, _mm512_set1_epi32(shift)), _mm512_mul_ps(codes, scale))
        }
        unsafe fn splat_f16(from: *const u8) -> V {
            _mm512_cvtph_ps(_mm256_set1_epi16(from.cast::<i16>().read_unaligned()))
        }
        unsafe fn store_f32(to: *mut f32, vector: V) { _mm512_storeu_ps(to, vector) }
        unsafe fn store_f16(to: *mut u16, vector: V) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        unsafe fn store_bf16(to: *mut u16, vector: V) {
            // Rounding could carry a NaN's payload into its sign, so NaN takes its usual form.
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector);
            let bits = _mm512_castps_si512(_mm512_mask_mov_ps(vector, is_nan, _mm512_set1_ps(f32::NAN)));
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let half = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
            let rounded = _mm512_srli_epi32::<16>(_mm512_add_epi32(bits, half));
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(rounded))
        }
    }
}
