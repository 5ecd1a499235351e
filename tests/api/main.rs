//! The public API on the CPU: bad input, the reference, and tuning.

mod reference;
mod tuning;
mod validation;
