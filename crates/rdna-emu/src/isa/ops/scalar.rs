//! Scalar integer operations that set SCC or have no vector twin, and the vector carry chain.

use super::Flow::{Bits, Carry, Whole};
use super::Type::{B32, B64, I64, Mask, Scc};
use super::{Group, Table, group};

pub(super) fn define(table: &mut Table) {
    arithmetic(table);
    logic(table);
    bit_fields(table);
    moves(table);
}

impl Group<'_> {
    /// An operation that sets SCC when its result is not zero.
    fn nonzero(self, names: &str, f: fn(u64, u64) -> u64) -> Self {
        let mask = if self.result == B32 {
            u32::MAX.into()
        } else {
            u64::MAX
        };
        self.flagged(names, move |[a, b, ..]| {
            let result = f(a, b) & mask;
            (result, result != 0)
        })
    }
}

/// The low word of an unsigned result, and whether it carried or borrowed.
fn with_carry(exact: u64) -> (u64, bool) {
    (exact & 0xffff_ffff, exact >> 32 != 0)
}

fn with_overflow((result, overflow): (i32, bool)) -> (u64, bool) {
    ((result as u32).into(), overflow)
}

fn arithmetic(table: &mut Table) {
    group(table, B32, &[B32, B32], Carry)
        .hot_wide("s_add_u32 s_add_co_u32 v_add_co_u32", true, |[a, b, ..]| {
            with_carry(a + b)
        })
        .flagged("s_sub_u32 s_sub_co_u32 v_sub_co_u32", |[a, b, ..]| {
            with_carry(a.wrapping_sub(b))
        })
        .flagged("v_subrev_co_u32", |[a, b, ..]| {
            with_carry(b.wrapping_sub(a))
        })
        .flagged(
            "s_add_i32 s_add_co_i32 s_addk_i32 s_addk_co_i32",
            |[a, b, ..]| with_overflow((a as i32).overflowing_add(b as i32)),
        )
        .flagged("s_sub_i32 s_sub_co_i32", |[a, b, ..]| {
            with_overflow((a as i32).overflowing_sub(b as i32))
        });
    for shift in 1..=4 {
        group(table, B32, &[B32, B32], Carry)
            .flagged(&format!("s_lshl{shift}_add_u32"), move |[a, b, ..]| {
                with_carry((a << shift) + b)
            });
    }
    for (third, add, subtract) in [
        (
            &[B32, B32, Scc],
            "s_addc_u32 s_add_co_ci_u32",
            "s_subb_u32 s_sub_co_ci_u32",
        ),
        (&[B32, B32, Mask], "v_add_co_ci_u32", "v_sub_co_ci_u32"),
    ] {
        group(table, B32, third, Carry)
            .hot_wide(add, true, |[a, b, carry, _]| with_carry(a + b + carry))
            .flagged(subtract, |[a, b, borrow, _]| {
                with_carry(a.wrapping_sub(b + borrow))
            });
    }
    group(table, B32, &[B32, B32, Mask], Carry)
        .flagged("v_subrev_co_ci_u32", |[a, b, borrow, _]| {
            with_carry(b.wrapping_sub(a + borrow))
        });
    group(table, B64, &[B64, B64], Carry)
        .wide("s_add_nc_u64", |[a, b, ..]| a.wrapping_add(b))
        .wide("s_sub_nc_u64", |[a, b, ..]| a.wrapping_sub(b))
        .wide("s_mul_u64", |[a, b, ..]| a.wrapping_mul(b));

    let choose = |first: bool, a, b| (if first { a } else { b }, first);
    group(table, B32, &[B32, B32], Whole)
        .flagged("s_min_i32", move |[a, b, ..]| {
            choose((a as i32) < b as i32, a, b)
        })
        .flagged("s_min_u32", move |[a, b, ..]| choose(a < b, a, b))
        .flagged("s_max_i32", move |[a, b, ..]| {
            choose(a as i32 >= b as i32, a, b)
        })
        .flagged("s_max_u32", move |[a, b, ..]| choose(a >= b, a, b))
        .nonzero("s_absdiff_i32", |a, b| {
            (a as i32).wrapping_sub(b as i32).unsigned_abs().into()
        });
    group(table, B32, &[B32], Whole).nonzero("s_abs_i32", |a, _| (a as i32).unsigned_abs().into());
}

