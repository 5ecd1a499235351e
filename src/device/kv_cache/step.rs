//! Adds tokens to a cache: the host finds them room, and then each layer writes its own.

use super::KvCache;
use super::tables::Table;
use crate::kernels::args::{MAX_LENGTH, MOST_DECODE_QUERIES};
use crate::layout::Axes;
use crate::problem::{expect_dtype, expect_shape};
use crate::{Append, DType, Error, Inputs, Result, Stream, Tensor, TensorMut};

impl KvCache {
    /// Makes room for `counts[b]` more tokens, which may be none, in each sequence `b`, and queues the
    /// changes to the tables. Each layer then queues its [`step_append`](Self::step_append) and attends
    /// over its [`step_inputs`](Self::step_inputs). Any other change to the cache ends the step.
    ///
    /// What the layers queue is the same for every step, so one plan serves all, and so does one
    /// [`Graph`](crate::Graph) that is replayed after this call. The bounds are the cache's sizes, and the
    /// rows of the tensors that the layers give.
    ///
    /// ```
    /// use waveattn::{DType, Device, KvCache, KvCacheConfig, Options, Outputs, ndarray::Array3};
    ///
    /// let (device, options) = (Device::cpu(), Options::new().causal(true));
    /// let stream = device.stream()?;
    /// let config = KvCacheConfig::new(DType::F32, [3, 100, 2, 64]).paged(20, 16).layers(2);
    /// let mut cache = KvCache::new(&stream, &config)?;
    /// // Room for 32 tokens in a step.
    /// let (x, mut out) = (Array3::<f32>::ones([32, 2, 64]), Array3::<f32>::zeros([32, 2, 64]));
    /// let plan = device.plan(&cache.step_inputs(0, &x)?, &options)?;
    /// let mut workspace = device.allocate(plan.workspace_bytes())?;
    /// for counts in [[20, 0, 0], [1, 0, 30], [1, 5, 1]] {
    ///     cache.begin_step(&stream, &counts)?;
    ///     for layer in 0..2 {
    ///         stream.append(cache.step_append(layer, &x, &x)?)?;
    ///         let outputs = Outputs::new(&mut out).workspace(&mut workspace);
    ///         plan.launch(&stream, &cache.step_inputs(layer, &x)?, outputs)?;
    ///     }
    /// }
    /// assert_eq!(cache.lengths(), [22, 5, 31]);
    /// # Ok::<(), waveattn::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CacheFull`] if a sequence or the pool has no room, and then no sequence grows. Also if
    /// there is not one count for each sequence, the stream does not fit, or the runtime fails.
    pub fn begin_step(&mut self, stream: &Stream, counts: &[usize]) -> Result<()> {
        self.total_of(counts)?;
        self.grow(stream, Counts::Each(counts), |cache| {
            cache.tables.send(stream)
        })
    }

