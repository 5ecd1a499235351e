//! A wave's registers, with a record of which bits are undefined.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::undefined::Origin;
use crate::fault::Checked;
use crate::isa::instruction::{Operand, Part, Source, sgpr};
use crate::simd::{ALL_LANES, LANES, Lanes, has_lane, nonzero_lanes, per_lane};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Vgpr(Lanes);

/// Which lanes of a VGPR hold undefined bits.
#[derive(Clone, Copy)]
struct Taint {
    lanes: u32,
    /// Whether the bits are listed in `Registers::undefined_bits`; if not, all are undefined.
    itemised: bool,
    origin: Origin,
}

/// The undefined bits of a value in every lane.
#[derive(Clone, Copy)]
pub(super) struct Shadow {
    pub bits: Lanes,
    pub origin: Origin,
}

#[derive(Clone, Copy)]
pub(super) struct Scalar {
    pub value: u32,
    pub undefined: u32,
    pub origin: Origin,
}

impl Scalar {
    pub const fn defined(value: u32) -> Self {
        Self {
            value,
            undefined: 0,
            origin: Origin::Sgpr(0),
        }
    }

    #[inline(always)]
    pub fn require(self, what: &str) -> Checked<u32> {
        if self.undefined == 0 {
            Ok(self.value)
        } else {
            Err(self.origin.reaches(what))
        }
    }
}

pub(super) struct Registers {
    vgprs: Vec<Vgpr>,
    taints: Vec<Taint>,
    undefined_bits: Vec<Lanes>,
    sgprs: [Scalar; sgpr::COUNT],
    /// Whether f32 arithmetic flushes subnormals.
    pub flushes: bool,
}

impl Registers {
    /// `vgprs` registers and the decoder's temporary, all undefined.
    pub fn new(vgprs: u16) -> Self {
        let count = usize::from(vgprs) + 1;
        let taint = |register| Taint {
            lanes: ALL_LANES,
            itemised: false,
            origin: Origin::Vgpr(register),
        };
        let scalar = |register| Scalar {
            value: 0,
            undefined: u32::MAX,
            origin: Origin::Sgpr(register as u8),
        };
        let mut sgprs: [Scalar; sgpr::COUNT] = std::array::from_fn(scalar);
        sgprs[usize::from(sgpr::SCC)].undefined = 1;
        Self {
            vgprs: vec![Vgpr([0; LANES]); count],
            taints: (0..=vgprs).map(taint).collect(),
            undefined_bits: vec![[0; LANES]; count],
            sgprs,
            flushes: false,
        }
    }

    /// Takes the scalar state of `initial`, whose VGPRs are all undefined.
    pub fn reset_to(&mut self, initial: &Self) {
        self.taints.copy_from_slice(&initial.taints);
        self.sgprs = initial.sgprs;
        self.flushes = initial.flushes;
    }

    /// Equal for equal register contents.
    pub fn fingerprint(&self, pc: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        (pc, self.sgprs.map(|scalar| scalar.value)).hash(&mut hasher);
        self.vgprs.iter().for_each(|vgpr| vgpr.0.hash(&mut hasher));
        hasher.finish()
    }

    #[inline(always)]
    pub fn exec(&self) -> u32 {
        self.scalar(sgpr::EXEC).value
    }

    #[inline(always)]
    pub fn scalar(&self, register: u8) -> Scalar {
        self.sgprs[usize::from(register)]
    }

    /// A scalar register or constant, before its view and modifiers apply.
    #[inline(always)]
    pub fn uniform(&self, source: &Source) -> Scalar {
        match source.operand {
            Operand::Scalar(register) => self.scalar(register),
            Operand::Constant(value) => Scalar::defined(value as u32),
            Operand::Vector(register) => self.lane(register, 0),
        }
    }

    /// A 64-bit value that must be defined.
    #[inline(always)]
    pub fn require_pair(&self, register: u8, what: &str) -> Checked<u64> {
        let (low, high) = (
            self.scalar(register).require(what)?,
            self.scalar(register + 1).require(what)?,
        );
        Ok(u64::from(high) << 32 | u64::from(low))
    }

    #[inline(always)]
    pub fn define_scalar(&mut self, register: u8, value: u32) {
        self.sgprs[usize::from(register)] = Scalar::defined(value);
    }

