//! The types that keys and values are stored in, where those are not the queries'.

use clap::ValueEnum;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use waveattn::DType;

use super::Array;
use super::recipe::Recipe;

/// `k` and `v`, each with the name of its scale and of the flag that gives its type.
pub const STORED: [[&str; 3]; 2] = [["k", "k_scale", "k-type"], ["v", "v_scale", "v-type"]];

/// A type of keys or values, as flags and tables name it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum StoredType {
    F16,
    Bf16,
    F32,
    Fp8,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl From<StoredType> for DType {
    fn from(stored: StoredType) -> DType {
        match stored {
            StoredType::F16 => DType::F16,
            StoredType::Bf16 => DType::Bf16,
            StoredType::F32 => DType::F32,
            StoredType::Fp8 => DType::F8E4M3,
            StoredType::Q8_0 => DType::Q8_0,
            StoredType::Q4_0 => DType::Q4_0,
        }
    }
}

impl Recipe {
    /// With K and V in these types, as far as it can be: `fp8` stands in for blocks that do not fit
    /// the head size, and a V that lies in K has the type of K.
    pub fn stored_as(self, [k, v]: [DType; 2]) -> Self {
        let fit = |dtype: DType, sizes: &[usize]| {
            let fits = sizes.iter().all(|&size| dtype.stored_width(size).is_some());
            if fits { dtype } else { DType::F8E4M3 }
        };
        let sizes = [self.head_dim, self.head_dim_v];
        let kv_types = match self.v_in_k {
            true => [fit(if k == self.dtype { v } else { k }, &sizes); 2],
            false => [fit(k, &sizes[..1]), fit(v, &sizes[1..])],
        };
        Recipe { kv_types, ..self }
    }

    /// Most `fp8` tensors have a scale, of either sign and in any of the shapes that broadcast.
    pub(super) fn scales(&self, rng: &mut Rng) -> Vec<(&'static str, Array)> {
        let (batch, heads) = (self.lengths.len(), self.heads_kv);
        let shapes: [&[usize]; 6] = [
            &[batch, heads],
            &[batch, heads],
            &[batch, 1],
            &[heads],
            &[1],
            &[],
        ];
        let mut scales = Vec::new();
        for ([_, name, _], dtype) in STORED.into_iter().zip(self.kv_types) {
            if dtype == DType::F8E4M3
                && let Some(shape) = shapes.get(rng.usize(..=shapes.len()))
            {
                let scale = |_| (0.3 + rng.f64()) * [1.0, 1.0, 1.0, -1.0][rng.usize(..4)];
                scales.push((name, Array::from_fn(DType::F32, shape, scale)));
            }
        }
        scales
    }
}
