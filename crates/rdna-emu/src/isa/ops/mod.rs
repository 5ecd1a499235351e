//! The table of arithmetic operations, after the pseudocode in AMD's RDNA 3.5 and RDNA 4
//! instruction set guides. One entry lists every mnemonic that shares its meaning.

mod compare;
mod floating;
mod integer;
mod scalar;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use super::float::{from_f16, to_f16};
use crate::simd::{LANES, Lanes, nonzero_lanes, per_lane, vectorized};

/// The type of an operand or result, which decides how constants and modifiers are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    None,
    B16,
    F16,
    B32,
    F32,
    B64,
    /// As `B64`, but a 32-bit literal is sign-extended.
    I64,
    PackedB16,
    PackedF16,
    PackedBf16,
    /// f32 or either f16 half, as `op_sel_hi` says.
    Mixed,
    /// One bit per lane; VCC where the text leaves it out.
    Mask,
    /// Never written in the text.
    Scc,
}

/// How undefined bits pass through an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Any undefined input bit spoils the whole result.
    Whole,
    /// As `Whole`, for each half on its own.
    Halves,
    /// The first operand makes the low half of the result, and the second the high half.
    Sides,
    /// As `Whole`, but only these bits of the operand are read.
    Field(u32),
    /// Bits are only moved, masked and combined.
    Bits,
    /// As `Bits`, and an undefined bit spoils those above it.
    Carry,
    /// Operands that differ in a defined bit are unequal whatever the rest is.
    Equality,
}

type OneLane = dyn Fn([u64; 4]) -> (u64, bool) + Send + Sync;
type AllLanes = dyn Fn(&mut Lanes, &Lanes, &Lanes, &Lanes) + Send + Sync;

type AllLanesWide = dyn Fn(&mut [u64; LANES], &[[u64; LANES]; 4]) -> u32 + Send + Sync;

/// An operation over a whole wave, for those that inner loops are made of.
#[derive(Clone)]
pub(crate) enum Vectorized {
    No,
    Words(Arc<AllLanes>),
    /// On up to 64 bits; returns the lanes' flags.
    Wide(Arc<AllLanesWide>),
}

#[derive(Clone)]
pub(crate) struct Operation {
    pub result: Type,
    pub sources: &'static [Type],
    pub flow: Flow,
    /// Whether the flag means anything: SCC for a scalar operation, the carry for a vector one.
    pub sets_flag: bool,
    pub one_lane: Arc<OneLane>,
    pub all_lanes: Vectorized,
}

type Table = HashMap<String, Operation>;

pub(crate) fn find(mnemonic: &str) -> Option<&'static Operation> {
    static TABLE: LazyLock<Table> = LazyLock::new(|| {
        let mut table = Table::new();
        scalar::define(&mut table);
        integer::define(&mut table);
        floating::define(&mut table);
        compare::define(&mut table);
        table
    });
    TABLE.get(mnemonic)
}

/// Defines operations that share a signature.
struct Group<'a> {
    table: &'a mut Table,
    result: Type,
    sources: &'static [Type],
    flow: Flow,
}

fn group<'a>(
    table: &'a mut Table,
    result: Type,
    sources: &'static [Type],
    flow: Flow,
) -> Group<'a> {
    Group {
        table,
        result,
        sources,
        flow,
    }
}

