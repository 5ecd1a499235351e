//! Checks the lengths, offsets and page numbers of a call whose tensors the host can read.

use ndarray::ArrayViewD;

use super::masks::reaches;
use super::{Problem, Visibility};
use crate::tensor::BoolByte;
use crate::{DType, Error, Inputs, Result, Tensor};

pub(crate) fn check_indices(problem: &Problem, inputs: &Inputs<Tensor<'_>>) -> Result<()> {
    let (args, all) = (&problem.args, &problem.args.sequences);
    let query_offsets = view("cu_seqlens_q", &inputs.cu_seqlens_q)?;
    if let Some(offsets) = &query_offsets {
        check_offsets("cu_seqlens_q", offsets, "q", all.len_q)?;
    }
    let key_offsets = view("cu_seqlens_k", &inputs.cu_seqlens_k)?;
    if let Some(offsets) = &key_offsets {
        check_offsets("cu_seqlens_k", offsets, "k", all.len_k)?;
    }
    let q_lens = view("q_lens", &inputs.q_lens)?;
    let kv_lens = view("kv_lens", &inputs.kv_lens)?;
    let kv_starts = view("kv_starts", &inputs.kv_starts)?;
    let block_table = view("block_table", &inputs.block_table)?;
    let tables = [&query_offsets, &key_offsets, &q_lens, &kv_lens, &kv_starts];
    if tables.iter().all(|table| table.is_none()) {
        return Ok(());
    }
    for b in 0..all.batch as usize {
        let count = |offsets: &ArrayViewD<'_, i32>| offsets[[b + 1]] - offsets[[b]];
        let stored_queries = query_offsets.as_ref().map_or(all.len_q, count);
        let stored_keys = key_offsets.as_ref().map_or(all.len_k, count);
        let entry = |name, table: &Option<ArrayViewD<'_, i32>>, room, what| {
            let entry = table.as_ref().map(|table| table[[b]]);
            if let Some(entry) = entry.filter(|entry| !(0..=room).contains(entry)) {
                let rule =
                    format!("must be from 0 to {room}, the {what} that the sequence has room for");
                return Err(Error::value(format!("{name}[{b}]"), entry, rule));
            }
            Ok(entry)
        };
        let queries = entry("q_lens", &q_lens, stored_queries, "queries")?;
        let keys = entry("kv_lens", &kv_lens, stored_keys, "keys")?;
        let sequence = Visibility {
            args,
            queries: queries.unwrap_or(stored_queries) as usize,
            keys: keys.unwrap_or(stored_keys) as usize,
            start: entry("kv_starts", &kv_starts, stored_keys, "keys")?.unwrap_or(0) as usize,
        };
        for reach in reaches(&problem.layouts, args) {
            reach.expect(0, sequence.queries, || format!("sequence {b}"))?;
            reach.expect(1, sequence.keys, || format!("sequence {b}"))?;
        }
        if let Some(block_table) = &block_table {
            check_pages(inputs, block_table, b, &sequence)?;
        }
    }
    Ok(())
}

/// Only the slots that hold a key that some query sees need name a page.
fn check_pages(
    inputs: &Inputs<Tensor<'_>>,
    block_table: &ArrayViewD<'_, i32>,
    b: usize,
    sequence: &Visibility<'_>,
) -> Result<()> {
    let (all, seen) = (&sequence.args.sequences, sequence.seen_by_any());
    let page_size = all.page_size as usize;
    for slot in seen.start / page_size..seen.end.div_ceil(page_size) {
        let page = block_table[[b, slot]];
        if (0..all.pages).contains(&page) {
            continue;
        }
        for key in seen.start.max(slot * page_size)..seen.end.min((slot + 1) * page_size) {
            for head in 0..sequence.args.heads_q as usize {
                if key_masks_keep(inputs, sequence, [b, head, key])? {
                    let rule = format!("k has {} pages, numbered from 0", all.pages);
                    return Err(Error::value(
                        format!("block_table[{b}][{slot}]"),
                        page,
                        rule,
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Whether the boolean masks that are the same for all queries keep a key for a head.
fn key_masks_keep(
    inputs: &Inputs<Tensor<'_>>,
    sequence: &Visibility<'_>,
    [b, head, key]: [usize; 3],
) -> Result<bool> {
    let args = sequence.args;
    let [blocks, tail] = &args.masks.patterns;
    let in_tail = (key + sequence.queries).checked_sub(sequence.keys);
    let block = key.checked_div(blocks.keys.value as usize);
    let masks = [
        (&inputs.mask, &args.mask, head, Some(key)),
        (&inputs.block_mask, &blocks.entries, head, block),
        (&inputs.tail_mask, &tail.entries, b, in_tail),
    ];
    for (mask, rows, matrix, column) in masks {
        let (Some(mask), 0, Some(column)) = (mask, rows.token, column) else {
            continue;
        };
        if mask.layout().dtype() == DType::Bool {
            let entries = mask.to_view::<BoolByte>("mask")?;
            let index = &[b, matrix, 0, column][4 - entries.ndim()..];
            let index = std::iter::zip(index, entries.shape()).map(|(at, extent)| at % extent);
            if entries[&Vec::from_iter(index)[..]].0 == 0 {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn view<'a>(name: &'static str, t: &Option<Tensor<'a>>) -> Result<Option<ArrayViewD<'a, i32>>> {
    t.as_ref().map(|tensor| tensor.to_view(name)).transpose()
}

pub(crate) fn check_offsets(
    name: &str,
    offsets: &ArrayViewD<'_, i32>,
    tensor: &str,
    rows: i32,
) -> Result<()> {
    let mut previous = 0;
    for (i, &offset) in offsets.iter().enumerate() {
        let rule = if i == 0 && offset != 0 {
            "the first offset must be 0".into()
        } else if offset < previous {
            format!("must not be less than the offset before it, {previous}")
        } else if offset > rows {
            format!("must not exceed {rows}, the number of {tensor}'s rows")
        } else {
            previous = offset;
            continue;
        };
        return Err(Error::value(format!("{name}[{i}]"), offset, rule));
    }
    Ok(())
}
