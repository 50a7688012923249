//! Spreads independent tasks over the cores.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

static CORES: LazyLock<u64> = LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| cores.get() as u64));

/// Work that takes less time than this is not worth starting another thread for.
const WORTH_A_THREAD: Duration = Duration::from_micros(300);

/// Runs tasks `0..count`, each thread with a worker of its own. The error is always that of the first task to fail
/// in that order, whatever the timing.
pub(crate) fn for_each<W: FnMut(u64) -> Result>(count: u64, new_worker: impl Fn() -> W + Sync) -> Result {
    if count == 0 {
        return Ok(());
    }
    let mut worker = new_worker();
    let start = Instant::now();
    worker(0)?;
    if start.elapsed().mul_f64((count - 1) as f64) < WORTH_A_THREAD {
        return (1..count).try_for_each(worker);
    }

    let next = AtomicU64::new(1);
    let drain = |mut worker: W| -> Option<(u64, Error)> {
        let mut tasks = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&task| task < count);
        let failure = tasks.find_map(|task| Some((task, worker(task).err()?)));
        next.fetch_max(count, Relaxed);
        failure
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..CORES.min(count - 1)).map(|_| scope.spawn(|| drain(new_worker()))).collect();
        let main_result = drain(worker);
        let failures =
            others.into_iter().filter_map(|other| other.join().expect("a worker panicked")).chain(main_result);
        failures.min_by_key(|&(task, _)| task).map_or(Ok(()), |(_, error)| Err(error))
    })
}
