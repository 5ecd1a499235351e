//! `waveattn run` and its files.

use safetensors::Dtype::{BF16, BOOL, F8_E4M3, F8_E5M2, F16, F32, F64, I32, I64, U8};
use safetensors::SafeTensors;
use waveattn::half::{bf16, f16};
use waveattn::ndarray::{Array4, ArrayD, ArrayViewD};
use waveattn::{Float, Inputs, Options, reference};

use crate::files::{CaseFile, tensor};
use crate::program::{Finished, Program};

const EARLIER: &[u8] = b"an earlier result";

/// Runs a file over an earlier result, which a failure must leave as it was.
fn attempt(file: &[u8], flags: &str) -> (Finished, Vec<u8>) {
    let program = Program::new();
    program.write("case", file);
    program.write("result", EARLIER);
    let finished = program.run(&format!("run case -o result --device cpu {flags}"));
    let result = std::fs::read(program.path("result")).unwrap();
    assert_eq!(
        result == EARLIER,
        finished.status != Some(0),
        "{finished:#?}"
    );
    assert_eq!(std::fs::read_dir(program.path("")).unwrap().count(), 2);
    (finished, result)
}

#[track_caller]
fn out(case: &CaseFile, flags: &str) -> Vec<f32> {
    let (finished, result) = attempt(&case.bytes(), flags);
    assert_eq!(finished.says("kernel: cpu").stderr, "");
    tensor(&result, "out").1
}

#[test]
fn with_no_case_the_bundled_sample_is_checked() {
    Program::new()
        .run("run")
        .says("smollm2-prompt")
        .says("kernel: ")
        .says("check: passed");
}

#[test]
fn the_reference_agrees_with_pytorch_on_the_samples() {
    fn compare<T: Float + bytemuck::Pod>(name: &str, options: &Options) {
        let path = format!(
            "{}/data/samples/{name}.safetensors",
            env!("CARGO_MANIFEST_DIR")
        );
        let bytes = std::fs::read(path).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [q, k, v] = ["q", "k", "v"].map(|name| {
            let stored = file.tensor(name).unwrap();
            let values: Vec<T> = stored
                .data()
                .chunks(2)
                .map(bytemuck::pod_read_unaligned)
                .collect();
            ArrayD::from_shape_vec(stored.shape(), values).unwrap()
        });
        let mask = file.tensor("mask").ok();
        let mask = mask.map(|m| {
            ArrayViewD::from_shape(m.shape(), m.data())
                .unwrap()
                .mapv(|byte| byte != 0)
        });
        let inputs = mask.iter().fold(Inputs::new(&q, &k, &v), Inputs::mask);
        let exact = reference::attention(&inputs, options).unwrap();
        for (ours, theirs) in [
            (exact.out().unwrap(), "expected_out"),
            (exact.lse().unwrap(), "expected_lse"),
        ] {
            let (shape, values) = tensor(&bytes, theirs);
            assert_eq!(ours.shape(), shape);
            // The files hold PyTorch's f64 results rounded to f32.
            let is_close = |(a, b): (&f64, f32)| (a - f64::from(b)).abs() <= 1e-7 * a.abs() + 1e-12;
            assert!(ours.iter().zip(values).all(is_close), "{name}'s {theirs}");
        }
        attempt(&bytes, "")
            .0
            .says("check: passed against expected_out");
    }
    compare::<bf16>("smollm2-prompt", &Options::new().causal(true));
    compare::<bf16>("smollm2-decode", &Options::new().causal(true));
    compare::<f16>("vit-image", &Options::new());
    compare::<f16>("minilm-padded", &Options::new());
}

