//! Describes tensors to TMA, the GPU's copy engine.

use std::ptr;

use cudarc::driver::sys;

use super::driver::{Hopper, cuda};
use crate::Result;
use crate::kernels::args::{AttentionArgs, Rows};
use crate::kernels::hopper::PANEL_COLUMNS;

pub const ELEMENT_BYTES: i64 = 2;
pub const ALIGNMENT: i64 = 16;
const STRIDE_LIMIT: i64 = 1 << 40;

/// How a box is laid out in shared memory, and how much the L2 cache fetches for a miss.
type Form = (sys::CUtensorMapSwizzle, sys::CUtensorMapL2promotion);
const SWIZZLED: Form = (
    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
);
/// Rows of codes are short, and other blocks are about to read the heads beside them.
const CODES: Form = (
    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
);

/// A `CUtensorMap`, whose alignment differs between releases of the bindings.
#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

/// One tensor's maps, as `PanelMaps` in `cuda/attention/shared.hpp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PanelMaps {
    pub whole: TensorMap,
    pub last: TensorMap,
}

#[derive(Default)]
#[repr(C)]
pub struct TensorMaps {
    pub q: PanelMaps,
    pub k: PanelMaps,
    pub v: PanelMaps,
    pub mask: TensorMap,
}

#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub rows: Rows,
    pub element_bytes: i64,
    /// Elements, heads, tokens, and sequences or pages.
    pub extents: [i32; 4],
}

impl Source {
    /// Q, K and V. The addresses of the tables need not be bound yet, hence the two flags.
    pub fn all(args: &AttentionArgs, packed_q: bool, packed_k: bool) -> [Source; 3] {
        let all = &args.sequences;
        let sequences = |packed| if packed { 1 } else { all.batch };
        let (tokens, outer) = match all.page_size {
            0 => (all.len_k, sequences(packed_k)),
            size => (size, all.pages),
        };
        [
            (
                args.q,
                [args.head_dim, args.heads_q, all.len_q, sequences(packed_q)],
            ),
            (args.k, [args.head_dim, args.heads_kv, tokens, outer]),
            (args.v, [args.head_dim_v, args.heads_kv, tokens, outer]),
        ]
        .map(|(rows, extents)| Source {
            rows,
            element_bytes: ELEMENT_BYTES,
            extents,
        })
    }

    /// The dense mask, with one index on each axis that it repeats along.
    pub fn mask(args: &AttentionArgs) -> Source {
        let (rows, all, masks) = (args.mask, &args.sequences, &args.masks);
        let axes = [
            (rows.element, masks.most_keys.min(all.len_k)),
            (rows.head, args.heads_q),
            (rows.token, masks.most_queries.min(all.len_q)),
            (rows.batch, all.batch),
        ];
        Source {
            rows,
            element_bytes: args.mask_dtype.size() as i64,
            extents: axes.map(|(stride, extent)| if stride == 0 { 1 } else { extent }),
        }
    }

    /// An axis with one index has no stride of its own, and the driver wants a valid one.
    fn strides(&self) -> [i64; 3] {
        let strides = [self.rows.head, self.rows.token, self.rows.batch];
        std::array::from_fn(|axis| {
            if self.extents[axis + 1] == 1 {
                ALIGNMENT
            } else {
                strides[axis]
            }
        })
    }

    pub fn suits_tma(&self) -> bool {
        let is_valid =
            |&stride: &i64| (1..STRIDE_LIMIT).contains(&stride) && stride % ALIGNMENT == 0;
        self.rows.element == self.element_bytes
            && self.rows.address.is_multiple_of(ALIGNMENT as u64)
            && self.extents.iter().all(|&extent| extent > 0)
            && self.strides().iter().all(is_valid)
    }

    /// Maps whose boxes are swizzled panels of `heads` by `tokens` rows. It calls no GPU.
    pub fn encode(&self, context: &Hopper, heads: u32, tokens: u32) -> Result<PanelMaps> {
        let width = (self.extents[0] as u32).next_multiple_of((ALIGNMENT / ELEMENT_BYTES) as u32);
        let of_columns = |columns| self.encode_box(context, [columns, heads, tokens, 1], SWIZZLED);
        let whole = of_columns(PANEL_COLUMNS)?;
        let last = match width % PANEL_COLUMNS {
            0 => whole,
            columns => of_columns(columns)?,
        };
        Ok(PanelMaps { whole, last })
    }

    /// A map whose boxes are the panels of a `MaskTile`.
    pub fn encode_mask(
        &self,
        context: &Hopper,
        [keys, heads, tokens]: [u32; 3],
    ) -> Result<TensorMap> {
        let columns = keys.min(PANEL_COLUMNS * ELEMENT_BYTES as u32 / self.element_bytes as u32);
        let distinct = |stride, count| if stride == 0 { 1 } else { count };
        let (heads, tokens) = (
            distinct(self.rows.head, heads),
            distinct(self.rows.token, tokens),
        );
        self.encode_box(context, [columns, heads, tokens, 1], SWIZZLED)
    }

    /// Maps whose boxes are plain rows, as a `CodeRing` has them.
    pub fn encode_codes(&self, context: &Hopper, pitch: u32, tokens: u32) -> Result<PanelMaps> {
        let whole =
            self.encode_box(context, [pitch / ELEMENT_BYTES as u32, 1, tokens, 1], CODES)?;
        Ok(PanelMaps { whole, last: whole })
    }

    fn encode_box(
        &self,
        context: &Hopper,
        box_extents: [u32; 4],
        (swizzle, promotion): Form,
    ) -> Result<TensorMap> {
        let mut map = TensorMap::default();
        let extents = self.extents.map(|extent| extent as u64);
        let strides = self.strides().map(|stride| stride as u64);
        let steps = [1; 4];
        let data_type = match self.element_bytes {
            1 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            _ => sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        };
        // SAFETY: the map is large and aligned enough, and each array has the length that rank 4 needs.
        unsafe {
            cuda!(
                context,
                cuTensorMapEncodeTiled(
                    ptr::from_mut(&mut map).cast(),
                    data_type,
                    4,
                    ptr::with_exposed_provenance_mut(self.rows.address as usize),
                    extents.as_ptr(),
                    strides.as_ptr(),
                    box_extents.as_ptr(),
                    steps.as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    promotion,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(map)
    }
}

/// Whether every row of `out` is whole 16-byte pieces.
pub fn out_is_wide(args: &AttentionArgs) -> bool {
    let out = &args.out;
    let width = i64::from(args.head_dim_v) * ELEMENT_BYTES;
    let offsets = [out.address as i64, out.batch, out.token, out.head, width];
    out.element == ELEMENT_BYTES && offsets.iter().all(|offset| offset % ALIGNMENT == 0)
}
