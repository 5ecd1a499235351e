//! What a general kernel must do to a call's dot products, so that it need not ask at each tile.

use std::f64::consts::LOG2_E;

use crate::DType;
use crate::backend::gpu::select::{folds_scale, modifies_scores};
use crate::kernels::args::{
    BARE_FORM, BIASED_FORM, CAPPED_FORM, CapSeries, NO_FORM, SCALED_FORM, SLOPED_FORM,
    SOFT_CAP_SERIES_LIMIT, TANH_TERM1, TANH_TERM2, TANH_TERM3, Tiling,
};
use crate::kernels::hopper::Variant;
use crate::problem::Problem;

/// A tiling with only the fields on scores and masks. A launch that cannot stage the mask after all
/// takes back that and its form.
pub fn with_forms(problem: &Problem, variant: &Variant) -> Tiling {
    let (args, all) = (&problem.args, &problem.layouts);
    let cap = cap_series(args.scale.into(), args.softcap.into());
    let whole_form = match (args.softcap != 0.0, all.alibi_slopes.is_some()) {
        _ if !modifies_scores(problem) => BARE_FORM,
        _ if !folds_scale(args.scale) => NO_FORM,
        (false, false) => SCALED_FORM,
        (true, false) if cap.is_some() => CAPPED_FORM,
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
        modifies_scores: modifies_scores(problem).into(),
        has_patterns: has_patterns.into(),
        has_key_mask: has_key_mask.into(),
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
fn cap_series(scale: f64, cap: f64) -> Option<CapSeries> {
    let ratio = (scale / cap).powi(2);
    let term = |n, of_tanh| (scale * LOG2_E * f64::from(of_tanh) * ratio.powi(n)) as f32;
    let terms @ [c0, c1, c2, c3, limit] = [
        term(0, 1.0),
        term(1, TANH_TERM1),
        term(2, TANH_TERM2),
        term(3, TANH_TERM3),
        (f64::from(SOFT_CAP_SERIES_LIMIT).powi(2) / ratio) as f32,
    ];
    (terms.iter().all(|term| term.is_normal())).then_some(CapSeries {
        c0,
        c1,
        c2,
        c3,
        limit,
    })
}
