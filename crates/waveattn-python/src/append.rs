//! An append's tensors and options, by name.

use std::collections::HashMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use waveattn::Append;

use crate::arguments::{Given, plain};
use crate::device::{Device, Located};

macro_rules! arguments {
    ($($method:ident($($name:ident: $kind:literal by $borrow:ident),*),)*) => {
        /// As `arguments::KINDS`. A tensor that is `written` must be the caller's own, and no copy.
        pub const KINDS: &[(&str, &str)] = &[
            $($((stringify!($name), $kind),)*)*
            ("interleaved", "bool"),
            ("k_type", "str"),
            ("v_type", "str"),
        ];

        impl<'a> Named<'a, '_> {
            fn attach(&self, mut append: Append<'a>) -> PyResult<Append<'a>> {
                $(if $(self.tensors.contains_key(stringify!($name)))||* {
                    append = append.$method($(self.$borrow(stringify!($name))?),*);
                })*
                Ok(append)
            }
        }
    };
}

// Each is a method of `Append`. `Options` in `_append.py` has the hints.
arguments! {
    cache_lens(cache_lens: "indices" by read),
    cu_seqlens(cu_seqlens: "indices" by read),
    counts(counts: "indices" by read),
    block_table(block_table: "indices" by read),
    slots(slots: "indices" by read),
    positions(positions: "indices" by read),
    q_positions(q_positions: "indices" by read),
    k_scale(k_scale: "values" by read),
    v_scale(v_scale: "values" by read),
    rotary(rotary_cos: "values" by read, rotary_sin: "values" by read),
    queries(q: "values" by read, q_out: "written" by write),
    new_lens(new_lens: "written" by write),
    advance(advance: "written" by write),
    overflow(overflow: "written" by write),
}

struct Named<'a, 'py> {
    device: &'a Device,
    tensors: &'a HashMap<String, Located>,
    options: &'a Given<'py>,
}

impl<'a> Named<'a, '_> {
    fn find(&self, name: &str) -> PyResult<&'a Located> {
        let absent = || PyValueError::new_err(format!("{name} is None, but this append needs it"));
        self.tensors.get(name).ok_or_else(absent)
    }

    fn read(&self, name: &str) -> PyResult<waveattn::Tensor<'a>> {
        let (address, described) = self.find(name)?;
        // New tokens are floats, or else the cache's own bytes.
        let layout = match described.layout(name)? {
            layout if layout.dtype().size() > 1 => layout,
            _ => described.stored_layout(name, self.options)?,
        };
        self.device.read(name, *address, layout)
    }

    fn write(&self, name: &str) -> PyResult<waveattn::TensorMut<'a>> {
        let (address, described) = self.find(name)?;
        (self.device).write(name, *address, described.stored_layout(name, self.options)?)
    }
}

pub fn gather<'a>(
    device: &'a Device,
    tensors: &'a HashMap<String, Located>,
    options: &'a Given<'_>,
) -> PyResult<Append<'a>> {
    let has = |name| tensors.contains_key(name);
    if has("advance") && (has("cache_lens") || has("new_lens")) {
        let text = "advance is given, but so is cache_lens or new_lens";
        return Err(PyValueError::new_err(text));
    }
    let named = Named {
        device,
        tensors,
        options,
    };
    let (k_cache, v_cache) = (named.write("k_cache")?, named.write("v_cache")?);
    let append = named.attach(Append::new(
        named.read("k")?,
        named.read("v")?,
        k_cache,
        v_cache,
    ))?;
    Ok(
        match options.iter().find(|(name, _)| name == "interleaved") {
            Some((name, value)) => append.interleaved(plain(name, value)?),
            None => append,
        },
    )
}
