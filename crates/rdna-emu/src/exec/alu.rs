//! Scalar and vector arithmetic.

use std::array;

use super::registers::{Registers, Scalar, Shadow};
use super::undefined::{Origin, propagate};
use crate::fault::Checked;
use crate::isa::float::{flush, from_f16, saturate, to_f16};
use crate::isa::instruction::{Alu, Destination, Operand, Part, Source, View};
use crate::isa::ops::Type;
use crate::simd::{LANES, Lanes, has_lane, lanes_in, nonzero_lanes, per_lane, vectorized, widen};

/// Up to 64 bits of one lane, and which of them are undefined.
#[derive(Clone, Copy, Default)]
struct Value {
    bits: u64,
    undefined: u64,
}

impl Value {
    fn word(self, index: u32, origin: Origin) -> Scalar {
        let shift = 32 * index;
        Scalar {
            value: (self.bits >> shift) as u32,
            undefined: (self.undefined >> shift) as u32,
            origin,
        }
    }
}

/// One lane's result and flag.
#[inline(always)]
fn evaluate(alu: &Alu, flushes: bool, mut values: [u64; 4], undefined: [u64; 4]) -> (Value, Value) {
    let operation = alu.operation;
    let flushes = flushes
        && matches!(
            operation.result,
            Type::F32 | Type::F16 | Type::Mask | Type::None
        );
    if flushes {
        for (value, _) in values
            .iter_mut()
            .zip(operation.sources)
            .filter(|(_, ty)| **ty == Type::F32)
        {
            *value = flush(f32::from_bits(*value as u32)).to_bits().into();
        }
    }
    let (mut bits, flag) = (operation.one_lane)(values);
    if flushes || alu.clamp {
        bits = apply_output_modifiers(alu, flushes, bits as u32).into();
    }
    let (undefined, flag_undefined) = if undefined == [0; 4] {
        (0, false)
    } else {
        propagate(operation, values, undefined)
    };
    (
        Value { bits, undefined },
        Value {
            bits: flag.into(),
            undefined: flag_undefined.into(),
        },
    )
}

fn apply_output_modifiers(alu: &Alu, flushes: bool, bits: u32) -> u32 {
    let clamp = |value| if alu.clamp { saturate(value) } else { value };
    let clamp_half = |bits| to_f16(clamp(from_f16(bits)));
    match alu.operation.result {
        // The hardware ignores `omod` while subnormals are kept.
        Type::F32 if flushes => {
            clamp(flush(f32::from_bits(bits) * alu.scale.unwrap_or(1.0))).to_bits()
        }
        Type::F32 => clamp(f32::from_bits(bits)).to_bits(),
        Type::F16 | Type::PackedF16 => clamp_half(bits) | clamp_half(bits >> 16) << 16,
        _ => bits,
    }
}

impl Registers {
    /// A source that is the same in every lane.
    #[inline(always)]
    fn uniform_value(&self, source: &Source, origin: &mut Origin) -> Value {
        let mut note = |scalar: Scalar| {
            if scalar.undefined != 0 {
                *origin = scalar.origin;
            }
            scalar
        };
        let low = note(self.uniform(source));
        let high = match (source.view, source.operand) {
            (View::Pair, Operand::Scalar(register)) => note(self.scalar(register + 1)),
            (View::Pair, Operand::Constant(value)) => Scalar::defined((value >> 32) as u32),
            _ => Scalar::defined(0),
        };
        Value {
            bits: u64::from(high.value) << 32 | u64::from(source.present(low.value)),
            undefined: u64::from(high.undefined) << 32
                | u64::from(source.view.select(low.undefined)),
        }
    }

    pub fn scalar_alu(&mut self, alu: &Alu) -> Checked<()> {
        let mut origin = Origin::Sgpr(0);
        let (mut values, mut undefined) = ([0; 4], [0; 4]);
        for (index, source) in alu
            .sources
            .iter()
            .enumerate()
            .take(alu.operation.sources.len())
        {
            Value {
                bits: values[index],
                undefined: undefined[index],
            } = self.uniform_value(source, &mut origin);
        }
        let (result, flag) = evaluate(alu, self.flushes, values, undefined);
        if let Destination::Scalar(register) | Destination::ScalarPair(register) = alu.destination {
            self.write_scalar(register, result.word(0, origin))?;
        }
        if let Destination::ScalarPair(register) = alu.destination {
            self.write_scalar(register + 1, result.word(1, origin))?;
        }
        alu.flag.map_or(Ok(()), |register| {
            self.write_scalar(register, flag.word(0, origin))
        })
    }

    /// Runs `alu` in `lanes`: on whole vectors if that is all it takes, else lane by lane.
    #[inline(always)]
    pub fn vector_alu(&mut self, alu: &Alu, lanes: u32, scratch: &mut Scratch) -> Checked<()> {
        let [a, b, c, _] = &alu.sources;
        let undefined = self.undefined_in(a) | self.undefined_in(b) | self.undefined_in(c);
        let simple = undefined & lanes == 0 && !alu.clamp && !self.flushes;
        let (Some(all_lanes), true) = (&alu.operation.all_lanes, simple) else {
            return self.lane_by_lane(alu, lanes);
        };
        let [result, staged_a, staged_b, staged_c] = &mut scratch.0;
        let count = alu.operation.sources.len();
        let a = self.words(a, staged_a);
        let b = if count > 1 {
            self.words(b, staged_b)
        } else {
            a
        };
        let c = if count > 2 {
            self.words(c, staged_c)
        } else {
            a
        };
        all_lanes(result, a, b, c);
        match alu.destination {
            Destination::Vector(register, part) => {
                self.write_vector(register, part, lanes, result, None)
            }
            Destination::Mask(register) => {
                self.define_scalar(register, nonzero_lanes(result) & lanes)
            }
            _ => unreachable!("vectorised operations yield one word"),
        }
        Ok(())
    }

