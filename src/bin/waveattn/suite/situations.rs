//! The situations whose result `docs/meaning.md` promises.

use fastrand::Rng;
use waveattn::DType;

use super::{Depth, Job, Scope};
use crate::case::recipe::{Keys, Recipe};
use crate::case::{Array, Case, Demand, Settings};

const KEYS: usize = 150;

/// Keys in the first and the last tile.
const CHOSEN_KEYS: [usize; 2] = [3, KEYS - 2];

type Make = fn(Recipe, &mut Rng) -> Case;

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    let situations: [(&str, Make); 20] = [
        ("before-all-keys", |recipe, rng| {
            before_all_keys(recipe).build(rng)
        }),
        ("only-the-sink", only_the_sink),
        ("keys-of-minus-infinity", keys_of_minus_infinity),
        ("extreme-mask", extreme_mask),
        ("extreme-sinks", extreme_sinks),
        ("huge-scores", |recipe, rng| huge_scores(recipe, 1.0, rng)),
        ("huge-negative-scores", |recipe, rng| {
            huge_scores(recipe, -1.0, rng)
        }),
        ("largest-scale", |recipe, rng| {
            steered(recipe, f32::MAX, [1.0, 1.0], rng)
        }),
        ("huge-scores-capped", huge_scores_capped),
        ("alibi-far-after", |recipe, rng| {
            far_alibi(recipe, 1 << 30, None).build(rng)
        }),
        ("alibi-far-with-sinks", |recipe, rng| {
            far_alibi(recipe, 1 << 30, Some(DType::F32)).build(rng)
        }),
        ("alibi-far-before", |recipe, rng| {
            far_alibi(recipe, -1 << 33, None).build(rng)
        }),
        ("nan-in-a-query", |recipe, rng| nan_in(recipe, "q", 1, rng)),
        ("nan-in-a-key", nan_in_a_key),
        ("nan-in-a-value", |recipe, rng| {
            nan_in(recipe, "v", KEYS / 2, rng)
        }),
        ("no-sequences", |recipe, rng| recipe.batch(0).build(rng)),
        ("no-queries", |recipe, rng| {
            Recipe {
                lengths: vec![(0, KEYS)],
                ..recipe
            }
            .build(rng)
        }),
        ("no-keys-padded", |recipe, rng| {
            without_keys(recipe, Keys::Padded(40)).build(rng)
        }),
        ("no-keys-packed", |recipe, rng| {
            without_keys(recipe, Keys::Packed(0)).build(rng)
        }),
        ("no-keys-paged", |recipe, rng| {
            without_keys(recipe, Keys::Paged(16)).build(rng)
        }),
    ];
    let shapes = [
        ("prefill", 40, None),
        ("decode", 4, None),
        ("split", 4, Some(3)),
    ];
    let mut jobs = Vec::new();
    for (variant, (dtype, head_dim)) in scope.variants().enumerate() {
        for (number, (shape, len_q, splits)) in shapes.into_iter().enumerate() {
            // A quick run gives each type some of the shapes.
            let is_quick = (variant + number).is_multiple_of(2);
            let depth = scope.emulated_from(if is_quick {
                Depth::Quick
            } else {
                Depth::Standard
            });
            let settings = Settings {
                splits,
                ..Settings::default()
            };
            let recipe = Recipe::new(dtype, head_dim, len_q, KEYS)
                .heads(2, 2)
                .settings(settings);
            jobs.extend(situations.map(|(name, make)| {
                let recipe = recipe.clone();
                let strict =
                    move |rng: &mut Rng| make(recipe.clone(), rng).demanding(Demand::Strict);
                Job::new(format!("{name}-{shape}-{dtype}"), strict).starting_at(depth)
            }));
        }
    }
    jobs
}

/// The bias is so large that f32 cannot add a dot product to it.
fn far_alibi(mut recipe: Recipe, offset: i64, sinks: Option<DType>) -> Recipe {
    recipe.settings.query_offset = Some(offset);
    Recipe {
        alibi: Some(DType::F32),
        sinks,
        ..recipe
    }
}

/// The first two queries come before every key.
fn before_all_keys(mut recipe: Recipe) -> Recipe {
    (recipe.settings.causal, recipe.settings.query_offset) = (Some(true), Some(-2));
    recipe
}

