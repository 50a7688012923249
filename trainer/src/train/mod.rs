//! The training run, on one rank or on several.

mod consistency;
mod optimizer;
mod outcome;
mod profile;
mod ranking;
mod schedule;
mod setup;
mod training_loop;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use crate::distributed::ProcessGroup;
use crate::hardware::monitor::MemoryMonitor;
use crate::run;
pub use outcome::Outcome;
pub(crate) use schedule::TrainSchedule;
use training_loop::Leader;
use worker::Worker;

/// What to do about a run that is already in the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Start {
    /// Fail if there is one.
    Fresh,
    /// Replace it.
    Overwrite,
    /// Go on from its newest checkpoint, or from the beginning if it has none.
    Resume,
    /// Go on from this checkpoint.
    ResumeFrom(PathBuf),
}

/// A run that has been checked and loaded. It has changed nothing in its output folder yet.
pub struct Trainer {
    group: ProcessGroup,
    role: Role,
}

enum Role {
    Leader(Box<Leader>),
    Follower(Box<Worker>),
}

impl Trainer {
    /// Setting this flag, on any rank, makes [`Trainer::run`] abandon the step in hand, save a checkpoint and return.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.group.stop_flag()
    }

    /// Only rank 0 has an outcome. Another ends with an error, for [`ProcessGroup::run`] to deal with.
    pub fn run(self) -> Result<Outcome> {
        self.group.let_leader_finish();
        let monitor = |worker: &Worker| MemoryMonitor::start(&worker.runner.engine, self.group.stop_flag());
        match self.role {
            Role::Leader(leader) => {
                let _monitor = monitor(&leader.worker)?;
                leader.run()
            }
            Role::Follower(mut worker) => {
                let _monitor = monitor(&worker)?;
                let Err(error) = worker.follow();
                // The first error is the one to report.
                run::remove_cache(&worker.config.train.output_dir, self.group.rank()).ok();
                Err(error)
            }
        }
    }
}
