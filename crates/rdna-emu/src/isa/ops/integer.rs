//! Vector integer operations, and the scalar ones that mean the same.
//! A name ending in `+clamp` is the saturating form.

use super::Flow::{Bits, Carry, Halves, Whole};
use super::Type::{B16, B32, B64, F16, F32, I64, Mask, PackedB16};
use super::{Table, group, packed, signed};

pub(super) fn define(table: &mut Table) {
    bitwise(table);
    arithmetic(table);
    ordering(table);
    wide(table);
    narrow(table);
}

/// `v_perm_b32`: each byte of `selectors` picks a byte, a sign or a constant from `high:low`.
#[inline(always)]
fn permute(high: u32, low: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for position in [0, 8, 16, 24] {
        let selector = selectors >> position & 0xff;
        let byte = (if selector & 4 == 0 { low } else { high }) >> (selector % 4 * 8);
        let sign = (if selector & 2 == 0 { low } else { high }) >> (15 + selector % 2 * 16) & 1;
        let fill = if selector < 12 {
            sign
        } else {
            u32::from(selector > 12)
        };
        result |= ((if selector < 8 {
            byte
        } else {
            fill.wrapping_neg()
        }) & 0xff)
            << position;
    }
    result
}

#[inline(always)]
fn funnel(high: u32, low: u32, shift: u32) -> u32 {
    ((u64::from(high) << 32 | u64::from(low)) >> (shift & 31)) as u32
}

fn bitwise(table: &mut Table) {
    group(table, B32, &[B32], Bits)
        .hot("v_mov_b32 s_mov_b32 s_movk_i32", |a, _, _| a)
        .word("v_not_b32", |a, _, _| !a)
        .word("v_bfrev_b32 s_brev_b32", |a, _, _| a.reverse_bits());
    group(table, B32, &[B32, B32], Bits)
        .hot("v_and_b32", |a, b, _| a & b)
        .hot("v_or_b32", |a, b, _| a | b)
        .hot("v_xor_b32", |a, b, _| a ^ b)
        .word("v_xnor_b32", |a, b, _| !(a ^ b))
        .hot("v_lshlrev_b32", |a, b, _| b << (a & 31))
        .hot("v_lshrrev_b32", |a, b, _| b >> (a & 31))
        .hot("v_ashrrev_i32", |a, b, _| (b as i32 >> (a & 31)) as u32);
    group(table, B32, &[B32, B32, B32], Bits)
        .hot("v_or3_b32", |a, b, c| a | b | c)
        .word("v_xor3_b32", |a, b, c| a ^ b ^ c)
        .hot("v_and_or_b32", |a, b, c| a & b | c)
        .hot("v_lshl_or_b32", |a, b, c| a << (b & 31) | c)
        .hot("v_bfi_b32", |a, b, c| a & b | !a & c)
        .hot("v_bfe_u32", |a, offset, width| {
            a >> (offset & 31) & ((1 << (width & 31)) - 1)
        })
        .word("v_bfe_i32", |a, offset, width| match width & 31 {
            0 => 0,
            width => signed((a as i32 >> (offset & 31)) as u32, width) as u32,
        })
        .hot("v_alignbit_b32", funnel)
        .word("v_alignbyte_b32", |a, b, c| funnel(a, b, c % 4 * 8))
        .hot("v_perm_b32", permute);
    // The selects take float modifiers, but never flush.
    group(table, B32, &[F32, F32, Mask], Bits)
        .hot("v_cndmask_b32", |a, b, c| if c != 0 { b } else { a });
    group(table, B16, &[F16, F16, Mask], Bits)
        .hot("v_cndmask_b16", |a, b, c| if c != 0 { b } else { a });
    group(table, B32, &[F16, F16], Bits).hot("v_pack_b32_f16", |a, b, _| a | b << 16);

    let position = |a: u32, count: u32| if a == 0 { u32::MAX } else { count };
    group(table, B32, &[B32], Whole)
        .word("v_clz_i32_u32 s_clz_i32_u32", move |a, _, _| {
            position(a, a.leading_zeros())
        })
        .word("v_ctz_i32_b32 s_ctz_i32_b32", move |a, _, _| {
            position(a, a.trailing_zeros())
        })
        .word("v_cls_i32 s_cls_i32", move |a, _, _| {
            let magnitude = a ^ (a as i32 >> 31) as u32;
            position(magnitude, magnitude.leading_zeros())
        });
    group(table, B32, &[B32, B32], Whole)
        .word("v_bcnt_u32_b32", |a, b, _| a.count_ones().wrapping_add(b))
        // No lane of a wave32 lies above a bit of the mask's high word.
        .word("v_mbcnt_hi_u32_b32", |_, b, _| b)
        .word("v_bfm_b32 s_bfm_b32", |width, offset, _| {
            ((1 << (width & 31)) - 1) << (offset & 31)
        });
}

