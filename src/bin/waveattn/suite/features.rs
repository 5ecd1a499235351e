//! Each feature by itself, so that a failure names it, and the same tables filled with nonsense.

use fastrand::Rng;
use waveattn::DType;

use super::{Depth, Job, Scope, Spread};
use crate::case::recipe::{Keys, Mask, Recipe, Scores, WILD};
use crate::case::{Case, Demand, Settings, Strides};

pub type Change = fn(&mut Recipe);

const POSITIONS: [(&str, Change); 12] = [
    ("top-left", |r| {
        (r.settings.causal, r.settings.query_offset) = (Some(true), Some(0))
    }),
    ("offset-greatest", |r| {
        (r.settings.causal, r.settings.query_offset) = (Some(true), Some(i64::MAX))
    }),
    ("offset-least", |r| {
        (r.settings.causal, r.settings.query_offset) = (Some(true), Some(i64::MIN))
    }),
    ("offset-wraps-32-bits", |r| {
        (r.settings.query_offset, r.settings.window_left) = (Some(1 << 32), Some(50))
    }),
    ("far-window-reaches-back", |r| {
        (r.settings.query_offset, r.settings.window_left) = (Some(1 << 40), Some((1 << 40) - 20));
    }),
    ("far-window-reaches-forward", |r| {
        (r.settings.query_offset, r.settings.window_right) = (Some(i64::MIN), Some((1 << 63) + 20));
    }),
    ("window-left", |r| r.settings.window_left = Some(37)),
    ("window-right", |r| {
        (r.settings.query_offset, r.settings.window_right) = (Some(9), Some(21))
    }),
    ("window-of-one", |r| {
        (r.settings.window_left, r.settings.window_right) = (Some(0), Some(0))
    }),
    ("window-widest", |r| {
        (r.settings.window_left, r.settings.window_right) = (Some(u64::MAX), Some(u64::MAX))
    }),
    ("causal-overrides-window-right", |r| {
        (r.settings.causal, r.settings.window_right) = (Some(true), Some(5))
    }),
    ("window-and-splits", |r| {
        (r.settings.window_left, r.settings.splits) = (Some(20), Some(4))
    }),
];

const SCORES: [(&str, Change); 17] = [
    ("scale-zero", |r| r.settings.scale = Some(0.0)),
    ("scale-negative", |r| {
        (r.settings.causal, r.settings.scale) = (Some(true), Some(-0.2))
    }),
    ("scale-tiny", |r| {
        (r.settings.causal, r.settings.scale) = (Some(true), Some(1e-40))
    }),
    ("softcap-tight", |r| {
        (r.scores, r.settings.softcap) = (Scores::Peaked, Some(2.0))
    }),
    ("softcap-loose", |r| r.settings.softcap = Some(1e6)),
    ("softcap-and-alibi", |r| {
        (r.alibi, r.settings.softcap) = (Some(DType::F32), Some(50.0))
    }),
    ("alibi", |r| r.alibi = Some(DType::F32)),
    ("alibi-offset", |r| {
        (r.alibi, r.settings.query_offset) = (Some(r.dtype), Some(-30))
    }),
    ("alibi-far", |r| {
        (r.alibi, r.settings.query_offset) = (Some(DType::F32), Some(1 << 33))
    }),
    ("sinks", |r| r.sinks = Some(r.dtype)),
    ("sinks-and-splits", |r| {
        (r.sinks, r.settings.splits) = (Some(DType::F32), Some(3))
    }),
    ("mask-bool", |r| {
        r.mask = Some(Mask {
            dtype: DType::Bool,
            axes: [true; 4],
        })
    }),
    ("mask-f32", |r| {
        r.mask = Some(Mask {
            dtype: DType::F32,
            axes: [false, true, true, true],
        })
    }),
    ("mask-padding", |r| {
        ragged(r, false, Keys::Padded(3));
        r.mask = Some(Mask {
            dtype: r.dtype,
            axes: [true, false, false, true],
        });
    }),
    ("scores-creeping", |r| r.scores = Scores::Rising(6.0)),
    ("scores-climbing", |r| r.scores = Scores::Rising(200.0)),
    ("scores-late-spike", |r| r.scores = Scores::LateSpike),
];

