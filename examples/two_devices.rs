//! Two devices each attend to half of the keys, at the same time, and the results are merged.
//!
//! Usage: `two_devices [DEVICE [DEVICE]]`, such as `two_devices hip:0 hip:1`. The default is the CPU.

use waveattn::accuracy::{self, Rule};
use waveattn::half::bf16;
use waveattn::ndarray::{Array4, s};
use waveattn::{Device, Inputs, Options, Result, merge, reference};

const QUERIES: usize = 200;
const KEYS: usize = 300;

fn main() -> Result<()> {
    let open = |argument| {
        Device::open(
            std::env::args()
                .nth(argument)
                .unwrap_or("cpu".into())
                .parse()?,
        )
    };
    let (first, second) = (open(1)?, open(2)?);

    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |length, heads| {
        Array4::from_shape_simple_fn([1, length, heads, 64], || {
            bf16::from_f32(4.0 * rng.f32() - 2.0)
        })
    };
    let (q, k, v) = (random(QUERIES, 4), random(KEYS, 2), random(KEYS, 2));
    let causal = Options::new().causal(true);

    let attend = |device: &Device, keys: std::ops::Range<usize>| {
        // A part numbers its keys from 0, so the queries' positions shift by as much.
        let offset = (KEYS - QUERIES) as i64 - keys.start as i64;
        let part = s![.., keys, .., ..];
        let inputs = Inputs::new(&q, k.slice(part), v.slice(part));
        let result = device.attention::<bf16>(&inputs, &causal.clone().query_offset(offset));
        result.inspect(|result| println!("{} ran {}", device.id(), result.kernel))
    };
    let (early, late) = std::thread::scope(|scope| {
        let early = scope.spawn(|| attend(&first, 0..KEYS / 2));
        let late = attend(&second, KEYS / 2..KEYS);
        (early.join().unwrap(), late)
    });
    // An engine would gather the parts with its own collective, and call `Stream::merge`.
    let parts = [early?, late?];
    let whole = merge(
        &parts
            .each_ref()
            .map(|part| (part.out.view(), part.lse.view())),
    )?;

    let exact = reference::attention(&Inputs::new(&q, &k, &v), &causal)?;
    let report = accuracy::check(
        &exact,
        &whole.out,
        Some((&whole.lse).into()),
        Rule::Standard,
    )?;
    println!("merged: {report}");
    assert!(report.passed());
    Ok(())
}
