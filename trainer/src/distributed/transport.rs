//! All that vlft asks of MPI.

use std::sync::Arc;

use anyhow::Result;

use super::Launch;

/// Carries messages of any size, in the order in which one rank sent them to another. No call waits for another rank.
pub(super) trait Transport {
    fn send(&mut self, to: usize, tag: u8, bytes: Arc<Vec<u8>>);
    /// Moves all transfers on. Returns a message that has arrived whole, after its sender and its tag.
    fn poll(&mut self) -> Option<(usize, u8, Vec<u8>)>;
    /// Whether anything is still on its way, in or out.
    fn is_busy(&self) -> bool;
    /// Waits until every rank has called it. A transport that is only dropped stays open until the process ends.
    fn close(self: Box<Self>);
}

#[cfg(feature = "mpi")]
pub(super) fn connect(launch: Launch) -> Result<Box<dyn Transport>> {
    Ok(Box::new(super::mpi::Mpi::connect(launch)?))
}

#[cfg(not(feature = "mpi"))]
pub(super) fn connect(Launch { rank, ranks, .. }: Launch) -> Result<Box<dyn Transport>> {
    anyhow::bail!(
        "this process was started as rank {rank} of {ranks}, but this build has no MPI; start it alone, or run \
         `cargo install --locked --path trainer --features mpi` (with CUDA, `--features cuda,mpi`) in vlft's \
         source folder"
    )
}
