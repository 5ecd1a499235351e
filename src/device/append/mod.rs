//! Writes new tokens into a cache in one launch.

mod bind;

use crate::{Result, Stream, Tensor, TensorMut};

/// New keys and values, and the cache that [`Stream::append`] writes them to.
///
/// With `B` sequences, the shapes are those of attention:
///
/// | Tensor | Dense | Packed | Paged |
/// |---|---|---|---|
/// | `k`, `v` | `[B, L, Hkv, D]` | `[total, Hkv, D]` | |
/// | `k_cache`, `v_cache` | `[B, capacity, Hkv, D]` | | `[pages, page_size, Hkv, D]` |
///
/// Any strides will do, and V may have another head size. New tokens are `f16`, `bf16` or `f32`, and
/// each cache is one of those or [quantised](crate::quantised). Tokens that have a quantised cache's
/// own type are copied. Every device writes the same bytes, a NaN's payload apart.
///
/// ```
/// use waveattn::ndarray::{Array2, Array4, arr1};
/// use waveattn::{Append, DType, Device, TensorMut};
///
/// let new = Array4::<f32>::ones([2, 3, 4, 64]);
/// let (mut k, mut v) = (Array4::<u8>::zeros([2, 100, 4, 68]), Array4::<f32>::zeros([2, 100, 4, 64]));
/// let (cos, sin) = (Array2::<f32>::zeros([100, 32]), Array2::<f32>::ones([100, 32]));
/// let (mut lengths, mut overflow) = (arr1(&[10, 99]), arr1(&[0, 0]));
/// let append = Append::new(&new, &new, TensorMut::from(&mut k).with_dtype(DType::Q8_0)?, &mut v)
///     .rotary(&cos, &sin)
///     .advance(&mut lengths)
///     .overflow(&mut overflow);
/// Device::cpu().stream()?.append(append)?;
/// assert_eq!((lengths, overflow), (arr1(&[13, 100]), arr1(&[0, 2])));
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Append<'a> {
    // Each tensor that is written came as a `TensorMut`.
    k: Tensor<'a>,
    v: Tensor<'a>,
    k_cache: Tensor<'a>,
    v_cache: Tensor<'a>,
    is_interleaved: bool,
    optional: Optional<'a>,
}

