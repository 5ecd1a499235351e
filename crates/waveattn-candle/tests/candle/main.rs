//! Every test of the crate, on every device. One program holds them, since candle is slow to link.
//!
//! A device that is absent has its tests ignored, or failed if `WAVEATTN_REQUIRE` names it.

#[path = "../../examples/generate/attention.rs"]
mod attention;
mod cached;
#[cfg(feature = "generate")]
#[path = "../../examples/generate/checkpoint.rs"]
mod checkpoint;
#[path = "../../../../tests/common/mod.rs"]
mod common;
mod engine;
mod functions;
#[path = "../../examples/generate/llama.rs"]
mod llama;
#[path = "../../examples/common/matmul_attention.rs"]
mod matmul_attention;
mod models;
mod quantised;
#[path = "../../examples/engine/runner.rs"]
mod runner;
#[path = "../../examples/engine/scheduler.rs"]
mod scheduler;
mod support;

use anyhow::Result;
use libtest_mimic::{Arguments, Completion, Trial};
use support::Place;
use waveattn::DeviceId;

type Test = (&'static str, fn(&Place) -> Result<()>);

fn trials(id: DeviceId, tests: &'static [Test]) -> impl Iterator<Item = Trial> {
    tests.iter().map(move |&(name, test)| {
        common::trial(id, name, move |device| {
            let outcome = Place::new(device).and_then(|place| test(&place));
            outcome.map_err(|error| format!("{error:#}"))?;
            Ok(Completion::Completed)
        })
    })
}

fn main() {
    let mut all = Vec::new();
    for id in common::devices() {
        if !matches!(id, DeviceId::Hip(_)) {
            all.extend(trials(id, functions::TESTS));
            all.extend(trials(id, quantised::FUNCTION_TESTS));
        }
        all.extend(trials(id, cached::TESTS));
        all.extend(trials(id, quantised::CACHE_TESTS));
        all.extend(trials(id, models::TESTS));
        all.extend(trials(id, engine::TESTS));
        #[cfg(feature = "generate")]
        all.extend(trials(id, models::PRETRAINED_TESTS));
    }
    #[cfg(not(feature = "generate"))]
    all.push(Trial::ignorable_test("smollm2", || {
        Ok(Completion::ignored_with("it needs the `generate` feature"))
    }));
    libtest_mimic::run(&Arguments::from_args(), all).exit();
}
