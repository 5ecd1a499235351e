//! The sizes of the grids of the GPUs' small kernels.

use crate::args::{AppendArgs, MergeArgs};
use crate::{DeviceId, Error, Result};

pub fn merged_rows(device: DeviceId, args: &MergeArgs) -> Result<u32> {
    count(device, "rows", &[args.batch, args.tokens, args.heads])
}

pub fn appended_tokens(device: DeviceId, args: &AppendArgs) -> Result<u32> {
    let all = &args.sequences;
    let is_packed = all.cu_seqlens_q.address != 0;
    count(
        device,
        "new tokens",
        &[if is_packed { 1 } else { all.batch }, all.len_q],
    )
}

/// Kernels number their blocks in `i32`.
fn count(device: DeviceId, what: &str, factors: &[i32]) -> Result<u32> {
    let count: i128 = factors.iter().copied().map(i128::from).product();
    let too_many = |_| Error::unsupported(device, format!("{count} {what} in one call"));
    i32::try_from(count)
        .map(i32::unsigned_abs)
        .map_err(too_many)
}
