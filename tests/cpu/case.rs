//! Seeded calls whose sizes cross the edges of the CPU kernels' panels, tiles, blocks and runs.

use fastrand::Rng;
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{Array1, Array2, ArrayD, Axis, IxDyn, Slice};
use waveattn::{Device, Float, Inputs, Options, Outputs, Tensor, accuracy, reference};

pub trait Sample: Float + std::fmt::Debug {
    fn of(value: f32) -> Self;
}

impl Sample for f32 {
    fn of(value: f32) -> Self {
        value
    }
}

impl Sample for f16 {
    fn of(value: f32) -> Self {
        f16::from_f32(value)
    }
}

impl Sample for bf16 {
    fn of(value: f32) -> Self {
        bf16::from_f32(value)
    }
}

pub fn random<T: Sample>(rng: &mut Rng, shape: &[usize]) -> ArrayD<T> {
    ArrayD::from_shape_simple_fn(shape, || T::of(4.0 * rng.f32() - 2.0))
}

/// Random values that lie with the heads first, the head size first, backwards, or plainly.
fn strided<T: Sample>(rng: &mut Rng, shape: &[usize]) -> ArrayD<T> {
    let (mut stored, last) = (shape.to_vec(), shape.len() - 1);
    let swaps = [(last - 2, last - 1), (last - 2, last), (0, 0), (0, 0)];
    let (a, b) = rng.choice(swaps).unwrap();
    stored.swap(a, b);
    let mut array = random(rng, &stored);
    array.swap_axes(a, b);
    if rng.u8(..8) == 0 {
        array.invert_axis(Axis(rng.usize(..=last)));
    }
    array
}

#[derive(Clone, Default)]
pub struct Case<T> {
    pub q: ArrayD<T>,
    pub k: ArrayD<T>,
    pub v: ArrayD<T>,
    pub options: Options,
    pub kv_lens: Option<Array1<i32>>,
    pub cu_seqlens_q: Option<Array1<i32>>,
    pub block_table: Option<Array2<i32>>,
    pub keeps: Option<ArrayD<bool>>,
    pub adds: Option<ArrayD<f32>>,
    pub slopes: Option<ArrayD<f32>>,
    pub sinks: Option<ArrayD<T>>,
}

impl<T: Sample> Case<T> {
    pub fn dense(
        seed: u64,
        [batch, len_q, len_k]: [usize; 3],
        heads: [usize; 2],
        size: usize,
    ) -> Self {
        let rng = &mut Rng::with_seed(seed);
        Case {
            q: random(rng, &[batch, len_q, heads[0], size]),
            k: random(rng, &[batch, len_k, heads[1], size]),
            v: random(rng, &[batch, len_k, heads[1], size]),
            ..Case::default()
        }
    }

