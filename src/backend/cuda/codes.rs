//! How K and V reach a mixed kernel's shared memory as they are stored, to be expanded from there.

use super::tensor_map::{ALIGNMENT, ELEMENT_BYTES, Source};
use crate::DType;
use crate::kernels::args::{CodeLayout, MOST_CODE_STAGES, Rows};
use crate::kernels::hopper::Variant;

/// TMA writes no box to a lesser boundary.
const SLOT_ALIGNMENT: u32 = 128;
/// A box has at most 256 elements on an axis.
const MOST_BOX_BYTES: i64 = 256 * ELEMENT_BYTES;

/// With more in flight, blocks that share lines of memory drift apart, and an H100 reads 7% slower.
const BEST_RING_BYTES: i32 = 84 << 10;

/// A tensor that passes through a ring of codes.
#[derive(Clone, Copy)]
pub struct Codes {
    source: Source,
    row_bytes: i64,
    /// The kernel reads from addresses that are multiples of this.
    read_alignment: i64,
    is_packed: bool,
}

/// How TMA copies a tensor of codes.
#[derive(Clone, Copy)]
pub enum Copying {
    /// As boxes of this tensor of pairs of bytes.
    Boxes(Source),
    Runs,
}

impl Codes {
    pub fn of(source: Source, dtype: DType, is_packed: bool, variant: &Variant) -> Option<Codes> {
        let element_bytes = dtype.size() as i64;
        (dtype.is_quantised() || variant.is_direct()).then_some(Codes {
            source: Source {
                element_bytes,
                ..source
            },
            row_bytes: dtype.stored_width(source.extents[0] as usize)? as i64 * element_bytes,
            read_alignment: match dtype {
                DType::Q8_0 | DType::Q4_0 => 2,
                _ => 8 * element_bytes,
            },
            is_packed,
        })
    }

    /// The largest aligned pieces that its rows can be copied as, such that all the rows of a head
    /// begin at the same place in their first, and the kernel can read from there.
    fn piece_bytes(&self) -> i64 {
        let rows = &self.source.rows;
        let fits = |&bytes: &i64| {
            rows.element == self.source.element_bytes
                && (rows.batch | rows.token) % bytes == 0
                && (rows.address as i64 | rows.head) % bytes.min(self.read_alignment) == 0
        };
        [ALIGNMENT, 4].into_iter().find(fits).unwrap_or(1)
    }

    pub fn is_wide(&self) -> bool {
        self.piece_bytes() > 1
    }

