//! f32 and f16 operations, vector and scalar.

use std::f64::consts::TAU;

use super::Flow::{Field, Halves, Sides, Whole};
use super::Type::{B16, B32, B64, F16, F32, Mask, Mixed, PackedBf16, PackedF16};
use super::{Table, group, half, packed, signed, single};
use crate::isa::float::{
    self, flush, fma_for_f16, from_bf16, from_f16, from_fp8, max, maximum, min, minimum, to_f16,
    to_f16_toward_zero,
};

type Function = fn(f32, f32, f32) -> f32;

pub(super) fn define(table: &mut Table) {
    single_precision(table);
    half_precision(table);
    either_precision(table);
    mixed_precision(table);
    conversions(table);
}

fn value(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

fn single_precision(table: &mut Table) {
    group(table, F32, &[F32], Whole)
        .hot(
            "v_exp_f32 v_s_exp_f32",
            single(
                #[inline(always)]
                |a, _, _| float::exp2(a),
            ),
        )
        .hot(
            "v_rcp_f32 v_rcp_iflag_f32 v_s_rcp_f32",
            single(|a, _, _| flush(1.0 / flush(a))),
        )
        .word("v_log_f32 v_s_log_f32", single(|a, _, _| flush(a).log2()))
        .word("v_sqrt_f32 v_s_sqrt_f32", single(|a, _, _| flush(a).sqrt()))
        .word(
            "v_rsq_f32 v_s_rsq_f32",
            single(|a, _, _| f64::from(flush(a)).sqrt().recip() as f32),
        )
        .word(
            "v_fract_f32",
            single(|a, _, _| minimum(a - a.floor(), 1f32.next_down())),
        );
    group(table, F32, &[F32, F32], Whole)
        .hot("v_add_f32 s_add_f32", single(|a, b, _| a + b))
        .hot("v_sub_f32 s_sub_f32", single(|a, b, _| a - b))
        .hot("v_subrev_f32", single(|a, b, _| b - a))
        .hot("v_mul_f32 s_mul_f32", single(|a, b, _| a * b))
        .word(
            "v_mul_dx9_zero_f32",
            single(|a, b, _| if a == 0.0 || b == 0.0 { 0.0 } else { a * b }),
        )
        .hot(
            "v_max_f32 v_max_num_f32 s_max_f32 s_max_num_f32",
            single(|a, b, _| max(a, b)),
        )
        .hot(
            "v_min_f32 v_min_num_f32 s_min_f32 s_min_num_f32",
            single(|a, b, _| min(a, b)),
        )
        .hot(
            "v_maximum_f32 s_maximum_f32",
            single(|a, b, _| maximum(a, b)),
        )
        .word(
            "v_minimum_f32 s_minimum_f32",
            single(|a, b, _| minimum(a, b)),
        );
    group(table, F32, &[F32, F32, F32], Whole)
        .hot(
            "v_fma_f32 v_fmac_f32 v_fmaak_f32 v_fmamk_f32 s_fmac_f32 s_fmaak_f32 s_fmamk_f32",
            single(f32::mul_add),
        )
        .hot(
            "v_max3_f32 v_max3_num_f32",
            single(|a, b, c| max(max(a, b), c)),
        )
        .hot(
            "v_maximum3_f32",
            single(|a, b, c| maximum(maximum(a, b), c)),
        )
        .flagged("v_div_scale_f32", |[a, b, c, _]| {
            let (scaled, flag) = float::div_scale(value(a), value(b), value(c));
            (scaled.to_bits().into(), flag)
        });
    group(table, F32, &[F32, F32, F32, Mask], Whole).wide("v_div_fmas_f32", |[a, b, c, scaled]| {
        float::div_fmas(value(a), value(b), value(c), scaled != 0)
            .to_bits()
            .into()
    });
    group(table, F32, &[F32, B32], Whole).word("v_ldexp_f32", |a, b, _| {
        float::ldexp(f32::from_bits(a), b as i32).to_bits()
    });
}

fn half_precision(table: &mut Table) {
    group(table, F16, &[F16], Whole)
        .word("v_exp_f16 v_s_exp_f16", half(|a, _, _| a.exp2()))
        .word("v_log_f16 v_s_log_f16", half(|a, _, _| a.log2()))
        .word("v_rcp_f16 v_s_rcp_f16", half(|a, _, _| a.recip()))
        .word("v_sqrt_f16 v_s_sqrt_f16", half(|a, _, _| a.sqrt()))
        .word("v_rsq_f16 v_s_rsq_f16", half(|a, _, _| a.sqrt().recip()));
    let with_packed_twin: [(&str, Function); 10] = [
        ("add", |a, b, _| a + b),
        ("sub", |a, b, _| a - b),
        ("subrev", |a, b, _| b - a),
        ("mul", |a, b, _| a * b),
        ("max", |a, b, _| max(a, b)),
        ("max_num", |a, b, _| max(a, b)),
        ("min", |a, b, _| min(a, b)),
        ("min_num", |a, b, _| min(a, b)),
        ("maximum", |a, b, _| maximum(a, b)),
        ("minimum", |a, b, _| minimum(a, b)),
    ];
    for (name, f) in with_packed_twin {
        group(table, F16, &[F16, F16], Whole).word(&format!("v_{name}_f16 s_{name}_f16"), half(f));
        group(table, PackedF16, &[PackedF16, PackedF16], Halves)
            .word(&format!("v_pk_{name}_f16"), packed(half(f)));
    }
    group(table, F16, &[F16, F16, F16], Whole)
        .word(
            "v_fma_f16 v_fmac_f16 v_fmaak_f16 v_fmamk_f16 s_fmac_f16",
            half(fma_for_f16),
        )
        .word(
            "v_max3_f16 v_max3_num_f16",
            half(|a, b, c| max(max(a, b), c)),
        )
        .word("v_maximum3_f16", half(|a, b, c| maximum(maximum(a, b), c)));
    group(table, PackedF16, &[PackedF16, PackedF16, PackedF16], Halves)
        .word("v_pk_fma_f16 v_pk_fmac_f16", packed(half(fma_for_f16)));
    group(table, F16, &[F16, B16], Whole).word("v_ldexp_f16", |a, b, _| {
        to_f16(float::ldexp(from_f16(a), signed(b, 16)))
    });
}

fn either_precision(table: &mut Table) {
    let unary: [(&str, Function); 7] = [
        ("v_floor s_floor", |a, _, _| a.floor()),
        ("v_ceil s_ceil", |a, _, _| a.ceil()),
        ("v_trunc s_trunc", |a, _, _| a.trunc()),
        ("v_rndne s_rndne", |a, _, _| a.round_ties_even()),
        ("v_frexp_mant", |a, _, _| float::frexp(a).0),
        ("v_sin", |turns, _, _| {
            (f64::from(turns.fract()) * TAU).sin() as f32
        }),
        ("v_cos", |turns, _, _| {
            (f64::from(turns.fract()) * TAU).cos() as f32
        }),
    ];
    let ternary: [(&str, Function); 8] = [
        ("v_min3 v_min3_num", |a, b, c| min(min(a, b), c)),
        ("v_med3 v_med3_num", float::median),
        ("v_maxmin v_maxmin_num", |a, b, c| min(max(a, b), c)),
        ("v_minmax v_minmax_num", |a, b, c| max(min(a, b), c)),
        ("v_minimum3", |a, b, c| minimum(minimum(a, b), c)),
        ("v_maximumminimum", |a, b, c| minimum(maximum(a, b), c)),
        ("v_minimummaximum", |a, b, c| maximum(minimum(a, b), c)),
        ("v_div_fixup", float::div_fixup),
    ];
    let typed = |stems: &str, suffix| stems.replace(' ', &format!("{suffix} ")) + suffix;
    for (stems, f) in unary {
        group(table, F32, &[F32], Whole).word(&typed(stems, "_f32"), single(f));
        group(table, F16, &[F16], Whole).word(&typed(stems, "_f16"), half(f));
    }
    for (stems, f) in ternary {
        group(table, F32, &[F32, F32, F32], Whole).word(&typed(stems, "_f32"), single(f));
        group(table, F16, &[F16, F16, F16], Whole).word(&typed(stems, "_f16"), half(f));
    }
}

#[inline(always)]
fn dot2(widen: impl Fn(u32) -> f32, a: u32, b: u32, sum: f32) -> f32 {
    sum + widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16)
}

