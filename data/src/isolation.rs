//! Runs a decoder in a child process, with limits on its memory and time.
//!
//! A small PDF, Parquet file or template can ask for any amount of either, in more ways than could be checked one by
//! one. What has passed here is later decoded again in this process, with the same effort.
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

/// Every core may run a child that stays under this share of the memory. One that needs more runs again, alone.
const SHARE_IN_COMPANY: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// A fork copies the locks that other threads hold, such as the one for backtraces, and nobody releases the copies. So
/// a child that sleeps this long is replaced. Each next one may sleep twice as long, in case it waits for a slow disk.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 10;

/// The child's limit of processor time.
pub(crate) struct Timer {
    limit: Cell<Duration>,
}

impl Timer {
    /// In the child, whose processor time starts at zero.
    pub(crate) fn extend(&self, more: Duration) {
        self.limit.set(self.limit.get() + more);
        let seconds = self.limit.get().as_secs();
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the calls use only `limit`. Once it is passed, a signal ends the process.
        unsafe {
            libc::getrlimit(libc::RLIMIT_CPU, &mut limit);
            limit.rlim_cur = seconds.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_CPU, &limit);
        }
    }
}

enum End {
    Finished,
    OutOfMemory,
    OutOfTime,
    Stalled,
    Crashed,
}

/// The result of `work`, which reads a file of `file_bytes`. It must use no thread pool, as the child
/// has only the calling thread. `remedy` is for a file that passes a limit.
pub(crate) fn run<T: Serialize + DeserializeOwned>(
    file_bytes: usize,
    remedy: &str,
    work: impl Fn(&Timer) -> Result<T>,
) -> Result<T> {
    static ALONE: Mutex<()> = Mutex::new(());
    let memory = DECODING_BYTES + 4 * file_bytes;
    let timer = Timer { limit: Cell::new(DECODING_TIME + TIME_PER_MIB * (file_bytes / MIB) as u32) };
    let (mut end, mut result) = attempt(memory / SHARE_IN_COMPANY, &timer, &work)?;
    if matches!(end, End::OutOfMemory) {
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        (end, result) = attempt(memory, &timer, &work)?;
    }
    match end {
        End::Finished => {
            result.rewind()?;
            serde_json::from_reader::<_, Result<T, String>>(BufReader::new(result))?.map_err(|cause| anyhow!(cause))
        }
        End::OutOfMemory => bail!("it takes more than the limit of {} MiB of memory; {remedy}", memory / MIB),
        End::OutOfTime => bail!("it takes more than the limit of processor time for a file of its size; {remedy}"),
        End::Stalled => bail!("decoding it does not go on; check the disk that it is on"),
        End::Crashed => bail!("it is nested too deeply, or unpacks to more than the memory; {remedy}"),
    }
}

/// With the file that has the result.
fn attempt<T: Serialize>(memory: usize, timer: &Timer, work: &impl Fn(&Timer) -> Result<T>) -> Result<(End, File)> {
    let mut patience = FIRST_PATIENCE;
    loop {
        match in_child(memory, patience, timer, work)? {
            (End::Stalled, _) if patience < FIRST_PATIENCE * (1 << ATTEMPTS) => patience *= 2,
            outcome => return Ok(outcome),
        }
    }
}

fn in_child<T: Serialize>(
    memory: usize,
    patience: Duration,
    timer: &Timer,
    work: &impl Fn(&Timer) -> Result<T>,
) -> Result<(End, File)> {
    let result = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
    let silence = File::options().write(true).open("/dev/null")?;
    let most = resident_bytes("self") + memory;
    panics::silence();
    // SAFETY: the child runs only `work`. `fork` leaves the allocator usable, and any other lock can only stall it.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("cannot start a process to decode it"),
        0 => {
            // SAFETY: these change only the child's own standard error, where a crash would be announced, and limits.
            unsafe {
                libc::dup2(silence.as_raw_fd(), libc::STDERR_FILENO);
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            }
            timer.extend(Duration::ZERO);
            let outcome = panics::catch(|| work(timer)).map_err(|error| format!("{error:#}"));
            let is_written = serde_json::to_writer(io::BufWriter::new(&result), &outcome).is_ok();
            // SAFETY: the parent's destructors and exit handlers must not run here too.
            unsafe { libc::_exit(i32::from(!is_written)) }
        }
        child => Ok((watch(child, most, patience)?, result)),
    }
}

/// Waits for the child. Kills it once it holds more than `most` bytes, or has slept for longer than `patience`.
fn watch(child: libc::pid_t, most: usize, patience: Duration) -> Result<End> {
    let mut status = 0;
    let mut pause = LONGEST_PAUSE / 64;
    let mut last_awake = Instant::now();
    let mut killed_for = None;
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
        let too_large = (resident_bytes(&child.to_string()) > most).then_some(End::OutOfMemory);
        if let Some(cause) = too_large.or((last_awake.elapsed() > patience).then_some(End::Stalled)) {
            // SAFETY: the child has not been waited for, so the number is still its own.
            unsafe { libc::kill(child, libc::SIGKILL) };
            killed_for.get_or_insert(cause);
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Ok(killed_for.unwrap_or(match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
        None if libc::WEXITSTATUS(status) == 0 => End::Finished,
        Some(libc::SIGXCPU) => End::OutOfTime,
        _ => End::Crashed,
    }))
}

/// Whether all of a process's threads are.
fn is_asleep(process: libc::pid_t) -> bool {
    fs::read_dir(format!("/proc/{process}/task")).is_ok_and(|threads| {
        let mut states = threads.flatten().map(|thread| fs::read_to_string(thread.path().join("status")));
        states.all(|status| status.is_ok_and(|status| status.contains("State:\tS")))
    })
}

fn resident_bytes(process: &str) -> usize {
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
            let work = |_: &Timer| {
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
