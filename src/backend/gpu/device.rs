//! A GPU as a [`Backend`]. Each attention kernel is loaded when a plan first needs it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::architecture::{Architecture, Entry};
use super::code::CodeObject;
use super::driver::{Blocks, Context, Request, parameter};
use super::launch::{Launch, PreparedCall, launch_utility};
use super::module::{Function, Module};
use super::prelude::Prelude;
use super::select::{eligible, general_twin};
use crate::backend::{Backend, Handle, Prepared};
use crate::kernels::args::{AppendArgs, MergeArgs, UTILITY_THREADS, UpdateArgs};
use crate::kernels::dtype::BLOCK_VALUES;
use crate::kernels::probes::{self, Probe};
use crate::kernels::table::UTILITIES;
use crate::problem::Problem;
use crate::{DeviceInfo, Error, Result};

struct Gpu<A: Architecture> {
    context: Arc<Context<A>>,
    /// The kernels that were built for this device, and their code by name.
    built: Vec<Entry<A>>,
    code: HashMap<&'static str, Cow<'static, [u8]>>,
    loaded: Mutex<HashMap<&'static str, Arc<Function<A>>>>,
    utilities: Arc<Module<A>>,
    merge_splits: Arc<Function<A>>,
    merge_partials: Function<A>,
    append_tokens: Function<A>,
    append_and_advance: Function<A>,
    update_entries: Function<A>,
}

/// The device's target is among those of `objects`.
pub fn open<A: Architecture>(
    driver: A,
    info: DeviceInfo,
    objects: &[CodeObject],
) -> Result<Arc<dyn Backend>> {
    let own = objects.iter().filter(|(target, ..)| *target == info.target);
    let code = own.map(|(_, name, code)| Ok((*name, code.read(info.id)?)));
    let code: HashMap<_, _> = code.collect::<Result<_>>()?;
    let table = A::table(&info.target).iter();
    let context = Arc::new(Context::new(driver, info));
    let utilities = Module::load(&context, &code[UTILITIES])?;
    Ok(Arc::new(Gpu {
        context,
        built: table
            .filter(|kernel| code.contains_key(&*kernel.name))
            .collect(),
        code,
        loaded: Mutex::default(),
        merge_splits: utilities
            .function("merge_splits", A::MERGE_SHARED_BYTES)?
            .into(),
        merge_partials: utilities.function("merge_partials", 0)?,
        append_tokens: utilities.function("append_tokens", 0)?,
        append_and_advance: utilities.function("append_and_advance", 0)?,
        update_entries: utilities.function("update_entries", 0)?,
        utilities,
    }))
}

impl<A: Architecture> Gpu<A> {
    /// # Safety
    /// As for [`Driver::request`](super::Driver::request).
    unsafe fn request(&self, request: Request<'_>) -> Result<()> {
        // SAFETY: the caller vouches for it.
        unsafe { self.context.driver.request(request) }
    }

    /// Loads `symbol` from `object`, unless a kernel of this name is loaded.
    fn function(
        &self,
        name: &'static str,
        object: &[u8],
        symbol: &str,
        shared_bytes: u32,
    ) -> Result<Arc<Function<A>>> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if !loaded.contains_key(name) {
            let module = Module::load(&self.context, object)?;
            loaded.insert(name, module.function(symbol, shared_bytes)?.into());
        }
        Ok(loaded[name].clone())
    }

    fn launch_of(&self, problem: &Problem, kernel: Entry<A>) -> Result<Launch<A>> {
        let (name, (jobs, geometry)) = (&*kernel.name, A::divide(problem, kernel, self.info())?);
        let function = self.function(
            name,
            &self.code[name],
            &kernel.symbol(),
            kernel.shared_bytes,
        )?;
        let utility = |symbol| self.utilities.function(symbol, 0);
        let is_dealt = matches!(jobs.prelude, Some(Prelude::Deal(_)));
        Ok(Launch {
            kernel,
            function,
            jobs,
            geometry,
            prelude: jobs.prelude.map(|p| utility(p.symbol())).transpose()?,
            merge_dealt: is_dealt.then(|| utility("merge_dealt")).transpose()?,
        })
    }

    /// The product of `factors`, if a kernel of `common/utilities.hpp` can count that far.
    fn rows(&self, factors: [i32; 3]) -> Result<u32> {
        let count: i128 = factors.map(i128::from).iter().product();
        let too_many = |_| Error::unsupported(self.info().id, format!("{count} rows in one call"));
        Ok(i32::try_from(count).map_err(too_many)?.unsigned_abs())
    }
}

