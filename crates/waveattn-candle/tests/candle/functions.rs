//! The functions that are shaped like `candle-flash-attn`'s.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor, Var};
use fastrand::Rng;
use waveattn::Options;
use waveattn_candle::*;

use crate::Test;
use crate::support::{Meaning, Place, expect_error, random};

pub const TESTS: &[Test] = &[
    ("dense_functions_match_the_reference", dense),
    ("packed_functions_match_the_reference", packed),
    ("pages_equal_the_packed_keys", paged),
    ("views_are_read_where_they_lie", views),
    ("keys_too_large_to_copy_are_no_trouble", no_copy),
    ("empty_tensors_are_accepted", empty),
    ("errors_name_the_argument", errors),
];

const SCALE: f32 = 0.2;
const SLOPES: [f32; 4] = [0.5, 0.1, 0.02, 0.004];
const QUERY_OFFSETS: [i32; 4] = [0, 33, 34, 50];
const KEY_OFFSETS: [i32; 4] = [0, 33, 110, 150];

fn scaled() -> Options {
    Options::new().scale(SCALE)
}

fn windowed() -> Options {
    scaled().window_left(20).window_right(3)
}

fn indices(place: &Place, values: &[i32]) -> Result<Tensor> {
    Ok(Tensor::from_iter(
        values.iter().map(|&value| value as u32),
        &place.tensors,
    )?)
}

fn qkv(place: &Place, dtype: DType, queries: &[usize], keys: &[usize]) -> Result<[Tensor; 3]> {
    let rng = &mut Rng::with_seed(1);
    let mut tensor = |leading: &[usize], heads| {
        random(
            rng,
            &[leading, &[heads, 64]].concat(),
            dtype,
            &place.tensors,
        )
    };
    Ok([tensor(queries, 4)?, tensor(keys, 2)?, tensor(keys, 2)?])
}

fn dense(place: &Place) -> Result<()> {
    let slopes = &Tensor::new(&SLOPES, &place.tensors)?;
    let (left, right) = (Some(20), Some(3));
    for &dtype in place.dtypes() {
        let [q, k, v] = &qkv(place, dtype, &[2, 37], &[2, 90])?;
        let judge = |out: candle_core::Result<Tensor>, options, alibi: bool| {
            let alibi_slopes = alibi.then_some(&SLOPES[..]);
            Meaning {
                alibi_slopes,
                ..Meaning::of(options)
            }
            .judge([q, k, v], &out?)?;
            place.expect_own_kernel()
        };
        judge(flash_attn(q, k, v, SCALE, false), scaled(), false)?;
        judge(
            flash_attn(q, k, v, SCALE, true),
            scaled().causal(true),
            false,
        )?;
        judge(
            flash_attn_windowed(q, k, v, SCALE, left, right),
            windowed(),
            false,
        )?;
        judge(
            flash_attn_windowed(q, k, v, SCALE, left, None),
            scaled().window_left(20),
            false,
        )?;
        judge(
            flash_attn_alibi(q, k, v, slopes, SCALE, true),
            scaled().causal(true),
            true,
        )?;
        judge(
            flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right),
            windowed(),
            true,
        )?;
        let capped = |slopes, cap| {
            flash_attn_alibi_windowed_softcap(q, k, v, slopes, SCALE, left, right, cap)
        };
        judge(capped(Some(slopes), 2.0), windowed().softcap(2.0), true)?;
        judge(capped(None, 0.0), windowed(), false)?;
        ensure!(
            judge(capped(None, 2.0), windowed(), false).is_err(),
            "the judge missed a cap"
        );
    }
    Ok(())
}

