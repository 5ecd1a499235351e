//! A call, validated once into the form that every back end consumes.

mod band;
mod bind;
mod divisor;
mod indices;
mod masks;
mod shapes;
mod types;

pub(crate) use band::Visibility;
pub(crate) use bind::{lse_rows, rows, stride_from_end, table};
pub(crate) use indices::{check_indices, check_offsets};
pub(crate) use shapes::{expect_shape, packed_batch, paged_capacity};
pub(crate) use types::{expect_dtype, scale_table};

use crate::kernels::args::AttentionArgs;
use crate::layout::Axes;
use crate::{DType, Error, Inputs, Layout, Options, Result, Schedule};

/// Splits are merged by their top scores, which f32 rounds too coarsely beside more ALiBi distance.
const MOST_SPLIT_EXCESS: f32 = (1 << 22) as f32;

/// A valid call without its addresses.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub layouts: Inputs<Layout>,
    /// All that a kernel needs but for addresses, the outputs' strides and the grid.
    pub args: AttentionArgs,
    /// Of every sequence alike, which an invariant call must not have.
    pub splits: Option<u32>,
    pub schedule: Option<Schedule>,
    pub batch_invariant: bool,
}

impl Problem {
    pub fn new<T: AsRef<Layout>>(inputs: &Inputs<T>, options: &Options) -> Result<Self> {
        let layouts = inputs.try_map(|_, tensor| Ok(tensor.as_ref().clone()))?;
        let mut args = shapes::describe(&layouts)?;
        masks::describe(&layouts, options, &mut args)?;
        band::describe(options, layouts.alibi_slopes.is_some(), &mut args)?;
        args.scale = options
            .scale
            .unwrap_or(f64::from(args.head_dim).sqrt().recip() as f32);
        if !args.scale.is_finite() {
            return Err(Error::value("scale", args.scale, "must be finite"));
        }
        if let Some(cap) = options.softcap {
            if !(cap.is_normal() && cap > 0.0) {
                let rule = "must be positive, finite and not subnormal; leave it out for no cap";
                return Err(Error::value("softcap", format!("{cap:?}"), rule));
            }
            args.softcap = cap;
        }
        if options.splits == Some(0) {
            return Err(Error::value("splits", 0, "must be at least 1"));
        }
        let mut problem = Problem {
            layouts,
            args,
            splits: options.splits,
            schedule: options.schedule,
            batch_invariant: options.batch_invariant,
        };
        if problem.batch_invariant || !problem.may_split() {
            problem.splits = Some(1);
        }
        Ok(problem)
    }

    pub fn may_split(&self) -> bool {
        self.args.band.excess <= MOST_SPLIT_EXCESS
    }

    pub fn dtype(&self) -> DType {
        self.layouts.q.dtype()
    }

    /// Whether q, k and v are not all of one type.
    pub fn is_mixed(&self) -> bool {
        [self.args.k_dtype, self.args.v_dtype] != [self.dtype(); 2]
    }

    /// The type that a GPU multiplies in: the call's 16-bit type, or `f16` if it has none.
    pub fn half_type(&self) -> DType {
        match [self.dtype(), self.args.k_dtype, self.args.v_dtype].contains(&DType::Bf16) {
            true => DType::Bf16,
            false => DType::F16,
        }
    }

    pub fn has_packed_queries(&self) -> bool {
        self.layouts.cu_seqlens_q.is_some()
    }

    /// Whether there is nothing to write. Back ends never launch such a problem.
    pub fn is_empty(&self) -> bool {
        self.layouts.q.is_empty()
    }

    pub fn out_shape(&self) -> Axes<usize> {
        let mut shape = Axes::from_slice(self.layouts.q.shape());
        shape.pop();
        shape.push(self.args.head_dim_v as usize);
        shape
    }

    pub fn lse_shape(&self) -> Axes<usize> {
        lse_shape(self.layouts.q.shape())
    }
}

/// The shape of the lse that goes with a valid `q` or `out`: heads before tokens, no head size.
pub(crate) fn lse_shape(rows_shape: &[usize]) -> Axes<usize> {
    let rank = rows_shape.len() - 1;
    let mut shape = Axes::from_slice(&rows_shape[..rank]);
    shape.swap(rank - 2, rank - 1);
    shape
}
