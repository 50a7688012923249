//! The processes that train together, and the messages between them. A process by itself is a group of one.

mod comm_thread;
mod dims;
mod launch;
mod message;
#[cfg(feature = "mpi")]
mod mpi;
mod pipeline;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use vlft_data::Dataset;
use vlft_ops::Stopped;
use vlft_weights::OF_THIS_MACHINE;

use comm_thread::{CommRequest, CommThread, Inbox, Transport};
pub(crate) use dims::ParallelDims;
pub use launch::Launch;
pub(crate) use message::{Arrays, Message};
pub(crate) use pipeline::PipelineComm;

const TIMEOUT_VARIABLE: &str = "VLFT_RANK_TIMEOUT";
const TIMEOUT_SECONDS: u32 = 30;

/// Messages from one rank keep their order only within a tag.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// Collective operations, and rank 0's instructions.
    Common,
    Features,
    Forward,
    Backward,
}

/// The ranks of a run. Rank 0 leads: it alone writes the output, and reports what went wrong on any.
#[derive(Clone)]
pub struct ProcessGroup {
    rank: usize,
    ranks: usize,
    inbox: Arc<Inbox>,
    requests: Sender<CommRequest>,
}

pub(crate) fn host() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").map_or("this machine".into(), |name| name.trim().to_owned())
}

/// The name in messages of a rank on this machine, such as "rank 1 on spark-2".
fn name_of(rank: usize) -> String {
    format!("rank {rank} on {}", host())
}

