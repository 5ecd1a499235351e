//! Comparisons. A condition is the set of outcomes for which it holds.

use super::Flow::{Bits, Equality, Whole};
use super::Type::{self, B16, B32, B64, F16, F32, I64, Mask};
use super::{Table, group};
use crate::isa::float::{class, from_f16};

const LESS: u32 = 1;
const EQUAL: u32 = 2;
const GREATER: u32 = 4;
const UNORDERED: u32 = 8;

/// Indexed by condition.
const INTEGER_CONDITIONS: [&str; 8] = ["f", "lt", "eq", "le", "gt", "ne", "ge", "t"];
const FLOAT_CONDITIONS: [&str; 16] = [
    "f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq", "nlt",
    "t",
];

#[inline(always)]
fn holds<T: PartialOrd>(condition: u32, a: T, b: T) -> bool {
    let ordered =
        (u32::from(a < b) * LESS) | (u32::from(a == b) * EQUAL) | (u32::from(a > b) * GREATER);
    condition & (if ordered == 0 { UNORDERED } else { ordered }) != 0
}

pub(super) fn define(table: &mut Table) {
    integers(table);
    floats(table);
    let tested = |[a, bit, ..]: [u64; 4], last: u64| a >> (bit & last) & 1 == 1;
    for (bits, sources) in [(32, &[B32, B32]), (64, &[B64, B32])] {
        group(table, Type::None, sources, Bits)
            .flagged(&format!("s_bitcmp0_b{bits}"), move |operands| {
                (0, !tested(operands, bits - 1))
            })
            .flagged(&format!("s_bitcmp1_b{bits}"), move |operands| {
                (0, tested(operands, bits - 1))
            });
    }
}

fn integers(table: &mut Table) {
    // Flipping the sign bit turns signed order into unsigned order.
    let types: [(&str, &'static [Type], u64); 6] = [
        ("u16", &[B16, B16], 0),
        ("i16", &[B16, B16], 1 << 15),
        ("u32", &[B32, B32], 0),
        ("i32", &[B32, B32], 1 << 31),
        ("u64", &[B64, B64], 0),
        ("i64", &[I64, I64], 1 << 63),
    ];
    for (condition, name) in (0..).zip(INTEGER_CONDITIONS) {
        let flow = if matches!(name, "eq" | "ne") {
            Equality
        } else {
            Whole
        };
        let scalar_name = if name == "ne" { "lg" } else { name };
        for (suffix, sources, sign) in types {
            let compare = move |[a, b, ..]: [u64; 4]| holds(condition, a ^ sign, b ^ sign);
            let names = format!("s_cmp_{scalar_name}_{suffix} s_cmpk_{scalar_name}_{suffix}");
            group(table, Type::None, sources, flow)
                .flagged(&names, move |operands| (0, compare(operands)));

            let (vector, name) = (
                group(table, Mask, sources, flow),
                format!("v_cmp_{name}_{suffix}"),
            );
            if suffix.ends_with("64") {
                vector.hot_wide(&name, false, move |operands| {
                    (compare(operands).into(), false)
                });
            } else {
                let sign = sign as u32;
                vector.hot(&name, move |a, b, _| {
                    holds(condition, a ^ sign, b ^ sign).into()
                });
            }
        }
    }
}

fn floats(table: &mut Table) {
    for (condition, name) in (0..).zip(FLOAT_CONDITIONS) {
        let single = move |a, b| holds(condition, f32::from_bits(a), f32::from_bits(b));
        let half = move |a, b| holds(condition, from_f16(a), from_f16(b));
        group(table, Mask, &[F32, F32], Whole).hot(&format!("v_cmp_{name}_f32"), move |a, b, _| {
            single(a, b).into()
        });
        group(table, Mask, &[F16, F16], Whole)
            .word(&format!("v_cmp_{name}_f16"), move |a, b, _| {
                half(a, b).into()
            });
        group(table, Type::None, &[F32, F32], Whole)
            .flagged(&format!("s_cmp_{name}_f32"), move |[a, b, ..]| {
                (0, single(a as u32, b as u32))
            });
        group(table, Type::None, &[F16, F16], Whole)
            .flagged(&format!("s_cmp_{name}_f16"), move |[a, b, ..]| {
                (0, half(a as u32, b as u32))
            });
    }
    group(table, Mask, &[F32, B32], Whole).word("v_cmp_class_f32", |a, classes, _| {
        classes >> class(a, 8, 23) & 1
    });
    group(table, Mask, &[F16, B16], Whole).word("v_cmp_class_f16", |a, classes, _| {
        classes >> class(a, 5, 10) & 1
    });
}
