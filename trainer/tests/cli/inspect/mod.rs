//! Faults that users have met: what `inspect` says, what the loader does, and what `--repair` writes.

mod soundness;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Output;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, events, golden, quantized, repository};

const INDEX: &str = "model/model.safetensors.index.json";
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const TWICE: &str = "model.language_model.layers.1.mlp.experts.3.down_proj.qweight";

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn read(job: &Job, shard: &str) -> Tensors {
    let bytes = fs::read(job.path("model").join(shard)).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))).collect()
}

fn write(job: &Job, shard: &str, tensors: &Tensors) {
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    job.write(&format!("model/{shard}"), safetensors::serialize(views, None).unwrap());
}

fn edit(job: &Job, shard: &str, change: impl FnOnce(&mut Tensors)) {
    let mut tensors = read(job, shard);
    change(&mut tensors);
    write(job, shard, &tensors);
}

/// AutoRound's model, with its second layer in a shard of its own.
fn sharded() -> Job {
    let job = quantized("auto-round", "qwen3-vl-moe");
    let (second, first): (Tensors, Tensors) =
        read(&job, "model.safetensors").into_iter().partition(|(name, _)| name.contains("layers.1."));
    fs::remove_file(job.path("model/model.safetensors")).unwrap();
    let mut index = BTreeMap::new();
    for (shard, tensors) in SHARDS.into_iter().zip([first, second]) {
        write(&job, shard, &tensors);
        index.extend(tensors.into_keys().map(|name| (name, shard)));
    }
    job.write(INDEX, json!({"weight_map": index}).to_string());
    job
}

