//! What the suite cannot ask of masks and lengths: that they mean what a dense mask would, that bits
//! are invariant, and that a GPU does without its workspace.

#[path = "../common/mod.rs"]
mod common;

use fastrand::Rng;
use libtest_mimic::{Arguments, Completion, Trial};
use waveattn::accuracy::{self, Rule};
use waveattn::half::bf16;
use waveattn::ndarray::{Array, Array2, Array4, ArrayD, Axis, concatenate, s};
use waveattn::{DType, Device, DeviceId, Inputs, Options, Outputs, Result, Tensor, reference};

type Test = fn(&Device) -> Result<()>;

fn main() {
    let tests: [(&str, Test); 3] = [
        (
            "bits_do_not_depend_on_the_batch",
            bits_do_not_depend_on_the_batch,
        ),
        (
            "lengths_beyond_their_room_are_named",
            lengths_beyond_their_room_are_named,
        ),
        (
            "a_gpu_does_without_its_workspace",
            a_gpu_does_without_its_workspace,
        ),
    ];
    let mut trials = vec![Trial::test(
        "the_reference_agrees_with_a_dense_mask",
        || Ok(the_reference_agrees_with_a_dense_mask()?),
    )];
    for id in common::devices() {
        let applies = |name: &str| !name.contains("gpu") || id != DeviceId::Cpu;
        for (name, test) in tests.into_iter().filter(|(name, _)| applies(name)) {
            trials.push(common::trial(id, name, move |device| {
                Ok(test(device).map(|()| Completion::Completed)?)
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn random(shape: [usize; 4], rng: &mut Rng) -> Array4<bf16> {
    Array::from_shape_simple_fn(shape, || bf16::from_f32(4.0 * rng.f32() - 2.0))
}

fn the_reference_agrees_with_a_dense_mask() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let (q, kv) = (random([2, 9, 4, 8], rng), random([2, 31, 2, 8], rng));
    let (q_lens, kv_lens, starts) = ([9, 6], [31, 20], [3, 11]);
    let blocks = Array::from_shape_simple_fn([4, 5, 7], || rng.u8(..4) > 0);
    let tail = Array::from_shape_simple_fn([2, 9, 9], || rng.u8(..4) > 0);
    let dense = Array::from_shape_fn([2, 4, 9, 31], |(b, h, i, j)| {
        let (first_of_tail, key) = (kv_lens[b] - q_lens[b], j as i32);
        let chunk = |at: i32| (at - starts[b]).div_euclid(12);
        (i as i32) < q_lens[b]
            && (starts[b]..kv_lens[b]).contains(&key)
            && chunk(key) == chunk(first_of_tail + i as i32)
            && blocks[[h, i / 2, j / 5]]
            && (key < first_of_tail || tail[[b, i, (key - first_of_tail) as usize]])
    });
    let plain = Inputs::new(&q, &kv, &kv);
    let lengths = plain
        .clone()
        .q_lens(&q_lens[..])
        .kv_lens(&kv_lens[..])
        .kv_starts(&starts[..]);
    let inputs = lengths.block_mask(&blocks).tail_mask(&tail);
    let found = reference::attention(&inputs, &Options::new().chunk(12).mask_block([2, 5]))?;
    let expected = reference::attention(&plain.mask(&dense), &Options::new())?;
    assert_eq!(
        (found.out()?, found.lse()?),
        (expected.out()?, expected.lse()?)
    );
    assert!(dense.iter().filter(|&&kept| kept).count() > 100);
    Ok(())
}

/// One sequence alone and dense, and then last in a packed batch on shuffled pages, beside queries
/// whose scores would keep moving a maximum.
fn bits_do_not_depend_on_the_batch(device: &Device) -> Result<()> {
    let rng = &mut Rng::with_seed(2);
    let (sloped, level) = (Some(&[0.01_f32, 0.1, 0.003, 0.3][..]), None);
    let causal = Options::new().causal(true).batch_invariant(true);
    // A GPU splits the keys of the last three. The pages of 7 are also unaligned.
    for (queries, keys, page, slopes, options) in [
        (1, 700, 7, sloped, causal.clone()),
        (45, 700, 8, level, causal.clone()),
        (3, 700, 7, sloped, causal.clone().query_offset(900)),
        (1, 1400, 8, sloped, causal.clone()),
        (2, 1400, 7, level, causal.clone()),
        (2, 1400, 8, level, causal.softcap(30.0)),
    ] {
        let (q, k, v) = (
            random([1, queries, 4, 64], rng),
            random([1, keys, 2, 64], rng),
            random([1, keys, 2, 64], rng),
        );
        let attend = |inputs: Inputs<Tensor<'_>>| match slopes {
            Some(slopes) => device.attention::<bf16>(&inputs.alibi_slopes(slopes), &options),
            None => device.attention::<bf16>(&inputs, &options),
        };
        let alone = attend(Inputs::new(&q, &k, &v))?;

        let others = random([1, 30, 4, 64], rng).mapv(|x| x * bf16::from_f32(64.0));
        let packed = concatenate![Axis(1), others, q, others].remove_axis(Axis(0));
        let mut pages: Vec<i32> = (0..400).collect();
        rng.shuffle(&mut pages);
        let table = Array2::from_shape_vec([2, 200], pages).expect("the sizes are equal");
        let [paged_k, paged_v] = [&k, &v].map(|own| {
            let skip = page % 2;
            let mut pool = random([400, page, 2, 64 + skip], rng);
            for (j, token) in own.slice(s![0, .., .., ..]).outer_iter().enumerate() {
                pool.slice_mut(s![table[[1, j / page]], j % page, .., skip..])
                    .assign(&token);
            }
            pool.slice_move(s![.., .., .., skip..])
        });
        let (offsets, lengths) = ([0, 30, 30 + queries as i32], [1399, keys as i32]);
        let batch = Inputs::new(&packed, &paged_k, &paged_v)
            .block_table(&table)
            .kv_lens(&lengths[..]);
        let among = attend(batch.cu_seqlens_q(&offsets[..]))?;

        let own = 30..30 + queries;
        let is_hopper = matches!(device.id(), DeviceId::Cuda(_));
        assert!(among.kernel == alone.kernel || (is_hopper && alone.kernel.starts_with("masked")));
        assert_eq!(
            among.out.slice(s![own.clone(), .., ..]),
            alone.out.slice(s![0, .., .., ..])
        );
        assert_eq!(among.lse.slice(s![.., own]), alone.lse.slice(s![0, .., ..]));
    }
    Ok(())
}

fn lengths_beyond_their_room_are_named(device: &Device) -> Result<()> {
    let x = random([2, 6, 1, 8], &mut Rng::with_seed(3));
    let (dense, flags) = (Inputs::new(&x, &x, &x), Array::from_elem([2, 4, 4], true));
    let (table, keys) = (Array::from_elem([2, 1], -1), [false, false, true, false]);
    let paged = dense.clone().block_table(&table).mask(&keys[..]);
    let cases = [
        (dense.clone().q_lens(&[6, 7][..]), "q_lens[1] is 7"),
        (dense.clone().kv_starts(&[-1, 0][..]), "kv_starts[0] is -1"),
        (
            dense.q_lens(&[4, 5][..]).tail_mask(&flags),
            "4 queries, but sequence 1 has 5",
        ),
        (
            paged.clone().kv_lens(&[2, 5][..]),
            "4 keys, but sequence 1 has 5",
        ),
        // The mask hides both of the first sequence's keys, so its slot may hold anything.
        (paged.kv_lens(&[2, 3][..]), "block_table[1][0] is -1"),
    ];
    for (inputs, words) in cases {
        let error = device
            .attention::<bf16>(&inputs, &Options::new())
            .expect_err(words);
        assert!(
            error.is_bad_input() && error.to_string().contains(words),
            "{error}"
        );
    }
    Ok(())
}

/// It is for a survey of the mask, or for a deal by the lengths.
fn a_gpu_does_without_its_workspace(device: &Device) -> Result<()> {
    let (rng, stream) = (&mut Rng::with_seed(4), device.stream()?);
    // Hopper needs its splits unless there are jobs for half its multiprocessors.
    let heads = if matches!(device.id(), DeviceId::Cuda(_)) {
        66
    } else {
        1
    };
    let (q, kv) = (
        random([2, 3, 2 * heads, 64], rng),
        random([2, 2100, heads, 64], rng),
    );
    let (mask, lengths) = (Array::from_shape_fn(2100, |j| j / 300 % 2 == 0), [2100, 70]);
    let [on_q, on_kv] = [stream.upload(&q)?, stream.upload(&kv)?];
    let [on_mask, on_lengths] = [stream.upload(&mask)?, stream.upload(&lengths[..])?];
    let (host, there) = (
        Inputs::new(&q, &kv, &kv),
        Inputs::new(&on_q, &on_kv, &on_kv),
    );
    for (host, there, options) in [
        (
            host.clone().mask(&mask),
            there.clone().mask(&on_mask),
            Options::new().splits(1),
        ),
        (
            host.kv_lens(&lengths[..]),
            there.kv_lens(&on_lengths),
            Options::new(),
        ),
    ] {
        let plan = device.plan(&there, &options)?;
        assert!(plan.workspace_bytes() > 0);
        let mut out = stream.upload(&q.mapv(|_| bf16::NAN))?;
        let kernel = plan.launch(&stream, &there, Outputs::new(out.view_mut()?))?;
        match device.id() {
            DeviceId::Hip(_) => assert_eq!(kernel, format!("decode-{}-d64-16x64", DType::Bf16)),
            _ => assert!(kernel.ends_with("-d64-64x128"), "{kernel}"),
        }
        let out: ArrayD<bf16> = out.download(&stream)?;
        let exact = reference::attention(&host, &options)?;
        let report = accuracy::check(&exact, &out, None, Rule::Standard)?;
        assert!(report.passed(), "{report}");
    }
    Ok(())
}
