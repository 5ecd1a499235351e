//! Checks that an append's tensors fit each other, and describes them to a kernel.

use super::Append;
use crate::kernels::args::{AppendArgs, AppendPart, MAX_LENGTH, Rotary, Sequences, Table};
use crate::layout::Axes;
use crate::problem::{
    check_offsets, expect_dtype, expect_shape, packed_batch, paged_capacity, rows, scale_table,
    stride_from_end, table,
};
use crate::{DType, DeviceId, Error, Result, Tensor};

const FLOATS: &[DType] = &[DType::F16, DType::Bf16, DType::F32];

type Optional<'a> = Option<Tensor<'a>>;

impl Append<'_> {
    pub(super) fn bind(&self, device: DeviceId) -> Result<AppendArgs> {
        self.check_each(device)?;
        let given = &self.optional;
        let mut sequences = self.sequences()?;
        let (batch, rotary) = (sequences.batch as usize, self.rotary_tables()?);
        let per_sequence = |name, tensor: &Optional<'_>| {
            if let Some(tensor) = tensor {
                expect_shape(name, tensor.layout(), &[batch], "one per sequence")?;
            }
            Ok(optional_table(tensor))
        };
        sequences.kv_lens = per_sequence("cache_lens", &given.cache_lens)?;

        let positions = per_token("positions", &given.positions, &self.k)?;
        let k = self.stored(
            ["k", "k_cache", "k_scale"],
            [&self.k, &self.k_cache],
            &given.k_scale,
            batch,
        )?;
        let v = self.stored(
            ["v", "v_cache", "v_scale"],
            [&self.v, &self.v_cache],
            &given.v_scale,
            batch,
        )?;
        let mut parts = [self.turned(k)?, v, self.turned_queries()?];
        (parts[0].positions, parts[1].positions) = (positions, positions);
        sequences.len_q = k.tokens.max(parts[2].tokens);

        if let (Some(offsets), DeviceId::Cpu) = (&given.cu_seqlens, device) {
            check_offsets("cu_seqlens", &offsets.to_view("cu_seqlens")?, "k", k.tokens)?;
        }
        Ok(AppendArgs {
            parts,
            sequences,
            rotary,
            counts: per_sequence("counts", &given.counts)?,
            slots: per_token("slots", &given.slots, &self.k)?,
            new_lens: per_sequence("new_lens", &given.new_lens)?,
            overflow: per_sequence("overflow", &given.overflow)?,
        })
    }

    /// What can be said of each tensor by itself, and of which others are given.
    fn check_each(&self, device: DeviceId) -> Result<()> {
        let given = &self.optional;
        let is_packed = given.cu_seqlens.is_some() || self.k.layout().shape().len() == 3;
        for (name, tensor) in self.tensors() {
            tensor.expect_on(name, device)?;
            let (layout, shape) = (tensor.layout(), tensor.layout().shape());
            let (rank, axes) = match name {
                "k" | "v" | "q" | "q_out" if is_packed => {
                    (3, "[tokens, heads, head size], as k is packed")
                }
                "k" | "v" | "q" | "q_out" => (4, "[batch, tokens, heads, head size]"),
                "k_cache" | "v_cache" => (4, "[batch or pages, tokens, heads, head size]"),
                "rotary_cos" | "rotary_sin" => (2, "[positions, pairs]"),
                _ => (shape.len(), ""),
            };
            if shape.len() != rank {
                return Err(Error::shape(name, shape, format!("must be {axes}")));
            }
            if shape.iter().any(|&extent| extent > MAX_LENGTH as usize) {
                return Err(Error::shape(
                    name,
                    shape,
                    format!("no axis may exceed {MAX_LENGTH}"),
                ));
            }
            match name {
                "k" | "v" | "k_cache" | "v_cache" if layout.dtype().is_quantised() => {}
                "k_cache" | "v_cache" if !FLOATS.contains(&layout.dtype()) => {
                    let rule = "must be f16, bf16, f32, fp8, q8_0 or q4_0";
                    return Err(Error::dtype(name, layout.dtype(), rule));
                }
                "k_scale" | "v_scale" => expect_dtype(name, layout, &[DType::F32])?,
                _ if axes.is_empty() => expect_dtype(name, layout, &[DType::I32])?,
                _ => expect_dtype(name, layout, FLOATS)?,
            }
            let rule = match name {
                "slots" if given.block_table.is_some() => "it cannot be combined with block_table",
                "q_positions" if given.q.is_none() => "there are no queries",
                "q" | "positions" if given.rotary_cos.is_none() => "it needs rotary tables too",
                _ => continue,
            };
            return Err(Error::value(name, "given", rule));
        }
        Ok(())
    }

    /// All but the lengths, old and new.
    fn sequences(&self) -> Result<Sequences> {
        let (given, cache) = (&self.optional, self.k_cache.layout().shape());
        let batch = match (&given.cu_seqlens, self.k.layout().shape()) {
            (Some(offsets), _) => packed_batch("cu_seqlens", offsets.layout())?,
            (None, &[batch, _, _, _]) => batch,
            (None, _) => 1,
        };
        let capacity = match &given.block_table {
            Some(table) => paged_capacity("k_cache", table.layout(), batch, cache)?,
            None if given.slots.is_some() => MAX_LENGTH as usize,
            None if cache[0] == batch => cache[1],
            None => {
                let rule = format!("without block_table or slots its batch must be k's, {batch}");
                return Err(Error::shape("k_cache", cache, rule));
            }
        };
        Ok(Sequences {
            cu_seqlens_q: optional_table(&given.cu_seqlens),
            block_table: optional_table(&given.block_table),
            batch: batch as i32,
            len_k: capacity as i32,
            pages: if cache[1] == 0 { 0 } else { cache[0] as i32 },
            page_size: cache[1].max(1) as i32,
            ..Sequences::default()
        })
    }

    fn rotary_tables(&self) -> Result<Rotary> {
        let given = &self.optional;
        let Some((cos, sin)) = given.rotary_cos.as_ref().zip(given.rotary_sin.as_ref()) else {
            return Ok(Rotary::default());
        };
        let (dtype, shape) = (cos.layout().dtype(), cos.layout().shape());
        if cos.layout().is_empty() {
            return Err(Error::shape("rotary_cos", shape, "must not be empty"));
        }
        expect_dtype("rotary_sin", sin.layout(), &[dtype])?;
        expect_shape("rotary_sin", sin.layout(), shape, "that of rotary_cos")?;
        Ok(Rotary {
            cos: optional_table(&given.rotary_cos),
            sin: optional_table(&given.rotary_sin),
            positions: shape[0] as u32,
            is_interleaved: self.is_interleaved.into(),
            dtype,
        })
    }

    /// The keys or the values.
    fn stored(
        &self,
        [name, cache_name, scale_name]: [&'static str; 3],
        [new, cache]: [&Tensor<'_>; 2],
        scale: &Optional<'_>,
        batch: usize,
    ) -> Result<AppendPart> {
        let (from, to) = (new.layout().dtype(), cache.layout().dtype());
        let (pool, width) = (self.k_cache.layout().shape(), cache.layout().shape()[3]);
        let shape = [pool[0], pool[1], pool[2], width];
        expect_shape(
            cache_name,
            cache.layout(),
            &shape,
            "k_cache's but for the last axis",
        )?;
        let Some(head_dim) = to
            .head_dim_of(width)
            .filter(|&size| size > 0 && pool[2] > 0)
        else {
            let rule = format!(
                "it must have heads, and each must be one or more whole {to} values or blocks"
            );
            return Err(Error::shape(cache_name, &shape, rule));
        };
        if from.is_quantised() && from != to {
            return Err(Error::dtype(name, from, format!("{cache_name} is {to}")));
        }
        let mut shape = Axes::from_slice(token_axes(&self.k));
        shape.extend([pool[2], if from == to { width } else { head_dim }]);
        expect_shape(
            name,
            new.layout(),
            &shape,
            "k's tokens, with the cache's heads",
        )?;
        let scale = Table {
            address: scale.as_ref().map_or(0, Tensor::address),
            ..scale_table(
                scale_name,
                scale.as_ref().map(Tensor::layout),
                to,
                [batch, pool[2]],
            )?
        };
        Ok(AppendPart {
            scale,
            ..part(new, cache)
        })
    }

    fn turned_queries(&self) -> Result<AppendPart> {
        let given = &self.optional;
        let Some((q, q_out)) = given.q.as_ref().zip(given.q_out.as_ref()) else {
            return Ok(AppendPart::default());
        };
        let (shape, first) = (q.layout().shape(), self.k.layout().shape()[0]);
        if shape[0] != first {
            return Err(Error::shape(
                "q",
                shape,
                format!("its first axis must be k's, {first}"),
            ));
        }
        expect_shape("q_out", q_out.layout(), shape, "that of q")?;
        let positions = match given.q_positions {
            Some(_) => per_token("q_positions", &given.q_positions, q)?,
            None => per_token("positions", &given.positions, q)?,
        };
        self.turned(AppendPart {
            positions,
            ..part(q, q_out)
        })
    }

    fn turned(&self, part: AppendPart) -> Result<AppendPart> {
        let Some(cos) = &self.optional.rotary_cos else {
            return Ok(part);
        };
        let shape = cos.layout().shape();
        if part.from_dtype.is_quantised() {
            return Err(Error::dtype(
                "k",
                part.from_dtype,
                "only floats can be turned",
            ));
        }
        if 2 * shape[1] > part.width as usize {
            let rule = format!(
                "that turns {} values, and a head has {}",
                2 * shape[1],
                part.width
            );
            return Err(Error::shape("rotary_cos", shape, rule));
        }
        Ok(AppendPart {
            pairs: shape[1] as i32,
            ..part
        })
    }
}

fn part(from: &Tensor<'_>, to: &Tensor<'_>) -> AppendPart {
    let shape = from.layout().shape();
    let [tokens, heads, width] = [3, 2, 1].map(|n| shape[shape.len() - n] as i32);
    AppendPart {
        from: rows(from.layout(), from.address()),
        to: rows(to.layout(), to.address()),
        tokens,
        heads,
        width,
        from_dtype: from.layout().dtype(),
        to_dtype: to.layout().dtype(),
        ..AppendPart::default()
    }
}

/// The axes before the heads.
fn token_axes<'t>(tokens: &'t Tensor<'_>) -> &'t [usize] {
    let shape = tokens.layout().shape();
    &shape[..shape.len() - 2]
}

fn per_token(name: &'static str, entries: &Optional<'_>, tokens: &Tensor<'_>) -> Result<Table> {
    let Some(entries) = entries else {
        return Ok(Table::default());
    };
    expect_shape(name, entries.layout(), token_axes(tokens), "one per token")?;
    let [row, column] = [2, 1].map(|n| stride_from_end(entries.layout(), n));
    Ok(Table {
        address: entries.address(),
        row,
        column,
    })
}

fn optional_table(tensor: &Optional<'_>) -> Table {
    (tensor.as_ref()).map_or_else(Table::default, |tensor| {
        table(tensor.layout(), tensor.address())
    })
}
