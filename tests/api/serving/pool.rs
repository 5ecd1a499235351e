//! `KvCache` against a plain model, under seeded random operations. One plan serves every step.

use std::collections::HashSet;

use fastrand::Rng;
use waveattn::DType::{self, F16, F32, I32};
use waveattn::accuracy::{self, Rule};
use waveattn::half::f16;
use waveattn::ndarray::Array3;
use waveattn::{
    Buffer, Device, Error, Graph, Inputs, KvCache, KvCacheConfig, Options, Outputs, Plan, Result,
    Stream, reference,
};

use crate::Tests;
use crate::support::{Mirrored, assert_names, encode, random};

pub const TESTS: Tests = &[
    ("a_pool_matches_a_plain_model", |stream| run(stream, PAGED)),
    ("so_does_one_with_a_window_and_dense_steps", |stream| {
        run(
            stream,
            Scenario {
                window: Some(6),
                is_packed: false,
                paging: Some([12, 3]),
                ..PAGED
            },
        )
    }),
    ("so_does_a_contiguous_cache", |stream| {
        run(
            stream,
            Scenario {
                paging: None,
                ..PAGED
            },
        )
    }),
    ("a_late_append_writes_nothing", late_append),
    ("steps_name_what_does_not_fit", misfits),
];

pub const ON_GPUS: Tests = &[
    ("one_graph_serves_every_packed_step", |stream| {
        // With this much room, the graph also deals, splits and merges.
        run(
            stream,
            Scenario {
                has_graph: true,
                capacity: 4096,
                ..PAGED
            },
        )
    }),
    ("one_graph_serves_every_dense_step", |stream| {
        run(
            stream,
            Scenario {
                has_graph: true,
                is_packed: false,
                ..PAGED
            },
        )
    }),
    ("a_capture_refuses_changes_to_sequences", |stream| {
        let mut cache = KvCache::new(stream, &KvCacheConfig::new(F16, [1; 4]))?;
        assert_names(
            stream.capture(|| cache.begin_step(stream, &[1])),
            "being captured",
        );
        assert_eq!(cache.lengths(), [0]);
        Ok(())
    }),
];

const SEQUENCES: usize = 4;
const LAYERS: usize = 2;
const HEADS: usize = 2;
const SIZE: usize = 64;
/// The most tokens that a step gives one sequence.
const MOST: usize = 5;
const ROWS: usize = SEQUENCES * MOST;

#[derive(Clone, Copy)]
struct Scenario {
    dtypes: [DType; 2],
    capacity: usize,
    paging: Option<[usize; 2]>,
    window: Option<usize>,
    is_packed: bool,
    has_graph: bool,
}

const PAGED: Scenario = Scenario {
    dtypes: [F16; 2],
    capacity: 26,
    paging: Some([13, 4]),
    window: None,
    is_packed: true,
    has_graph: false,
};

/// A token's stored keys and values, in each layer.
type Token = [[Vec<u8>; 2]; LAYERS];

#[derive(Clone, Default)]
struct Sequence {
    tokens: Vec<Token>,
    forgotten: usize,
    /// A name for each page, which is new whenever the sequence writes to one that another holds.
    pages: Vec<Option<u64>>,
}

#[derive(Clone)]
struct Model {
    scenario: Scenario,
    sequences: Vec<Sequence>,
    names: u64,
    copies: usize,
}

impl Model {
    fn page_size(&self) -> usize {
        self.scenario.paging.map_or(usize::MAX, |[_, size]| size)
    }

    fn held(&self) -> impl Iterator<Item = u64> {
        (self.sequences.iter()).flat_map(|sequence| sequence.pages.iter().flatten().copied())
    }

    fn free_pages(&self) -> Option<isize> {
        let used = HashSet::<u64>::from_iter(self.held()).len();
        (self.scenario.paging).map(|[pages, _]| pages as isize - used as isize)
    }

    fn fits(&self) -> bool {
        let is_short = |sequence: &Sequence| sequence.tokens.len() <= self.scenario.capacity;
        self.sequences.iter().all(is_short) && self.free_pages().is_none_or(|free| free >= 0)
    }

    fn write(&mut self, b: usize, at: usize, token: Token) {
        let slot = at / self.page_size();
        let old = self.sequences[b].pages.get(slot).copied().flatten();
        let holders = self.held().filter(|&page| Some(page) == old).count();
        let sequence = &mut self.sequences[b];
        sequence
            .pages
            .resize(sequence.pages.len().max(slot + 1), None);
        if holders != 1 {
            (self.names, self.copies) = (self.names + 1, self.copies + usize::from(holders > 1));
            sequence.pages[slot] = Some(self.names);
        }
        sequence
            .tokens
            .resize(sequence.tokens.len().max(at + 1), Token::default());
        sequence.tokens[at] = token;
    }