    /// The lanes in which the first word of `source` may be undefined.
    #[inline(always)]
    fn undefined_in(&self, source: &Source) -> u32 {
        match source.operand {
            Operand::Vector(register) => self.undefined_lanes(register),
            Operand::Scalar(register) => match (self.scalar(register).undefined, source.view) {
                (bits @ 0, _) | (bits, View::LaneBit) => bits,
                _ => u32::MAX,
            },
            Operand::Constant(_) => 0,
        }
    }

    /// The first word of `source` in every lane, built in `staged` unless a VGPR holds just that.
    #[inline(always)]
    fn words<'a>(&'a self, source: &Source, staged: &'a mut Lanes) -> &'a Lanes {
        let Operand::Vector(register) = source.operand else {
            let word = source.present(self.uniform(source).value);
            *staged = match source.view {
                View::LaneBit => per_lane(
                    #[inline(always)]
                    |lane| has_lane(word, lane).into(),
                ),
                _ => [word; LANES],
            };
            return staged;
        };
        let stored = self.vector(register);
        if matches!(source.view, View::Word | View::Pair) && source.clear | source.flip == 0 {
            return stored;
        }
        let source = *source;
        vectorized(
            #[inline(always)]
            || {
                *staged = per_lane(
                    #[inline(always)]
                    |lane| source.present(stored[lane]),
                )
            },
        );
        staged
    }

    #[inline(always)]
    fn values(&self, source: &Source) -> [u64; LANES] {
        let mut values = widen(self.words(source, &mut [0; LANES]));
        match (source.view, source.operand) {
            (View::Pair, Operand::Vector(register)) => {
                add_high_words(&mut values, self.vector(register + 1))
            }
            (View::Pair, _) => {
                values = [self.uniform_value(source, &mut Origin::Sgpr(0)).bits; LANES]
            }
            _ => {}
        }
        values
    }

    /// The undefined bits of `source` in `lanes`, if there are any.
    fn undefined_bits(
        &self,
        source: &Source,
        lanes: u32,
        origin: &mut Origin,
    ) -> Option<[u64; LANES]> {
        let Operand::Vector(register) = source.operand else {
            let undefined = self.uniform_value(source, origin).undefined;
            let in_lane = |lane| {
                if source.view == View::LaneBit {
                    undefined >> lane & 1
                } else {
                    undefined
                }
            };
            return (undefined != 0).then(|| array::from_fn(in_lane));
        };
        let low = self.shadow(register, lanes);
        let high = if source.view == View::Pair {
            self.shadow(register + 1, lanes)
        } else {
            None
        };
        let first = low.as_ref().or(high.as_ref())?.origin;
        let mut bits = low.map_or([0; LANES], |low| {
            widen(&low.bits.map(|bits| source.view.select(bits)))
        });
        if let Some(high) = high {
            add_high_words(&mut bits, &high.bits);
        }
        (bits != [0; LANES]).then(|| {
            *origin = first;
            bits
        })
    }

    #[inline(never)]
    fn lane_by_lane(&mut self, alu: &Alu, lanes: u32) -> Checked<()> {
        let mut origin = Origin::Sgpr(0);
        let mut values = [[0; LANES]; 4];
        let mut undefined = [None; 4];
        for (index, source) in alu
            .sources
            .iter()
            .enumerate()
            .take(alu.operation.sources.len())
        {
            values[index] = self.values(source);
            undefined[index] = self.undefined_bits(source, lanes, &mut origin);
        }
        let defined = undefined.iter().all(Option::is_none);
        let mut results = [Value::default(); LANES];
        let mut flags = Value::default();
        for lane in lanes_in(lanes) {
            let undefined = match defined {
                true => [0; 4],
                false => {
                    array::from_fn(|index| undefined[index].as_ref().map_or(0, |bits| bits[lane]))
                }
            };
            let (result, flag) = evaluate(
                alu,
                self.flushes,
                array::from_fn(|index| values[index][lane]),
                undefined,
            );
            results[lane] = result;
            let bit = if alu.flag.is_some() { flag } else { result };
            flags.bits |= (bit.bits & 1) << lane;
            flags.undefined |= (bit.undefined & 1) << lane;
        }

        let mut write = |register, part, index| {
            let words = per_lane(|lane| results[lane].word(index, origin).value);
            let shadow = (!defined).then(|| Shadow {
                bits: per_lane(|lane| results[lane].word(index, origin).undefined),
                origin,
            });
            self.write_vector(register, part, lanes, &words, shadow.as_ref());
        };
        match alu.destination {
            Destination::Vector(register, part) => write(register, part, 0),
            Destination::VectorPair(register) => {
                write(register, Part::Whole, 0);
                write(register + 1, Part::Whole, 1);
            }
            Destination::Mask(register) => self.write_scalar(register, flags.word(0, origin))?,
            _ => unreachable!("vector operations have vector results"),
        }
        alu.flag.map_or(Ok(()), |register| {
            self.write_scalar(register, flags.word(0, origin))
        })
    }
}

#[inline(always)]
fn add_high_words(values: &mut [u64; LANES], high: &Lanes) {
    for (value, &high) in values.iter_mut().zip(high) {
        *value |= u64::from(high) << 32;
    }
}

/// Room for a result and three staged sources.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Scratch([Lanes; 4]);
