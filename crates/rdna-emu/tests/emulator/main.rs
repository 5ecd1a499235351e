//! The emulator's tests. They need clang, lld and llvm-objdump.

mod attention;
mod support;
