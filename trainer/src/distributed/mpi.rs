//! A [`Transport`] of MPI's non-blocking sends and receives.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::request::{Request, StaticScope};
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use super::Launch;
use super::comm_thread::Transport;

/// MPI counts in `i32`, so a message goes in pieces.
const PIECE_BYTES: usize = 1 << 20;
/// This bit is set in the tag of every piece but a message's last.
const HAS_MORE: i32 = 1 << u8::BITS;

pub(super) struct Mpi {
    /// Dropping a `Universe` finalizes MPI, which waits for every rank. Only `close` does that.
    universe: ManuallyDrop<Universe>,
    outgoing: VecDeque<Transfer<Arc<Vec<u8>>>>,
    /// By sender.
    incoming: Vec<Incoming>,
}

#[derive(Default)]
struct Incoming {
    /// The pieces that are being received, each with its tag.
    pieces: VecDeque<(i32, Transfer<Vec<u8>>)>,
    message: Vec<u8>,
}

/// A request with the buffer that MPI uses until it is done. If dropped earlier, it leaks the buffer, which is safe.
struct Transfer<B>(Option<ManuallyDrop<(Request<'static, [u8]>, B)>>);

impl<B> Transfer<B> {
    fn new(request: Request<'static, [u8]>, buffer: B) -> Self {
        Self(Some(ManuallyDrop::new((request, buffer))))
    }

    fn take_if_done(&mut self) -> Option<B> {
        let (request, buffer) = ManuallyDrop::into_inner(self.0.take()?);
        let Err(request) = request.test() else { return Some(buffer) };
        *self = Self::new(request, buffer);
        None
    }
}

impl Mpi {
    /// Only the calling thread may use MPI afterwards.
    pub(super) fn connect(launch: Launch) -> Result<Self> {
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
            .context("MPI has already been initialized in this process")?;
        let universe = ManuallyDrop::new(universe);
        let Launch { rank, ranks, .. } = launch;
        let mpi_rank = universe.world().rank() as usize;
        let mpi_ranks = universe.world().size() as usize;
        ensure!(
            mpi_rank == rank && mpi_ranks == ranks,
            "this process was started as rank {rank} of {ranks}, but to MPI it is rank {mpi_rank} of {mpi_ranks}; use \
             the mpirun of the MPI that vlft was built with, or srun --mpi=pmix"
        );
        let incoming = (0..ranks).map(|_| Incoming::default()).collect();
        Ok(Self { universe, outgoing: VecDeque::new(), incoming })
    }
}

#[allow(unsafe_code)]
impl Transport for Mpi {
    fn send(&mut self, to: usize, tag: u8, bytes: Arc<Vec<u8>>) {
        let world = self.universe.world();
        let mut rest = &bytes[..];
        loop {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(PIECE_BYTES));
            // SAFETY: the transfer keeps the bytes alive and unchanged until the request is done.
            let piece = unsafe { &*std::ptr::from_ref(piece) };
            let tag = i32::from(tag) | if rest.is_empty() { 0 } else { HAS_MORE };
            let request = world.process_at_rank(to as i32).immediate_send_with_tag(StaticScope, piece, tag);
            self.outgoing.push_back(Transfer::new(request, bytes.clone()));
            if rest.is_empty() {
                return;
            }
        }
    }

    fn poll(&mut self) -> Option<(usize, u8, Vec<u8>)> {
        self.outgoing.retain_mut(|transfer| transfer.take_if_done().is_none());
        while let Some((message, status)) = self.universe.world().any_process().immediate_matched_probe() {
            let mut buffer = vec![0; status.count(u8::equivalent_datatype()) as usize];
            // SAFETY: the transfer keeps the bytes alive, and gives them to no one, until the request is done.
            let piece = unsafe { std::slice::from_raw_parts_mut(buffer.as_mut_ptr(), buffer.len()) };
            let transfer = Transfer::new(message.immediate_matched_receive_into(StaticScope, piece), buffer);
            self.incoming[status.source_rank() as usize].pieces.push_back((status.tag(), transfer));
        }
        for (from, Incoming { pieces, message }) in self.incoming.iter_mut().enumerate() {
            while let Some((tag, piece)) =
                pieces.front_mut().and_then(|(tag, transfer)| Some((*tag, transfer.take_if_done()?)))
            {
                pieces.pop_front();
                message.extend_from_slice(&piece);
                if tag & HAS_MORE == 0 {
                    return Some((from, tag as u8, std::mem::take(message)));
                }
            }
        }
        None
    }

    fn is_busy(&self) -> bool {
        !self.outgoing.is_empty() || self.incoming.iter().any(|incoming| !incoming.pieces.is_empty())
    }

    fn close(self: Box<Self>) {
        drop(ManuallyDrop::into_inner(self.universe));
    }
}
