//! Seeded combinations of every feature, with lengths around every tile edge.

use fastrand::Rng;
use waveattn::DType;

use super::types::Mix;
use super::{Job, Scope, Spread};
use crate::case::recipe::{Keys, Mask, Recipe, Scores};
use crate::case::{Settings, Strides};

pub fn jobs(scope: Scope<'_>) -> Vec<Job> {
    let counts = if scope.is_emulated() {
        [50, 250, 500]
    } else {
        [125, 625, 6250]
    };
    let count = scope.random_cases.unwrap_or(counts[scope.depth as usize]);
    let most_work = if scope.is_emulated() { 4e7 } else { 1e8 };
    let dtypes = scope.dtypes();
    let job = |number: usize| {
        // The last fifth are of mixed types.
        let is_mixed = number >= count - count / 5;
        let draw = move |rng: &mut Rng| match is_mixed {
            true => mixed_recipe(rng),
            false => recipe(dtypes, rng),
        };
        let make = move |rng: &mut Rng| {
            let recipe = std::iter::repeat_with(|| draw(rng)).find(|r| r.work() <= most_work);
            let mut case = recipe.expect("the draws never end").build(rng);
            case.staging_mut().without_lse = one_in(6, rng);
            case
        };
        let suffix = if is_mixed { "-mixed" } else { "" };
        Job::new(format!("{number:05}{suffix}"), make).spread(Spread::Novel)
    };
    (0..count).map(job).collect()
}

fn pick<T: Copy>(choices: &[T], rng: &mut Rng) -> T {
    choices[rng.usize(..choices.len())]
}

fn one_in(times: u8, rng: &mut Rng) -> bool {
    rng.u8(..times) == 0
}

/// Mostly a multiple of 16 up to 256, or next to one.
fn length(rng: &mut Rng) -> usize {
    match rng.u8(..8) {
        0 => rng.usize(..16),
        1 => rng.usize(16..400),
        _ => 16 * rng.usize(1..=16) + rng.usize(..3) - 1,
    }
}

fn mixed_recipe(rng: &mut Rng) -> Recipe {
    let mix = pick(&Mix::all(), rng);
    recipe(&[mix.q], rng).stored_as(mix.kv)
}

fn recipe(dtypes: &[DType], rng: &mut Rng) -> Recipe {
    // Any one unusual feature sends a call to a general kernel, so the plain ones need their own.
    let is_plain = one_in(3, rng);
    let dtype = pick(dtypes, rng);
    let (head_dim, head_dim_v) = head_sizes(is_plain, rng);
    let heads_kv = pick(&[1, 1, 2, 3], rng);
    let mut recipe = Recipe {
        head_dim_v,
        scores: match rng.u8(..6) {
            0 => Scores::Rising(pick(&[4.0, 12.0, 60.0], rng)),
            1 => Scores::LateSpike,
            2 | 3 => Scores::Peaked,
            _ => Scores::Flat,
        },
        strides: pick(&[Strides::Contiguous, Strides::Aligned], rng),
        // Repeated rows would leave a narrow result too few independent values for the norm.
        broadcast: head_dim_v >= 32 && one_in(8, rng),
        v_in_k: head_dim_v <= head_dim && (head_dim == 576 || one_in(12, rng)),
        sinks: one_in(4, rng).then(|| pick(&[DType::F32, dtype], rng)),
        settings: settings(rng),
        ..Recipe::new(dtype, head_dim, 0, 0).heads(
            heads_kv * pick(&[1, 1, 1, 2, 3, 4, 5, 8, 12, 16, 20], rng),
            heads_kv,
        )
    };
    choose_sequences(&mut recipe, is_plain, rng);
    // With a scale of zero, all rows that see the same keys are equal. Where hundreds repeat one
    // row's rounding, even the correctly rounded result can break the bias bound.
    if recipe.settings.scale == Some(0.0) && recipe.lengths.iter().any(|&(len_q, _)| len_q > 32) {
        recipe.settings.scale = Some(0.05);
    }
    // So it can if a small scale leaves a spike 99.9% of the weight, which always rounds up to all.
    if recipe.scores == Scores::LateSpike && recipe.settings.scale.is_some() {
        recipe.scores = Scores::Peaked;
    }
    recipe.hiding.kv_starts = one_in(5, rng);
    if !is_plain {
        add_general_features(&mut recipe, rng);
    }
    recipe
}

