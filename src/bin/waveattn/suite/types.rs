//! Quantised keys and values, and `f32` queries beside narrower ones.

use std::fmt;

use fastrand::Rng;
use waveattn::DType::{self, Bf16, F8E4M3, F16, F32, Q4_0, Q8_0};
use waveattn::half::f16;

use super::features::{self, Change, LONG_ROWS};
use super::{Depth, Job, Scope, Spread};
use crate::case::recipe::{Keys, Recipe};
use crate::case::{Array, Case, RUN, STORED, Settings, Strides, file, run_bytes, samples};

const QUANTISED: [DType; 3] = [F8E4M3, Q8_0, Q4_0];

/// Each with its queries.
const SHAPES: [(&str, usize); 2] = [("prefill", 70), ("decode", 3)];

/// The types of a call's `q`, and of its `k` and `v`.
#[derive(Clone, Copy, PartialEq)]
pub struct Mix {
    pub q: DType,
    pub kv: [DType; 2],
}

impl Mix {
    /// Every mix that every device takes.
    pub fn all() -> Vec<Mix> {
        let mut all = Vec::new();
        for half in [F16, Bf16] {
            let stored = [F8E4M3, Q8_0, Q4_0, half];
            let pairs = stored.into_iter().flat_map(|k| stored.map(|v| [k, v]));
            for mix in pairs.flat_map(|kv| [half, F32].map(|q| Mix { q, kv })) {
                if mix.kv != [mix.q; 2] && !all.contains(&mix) {
                    all.push(mix);
                }
            }
        }
        all
    }

    /// A few that a GPU multiplies in `half`, which have each type on each side between them.
    pub fn main_ones(half: DType) -> Vec<Mix> {
        let mixes = [
            (half, [F8E4M3; 2]),
            (half, [Q8_0; 2]),
            (half, [Q4_0; 2]),
            (F32, [half, Q8_0]),
            (F32, [Q4_0, half]),
        ];
        let mixes = mixes.into_iter().filter(|_| half != F32);
        mixes.map(|(q, kv)| Mix { q, kv }).collect()
    }

    fn uniform(q: DType, stored: DType) -> Mix {
        Mix { q, kv: [stored; 2] }
    }

    /// A small call of two sequences, with four heads on two.
    fn recipe(self, len_q: usize) -> Recipe {
        let recipe = Recipe::new(self.q, 64, len_q.min(35), 77).stored_as(self.kv);
        recipe.batch(2).heads(4, 2)
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.q, self.kv[0], self.kv[1])
    }
}

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    // The emulator's quick run takes one case in so many. Each count is prime to its list's loops.
    let lists = [
        (11, mixes()),
        (13, changed(features::changes().chain(LAYOUTS))),
        (7, changed(HEAD_SIZES.into_iter())),
        (5, codes()),
        (
            11,
            edited(&SCALES, &[F16, Bf16, F32].map(|q| Mix::uniform(q, F8E4M3))),
        ),
        (
            7,
            edited(&QUERIES, &[F16, Bf16, Q8_0].map(|kv| Mix::uniform(F32, kv))),
        ),
        (
            11,
            edited(&SITUATIONS, &QUANTISED.map(|kv| Mix::uniform(F16, kv))),
        ),
        (23, long_rows()),
        (13, real_samples()),
    ];
    let mut jobs = Vec::new();
    for (rarity, list) in lists {
        jobs.extend(list.into_iter().enumerate().map(|(number, job)| {
            let [emulated, on_cpu] = match number % rarity {
                0 => [Depth::Quick, Depth::Quick],
                1 | 2 => [Depth::Standard, Depth::Quick],
                _ => [Depth::Full, Depth::Standard],
            };
            match scope.is_real_gpu() {
                true => job,
                false if scope.is_emulated() => job.spread(Spread::Defaults).starting_at(emulated),
                false => job.starting_at(on_cpu),
            }
        }));
    }
    jobs
}