    pub fn define_pair(&mut self, register: u8, value: u64) {
        self.define_scalar(register, value as u32);
        self.define_scalar(register + 1, (value >> 32) as u32);
    }

    #[inline(always)]
    pub fn write_scalar(&mut self, register: u8, scalar: Scalar) -> Checked<()> {
        if register == sgpr::EXEC {
            scalar.require("the EXEC mask")?;
        }
        self.sgprs[usize::from(register)] = scalar;
        Ok(())
    }

    #[inline(always)]
    pub fn vector(&self, register: u16) -> &Lanes {
        &self.vgprs[usize::from(register)].0
    }

    pub fn lane(&self, register: u16, lane: usize) -> Scalar {
        let value = self.vector(register)[lane];
        self.shadow(register, 1 << lane).map_or(
            Scalar::defined(value),
            |Shadow { bits, origin }| Scalar {
                value,
                undefined: bits[lane],
                origin,
            },
        )
    }

    #[inline(always)]
    pub fn undefined_lanes(&self, register: u16) -> u32 {
        self.taints[usize::from(register)].lanes
    }

    /// The undefined bits of `lanes`, if there are any.
    #[inline(always)]
    pub fn shadow(&self, register: u16, lanes: u32) -> Option<Shadow> {
        let Taint {
            lanes: tainted,
            itemised,
            origin,
        } = self.taints[usize::from(register)];
        if tainted & lanes == 0 {
            return None;
        }
        let listed = if itemised {
            &self.undefined_bits[usize::from(register)]
        } else {
            &[u32::MAX; LANES]
        };
        let bits = per_lane(|lane| {
            if has_lane(tainted & lanes, lane) {
                listed[lane]
            } else {
                0
            }
        });
        Some(Shadow { bits, origin })
    }

    /// A VGPR in which `bits` of `lanes` must be defined.
    #[inline(always)]
    pub fn require_vector(
        &self,
        register: u16,
        lanes: u32,
        bits: u32,
        what: &str,
    ) -> Checked<&Lanes> {
        if let Some(shadow) = self.shadow(register, lanes)
            && let Some(lane) = shadow
                .bits
                .iter()
                .position(|undefined| undefined & bits != 0)
        {
            return Err(shadow.origin.reaches(format_args!("{what} in lane {lane}")));
        }
        Ok(self.vector(register))
    }

    /// Writes the low bits of `values` to `part` of a VGPR, in `lanes` only.
    #[inline(always)]
    pub fn write_vector(
        &mut self,
        register: u16,
        part: Part,
        lanes: u32,
        values: &Lanes,
        shadow: Option<&Shadow>,
    ) {
        let index = usize::from(register);
        let stored = &mut self.vgprs[index].0;
        if part == Part::Whole && lanes == ALL_LANES {
            *stored = *values;
        } else {
            *stored = merge(stored, values, part, lanes);
        }
        let taint = &mut self.taints[index];
        if shadow.is_none() && (part == Part::Whole || taint.lanes & lanes == 0) {
            taint.lanes &= !lanes;
        } else {
            self.itemise(register, part, lanes, shadow);
        }
    }

    fn itemise(&mut self, register: u16, part: Part, lanes: u32, shadow: Option<&Shadow>) {
        let index = usize::from(register);
        let old = self
            .shadow(register, ALL_LANES)
            .map_or([0; LANES], |old| old.bits);
        let shadow = shadow.filter(|new| nonzero_lanes(&new.bits) & lanes != 0);
        let bits = merge(
            &old,
            shadow.map_or(&[0; LANES], |new| &new.bits),
            part,
            lanes,
        );
        let origin = shadow.map_or(self.taints[index].origin, |new| new.origin);
        self.undefined_bits[index] = bits;
        self.taints[index] = Taint {
            lanes: nonzero_lanes(&bits),
            itemised: true,
            origin,
        };
    }
}

#[inline(always)]
fn merge(old: &Lanes, new: &Lanes, part: Part, lanes: u32) -> Lanes {
    let (bits, shift) = (part.bits(), part.shift());
    per_lane(
        #[inline(always)]
        |lane| {
            let replaced = if has_lane(lanes, lane) { bits } else { 0 };
            old[lane] & !replaced | new[lane] << shift & replaced
        },
    )
}