const STORAGE: [(&str, Change); 24] = [
    ("splits-1", |r| r.settings.splits = Some(1)),
    ("splits-above-keys", |r| r.settings.splits = Some(1000)),
    ("splits-greatest", |r| r.settings.splits = Some(u32::MAX)),
    ("heads-7-on-1", |r| (r.heads_q, r.heads_kv) = (7, 1)),
    ("heads-34-on-2", |r| {
        (r.heads_q, r.heads_kv, r.lengths) = (34, 2, vec![(r.lengths[0].0.min(17), 40)])
    }),
    ("head-size-1", |r| (r.head_dim, r.head_dim_v) = (1, 1)),
    ("head-size-odd", |r| (r.head_dim, r.head_dim_v) = (33, 77)),
    ("v-in-k-576", |r| {
        (r.head_dim, r.head_dim_v, r.v_in_k) = (576, 512, true);
        r.lengths = vec![(r.lengths[0].0.min(20), 70)];
    }),
    ("kv-lens", |r| ragged(r, false, Keys::Padded(19))),
    ("packed", |r| ragged(r, true, Keys::Packed(0))),
    ("packed-keys-with-gaps", |r| {
        ragged(r, false, Keys::Packed(5))
    }),
    ("paged-1", |r| ragged(r, false, Keys::Paged(1))),
    ("paged-16", |r| ragged(r, false, Keys::Paged(16))),
    ("paged-23", |r| ragged(r, false, Keys::Paged(23))),
    ("paged-256", |r| ragged(r, false, Keys::Paged(256))),
    ("prompts-and-decodes", |r| {
        ragged(r, true, Keys::Paged(16));
        r.lengths.extend([(1, 90), (0, 7), (1, 1)]);
    }),
    ("one-long-among-short", |r| {
        ragged(r, false, Keys::Padded(0));
        (r.lengths[1].1, r.sinks) = (2100, Some(DType::F32));
    }),
    ("long-and-packed", |r| {
        ragged(r, true, Keys::Paged(16));
        r.lengths.extend([(1, 2100), (0, 900), (2, 1500)]);
        (r.heads_q, r.heads_kv, r.spare_rows) = (4, 2, 1);
    }),
    ("more-sequences-than-dealers", |r| {
        ragged(r, true, Keys::Paged(16));
        r.lengths = (0..260)
            .map(|b| (usize::from(b % 37 == 0), b % 5))
            .collect();
        (r.lengths[0].1, r.lengths[259].1) = (700, 2100);
    }),
    ("long-and-invariant", |r| {
        ragged(r, true, Keys::Paged(16));
        r.lengths.push((2, 2400));
        r.settings.batch_invariant = Some(true);
    }),
    ("strides-aligned", |r| r.strides = Strides::Aligned),
    ("strides-shifted", |r| r.strides = Strides::Shifted),
    ("strides-arbitrary", |r| r.strides = Strides::Arbitrary),
    ("strides-broadcast", |r| {
        (r.broadcast, r.heads_kv, r.lengths) = (true, 2, vec![r.lengths[0]; 2])
    }),
];

/// Calls that leave keys, slots or queries unseen, all of which the suite poisons.
const UNSEEN: [(&str, Change); 20] = [
    ("freed-pages", |r| windowed(r, Keys::Paged(16))),
    ("freed-odd-pages", |r| windowed(r, Keys::Paged(5))),
    ("window-on-packed-keys", |r| windowed(r, Keys::Packed(0))),
    ("pages-after-the-last-query", |r| {
        ragged(r, true, Keys::Paged(8));
        r.settings.query_offset = Some(2);
    }),
    ("key-mask", |r| key_mask(r, [true, false, false, true])),
    ("key-mask-by-head", |r| {
        key_mask(r, [false, true, false, true]);
        (r.heads_q, r.heads_kv, r.settings.window_left) = (4, 2, Some(50));
    }),
    ("padded-batch", |r| {
        ragged(r, true, Keys::Packed(0));
        (r.spare_rows, r.sinks) = (67, Some(DType::F32));
    }),
    ("padding-alone", |r| {
        (r.packed_q, r.keys, r.spare_rows) = (true, Keys::Paged(16), r.lengths[0].0);
        r.lengths.clear();
    }),
    ("q-lens", |r| {
        ragged(r, true, Keys::Padded(3));
        (r.packed_q, r.hiding.spare_queries, r.sinks) = (false, Some(2), Some(DType::F32));
    }),
    ("q-lens-packed", |r| {
        ragged(r, true, Keys::Paged(16));
        (r.hiding.spare_queries, r.spare_rows) = (Some(5), 3);
    }),
    ("kv-starts", |r| {
        (r.hiding.kv_starts, r.lengths) = (true, vec![r.lengths[0]; 3])
    }),
    ("chunks", |r| {
        ragged(r, true, Keys::Paged(8));
        (r.hiding.kv_starts, r.settings.chunk) = (true, Some(37));
    }),
    ("chunk-reaches-far", |r| {
        (r.settings.query_offset, r.settings.chunk) = (Some(1 << 40), Some((1 << 40) + 2))
    }),
    ("key-mask-frees-pages", |r| {
        ragged(r, true, Keys::Paged(16));
        key_mask(r, [true, false, false, true]);
        r.hiding.squares = Some(48);
    }),
    ("key-blocks-free-pages", |r| {
        ragged(r, false, Keys::Paged(5));
        blocks(r, [true, true, false, true], [1000, 20]);
    }),
    ("block-mask", |r| {
        blocks(r, [false, false, true, true], [32, 32])
    }),
    ("block-mask-odd-and-packed", |r| {
        ragged(r, true, Keys::Packed(0));
        blocks(r, [true; 4], [5, 7]);
    }),
    ("draft-tree", |r| {
        ragged(r, true, Keys::Paged(16));
        r.hiding.tail_mask = true;
    }),
    ("documents", |r| {
        let (dtype, axes) = (r.dtype, [false, false, true, true]);
        (r.mask, r.hiding.squares) = (Some(Mask { dtype, axes }), Some(64));
    }),
    ("bias-and-slopes-packed", |r| {
        ragged(r, true, Keys::Packed(2));
        let (dtype, axes) = (DType::F32, [true; 4]);
        (r.mask, r.spare_rows) = (Some(Mask { dtype, axes }), 2);
        (r.alibi, r.slopes_by_sequence) = (Some(dtype), true);
    }),
];

