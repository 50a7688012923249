//! The one simulated device, and how a call's outcome is reported.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::thread::{self, ThreadId};
use std::time::Instant;

use super::pinned::Pinned;
use super::pool::Heaps;
use super::{Handle, Status, log};
use crate::error::{ensure, error};
use crate::{ErrorKind, Kernel, Memory, Module, Result};

static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(Mutex::default);

#[derive(Default)]
pub(super) struct Device {
    pub(super) memory: Memory,
    pub(super) heaps: Heaps,
    pub(super) pinned: Pinned,
    /// The threads that have queued a copy to the host, and have not waited since.
    pub(super) downloading: HashSet<ThreadId>,
    /// Each loaded module, with the handles of the functions that have been looked up in it.
    pub(super) modules: Table<(Module, BTreeMap<String, Handle>)>,
    pub(super) functions: Table<Kernel>,
    pub(super) streams: Table<()>,
    pub(super) events: Table<Option<Record>>,
    pub(super) cublas: Table<()>,
    /// As on a GPU, nothing works after a fault, so that no caller can treat a fault as temporary.
    faulted: bool,
}

/// When an event was recorded.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub(super) time: Instant,
    /// The number of copies from pinned memory before it.
    pub(super) copies: u64,
}

pub(super) struct Table<T>(BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    /// No two objects ever have the same handle, so one that is stale or of another kind is caught.
    pub(super) fn insert(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub(super) fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| error!(Invalid, "{handle:#x} is not a live handle of this kind"))
    }

    pub(super) fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| error!(Invalid, "{handle:#x} is not a live handle of this kind"))
    }
}

impl Device {
    /// The host has waited for all that is queued.
    pub(super) fn wait_for_all(&mut self) -> Result {
        self.downloading.remove(&thread::current().id());
        self.pinned.wait_for_all()
    }

    /// Fails if a thread makes another call before it has waited for its download, which CUDA may not have finished.
    fn check_download(&self, call: &str) -> Result {
        const BEFORE_A_WAIT: [&str; 4] =
            ["cuMemcpyDtoHAsync", "cuCtxSetCurrent", "cuCtxSynchronize", "cuStreamSynchronize"];
        let is_allowed = !self.downloading.contains(&thread::current().id()) || BEFORE_A_WAIT.contains(&call);
        ensure!(is_allowed, Fault, "missing wait: the host goes on after a download that may not have arrived");
        Ok(())
    }

    pub(super) fn check_stream(&mut self, stream: Handle) -> Result {
        // The default, legacy and per-thread streams are 0, 1 and 2.
        if stream <= 2 { Ok(()) } else { self.streams.get(stream).map(drop) }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Library {
    Driver,
    Cublas,
}

impl Library {
    /// Runs the body of an exported function, reports any error, and returns this library's code for it.
    pub(super) fn call(self, name: &str, body: impl FnOnce(&mut Device) -> Result) -> Status {
        let mut device = DEVICE.lock().expect("a panic in a C function aborts");
        if device.faulted {
            return self.code(ErrorKind::Fault);
        }
        let Err(error) = device.check_download(name).and_then(|()| body(&mut device)) else { return 0 };
        device.faulted = error.kind() == ErrorKind::Fault;
        log::error(name, &error);
        self.code(error.kind())
    }

    /// [`Library::call`] for a kernel's launch. As on a GPU, its fault is the status of the calls that follow.
    pub(super) fn launch(self, name: &str, body: impl FnOnce(&mut Device) -> Result) -> Status {
        let mut has_run = false;
        let status = self.call(name, |device| {
            has_run = true;
            body(device)
        });
        if has_run && status == self.code(ErrorKind::Fault) { 0 } else { status }
    }

    fn code(self, kind: ErrorKind) -> Status {
        let [driver, cublas] = match kind {
            ErrorKind::Invalid => [1, 7],
            ErrorKind::OutOfMemory => [2, 3],
            ErrorKind::NotFound => [500, 7],
            ErrorKind::Fault => [719, 13],
            ErrorKind::Unsupported => [801, 15],
        };
        match self {
            Self::Driver => driver,
            Self::Cublas => cublas,
        }
    }
}