    fn padded_pitch(&self) -> i64 {
        let (rows, piece) = (&self.source.rows, self.piece_bytes());
        let most_lead = piece - (1 << (rows.address as i64 | rows.head | piece).trailing_zeros());
        (most_lead + self.row_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT
    }

    /// The distance of its heads, if TMA cannot step that far and so takes them all as one row.
    fn folded_head_bytes(&self) -> i64 {
        let head = self.source.rows.head;
        if head % ALIGNMENT == 0 { 0 } else { head }
    }

    pub fn copying(&self) -> Option<Copying> {
        let (Source { rows, extents, .. }, folded) = (self.source, self.folded_head_bytes());
        let [_, heads, tokens, outer] = extents;
        if rows.element != self.source.element_bytes
            || self.row_bytes % self.read_alignment != 0
            || extents.contains(&0)
        {
            return None;
        }
        let starts = [
            rows.address as i64,
            rows.batch * i64::from(outer > 1),
            rows.head * i64::from(heads > 1),
        ];
        // A packed sequence may begin at any row.
        let is_aligned = !self.is_packed && starts.iter().all(|start| start % ALIGNMENT == 0);
        let runs = (is_aligned && rows.token == self.row_bytes && rows.token % 4 == 0)
            .then_some(Copying::Runs);
        let width = i32::try_from(self.row_bytes + folded * i64::from(heads - 1)).ok()?;
        let pairs = Source {
            rows: Rows {
                element: ELEMENT_BYTES,
                ..rows
            },
            element_bytes: ELEMENT_BYTES,
            extents: [
                width / 2,
                if folded == 0 { heads } else { 1 },
                tokens,
                outer,
            ],
        };
        let has_boxes = self.piece_bytes() == ALIGNMENT
            && folded >= 0
            && self.padded_pitch() <= MOST_BOX_BYTES
            && pairs.suits_tma();
        runs.or(has_boxes.then_some(Copying::Boxes(pairs)))
    }

    /// All but the place and the depth of its ring.
    fn layout(&self, uses_tma: bool, tile_keys: u32) -> CodeLayout {
        let is_one_run = uses_tma && matches!(self.copying(), Some(Copying::Runs));
        let (pitch, piece_bytes, head_bytes) = match is_one_run {
            true => (self.row_bytes as u32, 1, 0),
            false => (
                self.padded_pitch() as u32,
                self.piece_bytes() as u32,
                self.folded_head_bytes() as u32,
            ),
        };
        CodeLayout {
            slot_bytes: (tile_keys * pitch).next_multiple_of(SLOT_ALIGNMENT) as i32,
            pitch: pitch as i32,
            piece_bytes,
            head_bytes,
            is_one_run: is_one_run.into(),
            ..CodeLayout::default()
        }
    }
}

/// The rings of K and V, as deep as the kernel has room for, and their bytes in all.
pub fn rings(
    sides: [Option<Codes>; 2],
    uses_tma: bool,
    variant: &Variant,
) -> ([CodeLayout; 2], u32) {
    let mut rings = sides.map(|codes| codes.map(|codes| codes.layout(uses_tma, variant.tile_keys)));
    let stage_bytes: i32 = rings.iter().flatten().map(|ring| ring.slot_bytes).sum();
    if stage_bytes == 0 {
        return Default::default();
    }
    // A lane whose columns lie past the head's end reads all the same.
    let slack = 2 * variant.head_dim.min(256);
    let most = (variant.code_bytes - slack) as i32 / stage_bytes;
    let stages = (BEST_RING_BYTES / stage_bytes)
        .clamp(2, MOST_CODE_STAGES as i32)
        .min(most);
    assert!(stages > 0, "each kernel has room for its widest rows");
    let mut end = 0;
    for ring in rings.iter_mut().flatten() {
        (ring.offset, ring.stages) = (end, stages);
        end += stages * ring.slot_bytes;
    }
    (rings.map(Option::unwrap_or_default), end as u32 + slack)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::hopper::TABLE;

    /// `strides` are those of heads, tokens and sequences.
    fn codes(
        dtype: DType,
        head_dim: u32,
        address: u64,
        strides: [i64; 3],
        variant: &Variant,
    ) -> Option<Codes> {
        let [head, token, batch] = strides;
        let element = dtype.size() as i64;
        let source = Source {
            rows: Rows {
                address,
                batch,
                token,
                head,
                element,
            },
            element_bytes: element,
            extents: [head_dim as i32, 8, 64, 2],
        };
        Codes::of(source, dtype, false, variant)
    }

    #[test]
    fn each_layout_has_its_way_in() {
        let variant = &TABLE
            .iter()
            .find(|k| k.variant.is_direct())
            .unwrap()
            .variant;
        let way = |address, strides| {
            let codes = codes(DType::Q8_0, 128, address, strides, variant).unwrap();
            let layout = codes.layout(codes.copying().is_some(), 128);
            match codes.copying() {
                Some(Copying::Runs) => ("runs", layout.pitch),
                Some(Copying::Boxes(_)) => ("boxes", layout.pitch),
                None => (
                    ["bytes", "words"][layout.piece_bytes as usize / 4],
                    layout.pitch,
                ),
            }
        };
        assert_eq!(way(256, [136, 1088, 69632]), ("boxes", 144));
        assert_eq!(way(256, [8704, 136, 69632]), ("runs", 136));
        assert_eq!(way(258, [8704, 136, 69632]), ("words", 144));
        assert_eq!(way(256, [138, 1106, 70784]), ("bytes", 144));
    }

    #[test]
    fn every_kernel_has_room_for_its_widest_rows() {
        for variant in TABLE.iter().map(|k| &k.variant) {
            for (dtype, address) in [(DType::Q8_0, 2), (DType::F8E4M3, 8), (DType::F16, 0)] {
                let dtype = if variant.is_mixed() {
                    dtype
                } else {
                    DType::F16
                };
                let sides = [variant.head_dim, variant.head_dim_v]
                    .map(|size| codes(dtype, size, address, [4096, 1 << 15, 1 << 21], variant));
                assert!(rings(sides, false, variant).1 <= variant.code_bytes);
            }
        }
    }
}
