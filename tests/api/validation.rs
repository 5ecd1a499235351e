//! Every kind of bad input gives a typed error that names the argument and its values.

use std::fmt::Debug;

use waveattn::ndarray::{Array2, Array3, Array4, arr2};
use waveattn::{
    DType, Device, DeviceId, Error, Inputs, Layout, Options, Result, Schedule, reference,
};

pub const Q: [usize; 4] = [2, 5, 6, 8];
pub const KV: [usize; 4] = [2, 7, 3, 8];

pub fn of(dtype: DType, shape: &[usize]) -> Layout {
    Layout::contiguous(dtype, shape).unwrap()
}

pub fn half(shape: &[usize]) -> Layout {
    of(DType::F16, shape)
}

fn ints(shape: &[usize]) -> Layout {
    of(DType::I32, shape)
}

fn call(q: &[usize], k: &[usize], v: &[usize]) -> Inputs<Layout> {
    Inputs::from_layouts(half(q), half(k), half(v))
}

fn dense() -> Inputs<Layout> {
    call(&Q, &KV, &KV)
}

fn paged(pages: &[usize], table: &[usize]) -> Inputs<Layout> {
    call(&Q, pages, pages)
        .kv_lens(ints(&[2]))
        .block_table(ints(table))
}

fn packed_q() -> Inputs<Layout> {
    call(&Q[1..], &KV, &KV).cu_seqlens_q(ints(&[3]))
}

fn packed_k() -> Inputs<Layout> {
    call(&Q, &KV[1..], &KV[1..]).cu_seqlens_k(ints(&[3]))
}

fn plan(inputs: &Inputs<Layout>) -> Result<waveattn::Plan> {
    Device::cpu().plan(inputs, &Options::new())
}

#[track_caller]
pub fn assert_value<T: Debug>(result: Result<T>, expected: (&str, &str)) {
    match result.unwrap_err() {
        Error::Value { name, value, .. } if name == expected.0 && value.contains(expected.1) => {}
        other => panic!("expected {expected:?}, got {other:?}"),
    }
}

#[test]
fn the_calls_that_the_other_tests_spoil_are_valid() {
    for inputs in [
        dense(),
        paged(&[4, 16, 3, 8], &[2, 3]),
        packed_q(),
        packed_k(),
    ] {
        plan(&inputs).unwrap();
    }
}