fn logic(table: &mut Table) {
    for (bits, ty, one, two) in [
        (32, B32, &[B32], &[B32, B32]),
        (64, B64, &[B64], &[B64, B64]),
    ] {
        let name = |operation| format!("s_{operation}_b{bits}");
        group(table, ty, two, Bits)
            .nonzero(&name("and"), |a, b| a & b)
            .nonzero(&name("or"), |a, b| a | b)
            .nonzero(&name("xor"), |a, b| a ^ b)
            .nonzero(&name("nand"), |a, b| !(a & b))
            .nonzero(&name("nor"), |a, b| !(a | b))
            .nonzero(&name("xnor"), |a, b| !(a ^ b))
            .nonzero(&name("and_not0"), |a, b| !a & b)
            .nonzero(&name("and_not1"), |a, b| a & !b)
            .nonzero(&name("or_not0"), |a, b| !a | b)
            .nonzero(&name("or_not1"), |a, b| a | !b);
        group(table, ty, one, Bits).nonzero(&name("not"), |a, _| !a);
        group(table, B32, one, Whole).nonzero(&name("bcnt1_i32"), |a, _| a.count_ones().into());
    }
    group(table, B32, &[B32, B32], Bits)
        .nonzero("s_lshl_b32", |a, b| a << (b & 31))
        .nonzero("s_lshr_b32", |a, b| a >> (b & 31))
        .nonzero("s_ashr_i32", |a, b| (a as i32 >> (b & 31)) as u64);
    group(table, B64, &[B64, B32], Bits)
        .nonzero("s_lshl_b64", |a, b| a << (b & 63))
        .nonzero("s_lshr_b64", |a, b| a >> (b & 63));
    group(table, B64, &[I64, B32], Bits)
        .nonzero("s_ashr_i64", |a, b| (a as i64 >> (b & 63)) as u64);
}

/// The field of `value` whose offset and width are in the low and high half of `field`.
fn extract(value: i128, field: u64, offset_mask: u64, signed: bool) -> u64 {
    let unused = 128 - (field >> 16 & 0x7f) as u32;
    let top = (value >> (field & offset_mask)).unbounded_shl(unused);
    if signed {
        top.unbounded_shr(unused) as u64
    } else {
        (top as u128).unbounded_shr(unused) as u64
    }
}

fn bit_fields(table: &mut Table) {
    group(table, B32, &[B32, B32], Bits)
        .nonzero("s_bfe_u32", |a, field| extract(a.into(), field, 31, false))
        .nonzero("s_bfe_i32", |a, field| {
            extract((a as i32).into(), field, 31, true)
        })
        .word("s_bitset0_b32", |old, bit, _| old & !(1 << (bit & 31)))
        .word("s_bitset1_b32", |old, bit, _| old | 1 << (bit & 31))
        .word("s_pack_ll_b32_b16", |a, b, _| a & 0xffff | b << 16)
        .word("s_pack_lh_b32_b16", |a, b, _| a & 0xffff | b & 0xffff_0000)
        .word("s_pack_hl_b32_b16", |a, b, _| a >> 16 | b << 16)
        .word("s_pack_hh_b32_b16", |a, b, _| a >> 16 | b & 0xffff_0000);
    group(table, B64, &[B64, B32], Bits)
        .nonzero("s_bfe_u64", |a, field| extract(a.into(), field, 63, false))
        .nonzero("s_bfe_i64", |a, field| {
            extract((a as i64).into(), field, 63, true)
        })
        .wide("s_bitset0_b64", |[old, bit, ..]| old & !(1 << (bit & 63)))
        .wide("s_bitset1_b64", |[old, bit, ..]| old | 1 << (bit & 63));
    group(table, B64, &[B32, B32], Whole).wide("s_bfm_b64", |[width, offset, ..]| {
        ((1 << (width & 63)) - 1) << (offset & 63)
    });
    let position = |a: u64, count: u32| u64::from(if a == 0 { u32::MAX } else { count });
    group(table, B32, &[B64], Whole)
        .wide("s_ctz_i32_b64", move |[a, ..]| {
            position(a, a.trailing_zeros())
        })
        .wide("s_clz_i32_u64", move |[a, ..]| {
            position(a, a.leading_zeros())
        })
        .wide("s_cls_i32_i64", move |[a, ..]| {
            let magnitude = a ^ (a as i64 >> 63) as u64;
            position(magnitude, magnitude.leading_zeros())
        });
}

fn moves(table: &mut Table) {
    let select = |[a, b, scc, _]: [u64; 4]| if scc != 0 { a } else { b };
    let replace = |[old, new, scc, _]: [u64; 4]| if scc != 0 { new } else { old };
    group(table, B32, &[B32, B32, Scc], Bits)
        .wide("s_cselect_b32", select)
        .wide("s_cmov_b32 s_cmovk_i32", replace);
    group(table, B64, &[B64, B64, Scc], Bits)
        .wide("s_cselect_b64", select)
        .wide("s_cmov_b64", replace);
    group(table, B64, &[B64], Bits)
        .wide("s_mov_b64", |[a, ..]| a)
        .wide("s_brev_b64", |[a, ..]| a.reverse_bits());
    group(table, B32, &[B32], Bits)
        .word("s_sext_i32_i8", |a, _, _| a as i8 as u32)
        .word("s_sext_i32_i16", |a, _, _| a as i16 as u32);
}
