//! Appends to the caller's cache.

use std::ffi::c_void;

use waveattn::{Append, DeviceId, Stream, Tensor, TensorMut};

use crate::arguments::{tensor, waveattn_tensor};
use crate::device::waveattn_device;
use crate::foreign::{self, Growing};
use crate::status::{Result, bad_input, guard, waveattn_status};

/// New keys and values, and the cache that they go to. All but the first four tensors may be null.
/// Tables are `int32_t`. No tensor that is written may overlap another.
#[repr(C)]
pub struct waveattn_append_args {
    pub size: usize,
    /// `[B, L, Hkv, D]`, or `[total, Hkv, D]` if packed: floats, or a quantised cache's own type.
    pub k: *const waveattn_tensor,
    /// As `k`, but its head size may differ.
    pub v: *const waveattn_tensor,
    /// Written. `[B, capacity, Hkv, D]` or `[pages, page_size, Hkv, D]`, of floats or quantised.
    pub k_cache: *const waveattn_tensor,
    /// Written. As `k_cache`, but its type and head size may differ.
    pub v_cache: *const waveattn_tensor,
    /// `[B]`: the tokens that each sequence already has. The default is 0.
    pub cache_lens: *const waveattn_tensor,
    /// `[B + 1]`: which rows of packed tokens are whose.
    pub cu_seqlens: *const waveattn_tensor,
    /// `[B]`: takes only so many of each sequence's new tokens.
    pub counts: *const waveattn_tensor,
    /// `[B, max_pages]`: the pages of each sequence.
    pub block_table: *const waveattn_tensor,
    /// `[B, L]` or `[total]`: each token's `page * page_size + offset`. A negative one skips it.
    pub slots: *const waveattn_tensor,
    /// `[B, L]` or `[total]`: the positions to turn by, if they are not `cache_lens[b] + i`.
    pub positions: *const waveattn_tensor,
    /// The same for the queries, if theirs differ.
    pub q_positions: *const waveattn_tensor,
    /// `float`s that broadcast to `[B, Hkv]`, and divide the keys before they become fp8.
    pub k_scale: *const waveattn_tensor,
    /// The same for the values.
    pub v_scale: *const waveattn_tensor,
    /// `[positions, R / 2]`: turns the first `R` elements of each key, pairing `i` with `i + R / 2`.
    pub rotary_cos: *const waveattn_tensor,
    /// As `rotary_cos`.
    pub rotary_sin: *const waveattn_tensor,
    /// Unless zero, pairs `2i` with `2i + 1` instead.
    pub interleaved: i64,
    /// Queries to turn as well, dense or packed as `k` is.
    pub q: *const waveattn_tensor,
    /// Written. It has `q`'s shape.
    pub q_out: *const waveattn_tensor,
    /// Written. `[B]`: each sequence's new length, which stops at its capacity.
    pub new_lens: *const waveattn_tensor,
    /// Read and written. `[B]`: one tensor in place of both `cache_lens` and `new_lens`.
    pub advance: *const waveattn_tensor,
    /// Added to. `[B]`: the tokens that had no place in the cache, and were dropped.
    pub overflow: *const waveattn_tensor,
}

// SAFETY: it begins with its size, and holds only numbers and pointers, with no gaps.
unsafe impl Growing for waveattn_append_args {}

/// Queues one launch on `stream` that turns, quantises and writes new tokens. The stream and the
/// tensors are as for `waveattn_plan_launch`, and a graph can capture it too. It never writes outside
/// the cache. On the CPU a token with no place is an error, unless `overflow` is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waveattn_append(
    device: *const waveattn_device,
    stream: *mut c_void,
    args: *const waveattn_append_args,
) -> waveattn_status {
    // SAFETY: the caller vouches for the pointers, the stream and the tensors' memory.
    guard(|| unsafe {
        let waveattn_device(device) = device.as_ref().ok_or_else(|| foreign::null("device"))?;
        Ok(Stream::from_raw(device, stream).append(borrowed(args, device.id())?)?)
    })
}

/// Reads a `waveattn_append_args`, whose memory is `device`'s and is lent for `'a`.
unsafe fn borrowed<'a>(given: *const waveattn_append_args, device: DeviceId) -> Result<Append<'a>> {
    // SAFETY: the caller vouches for the struct.
    let given = unsafe { foreign::read("args", given) }?;
    // SAFETY: and for its tensors and their memory.
    let read =
        |name, given| unsafe { tensor(name, given, |at, l| Tensor::from_raw(device, at, l)) };
    // SAFETY: as above.
    let write =
        |name, given| unsafe { tensor(name, given, |at, l| TensorMut::from_raw(device, at, l)) };
    if !(given.advance.is_null() || given.cache_lens.is_null() && given.new_lens.is_null()) {
        return Err(bad_input(
            "advance",
            "given",
            "so is cache_lens or new_lens",
        ));
    }
    macro_rules! with {
        ($($method:ident($($name:ident: $by:ident),*),)*) => {{
            let waveattn_append_args { size: _, k, v, k_cache, v_cache, interleaved, $($($name,)*)* } = given;
            let (k_cache, v_cache) = (write("k_cache", k_cache)?, write("v_cache", v_cache)?);
            let mut append = Append::new(read("k", k)?, read("v", v)?, k_cache, v_cache);
            $(if $(!$name.is_null())||* {
                append = append.$method($($by(stringify!($name), $name)?),*);
            })*
            Ok(append.interleaved(interleaved != 0))
        }};
    }
    with! {
        cache_lens(cache_lens: read),
        cu_seqlens(cu_seqlens: read),
        counts(counts: read),
        block_table(block_table: read),
        slots(slots: read),
        positions(positions: read),
        q_positions(q_positions: read),
        k_scale(k_scale: read),
        v_scale(v_scale: read),
        rotary(rotary_cos: read, rotary_sin: read),
        queries(q: read, q_out: write),
        new_lens(new_lens: write),
        advance(advance: write),
        overflow(overflow: write),
    }
}