fn mixed_precision(table: &mut Table) {
    group(table, F32, &[Mixed, Mixed, Mixed], Whole).hot("v_fma_mix_f32", single(f32::mul_add));
    group(table, F16, &[Mixed, Mixed, Mixed], Whole).hot(
        "v_fma_mixlo_f16 v_fma_mixhi_f16",
        #[inline(always)]
        |a, b, c| to_f16(f32::from_bits(a).mul_add(f32::from_bits(b), f32::from_bits(c))),
    );
    group(table, F32, &[PackedF16, PackedF16, F32], Whole).hot(
        "v_dot2_f32_f16 v_dot2acc_f32_f16",
        #[inline(always)]
        |a, b, c| dot2(from_f16, a, b, f32::from_bits(c)).to_bits(),
    );
    group(table, F32, &[PackedBf16, PackedBf16, F32], Whole)
        .hot("v_dot2_f32_bf16 v_dot2acc_f32_bf16", |a, b, c| {
            dot2(from_bf16, a, b, f32::from_bits(c)).to_bits()
        });
}

fn conversions(table: &mut Table) {
    // Rust's casts saturate and turn NaN into 0, as the hardware's do.
    group(table, B32, &[F32], Whole)
        .word("v_cvt_i32_f32 s_cvt_i32_f32", |a, _, _| {
            f32::from_bits(a) as i32 as u32
        })
        .word("v_cvt_u32_f32 s_cvt_u32_f32", |a, _, _| {
            f32::from_bits(a) as u32
        })
        .word("v_cvt_floor_i32_f32", |a, _, _| {
            f32::from_bits(a).floor() as i32 as u32
        })
        .word("v_cvt_nearest_i32_f32", |a, _, _| {
            (f32::from_bits(a) + 0.5).floor() as i32 as u32
        })
        .word("v_frexp_exp_i32_f32", |a, _, _| {
            float::frexp(f32::from_bits(a)).1 as u32
        });
    group(table, F32, &[B32], Whole)
        .hot("v_cvt_f32_i32 s_cvt_f32_i32", |a, _, _| {
            (a as i32 as f32).to_bits()
        })
        .hot("v_cvt_f32_u32 s_cvt_f32_u32", |a, _, _| {
            (a as f32).to_bits()
        });
    for byte in 0..4 {
        group(table, F32, &[B32], Field(0xff << (8 * byte)))
            .word(&format!("v_cvt_f32_ubyte{byte}"), move |a, _, _| {
                f32::from((a >> (8 * byte)) as u8).to_bits()
            });
    }
    group(table, F32, &[B32], Field(0xffff_0000))
        .word("s_cvt_hi_f32_f16", |a, _, _| from_f16(a >> 16).to_bits());
    group(table, F32, &[B32], Field(0xf)).word("v_cvt_off_f32_i4", |a, _, _| {
        (signed(a, 4) as f32 / 16.0).to_bits()
    });
    group(table, F32, &[F16], Whole).hot("v_cvt_f32_f16 s_cvt_f32_f16", |a, _, _| {
        from_f16(a).to_bits()
    });
    group(table, B64, &[B16], Whole).hot_wide("v_cvt_pk_f32_fp8", false, |[codes, ..]| {
        let bits = |code: u64| u64::from(from_fp8(code as u8).to_bits());
        (bits(codes) | bits(codes >> 8) << 32, false)
    });
    group(table, F16, &[F32], Whole).hot("v_cvt_f16_f32 s_cvt_f16_f32", |a, _, _| {
        to_f16(f32::from_bits(a))
    });
    group(table, B32, &[F32, F32], Sides).hot(
        "v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32",
        #[inline(always)]
        |a, b, _| {
            to_f16_toward_zero(f32::from_bits(a)) | to_f16_toward_zero(f32::from_bits(b)) << 16
        },
    );
    group(table, F16, &[B16], Whole)
        .word("v_cvt_f16_u16", |a, _, _| to_f16(a as f32))
        .word("v_cvt_f16_i16", |a, _, _| to_f16(signed(a, 16) as f32));
    group(table, B16, &[F16], Whole)
        .word("v_cvt_u16_f16", |a, _, _| (from_f16(a) as u16).into())
        .word("v_cvt_i16_f16", |a, _, _| from_f16(a) as i16 as u32)
        .word("v_frexp_exp_i16_f16", |a, _, _| {
            float::frexp(from_f16(a)).1 as u32
        });
}
