//! The thread that talks to the other ranks.
//!
//! MPI moves data only while it is being called, and waits by spinning. So this thread polls it, and sleeps between:
//! messages travel while the rank computes, and a rank that waits takes no core. Heartbeats detect a lost rank.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Launch;

/// The time between polls while a transfer is in progress. When idle, it grows to the maximum.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How often a rank that waits for a message checks its stop flag, which a signal sets without waking it.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(20);
const HEARTBEATS_PER_SECOND: u32 = 2;
/// How long a rank that shuts down waits for a peer that cannot be interrupted, as in a download.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The tag of a heartbeat, whose payload is the sender's name.
const HEARTBEAT: u8 = u8::MAX;
/// The tag of a rank's last message, whose payload is its error, if any.
const SHUTDOWN: u8 = u8::MAX - 1;

/// Carries messages of any size, in the order in which one rank sent them to another. No call waits for another rank.
pub(super) trait Transport {
    fn send(&mut self, to: usize, tag: u8, bytes: Arc<Vec<u8>>);
    /// Advances all transfers. Returns the sender, tag and bytes of a message that has arrived completely, if any.
    fn poll(&mut self) -> Option<(usize, u8, Vec<u8>)>;
    /// Whether any send or receive is still in progress.
    fn is_busy(&self) -> bool;
    /// Waits until every rank has called it. A transport that is only dropped stays open until the process ends.
    fn close(self: Box<Self>);
}

pub(super) enum CommRequest {
    Send {
        to: usize,
        tag: u8,
        bytes: Arc<Vec<u8>>,
    },
    /// From here on rank 0 may have to save a checkpoint, so a shutdown waits for it without a timeout.
    WaitForLeader,
    Shutdown {
        fault: Option<String>,
    },
}

/// Where this thread puts what it has received, for the main thread.
#[derive(Default)]
pub(super) struct Inbox {
    received: Mutex<Received>,
    has_changed: Condvar,
    pub(super) stop: Arc<AtomicBool>,
}

#[derive(Default)]
struct Received {
    /// By sender and tag.
    messages: HashMap<(usize, u8), VecDeque<Vec<u8>>>,
    /// The first error of another rank.
    fault: Option<String>,
}

impl Inbox {
    /// Waits for the next message with this sender and tag. Returns None if the stop flag is set first.
    pub(super) fn wait_for(&self, from: usize, tag: u8) -> Option<Vec<u8>> {
        let mut received = self.lock();
        loop {
            let message = received.messages.entry((from, tag)).or_default().pop_front();
            if message.is_some() || self.stop.load(Ordering::Relaxed) {
                return message;
            }
            (received, _) =
                self.has_changed.wait_timeout(received, STOP_POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner);
        }
    }

    pub(super) fn fault(&self) -> Option<String> {
        self.lock().fault.clone()
    }

    fn lock(&self) -> MutexGuard<'_, Received> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn halt(&self, fault: Option<String>) {
        let mut received = self.lock();
        received.fault = received.fault.take().or(fault);
        self.stop.store(true, Ordering::Relaxed);
        self.has_changed.notify_all();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PeerState {
    /// Counts the heartbeats that this rank has sent since it last heard from the peer. Unlike a clock, the count does
    /// not advance while the whole job is suspended.
    Alive(u32),
    ShutDown,
    Lost,
}

struct Peer {
    name: String,
    state: PeerState,
}

impl Peer {
    fn is_alive(&self) -> bool {
        matches!(self.state, PeerState::Alive(_))
    }
}

pub(super) struct CommThread {
    transport: Box<dyn Transport>,
    inbox: Arc<Inbox>,
    rank: usize,
    /// By rank, this one included.
    peers: Vec<Peer>,
    timeout_seconds: u32,
}

impl CommThread {
    pub(super) fn new(transport: Box<dyn Transport>, inbox: Arc<Inbox>, launch: Launch, timeout_seconds: u32) -> Self {
        let peer = |rank| Peer { name: format!("rank {rank}"), state: PeerState::Alive(0) };
        let mut peers: Vec<_> = (0..launch.ranks).map(peer).collect();
        peers[launch.rank].name = launch.to_string();
        Self { transport, inbox, rank: launch.rank, peers, timeout_seconds }
    }