fn blocks(recipe: &mut Recipe, axes: [bool; 4], block: [u64; 2]) {
    (recipe.hiding.block_mask, recipe.settings.mask_block) = (Some(axes), Some(block));
}

fn windowed(recipe: &mut Recipe, keys: Keys) {
    ragged(recipe, true, keys);
    recipe.settings.window_left = Some(20);
}

fn key_mask(recipe: &mut Recipe, axes: [bool; 4]) {
    let dtype = DType::Bool;
    recipe.mask = Some(Mask { dtype, axes });
    recipe.lengths.push(recipe.lengths[0]);
}

/// What may differ in where a GPU sets a run's sums aside, or in what it does to them afterwards.
pub const LONG_ROWS: [(&str, Change); 8] = [
    ("plain", |_| {}),
    ("splits", |r| r.settings.splits = Some(2)),
    ("strides", |r| r.strides = Strides::Arbitrary),
    ("head-size-odd", |r| (r.head_dim, r.head_dim_v) = (33, 57)),
    ("head-size-odd-and-splits", |r| {
        (r.head_dim, r.head_dim_v, r.settings.splits) = (33, 57, Some(2))
    }),
    ("packed-and-paged", |r| ragged(r, true, Keys::Paged(16))),
    ("sinks-and-softcap", |r| {
        (r.sinks, r.settings.softcap) = (Some(r.dtype), Some(30.0))
    }),
    ("late-spike", |r| r.scores = Scores::LateSpike),
];

/// Rows of two and a half runs in f16, whose maximum rises slowly enough for every run to count.
pub fn long_rows(recipe: Recipe, len_q: usize) -> Recipe {
    let unsplit = Settings {
        splits: Some(1),
        ..Settings::default()
    };
    Recipe {
        lengths: vec![(len_q, 10_301)],
        scores: Scores::Rising(8.0),
        ..recipe.heads(4, 1).settings(unsplit)
    }
}

/// A causal call on three sequences that differ in length.
pub fn ragged(recipe: &mut Recipe, packed_q: bool, keys: Keys) {
    let (len_q, len_k) = recipe.lengths[0];
    let fewer = if packed_q { len_q / 2 } else { len_q };
    recipe.lengths = vec![(len_q, 33), (fewer, len_k), (fewer, 2)];
    (recipe.packed_q, recipe.keys, recipe.settings.causal) = (packed_q, keys, Some(true));
}

/// A prompt and a decode step in each type. A quick run on the emulator takes half of them.
fn bases(scope: Scope<'_>) -> Vec<(String, Depth, Recipe)> {
    let mut bases = Vec::new();
    for (variant, (dtype, head_dim)) in scope.variants().enumerate() {
        for (number, (shape, len_q)) in [("prefill", 70), ("decode", 3)].into_iter().enumerate() {
            let depth = if variant == number {
                Depth::Quick
            } else {
                Depth::Standard
            };
            let recipe = Recipe::new(dtype, head_dim, len_q, 141).heads(2, 1);
            bases.push((
                format!("{shape}-{dtype}"),
                scope.emulated_from(depth),
                recipe,
            ));
        }
    }
    bases
}

