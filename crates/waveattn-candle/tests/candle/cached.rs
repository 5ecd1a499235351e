//! `CachedAttention`, whose tensors are on the host wherever it runs.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use fastrand::Rng;
use waveattn::{KvCacheConfig, Options};
use waveattn_candle::CachedAttention;

use crate::Test;
use crate::support::{Meaning, Place, expect_error, random};

pub const TESTS: &[Test] = &[
    ("cached_steps_see_all_earlier_keys", steps),
    ("a_refused_step_leaves_the_cache_as_it_was", refusals),
];

const CAPACITY: usize = 48;

fn config() -> KvCacheConfig {
    KvCacheConfig::new(waveattn::DType::F16, [2, CAPACITY, 2, 64])
}

/// One layer's tensors for a whole text.
struct Text([Tensor; 3]);

impl Text {
    fn new(seed: u64) -> Result<Text> {
        let rng = &mut Rng::with_seed(seed);
        let mut tensor =
            |heads| random(rng, &[2, CAPACITY + 1, heads, 64], DType::F16, &Device::Cpu);
        Ok(Text([tensor(6)?, tensor(2)?, tensor(2)?]))
    }

    fn part(&self, start: usize, count: usize) -> Result<[Tensor; 3]> {
        let [q, k, v] = self
            .0
            .each_ref()
            .map(|tensor| tensor.narrow(1, start, count));
        Ok([q?, k?, v?])
    }

    /// Feeds the next `count` tokens to a layer, and judges the result.
    fn feed(&self, attention: &mut CachedAttention, layer: usize, count: usize) -> Result<()> {
        let (start, causal) = (
            attention.tokens(layer).unwrap(),
            Options::new().causal(true),
        );
        let [q, k, v] = &self.part(start, count)?;
        let out = attention.forward(layer, q, k, v, &causal)?;
        let [_, all_k, all_v] = &self.part(0, start + count)?;
        Meaning::of(causal).judge([q, all_k, all_v], &out)
    }
}

fn steps(place: &Place) -> Result<()> {
    let texts = [Text::new(1)?, Text::new(2)?];
    for config in [config(), config().paged(6, 16)] {
        let mut attention = CachedAttention::new(&place.attention, 2, &config)?;
        for count in [3, 28, 1, 1, 4] {
            for (layer, text) in texts.iter().enumerate() {
                text.feed(&mut attention, layer, count)?;
                place.expect_own_kernel()?;
            }
        }
        attention.truncate(10)?;
        ensure!([0, 1, 2].map(|layer| attention.tokens(layer)) == [Some(10), Some(10), None]);
        texts[1].feed(&mut attention, 1, 2)?;
    }
    Ok(())
}

fn refusals(place: &Place) -> Result<()> {
    let (text, options) = (Text::new(3)?, Options::new());
    let mut attention = CachedAttention::new(&place.attention, 1, &config())?;
    text.feed(&mut attention, 0, 5)?;

    let [q, k, v] = &text.part(40, 1)?;
    expect_error(attention.forward(1, q, k, v, &options), &["layer is 1"])?;
    expect_error(
        attention.forward(0, q, &k.to_dtype(DType::F32)?, v, &options),
        &["k is f32"],
    )?;
    // These two are found only after the keys have been appended.
    expect_error(
        attention.forward(0, &q.narrow(2, 0, 5)?, k, v, &options),
        &["5 heads"],
    )?;
    expect_error(
        attention.forward(0, q, k, v, &Options::new().softcap(-1.0)),
        &["softcap"],
    )?;
    let [q, k, v] = &text.part(5, CAPACITY - 4)?;
    expect_error(attention.forward(0, q, k, v, &options), &["49", "48"])?;

    ensure!(attention.tokens(0) == Some(5));
    text.feed(&mut attention, 0, 1)
}
