//! The commands and their options.

mod export;
mod inspect;
mod process;

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use vlft::{AdapterSource, Config, ServeOptions, Sweep};

pub(crate) use process::{set_up_process, stop_signals};

/// Fine-tunes vision-language models with QLoRA
#[derive(Parser)]
#[command(name = "vlft", version)]
pub(crate) enum Command {
    /// Write a config: for your own labels, or with the sample invoices that it trains on
    Init {
        dir: PathBuf,
        /// Your data file or folder. The prompt, the image size and the model are chosen to suit it and this machine
        #[arg(long, value_name = "PATH")]
        data: Option<PathBuf>,
        /// Give a key yourself, such as model.id or data.encoding
        #[arg(long = "set", value_name = "SECTION.KEY=VALUE", requires = "data")]
        overrides: Vec<String>,
    },
    /// Check a config and its data, and plan the memory, without loading weights
    Check {
        #[command(flatten)]
        config: ConfigArgs,
        /// Print the first N examples, with their supervised tokens marked
        #[arg(long, value_name = "N", default_value_t = 0)]
        show: usize,
        /// Plan for N ranks, each on a machine like this one: by default as many as mpirun or srun has started
        #[arg(long, value_name = "N")]
        ranks: Option<NonZero<u8>>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Train an adapter. Under mpirun or srun, all ranks train one together
    #[command(mut_arg("config", |config| config.required(false).required_unless_present("resume")))]
    Train {
        #[command(flatten)]
        config: ConfigArgs,
        /// Continue from a checkpoint: by default the newest, or the beginning if there is none
        #[arg(long, value_name = "CHECKPOINT", conflicts_with = "overwrite")]
        resume: Option<Option<PathBuf>>,
        /// Replace the run in the output folder
        #[arg(long)]
        overwrite: bool,
    },
    /// Train every combination of some keys' values, with one load of the model, and rank the runs
    Sweep {
        #[command(flatten)]
        config: ConfigArgs,
        /// A key and its values, such as 'train.learning_rate=[5e-4,1e-3]'
        #[arg(long = "try", value_name = "SECTION.KEY=[A,B,...]", required = true)]
        tries: Vec<String>,
        /// Keep the runs that have finished, and continue those that have begun. This is the default
        #[arg(long, conflicts_with = "overwrite")]
        resume: bool,
        /// Train all runs again
        #[arg(long)]
        overwrite: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Measure the loss and score answers: by default of the run's adapter, on its held-out examples
    #[command(mut_arg("max_new_tokens", only_with_generate), mut_arg("temperature", only_with_generate))]
    Eval {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        source: AdapterArgs,
        /// Use this data file
        #[arg(long, value_name = "FILE")]
        data: Option<PathBuf>,
        /// Also generate answers, and score them
        #[arg(long)]
        generate: bool,
        /// Write the answers to this file, and not into the output folder's predictions/
        #[arg(long, value_name = "FILE", requires = "generate")]
        predictions: Option<PathBuf>,
        #[command(flatten)]
        sampling: SamplingArgs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print the model's answer about some images: by default with the run's adapter
    Generate {
        #[command(flatten)]
        config: ConfigArgs,
        /// All images go into one question, like the pages of a document
        #[arg(value_name = "IMAGE")]
        images: Vec<PathBuf>,
        #[command(flatten)]
        source: AdapterArgs,
        /// Ask this question instead of the training prompt
        #[arg(long, value_name = "TEXT", required_unless_present = "images")]
        prompt: Option<String>,
        #[command(flatten)]
        sampling: SamplingArgs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Answer each of many documents, with a confidence for each field. After a kill, the same command goes on
    Predict {
        #[command(flatten)]
        config: ConfigArgs,
        /// An image, a PDF, a folder of them, or a data file whose answers may be missing
        #[arg(value_name = "INPUT", required = true)]
        inputs: Vec<PathBuf>,
        /// A .jsonl, .csv or .xlsx file. One that has been edited is never overwritten
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        source: AdapterArgs,
        #[command(flatten)]
        sampling: SamplingArgs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Serve OpenAI's chat completions, with the answers that were scored
    Serve {
        #[command(flatten)]
        config: ConfigArgs,
        #[command(flatten)]
        source: AdapterArgs,
        #[command(flatten)]
        options: ServeOptions,
        #[command(flatten)]
        sampling: SamplingArgs,
    },
    /// Compare two runs field by field, on the examples that they share, and say what is within noise
    Compare {
        /// A run's folder or config, or a file of answers that `vlft eval --generate` wrote
        a: PathBuf,
        /// The same for the other
        b: PathBuf,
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
    /// Print a script that completes vlft's commands and options in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub(crate) struct ConfigArgs {
    /// A TOML file, such as the one that `vlft init` writes. To answer, also the folder of an adapter or a merged model
    #[arg(required = true)]
    config: Option<PathBuf>,
    /// Override a key. The value is TOML, or else a string; an empty one restores the default
    #[arg(long = "set", value_name = "SECTION.KEY=VALUE")]
    overrides: Vec<String>,
}

#[derive(Args)]
pub(crate) struct AdapterArgs {
    /// Use this PEFT adapter, or checkpoint
    #[arg(long, value_name = "DIR", conflicts_with = "base")]
    adapter: Option<PathBuf>,
    /// Use no adapter
    #[arg(long)]
    base: bool,
}

/// Short forms of the config's `generate` keys.
#[derive(Args)]
pub(crate) struct SamplingArgs {
    /// The most tokens in an answer
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// Sample at this temperature. 0, the default, takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
}

fn only_with_generate(flag: clap::Arg) -> clap::Arg {
    flag.requires("generate")
}

impl From<AdapterArgs> for AdapterSource {
    fn from(AdapterArgs { adapter, base }: AdapterArgs) -> Self {
        adapter.map_or(if base { Self::Base } else { Self::Run }, Self::Adapter)
    }
}

impl ConfigArgs {
    pub(crate) fn load_for_inference(
        mut self,
        SamplingArgs { max_new_tokens, temperature }: SamplingArgs,
    ) -> Result<Config> {
        self.overrides.extend(max_new_tokens.map(|tokens| format!("generate.max_new_tokens={tokens}")));
        self.overrides.extend(temperature.map(|temperature| format!("generate.temperature={temperature:?}")));
        Config::load_for_inference(&self.config.unwrap_or_default(), &self.overrides)
    }

    /// In `train --resume CONFIG`, clap parses the config as the flag's optional checkpoint. This takes it back.
    pub(crate) fn or_resume_value(mut self, resume: &mut Option<Option<PathBuf>>) -> Self {
        self.config = self.config.or_else(|| resume.as_mut()?.take());
        self
    }

    pub(crate) fn sweep(self, tries: &[String], overwrites: bool) -> Result<Sweep> {
        Sweep::new(&self.config.unwrap_or_default(), &self.overrides, tries, overwrites)
    }

    pub(crate) fn load(&self) -> Result<Config> {
        Config::load(self.config.as_ref().context("name the config: vlft train CONFIG --resume")?, &self.overrides)
    }
}
