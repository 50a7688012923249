//! The thread that talks to the other ranks.
//!
//! MPI moves data only while it is being called, and waits by spinning. So this thread polls it, with naps between:
//! messages travel while the rank computes, and a rank that waits takes no core. It also learns when another has gone.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::transport::Wire;

/// The shortest nap, while something is on its way, and the longest.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];
const BEATS_A_SECOND: u32 = 2;
/// How long a rank that leaves waits for another that cannot be interrupted, as in a download.
const GRACE: Duration = Duration::from_secs(10);

/// The tag of a sign of life. It holds its sender's name.
const BEAT: u8 = u8::MAX;
/// The tag of a rank's last message. It holds the fault that it leaves for, if any.
const FAREWELL: u8 = u8::MAX - 1;

pub(super) enum Errand {
    Send {
        to: usize,
        tag: u8,
        bytes: Arc<Vec<u8>>,
    },
    /// From here on rank 0 may have a checkpoint to save, and is waited for as long as it lives.
    WaitForLeader,
    Leave {
        fault: Option<String>,
    },
}

/// Where the courier leaves what it has for the rank.
#[derive(Default)]
pub(super) struct Mailbox {
    mail: Mutex<Mail>,
    pub(super) has_news: Condvar,
    pub(super) stop: Arc<AtomicBool>,
}

#[derive(Default)]
pub(super) struct Mail {
    /// By sender and tag.
    pub(super) messages: HashMap<(usize, u8), VecDeque<Vec<u8>>>,
    /// The first thing that went wrong with another rank.
    pub(super) fault: Option<String>,
}

impl Mailbox {
    pub(super) fn open(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn halt(&self, fault: Option<String>) {
        let mut mail = self.open();
        mail.fault = mail.fault.take().or(fault);
        self.stop.store(true, Ordering::Relaxed);
        self.has_news.notify_all();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    /// With the beats since it was last heard. They are this rank's, so a job that is suspended whole loses no one.
    Here(u32),
    Left,
    Lost,
}

struct Peer {
    name: String,
    presence: Presence,
}

impl Peer {
    fn is_here(&self) -> bool {
        matches!(self.presence, Presence::Here(_))
    }
}

pub(super) struct Courier {
    wire: Box<dyn Wire>,
    mailbox: Arc<Mailbox>,
    rank: usize,
    /// By rank, this one included.
    peers: Vec<Peer>,
    patience_seconds: u32,
}

impl Courier {
    pub(super) fn new(
        wire: Box<dyn Wire>,
        mailbox: Arc<Mailbox>,
        [rank, ranks]: [usize; 2],
        name: String,
        patience_seconds: u32,
    ) -> Self {
        let peer = |rank| Peer { name: format!("rank {rank}"), presence: Presence::Here(0) };
        let mut peers: Vec<_> = (0..ranks).map(peer).collect();
        peers[rank].name = name;
        Self { wire, mailbox, rank, peers, patience_seconds }
    }

    /// Works until this rank has left, and the others have too or cannot. Returns whether rank 0 has taken its leave.
    pub(super) fn run(mut self, errands: &Receiver<Errand>) -> bool {
        let (mut nap, mut next_beat, mut waits_for_leader, mut deadline) = (NAPS[0], Instant::now(), false, None);
        loop {
            let errand = errands.recv_timeout(nap);
            nap = if errand.is_ok() || self.wire.is_busy() { NAPS[0] } else { NAPS[1].min(nap + nap / 4) };
            match errand {
                Ok(Errand::Send { to, tag, bytes }) => self.wire.send(to, tag, bytes),
                Ok(Errand::WaitForLeader) => waits_for_leader = true,
                Ok(Errand::Leave { fault }) => {
                    self.tell_all(FAREWELL, fault.unwrap_or_default());
                    self.peers[self.rank].presence = Presence::Left;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return false,
            }
            while let Some((from, tag, bytes)) = self.wire.poll() {
                self.sort(from, tag, bytes);
            }
            if Instant::now() >= next_beat {
                next_beat = Instant::now() + Duration::from_secs(1) / BEATS_A_SECOND;
                self.beat();
            }
            if self.peers[self.rank].is_here() || waits_for_leader && self.peers[0].is_here() {
                continue;
            }
            if self.peers.iter().all(|peer| peer.presence == Presence::Left) && !self.wire.is_busy() {
                self.wire.close();
                return true;
            }
            let is_hopeless = self.peers.iter().any(|peer| peer.presence == Presence::Lost);
            let grace = if is_hopeless { GRACE / 10 } else { GRACE };
            if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + grace) {
                return self.peers[0].presence == Presence::Left;
            }
        }
    }

    fn tell_all(&mut self, tag: u8, text: String) {
        let bytes = Arc::new(text.into_bytes());
        for (to, peer) in self.peers.iter().enumerate() {
            if to != self.rank && peer.presence != Presence::Lost {
                self.wire.send(to, tag, bytes.clone());
            }
        }
    }

    fn sort(&mut self, from: usize, tag: u8, bytes: Vec<u8>) {
        let is_at_work = self.peers[self.rank].is_here() && !self.mailbox.stop.load(Ordering::Relaxed);
        let (peer, text) = (&mut self.peers[from], || String::from_utf8_lossy(&bytes).into_owned());
        if let Presence::Here(silence) = &mut peer.presence {
            *silence = 0;
        }
        match tag {
            BEAT => peer.name = text(),
            FAREWELL => {
                peer.presence = Presence::Left;
                if is_at_work && self.rank == 0 && bytes.is_empty() {
                    log::warn!("{} was asked to stop", peer.name);
                }
                // Rank 0 stops for any other, and the others for rank 0. So it hears of the cause before its effects.
                if from == 0 || self.rank == 0 {
                    self.mailbox.halt(Some(text()).filter(|fault| !fault.is_empty()));
                }
            }
            _ => {
                self.mailbox.open().messages.entry((from, tag)).or_default().push_back(bytes);
                self.mailbox.has_news.notify_all();
            }
        }
    }

    fn beat(&mut self) {
        if self.peers[self.rank].is_here() {
            self.tell_all(BEAT, self.peers[self.rank].name.clone());
        }
        for (_, peer) in self.peers.iter_mut().enumerate().filter(|&(rank, _)| rank != self.rank) {
            let Presence::Here(silence) = &mut peer.presence else { continue };
            *silence += 1;
            if *silence > self.patience_seconds.saturating_mul(BEATS_A_SECOND) {
                peer.presence = Presence::Lost;
                self.mailbox.halt(Some(format!(
                    "{} has given no sign of life for {} s: it has died or frozen, or its network is down",
                    peer.name, self.patience_seconds
                )));
            }
        }
    }
}
