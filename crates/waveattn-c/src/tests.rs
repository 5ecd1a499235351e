//! Calls the C functions as C would, beside the Rust API. `examples/attention.c` covers GPUs.

use std::ffi::CStr;
use std::{mem, ptr};

use waveattn::ndarray::{Array, ArrayD, ArrayViewD, IxDyn, arr1, arr2};
use waveattn::{Append, DType, Device, Inputs, Options, Tensor, TensorMut};

use crate::append::*;
use crate::arguments::*;
use crate::device::*;
use crate::foreign::Growing;
use crate::plan::*;
use crate::status::waveattn_status::{self, *};
use crate::status::{guard, waveattn_last_error};

fn empty<T: Growing>() -> T {
    // SAFETY: any bytes are a `T`, which begins with its size.
    unsafe {
        let mut value: T = mem::zeroed();
        (&raw mut value).cast::<usize>().write(size_of::<T>());
        value
    }
}

/// The description is leaked, so that it may be named anywhere.
fn tensor<T>(dtype: u32, view: ArrayViewD<'_, T>) -> &'static mut waveattn_tensor {
    let shape = view.shape().iter().map(|&n| n as i64);
    let strides = view.strides().iter().map(|&n| n as i64);
    Box::leak(Box::new(waveattn_tensor {
        data: view.as_ptr().cast_mut().cast(),
        dtype,
        rank: view.ndim() as u32,
        shape: Vec::from_iter(shape).leak().as_ptr(),
        strides: Vec::from_iter(strides).leak().as_ptr(),
        ..empty()
    }))
}

fn floats(array: &ArrayD<f32>) -> &'static mut waveattn_tensor {
    tensor(WAVEATTN_F32, array.view())
}

fn random(shape: &[usize]) -> ArrayD<f32> {
    Array::from_shape_simple_fn(IxDyn(shape), || fastrand::f32() * 4.0 - 2.0)
}

fn qkv([q, k, v]: [&ArrayD<f32>; 3]) -> waveattn_inputs {
    waveattn_inputs {
        q: floats(q),
        k: floats(k),
        v: floats(v),
        ..empty()
    }
}

type Outcome<T> = Result<T, (waveattn_status, String)>;

fn outcome(status: waveattn_status) -> Outcome<()> {
    // SAFETY: it is a C string.
    let text = unsafe { CStr::from_ptr(waveattn_last_error()) };
    match status {
        WAVEATTN_OK => Ok(()),
        _ => Err((status, text.to_string_lossy().into())),
    }
}

/// Runs a call on the CPU, into outputs that are poisoned first.
fn run(
    inputs: *const waveattn_inputs,
    options: *const waveattn_options,
    shapes: [&[usize]; 2],
) -> Outcome<[ArrayD<f32>; 2]> {
    let results = shapes.map(|shape| Array::from_elem(IxDyn(shape), f32::NAN));
    let (mut device, mut plan, mut info) = (ptr::null_mut(), ptr::null_mut(), empty());
    // SAFETY: every pointer is to a live value of its type, and the tests pass no others.
    unsafe {
        outcome(waveattn_device_open(
            c"cpu".as_ptr(),
            ptr::null(),
            &mut device,
        ))?;
        let planned = outcome(waveattn_plan_create(device, inputs, options, &mut plan));
        waveattn_device_close(device);
        assert_eq!(plan.is_null(), planned.is_err());
        planned.and(outcome(waveattn_plan_describe(plan, &mut info)))?;
        let mut workspace = vec![f32::NAN; info.workspace_bytes / 4];
        let outputs = waveattn_outputs {
            out: floats(&results[0]),
            lse: floats(&results[1]),
            workspace: workspace.as_mut_ptr().cast(),
            workspace_bytes: info.workspace_bytes,
            ..empty()
        };
        let (stream, mut kernel) = (ptr::null_mut(), ptr::null());
        let status = waveattn_plan_launch(plan, stream, inputs, &outputs, &mut kernel);
        waveattn_plan_destroy(plan);
        outcome(status)?;
        assert_eq!(CStr::from_ptr(kernel), CStr::from_ptr(info.kernel));
    }
    Ok(results)
}

