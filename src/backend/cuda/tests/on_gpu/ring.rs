//! Runs cuda/tests/ring.cu.

use super::{Rig, fold, random_words};
use crate::backend::cuda::driver::Hopper;
use crate::backend::cuda::tensor_map::{Source, TensorMap};
use crate::backend::gpu::parameter;
use crate::kernels::args::Rows;

/// A thousand laps of three slots.
const TILES: usize = 3000;
const TILE_ROWS: usize = 16;
const GROUP: usize = 128;
const CONSUMERS: usize = 3;
const BLOCKS: usize = 8;

#[repr(C)]
struct RingTest {
    map: TensorMap,
    input: u64,
    output: u64,
    tiles: i32,
}

fn stress(kernel: &str) {
    let rig = Rig::new(cubin!("ring_test"));
    let words = random_words(TILES * GROUP * 4);
    let input = rig.upload(&words);
    let output = rig.upload(&[u32::MAX; BLOCKS * CONSUMERS * GROUP]);
    let address = input.as_raw().addr() as u64;
    let source = Source {
        element_bytes: 2,
        rows: Rows {
            address,
            token: 128,
            element: 2,
            ..Rows::default()
        },
        extents: [64, 1, (TILES * TILE_ROWS) as i32, 1],
    };
    let test = RingTest {
        map: source
            .encode(&Hopper::open(0).unwrap().0, 1, TILE_ROWS as u32 / 2)
            .unwrap()
            .whole,
        input: address,
        output: output.as_raw().addr() as u64,
        tiles: TILES as i32,
    };
    // SAFETY: this is the kernels' struct, and the buffers have the sizes that it implies.
    unsafe {
        rig.launch(
            kernel,
            [BLOCKS, (1 + CONSUMERS) * GROUP],
            &mut [parameter(&test)],
        )
    }
    .unwrap();

    let expected: Vec<u32> = (0..GROUP)
        .map(|thread| fold(words.chunks(4).skip(thread).step_by(GROUP).flatten()))
        .collect();
    for (consumer, sums) in rig
        .download(&output, BLOCKS * CONSUMERS * GROUP)
        .chunks(GROUP)
        .enumerate()
    {
        assert_eq!(sums, expected, "consumer {consumer}");
    }
}

macro_rules! modes {
    ($($name:ident),*) => {$(
        #[test]
        #[ignore = "needs a Hopper GPU"]
        fn $name() {
            stress(concat!("test_", stringify!($name)));
        }
    )*};
}

modes!(backend, tma, cp_async, multicast_whole, multicast_sliced);
