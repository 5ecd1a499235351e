//! Which kernels can run a problem. These are pure functions.

use super::architecture::{Architecture, Entry};
use super::jobs::Sizes;
use crate::kernels::args::LEAST_FOLDED_SCALE;
use crate::kernels::table::{DTYPES, Kernel, Role};
use crate::problem::Problem;
use crate::{DType, DeviceInfo, Error, Result};

/// Those of the `built` kernels that can run `problem`, the default first.
pub fn eligible<A: Architecture>(
    problem: &Problem,
    built: &[Entry<A>],
    device: &DeviceInfo,
) -> Result<Vec<Entry<A>>> {
    let (args, layouts, dtype) = (&problem.args, &problem.layouts, problem.dtype());
    let unsupported = |feature: String| Err(Error::unsupported(device.id, feature));
    if !problem.is_mixed() && !DTYPES.contains(&dtype) {
        let dtypes = DTYPES.map(|dtype| dtype.to_string()).join(" or ");
        return unsupported(format!("{dtype} tensors; use {dtypes}, or the CPU"));
    }
    if [args.k_dtype, args.v_dtype].contains(&DType::F32) {
        return unsupported("f32 keys or values; use 16 bits or fewer, or the CPU".into());
    }
    let schedule = problem.schedule.map(|schedule| schedule.to_string());
    let holds = |kernel: Entry<A>| {
        kernel.dtype == problem.half_type()
            && kernel.is_mixed == problem.is_mixed()
            && kernel.head_dim >= args.head_dim as u32
            && kernel.head_dim_v >= A::VALUE_COLUMNS_PER_LAUNCH.min(args.head_dim_v as u32)
            && schedule
                .as_ref()
                .is_none_or(|schedule| schedule == kernel.kind)
    };
    // Which other kernels suit a call depends on its sizes and its alignment.
    let is_in_role = |k: Entry<A>, role| {
        k.role == role
            && (role == Role::General
                || !problem.batch_invariant
                || A::has_general_bits(problem, k))
    };
    let has_plain_scores = folds_scale(args.scale)
        && !has_score_terms(problem)
        && args.masks.chunk == 0
        && layouts.mask.is_none()
        && layouts.block_mask.is_none()
        && layouts.tail_mask.is_none();
    // Of the kernels in one role, those that pad the head least.
    let tightest = |role| {
        let mut kernels = built.to_vec();
        kernels.retain(|k| {
            is_in_role(k, role)
                && holds(k)
                && (k.is_general || has_plain_scores)
                && A::suits(problem, k)
        });
        let rulers = kernels.iter().filter(|kernel| A::rules_out_larger(kernel));
        let least = rulers.map(|kernel| kernel.head_dim).min();
        kernels.retain(|kernel| least.is_none_or(|least| kernel.head_dim <= least));
        kernels
    };
    let [mut plain, general, decode] = [Role::Plain, Role::General, Role::Decode].map(tightest);
    let Some(fallback) = general.first() else {
        return unsupported(match A::table(&device.target).iter().any(|k| k.role == Role::General && holds(k)) {
            true => "this call in a build that has only some kernels; rebuild without WAVEATTN_KERNELS".into(),
            false => A::refusal(problem),
        });
    };
    plain.retain(|kernel| kernel.head_dim <= fallback.head_dim);
    // Floats that are not negative sort as their bits do.
    plain.sort_by_cached_key(|kernel| A::cost(problem, kernel, device).to_bits());
    // With more rows than the decode kernel's, a prefill kernel reads the keys fewer times.
    let rows = Sizes::of(problem).rows_per_kv_head();
    let is_favoured = (decode.first()).is_some_and(|k| A::favours_decode(problem, k, device));
    Ok(
        match is_favoured || decode.iter().all(|kernel| rows <= kernel.rows.into()) {
            true => [decode, plain, general].concat(),
            false => [plain, general, decode].concat(),
        },
    )
}

pub fn folds_scale(scale: f32) -> bool {
    (LEAST_FOLDED_SCALE..=LEAST_FOLDED_SCALE.recip()).contains(&scale)
}

/// Whether anything but the scale comes between a dot product and its score.
pub fn has_score_terms(problem: &Problem) -> bool {
    let (args, layouts) = (&problem.args, &problem.layouts);
    args.softcap != 0.0
        || layouts.alibi_slopes.is_some()
        || (layouts.mask.is_some() && args.mask_dtype != DType::Bool)
}

/// What runs in place of `chosen` when an address turns out to be unaligned, if anything need.
pub fn general_twin<'a, V>(
    chosen: &Kernel<V>,
    eligible: &[&'a Kernel<V>],
) -> Option<&'a Kernel<V>> {
    let general = eligible
        .iter()
        .filter(|kernel| kernel.role == Role::General && !chosen.is_general);
    general
        .min_by_key(|kernel| kernel.kind != chosen.kind)
        .copied()
}
