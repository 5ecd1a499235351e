//! Reads safetensors files, with messages that say what is wrong with one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};
use waveattn::half::{bf16, f16};
use waveattn::ndarray::ArrayD;
use waveattn::{DType, Layout};

use super::AxisOrder;
use crate::case::Array;
use crate::system::failure::Failure;
use crate::system::limits;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Bytes are read as the first type that is listed for them.
const TYPES: [(Dtype, DType); 9] = [
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::Bf16),
    (Dtype::F32, DType::F32),
    (Dtype::I32, DType::I32),
    (Dtype::BOOL, DType::Bool),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::U8, DType::U8),
    (Dtype::U8, DType::Q8_0),
    (Dtype::U8, DType::Q4_0),
];

/// Reads the header first, so that a damaged or oversized file is refused before its data is read.
pub fn load(path: &Path) -> Result<Vec<u8>, Failure> {
    let bad = |why| Failure::BadInput(format!("{}: {why}", path.display()));
    let (file, mut bytes, header) = load_header(path).map_err(bad)?;
    let as_read = |(name, stored): (String, &TensorInfo)| {
        let bytes = (stored.data_offsets.1 - stored.data_offsets.0) as f64;
        match name.starts_with("expected_") {
            true => bytes * 64.0 / stored.dtype.bitsize() as f64,
            false => bytes,
        }
    };
    let arrays: f64 = header.tensors().into_iter().map(as_read).sum();
    let length = (bytes.len() as u64).saturating_add(header.data_len() as u64);
    limits::expect_room(
        format!("{}: reading it", path.display()),
        length as f64 + arrays,
    )?;
    bytes.reserve_exact(header.data_len());
    read_to(&file, &mut bytes, length).map_err(bad)?;
    Ok(bytes)
}

fn load_header(path: &Path) -> Result<(File, Vec<u8>, Metadata), String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let stored = (file.metadata().ok()).and_then(|found| found.is_file().then_some(found.len()));
    let mut bytes = Vec::new();
    read_to(&file, &mut bytes, 8)?;
    let header_end = 8 + header_length(&bytes)?;
    read_to(&file, &mut bytes, header_end)?;
    let header: Metadata = serde_json::from_slice(&bytes[8..])
        .map_err(|error| format!("its safetensors header is damaged: {error}"))?;
    let length = header_end.saturating_add(header.data_len() as u64);
    expect_length(stored.unwrap_or(length), length)?;
    Ok((file, bytes, header))
}

fn read_to(file: &File, bytes: &mut Vec<u8>, length: u64) -> Result<(), String> {
    let read = file.take(length - bytes.len() as u64).read_to_end(bytes);
    read.map_err(|error| error.to_string())?;
    expect_length(bytes.len() as u64, length)
}

fn expect_length(found: u64, needed: u64) -> Result<(), String> {
    match found.cmp(&needed) {
        std::cmp::Ordering::Equal => Ok(()),
        _ if found == 0 => Err("it is empty".into()),
        std::cmp::Ordering::Less => Err(format!(
            "it is cut short: it has {found} bytes, but needs at least {needed}"
        )),
        std::cmp::Ordering::Greater => Err(format!(
            "it has {found} bytes, but its header accounts for only {needed}"
        )),
    }
}

fn header_length(start: &[u8]) -> Result<u64, String> {
    let length = u64::from_le_bytes(start.try_into().expect("eight bytes were read"));
    let what = match start {
        _ if length <= MAX_HEADER_BYTES => return Ok(length),
        [b'P', b'K', ..] => "a zip archive, as torch.save and numpy.savez write",
        [0x93, b'N', b'U', b'M', ..] => "a NumPy .npy file",
        [0x1f, 0x8b, ..] => "gzip data",
        b"version " => "a Git LFS pointer",
        _ => return Err("it is not a safetensors file".into()),
    };
    Err(format!("it is {what}, not a safetensors file"))
}

/// A file's tensors and metadata, by name.
pub type Contents<'a> = (BTreeMap<String, TensorView<'a>>, BTreeMap<String, String>);

pub fn open(bytes: &[u8]) -> Result<Contents<'_>, String> {
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(|error| error.to_string())?;
    let tensors = SafeTensors::deserialize(bytes).map_err(|error| error.to_string())?;
    let metadata = header.metadata().clone().unwrap_or_default();
    Ok((
        tensors.tensors().into_iter().collect(),
        metadata.into_iter().collect(),
    ))
}

