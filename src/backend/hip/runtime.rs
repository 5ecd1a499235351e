//! Finds the HIP runtime, and turns its statuses into errors that say what to do.

use std::ffi::{CStr, OsString, c_int};
use std::sync::{LazyLock, Mutex};

use hip_runtime_sys::hipError_t;
use libloading::Library;

use super::api::Api;
use crate::{DeviceId, Error, Result};

const LIBRARY_VARIABLE: &str = "WAVEATTN_HIP_LIBRARY";
const LIBRARY_NAMES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

const NO_DEVICE: &str = "the HIP runtime found no device; check that the amdgpu driver is loaded \
                         and that this user may open /dev/kfd (the `render` group)";

/// The error is why the runtime is unusable.
static API: LazyLock<Result<Api, String>> = LazyLock::new(load);

fn load() -> Result<Api, String> {
    let (path, library) = open_library()?;
    // Once started, a runtime has threads of its own, so it is never unloaded.
    let library: &'static Library = Box::leak(Box::new(library));
    // Every ROCm has this call, so a machine with no GPU is told just that, however old its runtime.
    // SAFETY: the library is a HIP runtime, in which the function has this signature.
    let status = unsafe {
        let count = library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"hipGetDeviceCount");
        count.map_err(|_| format!("{path:?} is not a HIP runtime"))?(&mut 0)
    };
    // Without a GPU, releases differ in which of these they return.
    if [
        hipError_t::hipErrorNoDevice,
        hipError_t::hipErrorInvalidDevice,
    ]
    .map(code)
    .contains(&status)
    {
        return Err(NO_DEVICE.into());
    }
    // SAFETY: as above.
    unsafe { Api::bind(library) }
        .map_err(|missing| format!("{path:?} lacks {missing}; install ROCm 6 or newer"))
}

fn open_library() -> Result<(OsString, Library), String> {
    // SAFETY: loading runs the library's initialisers, and the name is HIP's or the user's choice.
    let open = |path: OsString| unsafe { Library::new(&path) }.map(|library| (path, library));
    if let Some(path) = std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return open(path.clone()).map_err(|error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string());
            format!("{LIBRARY_VARIABLE} is {path:?}, which cannot be loaded: {cause}")
        });
    }
    let rocm = std::env::var("ROCM_PATH").unwrap_or_else(|_| "/opt/rocm".into());
    let mut paths = LIBRARY_NAMES
        .iter()
        .flat_map(|&name| [name.into(), format!("{rocm}/lib/{name}")]);
    paths.find_map(|path: String| open(path.into()).ok()).ok_or_else(|| {
        format!(
            "no HIP runtime was found; install ROCm 6 or newer, or set {LIBRARY_VARIABLE} to the \
             path of libamdhip64.so"
        )
    })
}

pub const fn code(error: hipError_t) -> c_int {
    error as c_int
}

/// Calls a HIP function with the context's device current, and checks its status.
macro_rules! hip {
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.call(stringify!($name), |api| (api.$name)($($argument),*))
    };
}
pub(super) use hip;

/// One device of the runtime.
pub struct Context {
    api: &'static Api,
    ordinal: u32,
    /// A failure met while dropping something, kept for the next wait to report.
    deferred: Mutex<Option<Error>>,
}

impl Context {
    pub fn new(ordinal: u32) -> Result<Context> {
        let unavailable = |reason| Error::Unavailable {
            device: DeviceId::Hip(ordinal),
            reason,
        };
        let api = API.as_ref().map_err(|reason| unavailable(reason.clone()))?;
        let context = Context {
            api,
            ordinal,
            deferred: Mutex::new(None),
        };
        match context.device_count()? {
            0 => Err(unavailable(NO_DEVICE.into())),
            count if ordinal < count => Ok(context),
            count => Err(unavailable(format!(
                "the last HIP device is hip:{}",
                count - 1
            ))),
        }
    }

    pub fn id(&self) -> DeviceId {
        DeviceId::Hip(self.ordinal)
    }

    pub fn ordinal(&self) -> c_int {
        self.ordinal as c_int
    }

    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: neither call needs a device, and the pointer is to a local.
        unsafe {
            self.check("hipInit", (self.api.hipInit)(0))?;
            self.check(
                "hipGetDeviceCount",
                (self.api.hipGetDeviceCount)(&mut count),
            )?;
        }
        Ok(count.max(0) as u32)
    }

    /// HIP's current device is the thread's, and so the caller's too: it is put back afterwards.
    pub fn call(&self, name: &'static str, call: impl FnOnce(&Api) -> c_int) -> Result<()> {
        let mut previous = 0;
        // SAFETY: the pointer is to a local.
        self.check("hipGetDevice", unsafe {
            (self.api.hipGetDevice)(&mut previous)
        })?;
        if previous == self.ordinal() {
            return self.check(name, call(self.api));
        }
        // SAFETY: the runtime validates the number.
        let select =
            |device| self.check("hipSetDevice", unsafe { (self.api.hipSetDevice)(device) });
        select(self.ordinal())?;
        self.check(name, call(self.api)).and(select(previous))
    }

    pub fn defer(&self, result: Result<()>) {
        if let Err(error) = result {
            self.deferred
                .lock()
                .unwrap_or_else(|e| e.into_inner())
                .get_or_insert(error);
        }
    }

    pub fn take_deferred(&self) -> Result<()> {
        self.deferred
            .lock()
            .unwrap_or_else(|e| e.into_inner())
            .take()
            .map_or(Ok(()), Err)
    }

    /// For before something that queued work may use is destroyed.
    pub fn drain(&self) {
        // SAFETY: the call takes no arguments.
        self.defer(unsafe { hip!(self, hipDeviceSynchronize()) });
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == code(hipError_t::hipSuccess) {
            return Ok(());
        }
        // SAFETY: the runtime describes any status with a C string, or null, which is copied at once.
        let description = unsafe {
            let text = (self.api.hipGetErrorString)(status);
            let text =
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
            // Clears the thread's last error, which the caller's own HIP code would take for its own.
            (self.api.hipGetLastError)();
            text.unwrap_or_else(|| "unknown error".into())
        };
        let message = format!("{description}; {}", advice(status));
        Err(Error::Runtime {
            device: self.id(),
            call,
            status,
            message,
        })
    }
}

fn advice(status: c_int) -> &'static str {
    use hipError_t::*;
    let is = |errors: &[hipError_t]| errors.iter().any(|&error| code(error) == status);
    if is(&[hipErrorOutOfMemory]) {
        "free some memory, or use a smaller batch"
    } else if is(&[
        hipErrorNoBinaryForGpu,
        hipErrorInvalidImage,
        hipErrorInvalidKernelFile,
    ]) {
        "check that ROCm is 6 or newer and that HSA_OVERRIDE_GFX_VERSION is not set"
    } else if is(&[
        hipErrorNoDevice,
        hipErrorInsufficientDriver,
        hipErrorNotInitialized,
    ]) {
        "check that the amdgpu driver matches the installed ROCm, and that /dev/kfd can be opened"
    } else {
        "run `waveattn check` on this device in a new process, and report what it prints"
    }
}
