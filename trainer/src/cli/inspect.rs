//! `inspect`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Describe a checkpoint or an adapter, and its faults; exit with 1 if it has any
    Inspect {
        /// A model's folder or Hugging Face id, or an adapter's folder or file
        path: PathBuf,
        /// Check that the adapter fits this model
        #[arg(long, value_name = "MODEL", conflicts_with = "repair")]
        model: Option<String>,
        /// Write a corrected copy, linking the unchanged shards; exit with 0 if that corrects every fault
        #[arg(long, value_name = "OUT")]
        repair: Option<PathBuf>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let Self::Inspect { path, model, repair, json } = self;
        let inspection = match &repair {
            Some(out) => vlft::repair(&path, out)?,
            None => vlft::inspect(&path, model.as_deref())?,
        };
        crate::report(&inspection, json)?;
        Ok(if inspection.faults.is_empty() || repair.is_some() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
