//! `Stream::append` on the caller's own cache, byte for byte, and `Stream::update`.

use bytemuck::cast_slice;
use fastrand::Rng;
use waveattn::DType::{self, Bf16, F8E4M3, F16, F32, I32, Q4_0, Q8_0};
use waveattn::{Append, DeviceId, Result, Stream};

use crate::Tests;
use crate::support::{Mirrored, assert_names, encode, random};

pub const TESTS: Tests = &[
    ("random_appends_match_a_plain_model", |stream| {
        (0..150).try_for_each(|seed| random_append(stream, seed))
    }),
    (
        "awkward_values_are_quantised_as_on_the_host",
        awkward_values,
    ),
    ("wild_tables_are_refused_or_harmless", wild_tables),
    ("append_names_what_does_not_fit", misfits),
    ("updates_set_only_their_entries", updates),
];

pub const ON_GPUS: Tests = &[
    (
        "a_graph_advances_its_lengths_until_the_cache_is_full",
        advancing_graph,
    ),
    ("a_failed_capture_leaves_the_stream_usable", failed_capture),
];

const FLOATS: [DType; 3] = [F16, Bf16, F32];
const STORED: [DType; 6] = [F16, Bf16, F32, F8E4M3, Q8_0, Q4_0];
const ANGLES: usize = 14;

fn indices(stream: &Stream, values: &[i32]) -> Result<Mirrored> {
    Mirrored::new(stream, I32, &[values.len()])?.holding(stream, cast_slice(values))
}