impl ProcessGroup {
    /// Joins the other ranks, if `mpirun` or `srun` has started any, does `work`, and shuts down with them.
    ///
    /// Rank 0 gets the result. Another rank gets `None`, or an error that rank 0 could not report. With several ranks,
    /// a process can call this only once.
    pub fn run<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        let launch @ Launch { rank, ranks, .. } = Launch::detect();
        if ranks == 1 {
            return work(&Self::alone()).map(Some);
        }
        let (requests, queue) = mpsc::channel();
        let (connected, is_connected) = mpsc::channel();
        let group = Self { rank, ranks, inbox: Arc::default(), requests };
        let inbox = group.inbox.clone();
        let timeout = timeout_seconds()?;
        let comm_thread = std::thread::Builder::new().name("comm".into()).spawn(move || {
            let transport = connect(launch)?;
            connected.send(())?;
            anyhow::Ok(CommThread::new(transport, inbox, launch, timeout).run(&queue))
        })?;
        // A launcher may take long to start them all, so this is no error.
        let mut connection = is_connected.recv_timeout(Duration::from_secs(timeout.into()));
        if connection == Err(RecvTimeoutError::Timeout) {
            log::warn!(target: OF_THIS_MACHINE, "the other ranks have not started after {timeout} s; still waiting");
            connection = is_connected.recv().map_err(Into::into);
        }
        let result = connection.map_err(Into::into).and_then(|()| work(&group));
        let result = result.map_err(|error| group.name_failed_rank(error));
        let fault = result.as_ref().err().filter(|error| !error.is::<Stopped>()).map(|error| format!("{error:#}"));
        group.enqueue(CommRequest::Shutdown { fault });
        let leader_has_shut_down = comm_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if leader_has_shut_down && !group.is_leader() { Ok(None) } else { result.map(Some) }
    }

    pub(crate) fn alone() -> Self {
        Self { rank: 0, ranks: 1, inbox: Arc::default(), requests: mpsc::channel().0 }
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn ranks(&self) -> usize {
        self.ranks
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.rank == 0
    }

    /// Set by a signal, by the memory monitor, or when another rank stops.
    pub(crate) fn stop_flag(&self) -> Arc<AtomicBool> {
        self.inbox.stop.clone()
    }

    /// Whether another rank has failed, and not just been asked to stop.
    pub(crate) fn has_fault(&self) -> bool {
        self.inbox.fault().is_some()
    }

    /// Adds this rank's name to its error. If another rank's failure has stopped this one, returns that error instead.
    fn name_failed_rank(&self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Stopped>() {
            return self.inbox.fault().map_or(error, |fault| anyhow!(fault));
        }
        error.context(name_of(self.rank))
    }

    /// Keeps this rank from exiting before rank 0. The launcher would otherwise kill rank 0 while it saves.
    pub(crate) fn wait_for_leader_on_exit(&self) {
        self.enqueue(CommRequest::WaitForLeader);
    }

    fn enqueue(&self, request: CommRequest) {
        // A single process has no communication thread, so the send may fail.
        self.requests.send(request).ok();
    }

    /// Queues the message, and returns without waiting.
    pub(crate) fn send(&self, to: usize, tag: Tag, message: &impl Message) -> Result<()> {
        self.enqueue(CommRequest::Send { to, tag: tag as u8, bytes: message.to_bytes()?.into() });
        Ok(())
    }

    /// Sends to every other rank.
    pub(crate) fn send_to_all(&self, message: &impl Message) -> Result<()> {
        if self.ranks > 1 {
            let tag = Tag::Common as u8;
            let bytes = Arc::new(message.to_bytes()?);
            let others = (0..self.ranks).filter(|&to| to != self.rank);
            others.for_each(|to| self.enqueue(CommRequest::Send { to, tag, bytes: bytes.clone() }));
        }
        Ok(())
    }

    /// Waits for the message, or fails with [`Stopped`].
    pub(crate) fn receive<M: Message>(&self, from: usize, tag: Tag) -> Result<M> {
        let bytes = self.inbox.wait_for(from, tag as u8).ok_or(Stopped)?;
        M::from_bytes(&bytes)
            .with_context(|| format!("cannot read what rank {from} sent; run the same build of vlft on all ranks"))
    }

    /// Gives every rank the message of rank 0. The other ranks must pass None.
    pub(crate) fn broadcast<M: Message>(&self, message: Option<M>) -> Result<M> {
        message.map_or_else(|| self.receive(0, Tag::Common), |message| self.send_to_all(&message).map(|()| message))
    }

    /// Returns once every rank has called it.
    pub(crate) fn barrier(&self) -> Result<()> {
        self.all_gather(()).map(drop)
    }

    /// Gives every rank the messages of all, by rank.
    pub(crate) fn all_gather<M: Message>(&self, message: M) -> Result<Vec<M>> {
        self.send_to_all(&message)?;
        let mut message = Some(message);
        let message_of =
            |from| message.take_if(|_| from == self.rank).map_or_else(|| self.receive(from, Tag::Common), Ok);
        (0..self.ranks).map(message_of).collect()
    }

    /// Sums all ranks' arrays. Rank 0 adds them in rank order, so that every rank and every run gets the same bits.
    pub(crate) fn all_reduce(&self, mut arrays: Arrays) -> Result<Arrays> {
        if !self.is_leader() {
            self.send(0, Tag::Common, &std::mem::take(&mut arrays))?;
            return self.broadcast(None);
        }
        for from in 1..self.ranks {
            arrays.add(self.receive(from, Tag::Common)?);
        }
        self.broadcast(Some(arrays))
    }

    /// `facts` are names with their values. Fails, listing the differences, unless all ranks have the same values.
    pub(crate) fn ensure_equal(&self, facts: Vec<(String, String)>) -> Result<()> {
        let all = self.all_gather((name_of(self.rank), facts))?;
        let mut differences = Vec::new();
        if self.is_leader() {
            for (rank_name, facts) in &all[1..] {
                for ((key, theirs), (_, ours)) in facts.iter().zip(&all[0].1).filter(|(theirs, ours)| theirs != ours) {
                    differences.push(format!("{key} is {theirs} for {rank_name}, but {ours} for rank 0"));
                }
            }
        }
        let list = Dataset::list(&differences);
        ensure!(list.is_empty(), "the ranks differ:{list}\nGive each the same vlft, config, model and data");
        self.broadcast(self.is_leader().then_some(()))
    }
}

#[cfg(feature = "mpi")]
fn connect(launch: Launch) -> Result<Box<dyn Transport>> {
    Ok(Box::new(mpi::Mpi::connect(launch)?))
}

#[cfg(not(feature = "mpi"))]
fn connect(Launch { rank, ranks, .. }: Launch) -> Result<Box<dyn Transport>> {
    anyhow::bail!(
        "this process was started as rank {rank} of {ranks}, but this build has no MPI; start it alone, or run \
         `cargo install --locked --path trainer --features mpi` (with CUDA, `--features cuda,mpi`) in vlft's \
         source folder"
    )
}

fn timeout_seconds() -> Result<u32> {
    let Some(text) = std::env::var_os(TIMEOUT_VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(TIMEOUT_SECONDS);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0);
    seconds.with_context(|| format!("{TIMEOUT_VARIABLE} must be a whole number of seconds, at least 1"))
}