#[test]
fn flags_and_metadata_set_the_options_and_flags_win() {
    let case = CaseFile::averaging();
    assert_eq!(out(&case, ""), [4.0, 4.0]);
    assert_eq!(out(&case, "--causal --splits 99 --softcap 5"), [2.0, 4.0]);
    assert_eq!(
        out(&case, "--causal --query-offset -1 --scale -1e-3"),
        [0.0, 1.0]
    );
    assert_eq!(out(&case, "--window-left 0 --window-right 0"), [3.0, 8.0]);
    let case = (case.option("causal", "True").option("query_offset", "0"))
        .option("window-left", "None")
        .option("format", "pt");
    assert_eq!(out(&case, ""), [1.0, 2.0]);
    assert_eq!(out(&case, "--query-offset 1"), [2.0, 4.0]);
    assert_eq!(out(&case, "--causal=false"), [4.0, 4.0]);
    assert_eq!(out(&case.option("scale", "nan"), "--scale 1"), [1.0, 2.0]);
}

#[test]
fn tables_may_be_64_bit_and_masks_of_any_rank() {
    let case = CaseFile::averaging;
    assert_eq!(
        out(&case().with("kv_lens", I64, &[1], &[2.0]), ""),
        [2.0, 2.0]
    );
    assert_eq!(
        out(&case().with("mask", BOOL, &[3], &[0.0, 7.0, 1.0]), ""),
        [5.5, 5.5]
    );
    assert_eq!(out(&case().with("mask", BOOL, &[], &[0.0]), ""), [0.0, 0.0]);
    assert_eq!(
        out(
            &case().with("mask", F16, &[2, 1], &[f64::NEG_INFINITY, 1.0]),
            ""
        ),
        [0.0, 4.0]
    );
    let paged = (case().with("k", F16, &[3, 1, 1, 1], &[0.0; 3]))
        .with("v", F16, &[3, 1, 1, 1], &[1.0, 3.0, 8.0])
        .with("kv_lens", I32, &[1], &[2.0]);
    let table = |pages: [f64; 3]| paged.clone().with("block_table", I64, &[1, 3], &pages);
    assert_eq!(out(&table([2.0, 0.0, 1e18]), ""), [4.5, 4.5]);
    attempt(&table([2.0, 4_294_967_296.0, 0.0]).bytes(), "")
        .0
        .fails(2, "block_table[0][1]");
}

#[test]
fn keys_and_values_may_be_quantised() {
    // The codes of 1, 3 and 8.
    let codes = [56.0, 68.0, 80.0];
    let fp8 = CaseFile::averaging().with("v", F8_E4M3, &[1, 3, 1, 1], &codes);
    assert_eq!(out(&fp8, "--causal"), [2.0, 4.0]);
    assert_eq!(out(&fp8.with("v_scale", F32, &[], &[-0.5]), ""), [-2.0; 2]);

    // Two values of one block each, with scales of 2 and 0.5, beside f32 queries.
    let blocks = |codes: [f64; 2], width| {
        let block = |d, code| [vec![0.0, d], vec![code; width - 2]].concat();
        let bytes = [block(64.0, codes[0]), block(56.0, codes[1])].concat();
        (CaseFile::default().with("q", F32, &[1, 1, 1, 1], &[0.0]))
            .with("k", BF16, &[1, 2, 1, 1], &[0.0; 2])
            .with("v", U8, &[1, 2, 1, width], &bytes)
    };
    let q8 = blocks([3.0, 128.0], 34);
    assert_eq!(out(&q8, "--v-type q8_0 --check"), [-29.0; 32]);
    let q4 = blocks([0x0f.into(), 0xc8.into()], 18).option("v_type", "Q4_0");
    assert_eq!(out(&q4, ""), [[7.0; 16], [-7.0; 16]].concat());

    let refusals = [
        (&q8, "", "--v-type must say"),
        (&q8, "--v-type q5_0", "'q5_0' for '--v-type"),
        (
            &q8,
            "--v-type q8_0 --k-type q8_0",
            "k is bf16, but --k-type is q8_0",
        ),
        (&q4, "--v-type q8_0", "whole q8_0 blocks of 34 bytes"),
        (
            &q4.clone().with("v_scale", F32, &[1], &[1.0]),
            "",
            "only fp8 has a scale",
        ),
        (
            &q4.clone().with("k", F8_E5M2, &[1, 2, 1, 1], &[0.0; 2]),
            "",
            "k is f8_e5m2",
        ),
        (
            &q4.clone().with("q", F8_E4M3, &[1; 4], &[0.0]),
            "",
            "q is f8_e4m3",
        ),
    ];
    for (case, flags, words) in refusals {
        attempt(&case.bytes(), flags).0.fails(2, words);
    }
}

