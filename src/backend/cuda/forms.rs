//! What a general kernel must do to a call's dot products, so that it need not ask at each tile.

use std::f64::consts::LOG2_E;

use crate::DType;
use crate::backend::gpu::select::{folds_scale, has_score_terms};
use crate::kernels::args::{
    BARE_FORM, BIASED_FORM, CAPPED_FORM, Cap, FAR, NO_FORM, SCALED_FORM, SLOPED_FORM,
    SOFT_CAP_SERIES_LIMIT, TANH_TERM1, TANH_TERM2, TANH_TERM3, Tiling,
};
use crate::kernels::hopper::Variant;
use crate::problem::Problem;

/// In bf16 the capped form takes the hardware's tanh, or the series cut to these terms. Over all of
/// `f32` on an H100 the former is off by at most 8e-6, and the latter by less, so up to this cap a score
/// is off by under an eighth of the type's `eps`.
const ROUGH_TANH_TERMS: [f32; 3] = [-0.332_789_5, 0.122_112_12, 0.0];
const MOST_ROUGH_CAP: f32 = 100.0;
/// Fewer steps gain more from keeping to one copy of the code, which stays in the cache. A general
/// kernel has more code, and needs twice as many.
const LEAST_STEADY_STEPS: i32 = 4;

/// A tiling with only the fields on scores and masks. A launch that cannot stage the mask after all
/// takes back that and its form.
pub fn with_forms(problem: &Problem, variant: &Variant) -> Tiling {
    let (args, all) = (&problem.args, &problem.layouts);
    let has_factors = all.k_scale.is_some() || args.dtype == DType::F32;
    let scale = if has_factors { 1.0 } else { args.scale };
    let modifies_scores = !folds_scale(scale) || has_score_terms(problem);
    let is_rough = problem.half_type() == DType::Bf16;
    let has_form = all.alibi_slopes.is_none()
        && folds_scale(scale)
        && (!is_rough || args.softcap <= MOST_ROUGH_CAP);
    let series = if is_rough && has_form {
        ROUGH_TANH_TERMS
    } else {
        [TANH_TERM1, TANH_TERM2, TANH_TERM3]
    };
    let cap = cap_terms(scale.into(), args.softcap.into(), series);
    let whole_form = match (args.softcap != 0.0, all.alibi_slopes.is_some()) {
        _ if !modifies_scores => BARE_FORM,
        _ if !folds_scale(scale) => NO_FORM,
        (false, false) => SCALED_FORM,
        (true, false) if has_form && cap.is_some() => CAPPED_FORM,
        (false, true) => SLOPED_FORM,
        _ => NO_FORM,
    };
    // Spare rows would get entries that are not an invariant sequence's own.
    let stages_mask = all.mask.is_some()
        && !problem.batch_invariant
        && variant.tile_keys * args.mask_dtype.size() as u32 <= variant.mask_bytes;
    let has_patterns = all.block_mask.is_some() || all.tail_mask.is_some();
    let is_bias = args.mask_dtype == args.dtype && whole_form == SCALED_FORM && !has_patterns;
    let booleans = [
        (
            all.mask.is_some() && args.mask_dtype == DType::Bool,
            args.mask,
        ),
        (all.block_mask.is_some(), args.masks.patterns[0].entries),
        (all.tail_mask.is_some(), args.masks.patterns[1].entries),
    ];
    let has_key_mask = (booleans.iter()).any(|(is_given, mask)| *is_given && mask.token == 0);
    Tiling {
        stages_mask: stages_mask.into(),
        modifies_scores: modifies_scores.into(),
        has_factors: has_factors.into(),
        factor_scale: args.scale,
        has_patterns: has_patterns.into(),
        has_key_mask: has_key_mask.into(),
        least_steady_steps: match whole_form {
            BARE_FORM => LEAST_STEADY_STEPS << u8::from(variant.general),
            _ => FAR,
        },
        whole_form,
        masked_form: if stages_mask && is_bias {
            BIASED_FORM
        } else {
            NO_FORM
        },
        cap: cap.unwrap_or_default(),
        ..Tiling::default()
    }
}

/// Gives none unless `f32` holds every term.
fn cap_terms(scale: f64, cap: f64, series: [f32; 3]) -> Option<Cap> {
    let narrow = |term: f64| Some(term as f32).filter(|term| term.is_normal());
    let ratio = (scale / cap).powi(2);
    let term = |n, of_tanh: f32| match of_tanh {
        0.0 => Some(0.0),
        _ => narrow(scale * LOG2_E * f64::from(of_tanh) * ratio.powi(n)),
    };
    Some(Cap {
        inner: narrow(scale / cap)?,
        c0: term(0, 1.0)?,
        c1: term(1, series[0])?,
        c2: term(2, series[1])?,
        c3: term(3, series[2])?,
        limit: narrow(f64::from(SOFT_CAP_SERIES_LIMIT).powi(2) / ratio)?,
    })
}
