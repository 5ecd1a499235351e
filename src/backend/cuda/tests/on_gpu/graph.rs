//! A planned launch, captured in a CUDA graph and replayed on new inputs.

use std::ptr;

use cudarc::driver::sys;
use half::bf16;
use ndarray::Array4;

use crate::accuracy::{self, Rule};
use crate::backend::cuda::driver::{Hopper, cuda};
use crate::{DType, Device, DeviceId, Inputs, Layout, Options, Outputs, reference};

fn replay(q_shape: [usize; 4], kv_shape: [usize; 4], is_ragged: bool, kernel: &str) {
    let _turn = super::take_turn();
    let device = Device::open(DeviceId::Cuda(0)).unwrap();
    let (context, stream) = (Hopper::open(0).unwrap().0, device.stream().unwrap());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random =
        |shape| Array4::from_shape_simple_fn(shape, || bf16::from_f32(4.0 * rng.f32() - 2.0));
    let (k, v) = (random(kv_shape), random(kv_shape));
    let (k_device, v_device) = (stream.upload(&k).unwrap(), stream.upload(&v).unwrap());
    let q_layout = Layout::contiguous(DType::Bf16, &q_shape).unwrap();
    let mut q_device = device
        .allocate(2 * q_shape.iter().product::<usize>())
        .unwrap();
    let options = Options::new().causal(true);

    let lengths_layout = Layout::contiguous(DType::I32, &q_shape[..1]).unwrap();
    let mut lengths_device = device.allocate(4 * q_shape[0]).unwrap();
    let mut inputs = Inputs::new(q_device.view(0, q_layout).unwrap(), &k_device, &v_device);
    if is_ragged {
        inputs = inputs.kv_lens(lengths_device.view(0, lengths_layout).unwrap());
    }
    let plan = device.plan(&inputs, &options).unwrap();
    assert!(
        plan.workspace_bytes() > 0,
        "the graph should hold more than one node"
    );
    let mut out = device.array(DType::Bf16, &plan.out_shape()).unwrap();
    let mut workspace = device
        .array(DType::F32, &[plan.workspace_bytes() / 4])
        .unwrap();
    let outputs = Outputs::new(out.view_mut().unwrap()).workspace(workspace.view_mut().unwrap());

    let (raw, mut graph, mut executable) =
        (stream.as_raw().cast(), ptr::null_mut(), ptr::null_mut());
    // In this mode an allocation or a wait on this thread makes the capture fail.
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the stream is live, and the pointers are to locals.
    unsafe {
        cuda!(context, cuStreamBeginCapture_v2(raw, mode)).unwrap();
        let ran = plan.launch(&stream, &inputs, outputs).unwrap();
        cuda!(context, cuStreamEndCapture(raw, &mut graph)).unwrap();
        cuda!(
            context,
            cuGraphInstantiateWithFlags(&mut executable, graph, 0)
        )
        .unwrap();
        assert!(ran.starts_with(kernel), "{ran}");
    }
    for round in 0..3 {
        // Another sequence is the long one each time.
        let length = |b| if is_ragged && b != round { 50 * b } else { kv_shape[1] } as i32;
        let lengths = Vec::from_iter((0..q_shape[0]).map(length));
        lengths_device
            .write(&stream, 0, bytemuck::cast_slice(&lengths))
            .unwrap();
        let q = random(q_shape);
        q_device
            .write(&stream, 0, bytemuck::cast_slice(q.as_slice().unwrap()))
            .unwrap();
        // SAFETY: every buffer that the graph names is live until the download has waited for it.
        unsafe { cuda!(context, cuGraphLaunch(executable, raw)) }.unwrap();
        let result = out.download::<bf16>(&stream).unwrap();
        let expected =
            reference::attention(&Inputs::new(&q, &k, &v).kv_lens(&lengths[..]), &options).unwrap();
        let report = accuracy::check(&expected, &result, None, Rule::Standard).unwrap();
        assert!(report.passed(), "{report}");
    }
    // SAFETY: nothing uses them again.
    unsafe {
        cuda!(context, cuGraphExecDestroy(executable)).unwrap();
        cuda!(context, cuGraphDestroy(graph)).unwrap();
    }
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn prefill_with_a_job_counter_replays() {
    replay([5, 400, 16, 64], [5, 400, 4, 64], false, "prefill");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn split_decode_replays() {
    replay([1, 1, 8, 128], [1, 5000, 2, 128], false, "decode");
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn dealt_decode_replays_on_new_lengths() {
    replay([12, 1, 16, 64], [12, 9000, 8, 64], true, "decode");
}