impl<A: Architecture> Backend for Gpu<A> {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn free_memory(&self) -> Result<u64> {
        let mut bytes = 0;
        // SAFETY: it names no handle or memory.
        unsafe { self.request(Request::FreeBytes(&mut bytes)) }.map(|()| bytes as u64)
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let (mut address, device) = (0, self.info().id);
        // SAFETY: it names no handle or memory.
        match unsafe { self.request(Request::Allocate(bytes, &mut address)) } {
            Err(Error::Runtime { status, .. }) if status == A::OUT_OF_MEMORY => {
                Err(Error::OutOfMemory { device, bytes })
            }
            result => result.map(|()| address),
        }
    }

    unsafe fn free(&self, address: u64, _: usize) {
        // SAFETY: the caller owns the allocation, and after the wait no work can use it.
        unsafe {
            self.context.deferring(Request::SynchronizeDevice);
            self.context.deferring(Request::Free(address));
        }
    }

    unsafe fn upload(&self, stream: Handle, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and `data` is borrowed until the copy is done.
        unsafe {
            if !data.is_empty() {
                self.request(Request::Upload(stream, address, data))?;
            }
            self.synchronize(stream)
        }
    }

    unsafe fn download(&self, stream: Handle, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: as in `upload`.
        unsafe {
            if !data.is_empty() {
                self.request(Request::Download(stream, address, data))?;
            }
            self.synchronize(stream)
        }
    }

    unsafe fn fill(&self, stream: Handle, address: u64, bytes: usize, value: u8) -> Result<()> {
        match bytes {
            0 => Ok(()),
            // SAFETY: the caller vouches for the range and the stream.
            _ => unsafe { self.request(Request::Fill(stream, address, bytes, value)) },
        }
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = Handle::default();
        // SAFETY: it names no handle or memory.
        unsafe { self.request(Request::CreateStream(&mut stream)) }.map(|()| stream)
    }

