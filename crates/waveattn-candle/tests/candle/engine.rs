//! The example's engine, against unbatched generation.

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use fastrand::Rng;
use waveattn::{DType, DeviceId};

use crate::Test;
use crate::models::{Steps, compare, seeded_llama};
use crate::runner::{Bounds, Runner};
use crate::scheduler::{Request, Totals, serve};
use crate::support::Place;

pub const TESTS: &[Test] = &[("the_engine_answers_as_unbatched_generation", engine)];

/// The pool holds only some of the requests at once, and the prefix ends inside a page.
const BOUNDS: Bounds = Bounds {
    sequences: 4,
    length: 96,
    step_tokens: 12,
    pages: 13,
    page_size: 8,
};

fn answer(runner: &mut Runner, requests: &[Request]) -> Result<(Vec<Steps>, Totals)> {
    let mut answers = vec![Steps::new(); requests.len()];
    let totals = serve(runner, requests, None, |n, token, logits| {
        answers[n].push((token, logits))
    })?;
    ensure!(
        runner.cache.free_pages() == Some(BOUNDS.pages),
        "pages were lost"
    );
    Ok((answers, totals))
}

fn engine(place: &Place) -> Result<()> {
    let (device, rng) = (&place.attention, &mut Rng::with_seed(9));
    let model = seeded_llama(&Device::Cpu, candle_core::DType::F32)?;
    let mut tokens = |count| Vec::from_iter((0..count).map(|_| rng.u32(..200)));
    let prefix = tokens(21);
    let requests = [[1, 9], [40, 4], [5, 1], [14, 7], [2, 12]].map(|[own, most]| Request {
        prompt: [prefix.clone(), tokens(own)].concat(),
        most,
    });

    let mut runner = Runner::new(&model, device, [DType::F16; 2], BOUNDS)?;
    let (kernel, is_cpu) = (runner.plan.kernel(), device.id() == DeviceId::Cpu);
    ensure!(
        kernel.contains(if is_cpu { "cpu-" } else { "mixed" }),
        "{kernel} ran"
    );
    ensure!(runner.graphs.len() == if is_cpu { 0 } else { 2 });
    let (answers, totals) = answer(&mut runner, &requests)?;
    let own: usize = requests
        .iter()
        .map(|r| r.prompt.len() - 21 + r.most - 1)
        .sum();
    ensure!(
        (totals.prefix_tokens, totals.tokens) == (21, 21 + own),
        "{totals:?}"
    );
    ensure!(
        totals.most_sequences == 3 && totals.steps < 30,
        "{totals:?}"
    );
    for (request, steps) in requests.iter().zip(&answers) {
        ensure!(steps.len() == request.most);
        compare(&model, candle_core::DType::F16, &request.prompt, steps)?;
    }

    // candle has no such cache, so here the engine is held against itself.
    for types in [[DType::Q8_0, DType::Q4_0], [DType::F8E4M3; 2]] {
        let mut runner = Runner::new(&model, device, types, BOUNDS)?;
        let text = |steps: &Steps| Vec::from_iter(steps.iter().map(|step| step.0));
        for (request, batched) in requests.chunks(1).zip(answer(&mut runner, &requests)?.0) {
            let alone = answer(&mut runner, request)?.0;
            ensure!(text(&alone[0]) == text(&batched), "{types:?}");
        }
    }

    let endless = Request {
        prompt: prefix,
        most: 90,
    };
    let refusal = answer(&mut runner, &[endless])
        .err()
        .context("it was served")?;
    ensure!(
        refusal.to_string().contains("request 0 has 21 + 90 tokens"),
        "{refusal}"
    );
    Ok(())
}