    fn truncate(&mut self, b: usize, length: usize) {
        let (slots, sequence) = (length.div_ceil(self.page_size()), &mut self.sequences[b]);
        sequence.tokens.truncate(length);
        sequence.pages.truncate(slots);
        sequence.forgotten = sequence.forgotten.min(length);
    }
}

/// The cache, and what is made once for all its steps.
struct Engine<'a> {
    stream: &'a Stream,
    graph: Option<Graph>,
    cache: KvCache,
    options: Options,
    plan: Plan,
    workspace: Buffer,
    /// Each layer's q, k, v and out.
    tensors: Vec<[Mirrored; 4]>,
}

impl<'a> Engine<'a> {
    fn new(stream: &'a Stream, scenario: Scenario) -> Result<Self> {
        let shape = [SEQUENCES, scenario.capacity, HEADS, SIZE];
        let mut config = KvCacheConfig::new(scenario.dtypes[0], shape)
            .dtype_v(scenario.dtypes[1])
            .layers(LAYERS);
        if let Some([pages, size]) = scenario.paging {
            config = config.paged(pages, size);
        }
        let (cache, mut options) = (KvCache::new(stream, &config)?, Options::new().causal(true));
        if let Some(window) = scenario.window {
            options = options.window_left(window as u64);
        }
        let tensor = || match scenario.is_packed {
            true => Mirrored::new(stream, F16, &[ROWS, HEADS, SIZE]),
            false => Mirrored::new(stream, F16, &[SEQUENCES, MOST, HEADS, SIZE]),
        };
        let layer = |_| Ok([tensor()?, tensor()?, tensor()?, tensor()?]);
        let tensors = (0..LAYERS).map(layer).collect::<Result<Vec<_>>>()?;
        let plan =
            (stream.device()).plan(&cache.step_inputs(0, tensors[0][0].view())?, &options)?;
        let workspace = stream.device().allocate(plan.workspace_bytes())?;
        let mut engine = Engine {
            stream,
            graph: None,
            cache,
            options,
            plan,
            workspace,
            tensors,
        };
        if scenario.has_graph {
            engine.graph = Some(stream.capture(|| engine.queue_layers())?);
        }
        Ok(engine)
    }

    fn queue_layers(&mut self) -> Result<()> {
        for (layer, [q, k, v, out]) in self.tensors.iter_mut().enumerate() {
            (self.stream).append(self.cache.step_append(layer, k.view(), v.view())?)?;
            let outputs = Outputs::new(out.view_mut()).workspace(&mut self.workspace);
            let inputs = self.cache.step_inputs(layer, q.view())?;
            assert_eq!(
                self.plan.launch(self.stream, &inputs, outputs)?,
                self.plan.kernel()
            );
        }
        Ok(())
    }

    /// Returns whether there was room.
    fn step(&mut self, model: &mut Model, rng: &mut Rng, counts: &[usize]) -> Result<bool> {
        let (
            Scenario {
                dtypes, is_packed, ..
            },
            width,
        ) = (model.scenario, HEADS * SIZE);
        let new = [0; LAYERS].map(|_| [0; 3].map(|_| random(rng, F16, ROWS * width)));
        let first_row = |b: usize| {
            if is_packed {
                counts[..b].iter().sum()
            } else {
                b * MOST
            }
        };
        let mut grown = model.clone();
        for (b, &count) in counts.iter().enumerate() {
            for row in first_row(b)..first_row(b) + count {
                let stored = |layer: &[Vec<f32>; 3]| {
                    [0, 1].map(|n| encode(dtypes[n], &layer[n + 1][row * width..][..width]))
                };
                grown.write(
                    b,
                    grown.sequences[b].tokens.len(),
                    new.each_ref().map(stored),
                );
            }
        }
        if !had_room(self.cache.begin_step(self.stream, counts), &grown)? {
            return Ok(false);
        }
        *model = grown;
        for (tensors, values) in self.tensors.iter_mut().zip(&new) {
            for (tensor, values) in tensors.iter_mut().zip(values) {
                tensor.write(self.stream, &encode(F16, values))?;
            }
            tensors[3].poison(self.stream)?;
        }
        match &self.graph {
            // SAFETY: the engine owns all that the graph uses, and reading `out` waits for it.
            Some(graph) => unsafe { graph.replay(self.stream) }?,
            None => self.queue_layers()?,
        }
        (0..LAYERS).try_for_each(|layer| self.check(model, layer, counts, &new[layer][0]))?;
        Ok(true)
    }

