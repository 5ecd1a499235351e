//! Files that a release wrote open whole. Each folder here is named for its release's commit, and
//! holds that program's own output, unedited: cases that `check` saved, and what `run -o`,
//! `bench --json` and `tune` made of them and of `workloads.csv`.

use std::fs;

use serde_json::Value;
use waveattn::Tuning;

use crate::files::tensor;
use crate::program::Program;

fn beside_the_files_of_85092db() -> Program {
    let program = Program::new();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/released/85092db");
    for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        program.write(&name, fs::read(file.path()).unwrap());
    }
    program
}

#[test]
fn each_case_still_gives_its_result() {
    let program = beside_the_files_of_85092db();
    for name in ["masked", "paged", "packed"] {
        let result = format!("result-{name}.safetensors");
        let old = fs::read(program.path(&result)).unwrap();
        // The results are a kernel's that keeps its weights in f32, which not every default does.
        let kernel = "--device cpu --kernel cpu-portable";
        let command = format!("run case-{name}.safetensors {kernel} -o {result}");
        assert_eq!(program.run(&command).says("check: passed").stderr, "");
        let new = fs::read(program.path(&result)).unwrap();
        for output in ["out", "lse"] {
            let [(old_shape, old), (shape, new)] = [&old, &new].map(|file| tensor(file, output));
            assert_eq!(shape, old_shape);
            assert!(old.iter().any(|value| value.is_normal()));
            // Another processor may round the last bit of a bf16 the other way.
            let agree = |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= a.abs() / 128.0 + 1e-5;
            assert!(old.iter().zip(&new).all(agree), "{name}: {output}");
        }
    }
}

#[test]
fn benchmark_results_keep_every_field() {
    let program = beside_the_files_of_85092db();
    program
        .run("bench --from bench.json --compare bench.json --json again.json")
        .says("prompt: geometric mean 1.000x on 2 of 3 workloads");
    let (old, new) = (program.json("bench.json"), program.json("again.json"));
    for (row, record) in old.as_array().unwrap().iter().enumerate() {
        assert_holds(&new[row], record);
    }
}

#[test]
fn a_workload_table_names_the_same_calls() {
    let program = beside_the_files_of_85092db();
    program
        .run("bench --device cpu --workloads workloads.csv --seconds 0.001 --json new.json")
        .says("wrote new.json");
    let (old, new) = (program.json("bench.json"), program.json("new.json"));
    for (row, record) in old.as_array().unwrap().iter().enumerate() {
        for key in ["name", "group", "shape", "status"] {
            assert_holds(&new[row][key], &record[key]);
        }
    }
}

#[test]
fn a_tuning_keeps_every_line() {
    let program = beside_the_files_of_85092db();
    let tuning = Tuning::read(program.path("tuning.txt")).unwrap();
    assert_eq!(tuning.to_string(), program.text("tuning.txt"));
    assert!(tuning.to_string().contains("\ncall\t"));
}

/// A later release may add keys.
#[track_caller]
fn assert_holds(new: &Value, old: &Value) {
    match (old, old.as_f64().zip(new.as_f64())) {
        (Value::Object(old), _) => old
            .iter()
            .for_each(|(key, old)| assert_holds(&new[key], old)),
        (_, Some((old, new))) => assert!((new - old).abs() <= old.abs() * 1e-15, "{new} {old}"),
        _ => assert_eq!(new, old),
    }
}
