//! `waveattn bench` and `waveattn tune`.

use serde_json::json;

use crate::program::Program;

const WORKLOADS: &str = "\u{feff}Name;Group;Batch;heads_q;heads_kv;len_q;len_k;head_dim;Causal;window_left\r\n\
    a<b;prompt;1;2;1;32;32;16;TRUE;\r\n\
    step;decode;1;2;1;1;64;16;FALSE;\r\n\
    huge;prompt;100000;64;64;100000;100000;128;TRUE;\r\n";

const BENCH: &str = "bench --device cpu --workloads w.csv --seconds 0.001";

fn program() -> Program {
    let program = Program::new();
    program.write("w.csv", WORKLOADS);
    program
}

#[test]
fn the_json_has_a_record_for_each_workload_timed_or_not() {
    let program = program();
    program
        .run(&format!("{BENCH} --json out.json"))
        .says("too large");
    let records = program.json("out.json");
    let (timed, huge) = (&records[0], &records[2]);
    let identity = ["version", "name", "device", "dtype", "status"].map(|key| &timed[key]);
    assert_eq!(json!(identity), json!([1, "a<b", "cpu", "bf16", "timed"]));
    assert!(
        ["kernel", "card", "driver", "compiler"]
            .iter()
            .all(|key| timed[key].is_string())
    );
    let times = |rate: &str| timed[rate].as_f64().unwrap() * timed["median_us"].as_f64().unwrap();
    assert_eq!(
        (times("tflops") * 1e6).round(),
        f64::from(4 * 2 * 16 * (32 * 33 / 2))
    );
    assert_eq!((times("gbps") * 1e3).round(), f64::from(2 * 6 * 32 * 16));
    assert!(huge["status"] == "too-large" && huge["median_us"].is_null());
}

#[test]
fn flags_set_the_types_of_every_row_that_can_have_them() {
    let program = program();
    let wide = "wide;decode;1;2;1;1;64;32;FALSE;\r\n";
    program.write("w.csv", format!("{WORKLOADS}{wide}"));
    let rows = "--only decode --k-type q8_0 --v-type fp8";
    program
        .run(&format!("{BENCH} {rows} --json out.json"))
        .says("unsupported");
    let records = program.json("out.json");
    assert!(
        records[0]["note"]
            .as_str()
            .unwrap()
            .contains("multiple of 32")
    );
    assert!(records[1]["status"] == "timed" && records[1]["shape"]["k_type"] == "q8_0");
    program
        .run(&format!(
            "tune --device cpu --workloads w.csv --dtype f16 {rows}"
        ))
        .says("wrote 1 choices");
    assert!(program.text("tuning.txt").contains("f16/q8_0/fp8"));
}

#[test]
fn saved_results_are_compared_drawn_and_reported() {
    let program = program();
    program
        .run(&format!("{BENCH} --peak 2 --json ours.json"))
        .says("peak of 2.00 TFLOP/s");
    let mut peer = program.json("ours.json");
    peer[0]["median_us"] = json!(3.0 * peer[0]["median_us"].as_f64().unwrap());
    peer[1]["shape"]["len_k"] = json!(65);
    program.write("peer.json", peer.to_string());
    let compared =
        program.run("bench --from ours.json --compare peer.json --plot p.svg --report r.md");
    compared
        .says("prompt: geometric mean 3.000x on 1 of 2 workloads")
        .says("other shape");
    for _ in 0..2 {
        program
            .run("bench --from ours.json --plot p.png")
            .says("wrote p.png");
    }
    let png = std::io::Cursor::new(std::fs::read(program.path("p.png")).unwrap());
    let mut picture = png::Decoder::new(png).read_info().unwrap();
    let mut pixels = vec![0; picture.output_buffer_size().unwrap()];
    picture.next_frame(&mut pixels).unwrap();
    assert!(
        pixels
            .chunks(3)
            .filter(|pixel| *pixel == [0, 114, 178])
            .count()
            > 5000
    );
    let (plot, report) = (program.text("p.svg"), program.text("r.md"));
    assert!(
        plot.contains("a&lt;b") && plot.contains("(3.00x)") && !plot.contains("NaN"),
        "{plot}"
    );
    assert!(
        report.contains("| 3.00x |") && report.contains("- Compiler: "),
        "{report}"
    );
}

