//! Building and running small kernels.

use std::sync::LazyLock;

use rdna_emu::{Compiler, Interleaving, Settings, Target};

pub static COMPILER: LazyLock<Compiler> = LazyLock::new(|| Compiler::find().unwrap());

/// One target of each generation.
pub fn generations() -> [Target; 2] {
    ["gfx1100", "gfx1201"].map(|name| Target::named(name).unwrap())
}

pub fn interleavings() -> [Settings; 4] {
    [
        Interleaving::OldestFirst,
        Interleaving::NewestFirst,
        Interleaving::Random(1),
        Interleaving::Random(2),
    ]
    .map(|interleaving| Settings::default().with_interleaving(interleaving))
}
