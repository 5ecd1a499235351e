//! Stream capture, and graphs that replay one stream's work in order.

use std::ffi::{c_int, c_void};
use std::thread::{self, ThreadId};

use super::queue::{Stream, Work};
use super::status::{
    CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, CAPTURE_WRONG_THREAD, ILLEGAL_STATE, INVALID_VALUE,
    Outcome, failure,
};
use super::{Handle, Out, Runtime, call, give, lock};

/// `hipStreamCaptureMode`: whose allocations and device-wide waits a capture forbids.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub(super) struct Capture {
    mode: Mode,
    thread: ThreadId,
    work: Vec<Work>,
    /// The forbidden action that spoiled it.
    invalidated_by: Option<String>,
}

pub(super) struct Graph(Vec<Work>);

impl Capture {
    fn check(&self) -> Outcome {
        self.invalidated_by.as_ref().map_or(Ok(()), |action| {
            Err(failure(
                CAPTURE_INVALIDATED,
                format!("{action} spoiled the capture"),
            ))
        })
    }

    pub fn add(&mut self, work: Work) -> Outcome {
        self.check().map(|()| self.work.push(work))
    }

    fn refuse(&mut self, action: &str) -> Outcome {
        self.invalidated_by = Some(action.into());
        Err(failure(
            CAPTURE_UNSUPPORTED,
            format!("{action} during stream capture"),
        ))
    }
}

impl Stream {
    /// Refuses `action` if this stream is capturing.
    pub fn forbid_capture(&self, action: &str) -> Outcome {
        lock(&self.capture)
            .as_mut()
            .map_or(Ok(()), |capture| capture.refuse(action))
    }
}

impl Runtime {
    /// Refuses `action` if any capture's mode forbids it to this thread.
    pub(super) fn forbid_any_capture(&self, action: &str) -> Outcome {
        let forbids = |capture: &&mut Capture| match capture.mode {
            Mode::Global => true,
            Mode::ThreadLocal => capture.thread == thread::current().id(),
            Mode::Relaxed => false,
        };
        self.streams.all().iter().try_for_each(|stream| {
            lock(&stream.capture)
                .as_mut()
                .filter(forbids)
                .map_or(Ok(()), |capture| capture.refuse(action))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamBeginCapture(stream: Handle, mode: c_int) -> c_int {
    call("hipStreamBeginCapture", |runtime| {
        let mode = match (mode, stream) {
            (_, 0) => {
                return Err(failure(
                    CAPTURE_UNSUPPORTED,
                    "the null stream cannot be captured",
                ));
            }
            (0, _) => Mode::Global,
            (1, _) => Mode::ThreadLocal,
            (2, _) => Mode::Relaxed,
            _ => {
                return Err(failure(
                    INVALID_VALUE,
                    format!("unknown capture mode {mode}"),
                ));
            }
        };
        let stream = runtime.stream(stream)?;
        let mut capture = lock(&stream.capture);
        if capture.is_some() {
            return Err(failure(ILLEGAL_STATE, "the stream is already capturing"));
        }
        *capture = Some(Capture {
            mode,
            thread: thread::current().id(),
            work: Vec::new(),
            invalidated_by: None,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamEndCapture(stream: Handle, graph: Out<Handle>) -> c_int {
    call("hipStreamEndCapture", |runtime| {
        give(graph, || {
            let stream = runtime.stream(stream)?;
            let mut capture = lock(&stream.capture);
            let may_end = |capture: &mut Capture| {
                capture.mode == Mode::Relaxed || capture.thread == thread::current().id()
            };
            match capture.take_if(may_end) {
                Some(capture) => capture
                    .check()
                    .map(|()| runtime.graphs.insert(Graph(capture.work))),
                None if capture.is_some() => Err(failure(
                    CAPTURE_WRONG_THREAD,
                    "another thread began the capture",
                )),
                None => Err(failure(ILLEGAL_STATE, "the stream is not capturing")),
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphInstantiate(
    executable: Out<Handle>,
    graph: Handle,
    _error_node: *mut c_void,
    _log: *mut c_void,
    _log_bytes: usize,
) -> c_int {
    call("hipGraphInstantiate", |runtime| {
        give(executable, || {
            Ok(runtime
                .executable_graphs
                .insert(Graph(runtime.graphs.get(graph)?.0.clone())))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphLaunch(executable: Handle, stream: Handle) -> c_int {
    call("hipGraphLaunch", |runtime| {
        let stream = runtime.stream(stream)?;
        runtime
            .executable_graphs
            .get(executable)?
            .0
            .iter()
            .try_for_each(|work| runtime.submit(&stream, work.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphExecDestroy(executable: Handle) -> c_int {
    call("hipGraphExecDestroy", |runtime| {
        runtime.executable_graphs.remove(executable).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphDestroy(graph: Handle) -> c_int {
    call("hipGraphDestroy", |runtime| {
        runtime.graphs.remove(graph).map(drop)
    })
}
