//! What a kernel is told. The build script writes the C++ twin of each struct, with assertions on
//! every offset.
//!
//! Addresses are 0 for an absent tensor. Strides are in bytes, and 0 on an axis with one index.

use super::dtype::DType;

macro_rules! shared_structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$about:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq)]
            #[repr(C)]
            #[allow(dead_code, reason = "some are one GPU's")]
            pub struct $name {
                $($(#[$about])* pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: what C++ shares is numbers and `DType`s, of which zero is one.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*
        also_in_cpp! { structs $($name { $($field: $type,)* })* }
    };
}

macro_rules! shared_constants {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* #[allow(dead_code, reason = "some are one GPU's")] pub const $name: $type = $value;)*
        also_in_cpp! { constants $($name: $type,)* }
    };
}

shared_constants! {
    /// The longest sequence, and the most rows of a packed tensor. With [`FAR`], it keeps all
    /// arithmetic on positions within `i32`.
    MAX_LENGTH: i32 = 1 << 29;
    /// A distance from a query's position that lies beyond every key.
    FAR: i32 = 1 << 30;
    /// The most partial results that one launch merges.
    MAX_MERGE_PARTS: usize = 32;
    APPEND_PARTS: usize = 3;
    /// The most entries that one launch sets. A kernel's arguments must fit in 4 KiB.
    MOST_UPDATES: usize = 256;
    /// The block mask, and then the tail mask.
    PATTERN_COUNT: usize = 2;
    /// The alignment of [`Grid::workspace`] in bytes.
    WORKSPACE_ALIGNMENT: usize = 256;

    /// GPU kernels fold a scale from this to its reciprocal into the softmax's exponent.
    LEAST_FOLDED_SCALE: f32 = 1e-18;
    /// Below this `|score / cap|` the exponential form of tanh cancels, and a series is good to an ulp.
    SOFT_CAP_SERIES_LIMIT: f32 = 0.4;
    /// That series is `tanh(x) / x` as a cubic in `x * x`, fitted for the least error up to the limit.
    TANH_TERM1: f32 = -0.333_318_83;
    TANH_TERM2: f32 = 0.132_776_23;
    TANH_TERM3: f32 = -0.047_793_917;
    /// A split's output row in a GPU's workspace is padded to a multiple of this many values.
    SPLIT_ROW_MULTIPLE: i32 = 8;
    /// The workgroup size of the merge and append kernels.
    UTILITY_THREADS: u32 = 128;
    /// A sequence with more queries is a prompt, which is bound by arithmetic and not by memory.
    MOST_DECODE_QUERIES: u64 = 16;
    /// The threads that make a [`Deal`], each with one unit at a time.
    DEAL_THREADS: u32 = 256;
    /// The threads of a survey for each strip of keys: a wave for each of eight runs of rows.
    SURVEY_STRIP_THREADS: u32 = 256;
    MOST_SURVEY_STRIPS: u32 = 4;
    /// A Radeon addresses a pool of no more than this with one descriptor.
    MOST_POOL_BYTES: i32 = 0x7fff_0000;
    /// A list of tiles numbers them below this.
    MOST_LISTED_TILES: u32 = 0xffff;
    /// What Hopper's steady softmax makes of a tile's dot products: they are its scores, or lack only the
    /// scale, or that and one of the softcap, ALiBi and a staged mask of 16 bits. A tile with no form
    /// has its scores worked out first.
    BARE_FORM: i32 = 0;
    SCALED_FORM: i32 = 1;
    CAPPED_FORM: i32 = 2;
    SLOPED_FORM: i32 = 3;
    BIASED_FORM: i32 = 4;
    NO_FORM: i32 = 5;
    /// The columns that one thread of Hopper's merge makes.
    MERGED_COLUMNS: u32 = 4;
    /// The lanes that share their splits. With more, a warp would use half of each sector.
    MOST_MERGE_LANES: u32 = 16;
    /// The most slots in a [`CodeLayout`].
    MOST_CODE_STAGES: u32 = 8;
}