fn packed(place: &Place) -> Result<()> {
    let slopes = &Tensor::new(&SLOPES, &place.tensors)?;
    let (sq, sk) = (
        &indices(place, &QUERY_OFFSETS)?,
        &indices(place, &KEY_OFFSETS)?,
    );
    let (left, right) = (Some(20), Some(3));
    for &dtype in place.dtypes() {
        let [q, k, v] = &qkv(place, dtype, &[50], &[150])?;
        let results = [
            (
                flash_attn_varlen(q, k, v, sq, sk, 33, 77, SCALE, true),
                scaled().causal(true),
                false,
            ),
            (
                flash_attn_varlen_windowed(q, k, v, sq, sk, 33, 77, SCALE, left, right),
                windowed(),
                false,
            ),
            (
                flash_attn_varlen_alibi(q, k, v, slopes, sq, sk, 33, 77, SCALE, false),
                scaled(),
                true,
            ),
            (
                flash_attn_varlen_alibi_windowed(
                    q, k, v, slopes, sq, sk, 33, 77, SCALE, left, right,
                ),
                windowed(),
                true,
            ),
            (
                flash_attn_varlen_alibi_windowed_softcap(
                    q,
                    k,
                    v,
                    Some(slopes),
                    sq,
                    sk,
                    33,
                    77,
                    SCALE,
                    left,
                    right,
                    2.0,
                ),
                windowed().softcap(2.0),
                true,
            ),
        ];
        for (out, options, alibi) in results {
            let alibi_slopes = alibi.then_some(&SLOPES[..]);
            let offsets = Some([&QUERY_OFFSETS[..], &KEY_OFFSETS]);
            Meaning {
                options,
                alibi_slopes,
                offsets,
            }
            .judge([q, k, v], &out?)?;
        }
        place.expect_own_kernel()?;
    }
    Ok(())
}

fn paged(place: &Place) -> Result<()> {
    const PAGE: usize = 16;
    let mut table: Vec<i32> = (0..15).collect();
    Rng::with_seed(2).shuffle(&mut table);
    let slots_of = |(lengths, pages): (&[i32], &[i32])| -> Vec<i32> {
        let slot = |key: usize| pages[key / PAGE] * PAGE as i32 + (key % PAGE) as i32;
        (0..(lengths[1] - lengths[0]) as usize).map(slot).collect()
    };
    let slots: Vec<i32> = KEY_OFFSETS
        .windows(2)
        .zip(table.chunks(5))
        .flat_map(slots_of)
        .collect();
    let (slots, table) = (
        indices(place, &slots)?,
        indices(place, &table)?.reshape((3, 5))?,
    );
    let (sq, sk) = (
        &indices(place, &QUERY_OFFSETS)?,
        &indices(place, &KEY_OFFSETS)?,
    );

    let [q, k, v] = &qkv(place, DType::BF16, &[50], &[15, PAGE])?;
    let call = |ranges, page_size| {
        flash_attn_varlen_paged_windowed(
            q,
            k,
            v,
            sq,
            sk,
            &table,
            ranges,
            33,
            77,
            SCALE,
            None,
            Some(0),
            page_size,
            None,
        )
    };
    let gathered = |pages: &Tensor| pages.flatten_to(1)?.index_select(&slots, 0);
    let offsets = Some([&QUERY_OFFSETS[..], &KEY_OFFSETS]);
    let meaning = Meaning {
        offsets,
        ..Meaning::of(scaled().causal(true))
    };
    meaning.judge([q, &gathered(k)?, &gathered(v)?], &call(None, PAGE)?)?;
    place.expect_own_kernel()?;
    expect_error(
        call(None, 32),
        &["page_block_size is 32", "[15, 16, 2, 64]"],
    )?;
    expect_error(call(Some(sq), PAGE), &["mm_prefix_ranges"])
}

