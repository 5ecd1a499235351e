//! Gives every kernel of a device the same few shapes, each of several ragged tiles.
//!
//! The suite does not know a device's kernels. It offers calls of every type, head size and
//! flavour, and each kernel takes the first that it can run.

use waveattn::DType;

use super::features::long_rows;
use super::types::Mix;
use super::{Depth, Job, Scope, Spread};
use crate::case::recipe::{Keys, Mask, Recipe, Scores};
use crate::case::{Settings, Strides};

/// Q's and V's. There is one in each class that a kernel could be compiled for.
const HEAD_SIZES: [(usize, usize); 13] = [
    (64, 64),
    (128, 128),
    (256, 256),
    (576, 512),
    (512, 512),
    (384, 384),
    (192, 192),
    (192, 128),
    (160, 160),
    (96, 96),
    (72, 72),
    (40, 40),
    (16, 16),
];

type Change = fn(&mut Recipe);

const FLAVOURS: [(&str, Change); 5] = [
    ("plain", |_| {}),
    ("paged", |recipe| recipe.keys = Keys::Paged(16)),
    ("softcap", |recipe| recipe.settings.softcap = Some(30.0)),
    ("masked", |recipe| {
        recipe.mask = Some(Mask {
            dtype: DType::Bool,
            axes: [false, false, true, true],
        });
    }),
    ("strided", |recipe| recipe.strides = Strides::Arbitrary),
];

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    let mut jobs = Vec::new();
    for &dtype in scope.dtypes() {
        for (number, (head_dim, head_dim_v)) in HEAD_SIZES.into_iter().enumerate() {
            let base = Recipe {
                head_dim_v,
                v_in_k: head_dim == 576,
                ..Recipe::new(dtype, head_dim, 0, 0)
            };
            for (turn, (shape, depth, recipe)) in (number..).zip(shapes(&base, scope)) {
                let size = format!("{dtype}-d{head_dim}-{head_dim_v}");
                // A quick run gives a kernel only one of its head sizes.
                let label = match !scope.is_real_gpu() && scope.depth == Depth::Quick {
                    true => format!("{shape}-{dtype}"),
                    false => format!("{shape}-{size}"),
                };
                jobs.extend(FLAVOURS.map(|(flavour, change)| {
                    let mut recipe = recipe.clone();
                    change(&mut recipe);
                    Job::new(format!("{shape}-{size}-{flavour}"), move |rng| {
                        recipe.build(rng)
                    })
                    .spread(Spread::Once(label.clone()))
                    .starting_at(scope.emulated_from(depth))
                }));
                // Only a real GPU gives a kernel every mix, so they take turns to be first.
                let mut mixes = Mix::main_ones(dtype);
                let first = turn % mixes.len().max(1);
                mixes.rotate_left(first);
                jobs.extend(mixes.into_iter().map(|mix| {
                    let recipe = Recipe {
                        dtype: mix.q,
                        ..recipe.clone()
                    };
                    let recipe = recipe.stored_as(mix.kv);
                    let label = match scope.is_real_gpu() {
                        true => format!("{label}-{mix}"),
                        false => format!("{label}-mixed"),
                    };
                    Job::new(format!("{shape}-{size}-{mix}"), move |rng| {
                        recipe.build(rng)
                    })
                    .spread(Spread::Once(label))
                    .starting_at(scope.emulated_from(depth))
                }));
            }
        }
    }
    jobs
}

fn shapes(base: &Recipe, scope: Scope<'_>) -> Vec<(&'static str, Depth, Recipe)> {
    // Wide heads have small tiles, and real GPUs have large ones.
    let (multiple, divisor) = (
        if scope.is_real_gpu() { 3 } else { 1 },
        base.head_dim.div_ceil(256),
    );
    let length = |tokens: usize| (tokens * multiple / divisor) | 1;
    let sized = |len_q, len_k| Recipe {
        lengths: vec![(len_q, length(len_k))],
        ..base.clone()
    };
    let window = Settings {
        window_left: Some(length(100) as u64),
        ..Settings::causal()
    };
    let split = Settings {
        splits: Some(3),
        ..Settings::causal()
    };
    let rising = |recipe| Recipe {
        scores: Scores::Rising(40.0),
        ..recipe
    };
    let spaced = |recipe| Recipe {
        strides: Strides::Aligned,
        ..recipe
    };
    let mut shapes = vec![
        (
            "causal",
            Depth::Quick,
            rising(sized(length(273), 339).settings(Settings::causal())),
        ),
        (
            "ragged",
            Depth::Standard,
            spaced(sized(length(81), 209).batch(2).heads(2, 1)),
        ),
        (
            "window",
            Depth::Standard,
            sized(length(290), 257).settings(window),
        ),
        (
            "decode",
            Depth::Quick,
            rising(sized(5, 531).heads(4, 1).settings(split)),
        ),
        (
            "decode-one",
            Depth::Standard,
            spaced(sized(1, 275).batch(2).heads(6, 2)),
        ),
    ];
    // The runs of bf16 are eight times as long, and differ in nothing else.
    if base.dtype == DType::F16 {
        shapes.push(("long", Depth::Full, long_rows(base.clone(), 10)));
    }
    shapes
}
