//! Causal attention on `ndarray` arrays, on the CPU.

use waveattn::ndarray::{Array4, s};
use waveattn::{Options, attention};

fn main() -> waveattn::Result<()> {
    // The axes are batch, length, heads and head size. Four query heads share each K/V head.
    let q = Array4::<f32>::ones([1, 5, 8, 64]);
    let k = Array4::<f32>::ones([1, 5, 2, 64]);
    let v = Array4::from_shape_fn([1, 5, 2, 64], |(_, token, _, _)| token as f32);
    let out = attention(q.view(), k.view(), v.view(), &Options::new().causal(true))?;
    println!("{:.1}", out.slice(s![0, .., 0, 0]));

    // All the scores are equal, so each token gets the mean of the values so far.
    assert!((out[[0, 4, 0, 0]] - 2.0).abs() < 1e-4);
    Ok(())
}
