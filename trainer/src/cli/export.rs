//! `merge` and `convert`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use vlft::{AdapterLayout, ConvertOptions, MergeBase, MergeFormat, MergeOptions, Merger};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add an adapter to a model's weights, and write a model that needs no adapter
    Merge {
        /// A model's folder, or a Hugging Face id
        #[arg(long)]
        model: String,
        /// Its branch, tag or commit: by default the commit that the adapter was trained on
        #[arg(long)]
        revision: Option<String>,
        /// A PEFT or MLX adapter, or a checkpoint of a run
        #[arg(long, value_name = "DIR")]
        adapter: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// By default the same, or bf16 where vlft does not write the model's format
        #[arg(long)]
        format: Option<MergeFormat>,
        /// The values that the update is added to
        #[arg(long, default_value = "trained")]
        base: MergeBase,
        /// Multiply B A by this, and not by the adapter's own scale
        #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
        scale: Option<f64>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Convert an adapter: PEFT to and from MLX, or a ComfyUI or kohya file to PEFT
    Convert {
        /// An adapter's folder, or its safetensors file
        adapter: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// By default MLX for a PEFT adapter, and PEFT for any other
        #[arg(long, value_name = "LAYOUT")]
        to: Option<AdapterLayout>,
        /// From a ComfyUI or kohya file, keep the modules outside attention too
        #[arg(long)]
        include_mlp: bool,
        /// Multiply B A by this, and not by the adapter's own scale
        #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
        scale: Option<f64>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self {
            Self::Merge { model, revision, adapter, out, format, base, scale, json } => {
                let mut options = MergeOptions::default();
                (options.format, options.base, options.scale, options.revision) = (format, base, scale, revision);
                let merger = Merger::new(&model, &adapter, &options)?;
                // Until here a signal just ends the process, as there is nothing to clean up.
                for signal in super::stop_signals() {
                    signal_hook::flag::register(signal, merger.stop_flag())?;
                }
                crate::report(&merger.run(&out)?, json)?;
            }
            Self::Convert { adapter, out, to, include_mlp, scale, json } => {
                let mut options = ConvertOptions::default();
                (options.to, options.include_mlp, options.scale) = (to, include_mlp, scale);
                crate::report(&vlft::convert(&adapter, &out, &options)?, json)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
