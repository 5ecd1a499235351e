//! Scalar and vector arithmetic.

use std::array;

use super::registers::{Registers, Scalar, Shadow};
use super::undefined::{Origin, propagate};
use crate::fault::Checked;
use crate::isa::float::{flush, from_f16, saturate, to_f16};
use crate::isa::instruction::{Alu, Destination, Operand, Part, Source, View};
use crate::isa::ops::{Flow, Type, Vectorized};
use crate::simd::{LANES, Lanes, has_lane, lanes_in, nonzero_lanes, per_lane, vectorized, widen};

/// Up to 64 bits of one lane, and which of them are undefined.
#[derive(Clone, Copy)]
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
fn evaluate(alu: &Alu, flushes: bool, values: [u64; 4]) -> (u64, bool) {
    if flushes || alu.clamp {
        evaluate_modified(alu, flushes, values)
    } else {
        (alu.operation.one_lane)(values)
    }
}

fn evaluate_modified(alu: &Alu, flushes: bool, mut values: [u64; 4]) -> (u64, bool) {
    let operation = alu.operation;
    if flushes && operation.flow != Flow::Bits {
        let floats = values
            .iter_mut()
            .zip(operation.sources)
            .filter(|(_, ty)| **ty == Type::F32);
        floats
            .for_each(|(value, _)| *value = flush(f32::from_bits(*value as u32)).to_bits().into());
    }
    let (bits, flag) = (operation.one_lane)(values);
    let is_float = matches!(operation.result, Type::F32 | Type::F16 | Type::PackedF16);
    (
        if is_float {
            apply_output_modifiers(alu, flushes, bits as u32).into()
        } else {
            bits
        },
        flag,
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
        Type::PackedF16 => clamp_half(bits) | clamp_half(bits >> 16) << 16,
        _ => clamp_half(bits),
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

    /// Runs `alu` directly, if it is a plain operation on defined words.
    #[inline(always)]
    pub fn scalar_alu(&mut self, alu: &Alu) -> Checked<()> {
        let [a, b, c, _] = &alu.sources;
        let (a, b, c) = (self.uniform(a), self.uniform(b), self.uniform(c));
        if !alu.plain || self.flushes || a.undefined | b.undefined | c.undefined != 0 {
            return self.general_scalar_alu(alu);
        }
        let (result, flag) =
            (alu.operation.one_lane)([a.value.into(), b.value.into(), c.value.into(), 0]);
        match alu.destination {
            Destination::Scalar(register) => self.define_scalar(register, result as u32),
            Destination::ScalarPair(register) => self.define_pair(register, result),
            _ => {}
        }
        if let Some(register) = alu.flag {
            self.define_scalar(register, flag.into());
        }
        Ok(())
    }

    #[inline(never)]
    fn general_scalar_alu(&mut self, alu: &Alu) -> Checked<()> {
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
        let (bits, flag) = evaluate(alu, self.flushes, values);
        let defined = undefined[0] | undefined[1] | undefined[2] == 0;
        let (undefined, flag_undefined) = if defined {
            (0, false)
        } else {
            propagate(alu.operation, values, undefined)
        };
        let result = Value { bits, undefined };
        let flag = Value {
            bits: flag.into(),
            undefined: flag_undefined.into(),
        };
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

    /// Runs `alu` in `lanes`: directly, if it is a plain operation on defined words.
    #[inline(always)]
    pub fn vector_alu(&mut self, alu: &Alu, lanes: u32, scratch: &mut Scratch) -> Checked<()> {
        let [a, b, c, _] = &alu.sources;
        let undefined = self.undefined_in(a) | self.undefined_in(b) | self.undefined_in(c);
        let simple = undefined & lanes == 0 && !alu.clamp && !self.flushes;
        let all_lanes = match &alu.operation.all_lanes {
            Vectorized::Words(all_lanes) if simple => all_lanes,
            _ => return self.general_vector_alu(alu, lanes),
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

    #[inline(always)]
    fn undefined_in_high_word(&self, source: &Source) -> u32 {
        let next = match (source.view, source.operand) {
            (View::Pair, Operand::Vector(register)) => Operand::Vector(register + 1),
            (View::Pair, Operand::Scalar(register)) => Operand::Scalar(register + 1),
            _ => return 0,
        };
        self.undefined_in(&Source::new(next, View::Word))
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

    /// Handles 64-bit operands, flags, modifiers and undefined bits.
    #[inline(never)]
    fn general_vector_alu(&mut self, alu: &Alu, lanes: u32) -> Checked<()> {
        let sources = &alu.sources[..alu.operation.sources.len()];
        vectorized(
            #[inline(always)]
            || {
                let mut values = [[0; LANES]; 4];
                let mut suspect = 0;
                for (source, values) in sources.iter().zip(&mut values) {
                    *values = self.values(source);
                    suspect |= self.undefined_in(source) | self.undefined_in_high_word(source);
                }
                let mut results = [0; LANES];
                let flags = match &alu.operation.all_lanes {
                    Vectorized::Wide(all_lanes) => all_lanes(&mut results, &values),
                    _ => evaluate_lanes(alu, self.flushes, lanes, &values, &mut results),
                };
                let spoiled = if suspect & lanes == 0 {
                    None
                } else {
                    self.spoiled(alu, suspect & lanes, &values)
                };
                self.write_results(alu, lanes, &results, flags, spoiled.as_deref())
            },
        )
    }

    #[inline(never)]
    fn spoiled(&self, alu: &Alu, lanes: u32, values: &[[u64; LANES]; 4]) -> Option<Box<Spoiled>> {
        let mut spoiled = Spoiled {
            bits: [0; LANES],
            flags: 0,
            origin: Origin::Sgpr(0),
        };
        let undefined = alu
            .sources
            .map(|source| self.undefined_bits(&source, lanes, &mut spoiled.origin));
        if undefined.iter().all(Option::is_none) {
            return None;
        }
        let undefined = undefined.map(|bits| bits.unwrap_or([0; LANES]));
        for lane in lanes_in(lanes) {
            let (bits, flag) = propagate(
                alu.operation,
                column(values, lane),
                column(&undefined, lane),
            );
            spoiled.bits[lane] = bits;
            spoiled.flags |= u32::from(flag) << lane;
        }
        Some(Box::new(spoiled))
    }

    #[inline(always)]
    fn write_results(
        &mut self,
        alu: &Alu,
        lanes: u32,
        results: &[u64; LANES],
        flags: u32,
        spoiled: Option<&Spoiled>,
    ) -> Checked<()> {
        let (register, part, words) = match alu.destination {
            Destination::Vector(register, part) => (register, part, 1),
            Destination::VectorPair(register) => (register, Part::Whole, 2),
            Destination::Mask(register) => {
                let mask = |bits| nonzero_lanes(&word_of(bits, 0)) & lanes;
                let (undefined, origin) = spoiled.map_or((0, Origin::Sgpr(0)), |spoiled| {
                    (mask(&spoiled.bits), spoiled.origin)
                });
                return self.write_scalar(
                    register,
                    Scalar {
                        value: mask(results),
                        undefined,
                        origin,
                    },
                );
            }
            _ => unreachable!("vector operations have vector results"),
        };
        for index in 0..words {
            let shadow = spoiled.map(|spoiled| Shadow {
                bits: word_of(&spoiled.bits, index),
                origin: spoiled.origin,
            });
            self.write_vector(
                register + index,
                part,
                lanes,
                &word_of(results, index),
                shadow.as_ref(),
            );
        }
        let (undefined, origin) = spoiled.map_or((0, Origin::Sgpr(0)), |spoiled| {
            (spoiled.flags, spoiled.origin)
        });
        alu.flag.map_or(Ok(()), |register| {
            self.write_scalar(
                register,
                Scalar {
                    value: flags & lanes,
                    undefined,
                    origin,
                },
            )
        })
    }
}

/// The undefined part of a vector operation's outcome.
struct Spoiled {
    bits: [u64; LANES],
    flags: u32,
    origin: Origin,
}

#[inline(always)]
fn column(sources: &[[u64; LANES]; 4], lane: usize) -> [u64; 4] {
    [
        sources[0][lane],
        sources[1][lane],
        sources[2][lane],
        sources[3][lane],
    ]
}

#[inline(always)]
fn word_of(values: &[u64; LANES], index: u16) -> Lanes {
    per_lane(|lane| (values[lane] >> (32 * index)) as u32)
}

/// Returns the lanes' flags.
#[inline(never)]
fn evaluate_lanes(
    alu: &Alu,
    flushes: bool,
    lanes: u32,
    values: &[[u64; LANES]; 4],
    results: &mut [u64; LANES],
) -> u32 {
    let mut flags = 0;
    for lane in lanes_in(lanes) {
        let (result, flag) = evaluate(alu, flushes, column(values, lane));
        results[lane] = result;
        flags |= u32::from(flag) << lane;
    }
    flags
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
