//! Times each launch with a pair of CUDA events.

use std::collections::BTreeMap;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::{CudaEvent, CudaStream};

use super::{Cost, Gpu, Result, lock};

/// A launch's sizes, such as a product's rows, depth and width. Unused ones are zero.
pub(super) type Shape = [usize; 3];

/// All launches of one kernel on one shape.
#[derive(Clone, Debug)]
pub struct KernelTime {
    pub kernel: String,
    pub shape: Vec<usize>,
    pub cost: Cost,
    pub seconds: f64,
}

#[derive(Default)]
pub(super) struct Timeline(Vec<Span>);

struct Span {
    kernel: String,
    shape: Shape,
    cost: Cost,
    start: CudaEvent,
    end: CudaEvent,
}

impl Timeline {
    pub(super) fn record(
        &mut self,
        stream: &CudaStream,
        kernel: &str,
        shape: Shape,
        cost: Cost,
        queue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Both events are created before `start` is recorded, or else an idle GPU would time the creation of `end`.
        let start = stream.context().new_event(Some(CU_EVENT_DEFAULT))?;
        let end = stream.context().new_event(Some(CU_EVENT_DEFAULT))?;
        start.record(stream)?;
        queue()?;
        end.record(stream)?;
        self.0.push(Span { kernel: kernel.into(), shape, cost, start, end });
        Ok(())
    }
}

impl Gpu {
    /// Times every launch from now until [`Gpu::finish_profile`].
    pub fn start_profile(&self) {
        self.device.iter().for_each(|device| *lock(&device.timeline) = Some(Timeline::default()));
    }

    /// Waits, and returns the times by kernel and shape, longest first.
    pub fn finish_profile(&self) -> Result<Vec<KernelTime>> {
        let timeline = self.device.as_ref().and_then(|device| lock(&device.timeline).take());
        self.wait()?;
        let mut sums = BTreeMap::<_, (Cost, f64)>::new();
        for Span { kernel, shape, cost, start, end } in timeline.unwrap_or_default().0 {
            let (total_cost, seconds) = sums.entry((kernel, shape)).or_default();
            *total_cost += cost;
            *seconds += f64::from(start.elapsed_ms(&end)?) / 1e3;
        }
        let times = sums.into_iter().map(|((kernel, shape), (cost, seconds))| KernelTime {
            kernel,
            shape: shape.into_iter().filter(|&size| size > 0).collect(),
            cost,
            seconds,
        });
        let mut times: Vec<_> = times.collect();
        times.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Ok(times)
    }
}