#[inline(always)]
fn product_u24(a: u32, b: u32) -> u64 {
    u64::from(a & 0xff_ffff) * u64::from(b & 0xff_ffff)
}

#[inline(always)]
fn product_i24(a: u32, b: u32) -> i64 {
    i64::from(signed(a, 24)) * i64::from(signed(b, 24))
}

fn arithmetic(table: &mut Table) {
    group(table, B32, &[B32, B32], Carry)
        .hot("v_add_nc_u32 v_add_nc_i32", |a, b, _| a.wrapping_add(b))
        .hot("v_sub_nc_u32 v_sub_nc_i32", |a, b, _| a.wrapping_sub(b))
        .hot("v_subrev_nc_u32", |a, b, _| b.wrapping_sub(a))
        .hot("v_mul_lo_u32 s_mul_i32 s_mulk_i32", |a, b, _| {
            a.wrapping_mul(b)
        })
        .hot("v_mul_u32_u24", |a, b, _| product_u24(a, b) as u32)
        .word("v_mul_i32_i24", |a, b, _| product_i24(a, b) as u32);
    group(table, B32, &[B32, B32, B32], Carry)
        .hot("v_add3_u32", |a, b, c| a.wrapping_add(b).wrapping_add(c))
        .hot("v_lshl_add_u32", |a, b, c| (a << (b & 31)).wrapping_add(c))
        .hot("v_add_lshl_u32", |a, b, c| a.wrapping_add(b) << (c & 31))
        .word("v_xad_u32", |a, b, c| (a ^ b).wrapping_add(c))
        .hot("v_mad_u32_u24", |a, b, c| {
            (product_u24(a, b) as u32).wrapping_add(c)
        })
        .word("v_mad_i32_i24", |a, b, c| {
            (product_i24(a, b) as u32).wrapping_add(c)
        });
    group(table, B32, &[B16, B16, B32], Carry)
        .word("v_mad_u32_u16", |a, b, c| (a * b).wrapping_add(c))
        .word("v_mad_i32_i16", |a, b, c| {
            c.wrapping_add_signed(signed(a, 16) * signed(b, 16))
        });
    group(table, B32, &[B32, B32], Whole)
        .hot("v_mul_hi_u32 s_mul_hi_u32", |a, b, _| {
            ((u64::from(a) * u64::from(b)) >> 32) as u32
        })
        .word("v_mul_hi_i32 s_mul_hi_i32", |a, b, _| {
            ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u32
        })
        .word("v_mul_hi_u32_u24", |a, b, _| {
            (product_u24(a, b) >> 32) as u32
        })
        .word("v_mul_hi_i32_i24", |a, b, _| {
            (product_i24(a, b) >> 32) as u32
        })
        .word("v_add_nc_u32+clamp", |a, b, _| a.saturating_add(b))
        .word("v_sub_nc_u32+clamp", |a, b, _| a.saturating_sub(b))
        .word("v_subrev_nc_u32+clamp", |a, b, _| b.saturating_sub(a))
        .word("v_add_nc_i32+clamp", |a, b, _| {
            (a as i32).saturating_add(b as i32) as u32
        })
        .word("v_sub_nc_i32+clamp", |a, b, _| {
            (a as i32).saturating_sub(b as i32) as u32
        });
    group(table, B32, &[B32, B32, B32], Whole)
        .word("v_sad_u32", |a, b, c| a.abs_diff(b).wrapping_add(c));
}

fn ordering(table: &mut Table) {
    // Flipping the sign bit turns signed order into unsigned order.
    for (suffix, ty, two, three, sign) in [
        ("u32", B32, &[B32, B32], &[B32, B32, B32], 0),
        ("i32", B32, &[B32, B32], &[B32, B32, B32], 1 << 31),
        ("u16", B16, &[B16, B16], &[B16, B16, B16], 0),
        ("i16", B16, &[B16, B16], &[B16, B16, B16], 1 << 15),
    ] {
        let name = |operation| format!("v_{operation}_{suffix}");
        let min = move |a: u32, b: u32| (a ^ sign).min(b ^ sign) ^ sign;
        let max = move |a: u32, b: u32| (a ^ sign).max(b ^ sign) ^ sign;
        group(table, ty, two, Whole)
            .hot(&name("min"), move |a, b, _| min(a, b))
            .hot(&name("max"), move |a, b, _| max(a, b));
        group(table, ty, three, Whole)
            .word(&name("min3"), move |a, b, c| min(min(a, b), c))
            .word(&name("max3"), move |a, b, c| max(max(a, b), c))
            .word(&name("med3"), move |a, b, c| {
                max(min(a, b), min(max(a, b), c))
            })
            .word(&name("minmax"), move |a, b, c| max(min(a, b), c))
            .word(&name("maxmin"), move |a, b, c| min(max(a, b), c));
        if ty == B16 {
            group(table, PackedB16, &[PackedB16, PackedB16], Halves)
                .word(&name("pk_min"), packed(move |a, b, _| min(a, b)))
                .word(&name("pk_max"), packed(move |a, b, _| max(a, b)));
        }
    }
}

