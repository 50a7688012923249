//! `merge` and `convert`. scripts/serving makes the goldens, with PEFT and with MLX.

mod convert;
mod gguf;
mod merge;
mod merge_faults;
mod merge_formats;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Output;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use vlft_weights::{Array, TensorFile, files};

use crate::harness::{Job, assert_mentions, golden};

/// A working directory, with copies of folders of tests/goldens.
fn job_with(copies: &[(&str, &str)]) -> Job {
    let job = Job::case("smolvlm");
    copies.iter().for_each(|(from, to)| job.copy_in(from, to));
    job
}

/// One of the cases that PEFT has merged, in `model` and `adapter`.
fn peft_case(name: &str) -> Job {
    job_with(&[(&format!("export/peft/{name}/model"), "model"), (&format!("export/peft/{name}/adapter"), "adapter")])
}

fn output(job: &Job, words: &str) -> Output {
    job.program().args(words.split(' ').map(OsStr::new)).output().unwrap()
}

/// Standard output and standard error.
fn run(job: &Job, words: &str) -> [String; 2] {
    let Output { status, stdout, stderr } = output(job, words);
    let texts = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{words}: {}", texts[1]);
    texts
}

/// Fails cleanly, and leaves the working directory as it was.
#[track_caller]
fn refused(job: &Job, words: &str, phrases: &[&str]) {
    let before = listing(&job.path(""));
    let Output { status, stderr, .. } = output(job, words);
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(1), "{words}: {message}");
    assert_mentions(&message, phrases);
    assert_eq!(listing(&job.path("")), before);
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn read_json(job: &Job, name: &str) -> Value {
    files::read_json(&job.path(name)).unwrap()
}

#[derive(Debug, PartialEq)]
struct Stored {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// All tensors of a safetensors file, or of those in a folder.
fn stored(path: &Path) -> BTreeMap<String, Stored> {
    if path.is_dir() {
        let shards = listing(path).into_iter().filter(|name| name.ends_with(".safetensors"));
        return shards.flat_map(|name| stored(&path.join(name))).collect();
    }
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let copies = tensors.map(|(name, view)| {
        (name, Stored { dtype: view.dtype(), shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    });
    copies.collect()
}

fn floats(path: &Path) -> BTreeMap<String, Array> {
    TensorFile::read(path).unwrap().0
}

fn write_floats(job: &Job, name: &str, tensors: impl IntoIterator<Item = (String, Array)>) {
    job.write(name, "");
    TensorFile(tensors.into_iter().collect()).write(&job.path(name)).unwrap();
}

fn edit_floats(job: &Job, name: &str, edit: impl FnOnce(&mut BTreeMap<String, Array>)) {
    let mut tensors = floats(&job.path(name));
    edit(&mut tensors);
    write_floats(job, name, tensors);
}

/// Values between -1 and 1, with no pattern that a wrong index could keep.
fn noise(shape: &[usize], seed: u64) -> Array {
    let values = (0..shape.iter().product()).map(|at| vlft_data::random::uniform(seed, at));
    Array { shape: shape.to_vec(), values: values.collect() }
}

fn write_peft_config(job: &Job, rank: usize, alpha: f64) {
    job.write("adapter/adapter_config.json", json!({"peft_type": "LORA", "r": rank, "lora_alpha": alpha}).to_string());
}

/// `scale · B A`
fn product(b: &Array, a: &Array, scale: f64) -> Vec<f32> {
    let rank = a.shape[0];
    let inputs = a.shape[1];
    let entry = |at: usize| {
        (0..rank).map(|k| f64::from(b.values[at / inputs * rank + k] * a.values[k * inputs + at % inputs])).sum::<f64>()
    };
    (0..b.shape[0] * inputs).map(|at| (scale * entry(at)) as f32).collect()
}

#[track_caller]
fn assert_close(name: &str, ours: &[f32], theirs: &[f32], tolerance: f32) {
    assert_eq!(ours.len(), theirs.len(), "{name}");
    let far = ours.iter().zip(theirs).position(|(a, b)| (a - b).is_nan() || (a - b).abs() > tolerance);
    assert_eq!(far.map(|at| (at, ours[at], theirs[at])), None, "{name}");
}

/// `merged` holds the weights of PEFT's own merge of a case.
#[track_caller]
fn assert_merged_as_by_peft(job: &Job, case: &str) {
    let ours = floats(&job.path("merged/model.safetensors"));
    let theirs = floats(&golden(&format!("export/peft/{case}/merged.safetensors")));
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    for (name, theirs) in theirs {
        assert_eq!(ours[&name].shape, theirs.shape, "{name}");
        assert_close(&name, &ours[&name].values, &theirs.values, 1e-7);
    }
}

const MERGE: &str = "merge --model model --adapter adapter --out merged";
const ADAPTER: &str = "adapter/adapter_model.safetensors";
