//! The processor's peak rate of multiply-adds on all of rayon's threads, for
//! `waveattn bench --peak`. Run it with `cargo bench --bench cpu_peak`.

use std::hint::black_box;
use std::time::Instant;

/// Independent sums, enough to fill two pipes of six cycles or four of three.
#[cfg(target_arch = "x86_64")]
const CHAINS: usize = 12;
#[cfg(not(target_arch = "x86_64"))]
const CHAINS: usize = 24;
const STEPS: usize = 5_000_000;

/// Times an instruction that does `$products` multiply-adds, if the processor has it.
macro_rules! peak {
    ($name:literal, $present:expr, $features:literal, $products:literal, $value:expr, $step:expr) => {{
        #[target_feature(enable = $features)]
        fn spin() {
            let (value, step) = (black_box($value), $step);
            let mut sums = black_box([value; CHAINS]);
            for _ in 0..STEPS {
                sums.iter_mut().for_each(|sum| *sum = step(value, *sum));
            }
            black_box(sums);
        }
        if $present {
            // SAFETY: the processor has just been seen to have the features.
            report($name, $products, || unsafe { spin() });
        }
    }};
}

fn report(name: &str, products: usize, spin: fn()) {
    let mut seconds = [(); 21].map(|()| {
        let start = Instant::now();
        rayon::broadcast(|_| spin());
        start.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    let threads = rayon::current_num_threads();
    let teraflops = (2 * products * CHAINS * STEPS * threads) as f64 / 1e12;
    let [best, median] = [seconds[0], seconds[seconds.len() / 2]].map(|time| teraflops / time);
    println!("{name:12} {threads} threads: {median:.3} TFLOP/s, at best {best:.3}");
}

fn main() {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        peak!(
            "avx2",
            is_x86_feature_detected!("fma"),
            "fma",
            8,
            _mm256_set1_ps(0.3),
            |x, sum| _mm256_fmadd_ps(x, x, sum)
        );
        peak!(
            "avx512",
            is_x86_feature_detected!("avx512f"),
            "avx512f",
            16,
            _mm512_set1_ps(0.3),
            |x, sum| _mm512_fmadd_ps(x, x, sum)
        );
        peak!(
            "avx512-bf16",
            is_x86_feature_detected!("avx512bf16"),
            "avx512f,avx512bf16",
            32,
            _mm512_set1_ps(0.3),
            |x, sum| {
                let pairs = _mm512_cvtne2ps_pbh(x, x);
                _mm512_dpbf16_ps(sum, pairs, pairs)
            }
        );
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::aarch64::*;
        peak!("neon", true, "neon", 4, vdupq_n_f32(0.3), |x, sum| {
            vfmaq_f32(sum, x, x)
        });
    }
}