#[test]
fn bad_arguments_fail_before_anything_is_timed() {
    let program = program();
    program.write("new.json", r#"[{"version": 2}]"#);
    program.write("long.csv", WORKLOADS.repeat(10_000));
    let arguments = [
        ("--only nope", "nope"),
        ("--dtype f64", "f64"),
        ("--compare w.csv", "not a list of benchmark results"),
        ("--compare new.json", "version 2"),
        ("--json absent/out.json", "absent/out.json"),
    ];
    for (argument, words) in arguments {
        assert!(
            !program
                .run(&format!("{BENCH} {argument}"))
                .fails(2, words)
                .stdout
                .contains("step")
        );
    }
    program
        .run("bench --device cpu --workloads long.csv")
        .fails(2, "limit of 1.0 MiB");
}

#[test]
fn what_tune_stores_is_used_until_it_is_stale_or_damaged() {
    let program = program();
    program
        .run("tune --device cpu --workloads w.csv --dtype bf16")
        .says("skipped")
        .says("wrote 2 choices");
    let stored = program.text("tuning.txt");
    let rewrite = |start: &str, last_field: &str| {
        let line = |line: &str| match line.rsplit_once('\t') {
            Some((fields, _)) if line.starts_with(start) => format!("{fields}\t{last_field}\n"),
            _ => format!("{line}\n"),
        };
        program.write(
            "tuning.txt",
            program
                .text("tuning.txt")
                .lines()
                .map(line)
                .collect::<String>(),
        );
    };
    let kernel = |flags: &str, warning: &str| {
        let stderr = program
            .run(&format!("{BENCH} --only step --json out.json {flags}"))
            .says("step")
            .stderr;
        assert!(
            stderr.contains(warning) && stderr.is_empty() == warning.is_empty(),
            "{stderr}"
        );
        program.json("out.json")[0]["kernel"].clone()
    };
    rewrite("call", "cpu-portable");
    assert_eq!(kernel("", ""), "cpu-portable");
    let default = kernel("--no-tuning", "");
    rewrite("card", "older");
    assert_eq!(kernel("", "stale"), default);
    program.write("tuning.txt", &stored[..stored.len() / 2]);
    assert_eq!(kernel("", "damaged"), default);
    program
        .run("tune --device cpu --workloads w.csv --only step")
        .says("wrote 3 choices");
    kernel("", "");
}

#[test]
fn names_stay_text() {
    let program = program();
    program
        .run(&format!("{BENCH} --only step --json a.json"))
        .says("step");
    let mut records = program.json("a.json");
    let name = "<b>*x*|[a](b)`\u{1b}[2J\n# \u{202e}&amp;\\";
    for key in ["name", "card", "compiler", "kernel", "note"] {
        records[0][key] = json!(name);
    }
    records[0]["group"] = json!("1. <b>");
    program.write("<b>.json", records.to_string());
    let shown = program
        .run("bench --from <b>.json --compare <b>.json --plot p.svg --report r.md")
        .says(r"<b>*x*|[a](b)`\u{1b}[2J\n# \u{202e}&amp;\ ");
    let (plot, report) = (program.text("p.svg"), program.text("r.md"));
    for text in [&shown.stdout, &plot, &report] {
        assert!(!text.contains(['\u{1b}', '\u{202e}']), "{text}");
    }
    assert!(!plot.contains("<b>") && !report.contains("<b>"), "{report}");
    let cell = r"| &lt;b&gt;\*x\*\|\[a\](b)\`\\u{1b}\[2J\\n\# \\u{202e}&amp;amp;\\ |";
    assert!(
        report.contains(cell) && report.contains(r"- 1\. &lt;b"),
        "{report}"
    );
    let block = report.split("```").nth(1).unwrap().strip_prefix("json");
    let embedded: serde_json::Value = serde_json::from_str(block.unwrap()).unwrap();
    assert_eq!(embedded[0]["name"], name);
}