    /// Runs until all ranks have shut down, or the wait for them times out. Returns whether rank 0 has shut down.
    pub(super) fn run(mut self, requests: &Receiver<CommRequest>) -> bool {
        let mut interval = MIN_POLL_INTERVAL;
        let mut next_heartbeat = Instant::now();
        let mut waits_for_leader = false;
        let mut deadline = None;
        loop {
            let request = requests.recv_timeout(interval);
            interval = if request.is_ok() || self.transport.is_busy() {
                MIN_POLL_INTERVAL
            } else {
                MAX_POLL_INTERVAL.min(interval + interval / 4)
            };
            match request {
                Ok(CommRequest::Send { to, tag, bytes }) => self.transport.send(to, tag, bytes),
                Ok(CommRequest::WaitForLeader) => waits_for_leader = true,
                Ok(CommRequest::Shutdown { fault }) => {
                    self.send_to_peers(SHUTDOWN, fault.unwrap_or_default());
                    self.peers[self.rank].state = PeerState::ShutDown;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return false,
            }
            while let Some((from, tag, bytes)) = self.transport.poll() {
                self.handle_message(from, tag, bytes);
            }
            if Instant::now() >= next_heartbeat {
                next_heartbeat = Instant::now() + Duration::from_secs(1) / HEARTBEATS_PER_SECOND;
                self.heartbeat();
            }
            if self.peers[self.rank].is_alive() || waits_for_leader && self.peers[0].is_alive() {
                continue;
            }
            if self.peers.iter().all(|peer| peer.state == PeerState::ShutDown) && !self.transport.is_busy() {
                self.transport.close();
                return true;
            }
            let has_lost_peer = self.peers.iter().any(|peer| peer.state == PeerState::Lost);
            let grace = if has_lost_peer { SHUTDOWN_TIMEOUT / 10 } else { SHUTDOWN_TIMEOUT };
            if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + grace) {
                return self.peers[0].state == PeerState::ShutDown;
            }
        }
    }

    fn send_to_peers(&mut self, tag: u8, text: String) {
        let bytes = Arc::new(text.into_bytes());
        for (to, peer) in self.peers.iter().enumerate() {
            if to != self.rank && peer.state != PeerState::Lost {
                self.transport.send(to, tag, bytes.clone());
            }
        }
    }

    fn handle_message(&mut self, from: usize, tag: u8, bytes: Vec<u8>) {
        let is_running = self.peers[self.rank].is_alive() && !self.inbox.stop.load(Ordering::Relaxed);
        let peer = &mut self.peers[from];
        let text = || String::from_utf8_lossy(&bytes).into_owned();
        if let PeerState::Alive(silence) = &mut peer.state {
            *silence = 0;
        }
        match tag {
            HEARTBEAT => peer.name = text(),
            SHUTDOWN => {
                peer.state = PeerState::ShutDown;
                if is_running && self.rank == 0 && bytes.is_empty() {
                    log::warn!("{} was asked to stop", peer.name);
                }
                // Rank 0 stops when any rank does, and the others only when rank 0 does. So the first error that rank 0
                // receives is the cause, and not another rank's reaction to it.
                if from == 0 || self.rank == 0 {
                    self.inbox.halt(Some(text()).filter(|fault| !fault.is_empty()));
                }
            }
            _ => {
                self.inbox.lock().messages.entry((from, tag)).or_default().push_back(bytes);
                self.inbox.has_changed.notify_all();
            }
        }
    }

    fn heartbeat(&mut self) {
        if self.peers[self.rank].is_alive() {
            self.send_to_peers(HEARTBEAT, self.peers[self.rank].name.clone());
        }
        for (_, peer) in self.peers.iter_mut().enumerate().filter(|&(rank, _)| rank != self.rank) {
            let PeerState::Alive(silence) = &mut peer.state else { continue };
            *silence += 1;
            if *silence > self.timeout_seconds.saturating_mul(HEARTBEATS_PER_SECOND) {
                peer.state = PeerState::Lost;
                self.inbox.halt(Some(format!(
                    "{} has given no sign of life for {} s: it has died or frozen, or its network is down; check \
                     that machine, or raise VLFT_RANK_TIMEOUT",
                    peer.name, self.timeout_seconds
                )));
            }
        }
    }
}
