//! `merge` and `convert`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use vlft::{ConvertOptions, MergeOptions, Merger};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add an adapter to a model's weights, and write a model that needs no adapter
    Merge {
        /// A model's folder, or a Hugging Face id
        #[arg(long)]
        model: String,
        /// A PEFT or MLX adapter, or a checkpoint of a run
        #[arg(long, value_name = "DIR")]
        adapter: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        options: MergeOptions,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Convert an adapter: PEFT to and from MLX, PEFT to GGUF, or a ComfyUI or kohya file to PEFT
    Convert {
        /// An adapter's folder, or its safetensors file
        adapter: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        options: ConvertOptions,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Merge { model, adapter, out, options, json } => {
                let merger = Merger::new(&model, &adapter, &options)?;
                // Until here a signal just ends the process, as there is nothing to clean up.
                for signal in super::stop_signals() {
                    signal_hook::flag::register(signal, merger.stop_flag())?;
                }
                crate::report(&merger.run(&out)?, json)?;
            }
            Self::Convert { adapter, out, options, json } => {
                crate::report(&vlft::convert(&adapter, &out, &options)?, json)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
