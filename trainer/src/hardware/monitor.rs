//! Stops a run, with a checkpoint, before the machine runs out of memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::Result;
use vlft_ops::Engine;
use vlft_weights::{OF_THIS_MACHINE, human_bytes};

use crate::hardware::memory::{self, MemoryBudget};

const PERIOD: Duration = Duration::from_millis(50);

/// A thread that polls the available memory until this is dropped, and sets the stop flag if it runs short.
pub(crate) struct MemoryMonitor {
    _alive: Sender<()>,
}

impl MemoryMonitor {
    pub(crate) fn start(engine: &Engine, stop: Arc<AtomicBool>) -> Result<Self> {
        // The plan leaves the reserve free. A run may use half of it; the other half is for saving the checkpoint.
        Self::polling(memory::available, MemoryBudget::of(engine)?.reserve / 2, stop)
    }

    fn polling(
        available: impl Fn() -> Option<usize> + Send + 'static,
        floor: usize,
        stop: Arc<AtomicBool>,
    ) -> Result<Self> {
        let stop_if_short = move || {
            let Some(left) = available().filter(|&left| left < floor) else { return false };
            let [left, floor] = [left, floor].map(|bytes| human_bytes(bytes as u64));
            log::error!(
                target: OF_THIS_MACHINE,
                "the machine is running out of memory: {left} is available, less than {floor}. Stopping, with a \
                 checkpoint if training has begun; end other programs or lower train.memory_limit before you resume"
            );
            stop.store(true, Ordering::Relaxed);
            true
        };
        let (alive, dropped) = mpsc::channel();
        if !stop_if_short() {
            std::thread::Builder::new().name("memory monitor".into()).spawn(move || {
                while dropped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) && !stop_if_short() {}
            })?;
        }
        Ok(Self { _alive: alive })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_is_set_once_memory_runs_short() {
        // A channel without a buffer: when a send returns, the reading before it has been judged.
        let (readings, next) = mpsc::sync_channel(0);
        let stop = Arc::<AtomicBool>::default();
        let flag = stop.clone();
        let monitor = std::thread::spawn(move || MemoryMonitor::polling(move || next.recv().ok(), 100, flag).unwrap());
        [500, 100, 101].into_iter().for_each(|left| readings.send(left).unwrap());
        assert!(!stop.load(Ordering::Relaxed));
        readings.send(99).unwrap();
        assert!(readings.send(500).is_err() && stop.load(Ordering::Relaxed));
        monitor.join().unwrap();
    }
}
