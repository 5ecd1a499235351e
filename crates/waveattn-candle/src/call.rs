//! The one operation behind every function.

use std::cell::Cell;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp3, DType, Layout, Result, Shape, Storage, StorageRef, Tensor,
    bail,
};
use waveattn::{Inputs, Options, Tensor as View};

use crate::convert::{FLOATS, STORED, expect_dtype};

thread_local! {
    pub(crate) static LAST_KERNEL: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// The kernel of this thread's latest attention that succeeded, for reports and tests. The names may
/// change between releases.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// let x = Tensor::ones((1, 4, 2, 64), DType::F32, &Device::Cpu)?;
/// waveattn_candle::flash_attn(&x, &x, &x, 0.125, true)?;
/// assert!(waveattn_candle::last_kernel().is_some_and(|name| name.starts_with("cpu-")));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn last_kernel() -> Option<&'static str> {
    LAST_KERNEL.get()
}

/// An input beside `q`, `k` and `v`.
#[derive(Clone, Copy)]
pub(crate) enum Extra {
    AlibiSlopes,
    QueryOffsets,
    KeyOffsets,
    KeyLengths,
    BlockTable,
}

impl Extra {
    /// The argument that it comes from, and the types that it may have.
    fn describe(self) -> (&'static str, &'static [DType]) {
        match self {
            Extra::AlibiSlopes => ("alibi_slopes", FLOATS),
            Extra::QueryOffsets => ("seqlens_q", &[DType::U32]),
            Extra::KeyOffsets | Extra::KeyLengths => ("seqlens_k", &[DType::U32]),
            Extra::BlockTable => ("block_table", &[DType::U32, DType::I32]),
        }
    }

    fn attach<'a>(self, inputs: Inputs<View<'a>>, view: View<'a>) -> Inputs<View<'a>> {
        match self {
            Extra::AlibiSlopes => inputs.alibi_slopes(view),
            Extra::QueryOffsets => inputs.cu_seqlens_q(view),
            Extra::KeyOffsets => inputs.cu_seqlens_k(view),
            Extra::KeyLengths => inputs.kv_lens(view),
            Extra::BlockTable => inputs.block_table(view),
        }
    }
}

/// Everything about a call but `q`, `k` and `v`, which candle hands to an operation itself.
pub(crate) struct Call {
    pub options: Options,
    extras: Vec<(Extra, Tensor)>,
}

/// A tensor as candle hands it to an operation.
pub(crate) type Operand<'a, S> = (&'a S, &'a Layout);

impl Call {
    pub fn new(scale: f32, left: Option<usize>, right: Option<usize>, softcap: f32) -> Call {
        let mut options = Options::new().scale(scale);
        if let Some(keys) = left {
            options = options.window_left(keys as u64);
        }
        options = match right {
            Some(0) => options.causal(true),
            Some(keys) => options.window_right(keys as u64),
            None => options,
        };
        if softcap != 0.0 {
            options = options.softcap(softcap);
        }
        Call {
            options,
            extras: Vec::new(),
        }
    }

    pub fn with<'a>(mut self, extra: Extra, tensor: impl Into<Option<&'a Tensor>>) -> Call {
        self.extras
            .extend(tensor.into().map(|tensor| (extra, tensor.clone())));
        self
    }

    pub fn run(self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let qkv = [(("q", FLOATS), q), (("k", STORED), k), (("v", STORED), v)];
        let extras = (self.extras.iter()).map(|(extra, tensor)| (extra.describe(), tensor));
        for ((name, dtypes), tensor) in qkv.into_iter().chain(extras) {
            expect_dtype(name, tensor.dtype(), dtypes)?;
            let (own, needed) = (tensor.device().location(), q.device().location());
            if own != needed {
                bail!("{name} is on {own:?}, but q is on {needed:?}");
            }
        }
        // Unlike `apply_op3_no_bwd`, this makes `backward` fail rather than lose the gradients.
        q.apply_op3(k, v, self)
    }

    /// Keeps the extra inputs from being written while the result lives.
    pub fn lock_extras(&self) -> LockedExtras<'_> {
        let locked = (self.extras.iter()).map(|(extra, tensor)| {
            let (storage, layout) = tensor.storage_and_layout();
            (*extra, storage, layout)
        });
        LockedExtras(locked.collect())
    }
}

pub(crate) struct LockedExtras<'a>(Vec<(Extra, StorageRef<'a>, &'a Layout)>);

impl LockedExtras<'_> {
    /// Borrows all of a call's tensors with `view`. They lie in the kind of storage that `pick` finds.
    pub fn inputs<'a, S>(
        &'a self,
        [q, k, v]: [Operand<'a, S>; 3],
        pick: fn(&Storage) -> Option<&S>,
        mut view: impl FnMut(&str, Operand<'a, S>) -> Result<View<'a>>,
    ) -> Result<Inputs<View<'a>>> {
        let mut inputs = Inputs::new(view("q", q)?, view("k", k)?, view("v", v)?);
        for (extra, storage, layout) in &self.0 {
            let storage = pick(storage).expect("`run` found every tensor on q's device");
            inputs = extra.attach(inputs, view(extra.describe().0, (storage, layout))?);
        }
        Ok(inputs)
    }
}

impl CustomOp3 for Call {
    fn name(&self) -> &'static str {
        "waveattn"
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        crate::cpu::attend(self, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        q: &CudaStorage,
        q_layout: &Layout,
        k: &CudaStorage,
        k_layout: &Layout,
        v: &CudaStorage,
        v_layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        crate::cuda::attend(self, [(q, q_layout), (k, k_layout), (v, v_layout)])
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
        _: &CudaStorage,
        _: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        bail!("q is on a CUDA device, but waveattn-candle was built without its `cuda` feature")
    }
}
