//! A native QLoRA trainer for vision-language models.
//!
//! ```no_run
//! use vlft::{Config, Start, Trainer};
//!
//! let config = Config::load("configs/invoice.toml".as_ref(), &[])?;
//! let outcome = Trainer::new(config, Start::Fresh)?.run()?;
//! println!("{outcome}");
//! # anyhow::Ok(())
//! ```
//!
//! Progress and warnings go to the [`log`] crate.

mod adapter;
mod base;
mod check;
mod config;
mod data;
mod device;
mod doctor;
mod eval;
mod export;
mod features;
mod generate;
mod inference;
mod init;
mod inspect;
mod memory;
mod optimizer;
mod output;
mod plan;
mod progress;
mod provenance;
mod report;
mod resume;
mod score;
pub mod shell;
mod step;
mod team;
mod timetable;
mod train;
mod watch;

pub use check::{Report, check, check_ranks};
pub use config::Config;
pub use doctor::{Diagnosis, doctor};
pub use eval::{EvalOptions, Evaluation, evaluate};
pub use export::{
    AdapterLayout, ConvertOptions, Converted, MergeBase, MergeFormat, MergeOptions, Merged, Merger, convert,
};
pub use generate::{Answer, generate};
pub use inference::Subject;
pub use init::init;
pub use inspect::{Fault, Inspection, inspect, repair};
pub use output::Validation;
pub use score::Scores;
pub use team::{Launch, Team};
pub use train::{Outcome, Start, Trainer};
