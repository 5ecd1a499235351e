//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::Simd;
use super::math::polynomial;

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

type V = __m256;

impl Simd for Avx2 {
    type Vector = V;
    const LANES: usize = 8;
    const REGISTER_ROWS: usize = 6;
    const PANEL_VECTORS: usize = 2;
    const REGISTER_QUERIES: usize = 3;

    enable!("avx2,fma,f16c");

    intrinsics! {
        fn splat(value: f32) -> V { _mm256_set1_ps(value) }
        fn add(a: V, b: V) -> V { _mm256_add_ps(a, b) }
        fn sub(a: V, b: V) -> V { _mm256_sub_ps(a, b) }
        fn mul(a: V, b: V) -> V { _mm256_mul_ps(a, b) }
        fn div(a: V, b: V) -> V { _mm256_div_ps(a, b) }
        fn mul_add(a: V, b: V, c: V) -> V { _mm256_fmadd_ps(a, b, c) }
        fn max(a: V, b: V) -> V { _mm256_max_ps(a, b) }
        fn if_less(a: V, b: V, choices: [V; 2]) -> V {
            _mm256_blendv_ps(choices[1], choices[0], _mm256_cmp_ps::<_CMP_LT_OQ>(a, b))
        }
        fn exp2(x: V, coefficients: &[f32]) -> V {
            let x = _mm256_max_ps(_mm256_set1_ps(-127.0), x);
            let floor = _mm256_floor_ps(x);
            // Floats from 2^23 up are whole, so this sum has the biased exponent in its low bits.
            let exponent = _mm256_add_ps(floor, _mm256_set1_ps(8_388_608.0 + 127.0));
            let power = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(exponent)));
            _mm256_mul_ps(polynomial(Avx2(()), _mm256_sub_ps(x, floor), coefficients), power)
        }
        fn zip(a: V, b: V) -> [V; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
        fn sum_lanes(vectors: [V; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ac = _mm256_add_ps(_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
            let bd = _mm256_add_ps(_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
            let halves = _mm256_add_ps(_mm256_unpacklo_ps(ac, bd), _mm256_unpackhi_ps(ac, bd));
            let high = _mm256_extractf128_ps::<1>(halves);
            transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(halves), high))
        }
        fn max_lane(vector: V) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    intrinsics! {
        unsafe fn load_f32(from: *const f32) -> V { _mm256_loadu_ps(from) }
        unsafe fn load_f16(from: *const u16) -> V { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        unsafe fn load_bf16(from: *const u16) -> V {
            let widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(widened))
        }
        unsafe fn load_u8(from: *const u8) -> V {
            _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())))
        }
        unsafe fn load_i8(from: *const u8) -> V {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())))
        }
        unsafe fn load_f8(from: *const u8) -> V {
            let bits = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            let top = _mm_and_si128(_mm_add_epi16(bits, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
            _mm256_mul_ps(_mm256_cvtph_ps(_mm_xor_si128(bits, top)), _mm256_set1_ps(256.0))
        }
        unsafe fn load_nibbles(from: *const u8, shift: i32, scale: V) -> V {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
            let nibbles = _mm256_and_si256(_mm256_srlv_epi32(bytes, _mm256_set1_epi32(shift)), _mm256_set1_epi32(15));
            _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(nibbles, _mm256_set1_epi32(8))), scale)
        }
        unsafe fn splat_f16(from: *const u8) -> V {
            _mm256_cvtph_ps(_mm_set1_epi16(from.cast::<i16>().read_unaligned()))
        }
        unsafe fn store_f32(to: *mut f32, vector: V) { _mm256_storeu_ps(to, vector) }
        unsafe fn store_f16(to: *mut u16, vector: V) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector))
        }
        unsafe fn store_bf16(to: *mut u16, vector: V) {
            // Rounding could carry a NaN's payload into its sign, so NaN takes its usual form.
            let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector);
            let bits = _mm256_castps_si256(_mm256_blendv_ps(vector, _mm256_set1_ps(f32::NAN), is_nan));
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
            let rounded = _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, half));
            let high = _mm256_extracti128_si256::<1>(rounded);
            _mm_storeu_si128(to.cast(), _mm_packus_epi32(_mm256_castsi256_si128(rounded), high))
        }
    }
}
