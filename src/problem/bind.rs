//! Joins a validated problem with the tensors of one launch.

use super::{Problem, check_indices, expect_dtype, expect_shape};
use crate::kernels::args::{AttentionArgs, Rows, Table};
use crate::{DType, DeviceId, Error, Inputs, Layout, Outputs, Result, Tensor};

impl Problem {
    /// The kernel's arguments, if the tensors are on `device` and are those that were planned for.
    pub fn bind(
        &self,
        device: DeviceId,
        inputs: &Inputs<Tensor<'_>>,
        outputs: &Outputs<'_>,
    ) -> Result<AttentionArgs> {
        self.check_inputs(device, inputs)?;
        let address = |tensor: &Option<Tensor<'_>>| tensor.as_ref().map_or(0, Tensor::address);
        let mut args = self.args;
        args.q.address = inputs.q.address();
        args.k.address = inputs.k.address();
        args.v.address = inputs.v.address();
        args.mask.address = address(&inputs.mask);
        args.masks.patterns[0].entries.address = address(&inputs.block_mask);
        args.masks.patterns[1].entries.address = address(&inputs.tail_mask);
        args.masks.q_lens.address = address(&inputs.q_lens);
        args.masks.kv_starts.address = address(&inputs.kv_starts);
        args.alibi_slopes.address = address(&inputs.alibi_slopes);
        args.sinks.address = address(&inputs.sinks);
        args.k_scale.address = address(&inputs.k_scale);
        args.v_scale.address = address(&inputs.v_scale);
        args.sequences.kv_lens.address = address(&inputs.kv_lens);
        args.sequences.cu_seqlens_q.address = address(&inputs.cu_seqlens_q);
        args.sequences.cu_seqlens_k.address = address(&inputs.cu_seqlens_k);
        args.sequences.block_table.address = address(&inputs.block_table);

        let out = outputs.out.view();
        out.expect_on("out", device)?;
        expect_dtype("out", out.layout(), &[self.dtype()])?;
        expect_shape(
            "out",
            out.layout(),
            &self.out_shape(),
            "q's shape with v's head size",
        )?;
        args.out = rows(out.layout(), out.address());
        if let Some(lse) = outputs.lse.as_ref().map(|lse| lse.view()) {
            lse.expect_on("lse", device)?;
            expect_dtype("lse", lse.layout(), &[DType::F32])?;
            expect_shape(
                "lse",
                lse.layout(),
                &self.lse_shape(),
                "heads before queries",
            )?;
            args.lse = lse_rows(lse.layout(), lse.address());
        }
        Ok(args)
    }

    fn check_inputs(&self, device: DeviceId, inputs: &Inputs<Tensor<'_>>) -> Result<()> {
        for ((name, given), (_, planned)) in inputs.slots().zip(self.layouts.slots()) {
            let is_as_planned = match (given, planned) {
                (Some(given), Some(planned)) => given.layout().is_equivalent(planned),
                _ => given.is_none() && planned.is_none(),
            };
            if !is_as_planned {
                let describe = |l: Option<&Layout>| l.map_or("absent".into(), Layout::to_string);
                let rule = format!("in the plan it is {}", describe(planned));
                return Err(Error::value(
                    name,
                    describe(given.map(Tensor::layout)),
                    rule,
                ));
            }
            given.map_or(Ok(()), |tensor| tensor.expect_on(name, device))?;
        }
        if device == DeviceId::Cpu {
            check_indices(self, inputs)?;
        }
        Ok(())
    }
}

/// The stride of the `n`th axis from the end, or 0 if there is none.
pub(crate) fn stride_from_end(layout: &Layout, n: usize) -> i64 {
    layout
        .shape()
        .len()
        .checked_sub(n)
        .map_or(0, |axis| layout.byte_stride(axis))
}

/// For `[batch, token, head, element]`, or the same without a batch.
pub(crate) fn rows(layout: &Layout, address: u64) -> Rows {
    let [batch, token, head, element] = [4, 3, 2, 1].map(|n| stride_from_end(layout, n));
    Rows {
        address,
        batch,
        token,
        head,
        element,
    }
}

/// For `[batch, head, token]`, or the same without a batch.
pub(crate) fn lse_rows(layout: &Layout, address: u64) -> Rows {
    let [batch, head, token] = [3, 2, 1].map(|n| stride_from_end(layout, n));
    Rows {
        address,
        batch,
        token,
        head,
        element: 0,
    }
}

/// For `[row]` or `[row, column]`.
pub(crate) fn table(layout: &Layout, address: u64) -> Table {
    let column = if layout.shape().len() > 1 {
        layout.byte_stride(1)
    } else {
        0
    };
    Table {
        address,
        row: layout.byte_stride(0),
        column,
    }
}