#[test]
fn a_shape_that_does_not_fit_is_named() {
    let flags = |shape| of(DType::Bool, shape);
    let cases: Vec<(Inputs<Layout>, &str, &[usize], &str)> = vec![
        (call(&[5, 6, 8], &KV, &KV), "q", &[5, 6, 8], "4 axes"),
        (call(&[], &KV, &KV), "q", &[], "4 axes"),
        (
            call(&Q, &[1, 2, 7, 3, 8], &KV),
            "k",
            &[1, 2, 7, 3, 8],
            "4 axes",
        ),
        (dense().cu_seqlens_q(ints(&[3])), "q", &Q, "cu_seqlens_q"),
        (dense().cu_seqlens_k(ints(&[3])), "k", &KV, "cu_seqlens_k"),
        (call(&Q, &[2, 7, 3, 9], &KV), "k", &[2, 7, 3, 9], "8"),
        (
            call(&Q, &KV, &[2, 6, 3, 8]),
            "v",
            &[2, 6, 3, 8],
            "[2, 7, 3, 8]",
        ),
        (
            call(&Q, &KV, &[2, 7, 1, 8]),
            "v",
            &[2, 7, 1, 8],
            "[2, 7, 3, 8]",
        ),
        (
            call(&Q, &[3, 7, 3, 8], &[3, 7, 3, 8]),
            "k",
            &[3, 7, 3, 8],
            "batch",
        ),
        (
            call(&Q, &[2, 7, 4, 8], &[2, 7, 4, 8]),
            "k",
            &[2, 7, 4, 8],
            "6 heads",
        ),
        (
            call(&Q, &[2, 7, 0, 8], &[2, 7, 0, 8]),
            "k",
            &[2, 7, 0, 8],
            "6 heads",
        ),
        (
            call(&[2, 5, 6, 0], &KV, &KV),
            "q",
            &[2, 5, 6, 0],
            "at least 1",
        ),
        (
            call(&Q, &KV, &[2, 7, 3, 0]),
            "v",
            &[2, 7, 3, 0],
            "at least 1",
        ),
        (
            call(&[2, 1 << 31, 6, 8], &KV, &KV),
            "q",
            &[2, 1 << 31, 6, 8],
            "exceed",
        ),
        (dense().kv_lens(ints(&[3])), "kv_lens", &[3], "[2]"),
        (dense().kv_lens(ints(&[2, 1])), "kv_lens", &[2, 1], "[2]"),
        (
            packed_q().cu_seqlens_q(ints(&[0])),
            "cu_seqlens_q",
            &[0],
            "batch + 1",
        ),
        (
            packed_k().cu_seqlens_k(ints(&[2])),
            "cu_seqlens_k",
            &[2],
            "[3]",
        ),
        (
            paged(&[4, 16, 3, 8], &[3, 3]),
            "block_table",
            &[3, 3],
            "[2, max_pages]",
        ),
        (
            paged(&[4, 16, 3, 8], &[2]),
            "block_table",
            &[2],
            "[2, max_pages]",
        ),
        (
            paged(&[4, 16, 3, 8], &[2, 1 << 28]),
            "block_table",
            &[2, 1 << 28],
            "exceed",
        ),
        (
            paged(&[4, 0, 3, 8], &[2, 3]),
            "k",
            &[4, 0, 3, 8],
            "page size",
        ),
        (
            dense().mask(flags(&[2, 7])),
            "mask",
            &[2, 7],
            "[2, 6, 5, 7]",
        ),
        (
            dense().mask(flags(&[2, 3, 5, 7])),
            "mask",
            &[2, 3, 5, 7],
            "[2, 6, 5, 7]",
        ),
        (
            dense().mask(flags(&[1; 5])),
            "mask",
            &[1; 5],
            "[2, 6, 5, 7]",
        ),
        (
            dense().alibi_slopes(half(&[3])),
            "alibi_slopes",
            &[3],
            "[6]",
        ),
        (dense().sinks(half(&[])), "sinks", &[], "[6]"),
        (
            dense().alibi_slopes(half(&[3, 6])),
            "alibi_slopes",
            &[3, 6],
            "[2, 6]",
        ),
        (dense().q_lens(ints(&[3])), "q_lens", &[3], "[2]"),
        (
            dense().kv_starts(ints(&[2, 1])),
            "kv_starts",
            &[2, 1],
            "[2]",
        ),
        (
            dense().tail_mask(flags(&[2, 5, 6])),
            "tail_mask",
            &[2, 5, 6],
            "[2, M, M]",
        ),
        (
            dense().tail_mask(flags(&[2, 4, 4])),
            "tail_mask",
            &[2, 4, 4],
            "4 queries, but q has 5",
        ),
        (
            packed_q().mask(flags(&[9, 6])),
            "mask",
            &[9, 6],
            "6 keys, but k has 7",
        ),
    ];
    for (inputs, name, given, words) in cases {
        match plan(&inputs).unwrap_err() {
            Error::Shape {
                tensor,
                shape,
                rule,
                ..
            } if tensor == name && shape == given && rule.contains(words) => {}
            other => panic!("expected {name} {given:?} and {words:?}, got {other:?}"),
        }
    }
}