fn only_the_sink(recipe: Recipe, rng: &mut Rng) -> Case {
    Recipe {
        sinks: Some(DType::F32),
        ..before_all_keys(recipe)
    }
    .build(rng)
}

fn without_keys(recipe: Recipe, keys: Keys) -> Recipe {
    Recipe {
        lengths: vec![(recipe.lengths[0].0, 0); 2],
        keys,
        ..recipe
    }
}

/// Sets the first element of each row, given its token and head, and clears the others.
fn set_rows(array: &mut Array, first: impl Fn(usize, usize) -> f64) {
    let &[_, _, heads, size] = array.shape() else {
        unreachable!("these cases are dense")
    };
    *array = Array::from_fn(array.dtype(), array.shape(), |n| match n % size {
        0 => first(n / size / heads, n / size % heads),
        _ => 0.0,
    });
}

/// All of the first head's scores are minus infinity, and the second head's up to its last tiles.
fn keys_of_minus_infinity(recipe: Recipe, rng: &mut Rng) -> Case {
    let mut case = recipe.build(rng);
    set_rows(case.tensor_mut("q"), |_, _| 1.0);
    set_rows(case.tensor_mut("k"), |j, head| {
        if head == 1 && j >= KEYS - 20 {
            1.0
        } else {
            f64::NEG_INFINITY
        }
    });
    case
}

/// Rows take turns: all the least `f32`; that but for two keys; two keys at the greatest `f32` and
/// the rest at the least; and minus infinity but for two keys at the least.
fn extreme_mask(recipe: Recipe, rng: &mut Rng) -> Case {
    let (least, greatest) = (f64::from(f32::MIN), f64::from(f32::MAX));
    let rows = [
        [least, least],
        [least, 0.0],
        [least, greatest],
        [f64::NEG_INFINITY, least],
    ];
    let mask = Array::from_fn(DType::F32, &[recipe.lengths[0].0, KEYS], |n| {
        rows[n / KEYS % rows.len()][usize::from(CHOSEN_KEYS.contains(&(n % KEYS)))]
    });
    recipe.build(rng).with("mask", mask)
}

fn extreme_sinks(recipe: Recipe, rng: &mut Rng) -> Case {
    let values = [f32::MAX, f32::MIN, f32::NEG_INFINITY, 100.0];
    let sinks = Array::from_fn(DType::F32, &[values.len()], |h| values[h].into());
    before_all_keys(recipe)
        .heads(values.len(), 1)
        .build(rng)
        .with("sinks", sinks)
}

/// Two keys score `scale * q * k` and the rest half of that. Odd queries have the opposite sign.
fn steered(recipe: Recipe, scale: f32, [q, k]: [f64; 2], rng: &mut Rng) -> Case {
    let mut case = recipe.build(rng);
    set_rows(case.tensor_mut("q"), |i, _| [q, -q][i % 2]);
    set_rows(case.tensor_mut("k"), |j, _| {
        if CHOSEN_KEYS.contains(&j) { k } else { k / 2.0 }
    });
    case.settings.scale = Some(scale);
    case
}

/// The scores are finite in `f32`, but would not be once multiplied by `log2(e)`.
fn huge_scores(recipe: Recipe, sign: f32, rng: &mut Rng) -> Case {
    match recipe.dtype {
        DType::F16 => steered(recipe, sign * 2_f32.powi(97), [32_768.0, 57_344.0], rng),
        _ => steered(recipe, sign, [2_f64.powi(63), 1.75 * 2_f64.powi(64)], rng),
    }
}

fn huge_scores_capped(recipe: Recipe, rng: &mut Rng) -> Case {
    let mut case = huge_scores(recipe, 1.0, rng);
    case.settings.softcap = Some(0.5);
    case
}

/// One element of the first head is NaN, and the second head must not notice.
fn nan_in(recipe: Recipe, tensor: &str, token: usize, rng: &mut Rng) -> Case {
    let mut case = recipe.build(rng);
    case.tensor_mut(tensor)
        .set(token * 2 * recipe.head_dim + 5, f64::NAN);
    case
}

/// Only the last two queries see the key.
fn nan_in_a_key(mut recipe: Recipe, rng: &mut Rng) -> Case {
    recipe.settings.causal = Some(true);
    nan_in(recipe, "k", KEYS - 2, rng)
}
