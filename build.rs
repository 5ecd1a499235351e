//! Compiles the GPU kernels that the enabled features ask for. A plain build needs no GPU toolchain.

#[cfg(any(feature = "hip", feature = "cuda"))]
#[path = "build/mod.rs"]
mod build;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(any(feature = "hip", feature = "cuda"))]
    if let Err(message) = build::kernels() {
        eprintln!("error: {message}");
        std::process::exit(1);
    }
}
