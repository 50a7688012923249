//! Runs a decoder in a child process, with limits on its memory and time.
//!
//! A small PDF, Parquet file or template can take any amount of either, in more ways than could be checked one by one.
//! A file that stays within the limits here is then safe to decode in the main process.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits::{DECODING_BYTES, DECODING_TIME, MIB, TIME_PER_MIB};
use crate::panics;

/// Children that run in parallel get the memory limit divided by this. One that needs more runs again, alone.
const PARALLEL_MEMORY_DIVISOR: usize = 4;
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A fork copies the locks that other threads hold, such as the one for backtraces, and nobody releases the copies. So
/// a child that sleeps this long is replaced. The timeout doubles with each retry, in case the cause is a slow disk.
const FIRST_STALL_TIMEOUT: Duration = Duration::from_millis(100);
const RETRIES: u32 = 10;

/// The child's limit of CPU time. The kernel ends the child with SIGXCPU once it is exceeded.
pub(crate) struct CpuLimit(Cell<Duration>);

impl CpuLimit {
    /// Must be called only in the child, whose CPU time starts at zero.
    pub(crate) fn extend(&self, more: Duration) {
        self.0.set(self.0.get() + more);
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the calls read and write only `limit`.
        unsafe {
            libc::getrlimit(libc::RLIMIT_CPU, &mut limit);
            limit.rlim_cur = self.0.get().as_secs().min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_CPU, &limit);
        }
    }
}

enum Exit {
    /// The file holds the child's result, as JSON.
    Finished(File),
    OutOfMemory,
    OutOfTime,
    Stalled,
    Crashed,
}

/// Runs `work` in a child, under the limits for a file of `file_bytes`. `work` must use no thread pool, as the child
/// has only the calling thread. `remedy` ends the error message if a limit is exceeded.
pub(crate) fn run<T: Serialize + DeserializeOwned>(
    file_bytes: usize,
    remedy: &str,
    work: impl Fn(&CpuLimit) -> Result<T>,
) -> Result<T> {
    static ALONE: Mutex<()> = Mutex::new(());
    let memory = DECODING_BYTES + 4 * file_bytes;
    let cpu_limit = CpuLimit(Cell::new(DECODING_TIME + TIME_PER_MIB * (file_bytes / MIB) as u32));
    let with_retries = |memory| {
        let timeouts = (0..=RETRIES).map(|retry| FIRST_STALL_TIMEOUT * (1 << retry));
        let mut exits = timeouts.map(|timeout| in_child(memory, timeout, &cpu_limit, &work));
        exits.find(|exit| !matches!(exit, Ok(Exit::Stalled))).unwrap_or(Ok(Exit::Stalled))
    };
    let mut exit = with_retries(memory / PARALLEL_MEMORY_DIVISOR)?;
    if matches!(exit, Exit::OutOfMemory) {
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        exit = with_retries(memory)?;
    }
    match exit {
        Exit::Finished(mut result) => {
            result.rewind()?;
            serde_json::from_reader::<_, Result<T, String>>(BufReader::new(result))?.map_err(|cause| anyhow!(cause))
        }
        Exit::OutOfMemory => bail!("it takes more than the limit of {} MiB of memory; {remedy}", memory / MIB),
        Exit::OutOfTime => bail!("it takes more than the limit of processor time for a file of its size; {remedy}"),
        Exit::Stalled => bail!("decoding it has stalled; check the disk that it is on"),
        Exit::Crashed => bail!("it is nested too deeply, or unpacks to more than the memory; {remedy}"),
    }
}

fn in_child<T: Serialize>(
    memory: usize,
    stall_timeout: Duration,
    cpu_limit: &CpuLimit,
    work: &impl Fn(&CpuLimit) -> Result<T>,
) -> Result<Exit> {
    let result = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
    let null = File::options().write(true).open("/dev/null")?;
    let max_resident = resident_bytes(std::process::id().cast_signed()) + memory;
    panics::silence();
    // SAFETY: the child runs only `work`. `fork` leaves the allocator usable, and any other lock can only stall it.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()).context("cannot start a process to decode it"),
        0 => {}
        child => return wait_for(child, result, max_resident, stall_timeout),
    }
    // The parent reports a crash, so the child prints nothing and dumps no core.
    // SAFETY: the calls change only the child's standard error and limits.
    unsafe {
        libc::dup2(null.as_raw_fd(), libc::STDERR_FILENO);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
    }
    cpu_limit.extend(Duration::ZERO);
    let outcome = panics::catch(|| work(cpu_limit)).map_err(|error| format!("{error:#}"));
    let is_written = serde_json::to_writer(io::BufWriter::new(&result), &outcome).is_ok();
    // SAFETY: `_exit` ends the child without running the parent's destructors and exit handlers.
    unsafe { libc::_exit(i32::from(!is_written)) }
}

/// Kills the child once it holds more than `max_resident` bytes, or has slept for longer than `stall_timeout`.
fn wait_for(child: libc::pid_t, result: File, max_resident: usize, stall_timeout: Duration) -> Result<Exit> {
    let mut interval = MAX_POLL_INTERVAL / 64;
    let mut last_awake = Instant::now();
    let mut killed_for = None;
    let mut status = 0;
    loop {
        // SAFETY: the call writes only `status`.
        match unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } {
            -1 => return Err(io::Error::last_os_error()).context("cannot wait for the process that decodes it"),
            0 => {}
            _ => break,
        }
        if !is_asleep(child) {
            last_awake = Instant::now();
        }
        let too_large = (resident_bytes(child) > max_resident).then_some(Exit::OutOfMemory);
        if let Some(cause) = too_large.or((last_awake.elapsed() > stall_timeout).then_some(Exit::Stalled)) {
            // SAFETY: the child has not been reaped, so no other process can have its id.
            unsafe { libc::kill(child, libc::SIGKILL) };
            killed_for.get_or_insert(cause);
        }
        std::thread::sleep(interval);
        interval = MAX_POLL_INTERVAL.min(2 * interval);
    }
    Ok(killed_for.unwrap_or(match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
        None if libc::WEXITSTATUS(status) == 0 => Exit::Finished(result),
        Some(libc::SIGXCPU) => Exit::OutOfTime,
        _ => Exit::Crashed,
    }))
}

/// Whether all threads of the process are sleeping.
fn is_asleep(process: libc::pid_t) -> bool {
    fs::read_dir(format!("/proc/{process}/task")).is_ok_and(|threads| {
        let mut states = threads.flatten().map(|thread| fs::read_to_string(thread.path().join("status")));
        states.all(|status| status.is_ok_and(|status| status.contains("State:\tS")))
    })
}

fn resident_bytes(process: libc::pid_t) -> usize {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    line.and_then(|kibibytes| kibibytes.parse::<usize>().ok()).unwrap_or(0) << 10
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_another_thread_held_at_the_fork_does_not_hang_the_work() {
        let lock = Mutex::new(7);
        let scratch = tempfile::tempdir().unwrap();
        let forked = scratch.path().join("forked");
        std::thread::scope(|scope| {
            let held = lock.lock().unwrap();
            let work = |_: &CpuLimit| {
                fs::write(&forked, "")?;
                Ok(*lock.lock().unwrap())
            };
            let worker = scope.spawn(move || run(0, "", work));
            while !forked.exists() {
                std::thread::yield_now();
            }
            drop(held);
            assert_eq!(worker.join().unwrap().unwrap(), 7);
        });
    }
}
