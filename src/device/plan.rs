//! Calls that are validated and prepared once, and launched many times.

use std::fmt;

use crate::backend::Prepared;
use crate::kernels::args::WORKSPACE_ALIGNMENT;
use crate::problem::Problem;
use crate::{DType, Device, Error, Inputs, Layout, Options, Outputs, Result, Stream, Tensor};

/// A validated call with its kernel chosen, for any tensors that have the planned layouts.
///
/// Lengths and page tables are read when the kernel runs, so one plan serves a whole decode loop.
///
/// ```
/// use waveattn::{DType, Device, Inputs, Layout, Options, Outputs, ndarray::Array4};
///
/// let device = Device::cpu();
/// let layout = Layout::contiguous(DType::F32, &[1, 50, 4, 64])?;
/// let layouts = Inputs::from_layouts(layout.clone(), layout.clone(), layout);
/// let plan = device.plan(&layouts, &Options::new())?;
///
/// let stream = device.stream()?;
/// let x = stream.upload(&Array4::<f32>::ones([1, 50, 4, 64]))?;
/// let mut out = device.array(DType::F32, &plan.out_shape())?;
/// let mut workspace = device.allocate(plan.workspace_bytes())?;
/// let outputs = Outputs::new(out.view_mut()?).workspace(&mut workspace);
/// assert_eq!(plan.launch(&stream, &Inputs::new(&x, &x, &x), outputs)?, plan.kernel());
/// stream.synchronize()?;
/// # Ok::<(), waveattn::Error>(())
/// ```
pub struct Plan {
    device: Device,
    problem: Problem,
    kernel: &'static str,
    prepared: Box<dyn Prepared>,
}

impl Device {
    /// Validates a call and picks its kernel. It looks only at the layouts of `inputs`.
    ///
    /// # Errors
    /// If the call is invalid, or this device does not support it.
    pub fn plan<T: AsRef<Layout>>(&self, inputs: &Inputs<T>, options: &Options) -> Result<Plan> {
        let problem = Problem::new(inputs, options)?;
        let eligible = self.backend().kernels(&problem)?;
        let kernel = match &options.kernel {
            None => self.choices.pick(&problem, &eligible),
            Some(name) => *eligible
                .iter()
                .find(|kernel| *kernel == name)
                .ok_or_else(|| {
                    let choices = eligible.join(", ");
                    Error::unsupported(
                        self.id(),
                        format!("kernel {name:?} for this call, only {choices}"),
                    )
                })?,
        };
        let prepared = self.backend().prepare(&problem, kernel)?;
        Ok(Plan {
            device: self.clone(),
            problem,
            kernel,
            prepared,
        })
    }

    /// The names of the kernels that can run a call, the untuned default first. They are for
    /// [`Options::kernel`] and for reports, and may change between releases.
    ///
    /// # Errors
    /// As for [`plan`](Self::plan).
    pub fn kernels<T: AsRef<Layout>>(
        &self,
        inputs: &Inputs<T>,
        options: &Options,
    ) -> Result<Vec<&'static str>> {
        self.backend().kernels(&Problem::new(inputs, options)?)
    }
}

impl Plan {
    /// The kernel that was chosen.
    pub fn kernel(&self) -> &'static str {
        self.kernel
    }

    /// The shape of `out`.
    pub fn out_shape(&self) -> Vec<usize> {
        self.problem.out_shape().to_vec()
    }

    /// The shape of `lse`.
    pub fn lse_shape(&self) -> Vec<usize> {
        self.problem.lse_shape().to_vec()
    }

    /// How much [`Outputs::workspace`] a launch should be given. With 0 it needs none.
    ///
    /// A GPU may ask for one only to even out a grid, or to skip what a mask hides. Such a launch
    /// also runs with none, or too small a one: more slowly, and with its sums in another order.
    pub fn workspace_bytes(&self) -> usize {
        match self.prepared.workspace_bytes() {
            0 => 0,
            // The slack lets a launch align whatever it is given.
            bytes => bytes.next_multiple_of(WORKSPACE_ALIGNMENT) + WORKSPACE_ALIGNMENT,
        }
    }

    /// Queues the call, and returns the name of the kernel that runs it: [`kernel`](Self::kernel),
    /// or its general twin where an address or a stride of `out` is not a multiple of 16 bytes,
    /// or where `v` has the strides of a view of `k` but is not one.
    ///
    /// On a GPU it neither allocates nor synchronises, so a graph can capture it. Lengths, offsets
    /// and page numbers there are not checked: wrong ones give unspecified values in the outputs,
    /// but never an access outside the tensors.
    ///
    /// # Errors
    /// If a tensor is on another device or is not as planned, the workspace is too small, or the
    /// runtime refuses the launch. A failure of the kernel itself is reported by the next wait, if the
    /// runtime does not abort first, and is final: every later GPU call of the process fails too.
    /// On the CPU, also if a length, an offset or a page number is invalid.
    pub fn launch(
        &self,
        stream: &Stream,
        inputs: &Inputs<Tensor<'_>>,
        outputs: Outputs<'_>,
    ) -> Result<&'static str> {
        let stream = stream.handle_on(self.device.id())?;
        let mut args = self.problem.bind(self.device.id(), inputs, &outputs)?;
        args.grid.workspace = self.workspace_address(&outputs)?;
        if self.problem.is_empty() {
            return Ok(self.kernel);
        }
        // SAFETY: `bind` matched every tensor with the problem, and each vouches for its memory.
        unsafe { self.prepared.launch(stream, args) }
    }

    fn workspace_address(&self, outputs: &Outputs<'_>) -> Result<u64> {
        let needed = self.workspace_bytes();
        if needed == 0 {
            return Ok(0);
        }
        let rule = || format!("this plan needs {needed} bytes of contiguous f32");
        let go_without = |given: &dyn fmt::Display| match self.prepared.needs_workspace() {
            true => Err(Error::value("workspace", given, rule())),
            false => Ok(0),
        };
        let Some(workspace) = outputs.workspace.as_ref().map(|workspace| workspace.view()) else {
            return go_without(&"absent");
        };
        workspace.expect_on("workspace", self.device.id())?;
        let layout = workspace.layout();
        match (layout.dtype(), layout.shape(), layout.strides()) {
            (DType::F32, [count], [1]) if count * DType::F32.size() >= needed => Ok(workspace
                .address()
                .next_multiple_of(WORKSPACE_ALIGNMENT as u64)),
            _ => go_without(layout),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} on {})", self.kernel, self.device.id())
    }
}
