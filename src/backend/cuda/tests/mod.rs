//! What needs no GPU: the choice of kernel and geometry, and the report of an absent device.

mod on_gpu;

use super::driver::Hopper;
use super::geometry::Geometry;
use crate::backend::gpu::select::eligible;
use crate::backend::gpu::{Jobs, Prelude};
use crate::kernels::args::{
    BARE_FORM, BIASED_FORM, CAPPED_FORM, NO_FORM, SCALED_FORM, SLOPED_FORM, Tiling,
};
use crate::kernels::hopper::TABLE;
use crate::problem::Problem;
use crate::{DType, Device, DeviceId, DeviceInfo, Error, Inputs, Layout, Options, Result};

struct Choice {
    name: &'static str,
    jobs: Jobs,
    geometry: Geometry,
    tiling: Tiling,
}

fn h100() -> DeviceInfo {
    DeviceInfo {
        id: DeviceId::Cuda(0),
        compute_units: 132,
        cache_bytes: Some(50 << 20),
        ..Device::cpu().info().clone()
    }
}

fn choose(inputs: &Inputs<Layout>, options: &Options) -> Result<Choice> {
    choose_named("", inputs, options)
}

/// The first of the eligible kernels whose name ends in `ending`.
fn choose_named(ending: &str, inputs: &Inputs<Layout>, options: &Options) -> Result<Choice> {
    let problem = Problem::new(inputs, options)?;
    let kernels = eligible::<Hopper>(&problem, &Vec::from_iter(&*TABLE), &h100())?;
    let kernel = kernels.iter().find(|k| k.name.ends_with(ending)).unwrap();
    let (jobs, geometry) = Geometry::new(&problem, kernel, &h100())?;
    Ok(Choice {
        name: &kernel.name,
        tiling: geometry.tiling(&jobs),
        jobs,
        geometry,
    })
}

fn dense(q: [usize; 4], kv: [usize; 4]) -> Inputs<Layout> {
    let layout = |shape: [usize; 4]| Layout::contiguous(DType::Bf16, &shape).unwrap();
    Inputs::from_layouts(layout(q), layout(kv), layout(kv))
}

/// One query in each sequence, and V as a view of K.
fn latent(batch: usize, heads: usize, keys: usize) -> Inputs<Layout> {
    let q = Layout::contiguous(DType::Bf16, &[batch, 1, heads, 576]).unwrap();
    let k = Layout::contiguous(DType::Bf16, &[batch, keys, 1, 576]).unwrap();
    let v = Layout::strided(DType::Bf16, &[batch, keys, 1, 512], k.strides()).unwrap();
    Inputs::from_layouts(q, k, v)
}

fn paged(page_size: usize) -> Inputs<Layout> {
    let indices = |shape: &[usize]| Layout::contiguous(DType::I32, shape).unwrap();
    dense([4, 1, 32, 128], [1000, page_size, 8, 128])
        .kv_lens(indices(&[4]))
        .block_table(indices(&[4, 250]))
}

#[test]
fn decode_packs_heads_and_fills_the_chip() {
    let Choice {
        name,
        jobs,
        geometry,
        tiling,
    } = choose(&dense([1, 1, 32, 128], [1, 32768, 8, 128]), &Options::new()).unwrap();
    assert!(name.starts_with("decode-bf16-d128"));
    assert_eq!(
        (tiling.packed_heads, jobs.splits, geometry.blocks.count),
        (4, 16, 128)
    );
}

#[test]
fn a_quantised_call_is_direct_while_it_has_few_rows() {
    let name = |queries, options: &Options| {
        let q = Layout::contiguous(DType::Bf16, &[2, queries, 32, 128]).unwrap();
        let kv = Layout::contiguous(DType::Q4_0, &[2, 8192, 8, 72]).unwrap();
        choose(&Inputs::from_layouts(q, kv.clone(), kv), options)
            .unwrap()
            .name
    };
    let (plain, invariant) = (Options::new(), Options::new().batch_invariant(true));
    assert_eq!(
        [name(1, &plain), name(8, &plain)],
        ["mixed-bf16-d128-16x128"; 2]
    );
    assert_eq!(
        [name(9, &plain), name(1, &invariant)],
        ["mixed-bf16-d128-128x96"; 2]
    );
}

#[test]
fn even_jobs_fill_their_last_round() {
    let inputs = dense([32, 1, 32, 128], [32, 4096, 8, 128]);
    let Choice { jobs, geometry, .. } = choose(&inputs, &Options::new()).unwrap();
    assert_eq!((jobs.count, geometry.blocks.count), (256, 128));
}

