//! Finding the HIP runtime, and fallible calls into it.
//!
//! Unlike CUDA's driver, it is a library of which a machine may have several, and each copy in a
//! process has streams and memory of its own. So r4d must use the very copy that its application does.

use std::ffi::CStr;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};
use once_cell::sync::OnceCell;

use super::api::{self, Api};
use crate::error::{Error, Result, ensure, error};
use crate::platform::kind::NO_GPU;
use crate::platform::loaded::libraries_named;

pub const LIBRARY: &str = "libamdhip64";

/// `call!(hipName(arguments))` gives a `Result<()>`, and `call!(or CODE, hipName(arguments))` takes
/// that code for success too. It needs an `unsafe` block.
macro_rules! call {
    (or $harmless:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::platform::hip::runtime::get().and_then(|runtime| {
            runtime.check(stringify!($name), (runtime.api.$name)($($argument),*), $harmless)
        })
    };
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::platform::hip::runtime::call!(or 0, $name($($argument),*))
    };
}
pub(super) use call;

pub struct Runtime {
    pub api: Api,
    pub path: PathBuf,
    /// Whether r4d loaded it, for want of one from the application.
    is_ours: bool,
    _library: Library,
}

/// A failure is not remembered, since the application may yet load a runtime.
#[inline]
pub fn get() -> Result<&'static Runtime> {
    static RUNTIME: OnceCell<Runtime> = OnceCell::new();
    RUNTIME.get_or_try_init(Runtime::load)
}

fn installed() -> impl Iterator<Item = PathBuf> {
    let named = std::env::var_os("ROCM_PATH").map(|home| PathBuf::from(home).join("lib"));
    // The empty folder leaves the search to the dynamic loader.
    let folders = named.into_iter().chain(["".into(), "/opt/rocm/lib".into()]);
    folders.flat_map(|folder| [7, 6].map(|major| folder.join(format!("{LIBRARY}.so.{major}"))))
}

impl Runtime {
    #[cold]
    fn load() -> Result<Self> {
        // SAFETY: loading AMD's runtime runs only its own initialisers. It is never unloaded, since
        // those start threads.
        let open =
            |path| unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NODELETE) }.ok();
        let applications = libraries_named(LIBRARY).into_iter().next();
        let is_ours = applications.is_none();
        let library =
            applications.map_or_else(|| installed().find_map(open), open).ok_or_else(|| {
                error!(Unsupported, "there is no HIP runtime: {LIBRARY}.so.6 or .7 does not load")
            })?;
        let path = libraries_named(LIBRARY).into_iter().next().unwrap_or(LIBRARY.into());
        let find = |name: &str| {
            // SAFETY: the address is not used here.
            let symbol = unsafe { library.get::<*const ()>(name.as_bytes()) };
            symbol.map(|address| *address).map_err(|_| {
                error!(Unsupported, "{} lacks {name}; r4d needs HIP 6 or 7", path.display())
            })
        };
        // SAFETY: they are the runtime's, which stays loaded.
        Ok(Self { api: unsafe { Api::resolve(find) }?, path, is_ours, _library: library })
    }

    #[inline]
    pub fn check(&self, name: &str, code: i32, harmless: i32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: it takes no arguments. It clears the code, which the application would otherwise find
        // after its own next launch and take for that one's.
        unsafe { (self.api.hipGetLastError)() };
        if code == harmless { Ok(()) } else { Err(self.failure(name, code)) }
    }

    #[cold]
    fn failure(&self, name: &str, code: i32) -> Error {
        // SAFETY: it gives a static string for any code.
        let text = unsafe { CStr::from_ptr((self.api.hipGetErrorString)(code)) }.to_string_lossy();
        let message = format!("{name} failed: {text} (HIP error {code})");
        match code {
            api::hipErrorOutOfMemory => error!(OutOfMemory, "{message}"),
            _ => error!(System, "{message}"),
        }
    }

    /// The major and the minor number.
    pub fn version(&self) -> Result<(i32, i32)> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(hipRuntimeGetVersion(&mut version)) }?;
        Ok((version / 10_000_000, version / 100_000 % 100))
    }

    fn check_is_the_hosts(&self) -> Result<()> {
        let others = if self.is_ours { libraries_named(LIBRARY) } else { Vec::new() };
        others.iter().find(|path| **path != self.path).map_or(Ok(()), |other| {
            Err(error!(
                Unsupported,
                "r4d loaded {} before the application loaded {}; import torch, or load the application's HIP \
                 runtime, before the first call of r4d",
                self.path.display(),
                other.display()
            ))
        })
    }
}

/// Starts the runtime, and gives the number of GPUs, which is not 0.
pub fn start() -> Result<i32> {
    let started = get().and_then(|runtime| {
        let mut count = 0;
        runtime.check_is_the_hosts()?;
        // SAFETY: the one pointer is to a local.
        unsafe { call!(hipInit(0)).and_then(|()| call!(hipGetDeviceCount(&mut count))) }?;
        ensure!(count > 0, Unsupported, "the HIP runtime sees none");
        // A later release may change what `api` declares without changing its names.
        let (major, minor) = runtime.version()?;
        ensure!((6..=7).contains(&major), Unsupported, "r4d needs HIP 6 or 7, not {major}.{minor}");
        Ok(count)
    });
    started.map_err(|cause| error!(Unsupported, "{NO_GPU}{cause}"))
}

pub fn current_device() -> Result<i32> {
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(hipGetDevice(&mut device)) }?;
    Ok(device)
}

/// Restores the thread's device on drop.
pub struct Entered(Option<i32>);

#[inline]
pub fn enter(device: i32) -> Result<Entered> {
    let before = Some(current_device()?).filter(|&before| before != device);
    if before.is_some() {
        // SAFETY: the runtime checks the number.
        unsafe { call!(hipSetDevice(device)) }?;
    }
    Ok(Entered(before))
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            // SAFETY: the number came from the runtime.
            let _ = unsafe { call!(hipSetDevice(before)) };
        }
    }
}
