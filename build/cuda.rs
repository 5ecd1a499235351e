//! Compiles the Hopper kernels to one cubin each, and embeds them.

use std::path::PathBuf;
use std::process::Command;

use super::environment::{Result, denies_warnings, kernel_filter, out_dir, setting};
use super::jobs::{Compiler, Job};
use super::kernels::hopper::{GROUP_THREADS, TABLE, TARGET, Variant};
use super::kernels::table::{Kernel, UTILITIES};

/// The first release whose PTX has every instruction that the kernels use.
const OLDEST_RELEASE: (u32, u32) = (12, 8);

pub fn build() -> Result<()> {
    let (nvcc, release) = find_nvcc()?;
    println!("cargo::rustc-env=WAVEATTN_NVCC_MAJOR={}", release.0);
    let filters = ["WAVEATTN_KERNELS", "WAVEATTN_CUDA_KERNELS"].map(kernel_filter);
    let (filter, is_strict) = (|name| filters.iter().all(|f| f(name)), denies_warnings());
    let job = |name: &str, source, architecture| job(name, source, architecture, is_strict);
    let include = |file| format!("#include \"cuda/{file}\"\n");
    let mut jobs: Vec<Job> = (TABLE.iter().filter(|kernel| filter(&kernel.name)))
        .map(|kernel| job(&kernel.name, source(kernel), "90a"))
        .collect();
    jobs.push(job(UTILITIES, include("utilities.cu"), "90a"));
    let embedded = jobs.len();
    jobs.push(job("sync_test", include("tests/sync.cu"), "90a"));
    jobs.push(job("ring_test", include("tests/ring.cu"), "90a"));
    jobs.push(job("blackwell_test", include("tests/blackwell.cu"), "100a"));
    nvcc.run_all(&jobs)?;
    nvcc.embed(&jobs[..embedded], "cuda_kernels.rs")
}

fn source(kernel: &Kernel<Variant>) -> String {
    let variant = &kernel.variant;
    let definitions: [(&str, &dyn std::fmt::Display); _] = [
        ("SYMBOL", &kernel.symbol()),
        ("TYPE", &format!("DType::k{:?}", kernel.dtype)),
        ("HEAD_DIM", &variant.head_dim),
        ("HEAD_DIM_V", &variant.head_dim_v),
        ("CONSUMERS", &variant.consumers),
        ("MIXED", &u32::from(variant.is_mixed())),
        ("EXPANDERS", &variant.expanders),
        ("LATENT", &u32::from(variant.latent)),
        ("CLUSTER_SIZE", &variant.cluster_size),
        ("TILE_KEYS", &variant.tile_keys),
        ("KEY_STAGES", &variant.key_stages),
        ("VALUE_STAGES", &variant.value_stages),
        ("QUERIES_IN_REGISTERS", &variant.queries_in_registers),
        ("GENERAL", &variant.general),
        ("MASK_BYTES", &variant.mask_bytes),
        ("ONES_COLUMN", &variant.ones_column),
        ("FLUSH_BYTES", &variant.flush_bytes()),
        ("SHARED_BYTES", &variant.shared_bytes()),
    ];
    let lines = definitions.map(|(name, value)| format!("#define WAVEATTN_{name} {value}\n"));
    lines.concat()
        + &format!(
            "#include \"cuda/attention.cu\"\nstatic_assert(waveattn::kGroupThreads == {GROUP_THREADS});\n"
        )
}

fn job(name: &str, source: String, architecture: &str, is_strict: bool) -> Job {
    let mut flags = vec![
        "-std=c++20".into(),
        "-cubin".into(),
        format!("-gencode=arch=compute_{architecture},code=sm_{architecture}"),
    ];
    // Another release may spill where the tested one does not, which must not stop a user's build.
    if is_strict {
        let strict = [
            "-Werror=all-warnings",
            "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error",
        ];
        flags.extend(strict.map(String::from));
    }
    Job {
        target: TARGET,
        name: name.into(),
        source_path: out_dir().join(format!("cuda/{name}.kernel.cu")),
        source,
        flags,
        output: out_dir().join(format!("cuda/{name}.cubin")),
    }
}

/// The compiler, and its major and minor release.
fn find_nvcc() -> Result<(Compiler, (u32, u32))> {
    let candidates: Vec<PathBuf> = match setting("WAVEATTN_NVCC") {
        Some(program) => vec![program.into()],
        None => (["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(setting))
            .map(|root| PathBuf::from(root).join("bin/nvcc"))
            .chain(["nvcc".into(), "/usr/local/cuda/bin/nvcc".into()])
            .collect(),
    };
    let mut refusals = String::new();
    for program in candidates {
        let refusal = match version_of(&program) {
            Some((version, release)) if release >= OLDEST_RELEASE => {
                let version = format!("nvcc {version}");
                return Ok((Compiler { program, version }, release));
            }
            Some((version, _)) => format!("is release {version}"),
            None => "does not run".into(),
        };
        refusals += &format!("\n  {} {refusal}", program.display());
    }
    let (major, minor) = OLDEST_RELEASE;
    Err(format!(
        "the `cuda` feature needs nvcc {major}.{minor} or later:{refusals}\n\
         Set WAVEATTN_NVCC to one; docs/hopper.md says how to get it from PyPI."
    ))
}

/// Reads `Cuda compilation tools, release 13.0, V13.0.88`.
fn version_of(program: &PathBuf) -> Option<(String, (u32, u32))> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_once(", V")?.1.split_whitespace().next()?;
    let mut numbers = version.split('.').map(str::parse);
    Some((
        version.into(),
        (numbers.next()?.ok()?, numbers.next()?.ok()?),
    ))
}