#[test]
fn a_ragged_batch_is_dealt_in_the_shares_of_an_even_one() {
    let shares = |batch, keys, options: &Options| {
        let lengths = Layout::contiguous(DType::I32, &[batch]).unwrap();
        let inputs = dense([batch, 1, 32, 128], [batch, keys, 8, 128]).kv_lens(lengths);
        let jobs = choose(&inputs, options).unwrap().jobs;
        match jobs.prelude {
            Some(Prelude::Deal(deal)) => Some((deal.shares, jobs.needs_workspace)),
            _ => None,
        }
    };
    let plain = Options::new();
    // Five splits of each sequence, and then three jobs for every two blocks.
    assert_eq!(shares(8, 16384, &plain), Some((40, true)));
    assert_eq!(shares(64, 16384, &plain), Some((25, false)));
    assert_eq!(
        [shares(64, 1024, &plain), shares(1, 16384, &plain)],
        [None; 2]
    );
    assert_eq!(shares(8, 16384, &plain.clone().splits(3)), None);
    // Only a sequence's own lengths may decide how an invariant call cuts it.
    let invariant = plain.batch_invariant(true);
    assert_eq!(shares(1, 16384, &invariant), Some((i32::MAX, true)));
}

#[test]
fn each_change_to_the_scores_has_its_form() {
    let shape = [2, 1024, 16, 128];
    let layout = |dtype, shape: &[usize]| Layout::contiguous(dtype, shape).unwrap();
    let masked = |dtype| dense(shape, shape).mask(layout(dtype, &[16, 1024, 1024]));
    let sloped = dense(shape, shape).alibi_slopes(layout(DType::F32, &[16]));
    let capped = |cap| Options::new().softcap(cap);
    for (inputs, options, forms) in [
        (dense(shape, shape), capped(50.0), [CAPPED_FORM, NO_FORM]),
        (dense(shape, shape), capped(500.0), [NO_FORM; 2]),
        (sloped.clone(), Options::new(), [SLOPED_FORM, NO_FORM]),
        (sloped, capped(50.0), [NO_FORM; 2]),
        (masked(DType::Bool), Options::new(), [BARE_FORM, NO_FORM]),
        (
            masked(DType::Bf16),
            Options::new(),
            [SCALED_FORM, BIASED_FORM],
        ),
        (masked(DType::F32), Options::new(), [SCALED_FORM, NO_FORM]),
    ] {
        let Choice {
            name, jobs, tiling, ..
        } = choose(&inputs, &options).unwrap();
        assert_eq!(name, "masked-bf16-d128-128x128");
        assert_eq!([tiling.whole_form, tiling.masked_form], forms);
        assert_eq!(
            matches!(jobs.prelude, Some(Prelude::Survey(_))),
            inputs.mask.is_some()
        );
        assert!(!jobs.needs_workspace);
    }
}

#[test]
fn invariant_calls_take_one_consumer_only_if_every_sequence_fits_it() {
    let kernel = |queries| {
        let inputs = dense([2, queries, 32, 128], [2, 512, 8, 128]);
        choose(&inputs, &Options::new().batch_invariant(true))
            .unwrap()
            .name
    };
    assert_eq!(kernel(16), "masked-bf16-d128-64x128");
    assert_eq!(kernel(17), "masked-bf16-d128-128x128");
}

#[test]
fn short_tiles_are_for_short_prompts() {
    let kernel = |q, kv| choose(&dense(q, kv), &Options::new()).unwrap().name;
    let (prompt, square) = ([2, 77, 10, 64], [16, 256, 16, 64]);
    assert_eq!(kernel([2, 4096, 10, 64], prompt), "prefill-bf16-d64-128x80");
    assert_eq!(kernel(square, square), "prefill-bf16-d64-128x128");
}

#[test]
fn small_calls_take_tiles_of_64_rows() {
    let kernel = |tokens, head_dim| {
        let inputs = dense([1, tokens, 32, head_dim], [1, tokens, 8, head_dim]);
        choose(&inputs, &Options::new().causal(true)).unwrap().name
    };
    assert_eq!(kernel(100, 128), "decode-bf16-d128-64x64");
    assert_eq!(kernel(300, 128), "decode-bf16-d128-64x64");
    assert_eq!(kernel(512, 128), "prefill-bf16-d128-128x128");
    assert_eq!(kernel(100, 160), "decode-bf16-d160-64x64");
}

#[test]
fn head_size_160_may_still_name_the_kernels_for_256() {
    let inputs = dense([8, 1024, 8, 160], [8, 1024, 8, 160]);
    let name = |ending| choose_named(ending, &inputs, &Options::new()).unwrap().name;
    assert_eq!(name(""), "prefill-bf16-d160-128x96");
    assert_eq!(name("128x80"), "prefill-bf16-d256-128x80");
    assert_eq!(name("64x32"), "decode-bf16-d256-64x32");
}

#[test]
fn the_latent_kernel_is_for_values_that_lie_in_the_keys() {
    let kernel = |inputs| choose(&inputs, &Options::new()).unwrap().name;
    assert_eq!(kernel(latent(32, 16, 4096)), "latent-bf16-d576-64x64");
    let layout = |shape: [usize; 4]| Layout::contiguous(DType::Bf16, &shape).unwrap();
    for width in [512, 576] {
        let [q, k, v] = [[32, 1, 16, 576], [32, 4096, 1, 576], [32, 4096, 1, width]].map(layout);
        let apart = Inputs::from_layouts(q, k, v);
        assert_eq!(kernel(apart), "general-bf16-d576-64x32");
    }
}

