//! Checks that the tensors' shapes fit each other.

use super::bind::stride_from_end;
use super::types::check_types;
use super::{rows, scale_table, table};
use crate::kernels::args::{AttentionArgs, Divisor, MAX_LENGTH, Masks, Sequences, Table};
use crate::kernels::dtype::BLOCK_VALUES;
use crate::{Error, Inputs, Layout, Result};

/// The sizes, strides and types of a call whose tensors fit each other.
pub(super) fn describe(inputs: &Inputs<Layout>) -> Result<AttentionArgs> {
    check_combination(inputs)?;
    check_types(inputs)?;
    let [heads_q, heads_kv, head_dim, head_dim_v] = head_sizes(inputs)?;
    let sequences = sequences(inputs)?;
    let (batch, heads) = (sequences.batch as usize, heads_q as usize);
    let vectors = [
        ("q_lens", &inputs.q_lens, batch, "one per sequence"),
        ("kv_lens", &inputs.kv_lens, batch, "one per sequence"),
        ("kv_starts", &inputs.kv_starts, batch, "one per sequence"),
        ("sinks", &inputs.sinks, heads, "one per query head"),
    ];
    for (name, vector, length, meaning) in vectors {
        if let Some(vector) = vector {
            expect_shape(name, vector, &[length], meaning)?;
        }
    }
    let slopes = (inputs.alibi_slopes.as_ref()).map(|slopes| alibi_slopes(slopes, batch, heads));
    let dtype = |layout: &Option<Layout>| layout.as_ref().unwrap_or(&inputs.q).dtype();
    let scale = |name, scale: &Option<Layout>, of: &Layout| {
        scale_table(name, scale.as_ref(), of.dtype(), [batch, heads_kv as usize])
    };
    Ok(AttentionArgs {
        k_scale: scale("k_scale", &inputs.k_scale, &inputs.k)?,
        v_scale: scale("v_scale", &inputs.v_scale, &inputs.v)?,
        k_dtype: inputs.k.dtype(),
        v_dtype: inputs.v.dtype(),
        q: rows(&inputs.q, 0),
        k: rows(&inputs.k, 0),
        v: rows(&inputs.v, 0),
        alibi_slopes: slopes.transpose()?.unwrap_or_default(),
        sinks: optional_table(&inputs.sinks),
        sequences,
        heads_q,
        heads_kv,
        head_dim,
        head_dim_v,
        dtype: inputs.q.dtype(),
        mask_dtype: dtype(&inputs.mask),
        alibi_dtype: dtype(&inputs.alibi_slopes),
        sinks_dtype: dtype(&inputs.sinks),
        page_size: Divisor::new(sequences.page_size as u64),
        masks: Masks {
            q_lens: optional_table(&inputs.q_lens),
            kv_starts: optional_table(&inputs.kv_starts),
            ..Masks::default()
        },
        ..AttentionArgs::default()
    })
}

pub(crate) fn expect_shape(
    name: &'static str,
    layout: &Layout,
    shape: &[usize],
    meaning: &str,
) -> Result<()> {
    if layout.shape() == shape {
        return Ok(());
    }
    Err(Error::shape(
        name,
        layout.shape(),
        format!("must be {shape:?}: {meaning}"),
    ))
}

fn check_combination(inputs: &Inputs<Layout>) -> Result<()> {
    let rule = match inputs.block_table {
        Some(_) if inputs.kv_lens.is_none() => "it needs kv_lens too",
        Some(_) if inputs.cu_seqlens_k.is_some() => "it cannot be combined with cu_seqlens_k",
        _ => return Ok(()),
    };
    Err(Error::value("block_table", "given", rule))
}

/// Returns `[Hq, Hkv, D, Dv]`.
fn head_sizes(inputs: &Inputs<Layout>) -> Result<[i32; 4]> {
    let Inputs { q, k, v, .. } = inputs;
    let q_axes = row_axes(
        inputs.cu_seqlens_q.is_some().then_some("cu_seqlens_q"),
        false,
    );
    let k_axes = row_axes(
        inputs.cu_seqlens_k.is_some().then_some("cu_seqlens_k"),
        inputs.block_table.is_some(),
    );
    let [heads_q, head_dim] = heads_and_size("q", q, &q_axes)?;
    let [heads_kv, head_dim_k] = heads_and_size("k", k, &k_axes)?;
    let [_, head_dim_v] = heads_and_size("v", v, &k_axes)?;
    if head_dim_k != head_dim {
        let rule = format!("its head size {head_dim_k} must equal q's, {head_dim}");
        return Err(Error::shape("k", k.shape(), rule));
    }
    let leading = ..k.shape().len() - 1;
    if v.shape()[leading] != k.shape()[leading] {
        let rule = format!("must match k's {:?} on every axis but the last", k.shape());
        return Err(Error::shape("v", v.shape(), rule));
    }
    if heads_kv == 0 || heads_q % heads_kv != 0 {
        let rule = format!("its {heads_kv} heads must divide q's {heads_q} heads");
        return Err(Error::shape("k", k.shape(), rule));
    }
    Ok([heads_q, heads_kv, head_dim, head_dim_v])
}

