//! waveattn as a C library. `scripts/c-header` turns the public items here into `waveattn.h`.

#![allow(non_camel_case_types, reason = "these are the names in C")]

mod append;
mod arguments;
mod device;
mod foreign;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::ffi::c_char;

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn waveattn_version() -> *const c_char {
    foreign::lasting(env!("CARGO_PKG_VERSION"))
}
