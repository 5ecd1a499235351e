//! A value per lane, and loops over lanes compiled for the host's widest vectors.

use std::sync::LazyLock;

pub(crate) const LANES: usize = 32;
pub(crate) const ALL_LANES: u32 = u32::MAX;
pub(crate) type Lanes = [u32; LANES];

const LANE_BITS: Lanes = {
    let mut bits = [0; LANES];
    let mut lane = 0;
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

#[inline(always)]
pub(crate) fn has_lane(mask: u32, lane: usize) -> bool {
    mask & LANE_BITS[lane] != 0
}

/// `array::from_fn` as a plain loop, which is sure to be inlined into a [`vectorized`] caller.
#[inline(always)]
pub(crate) fn per_lane(value: impl Fn(usize) -> u32) -> Lanes {
    let mut lanes = [0; LANES];
    for (lane, slot) in lanes.iter_mut().enumerate() {
        *slot = value(lane);
    }
    lanes
}

/// The mask of the lanes whose value is not zero.
#[inline(always)]
pub(crate) fn nonzero_lanes(values: &Lanes) -> u32 {
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= if values[lane] != 0 {
            LANE_BITS[lane]
        } else {
            0
        };
    }
    mask
}

/// The lanes in `mask`, lowest first.
#[inline(always)]
pub(crate) fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        (mask != 0).then(|| {
            let lane = mask.trailing_zeros() as usize % LANES;
            mask &= mask - 1;
            lane
        })
    })
}

#[inline(always)]
pub(crate) fn widen(values: &Lanes) -> [u64; LANES] {
    let mut wide = [0; LANES];
    for lane in 0..LANES {
        wide[lane] = values[lane].into();
    }
    wide
}

#[derive(Clone, Copy)]
enum Level {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

static LEVEL: LazyLock<Level> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("bmi1") && has!("bmi2") {
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
            return if wide { Level::Avx512 } else { Level::Avx2 };
        }
    }
    Level::Baseline
});

/// Runs `work` compiled for the host's widest vectors. Only inlined code benefits, so mark the
/// closure and its hot callees `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn baseline<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
    fn avx2<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,bmi1,bmi2,avx512f,avx512bw,avx512vl,avx512dq")]
    fn avx512<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    match *LEVEL {
        Level::Baseline => baseline(work),
        // SAFETY: this level is chosen only when the host has every feature that `avx2` enables.
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => unsafe { avx2(work) },
        // SAFETY: this level is chosen only when the host has every feature that `avx512` enables.
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => unsafe { avx512(work) },
    }
}
