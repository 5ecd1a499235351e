//! Puts junk wherever a call may hold anything. It works that out from the meaning of a call, and
//! shares no code with the library.

use std::ops::Range;

use waveattn::DType;

use crate::case::recipe::WILD;
use crate::case::{Array, Case, Settings};

/// A maximum passes over NaN, but not over infinity.
const JUNK: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

/// Spoils the keys, values and table slots that no query sees, and the queries of no sequence.
pub fn poison_unseen(case: &mut Case) {
    let (rows, slots) = seen_rows_and_slots(case);
    let v_in_k = case.staging.as_ref().is_some_and(|s| s.v_in_k);
    for (name, owner) in [("k", "k"), ("v", if v_in_k { "k" } else { "v" })] {
        let strides = case.placement(owner, case.tensors[owner].shape()).strides;
        poison_rows(case.tensor_mut(name), &strides, &rows);
    }
    if let Some(table) = case.tensors.get_mut("block_table") {
        for slot in (0..slots.len()).filter(|&slot| !slots[slot]) {
            table.set(slot, WILD[slot % WILD.len()].into());
        }
    }
    let q = case.tensors["q"].shape().to_vec();
    let (heads, mut rows) = (q[q.len() - 2], vec![false; case.rows()]);
    for tokens in (0..batch(case)).map(|b| queries(case, b)) {
        rows[tokens.start * heads..tokens.end * heads].fill(true);
    }
    let strides = case.placement("q", &q).strides;
    poison_rows(case.tensor_mut("q"), &strides, &rows);
}

fn entry(case: &Case, table: &str, n: usize) -> Option<usize> {
    case.tensors.get(table).map(|table| table.get(n) as usize)
}

fn batch(case: &Case) -> usize {
    let offsets = case.tensors.get("cu_seqlens_q");
    offsets.map_or(case.tensors["q"].shape()[0], |offsets| offsets.len() - 1)
}

/// A sequence's valid tokens among all those of `tensor`, as `offsets` and `lengths` give them.
fn tokens(case: &Case, [tensor, offsets, lengths]: [&str; 3], b: usize) -> Range<usize> {
    let stored = case.tensors[tensor].shape()[1];
    let [first, end] = [b, b + 1].map(|b| entry(case, offsets, b).unwrap_or(b * stored));
    first..entry(case, lengths, b).map_or(end, |length| first + length)
}

fn queries(case: &Case, b: usize) -> Range<usize> {
    tokens(case, ["q", "cu_seqlens_q", "q_lens"], b)
}

/// For each stored key of each K/V head, and for each slot of the block table, whether it is seen.
fn seen_rows_and_slots(case: &Case) -> (Vec<bool>, Vec<bool>) {
    let (q, k) = (case.tensors["q"].shape(), case.tensors["k"].shape());
    let (page_size, heads) = (k[k.len() - 3], k[k.len() - 2]);
    let group = q[q.len() - 2] / heads.max(1);
    let table = case.tensors.get("block_table");

    let mut rows = vec![false; k[..k.len() - 1].iter().product()];
    let mut slots = vec![false; table.map_or(0, Array::len)];
    for b in 0..batch(case) {
        let keys = tokens(case, ["k", "cu_seqlens_k", "kv_lens"], b);
        let (len_q, start) = (
            queries(case, b).len(),
            entry(case, "kv_starts", b).unwrap_or(0),
        );
        for key in band(&case.settings, [len_q, keys.len()], start) {
            let in_tail = (key + len_q).checked_sub(keys.len());
            for head in (0..heads * group).filter(|&h| !masks_hide(case, [b, h, key], in_tail)) {
                let row = table.map_or(keys.start + key, |table| {
                    let slot = b * table.shape()[1] + key / page_size;
                    slots[slot] = true;
                    table.get(slot) as usize * page_size + key % page_size
                });
                rows[row * heads + head / group] = true;
            }
        }
    }
    (rows, slots)
}

/// The keys from `start` on that are in the window and the chunk of any of a sequence's queries.
fn band(settings: &Settings, [len_q, len_k]: [usize; 2], start: usize) -> Range<usize> {
    let (queries, keys, start) = (len_q as i128, len_k as i128, start as i128);
    let first = settings.query_offset.map_or(keys - queries, i128::from);
    let last = first + queries - 1;
    let right = match settings.causal {
        Some(true) => Some(0),
        _ => settings.window_right,
    };
    let mut begin = (settings.window_left).map_or(0, |left| first - i128::from(left));
    let mut end = right.map_or(keys, |right| last + 1 + i128::from(right));
    if let Some(size) = settings.chunk.map(i128::from) {
        begin = begin.max(start + (first - start).div_euclid(size) * size);
        end = end.min(start + ((last - start).div_euclid(size) + 1) * size);
    }
    let [begin, end] = [begin.max(start), end].map(|key| key.clamp(0, keys) as usize);
    if len_q == 0 { 0..0 } else { begin..end }
}

