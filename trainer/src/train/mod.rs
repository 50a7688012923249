//! The training run, on one rank or on several.

mod consistency;
mod optimizer;
mod outcome;
mod profile;
mod schedule;
mod setup;
mod training_loop;
mod worker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;

use crate::distributed::ProcessGroup;
use crate::hardware::monitor::MemoryMonitor;
use crate::run;
pub(crate) use outcome::Diverged;
pub use outcome::Outcome;
pub(crate) use schedule::TrainSchedule;
use training_loop::Leader;
use worker::Worker;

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
    /// Setting this flag, on any rank, makes [`Trainer::run`] abandon the current step, save a checkpoint and return.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.group.stop_flag()
    }

    /// A digest of the held-out images and answers, which is the same for every model and prompt.
    pub(crate) fn held_out_digest(&self) -> Result<blake3::Hash> {
        let worker = match &self.role {
            Role::Leader(leader) => &leader.worker,
            Role::Follower(worker) => worker,
        };
        let mut hasher = blake3::Hasher::new();
        for example in &worker.validation.examples {
            example.images.iter().for_each(|image| _ = hasher.update(&image.digest));
            hasher.update(example.answer()?.as_bytes());
        }
        Ok(hasher.finalize())
    }

    /// Only rank 0 returns an outcome. The other ranks end with an error, which [`ProcessGroup::run`] handles.
    pub fn run(self) -> Result<Outcome> {
        self.group.wait_for_leader_on_exit();
        let monitor = |worker: &Worker| MemoryMonitor::start(&worker.runner.engine, self.group.stop_flag());
        match self.role {
            Role::Leader(leader) => {
                let _monitor = monitor(&leader.worker)?;
                leader.run()
            }
            Role::Follower(mut worker) => {
                let _monitor = monitor(&worker)?;
                let Err(error) = worker.follow();
                // A failure to clean up must not hide the error that ended the run.
                run::remove_cache(&worker.config.train.output_dir, self.group.rank()).ok();
                Err(error)
            }
        }
    }
}