fn mixes() -> Vec<Job> {
    let job = |mix: Mix, (shape, len_q)| {
        Job::new(format!("mix-{shape}-{mix}"), move |rng| {
            mix.recipe(len_q).build(rng)
        })
    };
    let jobs = |mix| SHAPES.map(|shape| job(mix, shape));
    Mix::all().into_iter().flat_map(jobs).collect()
}

const LAYOUTS: [(&str, Change); 4] = [
    ("heads-first", |r| {
        (r.heads_q, r.heads_kv, r.strides) = (4, 2, Strides::HeadsFirst)
    }),
    ("heads-first-pages", |r| {
        features::ragged(r, true, Keys::Paged(16));
        (r.heads_kv, r.strides) = (2, Strides::HeadsFirst);
    }),
    ("eight-heads-side-by-side", |r| {
        (r.heads_q, r.heads_kv, r.lengths) = (8, 8, vec![(r.lengths[0].0.min(20), 70)])
    }),
    ("v-in-k", |r| r.v_in_k = true),
];

const HEAD_SIZES: [(&str, Change); 11] = [
    ("d32", |r| sized(r, 32, 32)),
    ("d64", |r| sized(r, 64, 64)),
    ("d96", |r| sized(r, 96, 96)),
    ("d128", |r| sized(r, 128, 128)),
    ("d160", |r| sized(r, 160, 160)),
    ("d256", |r| sized(r, 256, 256)),
    ("d192-128", |r| sized(r, 192, 128)),
    ("d576-512", |r| sized(r, 576, 512)),
    ("d64-96", |r| sized(r, 64, 96)),
    // Blocks cannot have these, so they are fp8.
    ("d72", |r| sized(r, 72, 72)),
    ("d131-19", |r| sized(r, 131, 19)),
];

fn sized(recipe: &mut Recipe, head_dim: usize, head_dim_v: usize) {
    (recipe.head_dim, recipe.head_dim_v) = (head_dim, head_dim_v);
    (recipe.heads_kv, recipe.lengths) = (2, vec![(recipe.lengths[0].0.min(35), 77)]);
}