/// The rank that `q`, or `k` and `v`, must have, and the axes in words.
fn row_axes(packed_by: Option<&str>, paged: bool) -> (usize, String) {
    match packed_by {
        Some(offsets) => (
            3,
            format!("[tokens, heads, head size], since {offsets} is given"),
        ),
        None if paged => (4, "[pages, page size, heads, head size]".into()),
        None => (4, "[batch, length, heads, head size]".into()),
    }
}

fn heads_and_size(name: &'static str, layout: &Layout, axes: &(usize, String)) -> Result<[i32; 2]> {
    let (shape, (rank, axes)) = (layout.shape(), axes);
    if shape.len() != *rank {
        return Err(Error::shape(
            name,
            shape,
            format!("must have {rank} axes: {axes}"),
        ));
    }
    if shape.iter().any(|&extent| extent > MAX_LENGTH as usize) {
        return Err(Error::shape(
            name,
            shape,
            format!("no axis may exceed {MAX_LENGTH}"),
        ));
    }
    if shape[rank - 1] == 0 {
        return Err(Error::shape(
            name,
            shape,
            "its head size must be at least 1",
        ));
    }
    let dtype = layout.dtype();
    let size = dtype.head_dim_of(shape[rank - 1]).ok_or_else(|| {
        let bytes = dtype.stored_width(BLOCK_VALUES).unwrap_or_default();
        let rule = format!("its last axis must be whole {dtype} blocks of {bytes} bytes");
        Error::shape(name, shape, rule)
    })?;
    Ok([shape[rank - 2] as i32, size as i32])
}

fn sequences(inputs: &Inputs<Layout>) -> Result<Sequences> {
    let (q, k) = (inputs.q.shape(), inputs.k.shape());
    let (batch, len_q) = match &inputs.cu_seqlens_q {
        Some(offsets) => (packed_batch("cu_seqlens_q", offsets)?, q[0]),
        None => (q[0], q[1]),
    };
    let (mut pages, mut page_size) = (0, 0);
    let len_k = if let Some(offsets) = &inputs.cu_seqlens_k {
        expect_shape(
            "cu_seqlens_k",
            offsets,
            &[batch + 1],
            "one more than there are sequences",
        )?;
        k[0]
    } else if let Some(block_table) = &inputs.block_table {
        (pages, page_size) = (k[0], k[1]);
        let capacity = paged_capacity("k", block_table, batch, k)?;
        if pages == 0 { 0 } else { capacity }
    } else if k[0] != batch {
        return Err(Error::shape(
            "k",
            k,
            format!("its batch {} must equal q's, {batch}", k[0]),
        ));
    } else {
        k[1]
    };
    Ok(Sequences {
        kv_lens: optional_table(&inputs.kv_lens),
        cu_seqlens_q: optional_table(&inputs.cu_seqlens_q),
        cu_seqlens_k: optional_table(&inputs.cu_seqlens_k),
        block_table: optional_table(&inputs.block_table),
        batch: batch as i32,
        len_q: len_q as i32,
        len_k: len_k as i32,
        pages: pages as i32,
        page_size: page_size as i32,
    })
}

pub(crate) fn packed_batch(name: &'static str, offsets: &Layout) -> Result<usize> {
    match *offsets.shape() {
        [count] if (1..=MAX_LENGTH as usize).contains(&count) => Ok(count - 1),
        _ => Err(Error::shape(name, offsets.shape(), "must be [batch + 1]")),
    }
}

pub(crate) fn paged_capacity(
    name: &'static str,
    block_table: &Layout,
    batch: usize,
    k: &[usize],
) -> Result<usize> {
    if k[1] == 0 {
        return Err(Error::shape(name, k, "its page size must be at least 1"));
    }
    let rule = match *block_table.shape() {
        [sequences, max_pages] if sequences == batch => match max_pages.checked_mul(k[1]) {
            Some(capacity) if capacity <= MAX_LENGTH as usize => return Ok(capacity),
            _ => format!(
                "with pages of {} a sequence could exceed {MAX_LENGTH} keys",
                k[1]
            ),
        },
        _ => format!("must be [{batch}, max_pages]: one row per sequence"),
    };
    Err(Error::shape("block_table", block_table.shape(), rule))
}

fn alibi_slopes(slopes: &Layout, batch: usize, heads: usize) -> Result<Table> {
    if slopes.shape() != [heads] && slopes.shape() != [batch, heads] {
        let rule = format!("must be [{heads}] or [{batch}, {heads}]: one per query head");
        return Err(Error::shape("alibi_slopes", slopes.shape(), rule));
    }
    let [row, column] = [1, 2].map(|n| stride_from_end(slopes, n));
    Ok(Table {
        address: 0,
        row,
        column,
    })
}

fn optional_table(layout: &Option<Layout>) -> Table {
    layout
        .as_ref()
        .map_or_else(Table::default, |layout| table(layout, 0))
}