/// Every choice of the API is drawn from the seed.
fn random_append(stream: &Stream, seed: u64) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let floats = |rng: &mut Rng, dtype, shape: &[usize]| -> Result<_> {
        let values = random(rng, dtype, shape.iter().product());
        let tensor = Mirrored::scattered(stream, rng, dtype, shape)?;
        Ok((tensor.holding(stream, &encode(dtype, &values))?, values))
    };
    let table = |rng: &mut Rng, shape: &[usize], values: &[i32]| {
        Mirrored::scattered(stream, rng, I32, shape)?.holding(stream, cast_slice(values))
    };
    let some = |rng: &mut Rng, count, most| Vec::from_iter((0..count).map(|_| rng.i32(0..=most)));
    let [
        is_packed,
        has_counts,
        has_rotary,
        is_interleaved,
        has_positions,
        has_q,
        is_in_place,
    ] = [2, 3, 2, 2, 3, 2, 3].map(|odds| rng.u8(..odds) == 0);
    let (has_table, has_slots) = [(false, false), (true, false), (false, true)][rng.usize(..3)];
    let (batch, heads, q_heads) = (rng.usize(1..4), rng.usize(1..4), rng.usize(1..5));

    // Each sequence's first row and number of rows, of the new keys and of the queries.
    let (length, mut offsets) = (rng.usize(..6), some(rng, batch + 1, 8));
    offsets.sort_unstable();
    offsets[0] = 0;
    let axes = if is_packed {
        vec![9]
    } else {
        vec![batch, length]
    };
    let q_axes = if is_packed {
        vec![9]
    } else {
        vec![batch, rng.usize(..6)]
    };
    let span = |axes: &[usize], b: usize| match is_packed {
        true => (offsets[b] as usize, (offsets[b + 1] - offsets[b]) as usize),
        false => (b * axes[1], axes[1]),
    };
    let [tokens, queries] = [&axes, &q_axes].map(|axes| axes.iter().product::<usize>());
    let counts = Vec::from_iter((0..batch).map(|b| match span(&axes, b).1 as i32 {
        rows if has_counts => rng.i32(0..=rows),
        rows => rows,
    }));

    let [pages, size] = if has_table || has_slots {
        [9, rng.usize(2..6)]
    } else {
        [batch, 12]
    };
    let capacity = if has_table {
        3 * size
    } else if has_slots {
        1 << 29
    } else {
        size
    };
    let old = some(rng, batch, capacity.min(15) as i32);
    let mut places = |count: usize| {
        let mut places = Vec::from_iter((0..count as i32).chain([-1, -7, count as i32, i32::MAX]));
        rng.shuffle(&mut places);
        places
    };
    let (block_table, slots) = (places(9), places(pages * size + 15));
    let [positions, q_positions] = [tokens, queries].map(|count| some(rng, count, ANGLES as i32));

    let dtypes = [0, 1].map(|_| STORED[rng.usize(..6)]);
    let sizes = dtypes.map(|dtype| match dtype {
        Q8_0 | Q4_0 => 32 * rng.usize(1..4),
        _ => rng.usize(2..100),
    });
    let pairs = if rng.bool() {
        sizes[0] / 2
    } else {
        rng.usize(1..=sizes[0] / 2)
    };
    let [k_type, v_type, q_type, out_type, angle_type] = [0; 5].map(|_| FLOATS[rng.usize(..3)]);
    let q_shape = [&q_axes[..], &[q_heads, sizes[0]]].concat();
    let k = floats(rng, k_type, &[&axes[..], &[heads, sizes[0]]].concat())?;
    let v = floats(rng, v_type, &[&axes[..], &[heads, sizes[1]]].concat())?;
    let q = floats(rng, q_type, &q_shape)?;
    let cos = floats(rng, angle_type, &[ANGLES, pairs])?;
    let sin = floats(rng, angle_type, &[ANGLES, pairs])?;
    let scales = [
        floats(rng, F32, &[batch, heads])?,
        floats(rng, F32, &[heads])?,
    ];
    let widths = [0, 1].map(|n| dtypes[n].stored_width(sizes[n]).unwrap());
    let mut k_cache =
        Mirrored::scattered(stream, rng, dtypes[0], &[pages, size, heads, widths[0]])?;
    let mut v_cache =
        Mirrored::scattered(stream, rng, dtypes[1], &[pages, size, heads, widths[1]])?;
    let mut q_out = Mirrored::scattered(stream, rng, out_type, &q_shape)?;
    let (mut lengths, mut overflow) = (
        table(rng, &[batch], &old)?,
        table(rng, &[batch], &vec![5; batch])?,
    );
    let given = [
        table(rng, &[batch], &old)?,
        table(rng, &[batch + 1], &offsets)?,
        table(rng, &[batch], &counts)?,
        table(rng, &[batch, 3], &block_table[..3 * batch])?,
        table(rng, &axes, &slots[..tokens])?,
        table(rng, &axes, &positions)?,
        table(rng, &q_axes, &q_positions)?,
    ];

    let mut append = Append::new(
        k.0.view(),
        v.0.view(),
        k_cache.view_mut(),
        v_cache.view_mut(),
    )
    .interleaved(is_interleaved)
    .overflow(overflow.view_mut());
    append = match is_in_place {
        true => append.advance(lengths.view_mut()),
        false => append
            .cache_lens(given[0].view())
            .new_lens(lengths.view_mut()),
    };
    if has_rotary {
        append = append.rotary(cos.0.view(), sin.0.view());
    }
    if has_rotary && has_q {
        append = append.queries(q.0.view(), q_out.view_mut());
    }
    let optional: [(_, fn(_, _) -> _, _); 8] = [
        (is_packed, Append::cu_seqlens, given[1].view()),
        (has_counts, Append::counts, given[2].view()),
        (has_table, Append::block_table, given[3].view()),
        (has_slots, Append::slots, given[4].view()),
        (
            has_rotary && has_positions,
            Append::positions,
            given[5].view(),
        ),
        (
            has_rotary && has_positions && has_q,
            Append::q_positions,
            given[6].view(),
        ),
        (dtypes[0] == F8E4M3, Append::k_scale, scales[0].0.view()),
        (dtypes[1] == F8E4M3, Append::v_scale, scales[1].0.view()),
    ];
    for (_, add, tensor) in optional.into_iter().filter(|option| option.0) {
        append = add(append, tensor);
    }
    stream.append(append)?;

    let turn = |row: &mut [f32], position: usize| {
        for pair in (0..pairs).filter(|_| has_rotary) {
            let [i, j] = if is_interleaved {
                [2 * pair, 2 * pair + 1]
            } else {
                [pair, pair + pairs]
            };
            let [cos, sin] = [&cos, &sin].map(|table| table.1[position * pairs + pair]);
            (row[i], row[j]) = (row[i] * cos - row[j] * sin, row[i] * sin + row[j] * cos);
        }
    };
    for b in 0..batch {
        let (old, count, mut dropped) = (old[b] as usize, counts[b] as usize, 5);
        for (token, key) in (span(&axes, b).0..).zip(old..old + count) {
            let slot = match (has_slots, has_table) {
                (true, _) if slots[token] < 0 => continue,
                (true, _) => Some(slots[token] as usize),
                _ if key >= capacity => None,
                (_, true) => (usize::try_from(block_table[3 * b + key / size]).ok())
                    .map(|page| page * size + key % size),
                _ => Some(b * size + key),
            };
            let position = if has_positions {
                positions[token] as usize
            } else {
                key
            };
            let has_angles = !has_rotary || position < ANGLES;
            let Some(slot) = slot.filter(|&slot| slot < pages * size && has_angles) else {
                dropped += 1;
                continue;
            };
            for (n, (cache, new)) in [(&mut k_cache, &k.1), (&mut v_cache, &v.1)]
                .into_iter()
                .enumerate()
            {
                for head in 0..heads {
                    let mut row = new[(token * heads + head) * sizes[n]..][..sizes[n]].to_vec();
                    if n == 0 {
                        turn(&mut row, position);
                    }
                    if dtypes[n] == F8E4M3 {
                        let scale = scales[n].1[(b * heads + head) % scales[n].1.len()];
                        row.iter_mut().for_each(|value| *value /= scale);
                    }
                    cache.expect((slot * heads + head) * widths[n], &encode(dtypes[n], &row));
                }
            }
        }
        let (first, rows) = span(&q_axes, b);
        for row in (first * q_heads..(first + rows) * q_heads).filter(|_| has_rotary && has_q) {
            let (token, mut values) = (row / q_heads, q.1[row * sizes[0]..][..sizes[0]].to_vec());
            let position = if has_positions {
                q_positions[token] as usize
            } else {
                old + token - first
            };
            turn(&mut values, position.min(ANGLES - 1));
            q_out.expect(row * sizes[0], &encode(out_type, &values));
        }
        lengths.expect(b, cast_slice(&[(old + count).min(capacity) as i32]));
        overflow.expect(b, cast_slice::<i32, _>(&[dropped]));
    }
    let written = [
        ("k", k_cache),
        ("v", v_cache),
        ("q", q_out),
        ("lengths", lengths),
        ("overflow", overflow),
    ];
    (written.iter())
        .try_for_each(|(name, tensor)| tensor.check(stream, &format!("{name}, seed {seed}")))
}

