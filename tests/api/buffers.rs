//! Launches, views and copies that do not fit their memory are typed errors.

use waveattn::half::f16;
use waveattn::ndarray::{Array3, Array4, s};
use waveattn::{DType, Device, DeviceId, Error, Inputs, Layout, Options, Outputs, Tensor};

use crate::validation::{KV, Q, assert_value, half, of};

#[test]
fn a_launch_takes_only_what_was_planned() {
    let (device, options) = (Device::cpu(), Options::new());
    let stream = device.stream().unwrap();
    let (q, kv, other) = (
        Array4::<f32>::ones(Q),
        Array4::<f32>::ones(KV),
        Array4::<f32>::ones([2, 9, 3, 8]),
    );
    let inputs = Inputs::new(&q, &kv, &kv);
    let plan = device.plan(&inputs, &options).unwrap();
    let mut workspace = device.allocate(plan.workspace_bytes()).unwrap();
    let mut launch = |inputs: &Inputs<Tensor<'_>>, outputs: Outputs<'_>| {
        plan.launch(&stream, inputs, outputs.workspace(&mut workspace))
    };
    let mut out = Array4::from_elem(Q, 9.0_f32);
    assert_value(
        launch(&Inputs::new(&q, &other, &other), Outputs::new(&mut out)),
        ("k", "[2, 9, 3, 8]"),
    );
    assert_value(
        launch(&inputs.clone().kv_lens(&[1, 1][..]), Outputs::new(&mut out)),
        ("kv_lens", "[2]"),
    );
    // SAFETY: the launch fails before it reads the tensor.
    let elsewhere =
        unsafe { Tensor::from_raw(DeviceId::Hip(3), q.as_ptr().cast(), of(DType::F32, &Q)) };
    assert_value(
        launch(
            &Inputs::new(elsewhere.unwrap(), &kv, &kv),
            Outputs::new(&mut out),
        ),
        ("q", "hip:3"),
    );

    let narrow = launch(
        &inputs,
        Outputs::new(&mut Array4::<f32>::zeros([2, 5, 6, 7])),
    );
    assert!(
        matches!(narrow, Err(Error::Shape { tensor: "out", shape, .. }) if shape == [2, 5, 6, 7])
    );
    let halves = launch(&inputs, Outputs::new(&mut Array4::from_elem(Q, f16::ZERO)));
    assert!(matches!(
        halves,
        Err(Error::Type {
            tensor: "out",
            dtype: DType::F16,
            ..
        })
    ));
    let swapped = launch(
        &inputs,
        Outputs::new(&mut out).lse(&mut Array3::<f32>::zeros([2, 5, 6])),
    );
    assert!(
        matches!(swapped, Err(Error::Shape { tensor: "lse", shape, .. }) if shape == [2, 5, 6])
    );
    assert!(out.iter().all(|&value| value == 9.0));

    let result = device.attention::<f16>(&inputs, &options);
    assert!(matches!(
        result,
        Err(Error::Type {
            tensor: "q",
            dtype: DType::F32,
            ..
        })
    ));
}

#[test]
fn a_launch_minds_only_the_strides_that_are_stepped_over() {
    let device = Device::cpu();
    let stream = device.stream().unwrap();
    let token = of(DType::F32, &[1, 1, 2, 8]);
    let layouts = Inputs::from_layouts(token.clone(), token.clone(), token);
    let plan = device.plan(&layouts, &Options::new()).unwrap();
    let mut workspace = device.allocate(plan.workspace_bytes()).unwrap();
    let mut out = Array4::from_elem([1, 1, 2, 8], f32::NAN);
    let mut launch = |x: Tensor<'_>| {
        let outputs = Outputs::new(&mut out).workspace(&mut workspace);
        plan.launch(&stream, &Inputs::new(x.clone(), x.clone(), x), outputs)
    };
    let all = Array4::from_shape_fn([1, 5, 4, 8], |(_, t, h, d)| (t * 32 + h * 8 + d) as f32);
    let (adjacent, apart) = (s![.., 3..4, ..2, ..], s![.., 3..4, ..;2, ..]);
    launch(all.slice(adjacent).into()).unwrap();
    assert_value(launch(all.slice(apart).into()), ("q", "16, 1]"));
    // The only key takes all the weight.
    assert_eq!(out, all.slice(adjacent));
}

