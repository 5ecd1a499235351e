//! The two forms that a code object comes in: a plain ELF file, or an offload bundle of them.

use std::ops::Range;

use crate::fault::Error;

const ELF_MAGIC: &[u8] = b"\x7fELF";
const BUNDLE_MAGIC: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const COMPRESSED_BUNDLE_MAGIC: &[u8] = b"CCOB";

/// Reads a range of an image whose length may be unknown, as HIP is given only a pointer.
pub(crate) type Reader<'a> = dyn Fn(Range<usize>) -> Option<&'a [u8]> + 'a;

fn number(read: &Reader, offset: usize, bytes: usize) -> Option<usize> {
    let field = read(offset..offset.checked_add(bytes)?)?;
    Some(
        field
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | usize::from(byte)),
    )
}

/// The ELF files in an image that hold device code.
pub(crate) fn device_files<'a>(read: &Reader<'a>) -> Result<Vec<&'a [u8]>, Error> {
    let invalid = |why: &str| Error::InvalidObject(why.into());
    let files = match read(0..4) {
        Some(ELF_MAGIC) => elf_length(read)
            .and_then(|length| read(0..length))
            .map(|file| vec![file]),
        Some(COMPRESSED_BUNDLE_MAGIC) => {
            return Err(invalid("compressed offload bundles are not supported"));
        }
        Some(start)
            if BUNDLE_MAGIC.starts_with(start)
                && read(0..BUNDLE_MAGIC.len()) == Some(BUNDLE_MAGIC) =>
        {
            bundle_entries(read)
        }
        _ => return Err(invalid("it is neither an ELF file nor an offload bundle")),
    };
    files.ok_or_else(|| invalid("it is truncated"))
}

/// The end of the section headers or of the last section, whichever is later.
fn elf_length(read: &Reader) -> Option<usize> {
    const NO_BITS: usize = 8;
    let (table, entry_bytes, entries) = (
        number(read, 0x28, 8)?,
        number(read, 0x3a, 2)?,
        number(read, 0x3c, 2)?,
    );
    let mut length = table.checked_add(entry_bytes * entries)?;
    for header in (0..entries).map(|index| table + index * entry_bytes) {
        if number(read, header.checked_add(4)?, 4)? != NO_BITS {
            length = length.max(number(read, header + 0x18, 8)?.checked_add(number(
                read,
                header + 0x20,
                8,
            )?)?);
        }
    }
    Some(length)
}

fn bundle_entries<'a>(read: &Reader<'a>) -> Option<Vec<&'a [u8]>> {
    let mut files = Vec::new();
    let mut cursor = BUNDLE_MAGIC.len() + 8;
    for _ in 0..number(read, BUNDLE_MAGIC.len(), 8)? {
        let (offset, bytes) = (number(read, cursor, 8)?, number(read, cursor + 8, 8)?);
        let next = (cursor + 24).checked_add(number(read, cursor + 16, 8)?)?;
        if read(cursor + 24..next)?.starts_with(b"hip") {
            files.push(read(offset..offset.checked_add(bytes)?)?);
        }
        cursor = next;
    }
    Some(files)
}