impl Group<'_> {
    fn insert(
        self,
        names: &str,
        sets_flag: bool,
        one_lane: Arc<OneLane>,
        all_lanes: Vectorized,
    ) -> Self {
        let Self {
            result,
            sources,
            flow,
            ..
        } = self;
        let operation = Operation {
            result,
            sources,
            flow,
            sets_flag,
            one_lane,
            all_lanes,
        };
        for name in names.split_whitespace() {
            let earlier = self.table.insert(name.into(), operation.clone());
            assert!(earlier.is_none(), "{name} is defined twice");
        }
        self
    }

    /// An operation on up to 64 bits that also yields a carry or SCC.
    fn flagged(
        self,
        names: &str,
        f: impl Fn([u64; 4]) -> (u64, bool) + Send + Sync + 'static,
    ) -> Self {
        self.insert(names, true, Arc::new(f), Vectorized::No)
    }

    /// An operation on up to 64 bits.
    fn wide(self, names: &str, f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Self {
        self.insert(
            names,
            false,
            Arc::new(move |sources| (f(sources), false)),
            Vectorized::No,
        )
    }

    /// An operation on up to 32 bits.
    fn word(self, names: &str, f: impl Fn(u32, u32, u32) -> u32 + Send + Sync + 'static) -> Self {
        self.wide(names, move |[a, b, c, _]| {
            f(a as u32, b as u32, c as u32).into()
        })
    }

    /// As [`Self::word`], and vectorised, at a price in compile time.
    fn hot(
        self,
        names: &str,
        f: impl Fn(u32, u32, u32) -> u32 + Copy + Send + Sync + 'static,
    ) -> Self {
        let one_lane =
            move |[a, b, c, _]: [u64; 4]| (f(a as u32, b as u32, c as u32).into(), false);
        let all_lanes = move |out: &mut Lanes, a: &Lanes, b: &Lanes, c: &Lanes| {
            vectorized(
                #[inline(always)]
                || {
                    *out = per_lane(
                        #[inline(always)]
                        |lane| f(a[lane], b[lane], c[lane]),
                    )
                },
            );
        };
        self.insert(
            names,
            false,
            Arc::new(one_lane),
            Vectorized::Words(Arc::new(all_lanes)),
        )
    }

    /// As [`Self::flagged`] or [`Self::wide`], and vectorised.
    fn hot_wide(
        self,
        names: &str,
        sets_flag: bool,
        f: impl Fn([u64; 4]) -> (u64, bool) + Copy + Send + Sync + 'static,
    ) -> Self {
        let all_lanes = move |out: &mut [u64; LANES], [a, b, c, d]: &[[u64; LANES]; 4]| {
            vectorized(
                #[inline(always)]
                || {
                    let mut flags = [0; LANES];
                    for lane in 0..LANES {
                        let (result, flag) = f([a[lane], b[lane], c[lane], d[lane]]);
                        (out[lane], flags[lane]) = (result, flag.into());
                    }
                    nonzero_lanes(&flags)
                },
            )
        };
        self.insert(
            names,
            sets_flag,
            Arc::new(f),
            Vectorized::Wide(Arc::new(all_lanes)),
        )
    }
}

/// Lifts a function of f32 values to their encodings.
fn single(f: impl Fn(f32, f32, f32) -> f32 + Copy) -> impl Fn(u32, u32, u32) -> u32 + Copy {
    #[inline(always)]
    move |a, b, c| f(f32::from_bits(a), f32::from_bits(b), f32::from_bits(c)).to_bits()
}

/// Lifts a function of f32 values to f16 encodings. For one addition, multiplication, division
/// or square root, rounding twice gives the same as rounding once.
fn half(f: impl Fn(f32, f32, f32) -> f32 + Copy) -> impl Fn(u32, u32, u32) -> u32 + Copy {
    #[inline(always)]
    move |a, b, c| to_f16(f(from_f16(a), from_f16(b), from_f16(c)))
}

/// Lifts a 16-bit function to both halves of a word.
fn packed(f: impl Fn(u32, u32, u32) -> u32 + Copy) -> impl Fn(u32, u32, u32) -> u32 + Copy {
    #[inline(always)]
    move |a, b, c| {
        f(a & 0xffff, b & 0xffff, c & 0xffff) & 0xffff | f(a >> 16, b >> 16, c >> 16) << 16
    }
}

/// The low `bits` of `value` as a signed number.
#[inline(always)]
fn signed(value: u32, bits: u32) -> i32 {
    (value << (32 - bits)) as i32 >> (32 - bits)
}
