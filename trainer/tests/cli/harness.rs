use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};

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

    /// A case with its first adapter in `init`, the golden data in `data`, and short answers.
    pub(crate) fn with_adapter(case: &str) -> Self {
        let job = Self::case(case).set(&["generate.max_new_tokens=24"]);
        job.copy_in(&format!("cases/{case}/init"), "init");
        job.copy_in("data", "data");
        job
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
        let mut value = self.read_json(name);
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
        let mut command = self.program();
        let mut words = words.split(' ');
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

    /// Without the config.
    pub(crate) fn runs(&self, words: &str) -> Output {
        self.program().args(words.split(' ')).output().unwrap()
    }

    /// Moves the overrides into a config file of its own, so that they are not on the command line.
    pub(crate) fn in_config(mut self) -> Self {
        let mut settings: toml::Table = fs::read_to_string(&self.config).unwrap().parse().unwrap();
        for (section, key) in [("model", "id"), ("data", "train"), ("lora", "init_from")] {
            if let Some(path) = settings[section].get_mut(key) {
                *path = self.config.with_file_name(path.as_str().unwrap()).to_str().unwrap().into();
            }
        }
        for text in std::mem::take(&mut self.overrides) {
            let (key, value) = text.split_once('=').unwrap();
            let (section, key) = key.split_once('.').unwrap();
            let section = settings.entry(section).or_insert(toml::Table::new().into()).as_table_mut().unwrap();
            section.remove(key);
            section.extend((!value.is_empty()).then(|| (key.into(), value.parse().unwrap_or(value.into()))));
        }
        self.write("run.toml", settings.to_string());
        Self { config: self.path("run.toml"), ..self }
    }

    pub(crate) fn read_json(&self, name: &str) -> Value {
        vlft_weights::files::read_json(&self.path(name)).unwrap()
    }

    pub(crate) fn lines(&self, name: &str) -> Vec<Value> {
        fs::read_to_string(self.path(name)).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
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

pub(crate) fn signal(child: &Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -s {name} {}", child.id())]).status().unwrap().success());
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

/// How far two runs' steps may differ, each relative to the expected value.
pub(crate) struct Tolerance {
    pub(crate) loss: f64,
    pub(crate) grad_norm: f64,
}

pub(crate) const ROUNDING: Tolerance = Tolerance { loss: 1e-5, grad_norm: 1e-4 };
/// Of each adapter tensor's change from its start, in f32.
const CHANGE: f64 = 1e-2;

#[track_caller]
pub(crate) fn assert_steps_agree(job: &Job, steps: &[Value], tolerance: &Tolerance) {
    let ours = job.events("step");
    assert!(!steps.is_empty() && ours.len() == steps.len());
    let limits = [("tokens", 0.0), ("supervised_tokens", 0.0), ("learning_rate", 1e-9)];
    for (ours, theirs) in ours.iter().zip(steps) {
        for (key, limit) in limits.into_iter().chain([("loss", tolerance.loss), ("grad_norm", tolerance.grad_norm)]) {
            let [ours, theirs] = [ours, theirs].map(|event| event[key].as_f64().unwrap());
            assert!((ours - theirs).abs() <= limit * theirs, "{}: {key} is {ours}, not {theirs}", job.config.display());
        }
    }
}

/// The Euclidean one.
pub(crate) fn distance(ours: &[f32], theirs: &[f32]) -> f64 {
    ours.iter().zip(theirs).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

/// Adapters are compared by how they moved: after three steps their values would agree even with wrong gradients.
#[track_caller]
pub(crate) fn assert_moved_alike(start: &TensorFile, ours: &TensorFile, theirs: &TensorFile) {
    assert_eq!(Vec::from_iter(ours.0.keys()), Vec::from_iter(theirs.0.keys()));
    for (key, theirs) in &theirs.0 {
        assert_eq!(ours.0[key].shape, theirs.shape, "{key}");
        let [error, change] = [ours, start].map(|from| distance(&from.0[key].values, &theirs.values));
        assert!(change > 0.0 && error <= CHANGE * change, "{key} is off by {error}, in a change of {change}");
    }
}

/// In f32.
#[track_caller]
pub(crate) fn assert_agrees(job: &Job, case: &str, steps: &[Value], adapter: &TensorFile) {
    assert_steps_agree(job, steps, &ROUNDING);
    let start = TensorFile::read(&golden("cases").join(case).join("init/adapter_model.safetensors")).unwrap();
    assert_moved_alike(&start, &job.adapter(), adapter);
}
