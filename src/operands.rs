//! The tensors that a call reads and writes.

use ndarray::ArrayD;

use crate::{Layout, Result, Tensor, TensorMut};

/// The tensors that attention reads. `T` is [`Tensor`] for a call, or [`Layout`] for planning one.
///
/// With `B` sequences, `Hq` query heads and `Hkv` key and value heads:
///
/// | Tensor | Dense | Packed | Paged |
/// |---|---|---|---|
/// | `q` | `[B, Lq, Hq, D]` | `[total_q, Hq, D]` | |
/// | `k` | `[B, Lk, Hkv, D]` | `[total_k, Hkv, D]` | `[pages, page_size, Hkv, D]` |
/// | `v` | `[B, Lk, Hkv, Dv]` | `[total_k, Hkv, Dv]` | `[pages, page_size, Hkv, Dv]` |
///
/// Any strides will do, so a heads-first tensor is passed as a permuted view.
///
/// ```
/// use waveattn::{Device, Inputs, Options, ndarray::Array3};
///
/// // Sequences of 3 and 5 tokens, packed end to end.
/// let (x, offsets) = (Array3::<f32>::ones([8, 4, 64]), &[0, 3, 8][..]);
/// let inputs = Inputs::new(&x, &x, &x).cu_seqlens_q(offsets).cu_seqlens_k(offsets);
/// let result = Device::cpu().attention::<f32>(&inputs, &Options::new())?;
/// assert_eq!(result.lse.shape(), [4, 8]);
/// # Ok::<(), waveattn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Inputs<T> {
    pub(crate) q: T,
    pub(crate) k: T,
    pub(crate) v: T,
    pub(crate) q_lens: Option<T>,
    pub(crate) kv_lens: Option<T>,
    pub(crate) kv_starts: Option<T>,
    pub(crate) cu_seqlens_q: Option<T>,
    pub(crate) cu_seqlens_k: Option<T>,
    pub(crate) block_table: Option<T>,
    pub(crate) mask: Option<T>,
    pub(crate) block_mask: Option<T>,
    pub(crate) tail_mask: Option<T>,
    pub(crate) alibi_slopes: Option<T>,
    pub(crate) sinks: Option<T>,
    pub(crate) k_scale: Option<T>,
    pub(crate) v_scale: Option<T>,
}

impl<'a> Inputs<Tensor<'a>> {
    /// Queries of a floating-point type. Keys and values each have that type or a
    /// [quantised](crate::quantised) one, or beside `f32` queries a 16-bit one. `f16` and `bf16` never mix.
    pub fn new(
        q: impl Into<Tensor<'a>>,
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
    ) -> Self {
        Self::from_qkv(q.into(), k.into(), v.into())
    }
}

impl Inputs<Layout> {
    /// Describes a call for [`Device::plan`](crate::Device::plan) before its tensors exist.
    pub fn from_layouts(q: Layout, k: Layout, v: Layout) -> Self {
        Self::from_qkv(q, k, v)
    }
}

/// Gives each optional tensor its method, and writes the functions that visit them all.
macro_rules! optional_inputs {
    ($($(#[$doc:meta])* $name:ident($given:ident);)*) => {
        impl<T> Inputs<T> {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(self, $given: impl Into<T>) -> Self {
                    Inputs { $name: Some($given.into()), ..self }
                }
            )*

            pub(crate) fn from_qkv(q: T, k: T, v: T) -> Self {
                Inputs { q, k, v, $($name: None),* }
            }

            /// Every slot with its name, filled or not.
            pub(crate) fn slots(&self) -> impl Iterator<Item = (&'static str, Option<&T>)> {
                let (q, k, v) = (Some(&self.q), Some(&self.k), Some(&self.v));
                [("q", q), ("k", k), ("v", v), $((stringify!($name), self.$name.as_ref())),*]
                    .into_iter()
            }

            /// Converts every tensor, given its name.
            pub(crate) fn try_map<'s, U>(
                &'s self,
                mut convert: impl FnMut(&'static str, &'s T) -> Result<U>,
            ) -> Result<Inputs<U>> {
                Ok(Inputs {
                    q: convert("q", &self.q)?,
                    k: convert("k", &self.k)?,
                    v: convert("v", &self.v)?,
                    $($name: (self.$name.as_ref())
                        .map(|tensor| convert(stringify!($name), tensor))
                        .transpose()?,)*
                })
            }
        }
    };
}