#[test]
fn heads_may_come_before_length() {
    // Each query sees one key, so that out is v.
    let v = Array4::from_shape_fn([1, 2, 3, 2], |(_, h, i, d)| (100 * h + 10 * i + d) as f32);
    let values: Vec<f64> = v.iter().map(|&value| value.into()).collect();
    let flags = "--causal --window-left 0";
    let case = |shape: &[usize]| {
        let tensors = ["q", "k", "v", "expected_out"].into_iter();
        tensors.fold(CaseFile::default(), |case, name| {
            case.with(name, F32, shape, &values)
        })
    };
    let (_, result) = attempt(&case(v.shape()).bytes(), &format!("{flags} --layout bhsd"));
    assert_eq!(
        tensor(&result, "out"),
        (v.shape().to_vec(), v.iter().copied().collect())
    );
    assert_eq!(tensor(&result, "lse").0, [1, 2, 3]);

    let offsets = |case: CaseFile, name| case.with(name, I64, &[3], &[0.0, 1.0, 3.0]);
    let packed = ["cu_seqlens_q", "cu_seqlens_k"]
        .into_iter()
        .fold(case(&[2, 3, 2]), offsets);
    let (_, result) = attempt(&packed.option("layout", "bhsd").bytes(), flags);
    assert_eq!(
        (tensor(&result, "out").0, tensor(&result, "lse").0),
        (vec![2, 3, 2], vec![2, 3])
    );
}

#[test]
fn what_is_ignored_is_named() {
    let case = CaseFile::averaging()
        .with("attn_mask", U8, &[1], &[1.0])
        .option("casual", "true");
    let stderr = attempt(&case.bytes(), "").0.says("kernel").stderr;
    assert!(
        stderr.contains("\"attn_mask\"") && stderr.contains("\"casual\""),
        "{stderr}"
    );
}

#[test]
fn a_result_that_is_not_as_expected_is_status_1() {
    let expecting = |out| CaseFile::averaging().with("expected_out", F64, &[1, 2, 1, 1], out);
    attempt(&expecting(&[2.0, 4.0]).bytes(), "--causal")
        .0
        .says("check: passed");
    let forgotten_flag = attempt(&expecting(&[2.0, 4.0]).bytes(), "").0;
    forgotten_flag
        .fails(1, "out[0, 0, 0, 0] is 4.0 but should be 2.0")
        .fails(1, "other options");
    attempt(&expecting(&[4.0, f64::NAN]).bytes(), "")
        .0
        .fails(1, "NaN");
    let lse = expecting(&[4.0, 4.0]).with("expected_lse", BF16, &[1, 1, 2], &[0.0; 2]);
    attempt(&lse.bytes(), "").0.fails(1, "lse[0, 0, 0]");
}

#[test]
fn a_bad_flag_is_named_with_its_value() {
    let case = CaseFile::averaging().bytes();
    let flags = [
        ("--scale nan", 2, "scale is NaN"),
        ("--scale -inf", 2, "scale is -inf"),
        ("--softcap -1", 2, "softcap is -1.0"),
        ("--splits 0", 2, "splits is 0"),
        ("--splits -3", 2, "'-3' for '--splits"),
        ("--window-left -1", 2, "'-1' for '--window-left"),
        ("--layout sbhd", 2, "'sbhd' for '--layout"),
        ("--schedule fast", 2, "'fast' for '--schedule"),
        ("--schedule ring", 3, "ring"),
        ("--kernel nope", 3, "nope"),
    ];
    for (flag, status, words) in flags {
        attempt(&case, flag).0.fails(status, words);
    }
}

