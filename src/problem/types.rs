//! Checks that the tensors' types fit each other.

use super::bind::stride_from_end;
use crate::kernels::args::Table;
use crate::{DType, Error, Inputs, Layout, Result};

pub(crate) fn expect_dtype(name: &'static str, layout: &Layout, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&layout.dtype()) {
        return Ok(());
    }
    let mut names: Vec<String> = allowed.iter().map(DType::to_string).collect();
    names.dedup();
    Err(Error::dtype(
        name,
        layout.dtype(),
        format!("must be {}", names.join(" or ")),
    ))
}

pub(super) fn check_types(inputs: &Inputs<Layout>) -> Result<()> {
    let dtype = inputs.q.dtype();
    for (name, layout) in inputs.slots() {
        let Some(layout) = layout else { continue };
        match name {
            "q" => expect_dtype(name, layout, &[DType::F16, DType::Bf16, DType::F32])?,
            "k" | "v" => check_stored_type(name, layout.dtype(), inputs)?,
            "mask" => expect_dtype(name, layout, &[DType::Bool, DType::F32, dtype])?,
            "block_mask" | "tail_mask" => expect_dtype(name, layout, &[DType::Bool])?,
            "alibi_slopes" | "sinks" => expect_dtype(name, layout, &[DType::F32, dtype])?,
            "k_scale" | "v_scale" => expect_dtype(name, layout, &[DType::F32])?,
            _ => expect_dtype(name, layout, &[DType::I32])?,
        }
    }
    Ok(())
}

/// For `k`, and then for `v`.
fn check_stored_type(name: &'static str, own: DType, inputs: &Inputs<Layout>) -> Result<()> {
    let (q, k) = (inputs.q.dtype(), inputs.k.dtype());
    let (other_name, other) = if name == "k" {
        ("v", &inputs.v)
    } else {
        ("k", &inputs.k)
    };
    let rule = match own {
        DType::U8 => "its type must say which blocks those bytes are: q8_0 or q4_0".into(),
        _ if own.is_quantised() => return Ok(()),
        _ if own != q && !(q == DType::F32 && matches!(own, DType::F16 | DType::Bf16)) => {
            format!("q is {q}")
        }
        _ if own != q && other.dtype() == DType::F32 => format!("q is {q}, and so is {other_name}"),
        _ if own != k && own != q && k != q && !k.is_quantised() => format!("k is {k}"),
        _ => return Ok(()),
    };
    Err(Error::dtype(name, own, rule))
}

/// The strides of the scale of a tensor that is `stored` so, with a row for each K/V head.
pub(crate) fn scale_table(
    name: &'static str,
    scale: Option<&Layout>,
    stored: DType,
    [batch, heads]: [usize; 2],
) -> Result<Table> {
    let Some(scale) = scale else {
        return Ok(Table::default());
    };
    if stored != DType::F8E4M3 {
        let rule = format!("{} is {stored}, and only fp8 has a scale", &name[..1]);
        return Err(Error::value(name, "given", rule));
    }
    let mut axes = scale.shape().iter().rev().zip([heads, batch]);
    if scale.shape().len() > 2 || axes.any(|(&own, full)| own != 1 && own != full) {
        let rule = format!("must broadcast to [{batch}, {heads}]: [batch, K/V heads]");
        return Err(Error::shape(name, scale.shape(), rule));
    }
    let [row, column] = [1, 2].map(|n| stride_from_end(scale, n));
    Ok(Table {
        address: 0,
        row,
        column,
    })
}
