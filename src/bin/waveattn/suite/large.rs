//! Shapes of real size, which fill a card and take every kernel through many laps of its pipeline.

use fastrand::Rng;
use waveattn::DType;

use super::types::Mix;
use super::{Depth, Job, Scope, Spread};
use crate::case::recipe::{Hiding, Keys, Mask, Recipe, Scores};
use crate::case::{Case, Placement, Settings};

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    // With few keys, this one is within the reach of every device at every depth.
    let cross = Recipe::new(DType::Bf16, 40, 4096, 77).heads(8, 8);
    let mut jobs = vec![Job::new("many-rows", move |rng| cross.build(rng)).spread(Spread::First)];
    if scope.is_emulated() {
        return jobs;
    }
    let depth = if scope.is_real_gpu() {
        Depth::Standard
    } else {
        Depth::Full
    };
    for dtype in [DType::F16, DType::Bf16] {
        let recipes = recipes(dtype).into_iter().chain(masked_and_ragged(dtype));
        jobs.extend(recipes.map(|(name, recipe)| {
            Job::new(format!("{name}-{dtype}"), move |rng| recipe.build(rng)).starting_at(depth)
        }));
        jobs.extend([40, 64, 80, 96, 128, 160, 192, 256, 576].map(|head_dim| {
            let name = format!("unsplit-d{head_dim}-{dtype}");
            Job::new(name, move |rng| unsplit(dtype, head_dim).build(rng)).starting_at(depth)
        }));
        let apart = move |rng: &mut Rng| latent_apart(dtype, rng);
        jobs.push(Job::new(format!("latent-apart-{dtype}"), apart).starting_at(depth));
        jobs.extend(
            mixed(dtype).map(|(name, recipe)| {
                Job::new(name, move |rng| recipe.build(rng)).starting_at(depth)
            }),
        );
    }
    jobs
}

/// The same calls, with the mixes of a 16-bit type in turn.
fn mixed(half: DType) -> impl Iterator<Item = (String, Recipe)> {
    let all = |dtype| recipes(dtype).into_iter().chain(masked_and_ragged(dtype));
    let mixes = Mix::main_ones(half).into_iter().cycle();
    let mixes = mixes.skip(2 * usize::from(half == DType::Bf16));
    (0..all(half).count()).zip(mixes).map(move |(n, mix)| {
        let (name, recipe) = all(mix.q).nth(n).expect("every type has the same calls");
        (format!("{name}-{half}-{mix}"), recipe.stored_as(mix.kv))
    })
}

/// V has the strides of a view of K, but is a tensor of its own.
fn latent_apart(dtype: DType, rng: &mut Rng) -> Case {
    let recipe = Recipe {
        head_dim_v: 512,
        ..Recipe::new(dtype, 576, 1, 1000).batch(2).heads(16, 1)
    };
    let mut case = recipe.build(rng);
    case.place("v", Placement::contiguous(case.tensors["k"].shape()));
    case
}

/// Rows so long that a kernel sums them in several runs, while their maximum keeps rising.
fn unsplit(dtype: DType, head_dim: usize) -> Recipe {
    let len_k = if dtype == DType::F16 { 13_001 } else { 66_001 };
    let settings = Settings {
        splits: Some(1),
        ..Settings::causal()
    };
    Recipe {
        head_dim_v: if head_dim == 192 { 128 } else { head_dim },
        scores: Scores::Rising(20.0),
        ..Recipe::new(dtype, head_dim, 200, len_k).settings(settings)
    }
}

