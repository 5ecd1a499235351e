//! Instructions that move data between lanes.

use std::array;

use super::alu::Scratch;
use super::registers::{Registers, Shadow};
use crate::fault::{Checked, FaultKind, Violation};
use crate::isa::instruction::{CrossLane, Part, Shuffle};
use crate::simd::{ALL_LANES, LANES, has_lane, per_lane};

impl Registers {
    pub fn cross_lane(&mut self, op: &CrossLane, scratch: &mut Scratch) -> Checked<()> {
        let exec = self.exec();
        match *op {
            CrossLane::Dpp {
                ref shuffle,
                source,
                staging,
                ref alu,
            } => {
                let written = self.shuffle(shuffle, staging, source);
                self.vector_alu(alu, written, scratch)?;
            }
            CrossLane::Swizzle {
                ref shuffle,
                destination,
                source,
            } => {
                self.shuffle(shuffle, destination, source);
            }
            CrossLane::Permlane {
                ref shuffle,
                destination,
                source,
                ref selectors,
                across,
            } => {
                let [low, high] =
                    selectors.map(|source| self.uniform(&source).require("a lane selector"));
                let picks = u64::from(high?) << 32 | u64::from(low?);
                let row = |lane: usize| (if across { !lane } else { lane }) as u8 & 16;
                let pick = |lane: usize| row(lane) | (picks >> (lane % 16 * 4)) as u8 & 15;
                // A card allows this, but it is what a compiler's sinking into a branch leaves,
                // and a stale maximum spoils only rare inputs.
                let reads_off =
                    |&lane: &usize| has_lane(exec, lane) && !has_lane(exec, pick(lane).into());
                if exec != ALL_LANES
                    && let Some(lane) = (0..LANES).find(reads_off)
                {
                    let cause = format!(
                        "lane {lane} reads lane {}, but EXEC is {exec:#010x}",
                        pick(lane)
                    );
                    return Err(Violation::new(FaultKind::PartialExec, cause));
                }
                let from = array::from_fn(|lane| Some(pick(lane)));
                self.shuffle(&Shuffle { from, ..*shuffle }, destination, source);
            }
            CrossLane::Bpermute {
                destination,
                address,
                source,
                offset,
            } => {
                let addresses = self.require_vector(address, exec, 0x7f, "a lane selector")?;
                let from =
                    addresses.map(|address| Some((address.wrapping_add(offset) / 4) as u8 % 32));
                let shuffle = Shuffle {
                    from,
                    enabled: ALL_LANES,
                    zero_fill: true,
                    fetch_inactive: false,
                };
                self.shuffle(&shuffle, destination, source);
            }
            CrossLane::Read {
                destination,
                source,
                lane,
            } => {
                let lane = match lane {
                    Some(lane) => self.uniform(&lane).require("a lane selector")?,
                    None => exec.trailing_zeros(),
                };
                self.write_scalar(destination, self.lane(source, lane as usize % LANES))?;
            }
            CrossLane::Write {
                destination,
                value,
                lane,
            } => {
                let lane = self.uniform(&lane).require("a lane selector")? % 32;
                let scalar = self.uniform(&value);
                let shadow = Shadow {
                    bits: [scalar.undefined; LANES],
                    origin: scalar.origin,
                };
                self.write_vector(
                    destination,
                    Part::Whole,
                    1 << lane,
                    &[scalar.value; LANES],
                    Some(&shadow),
                );
            }
            CrossLane::CountBelow { staging, ref steps } => {
                self.write_vector(
                    staging,
                    Part::Whole,
                    ALL_LANES,
                    &per_lane(|lane| (1 << lane) - 1),
                    None,
                );
                steps
                    .iter()
                    .try_for_each(|step| self.vector_alu(step, exec, scratch))?;
            }
        }
        Ok(())
    }

    /// Returns the lanes that were written.
    fn shuffle(&mut self, shuffle: &Shuffle, destination: u16, source: u16) -> u32 {
        let exec = self.exec();
        let readable = if shuffle.fetch_inactive {
            ALL_LANES
        } else {
            exec
        };
        let from = |lane: usize| {
            shuffle.from[lane]
                .map(|from| usize::from(from) % LANES)
                .filter(|&from| has_lane(readable, from))
        };
        let sourced = (0..LANES).fold(0, |mask, lane| {
            mask | u32::from(from(lane).is_some()) << lane
        });
        let written = exec
            & shuffle.enabled
            & if shuffle.zero_fill {
                ALL_LANES
            } else {
                sourced
            };
        let gather =
            |words: &[u32; LANES]| per_lane(|lane| from(lane).map_or(0, |from| words[from]));
        let values = gather(self.vector(source));
        let shadow = self.shadow(source, readable).map(|shadow| Shadow {
            bits: gather(&shadow.bits),
            ..shadow
        });
        self.write_vector(destination, Part::Whole, written, &values, shadow.as_ref());
        written
    }
}
