//! What `waveattn check` cannot reach. These need a Hopper GPU, so they are ignored by default:
//! `cargo test --features cuda --lib on_gpu -- --ignored` runs them.

mod graph;
mod ring;
mod sync;

use std::sync::Arc;

use crate::backend::Handle;
use crate::backend::cuda::driver::Context;
use crate::backend::cuda::module::{Module, cubin, parameter};
use crate::{Buffer, Device, DeviceId, Stream};

/// A GPU with one cubin of test kernels.
struct Rig {
    device: Device,
    stream: Stream,
    module: Arc<Module>,
}

impl Rig {
    fn new(cubin: &[u8]) -> Rig {
        let device = Device::open(DeviceId::Cuda(0)).unwrap();
        let module = Module::load(&Arc::new(Context::new(0).unwrap()), cubin).unwrap();
        Rig {
            stream: device.stream().unwrap(),
            device,
            module,
        }
    }

    fn handle(&self) -> Handle {
        self.stream.handle_on(self.device.id()).unwrap()
    }

    fn upload(&self, words: &[u32]) -> Buffer {
        let mut buffer = self.device.allocate(size_of_val(words)).unwrap();
        buffer
            .write(&self.stream, 0, bytemuck::cast_slice(words))
            .unwrap();
        buffer
    }

    fn download(&self, buffer: &Buffer, count: usize) -> Vec<u32> {
        let mut words = vec![0; count];
        buffer
            .read(&self.stream, 0, bytemuck::cast_slice_mut(&mut words))
            .unwrap();
        words
    }
}

fn random_words(count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| rng.u32(..)).collect()
}

/// The checksum of cuda/tests/support.hpp.
fn fold<'a>(words: impl Iterator<Item = &'a u32>) -> u32 {
    words.fold(0, |sum, &word| sum.wrapping_mul(31).wrapping_add(word))
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn a_refused_launch_is_an_error() {
    let rig = Rig::new(cubin!("support"));
    let oversized = rig.module.function("advance_lengths", 4096, 0).unwrap();
    let args = crate::args::AppendArgs::default();
    // SAFETY: the parameter is the kernel's, and with no sequences it touches no memory.
    let result = unsafe { oversized.launch(rig.handle(), 1, &mut [parameter(&args)]) };
    assert!(
        matches!(
            result,
            Err(crate::Error::Runtime {
                call: "cuLaunchKernelEx",
                ..
            })
        ),
        "{result:?}"
    );
}