#[test]
fn a_type_that_does_not_fit_is_named() {
    use DType::{Bf16, Bool, F8E4M3, F16, F32, I32, U8};
    let typed = |q, k, v| Inputs::from_layouts(of(q, &Q), of(k, &KV), of(v, &KV));
    let cases = [
        (typed(I32, I32, I32), "q", I32),
        (typed(Bool, Bool, Bool), "q", Bool),
        (typed(F16, Bf16, F16), "k", Bf16),
        (typed(F16, F16, F32), "v", F32),
        (typed(F8E4M3, F8E4M3, F8E4M3), "q", F8E4M3),
        (typed(F16, U8, F16), "k", U8),
        (typed(F16, F8E4M3, Bf16), "v", Bf16),
        (typed(F32, F16, Bf16), "v", Bf16),
        (typed(F32, F16, F32), "k", F16),
        (typed(F16, F8E4M3, F16).k_scale(half(&[3])), "k_scale", F16),
        (dense().kv_lens(of(F32, &[2])), "kv_lens", F32),
        (packed_q().cu_seqlens_q(half(&[3])), "cu_seqlens_q", F16),
        (
            packed_k().cu_seqlens_k(of(Bool, &[3])),
            "cu_seqlens_k",
            Bool,
        ),
        (
            paged(&KV, &[2, 1]).block_table(of(F32, &[2, 1])),
            "block_table",
            F32,
        ),
        (dense().mask(ints(&[7])), "mask", I32),
        (dense().mask(of(Bf16, &[7])), "mask", Bf16),
        (dense().alibi_slopes(of(Bf16, &[6])), "alibi_slopes", Bf16),
        (dense().sinks(ints(&[6])), "sinks", I32),
        (dense().tail_mask(half(&[2, 5, 5])), "tail_mask", F16),
        (dense().kv_starts(half(&[2])), "kv_starts", F16),
    ];
    for (inputs, name, given) in cases {
        match plan(&inputs).unwrap_err() {
            Error::Type { tensor, dtype, .. } if (tensor, dtype) == (name, given) => {}
            other => panic!("expected {name} {given}, got {other:?}"),
        }
    }
}

#[test]
fn blocks_and_scales_that_do_not_fit_are_named() {
    let stored = |dtype, width| {
        let kv = of(dtype, &[2, 7, 3, width]);
        Inputs::from_layouts(half(&[2, 5, 6, 64]), kv.clone(), kv)
    };
    plan(&stored(DType::Q8_0, 68)).unwrap();
    for (inputs, words) in [
        (stored(DType::Q8_0, 64), "k has shape [2, 7, 3, 64]"),
        (stored(DType::Q4_0, 72), "k has shape [2, 7, 3, 72]"),
        (
            stored(DType::Q8_0, 68).v_scale(of(DType::F32, &[3])),
            "v_scale is given",
        ),
        (
            stored(DType::F8E4M3, 64).k_scale(of(DType::F32, &[6])),
            "k_scale has shape [6]",
        ),
    ] {
        let error = plan(&inputs).unwrap_err();
        assert!(
            error.is_bad_input() && error.to_string().starts_with(words),
            "{error}"
        );
    }
}

#[test]
fn tensors_that_exclude_each_other_are_both_named() {
    let cases = [
        (dense().block_table(ints(&[2, 1])), "block_table", "kv_lens"),
        (
            paged(&KV, &[2, 1]).cu_seqlens_k(ints(&[3])),
            "block_table",
            "cu_seqlens_k",
        ),
        (
            dense().block_mask(of(DType::Bool, &[1])),
            "block_mask",
            "mask_block",
        ),
    ];
    for (inputs, first, second) in cases {
        let error = plan(&inputs).unwrap_err();
        let message = error.to_string();
        assert!(
            error.is_bad_input() && message.starts_with(first) && message.contains(second),
            "{message}"
        );
    }
}

#[test]
fn a_bad_option_is_named() {
    let cases = [
        (Options::new().scale(f32::NAN), ("scale", "NaN")),
        (Options::new().scale(f32::NEG_INFINITY), ("scale", "-inf")),
        (Options::new().chunk(0), ("chunk", "0")),
        (Options::new().mask_block([4, 8]), ("mask_block", "[4, 8]")),
        (Options::new().softcap(0.0), ("softcap", "0.0")),
        (Options::new().softcap(-2.5), ("softcap", "-2.5")),
        (Options::new().softcap(f32::INFINITY), ("softcap", "inf")),
        (Options::new().softcap(f32::NAN), ("softcap", "NaN")),
        (Options::new().splits(0), ("splits", "0")),
    ];
    for (options, expected) in cases {
        assert_value(Device::cpu().plan(&dense(), &options), expected);
        assert_value(Device::auto(&dense(), &options), expected);
    }
    assert_value("gpu".parse::<DeviceId>(), ("device", "gpu"));
    assert_value("hip:-1".parse::<DeviceId>(), ("device", "hip:-1"));
    assert_value("fast".parse::<Schedule>(), ("schedule", "fast"));
}

