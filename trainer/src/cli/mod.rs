//! The commands and their options.

mod export;
mod inspect;
mod process;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};
use vlft::Config;

pub(crate) use process::{set_up_process, stop_signals};

/// Fine-tunes vision-language models with QLoRA
#[derive(Parser)]
#[command(name = "vlft", version)]
pub(crate) enum Command {
    /// Write a config and the sample invoices that it trains on
    Init { dir: PathBuf },
    /// Check a config and its data, and plan the memory, without loading weights
    Check {
        #[command(flatten)]
        config: ConfigArgs,
        /// Print the first N examples, with their supervised tokens marked
        #[arg(long, value_name = "N", default_value_t = 0)]
        show: usize,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Train an adapter
    Train {
        #[command(flatten)]
        config: ConfigArgs,
        /// Go on from a checkpoint: by default the newest, or the beginning if there is none
        #[arg(long, value_name = "CHECKPOINT", conflicts_with = "overwrite")]
        resume: Option<Option<PathBuf>>,
        /// Replace the run in the output folder
        #[arg(long)]
        overwrite: bool,
    },
    /// Measure the loss: by default of the run's adapter on its held-out examples
    Eval {
        #[command(flatten)]
        config: ConfigArgs,
        /// Use this PEFT adapter, or checkpoint
        #[arg(long, value_name = "DIR", conflicts_with = "base")]
        adapter: Option<PathBuf>,
        /// Use no adapter
        #[arg(long)]
        base: bool,
        /// Use this data file
        #[arg(long, value_name = "FILE")]
        data: Option<PathBuf>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Export(export::Command),
    #[command(flatten)]
    Inspect(inspect::Command),
    /// Describe the machine, and test every kernel on it against its plain reference
    Doctor {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub(crate) struct ConfigArgs {
    /// A TOML file, such as the one that `vlft init` writes
    config: PathBuf,
    /// Override a key. The value is TOML, or else a string; an empty one restores the default
    #[arg(long = "set", value_name = "SECTION.KEY=VALUE")]
    overrides: Vec<String>,
}

impl ConfigArgs {
    pub(crate) fn load(&self) -> Result<Config> {
        Config::load(&self.config, &self.overrides)
    }
}