/// The exit status, standard output and standard error.
fn run(job: &Job, words: &[&str]) -> (i32, String, String) {
    let Output { status, stdout, stderr } = job.program().arg("inspect").args(words).output().unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

fn report(job: &Job, words: &[&str]) -> Value {
    let (status, out, errors) = run(job, &[words, &["--json"]].concat());
    let report: Value = serde_json::from_str(&out).unwrap_or_else(|_| panic!("{errors}"));
    assert_eq!(status, i32::from(report["faults"] != json!([])));
    report
}

#[track_caller]
fn assert_fault(job: &Job, kind: &str, phrases: &[&str]) {
    let faults = report(job, &["model"])["faults"].clone();
    assert!(faults[0]["kind"] == kind && faults[1].is_null(), "{faults}");
    assert_mentions(faults[0]["message"].as_str().unwrap(), phrases);
}

#[track_caller]
fn assert_beyond_repair(job: &Job, kind: &str, phrases: &[&str]) {
    assert_fault(job, kind, phrases);
    job.fails("train", phrases);
    assert!(run(job, &["model", "--repair", "repaired"]).0 == 1 && !job.path("repaired").exists());
}

fn files(job: &Job) -> BTreeMap<std::path::PathBuf, Vec<u8>> {
    fs::read_dir(job.path("model"))
        .unwrap()
        .flatten()
        .map(|file| (file.path(), fs::read(file.path()).unwrap()))
        .collect()
}

/// Repairs `model` into `repaired`, which must have no faults.
#[track_caller]
fn repair(job: &Job) {
    let before = files(job);
    let (status, _, errors) = run(job, &["model", "--repair", "repaired"]);
    assert!(status == 0 && before == files(job), "{errors}");
    assert_eq!(report(job, &["repaired"])["faults"], json!([]));
}

/// Returns the warnings.
#[track_caller]
fn assert_loss(job: &Job, model: &str, metrics: &str) -> String {
    let [_, warnings] = job.succeeds(&format!("train --overwrite --set model.id={model} --set train.max_steps=1"));
    let [ours, theirs] =
        [job.events("step"), events(&repository(metrics), "step")].map(|steps| steps[0]["loss"].as_f64().unwrap());
    assert!((ours - theirs).abs() < 1e-5 * theirs, "{ours} is not {theirs}");
    warnings
}

const AUTO_ROUND: &str = "tests/formats/auto-round/expected/metrics.jsonl";
const DENSE: &str = "tests/goldens/cases/qwen3-vl/metrics.jsonl";

#[test]
fn a_sound_model_is_described() {
    let job = quantized("mlx-4bit", "qwen3-vl-moe");
    let found = report(&job, &["model"]);
    let start = &events(&golden("cases/qwen3-vl-moe/metrics.jsonl"), "start")[0];
    let count = |key: &str| start[key].as_u64().unwrap();
    assert_eq!(found["parameters"], count("parameters") - count("trainable_parameters"));
    assert_eq!(found["bytes"], read(&job, "model.safetensors").values().map(|tensor| tensor.2.len()).sum::<usize>());
    let experts = json!({"component": "experts", "format": "mlx int4", "parameters": 49152, "bytes": 49152 * 5 / 8});
    assert!(found["components"].as_array().unwrap().contains(&experts), "{found}");
    assert_eq!(found["lora_targets"], json!(["experts", "k_proj", "o_proj", "q_proj", "v_proj"]));
    assert!(found["trainable"] == true && found["faults"] == json!([]));
    assert_mentions(&run(&job, &["model/config.json"]).1, &["qwen3_vl_moe", "mlx int4", "attn.proj", "no faults"]);
}

#[test]
fn a_config_that_says_fp8_over_bf16_is_not_believed() {
    let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl");
    let exempt: Vec<_> = (0..400).map(|layer| format!("model.layers.{layer}.mlp.gate")).collect();
    let settings = json!({"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": exempt});
    job.edit_json("model/config.json", |config| config["quantization_config"] = settings);
    assert_mentions(&assert_loss(&job, "model", DENSE), &["fp8", "no tensor is quantized"]);

    job.edit_json("model/config.json", |config| config["model_type"] = json!("glm4v_moe"));
    assert_fault(&job, "false quantization_config", &["fp8, blocks of 32 x 32"]);
    let found = report(&job, &["model"]);
    assert!(found["trainable"] == false && found["lora_targets"].as_array().unwrap().contains(&json!("q_proj")));
    repair(&job);
    assert!(report(&job, &["repaired"])["quantization"].is_null());
}

#[test]
fn identical_copies_load_and_are_repaired() {
    let job = sharded();
    edit(&job, SHARDS[0], |tensors| drop(tensors.insert(TWICE.into(), read(&job, SHARDS[1])[TWICE].clone())));
    job.edit_json(INDEX, |index| index["weight_map"][TWICE] = json!(SHARDS[0]));
    assert_fault(&job, "duplicate", &[TWICE, SHARDS[0], SHARDS[1]]);
    assert_mentions(&assert_loss(&job, "model", AUTO_ROUND), &[TWICE, "identical"]);
    repair(&job);
    let inode = |folder: &str, shard: &str| fs::metadata(job.path(folder).join(shard)).unwrap().ino();
    assert_eq!(SHARDS.map(|shard| inode("model", shard) == inode("repaired", shard)), [false, true]);
    assert!(!assert_loss(&job, "repaired", AUTO_ROUND).contains(TWICE));
    for taken in ["repaired", "model", "model/inner"] {
        assert_eq!(run(&job, &["model", "--repair", taken]).0, 1);
    }

    fs::remove_dir_all(job.path("repaired")).unwrap();
    fs::remove_dir_all(job.path("out")).unwrap();
    edit(&job, SHARDS[0], |tensors| *tensors.get_mut(TWICE).unwrap().2.last_mut().unwrap() ^= 1);
    assert_beyond_repair(&job, "conflicting duplicate", &[TWICE, SHARDS[0], SHARDS[1]]);
}

#[test]
fn a_shard_that_cannot_be_read_is_named() {
    let job = sharded();
    let shard = format!("model/{}", SHARDS[1]);
    let whole = fs::read(job.path(&shard)).unwrap();
    for len in [whole.len() - 1, 100, 0] {
        job.write(&shard, &whole[..len]);
        assert_beyond_repair(&job, "broken shard", &[&shard, "cut short"]);
    }
    job.write(&shard, "version https://git-lfs.github.com/spec/v1\n");
    assert_beyond_repair(&job, "broken shard", &[&shard, "git lfs pull"]);
    fs::remove_file(job.path(&shard)).unwrap();
    assert_beyond_repair(&job, "missing shard", &[&shard]);
}

#[test]
fn a_stale_index_is_not_believed() {
    let changes: [fn(&mut Value); 4] = [
        |map| map[TWICE] = json!(SHARDS[0]),
        |map| map["model.gone.weight"] = json!(SHARDS[0]),
        |map| map.as_object_mut().unwrap().retain(|_, shard| shard == SHARDS[0]),
        |map| {
            map.as_object_mut()
                .unwrap()
                .values_mut()
                .for_each(|shard| *shard = json!("model-00001-of-00009.safetensors"))
        },
    ];
    for change in changes {
        let job = sharded();
        job.edit_json(INDEX, |index| change(&mut index["weight_map"]));
        assert_fault(&job, "stale index", &[INDEX]);
        assert_mentions(&assert_loss(&job, "model", AUTO_ROUND), &["stale"]);
        repair(&job);
    }
}

#[test]
fn an_index_cannot_reach_outside_its_folder() {
    let job = sharded();
    fs::rename(job.path("model").join(SHARDS[1]), job.path("outside.safetensors")).unwrap();
    for name in ["../outside.safetensors".to_owned(), job.path("outside.safetensors").display().to_string()] {
        job.edit_json(INDEX, |index| {
            let shards = index["weight_map"].as_object_mut().unwrap().values_mut();
            shards.filter(|shard| *shard != SHARDS[0]).for_each(|shard| *shard = json!(name));
        });
        assert_eq!(report(&job, &["model"])["faults"][0]["kind"], "broken index");
        job.fails("train", &["not a file beside it"]);
        assert_eq!(run(&job, &["model", "--repair", "repaired"]).0, 1);
    }
}

#[test]
fn a_quantized_weight_needs_all_of_its_tensors() {
    let layer = "model.language_model.layers.0.mlp.experts.2.up_proj";
    for (fixture, end) in [("fp8-per-expert", "weight_scale_inv"), ("awq", "qzeros"), ("modelopt", "weight_scale_2")] {
        let job = quantized(fixture, "qwen3-vl-moe");
        let name = format!("{layer}.{end}");
        edit(&job, "model.safetensors", |tensors| drop(tensors.remove(&name).unwrap()));
        assert_beyond_repair(&job, "unusable weight", &[&name]);
        edit(&job, "model.safetensors", |tensors| tensors.retain(|name, _| !name.starts_with(layer)));
        assert_beyond_repair(&job, "mismatch", &["lacks the up_proj of experts.2"]);
    }
}

#[test]
fn a_group_index_must_name_groups_that_exist() {
    let job = quantized("gptq-shuffled", "qwen3-vl-moe");
    let name = "model.language_model.layers.0.self_attn.q_proj.g_idx";
    edit(&job, "model.safetensors", |tensors| tensors.get_mut(name).unwrap().2[0] = 2);
    job.fails("train", &[name]);
}

#[test]
fn another_key_prefix_is_named_and_repaired() {
    for (old, new) in
        [("", "_orig_mod."), ("model.language_model.", "model.language_model.language_model."), ("model.", "")]
    {
        let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl");
        let renamed = |name: String| name.strip_prefix(old).map_or(name.clone(), |rest| format!("{new}{rest}"));
        let tensors = read(&job, "model.safetensors").into_iter().map(|(name, tensor)| (renamed(name), tensor));
        write(&job, "model.safetensors", &tensors.collect());
        assert_fault(&job, "key prefix", &["another key prefix"]);
        job.fails("train", &["another key prefix", "--repair"]);
        repair(&job);
        assert_loss(&job, "repaired", DENSE);
    }
}

#[test]
fn an_adapter_is_checked_against_a_model_and_vllm() {
    let job = Job::case("qwen3-vl-moe");
    let path = |name: &str| golden(name).display().to_string();
    let adapter = path("cases/qwen3-vl-moe/init");
    let found = report(&job, &[&adapter, "--model", &path("models/qwen3-vl-moe")]);
    let start = &events(&golden("cases/qwen3-vl-moe/metrics.jsonl"), "start")[0];
    assert_eq!([&found["rank"], &found["parameters"]], [&json!(3), &start["trainable_parameters"]]);
    assert_eq!(found["targets"], json!(["experts", "q_proj", "v_proj"]));
    assert!(found["fits_model"] == true && found["fits_vllm"] == true);

    let found = report(&job, &[&adapter, "--model", &path("models/qwen3-vl")]);
    assert!(found["fits_model"] == false && found["faults"][0]["kind"] == "misfit");
    assert_mentions(&run(&job, &[&path("cases/qwen3-vl/init")]).1, &["vLLM ignores", "patch_embed.proj", "vlft merge"]);

    job.copy_in("cases/qwen3-vl-moe/init", "adapter");
    job.write("adapter/adapter_model.safetensors", "cut");
    assert_eq!(report(&job, &["adapter"])["faults"][0]["kind"], "broken adapter");
}

#[test]
fn every_model_is_described_without_its_shards() {
    let job = Job::case("qwen3-vl");
    let mut described = BTreeMap::new();
    let folders = [golden("models"), repository("tests/formats")].map(|parent| parent.read_dir().unwrap());
    for folder in folders.into_iter().flatten().flatten().filter(|folder| folder.path().join("config.json").exists()) {
        let name = folder.file_name().into_string().unwrap();
        for file in folder.path().read_dir().unwrap().flatten().map(|file| file.path()) {
            if file.extension().is_some_and(|extension| extension == "json") {
                job.write(&format!("{name}/{}", file.file_name().unwrap().display()), fs::read(&file).unwrap());
            }
        }
        let found = report(&job, &[&name]);
        assert!(found["trainable"] == true && found["estimated"] == true && found["layers"].is_u64(), "{found}");
        assert!(found["faults"].as_array().unwrap().iter().all(|fault| fault["kind"] == "missing shard"), "{found}");
        described.insert(name, found);
    }
    assert_eq!(described["modelopt"]["quantization"], "modelopt nvfp4 mixed with fp8");
    assert_eq!(described["mlx-4bit"]["quantization"], "mlx int4, groups of 32");
    let with_shards = report(&job, &[&golden("models/qwen3-vl-moe").display().to_string()]);
    assert!(with_shards["estimated"] == false && with_shards["bytes"].is_u64());
    assert_eq!(described["qwen3-vl-moe"]["bytes"], with_shards["bytes"]);
}