fn head_sizes(is_plain: bool, rng: &mut Rng) -> (usize, usize) {
    let same = |size| (size, size);
    match rng.u8(..10) {
        kind if is_plain || kind < 3 => same(pick(&[64, 64, 128, 128, 256], rng)),
        3 | 4 => same(pick(
            &[8, 16, 32, 40, 48, 72, 80, 96, 112, 160, 192, 384, 512],
            rng,
        )),
        5 => pick(&[(192, 128), (576, 512), (64, 128), (128, 64)], rng),
        6 => same(length(rng).max(1)),
        7 => (rng.usize(1..=512), rng.usize(1..=512)),
        _ => (rng.usize(1..=140), rng.usize(1..=140)),
    }
}

fn settings(rng: &mut Rng) -> Settings {
    let far = [i64::MAX, i64::MIN, 1 << 31, -(1 << 31), (1 << 30) + 1];
    Settings {
        causal: Some(rng.bool()),
        query_offset: one_in(4, rng).then(|| match rng.u8(..10) {
            0 => pick(&far, rng),
            1..4 => 0,
            _ => length(rng) as i64 - 64,
        }),
        window_left: one_in(4, rng).then(|| length(rng) as u64 / 2),
        window_right: one_in(5, rng).then(|| length(rng) as u64 / 2),
        scale: one_in(5, rng).then(|| pick(&[0.0, -0.1, 0.02, 0.3], rng)),
        splits: one_in(3, rng).then(|| pick(&[1, 2, 3, 5, 8, 33, 5000], rng)),
        ..Settings::default()
    }
}

fn choose_sequences(recipe: &mut Recipe, is_plain: bool, rng: &mut Rng) {
    recipe.packed_q = one_in(4, rng);
    recipe.keys = match rng.u8(..if is_plain { 6 } else { 9 }) {
        0..4 => Keys::Dense,
        4 => Keys::Padded(pick(&[0, 1, 40], rng)),
        5 => Keys::Packed(pick(&[0, 0, 3], rng)),
        _ => Keys::Paged(pick(&[1, 3, 8, 16, 16, 24, 32, 64, 100, 256], rng)),
    };
    recipe.spare_rows = pick(&[0, 0, 1, length(rng)], rng);
    recipe.hiding.spare_queries = one_in(5, rng).then(|| pick(&[0, 1, 20], rng));
    let is_decode = one_in(4, rng);
    let lengths = |rng: &mut Rng| match is_decode {
        true => (
            pick(&[1, rng.usize(1..=16)], rng),
            length(rng) * rng.usize(1..=3),
        ),
        false => (length(rng), length(rng)),
    };
    let common = lengths(rng);
    let sequence = |rng: &mut Rng| {
        let own = lengths(rng);
        let len_q = if recipe.packed_q || recipe.hiding.spare_queries.is_some() {
            pick(&[own.0, own.0, 1, 0], rng)
        } else {
            common.0
        };
        (
            len_q,
            if recipe.keys == Keys::Dense {
                common.1
            } else {
                own.1
            },
        )
    };
    recipe.lengths = (0..pick(&[1, 1, 2, 3, 5], rng))
        .map(|_| sequence(rng))
        .collect();
}

fn add_general_features(recipe: &mut Recipe, rng: &mut Rng) {
    let floats = [DType::F32, recipe.dtype];
    let axes = |rng: &mut Rng| [rng.bool(), rng.bool(), rng.bool(), !one_in(8, rng)];
    recipe.mask = one_in(3, rng).then(|| Mask {
        dtype: pick(&[DType::Bool, pick(&floats, rng)], rng),
        axes: axes(rng),
    });
    recipe.hiding.squares = rng.bool().then(|| pick(&[16, 40, 64, 128], rng));
    recipe.hiding.tail_mask = one_in(8, rng);
    recipe.hiding.block_mask = one_in(5, rng).then(|| axes(rng));
    let side = |rng: &mut Rng| pick(&[1, 3, 16, 32, 64, 100, u64::MAX], rng);
    recipe.settings.mask_block = recipe.hiding.block_mask.map(|_| [side(rng), side(rng)]);
    recipe.settings.chunk = one_in(6, rng).then(|| side(rng));
    recipe.settings.batch_invariant = one_in(12, rng).then_some(true);
    recipe.alibi = one_in(4, rng).then(|| pick(&floats, rng));
    recipe.slopes_by_sequence = rng.bool();
    recipe.settings.softcap = one_in(4, rng).then(|| pick(&[1.0, 5.0, 50.0], rng));
    recipe.strides = pick(
        &[
            recipe.strides,
            recipe.strides,
            Strides::Shifted,
            Strides::Arbitrary,
        ],
        rng,
    );
}