#[test]
fn what_a_device_lacks_is_not_bad_input() {
    for (options, words) in [
        (Options::new().kernel("nope"), "nope"),
        (Options::new().schedule(Schedule::Ring), "ring"),
    ] {
        let error = Device::cpu().plan(&dense(), &options).unwrap_err();
        assert!(
            matches!(&error, Error::Unsupported { device: DeviceId::Cpu, feature, .. } if feature.contains(words))
        );
        assert!(!error.is_bad_input());
    }
    let absent = Device::open(DeviceId::Hip(4000)).unwrap_err();
    assert!(
        matches!(
            absent,
            Error::Unavailable {
                device: DeviceId::Hip(4000),
                ..
            }
        ),
        "{absent}"
    );
}

#[test]
fn a_wrong_length_offset_or_page_is_named_with_its_index() {
    let (q, kv) = (Array4::<f32>::ones(Q), Array4::<f32>::ones(KV));
    let (packed_q, packed_kv) = (
        Array3::<f32>::ones([5, 6, 8]),
        Array3::<f32>::ones([7, 3, 8]),
    );
    let lengths = |lengths: &'static [i32]| Inputs::new(&q, &kv, &kv).kv_lens(lengths);
    let queries = |offsets: &'static [i32]| Inputs::new(&packed_q, &kv, &kv).cu_seqlens_q(offsets);
    let keys =
        |offsets: &'static [i32]| Inputs::new(&q, &packed_kv, &packed_kv).cu_seqlens_k(offsets);
    let tables: [Array2<i32>; 2] = [arr2(&[[0, -9], [1, 2]]), arr2(&[[-1, 0], [1, 0]])];
    let cases = [
        (lengths(&[7, 8]), ("kv_lens[1]", "8")),
        (lengths(&[-1, 7]), ("kv_lens[0]", "-1")),
        (queries(&[1, 2, 5]), ("cu_seqlens_q[0]", "1")),
        (queries(&[0, 6, 5]), ("cu_seqlens_q[1]", "6")),
        (queries(&[0, 2, 6]), ("cu_seqlens_q[2]", "6")),
        (keys(&[0, -1, 7]), ("cu_seqlens_k[1]", "-1")),
        (keys(&[0, 3, 7]).kv_lens(&[4, 4][..]), ("kv_lens[0]", "4")),
        (
            lengths(&[7, 8]).block_table(&tables[0]),
            ("block_table[1][1]", "2"),
        ),
        (
            lengths(&[1, 1]).block_table(&tables[1]),
            ("block_table[0][0]", "-1"),
        ),
        (
            lengths(&[0, 15]).block_table(&tables[1]),
            ("kv_lens[1]", "15"),
        ),
    ];
    for (inputs, expected) in cases {
        assert_value(
            Device::cpu().attention::<f32>(&inputs, &Options::new()),
            expected,
        );
        assert_value(reference::attention(&inputs, &Options::new()), expected);
    }
}

#[test]
fn a_slot_is_validated_only_if_a_key_in_its_page_is_seen() {
    let (q, pages) = (
        Array4::<f32>::ones([1, 2, 1, 4]),
        Array4::<f32>::ones([1, 4, 1, 4]),
    );
    let table = arr2(&[[-1, 0, -2]]);
    let inputs = Inputs::new(&q, &pages, &pages)
        .kv_lens(&[12][..])
        .block_table(&table);
    let run = |offset, left| {
        let options = Options::new()
            .causal(true)
            .query_offset(offset)
            .window_left(left);
        Device::cpu().attention::<f32>(&inputs, &options)
    };
    assert!(run(6, 2).unwrap().out.iter().all(|&value| value == 1.0));
    assert_value(run(6, 3), ("block_table[0][0]", "-1"));
    assert_value(run(7, 2), ("block_table[0][2]", "-2"));
}