/// Each change in both shapes and three mixes: with K in each quantised type, and the rest in turn.
fn changed(changes: impl Iterator<Item = (&'static str, Change)>) -> Vec<Job> {
    let mut jobs = Vec::new();
    for (name, change) in changes {
        for (shape, len_q) in SHAPES {
            for k in QUANTISED {
                let turn = jobs.len();
                let q = [F16, Bf16, F16, Bf16, F32][turn % 5];
                let half = if q == F32 { [F16, Bf16][turn % 2] } else { q };
                let kv = [
                    [k, k],
                    [k, k],
                    [k, half],
                    [k, k],
                    [half, k],
                    [k, k],
                    [k, Q4_0],
                ][turn % 7];
                let mut recipe = Recipe::new(q, [64, 128][turn / 4 % 2], len_q, 141).heads(2, 1);
                change(&mut recipe);
                let recipe = recipe.stored_as(kv);
                let name = format!("{name}-{shape}-{}", Mix { q, kv });
                jobs.push(Job::new(name, move |rng| recipe.build(rng)));
            }
        }
    }
    jobs
}

fn long_rows() -> Vec<Job> {
    let job = |(name, change): (&str, Change), mix: Mix| {
        let mut recipe = features::long_rows(Recipe::new(mix.q, 64, 0, 0), 4);
        change(&mut recipe);
        let recipe = recipe.stored_as(mix.kv);
        Job::new(format!("long-rows-{name}-{mix}"), move |rng| {
            recipe.build(rng)
        })
    };
    let mixes = [(F16, Q8_0), (F16, F8E4M3), (F32, Q4_0)].map(|(q, kv)| Mix::uniform(q, kv));
    let jobs = |change| mixes.map(|mix| job(change, mix));
    LONG_ROWS.into_iter().flat_map(jobs).collect()
}

fn codes() -> Vec<Job> {
    let mut jobs = Vec::new();
    for (shape, tokens) in [("prefill", 128), ("decode", 8)] {
        for mix in [F16, Bf16]
            .into_iter()
            .flat_map(|q| QUANTISED.map(|kv| Mix::uniform(q, kv)))
        {
            let name = format!("every-code-{shape}-{mix}");
            jobs.push(Job::new(name, move |rng| every_code(mix, tokens, rng)));
        }
    }
    jobs
}

/// Each of 256 queries sees one key, so its `out` is that value. It picks out the element of the key
/// whose byte is the row's number, and brings it near 1, so that its `lse` shows any error there.
fn every_code(mix: Mix, tokens: usize, rng: &mut Rng) -> Case {
    const SIZE: usize = 64;
    // With the largest, -128 is still finite in f16.
    const BLOCK_SCALES: [f32; 7] = [1.0, -0.0371, 511.0, 6e-8, 0.0, -3e-5, 0.2113];
    let (stored, heads) = (mix.kv[0], 256 / tokens);
    let recipe = Recipe::new(mix.q, SIZE, tokens, tokens).heads(heads, heads);
    let mut case = recipe.build(rng).with_settings(Settings {
        window_left: Some(0),
        scale: Some(1.0),
        ..Settings::causal()
    });
    let mut keys = Array::of_values(stored, &[1, tokens, heads, SIZE]);
    let (size, lead) = (run_bytes(stored), if stored == F8E4M3 { 0 } else { 2 });
    for (n, run) in keys.bytes_mut().chunks_mut(size).enumerate() {
        let (row, (scale, codes)) = (n / (SIZE / RUN), run.split_at_mut(lead));
        let d = f16::from_f32(BLOCK_SCALES[n % BLOCK_SCALES.len()]);
        scale.copy_from_slice(&d.to_le_bytes()[..lead]);
        codes.fill_with(|| rng.u8(..));
        if stored == F8E4M3 {
            codes
                .iter_mut()
                .for_each(|code| *code -= u8::from(*code & 0x7f == 0x7f));
        }
        codes[row % codes.len()] = row as u8;
    }
    // A value that a window hides must be finite.
    let mut values = keys.clone();
    for row in 0..keys.rows() {
        let (key, mut query) = (keys.row(row), [0.0; SIZE]);
        let column = (row + row / SIZE * RUN) % SIZE;
        query[column] = key[column].abs().max(1e-4).recip();
        case.tensor_mut("q").set_row(row, &query);
        if key[column].is_nan() {
            values.set_row(row, &[-448.0; SIZE]);
        }
    }
    case.with("k", keys).with("v", values)
}

/// Makes a case from a small recipe.
type Edit = fn(Recipe, &mut Rng) -> Case;

fn edited(edits: &[(&str, Edit)], mixes: &[Mix]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for &(name, edit) in edits {
        for (shape, len_q, splits) in [
            ("prefill", 35, None),
            ("decode", 3, None),
            ("split", 3, Some(2)),
        ] {
            jobs.extend(mixes.iter().map(|mix| {
                let mut recipe = mix.recipe(len_q);
                recipe.settings.splits = splits;
                Job::new(format!("{name}-{shape}-{mix}"), move |rng| {
                    edit(recipe.clone(), rng)
                })
            }));
        }
    }
    jobs
}

const SCALES: [(&str, Edit); 8] = [
    ("scales-by-sequence-and-head", |r, rng| {
        scaled(r, [[0.11, 2.3, -0.7, 1.0], [5.0, -0.3, 0.9, 1.7]], 1.0, rng)
    }),
    ("scales-zero", |mut r, rng| {
        r.settings.causal = Some(true);
        scaled(r, [[0.0, 1.0, -0.0, 0.5], [1.0, 0.0, 0.5, -0.0]], 1.0, rng)
    }),
    ("scales-negative", |mut r, rng| {
        (r.settings.causal, r.sinks) = (Some(true), Some(F32));
        scaled(r, [[-1.3; 4], [-0.6; 4]], -1.0, rng)
    }),
    ("scales-before-softcap-and-alibi", |mut r, rng| {
        (r.settings.softcap, r.alibi) = (Some(3.0), Some(F32));
        scaled(r, [[3.0, -2.0, 0.0, 0.4], [0.7; 4]], 1.0, rng)
    }),
    ("scales-tiny", |r, rng| {
        let v = if r.dtype == F16 { 3e-3 } else { 3e-30 };
        scaled(r, [[1.1e-30, 2e-30, 1e-42, -1e-30], [v; 4]], 1e30, rng)
    }),
    ("scales-large", |r, rng| {
        let v = if r.dtype == F16 { 3e3 } else { 3e30 };
        scaled(r, [[1.1e30, 2e30, 3e29, -1e30], [v; 4]], 1e-30, rng)
    }),
    ("scales-make-huge-scores", |r, rng| {
        // Beside a Q that a GPU may round, the rule needs keys that can be rounded too.
        let [huge, large] = if r.dtype == F32 {
            [1e4, 3e2]
        } else {
            [1e30, 1e12]
        };
        scaled(r, [[huge, -huge, large, 1.0], [1.0; 4]], 1.0, rng)
    }),
    // As a calibrated cache has them: its codes reach 448.
    ("scales-of-large-codes", |r, rng| {
        let mut case = scaled(r, [[0.0093; 4], [0.011; 4]], 1.0, rng);
        (["k", "v"].into_iter()).for_each(|name| multiply(case.tensor_mut(name), |_| 128.0));
        case
    }),
];

/// With these scales of K and V, and the usual scale of the scores times `factor`.
fn scaled(mut recipe: Recipe, scales: [[f64; 4]; 2], factor: f32, rng: &mut Rng) -> Case {
    recipe.settings.scale = Some(factor / 8.0);
    let mut case = recipe.build(rng);
    for ([_, name, _], scales) in STORED.into_iter().zip(scales) {
        case = case.with(name, Array::from_fn(F32, &[2, 2], |n| scales[n]));
    }
    case
}

/// Multiplies each row by a factor, given its number.
fn multiply(array: &mut Array, factor: impl Fn(usize) -> f32) {
    for row in 0..array.rows() {
        let values = array.row(row).into_iter().map(|value| value * factor(row));
        array.set_row(row, &Vec::from_iter(values));
    }
}

const QUERIES: [(&str, Edit); 7] = [
    ("q-beyond-f16", |r, rng| queries(r, &[3e6], 3e-7, rng)),
    ("q-below-f16", |r, rng| queries(r, &[3e-11], 3e10, rng)),
    ("q-huge", |r, rng| queries(r, &[3e37], 1e-37, rng)),
    ("q-tiny", |r, rng| queries(r, &[3e-37], 3e36, rng)),
    ("q-uneven", |r, rng| {
        queries(r, &[1.0, 1e30, 0.0, 1e-30, 1e5, 1e-41, 1e-6], 1.0, rng)
    }),
    ("q-uneven-and-capped", |mut r, rng| {
        (r.settings.softcap, r.settings.causal) = (Some(5.0), Some(true));
        queries(r, &[1.0, 1e-30, 0.0, 2.5, 0.01], 1.0, rng)
    }),
    ("nan-in-a-query", |r, rng| nan_in(r, "q", rng)),
];

/// The rows take turns with the factors, and the scores have the usual scale times `scale`.
fn queries(mut recipe: Recipe, factors: &[f32], scale: f32, rng: &mut Rng) -> Case {
    recipe.settings.scale = Some(scale / 8.0);
    let mut case = recipe.build(rng);
    multiply(case.tensor_mut("q"), |row| factors[row % factors.len()]);
    case
}

const SITUATIONS: [(&str, Edit); 7] = [
    ("nan-in-a-value", |r, rng| nan_in(r, "v", rng)),
    ("nan-in-a-key", |mut r, rng| {
        r.settings.causal = Some(true);
        nan_in(r, "k", rng)
    }),
    ("no-sequences", |r, rng| r.batch(0).build(rng)),
    ("no-keys", |mut r, rng| {
        (r.lengths[0].1, r.keys) = (0, Keys::Paged(16));
        r.build(rng)
    }),
    ("wild-lengths", |r, rng| {
        wild(r, Keys::Padded(0), &["kv_lens"], rng)
    }),
    ("wild-pages", |r, rng| {
        wild(
            r,
            Keys::Paged(7),
            &["cu_seqlens_q", "block_table", "kv_lens"],
            rng,
        )
    }),
    ("wild-offsets", |r, rng| {
        wild(r, Keys::Packed(0), &["cu_seqlens_k"], rng)
    }),
];

/// In one head of the last token but one. An `fp8` NaN has two codes, so the last token has the other.
fn nan_in(recipe: Recipe, name: &str, rng: &mut Rng) -> Case {
    let mut case = recipe.build(rng);
    let array = case.tensor_mut(name);
    let (rows, heads) = (array.rows(), array.shape()[2]);
    array.set_value([rows - 2 * heads, 37], f64::NAN);
    if array.dtype() == F8E4M3 {
        array.set(array.len() - 3, 255.0);
    }
    case
}

fn wild(mut recipe: Recipe, keys: Keys, tables: &[&str], rng: &mut Rng) -> Case {
    features::ragged(&mut recipe, true, keys);
    features::spoil(recipe.build(rng), tables, rng)
}

fn real_samples() -> Vec<Job> {
    let job = |name, bytes: &'static [u8], stored| {
        Job::new(format!("{name}-{stored}"), move |_| {
            let parsed = file::parse(bytes, Default::default());
            quantise(parsed.expect("the samples are valid").0, stored)
        })
    };
    let jobs = |&(name, bytes)| QUANTISED.map(|stored| job(name, bytes, stored));
    samples::ALL.iter().rev().flat_map(jobs).collect()
}

