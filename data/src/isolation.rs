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
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::foreign;
use crate::limits::{DECODING_BYTES, DECODING_TIME, MIB, TIME_PER_MIB};

/// Every core may run a child that stays under this share of the memory. One that needs more runs again, alone.
const SHARE_IN_COMPANY: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// A child that is not running, for whatever reason, is ended after this many times its limit.
const IDLE_FACTOR: u32 = 60;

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
        // SAFETY: the calls use only `limit`. The signals that they lead to end the process.
        unsafe {
            libc::getrlimit(libc::RLIMIT_CPU, &mut limit);
            limit.rlim_cur = seconds.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_CPU, &limit);
            libc::alarm(seconds as u32 * IDLE_FACTOR);
        }
    }
}

enum End {
    Finished,
    OutOfMemory,
    OutOfTime,
    Crashed,
}

/// The result of `work`, which reads a file of `file_bytes`. It must take no lock, and use no thread pool: the child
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
        End::Crashed => bail!("it is nested too deeply, or unpacks to more than the memory; {remedy}"),
    }
}

/// With the file that has the result.
fn attempt<T: Serialize>(memory: usize, timer: &Timer, work: &impl Fn(&Timer) -> Result<T>) -> Result<(End, File)> {
    let result = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
    let silence = File::options().write(true).open("/dev/null")?;
    let most = resident_bytes("self") + memory;
    foreign::silence_panics();
    // SAFETY: the child runs only `work`, which takes no lock but the allocator's, and `fork` leaves that usable.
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
            let outcome = foreign::decoding(|| work(timer)).map_err(|error| format!("{error:#}"));
            let is_written = serde_json::to_writer(io::BufWriter::new(&result), &outcome).is_ok();
            // SAFETY: the parent's destructors and exit handlers must not run here too.
            unsafe { libc::_exit(i32::from(!is_written)) }
        }
        child => Ok((watch(child, most)?, result)),
    }
}

/// Waits for the child, and kills it once it holds more than `most` bytes.
fn watch(child: libc::pid_t, most: usize) -> Result<End> {
    let mut status = 0;
    let mut pause = LONGEST_PAUSE / 64;
    let mut is_killed = false;
    loop {
        // SAFETY: the call writes only `status`.
        match unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } {
            -1 => return Err(io::Error::last_os_error()).context("cannot wait for the process that decodes it"),
            0 if resident_bytes(&child.to_string()) > most => {
                // SAFETY: the child has not been waited for, so the number is still its own.
                unsafe { libc::kill(child, libc::SIGKILL) };
                is_killed = true;
            }
            0 => {}
            _ => break,
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
    Ok(match libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status)) {
        _ if is_killed => End::OutOfMemory,
        None if libc::WEXITSTATUS(status) == 0 => End::Finished,
        Some(libc::SIGXCPU | libc::SIGALRM) => End::OutOfTime,
        _ => End::Crashed,
    })
}

fn resident_bytes(process: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    line.and_then(|kibibytes| kibibytes.parse::<usize>().ok()).unwrap_or(0) << 10
}