#[test]
fn a_cluster_shares_out_heads_if_it_can_and_otherwise_tokens() {
    let cover = |inputs| {
        let Choice { jobs, geometry, .. } =
            choose_named("cluster2", &inputs, &Options::new().splits(1)).unwrap();
        (jobs.streams, jobs.query_tiles, geometry.blocks.count)
    };
    assert_eq!(cover(latent(3, 128, 4096)), (3, 1, 6));
    // Nine tiles of 128 tokens, so the last pair has rows for one block.
    let odd = [1, 1100, 3, 128];
    assert_eq!(cover(dense(odd, odd)), (3, 5, 30));
}

#[test]
fn clusters_and_short_tiles_of_wide_heads_are_left_to_tuning() {
    let kernel = |inputs| choose(&inputs, &Options::new().causal(true)).unwrap().name;
    assert_eq!(kernel(latent(8, 128, 8192)), "latent-bf16-d576-64x64");
    for (batch, tokens, heads) in [(4, 1024, 32), (1, 4096, 128)] {
        let layout = |width| Layout::contiguous(DType::Bf16, &[batch, tokens, heads, width]);
        let [q, k, v] = [192, 192, 128].map(|width| layout(width).unwrap());
        let inputs = Inputs::from_layouts(q, k, v);
        assert_eq!(kernel(inputs), "prefill-bf16-d192-128x128");
    }
}

#[test]
fn boxes_stay_within_short_tensors() {
    let inputs = dense([2, 3, 8, 64], [2, 77, 2, 64]);
    let tiling = choose(&inputs, &Options::new()).unwrap().tiling;
    assert_eq!((tiling.group_tokens, tiling.box_keys), (3, 77));
}

#[test]
fn tall_tiles_are_chosen_where_the_diagonal_wastes_little_of_them() {
    let kernel = |batch, length| {
        let shape = [batch, length, 32, 64];
        let choice = choose(&dense(shape, shape), &Options::new().causal(true));
        choice.unwrap().name
    };
    assert_eq!(kernel(16, 1024), "prefill-bf16-d64-128x128");
    assert_eq!(kernel(4, 4096), "prefill-bf16-d64-192x96");
}

#[test]
fn only_unequal_jobs_need_a_counter() {
    let inputs = dense([4, 4096, 16, 128], [4, 4096, 16, 128]);
    let bytes = |options| choose(&inputs, &options).unwrap().jobs.workspace_bytes;
    assert_eq!(
        (bytes(Options::new()), bytes(Options::new().causal(true))),
        (0, 4)
    );
}

#[test]
fn only_long_jobs_flush_their_sums() {
    let flush_span = |keys, splits| {
        let inputs = dense([1, 4096, 16, 128], [1, keys, 16, 128]);
        let geometry = choose(&inputs, &Options::new().splits(splits))
            .unwrap()
            .geometry;
        geometry.flush_offset.map(|_| geometry.flush_steps)
    };
    assert_eq!(
        [flush_span(32768, 1), flush_span(32769, 1)],
        [None, Some(256)]
    );
    assert_eq!(
        [flush_span(65536, 2), flush_span(65537, 2)],
        [None, Some(256)]
    );
}

#[test]
fn empty_calls_with_huge_axes_are_planned() {
    let none = [0, 1 << 29, 1, 64];
    let lengths = Layout::contiguous(DType::I32, &[1 << 20]).unwrap();
    let no_queries = dense([1 << 20, 0, 1 << 24, 64], [1 << 20, 1, 1, 64]).kv_lens(lengths);
    for inputs in [dense(none, none), no_queries] {
        let choice = choose(&inputs, &Options::new().splits(4096)).unwrap();
        assert_eq!(choice.geometry.blocks.count, 0);
    }
}

#[test]
fn pages_go_through_tma_when_a_box_fits_them() {
    for (page_size, kind, box_keys) in [
        (16, "decode", 16),
        (24, "decode", 8),
        (256, "decode", 64),
        (5, "masked-bf16-d128-64x", 0),
    ] {
        let Choice { name, tiling, .. } = choose(&paged(page_size), &Options::new()).unwrap();
        assert!(name.starts_with(kind), "{}", name);
        assert_eq!(tiling.box_keys, box_keys);
    }
}

#[test]
fn what_no_kernel_takes_is_unsupported() {
    let error = choose(&dense([1, 1, 1, 1024], [1, 1, 1, 1024]), &Options::new())
        .err()
        .unwrap();
    assert!(
        matches!(error, Error::Unsupported { .. }) && error.to_string().contains("1024"),
        "{error}"
    );
}

#[test]
fn an_absent_gpu_is_a_typed_error() {
    let error = Device::open(DeviceId::Cuda(4096)).unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error}");
    assert!(
        error.to_string().starts_with("cuda:4096 is not available"),
        "{error}"
    );
}
