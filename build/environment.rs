//! The build's settings and files.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The error is a message for the person who is building.
pub type Result<T> = std::result::Result<T, String>;

pub fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}

/// An environment variable that steers the build. Empty counts as unset.
pub fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Whether to build the kernel of a name, by a list of parts of names. `$` stands for a name's end.
pub fn kernel_filter(list: &str) -> impl Fn(&str) -> bool + use<> {
    let parts = setting(list).unwrap_or_default();
    move |name| {
        parts
            .split(',')
            .any(|part| format!("{name}$").contains(part))
    }
}

/// For CI. Users' compilers may warn of more than ours, which must not stop their builds.
pub fn denies_warnings() -> bool {
    setting("WAVEATTN_DENY_WARNINGS").is_some()
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(path, contents))
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}
