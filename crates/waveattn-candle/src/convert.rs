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
        DType::F8E4M3 => waveattn::DType::F8E4M3,
        _ => return Err(unreadable(name, dtype)),
    })
}

/// The same for a tensor of any type. The width of one of bytes says which blocks they are.
pub(crate) fn stored_dtype(name: &str, own: DType, layout: &Layout) -> Result<waveattn::DType> {
    use waveattn::DType::{Q4_0, Q8_0};
    let width = layout.dims().last().copied().unwrap_or(0);
    match (own, Q8_0.head_dim_of(width), Q4_0.head_dim_of(width)) {
        (DType::U8, Some(_), None) => Ok(Q8_0),
        (DType::U8, None, Some(_)) => Ok(Q4_0),
        (DType::U8, ..) => bail!(
            "{name} is u8 and {width} wide, but must be a multiple of just one of 34 (q8_0) and 18 (q4_0)"
        ),
        _ => dtype(name, own),
    }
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
pub(crate) const STORED: &[DType] = &[
    DType::F16,
    DType::BF16,
    DType::F32,
    DType::F8E4M3,
    DType::U8,
];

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
