//! An open GPU. All work goes through [`Gpu::dispatch`], which counts and times it, and explains failures.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaStream};

use super::allocation::Allocator;
use super::blas::Blas;
use super::modules::Loaded;
use super::profile::{Shape, Timeline};
use super::staging::Staging;
use super::{Cost, Error, Gpu, Result, driver, lock};

/// The environment variable that sets [`Options::waits_after_each_launch`].
pub const SYNC_VARIABLE: &str = "VLFT_CUDA_SYNC";
/// How many launches an error lists.
const LISTED_LAUNCHES: usize = 12;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Slow, but a fault is then reported by the launch that caused it.
    pub waits_after_each_launch: bool,
    /// A folder of compiled modules, which replace the embedded ones.
    pub kernel_folder: Option<PathBuf>,
}

pub(super) struct Device {
    pub(super) name: String,
    pub(super) stream: Arc<CudaStream>,
    pub(super) blas: Blas,
    pub(super) allocator: Arc<Allocator>,
    pub(super) staging: Mutex<Staging>,
    pub(super) loaded: Mutex<Loaded>,
    pub(super) timeline: Mutex<Option<Timeline>>,
    waits_after_each_launch: bool,
    /// The last launches since the last wait, oldest first.
    pending: Mutex<VecDeque<String>>,
}

impl Device {
    pub(super) fn open(number: usize, options: &Options) -> Result<Self> {
        let capability = driver::check_gpu(number).map_err(|reason| Error::Message(reason.to_string()))?;
        let context = CudaContext::new(number)?;
        // SAFETY: these events order a buffer's uses on several streams. There is only one stream, and no buffer yet.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        Ok(Self {
            name: context.name()?,
            blas: Blas::new(&stream)?,
            allocator: Arc::new(Allocator::new(stream.clone())?),
            staging: Mutex::new(Staging::new(&stream)?),
            loaded: Mutex::new(Loaded::new(stream.clone(), capability, options.kernel_folder.as_deref())?),
            timeline: Mutex::default(),
            waits_after_each_launch: options.waits_after_each_launch,
            pending: Mutex::default(),
            stream,
        })
    }

    /// Runs `work`, which calls the driver. If it fails, the error names `what` and the launches that may be to blame.
    pub(super) fn call<T>(&self, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let bound = self.stream.context().bind_to_thread().map_err(Error::from);
        bound.and_then(|()| work()).map_err(|error| {
            let Error::Status(status) = error else { return error };
            let pending = Vec::from(lock(&self.pending).clone()).join(", ");
            Error::Message(if pending.is_empty() {
                format!("{what} failed with {status}")
            } else {
                format!(
                    "the GPU reported {status} during {what}. Kernels run after their launch has returned, so the \
                     cause may be an earlier one. The last launches were {pending}. To find it, run again with \
                     {SYNC_VARIABLE}=1, which waits after each launch"
                )
            })
        })
    }

    /// Waits for all that has been queued.
    pub(super) fn wait(&self) -> Result<()> {
        lock(&self.staging).wait()?;
        lock(&self.pending).clear();
        Ok(())
    }

    fn note_launch(&self, name: &str) {
        let mut pending = lock(&self.pending);
        if pending.len() == LISTED_LAUNCHES {
            pending.pop_front();
        }
        pending.push_back(name.into());
    }
}

impl Gpu {
    /// Counts the `cost`, and unless this is a dry run calls `queue`, which puts the work on the stream.
    pub(super) fn dispatch(
        &self,
        name: &str,
        shape: Shape,
        cost: Cost,
        queue: impl FnOnce(&Device) -> Result<()>,
    ) -> Result<()> {
        *lock(&self.costs).entry(name.into()).or_default() += cost;
        let Some(device) = &self.device else { return Ok(()) };
        device.call(name, || {
            match &mut *lock(&device.timeline) {
                Some(timeline) => timeline.record(&device.stream, name, shape, cost, || queue(device))?,
                None => queue(device)?,
            }
            if device.waits_after_each_launch {
                return device.wait();
            }
            device.note_launch(name);
            Ok(())
        })
    }

    /// Waits for all that has been queued.
    pub(crate) fn wait(&self) -> Result<()> {
        self.device.as_ref().map_or(Ok(()), |device| device.call("a wait", || device.wait()))
    }
}
