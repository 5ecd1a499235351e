//! Which kernels can run a problem, best first. Pure functions.

use super::geometry::{Geometry, Sizes, box_keys};
use super::kernels::Built;
use super::tensor_map::Source;
use super::variants::{GROUP_ROWS, MOST_VALUE_COLUMNS, Variant};
use crate::args::LEAST_FOLDED_SCALE;
use crate::problem::Problem;
use crate::{DType, DeviceInfo, Error, Result};

#[derive(Clone, Copy)]
pub struct Choice {
    pub built: &'static Built,
    pub geometry: Geometry,
}

/// The default comes first, and the general kernel last.
pub fn eligible(
    problem: &Problem,
    table: &'static [Built],
    device: &DeviceInfo,
) -> Result<Vec<Choice>> {
    let args = &problem.args;
    let unsupported = |feature: String| Error::unsupported(device.id, feature);
    if problem.dtype() == DType::F32 {
        return Err(unsupported(
            "f32 tensors; use f16 or bf16, or the CPU".into(),
        ));
    }
    if let Some(schedule) = problem.schedule {
        return Err(unsupported(format!(
            "schedule {schedule}, which is a Radeon's"
        )));
    }
    // Of the kernels of one kind, those that pad the head least.
    let tightest = |is_of_kind: &dyn Fn(&Variant) -> bool| -> Result<Vec<Choice>> {
        let fitting = table.iter().filter(|Built { variant, .. }| {
            is_of_kind(variant)
                && variant.bf16 == (problem.dtype() == DType::Bf16)
                && variant.head_dim >= args.head_dim as u32
                && variant.head_dim_v >= MOST_VALUE_COLUMNS.min(args.head_dim_v as u32)
        });
        let least = fitting.clone().map(|built| built.variant.head_dim).min();
        (fitting.filter(|built| Some(built.variant.head_dim) == least))
            .map(|built| {
                Ok(Choice {
                    built,
                    geometry: Geometry::new(problem, &built.variant, device)?,
                })
            })
            .collect()
    };

    let general = tightest(&|variant| variant.general)?;
    if general.is_empty() {
        let head_dim = args.head_dim;
        return Err(unsupported(format!(
            "head size {head_dim} in q and k; the most is 576"
        )));
    }
    let is_plain = |variant: &Variant| !variant.general && suits_plain(problem, variant);
    let mut prefill = tightest(&|variant| is_plain(variant) && variant.consumers > 1)?;
    prefill.sort_by(|a, b| prefill_cost(a).total_cmp(&prefill_cost(b)));
    let decode = tightest(&|variant| is_plain(variant) && variant.consumers == 1)?;
    let sizes = Sizes::of(problem);
    Ok(
        match sizes.queries * sizes.heads_per_kv_head <= GROUP_ROWS.into() {
            true => [decode, prefill, general].concat(),
            false => [prefill, decode, general].concat(),
        },
    )
}

/// A third consumer fills the gaps that two leave, so its rows come cheaper than theirs.
fn prefill_cost(Choice { built, geometry }: &Choice) -> f64 {
    const THREE_CONSUMERS_COST: f64 = 1.17;
    // What a turn costs besides its keys, in keys.
    const TURN_COST: u32 = 32;
    let rows_cost = if built.variant.consumers == 3 {
        THREE_CONSUMERS_COST
    } else {
        1.0
    };
    geometry.estimate * f64::from(built.variant.tile_keys + TURN_COST) * rows_cost
}

/// Whether a plain kernel will do, provided that the addresses and `out` turn out to be aligned.
fn suits_plain(problem: &Problem, variant: &Variant) -> bool {
    let (args, layouts) = (&problem.args, &problem.layouts);
    let sources = Source::all(
        args,
        problem.has_packed_queries(),
        layouts.cu_seqlens_k.is_some(),
    );
    (LEAST_FOLDED_SCALE..=LEAST_FOLDED_SCALE.recip()).contains(&args.scale)
        && args.softcap == 0.0
        && layouts.mask.is_none()
        && layouts.alibi_slopes.is_none()
        && args.head_dim_v % 8 == 0
        && sources.iter().all(Source::suits_tma)
        && box_keys(problem, variant).is_some()
}
