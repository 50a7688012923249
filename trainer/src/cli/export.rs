//! `merge` and `convert`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use vlft::{AdapterLayout, ConvertOptions};

#[derive(Subcommand)]
pub(crate) enum Command {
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
            Self::Convert { adapter, out, to, include_mlp, scale, json } => {
                let mut options = ConvertOptions::default();
                (options.to, options.include_mlp, options.scale) = (to, include_mlp, scale);
                crate::report(&vlft::convert(&adapter, &out, &options)?, json)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
