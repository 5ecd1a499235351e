//! `cargo bench`: the CPU kernel, the host's cost of a planned launch, and each GPU present.
//!
//! These are wall-clock times for spotting regressions. `waveattn bench` has the device's own.

use std::fmt;

use divan::Bencher;
use divan::counter::ItemsCount;
use waveattn::half::bf16;
use waveattn::ndarray::Array4;
use waveattn::{
    Buffer, DType, Device, DeviceArray, DeviceId, Inputs, Options, Outputs, Plan, Stream,
};

fn main() {
    for opened in Device::all() {
        match opened {
            Ok(device) if is_emulated(&device) => {
                println!("{} is emulated, so it is not timed", device.id())
            }
            Ok(device) => println!("{} is {}", device.id(), device.info().name),
            Err(why) => println!("{why}"),
        }
    }
    divan::main();
}

fn is_emulated(device: &Device) -> bool {
    device.info().name.starts_with("rdna-emu")
}

fn devices() -> impl Iterator<Item = DeviceId> {
    let real = Device::all()
        .into_iter()
        .flatten()
        .filter(|device| !is_emulated(device));
    real.map(|device| device.id())
}

/// A call with four query heads to each K/V head.
#[derive(Clone, Copy)]
struct Call {
    device: DeviceId,
    heads: usize,
    len_q: usize,
    len_k: usize,
    head_dim: usize,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call {
            device,
            heads,
            len_q,
            len_k,
            head_dim,
        } = self;
        write!(f, "{device} {heads} heads of {head_dim}, {len_q} x {len_k}")
    }
}

/// Two prompts and a decode step.
fn calls(device: DeviceId, heads: usize, length: usize) -> [Call; 3] {
    [
        (length, length, 64),
        (length, length, 128),
        (1, 8 * length, 128),
    ]
    .map(|(len_q, len_k, head_dim)| Call {
        device,
        heads,
        len_q,
        len_k,
        head_dim,
    })
}

struct Resident {
    stream: Stream,
    tensors: [DeviceArray; 3],
    out: DeviceArray,
    workspace: Buffer,
    plan: Plan,
}

impl Resident {
    fn new(call: Call) -> waveattn::Result<Self> {
        let device = Device::open(call.device)?;
        let (stream, mut rng) = (device.stream()?, fastrand::Rng::with_seed(0));
        let mut random = |length, heads| {
            let value = || bf16::from_f32(3.0 * rng.f32() - 1.5);
            stream.upload(&Array4::from_shape_simple_fn(
                [1, length, heads, call.head_dim],
                value,
            ))
        };
        let q = random(call.len_q, call.heads)?;
        let (k, v) = (
            random(call.len_k, call.heads / 4)?,
            random(call.len_k, call.heads / 4)?,
        );
        let plan = device.plan(&Inputs::new(&q, &k, &v), &Options::new())?;
        Ok(Resident {
            out: device.array(DType::Bf16, &plan.out_shape())?,
            workspace: device.allocate(plan.workspace_bytes())?,
            tensors: [q, k, v],
            stream,
            plan,
        })
    }

    fn launch(&mut self) {
        let [q, k, v] = &self.tensors;
        let outputs = Outputs::new(self.out.view_mut().unwrap()).workspace(&mut self.workspace);
        self.plan
            .launch(&self.stream, &Inputs::new(q, k, v), outputs)
            .unwrap();
    }
}

/// An item is one floating-point operation.
fn launch_and_wait(bencher: Bencher<'_, '_>, call: Call) {
    let mut resident = Resident::new(call).unwrap();
    let flops = 4 * call.heads * call.len_q * call.len_k * call.head_dim;
    bencher.counter(ItemsCount::new(flops)).bench_local(|| {
        resident.launch();
        resident.stream.synchronize().unwrap();
    });
}

#[divan::bench(args = calls(DeviceId::Cpu, 8, 1024), max_time = 2)]
fn cpu(bencher: Bencher<'_, '_>, call: Call) {
    launch_and_wait(bencher, call);
}

#[divan::bench(args = devices().filter(|&id| id != DeviceId::Cpu).flat_map(|id| calls(id, 32, 4096)))]
fn gpu(bencher: Bencher<'_, '_>, call: Call) {
    launch_and_wait(bencher, call);
}

/// A GPU only queues the work, and is waited for between samples. The CPU also does the work, which
/// is one query on one key.
#[divan::bench(args = devices(), sample_size = 16)]
fn planned_launch(bencher: Bencher<'_, '_>, device: DeviceId) {
    let call = Call {
        device,
        heads: 4,
        len_q: 1,
        len_k: 1,
        head_dim: 64,
    };
    let resident = std::cell::RefCell::new(Resident::new(call).unwrap());
    bencher
        .with_inputs(|| resident.borrow().stream.synchronize().unwrap())
        .bench_local_values(|()| resident.borrow_mut().launch());
}
