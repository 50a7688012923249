//! The processes that train together, and the messages between them. A process by itself is a team of one.

mod comm_thread;
mod dims;
mod launch;
mod message;
#[cfg(feature = "mpi")]
mod mpi;
mod pipeline;
mod transport;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use vlft_data::Dataset;
use vlft_ops::Stopped;
use vlft_weights::OF_THIS_MACHINE;

use comm_thread::{Courier, Errand, Mailbox};
pub(crate) use dims::Seat;
pub use launch::Launch;
pub(crate) use message::{Arrays, Message};
pub(crate) use pipeline::Relay;

const PATIENCE: &str = "VLFT_RANK_TIMEOUT";
const PATIENCE_SECONDS: u32 = 30;
/// How often a rank that waits for a message looks at its stop flag, which a signal sets without waking it.
const GLANCE: Duration = Duration::from_millis(20);

/// Messages from one rank keep their order only within a topic.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    /// What all ranks take part in.
    Common,
    Features,
    Forward,
    Backward,
}

/// The ranks of a run. Rank 0 leads: it alone writes the output, and reports what went wrong on any.
#[derive(Clone)]
pub struct Team {
    rank: usize,
    ranks: usize,
    mailbox: Arc<Mailbox>,
    errands: Sender<Errand>,
}

pub(crate) fn host() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").map_or("this machine".into(), |name| name.trim().to_owned())
}

/// Of a rank on this machine, as in "rank 1 on spark-2".
fn name_of(rank: usize) -> String {
    format!("rank {rank} on {}", host())
}

