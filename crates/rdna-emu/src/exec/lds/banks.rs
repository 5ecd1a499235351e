//! LDS cycles. Lanes are served in phases, and conflict only within one. The phases were measured
//! for reads (nod-ai/amd-shark-ai, `docs/empirical-lds`); writes are counted by the same ones.

use crate::simd::{Lanes, lanes_in};
use crate::target::Generation;

const BANKS: usize = 32;

fn phases(generation: Generation, bytes: usize) -> &'static [u32] {
    match (bytes, generation) {
        (..=4, _) => &[u32::MAX],
        (..=8, _) => &[0x0000_ffff, 0xffff_0000],
        (_, Generation::Gfx11) => &[0x00f0_000f, 0x000f_00f0, 0xf000_0f00, 0x0f00_f000],
        (_, Generation::Gfx12) => &[0x0000_00ff, 0x0000_ff00, 0x00ff_0000, 0xff00_0000],
    }
}

/// The cycles that an access takes, and how many of them are due to conflicts.
pub(super) fn cycles(
    generation: Generation,
    addresses: &Lanes,
    lanes: u32,
    bytes: usize,
) -> (u64, u64) {
    let phases = phases(generation, bytes);
    let cycles: u64 = phases
        .iter()
        .map(|phase| busiest_bank(addresses, lanes & phase, bytes).max(1))
        .sum();
    (cycles, cycles - phases.len() as u64)
}

/// The most distinct words that any one bank must serve.
fn busiest_bank(addresses: &Lanes, lanes: u32, bytes: usize) -> u64 {
    let mut words = [[0u16; 32]; BANKS];
    let mut depths = [0; BANKS];
    for address in lanes_in(lanes).map(|lane| addresses[lane] as usize) {
        for word in address / 4..=(address + bytes - 1) / 4 {
            let (served, depth) = (&mut words[word % BANKS], &mut depths[word % BANKS]);
            if !served[..*depth].contains(&(word as u16)) {
                served[*depth] = word as u16;
                *depth += 1;
            }
        }
    }
    depths.into_iter().max().unwrap_or(0) as u64
}
