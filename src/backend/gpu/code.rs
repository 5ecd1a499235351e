//! Where the compiled kernels are kept.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::{DeviceId, Error, Result};

/// What the build compiled: the target, the kernel's name and an ELF file.
pub type CodeObject = (&'static str, &'static str, Code);

#[allow(dead_code, reason = "a build uses one of the two")]
pub enum Code {
    Embedded(&'static [u8]),
    /// In a file beside this program or shared library, which begins with `hash`. That is how the
    /// wheel's program and its Python module share one copy.
    Beside {
        file: &'static str,
        hash: u64,
        bytes: Range<u64>,
        /// Offsets and values, where those bytes are another target's and differ from this one's.
        changes: &'static [(usize, u8)],
    },
}

impl Code {
    pub fn read(&self, device: DeviceId) -> Result<Cow<'static, [u8]>> {
        static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(own_folder);
        let (file, hash, bytes, changes) = match self {
            Code::Embedded(code) => return Ok(Cow::Borrowed(code)),
            Code::Beside {
                file,
                hash,
                bytes,
                changes,
            } => (file, *hash, bytes, changes),
        };
        let unavailable = |reason| Error::Unavailable { device, reason };
        let lost = || unavailable(format!("/proc/self/maps does not show where {file} is"));
        let path = FOLDER.as_ref().ok_or_else(lost)?.join(file);
        read_part(&path, hash, bytes, changes)
            .map(Cow::Owned)
            .map_err(|why| {
                unavailable(format!(
                    "its kernels cannot be read from {path:?} ({why}); install waveattn again"
                ))
            })
    }
}

fn read_part(
    path: &Path,
    hash: u64,
    bytes: &Range<u64>,
    changes: &[(usize, u8)],
) -> io::Result<Vec<u8>> {
    let (mut file, mut first) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut first)?;
    if first != hash.to_le_bytes() {
        return Err(io::Error::other("they are of another build"));
    }
    let mut code = vec![0; (bytes.end - bytes.start) as usize];
    file.seek(SeekFrom::Start(bytes.start))?;
    file.read_exact(&mut code)?;
    for &(at, value) in changes {
        code[at] = value;
    }
    Ok(code)
}

/// The folder of the file that this function was mapped from. Unlike the loader's name for it, that
/// does not depend on the working directory or on `argv[0]`.
fn own_folder() -> Option<PathBuf> {
    let here = (own_folder as *const ()).addr();
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let folder = Path::new(&line[line.find('/')?..]).parent()?;
        (start?..end?).contains(&here).then(|| folder.into())
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_folder_is_this_programs() {
        let program = std::env::current_exe().unwrap();
        assert_eq!(own_folder().as_deref(), program.parent());
    }

    #[test]
    fn a_part_is_read_with_its_changes_unless_the_file_is_foreign_or_short() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"\x07\0\0\0\0\0\0\0firstsecond").unwrap();
        let changed = read_part(file.path(), 7, &(13..19), &[(0, b'b'), (2, b'y')]);
        assert_eq!(changed.unwrap(), b"beyond");
        assert!(read_part(file.path(), 8, &(13..19), &[]).is_err());
        assert!(read_part(file.path(), 7, &(13..20), &[]).is_err());
    }
}
