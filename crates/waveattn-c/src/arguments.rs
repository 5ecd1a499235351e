//! A call's tensors and options, as C writes them.
//!
//! A new field goes last, is a multiple of 8 bytes, and means "absent" when it is zero. The
//! patterns below name every field, so one that is not passed on does not compile.

use std::ffi::{c_char, c_void};
use std::slice;

use waveattn::{DType, DeviceId, Inputs, Layout, Options, Outputs, Tensor, TensorMut};

use crate::foreign::{self, Growing};
use crate::status::{Failure, Result, bad_input};

/// IEEE half precision.
pub const WAVEATTN_F16: u32 = 1;
/// The upper half of a `float`.
pub const WAVEATTN_BF16: u32 = 2;
/// `float`.
pub const WAVEATTN_F32: u32 = 3;
/// `int32_t`, for lengths, offsets and page numbers.
pub const WAVEATTN_I32: u32 = 4;
/// One byte; zero is false.
pub const WAVEATTN_BOOL: u32 = 5;
/// OCP's 8-bit float, `e4m3fn`, for keys and values.
pub const WAVEATTN_F8_E4M3: u32 = 6;
/// ggml's blocks, which hold 32 elements in 34 bytes. Shapes and strides count bytes.
pub const WAVEATTN_Q8_0: u32 = 7;
/// The same in 18 bytes.
pub const WAVEATTN_Q4_0: u32 = 8;

/// No tensor of a call has more axes.
const MOST_AXES: u32 = 4;

/// A view of the caller's memory. No call keeps a pointer to it, or to its shape or strides.
#[repr(C)]
pub struct waveattn_tensor {
    pub size: usize,
    /// The element at index zero, in the device's memory. Planning does not look at it.
    pub data: *mut c_void,
    /// `WAVEATTN_F16` or another of its kind.
    pub dtype: u32,
    /// The number of axes.
    pub rank: u32,
    /// The extent of each axis.
    pub shape: *const i64,
    /// The step of each axis, in elements. Null is row-major with no gaps.
    pub strides: *const i64,
}

/// The tensors that attention reads. All but `q`, `k` and `v` may be null.
#[repr(C)]
pub struct waveattn_inputs {
    pub size: usize,
    /// `[B, Lq, Hq, D]`, or `[total_q, Hq, D]` if packed.
    pub q: *const waveattn_tensor,
    /// `[B, Lk, Hkv, D]`, `[total_k, Hkv, D]` if packed, or `[pages, page_size, Hkv, D]`.
    pub k: *const waveattn_tensor,
    /// As `k`, but its head size may differ.
    pub v: *const waveattn_tensor,
    /// `[B]`: the valid keys of each sequence.
    pub kv_lens: *const waveattn_tensor,
    /// `[B + 1]`: the offsets that make `q` packed.
    pub cu_seqlens_q: *const waveattn_tensor,
    /// `[B + 1]`: the offsets that make `k` and `v` packed.
    pub cu_seqlens_k: *const waveattn_tensor,
    /// `[B, max_pages]`: the pages of each sequence. It needs `kv_lens`.
    pub block_table: *const waveattn_tensor,
    /// Broadcasts to `[B, Hq, Lq, Lk]`, with any lengths that reach the longest sequence's if the call
    /// is packed or paged. True keeps a key; a float is added to its score.
    pub mask: *const waveattn_tensor,
    /// `[Hq]` or `[B, Hq]`: ALiBi's slopes.
    pub alibi_slopes: *const waveattn_tensor,
    /// `[Hq]`: one more logit for each head, with a zero value.
    pub sinks: *const waveattn_tensor,
    /// `[B]`: the valid queries of each sequence.
    pub q_lens: *const waveattn_tensor,
    /// `[B]`: the keys before this index are hidden.
    pub kv_starts: *const waveattn_tensor,
    /// As a boolean `mask`, with an entry for each `mask_block` of scores.
    pub block_mask: *const waveattn_tensor,
    /// `[B, M, M]` booleans: query `i` sees key `Lk - Lq + t` only if `[b][i][t]`.
    pub tail_mask: *const waveattn_tensor,
    /// `float`s that broadcast to `[B, Hkv]`: what the codes of an fp8 `k` are multiplied by.
    pub k_scale: *const waveattn_tensor,
    /// The same for `v`.
    pub v_scale: *const waveattn_tensor,
}

/// An option that may be left out. Write `{1, 255}` to give it.
#[repr(C)]
pub struct waveattn_optional_int {
    pub is_set: i64,
    pub value: i64,
}

/// An option that may be left out. Write `{1, 0.125}` to give it.
#[repr(C)]
pub struct waveattn_optional_float {
    pub is_set: i64,
    pub value: f64,
}

