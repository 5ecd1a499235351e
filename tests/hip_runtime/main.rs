//! The HIP layer: each way that a runtime can be absent or fail, and what a launch promises.
//!
//! Most tests need the emulator, as `scripts/emulate gfx1100,gfx1201` provides it, and are reported
//! as ignored without it.

mod failures;
mod launches;

use libtest_mimic::{Arguments, Completion, Trial};

type Test = (&'static str, fn());

fn main() {
    let emulated = std::env::var("RDNA_EMU_TARGETS").is_ok_and(|targets| targets.contains(','));
    let mut trials: Vec<Trial> = (failures::TESTS.iter().chain(launches::TESTS))
        .map(|&(name, test)| {
            Trial::ignorable_test(name, move || {
                if !emulated {
                    return Ok(Completion::ignored_with("it needs two emulated Radeons"));
                }
                test();
                Ok(Completion::Completed)
            })
        })
        .collect();
    trials.push(Trial::ignorable_test(
        "the real runtime finds no device",
        || Ok(failures::real_runtime_without_a_gpu()),
    ));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