impl Team {
    /// Joins the other ranks, if `mpirun` or `srun` has started any, does `work`, and takes leave of them.
    ///
    /// Rank 0 has the result. Another has `None`, or an error that it could not leave to rank 0. With several ranks, a
    /// process can call this only once.
    pub fn run<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        let launch @ Launch { rank, ranks, .. } = Launch::detect();
        if ranks == 1 {
            return work(&Self::alone()).map(Some);
        }
        let ((errands, to_do), (connected, is_connected)) = (mpsc::channel(), mpsc::channel());
        let team = Self { rank, ranks, mailbox: Arc::default(), errands };
        let (mailbox, name, patience) = (team.mailbox.clone(), team.name(), patience_seconds()?);
        let courier = std::thread::Builder::new().name("courier".into()).spawn(move || {
            let wire = transport::connect(launch)?;
            connected.send(())?;
            anyhow::Ok(Courier::new(wire, mailbox, [rank, ranks], name, patience).run(&to_do))
        })?;
        // A launcher may take long to start them all, so this is no error.
        let mut connection = is_connected.recv_timeout(Duration::from_secs(patience.into()));
        if connection == Err(RecvTimeoutError::Timeout) {
            log::warn!(target: OF_THIS_MACHINE, "the other ranks have not started after {patience} s; still waiting");
            connection = is_connected.recv().map_err(Into::into);
        }
        let result = connection.map_err(Into::into).and_then(|()| work(&team));
        let result = result.map_err(|error| team.blame(error));
        let fault = result.as_ref().err().filter(|error| !error.is::<Stopped>()).map(|error| format!("{error:#}"));
        team.hand_over(Errand::Leave { fault });
        let leader_has_left = courier.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if leader_has_left && !team.is_leader() { Ok(None) } else { result.map(Some) }
    }

    pub(crate) fn alone() -> Self {
        Self { rank: 0, ranks: 1, mailbox: Arc::default(), errands: mpsc::channel().0 }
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

    fn name(&self) -> String {
        name_of(self.rank)
    }

    /// It is also set when another rank stops.
    pub(crate) fn stop_flag(&self) -> Arc<AtomicBool> {
        self.mailbox.stop.clone()
    }

    /// Whether another rank has failed, and not just been asked to stop.
    pub(crate) fn has_fault(&self) -> bool {
        self.mailbox.open().fault.is_some()
    }

    /// Names the rank that is behind an error.
    fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Stopped>() {
            return self.mailbox.open().fault.clone().map_or(error, |fault| anyhow!(fault));
        }
        error.context(self.name())
    }

    /// However the run ends, no rank will exit, and so make the launcher kill the others, while rank 0 is saving.
    pub(crate) fn let_leader_finish(&self) {
        self.hand_over(Errand::WaitForLeader);
    }

    fn hand_over(&self, errand: Errand) {
        // Without a courier there is no one to tell.
        self.errands.send(errand).ok();
    }

    /// Returns at once.
    pub(crate) fn send(&self, to: usize, topic: Topic, message: &impl Message) -> Result<()> {
        self.hand_over(Errand::Send { to, tag: topic as u8, bytes: message.to_bytes()?.into() });
        Ok(())
    }

    /// Sends to all the others.
    pub(crate) fn announce(&self, message: &impl Message) -> Result<()> {
        if self.ranks > 1 {
            let (tag, bytes) = (Topic::Common as u8, Arc::new(message.to_bytes()?));
            let others = (0..self.ranks).filter(|&to| to != self.rank);
            others.for_each(|to| self.hand_over(Errand::Send { to, tag, bytes: bytes.clone() }));
        }
        Ok(())
    }

    /// Waits for the message, or fails with [`Stopped`].
    pub(crate) fn receive<M: Message>(&self, from: usize, topic: Topic) -> Result<M> {
        let mut mail = self.mailbox.open();
        let bytes = loop {
            if let Some(bytes) = mail.messages.entry((from, topic as u8)).or_default().pop_front() {
                break bytes;
            }
            ensure!(!self.mailbox.stop.load(Ordering::Relaxed), Stopped);
            mail = self.mailbox.has_news.wait_timeout(mail, GLANCE).unwrap_or_else(|error| error.into_inner()).0;
        };
        drop(mail);
        M::from_bytes(&bytes)
            .with_context(|| format!("cannot read what rank {from} sent; run one build of vlft on all"))
    }

    /// Gives every rank the message of the rank `from`, which alone must have one.
    pub(crate) fn broadcast<M: Message>(&self, from: usize, message: Option<M>) -> Result<M> {
        message.map_or_else(|| self.receive(from, Topic::Common), |own| self.announce(&own).map(|()| own))
    }

    /// Gives every rank the messages of all, by rank.
    pub(crate) fn gather<M: Message>(&self, own: M) -> Result<Vec<M>> {
        self.announce(&own)?;
        let mut own = Some(own);
        let of = |from| own.take_if(|_| from == self.rank).map_or_else(|| self.receive(from, Topic::Common), Ok);
        (0..self.ranks).map(of).collect()
    }

    /// Rank 0 adds them up in the order of the ranks, so that all have the same bits, in every run.
    pub(crate) fn sum(&self, mut own: Arrays) -> Result<Arrays> {
        if !self.is_leader() {
            self.send(0, Topic::Common, &std::mem::take(&mut own))?;
            return self.broadcast(0, None);
        }
        for from in 1..self.ranks {
            own.add(self.receive(from, Topic::Common)?);
        }
        self.broadcast(0, Some(own))
    }

    /// Fails unless every rank has the same value for each of these names.
    pub(crate) fn confirm(&self, facts: Vec<(String, String)>) -> Result<()> {
        let (all, mut differences) = (self.gather((self.name(), facts))?, Vec::new());
        if self.is_leader() {
            for (name, facts) in &all[1..] {
                for ((key, theirs), (_, ours)) in facts.iter().zip(&all[0].1).filter(|(theirs, ours)| theirs != ours) {
                    differences.push(format!("{key} is {theirs} for {name}, but {ours} for rank 0"));
                }
            }
        }
        let list = Dataset::list(&differences);
        ensure!(list.is_empty(), "the ranks differ:{list}\nGive each the same vlft, config, model and data");
        self.broadcast(0, self.is_leader().then_some(()))
    }
}

fn patience_seconds() -> Result<u32> {
    let Some(text) = std::env::var_os(PATIENCE).filter(|text| !text.is_empty()) else { return Ok(PATIENCE_SECONDS) };
    let seconds = text.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0);
    seconds.with_context(|| format!("{PATIENCE} must be a whole number of seconds, at least 1"))
}