    unsafe fn destroy_stream(&self, stream: Handle) {
        // SAFETY: the caller owns the stream. The wait keeps a failure of its work from being lost.
        unsafe {
            self.context.deferring(Request::SynchronizeStream(stream));
            self.context.deferring(Request::DestroyStream(stream));
        }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.request(Request::SynchronizeStream(stream)) }?;
        self.context.take_deferred()
    }

    unsafe fn record_event(&self, stream: Handle) -> Result<Handle> {
        let mut event = Handle::default();
        // SAFETY: the caller vouches for the stream, and the event is new.
        unsafe {
            self.request(Request::CreateEvent(&mut event))?;
            let recorded = self.request(Request::RecordEvent(stream, event));
            recorded
                .map(|()| event)
                .inspect_err(|_| self.destroy_event(event))
        }
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: the caller owns the event, and a runtime keeps a pending one until it is reached.
        unsafe { self.context.deferring(Request::DestroyEvent(event)) };
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both handles.
        unsafe { self.request(Request::WaitForEvent(stream, event)) }
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller vouches for both events.
        unsafe {
            self.request(Request::SynchronizeEvent(start))?;
            self.request(Request::SynchronizeEvent(end))?;
            self.request(Request::Milliseconds(start, end, &mut milliseconds))?;
        }
        self.context.take_deferred()?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn kernels(&self, problem: &Problem) -> Result<Vec<&'static str>> {
        let kernels = eligible::<A>(problem, &self.built, self.info())?;
        Ok(kernels.into_iter().map(|kernel| &*kernel.name).collect())
    }

    fn prepare(&self, problem: &Problem, name: &'static str) -> Result<Box<dyn Prepared>> {
        let kernels = eligible::<A>(problem, &self.built, self.info())?;
        let chosen = kernels
            .iter()
            .find(|kernel| kernel.name == name)
            .expect("it was listed");
        let twin = general_twin(chosen, &kernels);
        let q_lens = problem.layouts.q_lens.as_ref();
        let clear = q_lens.map(|_| self.utilities.function("clear_spare_rows", 0));
        Ok(Box::new(PreparedCall {
            chosen: self.launch_of(problem, chosen)?,
            general_twin: twin.map(|twin| self.launch_of(problem, twin)).transpose()?,
            merge_splits: self.merge_splits.clone(),
            clear_spare_rows: clear.transpose()?,
        }))
    }

    unsafe fn merge(&self, stream: Handle, args: &MergeArgs) -> Result<()> {
        let rows = self.rows([args.batch, args.tokens, args.heads])?;
        let blocks = Blocks::looping_over(rows);
        // SAFETY: the kernel takes this struct, whose memory the caller vouches for.
        unsafe { launch_utility(&self.merge_partials, stream, args, rows, blocks) }
    }

    unsafe fn append(&self, stream: Handle, args: &AppendArgs) -> Result<()> {
        let (all, new_lens) = (&args.sequences, args.new_lens.address);
        let is_packed = all.cu_seqlens_q.address != 0;
        let heads = args.parts.iter().map(|part| part.heads).sum();
        let rows = self.rows([if is_packed { 1 } else { all.batch }, all.len_q, heads])?;
        let (function, items, workgroups) = if new_lens != 0 && new_lens == all.kv_lens.address {
            (&self.append_and_advance, all.batch as u32, all.batch as u32)
        } else {
            let waves = UTILITY_THREADS / BLOCK_VALUES as u32;
            (&self.append_tokens, rows, rows.div_ceil(waves).max(1))
        };
        let blocks = Blocks::looping_over(workgroups);
        // SAFETY: both kernels take this struct, whose memory the caller vouches for.
        unsafe { launch_utility(function, stream, args, items, blocks) }
    }

    unsafe fn update(&self, stream: Handle, args: &UpdateArgs, count: usize) -> Result<()> {
        let blocks = Blocks::looping_over((count as u32).div_ceil(UTILITY_THREADS));
        // SAFETY: the kernel takes this struct, whose memory the caller vouches for.
        unsafe { launch_utility(&self.update_entries, stream, args, count as u32, blocks) }
    }

    unsafe fn capture(
        &self,
        stream: Handle,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Handle> {
        let (mut recorded, mut graph) = (Handle::default(), Handle::default());
        // SAFETY: the caller vouches for the stream, and the recording is new.
        unsafe {
            self.request(Request::BeginCapture(stream))?;
            let worked = work();
            let ended = self.request(Request::EndCapture(stream, &mut recorded));
            let made = (worked.and(ended))
                .and_then(|()| self.request(Request::Instantiate(recorded, &mut graph)));
            if recorded != Handle::default() {
                self.context.deferring(Request::DestroyRecording(recorded));
            }
            made.map(|()| graph)
        }
    }

    unsafe fn replay(&self, stream: Handle, graph: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both handles, and for the memory that the graph names.
        unsafe { self.request(Request::Replay(stream, graph)) }
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: the caller owns the graph, and after the wait it is not running.
        unsafe {
            self.context.deferring(Request::SynchronizeDevice);
            self.context.deferring(Request::DestroyGraph(graph));
        }
    }

    unsafe fn probe(&self, stream: Handle, probe: &Probe, memory: u64, rounds: u32) -> Result<()> {
        let object = self.code.get(probes::object(probe.cu_mode));
        let object = object.ok_or_else(|| crate::probes::absent(self.info().id))?;
        let function = self.function(probe.name, object, probe.symbol, 0)?;
        let (count, threads) = probe.grid(self.info().compute_units);
        let lines = probe.lines;
        let mut parameters = [parameter(&memory), parameter(&lines), parameter(&rounds)];
        // SAFETY: every probe takes these, and reads no more than the caller vouches for.
        unsafe { function.launch(stream, Blocks::at_most(count, threads), &mut parameters) }
    }
}
