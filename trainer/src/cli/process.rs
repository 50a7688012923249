//! Process-wide setup, which a library must not do: the log, the threads, signals and the allocator.

use std::io::Write;

use anyhow::Result;
use log::{Level, LevelFilter, Log, Metadata, Record};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use vlft::Launch;
use vlft_weights::OF_THIS_MACHINE;

/// Open MPI sets one of these where the user has said which cores a rank is to have.
const PLACEMENTS: [&str; 5] = [
    "OMPI_MCA_hwloc_base_binding_policy",
    "OMPI_MCA_hwloc_base_cpu_list",
    "OMPI_MCA_hwloc_base_cpu_set",
    "OMPI_MCA_orte_rankfile",
    "OMPI_MCA_rmaps_base_mapping_policy",
];

/// The logger. Rank 0 logs everything; the other ranks log only errors, and warnings about their machine.
struct Logger(Launch);

fn is_of_this_machine(metadata: &Metadata) -> bool {
    metadata.level() <= Level::Warn && metadata.target() == OF_THIS_MACHINE
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("vlft")
            && (self.0.rank == 0 || metadata.level() == Level::Error || is_of_this_machine(metadata))
    }

    fn log(&self, record: &Record) {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            let is_named = self.0.ranks > 1 && is_of_this_machine(record.metadata());
            let rank = if is_named { format!("{}: ", self.0) } else { String::new() };
            let message = vlft_data::text::for_terminal(&record.args().to_string(), &['\n', '\t']);
            // One write, so that ranks' lines do not mix. An error is ignored: a closed terminal must not stop a save.
            std::io::stderr().write_all(format!("{label}{rank}{message}\n").as_bytes()).ok();
        }
    }

    fn flush(&self) {}
}

pub(crate) fn set_up_process(launch: Launch) -> Result<()> {
    log::set_boxed_logger(Box::new(Logger(launch)))?;
    log::set_max_level(if launch.rank == 0 { LevelFilter::Info } else { LevelFilter::Warn });
    if launch.ranks > 1 {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            log::error!("rank {} has crashed", launch.rank);
            report(panic);
        }));
    }
    keep_freed_memory();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(share_cores(launch).unwrap_or(0));
    // With the main thread in the pool, starting a kernel needs no hand-over to another thread.
    Ok(pool.use_current_thread().build_global()?)
}

/// Undoes mpirun's default binding, and returns the thread count of a rank that shares the machine's cores with other
/// ranks. None leaves the count to rayon: the rank is alone, or the user has set a placement or `RAYON_NUM_THREADS`.
fn share_cores(launch: Launch) -> Option<usize> {
    let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_bound = is_set("OMPI_MCA_orte_bound_at_launch");
    if is_bound && PLACEMENTS.into_iter().any(is_set) {
        return None;
    }
    if is_bound {
        use_all_cores();
    }
    let cores = std::thread::available_parallelism().ok()?.get();
    (launch.local_ranks > 1 && !is_set("RAYON_NUM_THREADS")).then(|| (cores / launch.local_ranks).max(1))
}

/// By default `mpirun` binds each of two ranks to a single core, as suits programs without threads.
fn use_all_cores() {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{CpuSet, sched_setaffinity};

        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
        // The kernel leaves out the cores that this process may not use.
        sched_setaffinity(None, &all).ok();
    }
}

/// The signals on which a run saves and stops. SIGHUP is one of them, unless it is ignored, as under `nohup`.
/// `mpirun` passes SIGUSR1 on without killing its ranks a second later.
pub(crate) fn stop_signals() -> impl Iterator<Item = i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    [SIGINT, SIGTERM, SIGUSR1].into_iter().chain(ignored.filter(|mask| mask >> (SIGHUP - 1) & 1 == 0).map(|_| SIGHUP))
}

/// glibc would hand each large activation back to the system, and fault its pages in again for the next one.
#[allow(unsafe_code)]
fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets the allocator's parameters, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_ranks_warn_only_of_their_own_machine() {
        let logs = |rank, level, target| {
            let mut launch = Launch::detect();
            (launch.rank, launch.ranks) = (rank, 2);
            Logger(launch).enabled(&Metadata::builder().level(level).target(target).build())
        };
        assert!(logs(0, Level::Warn, "vlft::data") && !logs(1, Level::Warn, "vlft::data"));
        assert!(logs(1, Level::Warn, OF_THIS_MACHINE) && !logs(1, Level::Info, OF_THIS_MACHINE));
        assert!(logs(1, Level::Error, "vlft"));
    }
}