/// An input in the library's types and order. 64-bit integers are narrowed.
pub fn input(name: &str, stored: &TensorView<'_>, order: AxisOrder) -> Result<Array, String> {
    let is_table = matches!(
        name,
        "q_lens" | "kv_lens" | "kv_starts" | "cu_seqlens_q" | "cu_seqlens_k" | "block_table"
    );
    let shape = addressable_shape(name, stored)?;
    if is_table && stored.dtype() == Dtype::I64 {
        let mut array = Array::zeros(DType::I32, shape);
        for (n, bytes) in stored.data().as_chunks().0.iter().enumerate() {
            let value = i64::from_le_bytes(*bytes);
            // A table's unused slots may hold anything. `set` saturates, so a used one stays wrong.
            if name != "block_table" && i32::try_from(value).is_err() {
                return Err(format!(
                    "{name}[{n}] is {value}, but must be from 0 to {}",
                    i32::MAX
                ));
            }
            array.set(n, value as f64);
        }
        return Ok(array);
    }
    let is_allowed =
        matches!(name, "k" | "v") || !matches!(stored.dtype(), Dtype::U8 | Dtype::F8_E4M3);
    let known = TYPES.iter().find(|(theirs, _)| *theirs == stored.dtype());
    let Some(&(_, dtype)) = known.filter(|_| is_allowed) else {
        let allowed = match name {
            _ if is_table => "i32 or i64",
            "q" => "f16, bf16 or f32",
            "k" | "v" => "f16, bf16, f32, f8_e4m3, or u8 that holds q8_0 or q4_0 blocks",
            "k_scale" | "v_scale" => "f32",
            "block_mask" | "tail_mask" => "bool",
            "mask" => "bool, f32 or q's type",
            _ => "f32 or q's type",
        };
        return Err(wrong_type(name, stored, allowed));
    };
    let has_heads = matches!(name, "q" | "k" | "v");
    let order = if has_heads { order } else { AxisOrder::Bshd };
    let mut array = order.convert(dtype, shape, stored.data());
    if dtype == DType::Bool {
        (array.bytes_mut().iter_mut()).for_each(|byte| *byte = u8::from(*byte != 0));
    }
    Ok(array)
}

/// `k` or `v` in the type that `flag` gives it, which only bytes need.
pub fn retype(
    [name, flag]: [&str; 2],
    array: Array,
    asked: Option<DType>,
) -> Result<Array, String> {
    match (array.dtype(), asked) {
        (DType::U8, Some(asked)) if asked.is_quantised() => Ok(array.retyped(asked)),
        (DType::U8, None) => Err(format!(
            "{name} is u8, so --{flag} must say what its bytes are: q8_0, q4_0 or fp8"
        )),
        (own, Some(asked)) if own != asked => Err(format!(
            "{name} is {own}, but --{flag} is {asked}: it names what a u8 tensor holds, and converts nothing"
        )),
        _ => Ok(array),
    }
}

/// Expected values, of any floating-point type.
pub fn floats(name: &str, stored: &TensorView<'_>) -> Result<ArrayD<f64>, String> {
    fn decode<const N: usize, T: Into<f64>>(data: &[u8], read: fn([u8; N]) -> T) -> Vec<f64> {
        (data.as_chunks().0.iter().map(|&bytes| read(bytes).into())).collect()
    }
    let values = match stored.dtype() {
        Dtype::F16 => decode(stored.data(), f16::from_le_bytes),
        Dtype::BF16 => decode(stored.data(), bf16::from_le_bytes),
        Dtype::F32 => decode(stored.data(), f32::from_le_bytes),
        Dtype::F64 => decode(stored.data(), f64::from_le_bytes),
        _ => return Err(wrong_type(name, stored, "f16, bf16, f32 or f64")),
    };
    ArrayD::from_shape_vec(addressable_shape(name, stored)?, values).map_err(|e| e.to_string())
}

/// An empty tensor can claim any extents on its other axes.
fn addressable_shape<'a>(name: &str, stored: &'a TensorView<'_>) -> Result<&'a [usize], String> {
    let shape = stored.shape();
    (Layout::contiguous(DType::F32, shape).map(|_| shape))
        .map_err(|_| format!("{name} has shape {shape:?}, which overflows the address space"))
}

fn wrong_type(name: &str, stored: &TensorView<'_>, allowed: &str) -> String {
    let found = stored.dtype().to_string().to_lowercase();
    format!("{name} is {found}, but must be {allowed}")
}

pub fn store(array: &Array) -> TensorView<'_> {
    let pair = TYPES.iter().find(|(_, ours)| *ours == array.dtype());
    let dtype = pair.expect("every type is listed").0;
    TensorView::new(dtype, array.shape().to_vec(), array.bytes()).expect("the sizes are equal")
}
