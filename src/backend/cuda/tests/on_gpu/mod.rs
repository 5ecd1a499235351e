//! What `waveattn check` cannot reach. These need a Hopper GPU, so they are ignored by default:
//! `cargo test --features cuda --lib on_gpu -- --ignored` runs them.

/// The cubin that the build script made under this name.
macro_rules! cubin {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/cuda/", $name, ".cubin"))
    };
}

mod graph;
mod ring;
mod sync;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backend::cuda::driver::Hopper;
use crate::backend::gpu::{Blocks, Context, Module, parameter};
use crate::{Buffer, Device, DeviceId, Result, Stream};

/// Dropping a buffer waits for the whole device, which would end another test's graph capture.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A GPU with one cubin of test kernels.
struct Rig {
    device: Device,
    stream: Stream,
    module: Arc<Module<Hopper>>,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn new(cubin: &[u8]) -> Rig {
        let _turn = take_turn();
        let device = Device::open(DeviceId::Cuda(0)).unwrap();
        let (hopper, info) = Hopper::open(0).unwrap();
        let module = Module::load(&Arc::new(Context::new(hopper, info)), cubin).unwrap();
        Rig {
            stream: device.stream().unwrap(),
            device,
            module,
            _turn,
        }
    }

    /// # Safety
    /// The parameters are the kernel's, and name enough memory.
    unsafe fn launch(
        &self,
        symbol: &str,
        [count, threads]: [usize; 2],
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let stream = self.stream.handle_on(self.device.id())?;
        let blocks = Blocks::at_most(count as u32, threads as u32);
        // SAFETY: the caller vouches for them.
        unsafe {
            self.module
                .function(symbol, 0)?
                .launch(stream, blocks, parameters)
        }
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
    let rig = Rig::new(cubin!("utilities"));
    let args = crate::kernels::args::AttentionArgs::default();
    let mut parameters = [parameter(&args), parameter(&0_u32), parameter(&0_u32)];
    // SAFETY: the parameters are the kernel's, which cannot start with so many threads.
    let result = unsafe { rig.launch("clear_job_counter", [1, 4096], &mut parameters) };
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
