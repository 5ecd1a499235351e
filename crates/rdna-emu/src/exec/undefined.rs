//! Undefined values. Compilers copy and compute on them freely, so they are tracked bit by bit,
//! and are a fault only where they would decide a result.

use std::fmt;

use crate::fault::{FaultKind, Violation};
use crate::isa::instruction::sgpr;
use crate::isa::ops::{Flow, Operation};

/// Where an undefined value first came from.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Vgpr(u16),
    Sgpr(u8),
    Lds(u32),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Vgpr(register) => write!(f, "v{register}, which was never written"),
            Self::Sgpr(sgpr::VCC) => write!(f, "vcc, which was never written"),
            Self::Sgpr(sgpr::SCC) => write!(f, "scc, which was never written"),
            Self::Sgpr(register) => write!(f, "s{register}, which was never written"),
            Self::Lds(address) => {
                write!(f, "LDS address {address:#x}, which held no defined value")
            }
        }
    }
}

impl Origin {
    #[cold]
    pub fn reaches(self, what: impl fmt::Display) -> Violation {
        Violation::new(FaultKind::Undefined, format!("{what} depends on {self}"))
    }
}

/// The undefined bits of an operation's result, and whether its flag is undefined.
pub(super) fn propagate(
    operation: &Operation,
    values: [u64; 4],
    undefined: [u64; 4],
) -> (u64, bool) {
    let any = undefined.iter().fold(0, |any, bits| any | bits);
    let spoil = |bits: u64, spoiled: u64| if bits == 0 { 0 } else { spoiled };
    let whole = |bits: u64| (spoil(bits, u64::MAX), bits != 0);
    match operation.flow {
        _ if any == 0 => (0, false),
        Flow::Whole => whole(any),
        Flow::Field(bits) => whole(any & u64::from(bits)),
        Flow::Equality => whole(if (values[0] ^ values[1]) & !any == 0 {
            any
        } else {
            0
        }),
        Flow::Halves => (
            spoil(any & 0xffff, 0xffff) | spoil(any >> 16, 0xffff_0000),
            false,
        ),
        Flow::Sides => (
            spoil(undefined[0], 0xffff) | spoil(undefined[1], 0xffff_0000),
            false,
        ),
        Flow::Bits => probe(operation, values, undefined),
        Flow::Carry => {
            let (bits, flag) = probe(operation, values, undefined);
            (bits | bits.wrapping_neg(), flag)
        }
    }
}

/// The result bits that change as each operand's undefined bits go from all zeros to all ones.
fn probe(operation: &Operation, values: [u64; 4], undefined: [u64; 4]) -> (u64, bool) {
    let evaluate = |ones: usize| {
        (operation.one_lane)(std::array::from_fn(|index| match ones >> index & 1 {
            0 => values[index] & !undefined[index],
            _ => values[index] | undefined[index],
        }))
    };
    let affected = (0..4).fold(0, |set, index| {
        set | usize::from(undefined[index] != 0) << index
    });
    let (base, base_flag) = evaluate(0);
    let subsets = (1..=affected).filter(|ones| ones & !affected == 0);
    subsets
        .map(evaluate)
        .fold((0, false), |(bits, flag), (result, result_flag)| {
            (bits | result ^ base, flag || result_flag != base_flag)
        })
}
