//! Moves each lane's bytes between memory order and registers.

use super::registers::{Registers, Shadow};
use super::undefined::Origin;
use crate::isa::instruction::Transfer;
use crate::simd::{LANES, Lanes, per_lane};

const MOST_WORDS: usize = 4;

/// Up to 16 bytes for each lane.
#[repr(align(64))]
pub(super) struct Payload([u32; LANES * MOST_WORDS]);

impl Payload {
    pub const ZERO: Self = Self([0; LANES * MOST_WORDS]);

    #[inline(always)]
    pub fn lane(&self, lane: usize) -> &[u8] {
        bytemuck::cast_slice(&self.0[lane * MOST_WORDS..][..MOST_WORDS])
    }

    #[inline(always)]
    pub fn lane_mut(&mut self, lane: usize) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0[lane * MOST_WORDS..][..MOST_WORDS])
    }

    #[inline(always)]
    pub fn repeat_low_half_wave(&mut self) {
        self.0
            .copy_within(..LANES / 2 * MOST_WORDS, LANES / 2 * MOST_WORDS);
    }

    /// `global_load_tr_b128`: each group of 8 lanes transposes its 8×8 block of 16-bit elements.
    pub fn transposed(&self) -> Self {
        let mut result = Self::ZERO;
        for lane in 0..LANES {
            for element in 0..8 {
                let from = &self.lane(lane / 8 * 8 + element)[lane % 8 * 2..][..2];
                result.lane_mut(lane)[element * 2..][..2].copy_from_slice(from);
            }
        }
        result
    }

    /// As registers, with a short load sign-extended if it asks for that.
    #[inline(always)]
    fn to_words(&self, transfer: &Transfer) -> [Lanes; MOST_WORDS] {
        let mut words = [[0; LANES]; MOST_WORDS];
        for (lane, &[a, b, c, d]) in self.0.as_chunks::<MOST_WORDS>().0.iter().enumerate() {
            (
                words[0][lane],
                words[1][lane],
                words[2][lane],
                words[3][lane],
            ) = (a, b, c, d);
        }
        if transfer.signed {
            let unused = 32 - 8 * transfer.bytes;
            words[0] = per_lane(|lane| ((words[0][lane] << unused) as i32 >> unused) as u32);
        }
        words
    }

    #[inline(always)]
    fn from_words(words: &[Lanes; MOST_WORDS]) -> Self {
        let mut payload = Self::ZERO;
        for (lane, row) in payload
            .0
            .as_chunks_mut::<MOST_WORDS>()
            .0
            .iter_mut()
            .enumerate()
        {
            *row = [
                words[0][lane],
                words[1][lane],
                words[2][lane],
                words[3][lane],
            ];
        }
        payload
    }
}

impl Registers {
    #[inline(always)]
    pub fn receive(&mut self, transfer: &Transfer, lanes: u32, payload: &Payload) {
        let words = payload.to_words(transfer);
        for (register, values) in (transfer.register..).zip(&words[..transfer.registers()]) {
            self.write_vector(register, transfer.part, lanes, values, None);
        }
    }

    /// Marks the bits of a load that `undefined` lists.
    #[cold]
    pub fn receive_undefined(
        &mut self,
        transfer: &Transfer,
        lanes: u32,
        undefined: &Payload,
        origin: Origin,
    ) {
        let words = undefined.to_words(transfer);
        for (register, &bits) in (transfer.register..).zip(&words[..transfer.registers()]) {
            let values = self
                .vector(register)
                .map(|word| word >> transfer.part.shift());
            self.write_vector(
                register,
                transfer.part,
                lanes,
                &values,
                Some(&Shadow { bits, origin }),
            );
        }
    }

    #[inline(always)]
    pub fn send(&self, transfer: &Transfer) -> Payload {
        let mut words = [[0; LANES]; MOST_WORDS];
        for (register, values) in (transfer.register..).zip(&mut words[..transfer.registers()]) {
            let stored = self.vector(register);
            *values = per_lane(|lane| stored[lane] >> transfer.part.shift());
        }
        Payload::from_words(&words)
    }

    /// The undefined bits of what [`Self::send`] gives, if there are any.
    #[inline(always)]
    pub fn send_undefined(&self, transfer: &Transfer, lanes: u32) -> Option<(Payload, Origin)> {
        let registers = transfer.register..transfer.register + transfer.registers() as u16;
        let origin = registers
            .clone()
            .find_map(|register| self.shadow(register, lanes))?
            .origin;
        let mut words = [[0; LANES]; MOST_WORDS];
        for (register, bits) in registers.zip(&mut words) {
            if let Some(shadow) = self.shadow(register, lanes) {
                *bits = shadow.bits.map(|bits| bits >> transfer.part.shift());
            }
        }
        Some((Payload::from_words(&words), origin))
    }
}

/// Runs `$body` with `$bytes` as the constant `$constant`, so that its copies are single moves.
macro_rules! with_size {
    ($bytes:expr, $constant:ident => $body:expr) => {
        with_size!($bytes, $constant => $body; 1, 2, 4, 8, 12, 16)
    };
    ($bytes:expr, $constant:ident => $body:expr; $($size:literal),*) => {
        match $bytes {
            $($size => {
                const $constant: usize = $size;
                $body
            })*
            other => unreachable!("no vector access has {other} bytes"),
        }
    };
}
pub(super) use with_size;