#[test]
fn a_missing_or_small_workspace_is_named() {
    let (device, (q, kv)) = (
        Device::cpu(),
        (
            Array4::<f32>::ones([1, 1, 1, 8]),
            Array4::<f32>::ones([1, 4096, 1, 8]),
        ),
    );
    let inputs = Inputs::new(&q, &kv, &kv);
    let (plan, stream) = (
        device.plan(&inputs, &Options::new().splits(4)).unwrap(),
        device.stream().unwrap(),
    );
    let (mut out, mut small) = (
        q.clone(),
        device.allocate(plan.workspace_bytes() - 4).unwrap(),
    );
    assert_value(
        plan.launch(&stream, &inputs, Outputs::new(&mut out)),
        ("workspace", "absent"),
    );
    let outputs = Outputs::new(&mut out).workspace(&mut small);
    assert_value(plan.launch(&stream, &inputs, outputs), ("workspace", "f32"));
}

#[test]
fn no_view_or_copy_leaves_its_buffer() {
    let device = Device::cpu();
    let (stream, mut buffer) = (device.stream().unwrap(), device.allocate(64).unwrap());
    let strided = |shape: &[usize], strides: &[isize]| Layout::strided(DType::F16, shape, strides);
    buffer.view(2, half(&[30])).unwrap();
    assert_value(buffer.view(3, half(&[30])), ("the view", "element 3"));
    assert_value(buffer.view(usize::MAX, half(&[2])), ("the view", "[2]"));
    assert_value(
        buffer.view(2, strided(&[4], &[-1]).unwrap()),
        ("the view", "[-1]"),
    );
    assert_value(
        buffer.view_mut(0, strided(&[2, 4], &[3, 1]).unwrap()),
        ("the layout", "[3, 1]"),
    );
    assert_value(
        buffer.write(&stream, 60, &[0; 5]),
        ("the copy", "5 bytes at offset 60"),
    );
    assert_value(
        buffer.read(&stream, usize::MAX, &mut [0; 2]),
        ("the copy", "2 bytes"),
    );
    assert_value(strided(&[2, 2], &[1]), ("strides", "[1]"));
    assert_value(strided(&[3], &[isize::MAX]), ("the layout", "[3]"));
    for address in [0, 3] {
        // SAFETY: the address is refused.
        let tensor = unsafe {
            Tensor::from_raw(
                DeviceId::Cpu,
                std::ptr::without_provenance(address),
                half(&[1]),
            )
        };
        assert_value(tensor, ("the tensor's address", &format!("{address:#x}")));
    }
}

#[test]
fn too_much_memory_is_an_error() {
    for size in [usize::MAX, 1 << 60] {
        assert!(
            matches!(Device::cpu().allocate(size), Err(Error::OutOfMemory { bytes, .. }) if bytes == size)
        );
    }
    let one = Array4::<f32>::ones([1, 1, 1, 1]);
    let q = one.broadcast([1 << 28, 1 << 28, 1, 1]).unwrap();
    let kv = one.broadcast([1 << 28, 1, 1, 1]).unwrap();
    let error = waveattn::attention(q, kv, kv, &Options::new()).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
}

#[test]
fn an_axis_of_one_index_may_have_any_stride() {
    let device = Device::cpu();
    let (stream, mut buffer) = (device.stream().unwrap(), device.allocate(4).unwrap());
    buffer.write(&stream, 0, &2.5_f32.to_ne_bytes()).unwrap();
    for stride in [isize::MIN, isize::MAX] {
        let layout = Layout::strided(DType::F32, &[1], &[stride]).unwrap();
        let copy = stream.upload(buffer.view(0, layout).unwrap()).unwrap();
        assert_eq!(copy.layout().strides(), [stride]);
        assert_eq!(copy.download::<f32>(&stream).unwrap()[[0]], 2.5);
    }
}