/// Gives each tensor its field, and those before the list their methods too.
macro_rules! optional_tensors {
    ($($(#[$doc:meta])* $name:ident($given:ident);)* [$($other:ident),*]) => {
        #[derive(Debug, Default)]
        struct Optional<'a> {
            $($name: Option<Tensor<'a>>,)*
            $($other: Option<Tensor<'a>>,)*
        }

        impl<'a> Append<'a> {
            $(
                $(#[$doc])*
                pub fn $name(mut self, $given: impl Into<Tensor<'a>>) -> Self {
                    self.optional.$name = Some($given.into());
                    self
                }
            )*

            /// Every tensor that was given, with its name.
            fn tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor<'a>)> {
                let caches = [("k_cache", &self.k_cache), ("v_cache", &self.v_cache)];
                let optional = [
                    $((stringify!($name), &self.optional.$name),)*
                    $((stringify!($other), &self.optional.$other),)*
                ];
                let given = optional.into_iter().filter_map(|(name, t)| Some((name, t.as_ref()?)));
                [("k", &self.k), ("v", &self.v)].into_iter().chain(caches).chain(given)
            }
        }
    };
}

optional_tensors! {
    /// The tokens that each sequence already has, left padding included: `i32`, `[B]`, and 0 by
    /// default. New token `i` becomes key `cache_lens[b] + i`. It is only read, so the appends of many
    /// layers can share it.
    cache_lens(lengths);
    /// Says which rows of packed tokens are whose: `i32`, `[B + 1]`. Rows after the last offset are
    /// ignored. Without it, packed tokens are one sequence.
    cu_seqlens(offsets);
    /// Takes only so many of each sequence's new tokens, which may be none: `i32`, `[B]`.
    counts(counts);
    /// Makes the cache paged, as [`Inputs::block_table`](crate::Inputs::block_table) does. A table of
    /// `[B, 1]` picks each sequence's row of a dense cache.
    block_table(table);
    /// Gives each token its place in a paged cache directly, as `page * page_size + offset`. A token
    /// with a negative one is skipped. `i32`, `[B, L]` or `[total]`.
    slots(slots);
    /// The position by which each key is turned, if that is not `cache_lens[b] + i`: `i32`, `[B, L]`
    /// or `[total]`. The queries take these too, unless they have their own.
    positions(positions);
    /// The same for the queries.
    q_positions(positions);
    /// Divides the keys before they become fp8: `f32`, broadcast to `[B, Hkv]`. Give attention the same.
    k_scale(scale);
    /// The same for the values.
    v_scale(scale);
    [rotary_cos, rotary_sin, q, q_out, new_lens, overflow]
}

impl<'a> Append<'a> {
    /// The new tokens, and where they go.
    pub fn new(
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
        k_cache: impl Into<TensorMut<'a>>,
        v_cache: impl Into<TensorMut<'a>>,
    ) -> Self {
        Append {
            k: k.into(),
            v: v.into(),
            k_cache: k_cache.into().into_shared(),
            v_cache: v_cache.into().into_shared(),
            is_interleaved: false,
            optional: Optional::default(),
        }
    }

    /// Turns the first `R` values of each key: a pair `(a, b)` becomes `(a cos - b sin, a sin + b cos)`,
    /// in `f32`. Both tables are `[positions, R / 2]`, of one float type. Value `i` pairs with
    /// `i + R / 2`, as in Llama, unless they are [`interleaved`](Self::interleaved).
    pub fn rotary(mut self, cos: impl Into<Tensor<'a>>, sin: impl Into<Tensor<'a>>) -> Self {
        self.optional.rotary_cos = Some(cos.into());
        self.optional.rotary_sin = Some(sin.into());
        self
    }

    /// Pairs value `2i` with `2i + 1`, as GPT-J does.
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Append {
            is_interleaved,
            ..self
        }
    }

    /// Also turns `q`, into `q_out` of the same shape and any float type. It is dense or packed as `k`
    /// is, with any number of heads. A dense one may have another length.
    pub fn queries(mut self, q: impl Into<Tensor<'a>>, q_out: impl Into<TensorMut<'a>>) -> Self {
        self.optional.q = Some(q.into());
        self.optional.q_out = Some(q_out.into().into_shared());
        self
    }

    /// Writes each sequence's new length, which stops at its capacity: `i32`, `[B]`. That is
    /// attention's [`kv_lens`](crate::Inputs::kv_lens).
    pub fn new_lens(mut self, lengths: impl Into<TensorMut<'a>>) -> Self {
        self.optional.new_lens = Some(lengths.into().into_shared());
        self
    }

    /// Makes one tensor both [`cache_lens`](Self::cache_lens) and [`new_lens`](Self::new_lens), so that
    /// a graph can be replayed with no word from the host. Of the layers that share it, give it so to
    /// the last. A GPU then has one workgroup for each sequence, which is slow for a prompt.
    pub fn advance(self, lengths: impl Into<TensorMut<'a>>) -> Self {
        let mut append = self.new_lens(lengths);
        append.optional.cache_lens = append.optional.new_lens.clone();
        append
    }

    /// Adds to each sequence's entry the number of its tokens that were dropped: `i32`, `[B]`. A token
    /// is dropped if it lies past the capacity, its page or slot is not in the cache, or its position
    /// is not in the rotary tables. Zero it once, and read it after any number of appends.
    pub fn overflow(mut self, dropped: impl Into<TensorMut<'a>>) -> Self {
        self.optional.overflow = Some(dropped.into().into_shared());
        self
    }
}

impl Stream {
    /// Queues one launch that turns, quantises and writes new tokens. It neither allocates nor
    /// synchronises, and reads every table when it runs, so a graph can capture it.
    ///
    /// Whatever the tables hold, nothing outside the tensors is touched. Tokens that share a place
    /// leave an unspecified value there.
    ///
    /// # Errors
    /// If the tensors do not fit each other, one is on another device, or the runtime refuses the
    /// launch. On the CPU, also if a length, a count or an offset is invalid, or if a token would be
    /// dropped and there is no [`overflow`](Append::overflow). Nothing is written then.
    pub fn append(&self, append: Append<'_>) -> Result<()> {
        let device = self.device();
        let args = append.bind(device.id())?;
        if args.sequences.batch == 0 {
            return Ok(());
        }
        // SAFETY: `bind` matched the tensors with each other, and checked the offsets on the CPU. Each
        // vouches for its memory, and those that are written are borrowed uniquely.
        unsafe { device.backend().append(self.handle_on(device.id())?, &args) }
    }
}
