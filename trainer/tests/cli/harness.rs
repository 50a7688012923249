use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;
use vlft_weights::TensorFile;

pub(crate) fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub(crate) fn golden(path: &str) -> PathBuf {
    repository("tests/goldens").join(path)
}

/// A working directory with a config, `run.toml`, whose output goes to `out`.
pub(crate) struct Job {
    folder: TempDir,
    config: PathBuf,
    overrides: Vec<String>,
}

impl Job {
    /// One of the golden cases.
    pub(crate) fn case(name: &str) -> Self {
        Self::with_config(golden("cases").join(name).join("run.toml"))
    }

    pub(crate) fn with_config(config: PathBuf) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), config, overrides: vec!["train.output_dir=out".into()] }
    }

    /// A case's model and data, with a fresh adapter.
    pub(crate) fn fresh(name: &str) -> Self {
        Self::case(name).set(&["lora.init_from="])
    }

    pub(crate) fn set(mut self, overrides: &[&str]) -> Self {
        self.overrides.extend(overrides.iter().map(|&text| text.to_owned()));
        self
    }

    /// Trains on `records`, beside which the golden images lie.
    pub(crate) fn with_records(self, records: &[Value]) -> Self {
        self.copy_in("data", "data");
        self.write("data/train.jsonl", records.iter().map(|record| format!("{record}\n")).collect::<String>());
        self.set(&["data.train=data/train.jsonl"])
    }

    /// Uses a copy of a golden model, in `model`.
    pub(crate) fn with_model_copy(self, name: &str) -> Self {
        self.copy_in(&format!("models/{name}"), "model");
        self.set(&["model.id=model"])
    }

    pub(crate) fn copy_in(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to)).unwrap();
        for entry in fs::read_dir(golden(from)).unwrap().flatten() {
            fs::copy(entry.path(), self.path(to).join(entry.file_name())).unwrap();
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut value = vlft_weights::files::read_json(&self.path(name)).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
    }

    pub(crate) fn program(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vlft"));
        command.current_dir(self.folder.path()).env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf"));
        command
    }

    /// `words` is the command and its options.
    pub(crate) fn command(&self, words: &str) -> Command {
        let (mut command, mut words) = (self.program(), words.split(' '));
        command.args(words.next()).arg(&self.config);
        command.args(self.overrides.iter().flat_map(|text| ["--set", text])).args(words);
        command
    }

    /// Standard output and standard error.
    pub(crate) fn succeeds(&self, words: &str) -> [String; 2] {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        let texts = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success(), "{words}: {}", texts[1]);
        texts
    }

    pub(crate) fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.succeeds(&format!("{words} --json"))[0]).unwrap()
    }

    /// Fails cleanly, with each of `phrases` in its message.
    pub(crate) fn fails(&self, words: &str, phrases: &[&str]) {
        let output = self.command(words).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{words}: {message}");
        assert_mentions(&message, phrases);
    }

    pub(crate) fn trained(self) -> Self {
        self.succeeds("train");
        self
    }

    pub(crate) fn events(&self, kind: &str) -> Vec<Value> {
        events(&self.path("out/metrics.jsonl"), kind)
    }

    pub(crate) fn adapter_bytes(&self) -> Vec<u8> {
        fs::read(self.path("out/adapter/adapter_model.safetensors")).unwrap()
    }

    pub(crate) fn adapter(&self) -> TensorFile {
        TensorFile::read(&self.path("out/adapter/adapter_model.safetensors")).unwrap()
    }
}

#[track_caller]
pub(crate) fn assert_mentions(message: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
    }
}

/// The whole lines of one kind. A run may be writing the last.
pub(crate) fn events(path: &Path, kind: &str) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|event| event["event"] == kind).collect()
}

/// The golden case `case`, with a fixture's config and weights in place of its model's.
pub(crate) fn quantized(fixture: &str, case: &str) -> Job {
    let job = Job::case(case).with_model_copy(case);
    for entry in fs::read_dir(job.path("model")).unwrap().flatten() {
        if entry.file_name().to_string_lossy().starts_with("model") {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    let files = fs::read_dir(repository("tests/formats").join(fixture)).unwrap().flatten();
    for entry in files.filter(|entry| entry.path().is_file()) {
        fs::copy(entry.path(), job.path("model").join(entry.file_name())).unwrap();
    }
    job
}

/// How far two runs may differ, each relative to the expected value.
pub(crate) struct Tolerance {
    pub(crate) loss: f64,
    pub(crate) grad_norm: f64,
    /// Of each adapter tensor's change from its start, in the Euclidean norm.
    pub(crate) change: f64,
}

pub(crate) const ROUNDING: Tolerance = Tolerance { loss: 1e-5, grad_norm: 1e-4, change: 1e-2 };

/// Adapters are compared by how they moved: after three steps their values would agree even with wrong gradients.
pub(crate) fn assert_agrees(job: &Job, case: &str, steps: &[Value], adapter: &TensorFile, tolerance: &Tolerance) {
    let ours = job.events("step");
    assert!(!steps.is_empty() && ours.len() == steps.len());
    let limits = [("tokens", 0.0), ("supervised_tokens", 0.0), ("learning_rate", 1e-9)];
    for (ours, theirs) in ours.iter().zip(steps) {
        for (key, limit) in limits.into_iter().chain([("loss", tolerance.loss), ("grad_norm", tolerance.grad_norm)]) {
            let [ours, theirs] = [ours, theirs].map(|event| event[key].as_f64().unwrap());
            assert!((ours - theirs).abs() <= limit * theirs, "{case}: {key} is {ours}, not {theirs}");
        }
    }
    let start = TensorFile::read(&golden("cases").join(case).join("init/adapter_model.safetensors")).unwrap();
    let ours = job.adapter();
    assert_eq!(Vec::from_iter(ours.0.keys()), Vec::from_iter(adapter.0.keys()));
    for (key, theirs) in &adapter.0 {
        assert_eq!(ours.0[key].shape, theirs.shape, "{key}");
        let distance = |from: &TensorFile| {
            from.0[key].values.iter().zip(&theirs.values).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
        };
        let (error, change) = (distance(&ours), distance(&start));
        assert!(error <= tolerance.change * change, "{case}: {key} is off by {error}, in a change of {change}");
    }
}
