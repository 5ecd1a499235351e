//! Types and errors, from one library's terms into the other's.

use candle_core::{DType, Error, Layout, Result, bail};

/// The type that waveattn reads a tensor as. Indices are signed there, and valid ones are small
/// enough to have the same bits either way.
pub(crate) fn dtype(name: &str, dtype: DType) -> Result<waveattn::DType> {
    Ok(match dtype {
        DType::F16 => waveattn::DType::F16,
        DType::BF16 => waveattn::DType::Bf16,
        DType::F32 => waveattn::DType::F32,
        DType::I32 | DType::U32 => waveattn::DType::I32,
        _ => return Err(unreadable(name, dtype)),
    })
}

pub(crate) fn unreadable(name: &str, dtype: DType) -> Error {
    let dtype = dtype.as_str();
    Error::msg(format!("{name} is {dtype}, which waveattn cannot read"))
}

pub(crate) fn outside(name: &str, layout: &Layout, stored: usize) -> Error {
    Error::msg(format!(
        "{name} has {layout:?}, but its storage has {stored} elements"
    ))
}

pub(crate) const FLOATS: &[DType] = &[DType::F16, DType::BF16, DType::F32];

pub(crate) fn expect_dtype(name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if !allowed.contains(&dtype) {
        let names: Vec<&str> = allowed.iter().map(DType::as_str).collect();
        bail!(
            "{name} is {}, but must be {}",
            dtype.as_str(),
            names.join(" or ")
        );
    }
    Ok(())
}

/// waveattn's message, with the names that the arguments have in this crate's functions.
pub(crate) fn function_error(mut error: waveattn::Error) -> Error {
    if let waveattn::Error::Value { name, .. } = &mut error {
        if name == "scale" {
            *name = "softmax_scale".into();
        } else if let Some(index) = name.strip_prefix("kv_lens") {
            *name = format!("the step after seqlens_k{index}");
        }
    }
    Error::msg(error.to_string().replace("cu_seqlens", "seqlens"))
}