    /// The append of the step's tokens to one layer, to which rotary tables and scales may be added.
    ///
    /// Packed tokens are `[rows, heads, head size]`, one sequence after another, and dense ones
    /// `[sequences, rows, heads, head size]`. Rows to spare are ignored. A graph has the rows that it
    /// was captured with, and no step that it serves may need more.
    ///
    /// # Errors
    /// If there is no such layer, or `k` has too few rows for the step.
    pub fn step_append<'a>(
        &'a mut self,
        layer: usize,
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
    ) -> Result<Append<'a>> {
        let k = k.into();
        let is_packed = self.check_rows(layer, "k", &k)?;
        let tables = &self.tables;
        let mut append = (self.storage.append(layer, k, v.into()))
            .cache_lens(tables.view(Table::OldLengths))
            .counts(tables.view(Table::Counts));
        if is_packed {
            append = append.cu_seqlens(tables.view(Table::Offsets));
        }
        Ok(tables
            .block_table()
            .into_iter()
            .fold(append, Append::block_table))
    }

    /// The inputs for attention of the step's queries over one layer. `q` is packed or dense, as in
    /// [`step_append`](Self::step_append), and rows to spare get an `out` of 0.
    ///
    /// # Errors
    /// If there is no such layer, or `q` has too few rows for the step.
    pub fn step_inputs<'a>(
        &'a self,
        layer: usize,
        q: impl Into<Tensor<'a>>,
    ) -> Result<Inputs<Tensor<'a>>> {
        let q = q.into();
        let is_packed = self.check_rows(layer, "q", &q)?;
        let inputs = self.layer_inputs(layer, q);
        Ok(match is_packed {
            true => inputs.cu_seqlens_q(self.tables.view(Table::Offsets)),
            false => inputs.q_lens(self.tables.view(Table::Counts)),
        })
    }

    /// Queues adding the same number of tokens to every sequence of a cache with one layer. `k` and `v`
    /// are `[sequences, new tokens, heads, head size]` on its device, with any strides. They have its
    /// type, or any float type if that is quantised.
    ///
    /// Do not replay it from a graph, since the cache would not know of the new tokens.
    ///
    /// # Errors
    /// [`Error::CacheFull`] if a sequence or the pool has no room, and then no sequence grows. Also
    /// if a tensor or the stream does not fit the cache, or the runtime fails.
    pub fn append<'a>(
        &mut self,
        stream: &Stream,
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
    ) -> Result<()> {
        let (k, v) = (k.into(), v.into());
        let count = k.layout().shape().get(1).copied().unwrap_or(1);
        let meaning = "[sequences, new tokens, heads, head size]";
        self.check_new([&k, &v], &[self.config.batch, count], meaning)?;
        if count > MOST_DECODE_QUERIES as usize {
            return self.grow(stream, Counts::Equal(count), |cache| {
                cache.write(stream, k, v)
            });
        }
        self.grow(stream, Counts::Advancing(count), |cache| {
            cache.end_step(stream)?;
            let (tables, lengths) = (&cache.tables, cache.tables.view(Table::Lengths));
            let first = std::ptr::with_exposed_provenance_mut(lengths.address() as usize);
            // SAFETY: the cache is borrowed uniquely, and no other view holds its lengths.
            let lengths =
                unsafe { TensorMut::from_raw(lengths.device(), first, lengths.layout().clone()) }?;
            let append = cache.storage.append(0, k, v).advance(lengths);
            stream.append(
                tables
                    .block_table()
                    .into_iter()
                    .fold(append, Append::block_table),
            )?;
            for (b, &length) in cache.lengths.iter().enumerate() {
                cache.tables.follow(Table::Lengths, b, length as i32);
            }
            Ok(())
        })
    }

    /// Adds `counts[b]` tokens, which may be none, to each sequence `b`. `k` and `v` are `[all the
    /// new tokens, heads, head size]`, one sequence after another.
    ///
    /// # Errors
    /// As for [`append`](Self::append), and if there is not one count for each sequence.
    pub fn append_packed<'a>(
        &mut self,
        stream: &Stream,
        k: impl Into<Tensor<'a>>,
        v: impl Into<Tensor<'a>>,
        counts: &[usize],
    ) -> Result<()> {
        let (k, v, total) = (k.into(), v.into(), self.total_of(counts)?);
        self.check_new([&k, &v], &[total], "[the sum of counts, heads, head size]")?;
        self.grow(stream, Counts::Each(counts), |cache| {
            cache.write(stream, k, v)
        })
    }

    fn write(&mut self, stream: &Stream, k: Tensor<'_>, v: Tensor<'_>) -> Result<()> {
        self.tables.send(stream)?;
        stream.append(self.step_append(0, k, v)?)
    }

    fn total_of(&self, counts: &[usize]) -> Result<usize> {
        if counts.len() != self.config.batch {
            let rule = format!("the cache has {} sequences", self.config.batch);
            return Err(Error::value("the length of counts", counts.len(), rule));
        }
        let total = counts.iter().copied().fold(0, usize::saturating_add);
        if total > MAX_LENGTH as usize {
            let rule = format!("must not exceed {MAX_LENGTH}");
            return Err(Error::value("the sum of counts", total, rule));
        }
        Ok(total)
    }

    /// Returns whether the tokens are packed.
    fn check_rows(&self, layer: usize, name: &'static str, tokens: &Tensor<'_>) -> Result<bool> {
        if layer >= self.config.layers {
            let rule = format!("the cache has {}, numbered from 0", self.config.layers);
            return Err(Error::value("layer", layer, rule));
        }
        let counts = (0..self.config.batch).map(|b| self.tables.get(Table::Counts, b) as usize);
        let (rows, needed, each) = match *tokens.layout().shape() {
            [rows, _, _] => (rows, counts.sum(), ""),
            [_, rows, _, _] => (rows, counts.fold(0, usize::max), " in a sequence"),
            _ => return Ok(false),
        };
        if rows < needed {
            let rule = format!("the step has {needed} tokens{each}");
            return Err(Error::shape(name, tokens.layout().shape(), rule));
        }
        Ok(each.is_empty())
    }

    fn check_new(&self, [k, v]: [&Tensor<'_>; 2], leading: &[usize], meaning: &str) -> Result<()> {
        let config = &self.config;
        if config.layers > 1 {
            let rule = "all of them grow together: use begin_step and step_append";
            return Err(Error::value(
                "the cache's number of layers",
                config.layers,
                rule,
            ));
        }
        for ((name, tensor), (dtype, head_dim)) in
            [("k", k), ("v", v)].into_iter().zip(config.rows())
        {
            let mut shape = Axes::from_slice(leading);
            shape.extend([config.heads, head_dim]);
            tensor.expect_on(name, self.device.id())?;
            match dtype.is_quantised() {
                true => expect_dtype(
                    name,
                    tensor.layout(),
                    &[DType::F16, DType::Bf16, DType::F32],
                )?,
                false => expect_dtype(name, tensor.layout(), &[dtype])?,
            }
            expect_shape(name, tensor.layout(), &shape, meaning)?;
        }
        Ok(())
    }

    /// Lengthens the sequences and has `queue` tell the device. If that fails they are as before.
    fn grow(
        &mut self,
        stream: &Stream,
        counts: Counts<'_>,
        queue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.expect_stream(stream)?;
        let (batch, available) = (self.config.batch, self.config.capacity);
        for (b, old) in self.lengths.iter().enumerate() {
            let needed = old.saturating_add(counts.of(b));
            if needed > available {
                let resource = format!("tokens in sequence {b}");
                return Err(Error::CacheFull {
                    resource,
                    needed,
                    available,
                });
            }
        }
        let growth = |b: usize, old: usize| old..old + counts.of(b);
        self.expect_room(growth)?;
        let owned = self.own(stream, growth);
        for b in 0..batch {
            let (old, count) = (self.lengths[b] as i32, counts.of(b) as i32);
            self.lengths[b] += counts.of(b);
            if let Counts::Advancing(_) = counts {
                continue;
            }
            self.tables.set(Table::OldLengths, b, old);
            self.tables.set(Table::Lengths, b, old + count);
            self.tables.set(Table::Counts, b, count);
            if let Counts::Each(_) = counts {
                let first = self.tables.get(Table::Offsets, b);
                self.tables.set(Table::Offsets, b + 1, first + count);
            }
        }
        owned.and_then(|()| queue(self)).inspect_err(|_| {
            (0..batch).for_each(|b| self.shorten(b, self.lengths[b] - counts.of(b)));
            // If this fails too, the first error says why, and the next call sends it.
            let _ = self.end_step(stream);
        })
    }
}

/// How many tokens each sequence gains.
#[derive(Clone, Copy)]
enum Counts<'a> {
    Each(&'a [usize]),
    Equal(usize),
    /// So few that the append can advance the lengths itself, which saves a launch.
    Advancing(usize),
}

impl Counts<'_> {
    fn of(self, sequence: usize) -> usize {
        match self {
            Counts::Each(counts) => counts[sequence],
            Counts::Equal(count) | Counts::Advancing(count) => count,
        }
    }
}