/// The scalar settings of a call.
#[repr(C)]
pub struct waveattn_options {
    pub size: usize,
    /// Unless zero, hides the keys after a query's position.
    pub causal: i64,
    /// Puts query `i` at position `i + offset`. The default is `Lk - Lq` of each sequence.
    pub query_offset: waveattn_optional_int,
    /// Hides the keys more than this many before a query's position.
    pub window_left: waveattn_optional_int,
    /// Hides the keys more than this many after a query's position.
    pub window_right: waveattn_optional_int,
    /// Multiplies each dot product. The default is `1 / sqrt(D)`.
    pub scale: waveattn_optional_float,
    /// Replaces each score `s` with `cap * tanh(s / cap)`.
    pub softcap: waveattn_optional_float,
    /// Divides the keys into this many parts. The default suits the device.
    pub splits: waveattn_optional_int,
    /// Forces a Radeon's prefill schedule: "minimal", "ping-pong" or "ring".
    pub schedule: *const c_char,
    /// Forces the kernel of this name.
    pub kernel: *const c_char,
    /// Hides the keys outside the chunk of this many that a query's position lies in.
    pub chunk: waveattn_optional_int,
    /// The queries and the keys that share an entry of `block_mask`.
    pub mask_block: [u64; 2],
    /// Unless zero, a sequence's bits depend on nothing but its own data and options.
    pub batch_invariant: i64,
}

/// The memory that a launch writes. None of it may overlap, or overlap an input.
#[repr(C)]
pub struct waveattn_outputs {
    pub size: usize,
    /// `q`'s type and shape, but as wide as `v`.
    pub out: *const waveattn_tensor,
    /// Null, or `float`s for the logarithm of each softmax denominator: `[B, Hq, Lq]`, or
    /// `[Hq, total_q]` if `q` is packed.
    pub lse: *const waveattn_tensor,
    /// Scratch memory, aligned to 4 bytes. Launches that may run at once each need their own.
    pub workspace: *mut c_void,
    /// At least the plan's `workspace_bytes`.
    pub workspace_bytes: usize,
}

// SAFETY: each begins with its size, and holds only numbers and pointers, with no gaps.
unsafe impl Growing for waveattn_tensor {}
// SAFETY: as above.
unsafe impl Growing for waveattn_inputs {}
// SAFETY: as above.
unsafe impl Growing for waveattn_options {}
// SAFETY: as above.
unsafe impl Growing for waveattn_outputs {}

/// Reads a `waveattn_tensor`, and makes something of its address and layout.
pub(crate) unsafe fn tensor<T>(
    name: &str,
    given: *const waveattn_tensor,
    make: impl FnOnce(*mut c_void, Layout) -> waveattn::Result<T>,
) -> Result<T> {
    // SAFETY: the caller vouches for the pointer.
    let given = unsafe { foreign::read(name, given) }?;
    let bad = |field, value: String, rule| bad_input(format!("{name}->{field}"), value, rule);
    let dtype = match given.dtype {
        WAVEATTN_F16 => DType::F16,
        WAVEATTN_BF16 => DType::Bf16,
        WAVEATTN_F32 => DType::F32,
        WAVEATTN_I32 => DType::I32,
        WAVEATTN_BOOL => DType::Bool,
        WAVEATTN_F8_E4M3 => DType::F8E4M3,
        WAVEATTN_Q8_0 => DType::Q8_0,
        WAVEATTN_Q4_0 => DType::Q4_0,
        other => {
            return Err(bad(
                "dtype",
                other.to_string(),
                "waveattn.h has no such type",
            ));
        }
    };
    if given.rank > MOST_AXES {
        return Err(bad("rank", given.rank.to_string(), "must be at most 4"));
    }
    let axes = |first: *const i64| match given.rank {
        0 => Some(&[][..]),
        // SAFETY: the caller vouches for one value for each axis.
        rank => (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, rank as usize) }),
    };
    let shape = axes(given.shape).ok_or_else(|| foreign::null(&format!("{name}->shape")))?;
    let (mut extents, mut steps) = ([0; MOST_AXES as usize], [0; MOST_AXES as usize]);
    for (extent, &given) in extents.iter_mut().zip(shape) {
        let negative = |_| bad("shape", format!("{shape:?}"), "no extent may be negative");
        *extent = usize::try_from(given).map_err(negative)?;
    }
    let extents = &extents[..shape.len()];
    let layout = match axes(given.strides) {
        None => Layout::contiguous(dtype, extents),
        Some(strides) => {
            (steps.iter_mut().zip(strides)).for_each(|(step, &given)| *step = given as isize);
            Layout::strided(dtype, extents, &steps[..shape.len()])
        }
    };
    (layout.and_then(|layout| make(given.data, layout))).map_err(|e| Failure::from(e).within(name))
}