/// Ties, the ends of each range, and every magnitude. The bytes are then copied to another cache.
fn awkward_values(stream: &Stream) -> Result<()> {
    let (rng, mut values) = (&mut Rng::with_seed(1), Vec::new());
    for exponent in (-149..127).step_by(3) {
        let factor = 2_f64.powi(exponent) as f32;
        values.extend(random(rng, F32, 32).iter().map(|x| x * factor));
    }
    for (top, step) in [
        (127.0, 0.5),
        (8.0, 0.5),
        (-8.0, 0.5),
        (448.0, 1.0 / 1024.0),
        (480.0, 16.0),
    ] {
        values.extend(
            [top, -top]
                .into_iter()
                .chain((-15..15).map(|n| n as f32 * step)),
        );
        let near =
            |n: i32| f32::from_bits(((n / 3) as f32 * step + step).to_bits() + n as u32 % 3 - 1);
        values.extend([-top, top].into_iter().chain((0..30).map(near)));
    }
    for odd in [0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX] {
        values.extend([odd; 32]);
        values.extend((0..32).map(|n| if n == 19 { odd } else { -0.0 }));
        values.extend((0..32).map(|n| if n == 3 { odd } else { n as f32 }));
    }
    let shape = |width| [1, values.len() / 32, 1, width];
    let new = Mirrored::new(stream, F32, &shape(32))?.holding(stream, cast_slice(&values))?;
    for dtype in [F8E4M3, Q8_0, Q4_0] {
        let cache = || Mirrored::new(stream, dtype, &shape(dtype.stored_width(32).unwrap()));
        let mut caches = [cache()?, cache()?, cache()?, cache()?];
        let [k, v, k_copy, v_copy] = &mut caches;
        stream.append(Append::new(
            new.view(),
            new.view(),
            k.view_mut(),
            v.view_mut(),
        ))?;
        stream.append(Append::new(
            k.view(),
            v.view(),
            k_copy.view_mut(),
            v_copy.view_mut(),
        ))?;
        for cache in &mut caches {
            cache.expect(0, &encode(dtype, &values));
            cache.check(stream, "the cache")?;
        }
    }
    Ok(())
}

