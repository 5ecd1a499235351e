//! Runs compilers in parallel, and keeps their output under a hash of all that decides it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{fs, io, thread};

use jobserver::Client;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::environment::{Result, out_dir, read, setting, write};

pub struct Compiler {
    pub program: PathBuf,
    /// Names it for people, and tells its releases apart.
    pub version: String,
}

/// One translation unit. It includes files by their paths from the package's root, or `OUT_DIR`.
pub struct Job {
    pub target: &'static str,
    pub name: String,
    pub source: String,
    pub flags: Vec<String>,
    pub source_path: PathBuf,
    pub output: PathBuf,
}

impl Compiler {
    /// Runs the jobs whose output is not cached, each on one of cargo's job tokens.
    pub fn run_all(&self, jobs: &[Job]) -> Result<()> {
        let cache = setting("WAVEATTN_KERNEL_CACHE").map_or(out_dir().join("cache"), PathBuf::from);
        let failure = OnceLock::new();
        let schedule = || -> io::Result<()> {
            // SAFETY: this process has closed no descriptor that it inherited.
            let tokens = unsafe { Client::from_env() }.map_or_else(|| Client::new(0), Ok)?;
            // This thread only waits, so it lends the token that the script runs on.
            tokens.release_raw()?;
            let scheduled = thread::scope(|scope| {
                for job in jobs.iter().take_while(|_| failure.get().is_none()) {
                    let (token, cache, failure) = (tokens.acquire()?, &cache, &failure);
                    scope.spawn(move || {
                        let _ = self.run_cached(job, cache).map_err(|why| failure.set(why));
                        drop(token);
                    });
                }
                Ok(())
            });
            tokens.acquire_raw().and(scheduled)
        };
        schedule().map_err(|error| format!("cannot use cargo's jobserver: {error}"))?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn run_cached(&self, job: &Job, cache: &Path) -> Result<()> {
        let mut includes = BTreeMap::new();
        gather_includes(&job.source, &mut includes)?;
        let files = includes.iter().flat_map(|(name, text)| [name, text]);
        let inputs = [&self.version, &job.source]
            .into_iter()
            .chain(&job.flags)
            .chain(files);
        let key = Vec::from_iter(inputs.map(String::as_str)).join("\0");
        let cached = cache.join(format!("{:032x}", xxh3_128(key.as_bytes())));
        if let Ok(code) = fs::read(&cached) {
            return write(&job.output, code);
        }
        self.run(job)?;
        // Builds may share the cache, so an entry appears whole or not at all.
        let partial = cached.with_extension(std::process::id().to_string());
        write(&partial, read(&job.output)?)?;
        fs::rename(&partial, &cached).map_err(|e| format!("cannot write {}: {e}", cached.display()))
    }

    pub fn run(&self, job: &Job) -> Result<()> {
        write(&job.source_path, &job.source)?;
        let mut command = Command::new(&self.program);
        command.args(&job.flags).args(["-I.", "-I"]).arg(out_dir());
        command.arg(&job.source_path).arg("-o").arg(&job.output);
        let output =
            (command.output()).map_err(|error| format!("cannot run {command:?}: {error}"))?;
        if output.status.success() {
            return Ok(());
        }
        let log = [output.stdout, output.stderr].concat();
        Err(format!(
            "{command:?} failed:\n{}",
            String::from_utf8_lossy(&log)
        ))
    }

    /// Writes the Rust that embeds the jobs' outputs, with a name for them all: their hash, and
    /// the filter if the set is partial. With `WAVEATTN_KERNELS_BESIDE` they go into one file
    /// instead, after their hash, for several binaries to share.
    pub fn embed(&self, jobs: &[Job], file: &str) -> Result<()> {
        let outputs = jobs.iter().map(|job| read(&job.output));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let hash = xxh3_64(&outputs.concat());
        let beside = setting("WAVEATTN_KERNELS_BESIDE").map(|_| file.replace(".rs", ".bin"));
        let (mut packed, mut objects) = (hash.to_le_bytes().to_vec(), String::new());
        let mut stored: Vec<Range<usize>> = Vec::new();
        for (job, output) in jobs.iter().zip(outputs) {
            let code = match &beside {
                None => format!("Embedded(include_bytes!({:?}))", job.output),
                Some(file) => {
                    let twin = stored.iter().find_map(|bytes| {
                        Some((bytes.clone(), few_changes(&packed[bytes.clone()], &output)?))
                    });
                    let (bytes, changes) = twin.unwrap_or_else(|| {
                        let bytes = packed.len()..packed.len() + output.len();
                        packed.extend(output);
                        stored.push(bytes.clone());
                        (bytes, Vec::new())
                    });
                    format!(
                        "Beside {{ file: {file:?}, hash: {hash}, bytes: {bytes:?}, \
                         changes: &{changes:?} }}"
                    )
                }
            };
            objects += &format!("    ({:?}, {:?}, Code::{code}),\n", job.target, job.name);
        }
        if let Some(file) = beside {
            write(&out_dir().join(file), packed)?;
        }
        let only = setting("WAVEATTN_KERNELS").map(|parts| format!(", only {parts}"));
        let kernel_build = format!("{hash:016x}{}", only.unwrap_or_default());
        let mut targets = Vec::from_iter(jobs.iter().map(|job| job.target));
        targets.dedup();
        let text = format!(
            "use crate::backend::gpu::{{Code, CodeObject}};\n\
             pub const COMPILER: &str = {:?};\npub const KERNEL_BUILD: &str = {kernel_build:?};\n\
             pub const BUILT_TARGETS: &[&str] = &{targets:?};\n\
             pub static CODE_OBJECTS: &[CodeObject] = &[\n{objects}];\n",
            self.version
        );
        write(&out_dir().join(file), text)
    }
}

/// The offsets and values of the bytes that turn `from` into `to`, if they are few. Between related
/// Radeon targets, a kernel mostly differs only where it names its target.
fn few_changes(from: &[u8], to: &[u8]) -> Option<Vec<(usize, u8)>> {
    const MOST: usize = 16;
    let differing = (0..from.len().min(to.len())).filter(|&at| from[at] != to[at]);
    let changes = Vec::from_iter(differing.take(MOST + 1).map(|at| (at, to[at])));
    (from.len() == to.len() && changes.len() <= MOST).then_some(changes)
}

/// Adds the name and text of every file that `source` includes, directly or not.
fn gather_includes(source: &str, found: &mut BTreeMap<String, String>) -> Result<()> {
    let quoted = source
        .lines()
        .filter_map(|line| line.strip_prefix("#include \""));
    for name in quoted.filter_map(|rest| rest.split('"').next()) {
        if found.contains_key(name) {
            continue;
        }
        let path = if name.starts_with("generated/") {
            out_dir().join(name)
        } else {
            println!("cargo::rerun-if-changed={name}");
            name.into()
        };
        let text = String::from_utf8_lossy(&read(&path)?).into_owned();
        found.insert(name.into(), text.clone());
        gather_includes(&text, found)?;
    }
    Ok(())
}