    /// A mixture of all the features.
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let mut pick = |choices: &[usize]| *rng.choice(choices).unwrap();
        let (batch, heads_kv) = (pick(&[1, 1, 2, 3]), pick(&[1, 1, 2, 3]));
        let heads_q = heads_kv * pick(&[1, 1, 2, 3, 5]);
        let lengths = [
            [1, 1],
            [1, 300],
            [1, 3100],
            [2, 65],
            [3, 0],
            [5, 600],
            [16, 97],
            [17, 129],
            [33, 31],
            [33, 257],
            [90, 90],
            [270, 140],
        ];
        let [len_q, len_k] = lengths[pick(&Vec::from_iter(0..lengths.len()))];
        let sizes = [1, 3, 8, 16, 17, 31, 32, 40, 64, 72, 80];
        let (size, size_v) = (pick(&sizes), pick(&sizes));
        let mut case = Case {
            q: strided(rng, &[batch, len_q, heads_q, size]),
            k: strided(rng, &[batch, len_k, heads_kv, size]),
            v: strided(rng, &[batch, len_k, heads_kv, size_v]),
            options: random_options(rng, len_k),
            slopes: (rng.u8(..4) == 0).then(|| random::<f32>(rng, &[heads_q]) * 0.05),
            sinks: (rng.u8(..4) == 0).then(|| random(rng, &[heads_q])),
            ..Case::default()
        };
        if rng.bool() {
            case.shorten(rng);
        }
        let mask_shape = [batch, heads_q, len_q].map(|full| if rng.bool() { full } else { 1 });
        let mask_shape = IxDyn(&[&mask_shape[..], &[len_k]].concat());
        // Whole tiles at the start are masked too.
        let first = if rng.bool() { 0 } else { rng.usize(..=len_k) };
        let keeps = ArrayD::from_shape_fn(mask_shape, |at| at[3] >= first && rng.u8(..4) != 0);
        match rng.u8(..8) {
            0 => case.keeps = Some(keeps),
            1 => {
                case.adds =
                    Some(keeps.mapv(|keep| if keep { rng.f32() } else { f32::NEG_INFINITY }))
            }
            2 => case.pack_queries(rng),
            3 => case.page(rng),
            4 => {
                case.page(rng);
                case.pack_queries(rng);
            }
            _ => {}
        }
        if rng.u8(..3) == 0 {
            case.poison(rng);
        }
        case
    }

    /// Gives each sequence a length, with NaN beyond it.
    fn shorten(&mut self, rng: &mut Rng) {
        let &[batch, stored, ..] = self.k.shape() else {
            unreachable!()
        };
        let lengths = Array1::from_shape_simple_fn(batch, || rng.i32(0..=stored as i32));
        for tensor in [&mut self.k, &mut self.v] {
            for (mut sequence, &length) in tensor.outer_iter_mut().zip(&lengths) {
                let mut unused = sequence.slice_axis_mut(Axis(0), Slice::from(length..));
                unused.fill(T::of(f32::NAN));
            }
        }
        self.kv_lens = Some(lengths);
    }

    fn pack_queries(&mut self, rng: &mut Rng) {
        let &[batch, len_q, heads, size] = self.q.shape() else {
            unreachable!()
        };
        let mut offsets = vec![0];
        for b in 0..batch {
            offsets.push(offsets[b] + rng.choice([0, 1, len_q as i32]).unwrap());
        }
        self.q = strided(rng, &[offsets[batch] as usize, heads, size]);
        self.cu_seqlens_q = Some(offsets.into());
    }

    fn page(&mut self, rng: &mut Rng) {
        let &[batch, len_k, heads, size] = self.k.shape() else {
            unreachable!()
        };
        let page_size = rng.choice([1, 5, 16, 200]).unwrap();
        let slots = len_k.div_ceil(page_size);
        let mut pages = Vec::from_iter(0..(batch * slots) as i32);
        rng.shuffle(&mut pages);
        self.k = strided(rng, &[pages.len(), page_size, heads, size]);
        self.v = strided(rng, &[pages.len(), page_size, heads, self.v.shape()[3]]);
        self.kv_lens
            .get_or_insert(Array1::from_elem(batch, len_k as i32));
        self.block_table = Some(Array2::from_shape_vec([batch, slots], pages).unwrap());
    }

    /// Puts a NaN where some queries may see it and others not.
    fn poison(&mut self, rng: &mut Rng) {
        let tensor = match rng.u8(..4) {
            0 => &mut self.q,
            1 => &mut self.k,
            _ => &mut self.v,
        };
        let at = rng.usize(..tensor.len().max(1));
        if let Some(element) = tensor.iter_mut().nth(at) {
            *element = T::of(f32::NAN);
        }
    }

    pub fn inputs(&self) -> Inputs<Tensor<'_>> {
        type Setter<'a> = fn(Inputs<Tensor<'a>>, Tensor<'a>) -> Inputs<Tensor<'a>>;
        let optional: [(Option<Tensor<'_>>, Setter<'_>); 7] = [
            (self.kv_lens.as_ref().map(Into::into), Inputs::kv_lens),
            (
                self.cu_seqlens_q.as_ref().map(Into::into),
                Inputs::cu_seqlens_q,
            ),
            (
                self.block_table.as_ref().map(Into::into),
                Inputs::block_table,
            ),
            (self.keeps.as_ref().map(Into::into), Inputs::mask),
            (self.adds.as_ref().map(Into::into), Inputs::mask),
            (self.slopes.as_ref().map(Into::into), Inputs::alibi_slopes),
            (self.sinks.as_ref().map(Into::into), Inputs::sinks),
        ];
        let present = optional
            .into_iter()
            .filter_map(|(tensor, set)| Some((tensor?, set)));
        present.fold(
            Inputs::new(&self.q, &self.k, &self.v),
            |inputs, (tensor, set)| set(inputs, tensor),
        )
    }

    pub fn kernels(&self) -> Vec<&'static str> {
        Device::cpu()
            .kernels(&self.inputs(), &self.options)
            .unwrap()
    }

    /// The outputs and the workspace start as NaN.
    pub fn run(&self, kernel: &str) -> (ArrayD<T>, ArrayD<f32>) {
        let (cpu, inputs) = (Device::cpu(), self.inputs());
        let plan = cpu
            .plan(&inputs, &self.options.clone().kernel(kernel))
            .unwrap();
        let mut out = ArrayD::from_elem(plan.out_shape(), T::of(f32::NAN));
        let mut lse = ArrayD::from_elem(plan.lse_shape(), f32::NAN);
        let mut workspace = Array1::from_elem(plan.workspace_bytes() / 4, f32::NAN);
        let outputs = Outputs::new(&mut out)
            .lse(&mut lse)
            .workspace(&mut workspace);
        assert_eq!(
            plan.launch(&cpu.stream().unwrap(), &inputs, outputs)
                .unwrap(),
            kernel
        );
        (out, lse)
    }

    /// Holds every SIMD path to the reference.
    pub fn check(&self, rule: accuracy::Rule, about: &str) {
        let exact = reference::attention(&self.inputs(), &self.options).unwrap();
        for kernel in self.kernels() {
            let (out, lse) = self.run(kernel);
            let report = accuracy::check(&exact, &out, Some((&lse).into()), rule).unwrap();
            let (q, v, options) = (self.q.shape(), self.v.shape(), &self.options);
            assert!(
                report.passed(),
                "{about}, {kernel}, {}, q {q:?}, v {v:?}, {options:?}: {report}",
                T::DTYPE
            );
        }
    }
}

fn random_options(rng: &mut Rng, len_k: usize) -> Options {
    let mut options = Options::new().causal(rng.bool());
    let reach = len_k as i64;
    for feature in 0..6 {
        if rng.u8(..4) != 0 {
            continue;
        }
        options = match feature {
            0 => options.query_offset(rng.i64(-20..=reach)),
            1 => options.window_left(rng.u64(..=reach as u64)),
            2 => options.window_right(rng.u64(..50)),
            3 => options.scale(rng.choice([0.0, -0.3, 1.0, 0.01]).unwrap()),
            4 => options.softcap(rng.choice([0.5, 5.0, 50.0, 1e30]).unwrap()),
            _ => options.splits(rng.choice([1, 2, 7, 1000]).unwrap()),
        };
    }
    options
}