fn wide(table: &mut Table) {
    group(table, B64, &[B32, B64], Bits)
        .hot_wide("v_lshlrev_b64", false, |[a, b, ..]| (b << (a & 63), false))
        .wide("v_lshrrev_b64", |[a, b, ..]| b >> (a & 63));
    group(table, B64, &[B32, I64], Bits)
        .wide("v_ashrrev_i64", |[a, b, ..]| (b as i64 >> (a & 63)) as u64);
    group(table, B64, &[B32, B32, B64], Carry).hot_wide(
        "v_mad_u64_u32 v_mad_co_u64_u32",
        true,
        |[a, b, c, _]| (a * b).overflowing_add(c),
    );
    group(table, B64, &[B32, B32, I64], Carry).flagged(
        "v_mad_i64_i32 v_mad_co_i64_i32",
        |[a, b, c, _]| {
            let exact = i128::from(a as i32) * i128::from(b as i32) + i128::from(c as i64);
            (exact as u64, exact >> 64 & 1 == 1)
        },
    );
}

fn narrow(table: &mut Table) {
    type Function = fn(u32, u32, u32) -> u32;
    let with_packed_twin: [(&str, &str, _, Function); 10] = [
        (
            "v_add_nc_u16 v_add_nc_i16",
            "v_pk_add_u16 v_pk_add_i16",
            Carry,
            |a, b, _| a + b,
        ),
        (
            "v_sub_nc_u16 v_sub_nc_i16",
            "v_pk_sub_u16 v_pk_sub_i16",
            Carry,
            |a, b, _| a.wrapping_sub(b),
        ),
        ("v_mul_lo_u16", "v_pk_mul_lo_u16", Carry, |a, b, _| a * b),
        ("v_lshlrev_b16", "v_pk_lshlrev_b16", Bits, |a, b, _| {
            b << (a & 15)
        }),
        ("v_lshrrev_b16", "v_pk_lshrrev_b16", Bits, |a, b, _| {
            b >> (a & 15)
        }),
        ("v_ashrrev_i16", "v_pk_ashrrev_i16", Bits, |a, b, _| {
            (signed(b, 16) >> (a & 15)) as u32
        }),
        (
            "v_add_nc_u16+clamp",
            "v_pk_add_u16+clamp",
            Whole,
            |a, b, _| (a + b).min(0xffff),
        ),
        (
            "v_sub_nc_u16+clamp",
            "v_pk_sub_u16+clamp",
            Whole,
            |a, b, _| a.saturating_sub(b),
        ),
        (
            "v_add_nc_i16+clamp",
            "v_pk_add_i16+clamp",
            Whole,
            |a, b, _| (a as i16).saturating_add(b as i16) as u32,
        ),
        (
            "v_sub_nc_i16+clamp",
            "v_pk_sub_i16+clamp",
            Whole,
            |a, b, _| (a as i16).saturating_sub(b as i16) as u32,
        ),
    ];
    for (names, packed_names, flow, f) in with_packed_twin {
        let packed_flow = if flow == Bits { Bits } else { Halves };
        group(table, B16, &[B16, B16], flow).word(names, f);
        group(table, PackedB16, &[PackedB16, PackedB16], packed_flow).word(packed_names, packed(f));
    }
    group(table, B16, &[B16, B16, B16], Carry).word("v_mad_u16 v_mad_i16", |a, b, c| a * b + c);
    group(table, PackedB16, &[PackedB16, PackedB16, PackedB16], Halves)
        .word("v_pk_mad_u16 v_pk_mad_i16", packed(|a, b, c| a * b + c));
    group(table, B16, &[B16], Bits)
        .hot("v_mov_b16", |a, _, _| a)
        .word("v_not_b16", |a, _, _| !a);
    group(table, B16, &[B16, B16], Bits)
        .hot("v_and_b16", |a, b, _| a & b)
        .hot("v_or_b16", |a, b, _| a | b)
        .word("v_xor_b16", |a, b, _| a ^ b);
    group(table, B32, &[B16], Bits)
        .word("v_cvt_u32_u16", |a, _, _| a)
        .word("v_cvt_i32_i16", |a, _, _| signed(a, 16) as u32);
    let to_i16 = |a: u32| (a as i32).clamp(-0x8000, 0x7fff) as u32 & 0xffff;
    group(table, B32, &[B32, B32], Whole)
        .word("v_cvt_pk_u16_u32", |a, b, _| {
            a.min(0xffff) | b.min(0xffff) << 16
        })
        .word("v_cvt_pk_i16_i32", move |a, b, _| {
            to_i16(a) | to_i16(b) << 16
        });
}