shared_structs! {
    /// A tensor with a row per sequence, token and head. A packed one has no `batch` stride. In a
    /// paged one `batch` steps pages, and `token` steps within a page.
    struct Rows {
        address: u64,
        batch: i64,
        token: i64,
        head: i64,
        /// Steps along the head size, or along the keys of a mask.
        element: i64,
    }

    /// A vector or a matrix.
    struct Table {
        address: u64,
        row: i64,
        column: i64,
    }

    /// Where each sequence's queries and keys are. The tables live on the device and may hold
    /// anything, so a kernel clamps what it reads from them to the sizes here.
    struct Sequences {
        kv_lens: Table,
        cu_seqlens_q: Table,
        cu_seqlens_k: Table,
        block_table: Table,
        batch: i32,
        /// Queries per sequence, or in all when packed.
        len_q: i32,
        /// Keys stored per sequence (`max_pages * page_size` when paged), or in all when packed.
        len_k: i32,
        pages: i32,
        page_size: i32,
    }

    /// Which keys a query sees, and how far it is from them. Let `base` be `i + Lk - Lq` for query
    /// `i` if `bottom_right` is set, else `i`. It sees `base + lower <= j <= base + upper`, and its
    /// distance from key `j` is `|base + offset - j| + excess`.
    struct Band {
        bottom_right: i32,
        lower: i32,
        upper: i32,
        /// The query offset, clamped to where the queries are just past all the keys or before them.
        offset: i32,
        /// What the clamp cut from the offset's magnitude, or 0 without ALiBi.
        excess: f32,
    }

    /// A number to divide by: the quotient of `n` is `n * multiplier >> 31 + shift`.
    struct Divisor {
        value: u32,
        multiplier: u32,
        shift: u32,
    }

    /// A boolean mask with an entry for each `queries` by `keys` scores. It applies from key 0, or
    /// with `on_tail` from key `Lk - Lq`.
    struct Pattern {
        entries: Rows,
        queries: Divisor,
        keys: Divisor,
        on_tail: i32,
    }

    /// What hides queries and keys, beside [`Sequences`], the [`Band`] and the dense mask.
    struct Masks {
        q_lens: Table,
        kv_starts: Table,
        patterns: [Pattern; PATTERN_COUNT],
        /// The lengths that every mask has entries for. A kernel clamps a sequence's to them.
        most_queries: i32,
        most_keys: i32,
        /// The keys of a chunk, or 0 for none. A query's chunk is that of key `base + chunk_offset`.
        chunk: i32,
        chunk_offset: i32,
    }

    /// How a back end divides the work. It fills these in just before it launches.
    struct Grid {
        /// Scratch memory, aligned to `WORKSPACE_ALIGNMENT`.
        workspace: u64,
        /// The number of this launch's first workgroup, when a grid takes several launches.
        first_workgroup: i32,
        /// Query tiles per sequence, or in all when packed.
        query_tiles: i32,
        /// How many heads run together, so that their keys and values share the last-level cache.
        heads_per_group: i32,
        splits: i32,
        /// Nonzero where a tensor's rows can be moved 16 bytes at a time.
        wide_q: i32,
        wide_k: i32,
        wide_v: i32,
        wide_out: i32,
        /// Nonzero if keys and values are wide, and each eight of them lie evenly spaced, upwards, or all
        /// lie in pages of one token within [`MOST_POOL_BYTES`].
        regular_kv: i32,
    }

    /// What the kernel that goes before attention knows of the jobs. A unit is a tile of one sequence's
    /// rows, along which the heads of a K/V head take turns.
    struct Prelude {
        /// In the workspace, or 0: an `i32` that the prelude zeroes, and that then deals out the jobs.
        job_counter: u64,
        tile_rows: i32,
        tile_keys: i32,
        /// Of a survey's workgroup. They hold no more than 32 tiles.
        strips: i32,
    }

    /// A division of a ragged batch by its real lengths, which the device makes. Each unit is one job,
    /// or if it has many keys one for each of its splits.
    struct Deal {
        /// In the workspace, or 0 if the call is not dealt. It has room for `1 + most_jobs + units`
        /// [`Job`]s: the counts of jobs and of split units, the jobs, and each split unit's first job.
        table: u64,
        units: i32,
        most_jobs: i32,
        /// A split has about this part of all the key tiles.
        shares: i32,
        /// But not much fewer than this many.
        least_tiles: i32,
        /// The most partial results of one sequence, and of all.
        sequence_parts: i32,
        parts: i32,
    }

    /// What a [`Deal`] has each K/V head do.
    struct Job {
        unit: i32,
        split: i32,
        splits: i32,
        /// The number of its unit's first partial result.
        first_part: i32,
    }

    /// The scale, the softcap and `log2(e)` in one. A dot product `d` whose square `y` is below `limit`
    /// becomes `d * (c0 + c1 y + c2 y² + c3 y³)`. A call that cannot use it has zeros.
    struct Cap {
        /// The scale over the cap.
        inner: f32,
        c0: f32,
        c1: f32,
        c2: f32,
        c3: f32,
        limit: f32,
    }

    /// Hopper's ring of keys or values as they are stored, after the rest of shared memory. A tensor
    /// with none has zeros.
    struct CodeLayout {
        offset: i32,
        stages: i32,
        slot_bytes: i32,
        /// From one key to the next.
        pitch: i32,
        /// Rows are copied as aligned pieces of this many bytes: 16, 4 or 1.
        piece_bytes: u32,
        /// From one head to the next, where TMA takes all heads as one row. Otherwise 0.
        head_bytes: u32,
        /// Nonzero if a head's rows follow each other in memory, and are copied as one run of bytes.
        is_one_run: i32,
    }

    /// How the Hopper kernel cuts a call into jobs, beside what [`Grid`] says.
    struct Tiling {
        /// Where blocks keep what a long job has flushed from its accumulators.
        flushed_sums: u64,
        /// The steps from one flush to the next, or [`FAR`] if no job is long.
        flush_span: i32,
        jobs: i32,
        /// `head_packs` for each sequence, or in all when the queries are packed.
        streams: i32,
        /// The jobs and the streams of a full group, and the streams of the last.
        group_jobs: Divisor,
        group_streams: Divisor,
        last_group_streams: Divisor,
        /// Of every unit, or in a [`Deal`] of each in an even batch, which only steers a prefetch.
        splits: Divisor,
        /// From one of a job's steps to the next: `splits` if those take the tiles in turn, or 1.
        stride: i32,
        /// A block draws its next job when the keys of this many steps are still to be asked for.
        lead: i32,
        query_tiles: Divisor,
        head_packs: Divisor,
        heads_per_kv_head: Divisor,
        /// The query heads, all of one K/V head, that share a tile.
        packed_heads: i32,
        /// 65,536 over `packed_heads`, rounded up.
        packed_heads_reciprocal: i32,
        /// The tokens in a warp group's 64 rows, which they need not fill.
        group_tokens: i32,
        /// The keys that one TMA copy moves, or 0 if the kernel must gather its inputs.
        box_keys: i32,
        /// Nonzero if keys and values should leave the cache before anything else.
        evicts_keys_first: i32,
        /// Nonzero if a job's number should tell its first tile of keys. It only steers a prefetch.
        starts_at_first_key: i32,
        /// Nonzero if TMA copies the dense mask's tiles.
        stages_mask: i32,
        /// Nonzero if softmax cannot take the bare dot products.
        modifies_scores: i32,
        /// Nonzero if each row has a factor for its dot products: `factor_scale`, which is the call's
        /// scale, times K's and what undoes the row's own. The arguments then have a scale of 1.
        has_factors: i32,
        factor_scale: f32,
        /// As in `common/masks.hpp`.
        has_patterns: i32,
        has_key_mask: i32,
        /// The form of a tile inside the band that no mask touches, and of one that a mask does.
        whole_form: i32,
        masked_form: i32,
        /// A job with this many steps left runs them in a loop of their own, if the kernel has one.
        least_steady_steps: i32,
        /// The slots of a general kernel's ring of keys that the launch has room for.
        key_stages: i32,
        cap: Cap,
        key_codes: CodeLayout,
        value_codes: CodeLayout,
    }

    /// One attention call.
    struct AttentionArgs {
        q: Rows,
        k: Rows,
        v: Rows,
        out: Rows,
        lse: Rows,
        mask: Rows,
        /// A row for each head, and a column for each sequence.
        alibi_slopes: Table,
        sinks: Table,
        sequences: Sequences,
        grid: Grid,
        band: Band,
        heads_q: i32,
        heads_kv: i32,
        head_dim: i32,
        head_dim_v: i32,
        scale: f32,
        /// 0 for none.
        softcap: f32,
        dtype: DType,
        mask_dtype: DType,
        alibi_dtype: DType,
        sinks_dtype: DType,
        page_size: Divisor,
        masks: Masks,
        /// In the workspace, if a survey of the masks has listed the key tiles that each job visits:
        /// a row for each sequence, tile of queries and K/V head.
        tile_lists: Rows,
        deal: Deal,
        prelude: Prelude,
        /// The batch if its sequences share a mask that differs by head, and otherwise 1. So many run side
        /// by side, so that the mask comes from memory once.
        abreast: Divisor,
        /// `dtype` is that of Q and the output. Blocks count their `element` stride for each byte.
        k_dtype: DType,
        v_dtype: DType,
        /// In `f32`, with a row for each K/V head and a column for each sequence.
        k_scale: Table,
        v_scale: Table,
    }

    /// Attention over some of the keys.
    struct Partial {
        out: Rows,
        lse: Rows,
    }

    /// Combines partial results into attention over all their keys. `merged.lse` may be absent.
    /// A part whose lse is minus infinity has no effect, whatever its `out` holds.
    struct MergeArgs {
        parts: [Partial; MAX_MERGE_PARTS],
        merged: Partial,
        part_count: i32,
        /// 1 for packed results, whose rows are all tokens.
        batch: i32,
        tokens: i32,
        heads: i32,
        head_dim: i32,
        dtype: DType,
    }

    /// The angles by which a rotary embedding turns each pair of values.
    struct Rotary {
        /// A row for each position, and a column for each pair.
        cos: Table,
        sin: Table,
        /// 0 if there are no tables.
        positions: u32,
        is_interleaved: i32,
        dtype: DType,
    }

    /// The new keys, values or queries of an append. What is quantised already is copied.
    struct AppendPart {
        from: Rows,
        to: Rows,
        /// A row for each head, and a column for each sequence.
        scale: Table,
        /// A row for each sequence, and a column for each token. The values have the keys'.
        positions: Table,
        /// Per sequence, or in all when packed.
        tokens: i32,
        heads: i32,
        /// The elements in a row of `from`, and the pairs of them that turn.
        width: i32,
        pairs: i32,
        from_dtype: DType,
        to_dtype: DType,
    }

    /// Writes new token `i` of each sequence to its slot, or else as key `kv_lens[b] + i`. In `sequences`
    /// the longest part takes the place of the queries, and a dense cache has a page for each sequence.
    struct AppendArgs {
        /// Keys, values, and queries, of which there may be no heads.
        parts: [AppendPart; APPEND_PARTS],
        sequences: Sequences,
        rotary: Rotary,
        counts: Table,
        /// A row for each sequence, and a column for each token.
        slots: Table,
        /// It may be `kv_lens` itself.
        new_lens: Table,
        /// Each token that has no place adds 1 to its sequence's entry.
        overflow: Table,
    }

    /// Sets entries of a table. The values travel with the launch, so no host memory is read later.
    struct UpdateArgs {
        addresses: [u64; MOST_UPDATES],
        values: [i32; MOST_UPDATES],
    }
}