/// None of these gives a token a place. The CPU says why, and a GPU drops it.
fn wild_tables(stream: &Stream) -> Result<()> {
    let zeros = |shape: &[usize]| Mirrored::new(stream, F32, shape)?.holding(stream, &[0; 4]);
    let (new, angles) = (zeros(&[1, 1, 1])?, zeros(&[4, 1])?);
    let (wide, mut k, mut v) = (
        zeros(&[1, 1, 2])?,
        zeros(&[1, 4, 1, 2])?,
        zeros(&[1, 4, 1, 1])?,
    );
    let cases: [(&str, &[i32], &str); 9] = [
        ("cache_lens", &[4], "needs 5 tokens in sequence 0"),
        ("cache_lens", &[i32::MAX], "cache_lens[0] is 2147483647"),
        ("cache_lens", &[i32::MIN], "cache_lens[0] is -2147483648"),
        ("counts", &[-1], "counts[0] is -1"),
        ("cu_seqlens", &[9, -9], "cu_seqlens[0] is 9"),
        ("slots", &[4], "slots is 4"),
        ("block_table", &[-1], "block_table[0][0] is -1"),
        ("positions", &[4], "rotary_cos has 4 rows"),
        ("positions", &[-1], "position in sequence 0 is -1"),
    ];
    for (name, entries, words) in cases {
        let table = indices(stream, entries)?;
        let column =
            Mirrored::new(stream, I32, &[1, 1])?.holding(stream, cast_slice(&entries[..1]))?;
        let append = Append::new(wide.view(), new.view(), k.view_mut(), v.view_mut());
        let outcome = stream.append(match name {
            "cache_lens" => append.cache_lens(table.view()),
            "counts" => append.counts(table.view()),
            "cu_seqlens" => append.cu_seqlens(table.view()),
            "slots" => append.slots(table.view()),
            "block_table" => append.block_table(column.view()),
            _ => append
                .rotary(angles.view(), angles.view())
                .positions(table.view()),
        });
        match stream.device().id() {
            DeviceId::Cpu => assert_names(outcome, words),
            _ => outcome?,
        }
        k.check(stream, words).and(v.check(stream, words))?;
    }
    Ok(())
}