/// As a server would store it: in `fp8`, each head's largest magnitude becomes 448.
fn quantise(mut case: Case, stored: DType) -> Case {
    (case.expected_out, case.expected_lse) = (None, None);
    for [name, scale_name, _] in STORED {
        let mut source = case.tensors[name].clone();
        if stored == F8E4M3 {
            let heads = source.shape()[2];
            let scales = Array::from_fn(F32, &[heads], |head| {
                let values = (head..source.rows())
                    .step_by(heads)
                    .flat_map(|row| source.row(row));
                f64::from(values.fold(0.0, |most, value| value.abs().max(most))) / 448.0
            });
            multiply(&mut source, |row| scales.get(row % heads).recip() as f32);
            case = case.with(scale_name, scales);
        }
        let mut array = Array::of_values(stored, source.shape());
        (0..array.rows()).for_each(|row| array.set_row(row, &source.row(row)));
        case = case.with(name, array);
    }
    case
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_case_of_any_mix_is_read_back_as_it_was() {
        for job in mixes() {
            let case = job.case(0);
            let bytes = file::case_bytes(&case, "").unwrap();
            let (saved, _) = file::parse(&bytes, Default::default()).unwrap();
            assert!(saved.tensors == case.tensors, "{}", job.name);
        }
    }

    #[test]
    fn every_code_is_picked_out_of_the_keys() {
        let case = every_code(Mix::uniform(F16, F8E4M3), 8, &mut Rng::with_seed(0));
        let picked = |row| {
            let column = case.tensors["q"].row(row).iter().position(|&x| x != 0.0);
            case.tensors["k"].get(row * 64 + column.unwrap()) as usize
        };
        assert!((0..256).map(picked).eq(0..256));
    }
}
