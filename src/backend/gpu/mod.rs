//! All that the GPU back ends share. One supplies its runtime's calls, as a [`Driver`], and its
//! table, limits and launch, as an [`Architecture`].

mod architecture;
mod code;
mod device;
mod driver;
mod jobs;
mod launch;
mod module;
mod prelude;
pub mod select;

pub use architecture::{Architecture, Entry};
pub use code::{Code, CodeObject};
pub use device::open;
pub use driver::{Blocks, Driver, Request, output, parameter};
pub use jobs::{Jobs, LEAST_SPLIT_KEYS, MOST_SPLIT_BYTES, Sizes, Tile};
pub use module::Function;
pub use prelude::Prelude;
#[cfg(all(test, feature = "cuda"))]
pub use {driver::Context, module::Module};