#[test]
fn a_bad_tensor_or_option_in_the_file_is_named_with_its_values() {
    let case = CaseFile::averaging;
    let no_keys = |size| {
        case()
            .with("k", F16, &[1, 0, 1, 1], &[])
            .with("v", F16, &[1, 0, 1, size], &[])
    };
    let staged = |staging: &str| case().option("waveattn-staging", staging);
    let files = [
        (case().without("v"), "no tensor named v"),
        (
            case().with("k", BF16, &[1, 3, 1, 1], &[0.0; 3]),
            "k is bf16, but q is f16",
        ),
        (case().with("q", F64, &[1, 1, 1, 1], &[0.0]), "q is f64"),
        (case().with("q", F16, &[2], &[0.0; 2]), "q has shape [2]"),
        (case().with("mask", I64, &[3], &[1.0; 3]), "mask is i64"),
        (case().with("kv_lens", I64, &[1], &[4.0]), "kv_lens[0] is 4"),
        (
            case().with("kv_lens", I64, &[1], &[4_294_967_297.0]),
            "kv_lens[0] is 4294967297",
        ),
        (
            case().with("expected_out", F32, &[2], &[4.0; 2]),
            "expected_out has shape [2]",
        ),
        (
            case().with("expected_lse", I32, &[1, 1, 2], &[0.0; 2]),
            "expected_lse is i32",
        ),
        (
            case().with("sinks", F32, &[0, 1 << 40, 1 << 40], &[]),
            "sinks has shape",
        ),
        (
            no_keys(1 << 29).with("q", F16, &[1, 1 << 14, 1, 1], &[0.0; 1 << 14]),
            "of memory",
        ),
        (case().option("causal", "maybe"), "causal is \"maybe\""),
        (case().option("scale", "inf"), "scale is inf"),
        (
            case().option("window-left", "1").option("window_left", "2"),
            "both",
        ),
        (case().option("waveattn-version", "2"), "version is \"2\""),
        (staged("{"), "waveattn-staging is damaged"),
        (
            staged(r#"{"placements":{"q":{"strides":[1],"lead":0}}}"#),
            "strides is [1]",
        ),
        (
            staged(r#"{"placements":{"out":{"strides":[0,0,0,0],"lead":0}}}"#),
            "overlap",
        ),
    ];
    for (file, words) in files {
        attempt(&file.bytes(), "").0.fails(2, words);
    }
}

#[test]
fn a_file_that_is_not_a_whole_case_says_what_it_is() {
    let whole = CaseFile::averaging().bytes();
    let files: [(&[u8], &str); 8] = [
        (b"", "empty"),
        (&whole[..5], "cut short"),
        (&whole[..40], "cut short"),
        (&whole[..whole.len() - 1], "cut short"),
        (&[&whole[..], b"more"].concat(), "accounts for only"),
        (b"PK\x03\x04 from torch.save", "zip archive"),
        (b"q,k,v\n1,2,3\n", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0{[", "header is damaged"),
    ];
    for (file, words) in files {
        attempt(file, "").0.fails(2, words);
    }
    Program::new().run("run absent").fails(2, "absent");
}

#[test]
fn a_file_larger_than_memory_is_refused_unread() {
    const BYTES: u64 = 1 << 42;
    let header =
        format!(r#"{{"q":{{"dtype":"BOOL","shape":[{BYTES}],"data_offsets":[0,{BYTES}]}}}}"#);
    let (program, start) = (
        Program::new(),
        [&header.len().to_le_bytes(), header.as_bytes()].concat(),
    );
    program.write("case", &start);
    let sparse = std::fs::File::options()
        .write(true)
        .open(program.path("case"))
        .unwrap();
    sparse.set_len(start.len() as u64 + BYTES).unwrap();
    program.run("run case").fails(2, "TiB of memory");
}

#[test]
fn the_result_cannot_go_where_it_would_be_lost_or_do_harm() {
    let program = Program::new();
    program.write("case", CaseFile::averaging().bytes());
    program
        .run("run case -o ./case")
        .fails(2, "would replace the case file");
    program
        .run("run case -o absent/result")
        .fails(2, "absent/result");
    program.run("run case -o .").fails(2, "cannot write");
}