/// Reads a `waveattn_inputs`, with `make` for each tensor and `start` for the first three.
pub(crate) unsafe fn inputs<T>(
    given: *const waveattn_inputs,
    make: impl Fn(*mut c_void, Layout) -> waveattn::Result<T>,
    start: impl FnOnce(T, T, T) -> Inputs<T>,
) -> Result<Inputs<T>> {
    // SAFETY: the caller vouches for the struct.
    let given = unsafe { foreign::read("inputs", given) }?;
    // SAFETY: and for what it points to.
    let read = |name, given| unsafe { tensor(name, given, &make) };
    macro_rules! with_optional {
        ($($name:ident),*) => {{
            let waveattn_inputs { size: _, q, k, v, $($name),* } = given;
            let mut inputs = start(read("q", q)?, read("k", k)?, read("v", v)?);
            $(if !$name.is_null() {
                inputs = inputs.$name(read(stringify!($name), $name)?);
            })*
            Ok(inputs)
        }};
    }
    with_optional!(
        kv_lens,
        cu_seqlens_q,
        cu_seqlens_k,
        block_table,
        mask,
        alibi_slopes,
        sinks,
        q_lens,
        kv_starts,
        block_mask,
        tail_mask,
        k_scale,
        v_scale
    )
}

/// Reads a `waveattn_options`. Null is the defaults.
pub(crate) unsafe fn options(given: *const waveattn_options) -> Result<Options> {
    let mut options = Options::new();
    if given.is_null() {
        return Ok(options);
    }
    // SAFETY: the caller vouches for the struct.
    let given = unsafe { foreign::read("options", given) }?;
    let text = |name, given: *const c_char| {
        // SAFETY: and for its strings.
        ((!given.is_null()).then(|| unsafe { foreign::text(name, given) })).transpose()
    };
    let parsed = |name, given| -> Result<_> { Ok(text(name, given)?.map(str::parse).transpose()?) };
    macro_rules! with {
        ($($name:ident: $read:expr,)*) => {
            let waveattn_options { size: _, $($name),* } = given;
            $(if let Some(value) = $read(stringify!($name), $name)? {
                options = options.$name(value);
            })*
        };
    }
    with! {
        causal: flag,
        query_offset: whole,
        window_left: whole,
        window_right: whole,
        scale: real,
        softcap: real,
        splits: whole,
        schedule: parsed,
        kernel: text,
        chunk: whole,
        mask_block: pair,
        batch_invariant: flag,
    }
    Ok(options)
}

fn flag(_: &str, given: i64) -> Result<Option<bool>> {
    Ok(Some(given != 0))
}

fn pair(_: &str, given: [u64; 2]) -> Result<Option<[u64; 2]>> {
    Ok((given != [0; 2]).then_some(given))
}

fn whole<T: TryFrom<i64>>(name: &str, given: waveattn_optional_int) -> Result<Option<T>> {
    let rule = || format!("must fit in {}", std::any::type_name::<T>());
    let convert = |value| T::try_from(value).map_err(|_| bad_input(name, value, rule()));
    optional(name, given.is_set, given.value)?
        .map(convert)
        .transpose()
}

fn real(name: &str, given: waveattn_optional_float) -> Result<Option<f32>> {
    Ok(optional(name, given.is_set, given.value)?.map(|value| value as f32))
}

fn optional<T>(name: &str, is_set: i64, value: T) -> Result<Option<T>>
where
    T: Default + PartialEq + std::fmt::Display,
{
    // C takes `.window_left = 255` for the first member, and `.window_left.value = 255` alone.
    match is_set {
        0 if value == T::default() => Ok(None),
        1 => Ok(Some(value)),
        _ => Err(bad_input(
            name,
            format!("{{{is_set}, {value}}}"),
            "must be {0, 0} or {1, value}",
        )),
    }
}

/// Reads a `waveattn_outputs`, whose memory is `device`'s and is lent for `'a`.
pub(crate) unsafe fn outputs<'a>(
    given: *const waveattn_outputs,
    device: DeviceId,
) -> Result<Outputs<'a>> {
    // SAFETY: the caller vouches for the struct, for its tensors and for their memory.
    unsafe {
        let given = foreign::read("outputs", given)?;
        let borrow = |data, layout| TensorMut::from_raw(device, data, layout);
        let mut outputs = Outputs::new(tensor("out", given.out, borrow)?);
        if !given.lse.is_null() {
            outputs = outputs.lse(tensor("lse", given.lse, borrow)?);
        }
        if given.workspace_bytes != 0 {
            let floats =
                Layout::contiguous(DType::F32, &[given.workspace_bytes / size_of::<f32>()]);
            let workspace = floats.and_then(|layout| borrow(given.workspace, layout));
            outputs =
                outputs.workspace(workspace.map_err(|e| Failure::from(e).within("workspace"))?);
        }
        Ok(outputs)
    }
}

/// Reads a `waveattn_inputs`, whose memory is `device`'s and is lent for `'a`.
pub(crate) unsafe fn borrowed_inputs<'a>(
    given: *const waveattn_inputs,
    device: DeviceId,
) -> Result<Inputs<Tensor<'a>>> {
    // SAFETY: the caller vouches for the struct, for its tensors and for their memory.
    unsafe {
        let borrow = |data: *mut c_void, layout| Tensor::from_raw(device, data, layout);
        inputs(given, borrow, Inputs::new)
    }
}