    fn check(&self, model: &Model, layer: usize, counts: &[usize], q: &[f32]) -> Result<()> {
        let (cpu, is_packed) = (&Device::cpu().stream()?, model.scenario.is_packed);
        let tokens = || model.sequences.iter().flat_map(|sequence| &sequence.tokens);
        let [k, v] = [0, 1].map(|n| {
            let (dtype, bytes) = (
                model.scenario.dtypes[n],
                tokens().flat_map(|token| token[layer][n].clone()),
            );
            let shape = [tokens().count(), HEADS, dtype.stored_width(SIZE).unwrap()];
            Mirrored::new(cpu, dtype, &shape)?.holding(cpu, &Vec::from_iter(bytes))
        });
        let offsets = |counts: &[usize]| {
            Vec::from_iter((0..=SEQUENCES).map(|b| counts[..b].iter().sum::<usize>() as i32))
        };
        let key_offsets = offsets(self.cache.lengths());
        let query_offsets = offsets(if is_packed {
            counts
        } else {
            &[MOST; SEQUENCES]
        });
        let q_lens = Vec::from_iter(counts.iter().map(|&count| count as i32));
        let rows = |values: Vec<f16>| Array3::from_shape_vec([ROWS, HEADS, SIZE], values).unwrap();
        let (q, k, v) = (rows(q.iter().map(|&x| f16::from_f32(x)).collect()), k?, v?);
        let inputs = Inputs::new(&q, k.view(), v.view())
            .cu_seqlens_q(&query_offsets[..])
            .cu_seqlens_k(&key_offsets[..])
            .q_lens(&q_lens[..]);
        let out = self.tensors[layer][3].read(self.stream)?;
        let out = rows(
            out.chunks(2)
                .map(|x| f16::from_le_bytes([x[0], x[1]]))
                .collect(),
        );
        let report = accuracy::check(
            &reference::attention(&inputs, &self.options)?,
            &out,
            None,
            Rule::Standard,
        )?;
        assert!(
            report.passed(),
            "layer {layer}, counts {counts:?}: {report}"
        );
        Ok(())
    }
}

/// The cache must run out just when the model does.
fn had_room(outcome: Result<()>, model: &Model) -> Result<bool> {
    let is_full = matches!(outcome, Err(Error::CacheFull { .. }));
    assert_eq!(is_full, !model.fits(), "{outcome:?}");
    if is_full {
        Ok(false)
    } else {
        outcome.map(|()| true)
    }
}

fn run(stream: &Stream, scenario: Scenario) -> Result<()> {
    let (mut engine, rng) = (Engine::new(stream, scenario)?, &mut Rng::with_seed(4));
    let sequences = vec![Sequence::default(); SEQUENCES];
    let mut model = Model {
        scenario,
        sequences,
        names: 0,
        copies: 0,
    };
    let (mut refusals, mut forgotten) = (0, 0);
    // An emulated GPU is slow.
    let operations = if stream.device().info().name.starts_with("rdna-emu") {
        120
    } else {
        1500
    };
    for _ in 0..operations {
        let (b, cache) = (rng.usize(..SEQUENCES), &mut engine.cache);
        let (sequence, window) = (model.sequences[b].clone(), scenario.window.unwrap_or(0));
        let length = sequence.tokens.len();
        // No later query may see what is forgotten.
        let least = if sequence.forgotten > 0 {
            sequence.forgotten + window
        } else {
            0
        };
        let prefix = rng.usize(least.max(length.saturating_sub(7))..=length);
        match rng.u8(..12) {
            0 | 1 => {
                let length = if rng.bool() { prefix } else { 0 };
                cache.truncate(stream, b, length)?;
                model.truncate(b, length);
            }
            2 | 3 => {
                let to = (b + rng.usize(1..SEQUENCES)) % SEQUENCES;
                cache.fork(stream, b, to, prefix)?;
                model.sequences[to] = sequence;
                model.truncate(to, prefix);
            }
            4 | 5 => {
                let branch = Vec::from_iter((0..length - prefix).filter(|_| rng.u8(..3) > 0));
                let mut pruned = model.clone();
                for (to, from) in branch.iter().enumerate().filter(|(to, from)| to != *from) {
                    pruned.write(b, prefix + to, sequence.tokens[prefix + from].clone());
                }
                if had_room(cache.keep(stream, b, prefix, &branch), &pruned)? {
                    model = pruned;
                    model.truncate(b, prefix + branch.len());
                }
            }
            6 | 7 if scenario.window.is_some() => {
                let (count, size) = (length.saturating_sub(window), model.page_size());
                cache.forget(stream, b, count)?;
                model.sequences[b].forgotten = count;
                model.sequences[b].pages[..count / size].fill(None);
                forgotten += count / size;
            }
            _ => {
                let counts =
                    [0; SEQUENCES].map(|_| [0, 1, rng.usize(..=MOST), MOST][rng.usize(..4)]);
                refusals += usize::from(!engine.step(&mut model, rng, &counts)?);
            }
        }
        let lengths = Vec::from_iter(model.sequences.iter().map(|sequence| sequence.tokens.len()));
        assert_eq!(engine.cache.lengths(), lengths);
        assert_eq!(
            engine.cache.free_pages().map(usize::cast_signed),
            model.free_pages()
        );
    }
    assert!(
        refusals > 0 && model.copies > 0,
        "{refusals} refusals, {} copies",
        model.copies
    );
    assert_eq!(forgotten > 0, scenario.window.is_some());
    (0..SEQUENCES).try_for_each(|b| engine.cache.truncate(stream, b, 0))?;
    assert_eq!(
        engine.cache.free_pages(),
        scenario.paging.map(|[pages, _]| pages)
    );
    Ok(())
}