fn misfits(stream: &Stream) -> Result<()> {
    type Spec = (DType, &'static [usize]);
    let (new, cache): (Spec, Spec) = ((F16, &[2, 3, 4, 64]), (Q8_0, &[2, 9, 4, 68]));
    let cases: [(&str, Spec, &str); 19] = [
        ("k", (I32, new.1), "k is i32"),
        ("k", (Q4_0, &[2, 3, 4, 36]), "k_cache is q8_0"),
        ("k", (F16, &[2, 3, 4, 68]), "must be [2, 3, 4, 64]"),
        ("k", (F16, &[1, 3, 4, 64]), "its batch must be k's, 1"),
        ("k", (F16, &[64]), "k has shape [64]"),
        ("v", (F16, &[2, 2, 4, 64]), "v has shape [2, 2, 4, 64]"),
        ("v_cache", (DType::U8, cache.1), "v_cache is u8"),
        ("v_cache", (Q8_0, &[2, 9, 4, 64]), "whole q8_0"),
        (
            "v_cache",
            (Q8_0, &[2, 8, 4, 68]),
            "v_cache has shape [2, 8, 4, 68]",
        ),
        ("cache_lens", (I32, &[3]), "cache_lens has shape [3]"),
        ("cache_lens", (F32, &[2]), "cache_lens is f32"),
        ("cu_seqlens", (I32, &[3]), "as k is packed"),
        ("slots", (I32, &[6]), "slots has shape [6]"),
        ("block_table", (I32, &[2]), "block_table has shape [2]"),
        ("positions", (I32, &[2, 3]), "needs rotary tables"),
        ("k_scale", (F32, &[1]), "only fp8 has a scale"),
        ("rotary", (F32, &[9, 33]), "turns 66 values"),
        ("rotary", (F32, &[0, 32]), "must not be empty"),
        ("q", (F16, &[2, 3, 8, 64]), "q_out has shape [2, 3, 4, 64]"),
    ];
    let make = |(dtype, shape): Spec| Mirrored::new(stream, dtype, shape);
    for (name, odd, words) in cases {
        let pick = |own, usual| make(if own == name { odd } else { usual });
        let (k, v, extra) = (pick("k", new)?, pick("v", new)?, make(odd)?);
        let (mut k_cache, mut v_cache) = (make(cache)?, pick("v_cache", cache)?);
        let (angles, mut q_out) = (make((F32, &[9, 32]))?, make(new)?);
        let append = Append::new(k.view(), v.view(), k_cache.view_mut(), v_cache.view_mut());
        let outcome = stream.append(match name {
            "cache_lens" => append.cache_lens(extra.view()),
            "cu_seqlens" => append.cu_seqlens(extra.view()),
            "slots" => append.slots(extra.view()),
            "block_table" => append.block_table(extra.view()),
            "positions" => append.positions(extra.view()),
            "k_scale" => append.k_scale(extra.view()),
            "rotary" => append.rotary(extra.view(), extra.view()),
            "q" => (append.rotary(angles.view(), angles.view()))
                .queries(extra.view(), q_out.view_mut()),
            _ => append,
        });
        assert!(
            outcome.as_ref().is_err_and(|error| error.is_bad_input()),
            "{words}"
        );
        assert_names(outcome, words);
    }
    Ok(())
}

fn updates(stream: &Stream) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let mut table = Mirrored::scattered(stream, rng, I32, &[30, 40])?;
    for count in [0, 1, 256, 900] {
        let entries = Vec::from_iter((0..count).map(|_| (rng.usize(..1200), rng.i32(..))));
        stream.update(table.view_mut(), entries.iter().copied())?;
        (entries.iter()).for_each(|(index, value)| table.expect(*index, &value.to_le_bytes()));
    }
    let too_far = (0..=1200).map(|index| (index, 0));
    assert_names(stream.update(table.view_mut(), too_far), "index is 1200");
    assert_names(
        stream.update(Mirrored::new(stream, F32, &[1])?.view_mut(), [(0, 0)]),
        "is f32",
    );
    table.check(stream, "the table")
}

/// Two layers share the lengths, and the host does nothing between replays.
fn advancing_graph(stream: &Stream) -> Result<()> {
    let (capacity, token) = (6, encode(F16, &[1.0; 2 * 64]));
    let new = Mirrored::new(stream, F16, &[2, 1, 2, 32])?.holding(stream, &token)?;
    let cache = || Mirrored::new(stream, F16, &[2, capacity, 2, 32]);
    let mut caches = [cache()?, cache()?, cache()?, cache()?];
    let (mut lengths, mut overflow) = (indices(stream, &[1, 4])?, indices(stream, &[0, 0])?);
    let graph = stream.capture(|| {
        let [k0, v0, k1, v1] = caches.each_mut().map(Mirrored::view_mut);
        stream.append(Append::new(new.view(), new.view(), k0, v0).cache_lens(lengths.view()))?;
        let last = Append::new(new.view(), new.view(), k1, v1);
        stream.append(
            last.advance(lengths.view_mut())
                .overflow(overflow.view_mut()),
        )
    })?;
    lengths.check(stream, "the lengths before a replay")?;
    // SAFETY: the tensors outlive the checks, which wait for the stream.
    (0..4).try_for_each(|_| unsafe { graph.replay(stream) })?;
    lengths.expect(0, cast_slice(&[5, 6]));
    overflow.expect(0, cast_slice(&[0, 2]));
    for cache in &mut caches {
        for slot in [1, 2, 3, 4, capacity + 4, capacity + 5] {
            cache.expect(slot * 64, &token[..128]);
        }
        cache.check(stream, "a cache")?;
    }
    lengths
        .check(stream, "the lengths")
        .and(overflow.check(stream, "the overflow"))
}

fn failed_capture(stream: &Stream) -> Result<()> {
    let mut table = indices(stream, &[1])?;
    assert_names(
        stream.capture(|| stream.update(table.view_mut(), [(1, 2)])),
        "index is 1",
    );
    assert_names(stream.capture(|| stream.synchronize()), "failed on");
    let panicking = || stream.capture(|| std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panicking)).is_err());
    stream.update(table.view_mut(), [(0, 3)])?;
    table.expect(0, cast_slice(&[3]));
    table.check(stream, "the table")
}