/// Whether a boolean mask with one row for all queries hides the key.
fn masks_hide(case: &Case, [sequence, head, key]: [usize; 3], in_tail: Option<usize>) -> bool {
    let hides = |name, [outer, inner, column]: [usize; 3]| {
        case.tensors.get(name).is_some_and(|mask: &Array| {
            let mut extents = mask.shape().iter().rev().copied();
            let [keys, queries, heads, batch] =
                std::array::from_fn(|_| extents.next().unwrap_or(1));
            let entry = (outer % batch * heads + inner % heads) * keys + column % keys;
            mask.dtype() == DType::Bool && queries == 1 && mask.get(entry) == 0.0
        })
    };
    let block = (case.settings.mask_block).map(|[_, keys]| (key as u64 / keys) as usize);
    hides("mask", [sequence, head, key])
        || block.is_some_and(|block| hides("block_mask", [sequence, head, block]))
        || in_tail.is_some_and(|t| hides("tail_mask", [0, sequence, t]))
}

/// Rows that a stride of zero lays on each other are seen if any of them is.
fn poison_rows(array: &mut Array, strides: &[isize], seen: &[bool]) {
    let shape = array.shape().to_vec();
    let (_, axes) = shape.split_last().expect("a tensor has axes");
    let first_twin = |row: usize| {
        let (mut twin, mut step) = (row, 1);
        for (&extent, &stride) in axes.iter().zip(strides).rev() {
            twin -= usize::from(stride == 0) * (row / step % extent * step);
            step *= extent;
        }
        twin
    };
    let mut in_use = vec![false; seen.len()];
    (0..seen.len()).for_each(|row| in_use[first_twin(row)] |= seen[row]);
    for row in (0..seen.len()).filter(|&row| !in_use[first_twin(row)]) {
        array.spoil_row(row, JUNK[first_twin(row) % JUNK.len()]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::recipe::{Keys, Recipe};

    fn poisoned(recipe: Recipe, change: impl FnOnce(Case) -> Case) -> Case {
        let mut case = change(recipe.build(&mut fastrand::Rng::with_seed(0)));
        poison_unseen(&mut case);
        case
    }

    fn spoiled(case: &Case, name: &str) -> Vec<usize> {
        let array = &case.tensors[name];
        (0..array.len())
            .filter(|&n| !array.get(n).is_finite())
            .collect()
    }

    #[test]
    fn both_ends_of_a_window_and_their_slots_are_spoiled() {
        let recipe = Recipe::new(DType::F16, 1, 2, 9).settings(Settings {
            query_offset: Some(4),
            window_left: Some(1),
            ..Settings::causal()
        });
        let dense = poisoned(recipe.clone(), |case| case);
        assert_eq!(spoiled(&dense, "v"), [0, 1, 2, 6, 7, 8]);

        let keys = Keys::Paged(2);
        let paged = poisoned(Recipe { keys, ..recipe }, |case| case);
        let (k, table) = (&paged.tensors["k"], &paged.tensors["block_table"]);
        assert_eq!(spoiled(&paged, "k").len(), k.len() - 3);
        let is_page = |&slot: &usize| (0.0..k.shape()[0] as f64).contains(&table.get(slot));
        assert_eq!(Vec::from_iter((0..table.len()).filter(is_page)), [1, 2]);
    }

    #[test]
    fn every_value_of_a_quantised_key_is_spoiled() {
        for dtype in [DType::F8E4M3, DType::Q8_0, DType::Q4_0] {
            let recipe = Recipe::new(DType::F16, 64, 1, 4).stored_as([dtype; 2]);
            let case = poisoned(recipe, |case| case.with("kv_lens", Array::counts(&[1])));
            let finite =
                |row| (case.tensors["v"].row(row).iter().filter(|x| x.is_finite())).count();
            assert_eq!([0, 1, 2, 3].map(finite), [64, 0, 0, 0], "{dtype}");
        }
    }

    #[test]
    fn a_key_is_spoiled_only_if_the_mask_hides_it_from_all_its_heads() {
        let mask = Array::from_fn(DType::Bool, &[2, 1, 3], |n| [0., 0., 1., 0., 1., 0.][n]);
        let recipe = Recipe::new(DType::F16, 1, 2, 3).heads(2, 1);
        let case = poisoned(recipe, |case| case.with("mask", mask));
        assert_eq!(spoiled(&case, "v"), [0]);
    }

    #[test]
    fn the_rows_after_a_packed_batch_are_spoiled() {
        let recipe = Recipe {
            packed_q: true,
            keys: Keys::Packed(0),
            spare_rows: 2,
            ..Recipe::new(DType::F16, 1, 1, 3)
        };
        let case = poisoned(recipe, |case| case);
        assert_eq!([spoiled(&case, "q"), spoiled(&case, "k")], [[1, 2], [3, 4]]);
    }
}