optional_inputs! {
    /// The number of valid queries of each sequence, which is its `Lq`: `i32`, `[B]`. The rows after
    /// them may hold anything, and get an `out` of 0 and an `lse` of minus infinity.
    q_lens(lengths);
    /// The number of valid keys of each sequence: `i32`, `[B]`. What lies beyond has no effect.
    kv_lens(lengths);
    /// Left padding: hides each sequence's keys before this index, which may then hold anything.
    /// `i32`, `[B]`. Lengths and positions still count from key 0.
    kv_starts(starts);
    /// Makes `q` packed: sequence `b` is rows `offsets[b]..offsets[b + 1]`. `i32`, `[B + 1]`.
    /// Rows after the last offset may hold anything, and get an `out` of 0 and an `lse` of minus
    /// infinity.
    cu_seqlens_q(offsets);
    /// Makes `k` and `v` packed, as [`cu_seqlens_q`](Self::cu_seqlens_q) does for `q`.
    cu_seqlens_k(offsets);
    /// Makes `k` and `v` paged: key `j` of sequence `b` is in page `table[b][j / page_size]`.
    /// `i32`, `[B, max_pages]`. It needs [`kv_lens`](Self::kv_lens). A slot whose keys no query sees
    /// may hold anything.
    block_table(table);
    /// A mask that broadcasts to `[B, Hq, M, N]`: `bool`, where true keeps the key, or added to
    /// the scores, in `f32` or `q`'s type. `M` and `N` are the stored lengths of `q` and `k`. With
    /// packing or pages they may be any that reach the longest sequence's, and a query and a key
    /// are counted within their sequence.
    mask(mask);
    /// A `bool` mask with an entry for each block of [`Options::mask_block`](crate::Options::mask_block)
    /// scores: it broadcasts to `[B, Hq, ceil(M / R), ceil(N / C)]`, with `M` and `N` as for
    /// [`mask`](Self::mask).
    block_mask(mask);
    /// A draft tree: query `i` sees key `Lk - Lq + t` only if `mask[b][i][t]`, and earlier keys are
    /// unaffected. `bool`, `[B, M, M]`, where `M` is at least the longest `Lq`.
    tail_mask(mask);
    /// ALiBi: subtracts `slope * |position - j|` from each score. `[Hq]` or `[B, Hq]`, in `f32` or
    /// `q`'s type.
    alibi_slopes(slopes);
    /// One more logit per head, unscaled and with a zero value. `[Hq]`, in `f32` or `q`'s type.
    sinks(sinks);
    /// Multiplies the codes of an `fp8` `k`. `f32`, and it broadcasts to `[B, Hkv]`. The default is 1.
    k_scale(scale);
    /// The same for an `fp8` `v`.
    v_scale(scale);
}

/// The memory that a launch writes. [`Plan`](crate::Plan) has an example.
#[derive(Debug)]
pub struct Outputs<'a> {
    pub(crate) out: TensorMut<'a>,
    pub(crate) lse: Option<TensorMut<'a>>,
    pub(crate) workspace: Option<TensorMut<'a>>,
}

impl<'a> Outputs<'a> {
    /// `out` has `q`'s type and shape, but is as wide as `v`. Any strides will do.
    pub fn new(out: impl Into<TensorMut<'a>>) -> Self {
        Outputs {
            out: out.into(),
            lse: None,
            workspace: None,
        }
    }

    /// Also writes the natural logarithm of each softmax denominator: `f32`, `[B, Hq, Lq]`, or
    /// `[Hq, total_q]` for packed queries.
    #[must_use]
    pub fn lse(self, lse: impl Into<TensorMut<'a>>) -> Self {
        Outputs {
            lse: Some(lse.into()),
            ..self
        }
    }

    /// Scratch memory of at least [`Plan::workspace_bytes`](crate::Plan::workspace_bytes): a
    /// [`Buffer`](crate::Buffer), or a contiguous one-dimensional `f32` tensor. Its contents do not
    /// matter, but launches that may run at the same time each need their own.
    #[must_use]
    pub fn workspace(self, workspace: impl Into<TensorMut<'a>>) -> Self {
        Outputs {
            workspace: Some(workspace.into()),
            ..self
        }
    }
}

/// The result of [`Device::attention`](crate::Device::attention) or of [`merge`](crate::merge).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention<T> {
    /// `q`'s shape, but as wide as `v`.
    pub out: ArrayD<T>,
    /// The natural logarithm of each softmax denominator: `[B, Hq, Lq]`, or `[Hq, total_q]`.
    pub lse: ArrayD<f32>,
    /// The kernel that ran.
    pub kernel: &'static str,
}