fn recipes(dtype: DType) -> [(&'static str, Recipe); 18] {
    let dense = |head_dim, len_q, len_k| Recipe::new(dtype, head_dim, len_q, len_k);
    let llama = |len_q, len_k| {
        dense(128, len_q, len_k)
            .heads(32, 8)
            .settings(Settings::causal())
    };
    let window = Settings {
        window_left: Some(1023),
        ..Settings::causal()
    };
    let capped = Settings {
        softcap: Some(50.0),
        ..Settings::causal()
    };
    let padding = Mask {
        dtype: DType::Bool,
        axes: [true, false, false, true],
    };
    let serving: Vec<_> = (0..24)
        .map(|b| (if b % 8 == 0 { 700 + b } else { 1 }, 900 + 131 * b))
        .collect();
    let served = |keys| Recipe {
        lengths: serving.clone(),
        packed_q: true,
        keys,
        ..llama(0, 0)
    };
    let latent = |heads, recipe: Recipe| Recipe {
        head_dim: 576,
        head_dim_v: 512,
        v_in_k: true,
        ..recipe.heads(heads, 1)
    };
    let unsplit = unsplit(dtype, 576);
    [
        ("encoder", dense(64, 1500, 1500).batch(4).heads(20, 20)),
        ("prompt", llama(4099, 4099)),
        (
            "chunk",
            Recipe {
                scores: Scores::Rising(40.0),
                ..llama(512, 16_384)
            },
        ),
        (
            "window-and-sinks",
            Recipe {
                sinks: Some(dtype),
                ..dense(64, 8192, 8192).heads(16, 2).settings(window)
            },
        ),
        ("wide", dense(256, 2048, 2048).batch(2).heads(8, 8)),
        (
            "wide-softcap",
            dense(256, 2050, 2050).heads(8, 4).settings(capped),
        ),
        (
            "masked",
            Recipe {
                mask: Some(padding),
                ..dense(72, 729, 729).batch(8).heads(16, 16)
            },
        ),
        ("cross", dense(40, 4096, 77).batch(2).heads(8, 8)),
        ("decode-long", llama(1, 65_537)),
        (
            "decode-paged",
            Recipe {
                keys: Keys::Paged(16),
                ..llama(4, 2049).batch(32)
            },
        ),
        ("decode-latent", latent(128, dense(576, 1, 4096).batch(4))),
        ("unsplit-latent", latent(1, unsplit)),
        (
            "narrow-latent",
            Recipe {
                head_dim: 288,
                head_dim_v: 256,
                ..latent(40, dense(576, 3, 1500).batch(4))
            },
        ),
        ("serving-latent", latent(16, served(Keys::Paged(64)))),
        (
            "verify-latent",
            Recipe {
                lengths: (0..80).map(|b| (2, 1 + 13 * b)).collect(),
                keys: Keys::Paged(16),
                sinks: Some(dtype),
                ..latent(128, llama(0, 0))
            },
        ),
        // Nine tiles of queries, so that a pair of blocks has only one.
        (
            "odd-tiles",
            dense(128, 1100, 1300)
                .batch(2)
                .heads(16, 16)
                .settings(Settings::causal()),
        ),
        ("serving-packed", served(Keys::Packed(0))),
        ("serving-paged", served(Keys::Paged(16))),
    ]
}

/// Calls whose tiles a survey lists, whose masks are copied ahead, or whose jobs are dealt.
fn masked_and_ragged(dtype: DType) -> Vec<(&'static str, Recipe)> {
    let square = |head_dim, length| {
        Recipe::new(dtype, head_dim, length, length)
            .batch(2)
            .heads(12, 6)
    };
    let masked = |head_dim, length, dtype, by_head, squares| Recipe {
        mask: Some(Mask {
            dtype,
            axes: [false, by_head, true, true],
        }),
        hiding: Hiding {
            squares,
            ..Hiding::default()
        },
        ..square(head_dim, length)
    };
    let capped = |cap, scores| Recipe {
        scores,
        ..square(128, 1500).settings(Settings {
            softcap: Some(cap),
            ..Settings::causal()
        })
    };
    let alibi = |splits| Recipe {
        alibi: Some(DType::F32),
        ..square(64, 1500).settings(Settings {
            splits,
            ..Settings::default()
        })
    };
    let served = |first: (usize, usize), batch: usize, keys| Recipe {
        lengths: [first]
            .into_iter()
            .chain((1..batch).map(|b| (1, 37 * b % 700)))
            .collect(),
        packed_q: first.0 > 1,
        keys,
        sinks: Some(dtype),
        ..Recipe::new(dtype, 128, 0, 0)
            .heads(16, 4)
            .settings(Settings::causal())
    };
    let invariant = Settings {
        batch_invariant: Some(true),
        ..Settings::causal()
    };
    vec![
        (
            "documents",
            masked(128, 1536, DType::Bool, false, Some(384)),
        ),
        (
            "documents-uneven",
            masked(64, 1424, dtype, false, Some(300)),
        ),
        (
            "documents-wide",
            masked(256, 1100, DType::F32, false, Some(320)),
        ),
        ("bias", masked(128, 640, dtype, true, None)),
        ("bias-f32", masked(64, 640, DType::F32, true, None)),
        ("bias-wide", masked(256, 640, dtype, true, None)),
        ("softcap", capped(30.0, Scores::Flat)),
        ("softcap-now-and-then", capped(27.0, Scores::Peaked)),
        ("alibi", alibi(None)),
        ("alibi-and-splits", alibi(Some(3))),
        ("skewed", served((1, 40_000), 40, Keys::Paged(16))),
        (
            "skewed-on-pages-of-1",
            served((1, 9000), 300, Keys::Paged(1)),
        ),
        (
            "skewed-and-packed",
            served((1, 20_000), 20, Keys::Packed(0)),
        ),
        ("long-chunk", served((200, 30_000), 9, Keys::Paged(16))),
        (
            "invariant",
            served((3, 20_000), 40, Keys::Paged(16)).settings(invariant),
        ),
    ]
}
