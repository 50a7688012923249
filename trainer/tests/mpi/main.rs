//! Trains under Open MPI's `mpirun`, over TCP on the loopback interface, and holds the result against a single process.

mod equivalence;
mod faults;
#[allow(dead_code)]
#[path = "../cli/harness.rs"]
mod harness;
mod launcher;
