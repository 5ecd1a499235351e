//! Compiles the RDNA table to one code object a kernel and target, and embeds them.

mod compiler;
mod footprint;
mod hazard;
mod targets;

use self::compiler::HipCompiler;
use super::environment::{Result, denies_warnings, kernel_filter, out_dir, read, write};
use super::jobs::Job;
use super::kernels::probes;
use super::kernels::radeon::{Kind, Variant, table};
use super::kernels::table::{Kernel, UTILITIES};

const UTILITIES_SOURCE: &str = "#include \"hip/attention/utilities.hip\"\n";
const PROBES_SOURCE: &str = "#include \"hip/probes.hip\"\n";

pub fn build() -> Result<()> {
    let (hip, targets) = HipCompiler::find(&targets::chosen()?)?;
    let (filter, mut jobs) = (kernel_filter("WAVEATTN_KERNELS"), Vec::new());
    for target in targets {
        jobs.push(hip.job(target, UTILITIES, UTILITIES_SOURCE.into(), false));
        for cu_mode in [false, true] {
            let name = probes::object(cu_mode);
            jobs.extend(filter(name).then(|| hip.job(target, name, PROBES_SOURCE.into(), cu_mode)));
        }
        for kernel in table(target).iter().filter(|kernel| filter(&kernel.name)) {
            jobs.push(hip.job(target, &kernel.name, source(kernel), kernel.variant.cu_mode));
        }
    }
    hip.compiler.run_all(&jobs)?;

    let mut footprints = String::from("&[\n");
    for Job {
        target,
        name,
        output,
        ..
    } in &jobs
    {
        let used = footprint::of(&read(output)?);
        let used = used.ok_or(format!("{name} for {target} has no metadata"))?;
        footprints += &format!("    ({target:?}, {name:?}, {used:?}),\n");
        if used.spills {
            let warning = format!(
                "{} spills registers in {name} for {target}, which will be slow; set \
                 WAVEATTN_HIP_COMPILER to another compiler, such as clang-22",
                hip.compiler.version
            );
            if denies_warnings() {
                return Err(warning);
            }
            println!("cargo::warning={warning}");
        }
    }
    write(&out_dir().join("hip_footprints.rs"), footprints + "]")?;
    hip.compiler.embed(&jobs, "hip_kernels.rs")
}

/// The translation unit of one kernel. It asserts that the C++ agrees on the launch geometry.
fn source(kernel: &Kernel<Variant>) -> String {
    let (v, dtype) = (&kernel.variant, format!("DType::k{:?}", kernel.dtype));
    let (waves, wave_rows, general, mixed) = (v.waves, v.wave_rows, v.general, v.mixed);
    let tile = format!(
        "TileShape{{{}, {}, {}}}",
        v.tile_keys, v.head_dim, v.head_dim_v
    );
    let wave = |slices| {
        format!("WaveConfig{{{dtype}, {tile}, {wave_rows}, {slices}, {general}, {mixed}}}")
    };
    let buffered = |schedule| format!("BufferedPrefill<{}, {waves}, {schedule}>", wave(1));
    let (header, class) = match v.kind {
        Kind::Minimal => ("prefill_buffered", buffered("kMinimal")),
        Kind::Turns => ("prefill_buffered", buffered("kTurns")),
        Kind::PingPong => ("prefill_buffered", buffered("kPingPong")),
        Kind::Ring(loaders) => (
            "prefill_ring",
            format!("RingPrefill<{}, {waves}, {loaders}>", wave(1)),
        ),
        Kind::Sliced(slices) => (
            "prefill_sliced",
            format!("SlicedPrefill<{}, {waves}>", wave(slices)),
        ),
        Kind::Decode => (
            "decode",
            format!("Decode<{dtype}, {tile}, {waves}, {mixed}>"),
        ),
    };
    let (symbol, threads, rows) = (kernel.symbol(), kernel.threads, kernel.rows);
    format!(
        "#include \"hip/attention/{header}.hpp\"\n\
         using namespace waveattn;\n\
         using Kernel = {class};\n\
         static_assert(Kernel::kThreads == {threads} && Kernel::kRows == {rows});\n\
         WAVEATTN_KERNEL({threads}) {symbol}(const AttentionArgs args) {{ Kernel::run(args); }}\n"
    )
}