#[track_caller]
fn expect_same(
    (inputs, options): (&waveattn_inputs, *const waveattn_options),
    twin: (Inputs<waveattn::Tensor<'_>>, Options),
) {
    let expected = Device::cpu().attention::<f32>(&twin.0, &twin.1).unwrap();
    let results = run(
        inputs,
        options,
        [expected.out.shape(), expected.lse.shape()],
    );
    assert_eq!(results, Ok([expected.out, expected.lse]));
}

fn int(value: i64) -> waveattn_optional_int {
    waveattn_optional_int { is_set: 1, value }
}

#[test]
fn every_tensor_and_option_means_what_it_does_in_rust() {
    let q = random(&[2, 4, 9, 16]).permuted_axes(IxDyn(&[0, 2, 1, 3]));
    let (k, v) = (random(&[2, 30, 2, 16]), random(&[2, 30, 2, 8]));
    let (slopes, sinks, lengths) = (random(&[4]), random(&[4]), arr1(&[30, 11]).into_dyn());
    let mask = random(&[9, 30]).mapv(|x| x > -1.0);
    let integers = |array: &ArrayD<i32>| tensor(WAVEATTN_I32, array.view());
    let real = |value| waveattn_optional_float { is_set: 1, value };
    let inputs = waveattn_inputs {
        kv_lens: integers(&lengths),
        mask: tensor(WAVEATTN_BOOL, mask.view()),
        alibi_slopes: floats(&slopes),
        sinks: floats(&sinks),
        ..qkv([&q, &k, &v])
    };
    let options = waveattn_options {
        query_offset: int(3),
        window_left: int(5),
        window_right: int(0),
        scale: real(0.5),
        softcap: real(2.0),
        splits: int(2),
        ..empty()
    };
    let twin = Inputs::new(&q, &k, &v).kv_lens(&lengths).mask(&mask);
    let band = Options::new()
        .query_offset(3)
        .window_left(5)
        .window_right(0);
    let scores = band.scale(0.5).softcap(2.0).splits(2);
    expect_same(
        (&inputs, &options),
        (twin.alibi_slopes(&slopes).sinks(&sinks), scores),
    );

    let (queries, starts) = (arr1(&[4, 9]).into_dyn(), arr1(&[7, 0]).into_dyn());
    let [blocks, tail] = [[4, 3, 6], [2, 9, 9]].map(|shape| random(&shape).mapv(|x| x > -1.0));
    let inputs = waveattn_inputs {
        q_lens: integers(&queries),
        kv_starts: integers(&starts),
        block_mask: tensor(WAVEATTN_BOOL, blocks.view()),
        tail_mask: tensor(WAVEATTN_BOOL, tail.view()),
        ..qkv([&q, &k, &v])
    };
    let options = waveattn_options {
        chunk: int(13),
        mask_block: [3, 5],
        batch_invariant: 1,
        ..empty()
    };
    let twin = Inputs::new(&q, &k, &v).q_lens(&queries).kv_starts(&starts);
    let chunks = Options::new().chunk(13).mask_block([3, 5]);
    expect_same(
        (&inputs, &options),
        (
            twin.block_mask(&blocks).tail_mask(&tail),
            chunks.batch_invariant(true),
        ),
    );

    let (x, offsets) = (random(&[12, 2, 16]), arr1(&[0, 5, 12]).into_dyn());
    let table = arr2(&[[1], [0]]).into_dyn();
    let paged = waveattn_inputs {
        cu_seqlens_q: integers(&offsets),
        kv_lens: integers(&lengths),
        block_table: integers(&table),
        ..qkv([&x, &k, &v])
    };
    let causal = waveattn_options {
        causal: 1,
        ..empty()
    };
    let twin = Inputs::new(&x, &k, &v)
        .cu_seqlens_q(&offsets)
        .kv_lens(&lengths);
    expect_same(
        (&paged, &causal),
        (twin.block_table(&table), Options::new().causal(true)),
    );

    let packed = waveattn_inputs {
        cu_seqlens_q: integers(&offsets),
        cu_seqlens_k: integers(&offsets),
        ..qkv([&x; 3])
    };
    let twin = Inputs::new(&x, &x, &x)
        .cu_seqlens_q(&offsets)
        .cu_seqlens_k(&offsets);
    expect_same((&packed, ptr::null()), (twin, Options::new()));
}

#[test]
fn a_quantised_cache_is_appended_to_and_read_as_in_rust() {
    let (q, x, angles) = (
        random(&[2, 3, 4, 32]),
        random(&[2, 3, 2, 32]),
        random(&[9, 8]),
    );
    let (cos, sin, scale) = (angles.cos(), angles.sin(), random(&[2]));
    let device = waveattn_device(Device::cpu());
    for (code, dtype) in [(WAVEATTN_Q8_0, DType::Q8_0), (WAVEATTN_Q4_0, DType::Q4_0)] {
        let fresh = || {
            let cache = |width| ArrayD::<u8>::zeros(&[2, 6, 2, width][..]);
            let tables = [[1, 4], [0, 0]].map(|entries| arr1(&entries).into_dyn());
            let caches = [cache(32), cache(dtype.stored_width(32).unwrap())];
            (caches, tables, q.mapv(|_| f32::NAN))
        };
        let (ours, mut theirs) = (fresh(), fresh());
        let ([k, v], [lengths, dropped], turned) = &ours;
        let mut args = waveattn_append_args {
            k: floats(&x),
            v: floats(&x),
            k_cache: tensor(WAVEATTN_F8_E4M3, k.view()),
            v_cache: tensor(code, v.view()),
            k_scale: floats(&scale),
            rotary_cos: floats(&cos),
            rotary_sin: floats(&sin),
            interleaved: 1,
            q: floats(&q),
            q_out: floats(turned),
            advance: tensor(WAVEATTN_I32, lengths.view()),
            overflow: tensor(WAVEATTN_I32, dropped.view()),
            ..empty()
        };
        // SAFETY: every pointer is null or to a live value of its type.
        let append = |args: &_| outcome(unsafe { waveattn_append(&device, ptr::null_mut(), args) });
        append(&args).unwrap();
        {
            let ([k, v], [lengths, dropped], turned) = &mut theirs;
            let k = TensorMut::from(k).with_dtype(DType::F8E4M3).unwrap();
            let twin = Append::new(&x, &x, k, TensorMut::from(v).with_dtype(dtype).unwrap());
            let twin = twin.k_scale(&scale).rotary(&cos, &sin).interleaved(true);
            let twin = twin.queries(&q, turned).advance(lengths).overflow(dropped);
            device.0.stream().unwrap().append(twin).unwrap();
        }
        assert_eq!(ours, theirs);
        assert_eq!([lengths[1], dropped[1]], [6, 1]);

        let inputs = waveattn_inputs {
            q: args.q_out,
            k: args.k_cache,
            v: args.v_cache,
            k_scale: args.k_scale,
            ..empty()
        };
        let typed = |bytes, dtype| Tensor::from(bytes).with_dtype(dtype).unwrap();
        let twin = Inputs::new(turned, typed(k, DType::F8E4M3), typed(v, dtype)).k_scale(&scale);
        expect_same((&inputs, ptr::null()), (twin, Options::new()));

        args.rotary_sin = ptr::null();
        assert!(
            append(&args)
                .unwrap_err()
                .1
                .starts_with("rotary_sin is null")
        );
        args.cache_lens = args.overflow;
        assert!(append(&args).unwrap_err().1.starts_with("advance is given"));
    }
}

const SHAPES: [&[usize]; 2] = [&[1, 6, 2, 8], &[1, 2, 6]];

#[test]
fn structs_of_older_and_newer_programs_are_understood() {
    let x = random(SHAPES[0]);
    let (inputs, twin) = (qkv([&x; 3]), || Inputs::new(&x, &x, &x));
    let older = waveattn_options {
        size: mem::offset_of!(waveattn_options, query_offset),
        causal: 1,
        window_left: int(1),
        ..empty()
    };
    expect_same((&inputs, &older), (twin(), Options::new().causal(true)));

    #[repr(C)]
    struct Newer<T>(T, u64);
    let mut newer = Newer(empty::<waveattn_options>(), 0);
    newer.0.size += 8;
    expect_same(
        (&inputs, (&raw const newer).cast()),
        (twin(), Options::new()),
    );
    newer.1 = 1;
    let (status, text) = run(&inputs, (&raw const newer).cast(), SHAPES).unwrap_err();
    assert_eq!(status, WAVEATTN_UNSUPPORTED, "{text}");

    let device = waveattn_device(Device::cpu());
    for (size, memory_is_set, next) in [(32, false, 7), (40, true, 7), (48, true, 0)] {
        let mut info = Newer(waveattn_device_info { size, ..empty() }, 7);
        // SAFETY: the struct has room for each of those sizes.
        outcome(unsafe { waveattn_device_describe(&device, (&raw mut info).cast()) }).unwrap();
        assert!(info.0.compute_units > 0);
        assert_eq!(
            (info.0.size, info.0.memory_bytes > 0, info.1),
            (size, memory_is_set, next)
        );
    }
}

#[test]
fn bad_input_is_named() {
    type Spoil = fn(&mut waveattn_tensor, &mut waveattn_options);
    #[rustfmt::skip]
    let cases: [(Spoil, &str); 13] = [
        (|k, _| k.size = 0, "k->size is 0, but must be sizeof(waveattn_tensor)"),
        (|k, _| k.size = 1 << 40, "k->size is 1099511627776"),
        (|k, _| k.dtype = 0, "k->dtype is 0"),
        (|k, _| k.dtype = WAVEATTN_F16, "k is f16, but q is f32"),
        (|k, _| k.rank = 99, "k->rank is 99"),
        (|k, _| k.shape = ptr::null(), "k->shape is null"),
        (|k, _| k.shape = const { &[1, -6, 2, 8] }.as_ptr(), "k->shape is [1, -6, 2, 8]"),
        (|k, _| k.strides = const { &[i64::MIN; 4] }.as_ptr(), "k: the layout is"),
        (|k, _| k.data = ptr::null_mut(), "k: the tensor's address is 0x0"),
        (|_, options| options.window_left = int(-1), "window_left is -1"),
        (|_, options| options.window_left.is_set = 255, "window_left is {255, 0}"),
        (|_, options| options.scale.value = 0.5, "scale is {0, 0.5}"),
        (|_, options| options.schedule = c"fast".as_ptr(), "schedule is \"fast\""),
    ];
    let x = random(SHAPES[0]);
    for (spoil, message) in cases {
        let (k, mut options) = (floats(&x), empty());
        spoil(k, &mut options);
        let inputs = waveattn_inputs { k, ..qkv([&x; 3]) };
        let (status, text) = run(&inputs, &options, SHAPES).unwrap_err();
        assert!(
            status == WAVEATTN_BAD_INPUT && text.starts_with(message),
            "{text}"
        );
    }
    for (inputs, message) in [(ptr::null(), "inputs is null"), (&empty(), "q is null")] {
        assert!(
            run(inputs, ptr::null(), SHAPES)
                .unwrap_err()
                .1
                .starts_with(message)
        );
    }
}

#[test]
fn each_failure_to_open_has_its_status() {
    for (name, tuning, expected) in [
        (c"gpu", ptr::null(), WAVEATTN_BAD_INPUT),
        (c"hip:99", ptr::null(), WAVEATTN_UNAVAILABLE),
        (c"cpu", c"no-such-tuning".as_ptr(), WAVEATTN_BAD_INPUT),
    ] {
        let mut device = ptr::dangling_mut();
        // SAFETY: the pointers are null or valid.
        let status = unsafe { waveattn_device_open(name.as_ptr(), tuning, &mut device) };
        assert_eq!((status, device), (expected, ptr::null_mut()));
    }
}

#[test]
fn a_panic_becomes_a_status() {
    let failure = (WAVEATTN_INTERNAL, "a bug in waveattn: at 7".into());
    assert_eq!(
        outcome(guard(|| panic!("at {}", fastrand::u8(7..8)))),
        Err(failure)
    );
}