/// A step's places may be shared by the time that a stale graph or a repeated call writes again.
fn late_append(stream: &Stream) -> Result<()> {
    let mut cache = KvCache::new(
        stream,
        &KvCacheConfig::new(F16, [2, 8, 1, SIZE]).paged(2, 4),
    )?;
    let filled = |value| {
        Mirrored::new(stream, F16, &[2, 1, 1, SIZE])?
            .holding(stream, &encode(F16, &[value; 2 * SIZE]))
    };
    let (ones, twos, mut out) = (filled(1.0)?, filled(2.0)?, filled(f32::NAN)?);
    cache.begin_step(stream, &[1, 0])?;
    stream.append(cache.step_append(0, ones.view(), ones.view())?)?;
    cache.fork(stream, 0, 1, 1)?;
    stream.append(cache.step_append(0, twos.view(), twos.view())?)?;
    let inputs = cache.inputs(ones.view());
    let plan = stream.device().plan(&inputs, &Options::new())?;
    let mut workspace = stream.device().allocate(plan.workspace_bytes())?;
    plan.launch(
        stream,
        &inputs,
        Outputs::new(out.view_mut()).workspace(&mut workspace),
    )?;
    assert_eq!(out.read(stream)?, ones.read(stream)?);
    Ok(())
}

fn misfits(stream: &Stream) -> Result<()> {
    let config = KvCacheConfig::new(F32, [2, 20, 1, 8]).paged(9, 4).layers(2);
    let odd = |config| KvCache::new(stream, &config);
    assert_names(odd(config.clone().layers(0)), "number of layers is 0");
    assert_names(
        odd(config.clone().dtype_v(DType::Q4_0)),
        "head size 8 is not whole blocks",
    );
    assert_names(odd(config.clone().dtype_v(I32)), "is i32");
    let (mut cache, x) = (odd(config)?, Mirrored::new(stream, F32, &[2, 3, 1, 8])?);
    assert_names(cache.append(stream, x.view(), x.view()), "use begin_step");
    assert_names(cache.begin_step(stream, &[1]), "length of counts is 1");
    cache.begin_step(stream, &[10, 2])?;
    assert_names(cache.step_append(2, x.view(), x.view()), "layer is 2");
    assert_names(
        cache.step_append(1, x.view(), x.view()),
        "the step has 10 tokens",
    );
    assert_names(cache.step_inputs(1, x.view()), "q has shape [2, 3, 1, 8]");
    assert_names(cache.fork(stream, 0, 0, 1), "onto itself");
    assert_names(cache.fork(stream, 0, 2, 1), "sequence is 2");
    assert_names(cache.fork(stream, 1, 0, 3), "length is 3");
    assert_names(cache.keep(stream, 0, 6, &[1, 1]), "branch is [1, 1]");
    assert_names(cache.keep(stream, 0, 6, &[4]), "branch is [4]");
    assert_names(cache.forget(stream, 0, 11), "count is 11");
    cache.forget(stream, 0, 5)?;
    assert_names(cache.truncate(stream, 0, 4), "forgotten its first 5");
    assert_names(cache.keep(stream, 0, 0, &[9]), "forgotten its first 5");
    assert_eq!(
        (cache.lengths(), cache.free_pages()),
        (&[10, 2][..], Some(6))
    );
    Ok(())
}
