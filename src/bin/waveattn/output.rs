//! Text for the terminal, and files that are read and written whole or not at all.

use std::fs;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use crate::failure::{Failure, Result};

/// Prints a line on stdout. Unlike `println!`, it survives a reader that has left.
macro_rules! say {
    ($($format:tt)*) => {
        $crate::output::line(std::io::stdout(), format_args!($($format)*))
    };
}

/// Prints a line on stderr.
macro_rules! note {
    ($($format:tt)*) => {
        $crate::output::line(std::io::stderr(), format_args!($($format)*))
    };
}

pub fn line(mut stream: impl Write, text: std::fmt::Arguments<'_>) {
    progress("");
    let _ = writeln!(stream, "{text}");
}

/// Shows what is under way, on a terminal only, until the next output replaces it.
pub fn progress(text: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(io::stderr(), "\r\x1b[K{text:.78}");
    }
}

/// Reads a file of at most `limit` bytes, without reading on if it has more.
pub fn read_file(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > limit {
        return Err(format!(
            "it is larger than the limit of {}",
            bytes_in_words(limit)
        ));
    }
    Ok(bytes)
}

/// Replaces the file at `path` in one step, so that a failure leaves it as it was.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes).map_err(|error| cannot_write(path, &error))
}

/// Fails at once where [`write_file`] would fail after a long run.
pub fn expect_writable(path: &Path) -> Result<()> {
    let outcome = match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(found) if !found.is_file() => Ok(()),
        _ => sibling(path).map(drop),
    };
    outcome.map_err(|error| cannot_write(path, &error))
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    // The error's own text may name the temporary file.
    Failure::BadInput(format!("cannot write {}: {}", path.display(), error.kind()))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let existing = fs::metadata(path).ok();
    // A rename would put a plain file in the place of a pipe, a device or a link.
    if existing.as_ref().is_some_and(|found| !found.is_file()) {
        return fs::write(path, bytes);
    }
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let mut file = sibling(&target)?;
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(target).map(drop).map_err(|error| error.error)
}

/// A temporary file in the same folder as `path`, with the permissions of any new file.
fn sibling(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    tempfile::Builder::new().make_in(folder, |name| fs::File::create_new(name))
}

/// A size in the unit that suits it.
pub fn bytes_in_words(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1_u64 << shift) as f64),
        None => format!("{bytes} bytes"),
    }
}