/// Every feature, as a change to a dense call.
pub fn changes() -> impl Iterator<Item = (&'static str, Change)> {
    (POSITIONS.into_iter().chain(SCORES).chain(STORAGE)).chain(UNSEEN)
}

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    let mut jobs = Vec::new();
    let whole = changes().map(|(name, change)| (name.to_owned(), change, None));
    let split = UNSEEN.map(|(name, change)| (format!("{name}-and-splits"), change, Some(3)));
    for (name, change, splits) in whole.chain(split) {
        for (base, depth, mut recipe) in bases(scope) {
            recipe.settings.splits = splits;
            change(&mut recipe);
            let spread = if scope.is_emulated() {
                Spread::Novel
            } else {
                Spread::Every
            };
            let job = Job::new(format!("{name}-{base}"), move |rng| recipe.build(rng));
            jobs.push(job.spread(spread).starting_at(depth));
        }
    }
    jobs.extend(LONG_ROWS.map(|(name, change)| {
        let mut recipe = long_rows(Recipe::new(DType::F16, 64, 0, 0), 4);
        change(&mut recipe);
        Job::new(format!("long-rows-{name}"), move |rng| recipe.build(rng)).spread(Spread::Defaults)
    }));
    jobs
}

pub fn wild_jobs(scope: Scope<'_>) -> Vec<Job> {
    let tables: [(&str, bool, Keys, &[&str]); 10] = [
        ("kv-lens", false, Keys::Padded(0), &["kv_lens"]),
        ("paged-kv-lens", false, Keys::Paged(16), &["kv_lens"]),
        ("pages", false, Keys::Paged(16), &["block_table"]),
        ("query-offsets", true, Keys::Padded(0), &["cu_seqlens_q"]),
        ("key-offsets", false, Keys::Packed(0), &["cu_seqlens_k"]),
        (
            "all-packed",
            true,
            Keys::Packed(2),
            &["cu_seqlens_q", "cu_seqlens_k", "kv_lens"],
        ),
        (
            "all-paged",
            true,
            Keys::Paged(7),
            &["cu_seqlens_q", "block_table", "kv_lens"],
        ),
        (
            "roomy",
            true,
            Keys::Padded(2048),
            &["cu_seqlens_q", "kv_lens"],
        ),
        ("q-lens", false, Keys::Padded(0), &["q_lens", "kv_starts"]),
        (
            "masked",
            true,
            Keys::Paged(16),
            &["cu_seqlens_q", "q_lens", "kv_lens", "kv_starts"],
        ),
    ];
    let mut jobs = Vec::new();
    for (name, packed_q, keys, spoiled) in tables {
        for (base, depth, mut recipe) in bases(scope) {
            ragged(&mut recipe, packed_q, keys);
            if spoiled.contains(&"q_lens") {
                (recipe.hiding.spare_queries, recipe.hiding.kv_starts) = (Some(9), true);
            }
            if name == "masked" {
                let (dtype, axes) = (DType::Bool, [true; 4]);
                (recipe.mask, recipe.hiding.tail_mask) = (Some(Mask { dtype, axes }), true);
                blocks(&mut recipe, axes, [3, 8]);
            }
            for (round, splits) in [None, Some(2), None].into_iter().enumerate() {
                let recipe = recipe.clone().settings(Settings {
                    splits,
                    causal: Some(round == 0),
                    ..recipe.settings.clone()
                });
                let make = move |rng: &mut Rng| spoil(recipe.build(rng), spoiled, rng);
                let job = Job::new(format!("{name}-{base}-{round}"), make);
                let depth = if round == 2 {
                    depth.max(Depth::Standard)
                } else {
                    depth
                };
                jobs.push(job.spread(Spread::Novel).starting_at(depth));
            }
        }
    }
    jobs
}

/// Mixes numbers far out of range with plausible ones, which are just too large or out of order.
pub fn spoil(mut case: Case, tables: &[&str], rng: &mut Rng) -> Case {
    for name in tables {
        let table = case.tensor_mut(name);
        let plausible = (0..table.len())
            .map(|n| table.get(n) as i32)
            .filter(|n| !WILD.contains(n));
        let most = plausible.max().unwrap_or(0);
        for n in 0..table.len() {
            match rng.u8(..3) {
                // The first entry is always in use, so the call is never valid by chance.
                kind if kind == 0 || n == 0 => table.set(n, WILD[rng.usize(..WILD.len())].into()),
                1 => table.set(n, rng.i32(-2..most + 20).into()),
                _ => {}
            }
        }
    }
    case.demanding(Demand::Contained)
}
