//! Lists the kernels of code objects, and any instruction in them that the emulator lacks.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use rdna_emu::CodeObject;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut status = ExitCode::SUCCESS;
    for path in env::args().skip(1) {
        let bytes = fs::read(&path).map_err(|error| format!("{path}: {error}"))?;
        for kernel in CodeObject::load(&bytes)?.kernels() {
            println!("{kernel:?}: {:?}", kernel.resources());
            for unknown in kernel.unknown_instructions()? {
                println!("  unknown: {unknown}");
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
