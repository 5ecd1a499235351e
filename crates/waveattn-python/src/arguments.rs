//! A call's tensors and options, by name.

use std::any::type_name;
use std::str::FromStr;

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use waveattn::{DType, Inputs, Layout, Options};

use crate::error::raised;

macro_rules! arguments {
    ($($tensor:ident: $holds:literal,)* ; $($option:ident: $kind:literal by $read:expr,)*) => {
        /// Each optional argument and its kind. The package builds its operator's schema from this.
        pub const KINDS: &[(&str, &str)] = &[
            $((stringify!($tensor), $holds),)*
            $((stringify!($option), $kind),)*
            ("k_type", "str"),
            ("v_type", "str"),
        ];

        pub fn attach<T>(inputs: Inputs<T>, name: &str, tensor: T) -> PyResult<Inputs<T>> {
            match name {
                $(stringify!($tensor) => Ok(inputs.$tensor(tensor)),)*
                _ => Err(PyTypeError::new_err(format!("there is no tensor named {name}"))),
            }
        }

        pub fn set(options: Options, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Options> {
            match name {
                $(stringify!($option) => Ok(options.$option($read(name, value)?)),)*
                "k_type" | "v_type" => Ok(options),
                _ => Err(PyTypeError::new_err(format!("there is no option named {name}"))),
            }
        }
    };
}

// Each is named as its method of `Inputs` or `Options`. `Options` in `_attention.py` has its hint.
arguments! {
    q_lens: "indices",
    kv_lens: "indices",
    kv_starts: "indices",
    cu_seqlens_q: "indices",
    cu_seqlens_k: "indices",
    block_table: "indices",
    mask: "values",
    block_mask: "values",
    tail_mask: "values",
    alibi_slopes: "values",
    sinks: "values",
    k_scale: "values",
    v_scale: "values",
    ;
    causal: "bool" by plain,
    query_offset: "SymInt" by plain,
    window_left: "SymInt" by plain,
    window_right: "SymInt" by plain,
    chunk: "SymInt" by plain,
    mask_block: "SymInt[]" by pair,
    batch_invariant: "bool" by plain,
    scale: "float" by plain,
    softcap: "float" by plain,
    splits: "SymInt" by plain,
    schedule: "str" by parsed,
    kernel: "str" by plain::<String>,
}

pub fn plain<'py, T: FromPyObjectOwned<'py>>(name: &str, value: &Bound<'py, PyAny>) -> PyResult<T> {
    value.extract::<T>().map_err(|error| {
        let kind = type_name::<T>().rsplit(':').next().unwrap_or_default();
        match Into::<PyErr>::into(error).is_instance_of::<PyOverflowError>(value.py()) {
            true => PyValueError::new_err(format!("{name} is {value:?}, but must fit in {kind}")),
            false => PyTypeError::new_err(format!("{name} is {value:?}, but must be {kind}")),
        }
    })
}

fn pair(name: &str, value: &Bound<'_, PyAny>) -> PyResult<[u64; 2]> {
    let rule = |_| format!("{name} is {value:?}, but must be two positive whole numbers");
    value.extract().map_err(rule).map_err(PyValueError::new_err)
}

fn parsed<T: FromStr<Err = waveattn::Error>>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    plain::<String>(name, value)?.parse().map_err(raised)
}

/// Options by their names.
pub type Given<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// An element type by PyTorch's name, a shape, and strides in elements.
#[derive(FromPyObject)]
pub struct Described(String, Vec<usize>, Vec<isize>);

impl Described {
    pub fn layout(&self, name: &str) -> PyResult<Layout> {
        let dtype = match self.0.as_str() {
            "float16" => DType::F16,
            "bfloat16" => DType::Bf16,
            "float32" => DType::F32,
            "int32" => DType::I32,
            "bool" => DType::Bool,
            "uint8" => DType::U8,
            "float8_e4m3fn" => DType::F8E4M3,
            other => {
                let text = format!("{name} is {other}, but waveattn has no such type");
                return Err(PyTypeError::new_err(text));
            }
        };
        Layout::strided(dtype, &self.1, &self.2).map_err(raised)
    }

    /// The layout of a tensor that `k_type` or `v_type` among the options may be about.
    pub fn stored_layout(&self, name: &str, options: &Given<'_>) -> PyResult<Layout> {
        let (layout, side) = (self.layout(name)?, name.trim_end_matches("_cache"));
        let is_own = |option: &str| option.strip_suffix("_type") == Some(side);
        let Some((option, value)) = options.iter().find(|(option, _)| is_own(option)) else {
            return Ok(layout);
        };
        let text = plain::<String>(option, value)?;
        let types = [DType::F8E4M3, DType::Q8_0, DType::Q4_0];
        match types.into_iter().find(|dtype| dtype.to_string() == text) {
            Some(dtype) if [DType::U8, dtype].contains(&layout.dtype()) => {
                layout.with_dtype(dtype).map_err(raised)
            }
            Some(_) => Err(PyTypeError::new_err(format!(
                "{option} is {value:?}, but {name} is {} and not uint8",
                self.0
            ))),
            None => Err(PyValueError::new_err(format!(
                "{option} is {value:?}, but must be 'fp8', 'q8_0' or 'q4_0'"
            ))),
        }
    }
}