fn views(place: &Place) -> Result<()> {
    let rng = &mut Rng::with_seed(3);
    let mut tensor = |shape: [usize; 4]| random(rng, &shape, DType::F16, &place.tensors);
    // A slice of a fused projection, part of a heads-first cache, and rows that start unaligned.
    let q = tensor([2, 19, 8, 64])?.narrow(2, 4, 4)?;
    let k = tensor([2, 2, 200, 64])?
        .narrow(2, 5, 130)?
        .transpose(1, 2)?;
    let v = tensor([2, 130, 2, 51])?.narrow(3, 3, 40)?;
    let out = flash_attn(&q, &k, &v, SCALE, true)?;
    Meaning::of(scaled().causal(true)).judge([&q, &k, &v], &out)?;
    place.expect_own_kernel()
}

fn no_copy(place: &Place) -> Result<()> {
    let rng = &mut Rng::with_seed(4);
    let q = random(rng, &[1, 1, 32, 128], DType::BF16, &place.tensors)?;
    let row = random(rng, &[1, 1, 32, 128], DType::BF16, &place.tensors)?;
    // A copy would take 2 TiB.
    let kv = row.broadcast_as((1, 1 << 28, 32, 128))?;
    let out = flash_attn_windowed(&q, &kv, &kv, SCALE, Some(7), Some(0))?;
    Meaning::of(scaled()).judge([&q, &row, &row], &out)?;
    place.expect_own_kernel()
}

fn empty(place: &Place) -> Result<()> {
    let [q, k, v] = &qkv(place, DType::F16, &[1, 5], &[1, 9])?;
    let no_queries = flash_attn(&q.narrow(1, 5, 0)?, k, v, SCALE, true)?;
    ensure!(no_queries.dims() == [1, 0, 4, 64], "{no_queries:?}");
    let no_keys = flash_attn(q, &k.narrow(1, 9, 0)?, &v.narrow(1, 9, 0)?, SCALE, false)?;
    let values = no_keys.flatten_all()?.to_vec1::<waveattn::half::f16>()?;
    ensure!(
        values.len() == 5 * 4 * 64 && values.iter().all(|value| value.to_f32() == 0.0),
        "{values:?}"
    );
    Ok(())
}

fn errors(place: &Place) -> Result<()> {
    let [q, k, v] = &qkv(place, DType::F16, &[1, 5], &[1, 9])?;
    let plain = |q: &Tensor, k: &Tensor, scale| flash_attn(q, k, v, scale, true);
    expect_error(plain(q, k, f32::NAN), &["softmax_scale", "NaN"])?;
    expect_error(plain(q, &k.to_dtype(DType::F64)?, SCALE), &["k is f64"])?;
    expect_error(
        plain(q, &k.to_dtype(DType::F32)?, SCALE),
        &["k is f32", "f16"],
    )?;
    expect_error(
        plain(q, &k.narrow(3, 0, 32)?, SCALE),
        &["k has shape [1, 9, 2, 32]"],
    )?;
    let three_slopes = Tensor::new(&SLOPES[..3], &place.tensors)?;
    expect_error(
        flash_attn_alibi(q, k, v, &three_slopes, SCALE, true),
        &["alibi_slopes", "[3]"],
    )?;
    let trained = plain(Var::from_tensor(q)?.as_tensor(), k, SCALE)?;
    expect_error(trained.backward(), &["backward", "waveattn"])?;

    let (q, k, v) = (&q.squeeze(0)?, &k.squeeze(0)?, &v.squeeze(0)?);
    let seqlens_q = indices(place, &[0, 5])?;
    let packed =
        |seqlens_k: &Tensor| flash_attn_varlen(q, k, v, &seqlens_q, seqlens_k, 5, 9, SCALE, true);
    expect_error(
        packed(&Tensor::new(&[0_i64, 9], &place.tensors)?),
        &["seqlens_k is i64"],
    )?;
    match place.tensors.is_cpu() {
        true => expect_error(packed(&indices(place, &[0, 10])?), &["seqlens_k[1] is 10"]),
        false => expect_error(
            packed(&Tensor::new(&[0_u32, 9], &candle_core::Device::Cpu)?),
            &["seqlens_k is on Cpu"],
        ),
    }
}
