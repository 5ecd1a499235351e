//! The public API on the CPU: bad input, the reference, and tuning.

mod buffers;
mod reference;
mod tuning;
mod validation;
