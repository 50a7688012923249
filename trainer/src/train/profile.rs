//! `VLFT_PROFILE=FILE`: a line of JSON for each step, with the time of each of its kernels on the GPU.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use vlft_ops::{Engine, Profile};

const VARIABLE: &str = "VLFT_PROFILE";

pub(super) struct Profiler {
    engine: Engine,
    path: PathBuf,
    file: File,
}

#[derive(Serialize)]
struct Line {
    step: usize,
    seconds: f64,
    #[serde(flatten)]
    profile: Profile,
}

impl Profiler {
    /// Lines are appended, so a resumed run keeps those of its earlier steps.
    pub(super) fn from_environment(engine: &Engine) -> Result<Option<Self>> {
        let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) else {
            return Ok(None);
        };
        let is_gpu = engine.gpu_memory()?.is_some();
        ensure!(is_gpu, "{VARIABLE} times a GPU's kernels, and this run is on the CPU; unset it");
        let file = File::options().append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot open {}, which {VARIABLE} names", path.display()))?;
        Ok(Some(Self { engine: engine.clone(), path, file }))
    }

    pub(super) fn start_step(&self) {
        self.engine.start_profile();
    }

    pub(super) fn finish_step(&mut self, step: usize, seconds: f64) -> Result<()> {
        let line = serde_json::to_string(&Line { step, seconds, profile: self.engine.finish_profile()? })? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
