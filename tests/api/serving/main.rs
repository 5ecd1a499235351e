//! What an engine uses, on every device: appends, the page pool, and steps in graphs.
//!
//! A device that is absent or lacks a feature has its tests ignored, or failed if
//! `WAVEATTN_REQUIRE` names it.

mod append;
#[path = "../../common/mod.rs"]
mod common;
mod pool;
mod support;

use libtest_mimic::{Arguments, Completion};
use waveattn::{DeviceId, Error, Result, Stream};

type Tests = &'static [(&'static str, fn(&Stream) -> Result<()>)];

fn main() {
    let mut trials = Vec::new();
    for id in common::devices() {
        let on_gpus = [append::ON_GPUS, pool::ON_GPUS].concat();
        let on_gpus = on_gpus.into_iter().filter(|_| id != DeviceId::Cpu);
        let tests = [append::TESTS, pool::TESTS]
            .concat()
            .into_iter()
            .chain(on_gpus);
        trials.extend(tests.map(|(name, test)| {
            common::trial(id, name, move |device| match test(&device.stream()?) {
                Ok(()) => Ok(Completion::Completed),
                Err(why @ Error::Unsupported { .. }) => common::lacking(id, why),
                Err(why) => Err(why.into()),
            })
        }));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
