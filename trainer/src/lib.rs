//! A native QLoRA trainer for vision-language models.
//!
//! ```no_run
//! use vlft::{Config, Start, Trainer};
//!
//! let config = Config::load("configs/invoice.toml".as_ref(), &[])?;
//! let outcome = Trainer::new(&config, Start::Fresh)?.run()?;
//! println!("{outcome}");
//! # anyhow::Ok(())
//! ```
//!
//! Progress and warnings go to the [`log`] crate.

// A module imports only those below it here.
mod commands;

mod train;

mod report;

mod generate;

mod runtime;

mod run;

mod resolve;

mod plan;

mod inputs;

mod scoring;

mod distributed;

mod hardware;

mod config;

pub mod shell;

pub use commands::check::{Report, check};
pub use commands::compare::{Comparison, compare};
pub use commands::doctor::{Diagnosis, doctor};
pub use commands::eval::{EvalOptions, Evaluation, evaluate};
pub use commands::export::{
    AdapterLayout, ConvertOptions, Converted, MergeBase, MergeFormat, MergeOptions, Merged, Merger, convert,
};
pub use commands::generate::{Answer, generate};
pub use commands::init::{Project, init, init_for_data};
pub use commands::inspect::{Fault, Inspection, inspect, repair};
pub use commands::predict::{Predicted, predict};
pub use commands::serve::{ServeOptions, Server};
pub use commands::sweep::{Ranking, Sweep};
pub use config::Config;
pub use distributed::{Launch, ProcessGroup};
pub use inputs::adapter::AdapterSource;
pub use run::Validation;
pub use run::resume::Start;
pub use scoring::Scores;
pub use train::{Outcome, Trainer};
