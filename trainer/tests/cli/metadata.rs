//! An adapter records all that its answers depend on, and every way of answering with it follows that.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, golden};

const MERGE: &str = "merge --model model --adapter out/adapter --out merged";

/// Trained with `settings`, which stand in its config, on two records with one prompt.
fn trained(model: &str, settings: &[&str]) -> Job {
    let records = [("0.png", "Alder"), ("1.png", "Birch")].map(|(image, text)| json!({"image": image, "text": text}));
    let job = Job::fresh(model).with_model_copy(model).with_records(&records);
    job.set(&["lora.vision_targets=[]", "train.learning_rate=0.01"]).set(settings).in_config().trained()
}

fn loss(job: &Job, flags: &str) -> f64 {
    job.json(format!("eval --data data/train.jsonl {flags}").trim_end())["loss"].as_f64().unwrap()
}

fn shown(job: &Job, flags: &str) -> String {
    job.json(format!("check --show 1 {flags}").trim_end())["shown"][0]["text"].as_str().unwrap().to_owned()
}

fn merge(job: &Job) {
    let output = job.runs(MERGE);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_config_may_not_contradict_the_adapter_and_the_command_line_may() {
    for (recorded, other) in [
        ("data.max_pixels=3000", "data.max_pixels=1100"),
        ("model.quantize=nf4", "model.quantize=none"),
        ("data.prompt=Who?", "data.prompt=When?"),
    ] {
        let job = trained("qwen3-vl", &[recorded]);
        let key = other.split('=').next().unwrap();
        let as_trained = loss(&job, "");
        let job = job.set(&[other]).in_config();
        job.fails("eval --data data/train.jsonl", &[key, "was trained with", "--set"]);
        job.fails("generate data/0.png", &[key]);
        assert_ne!(loss(&job, &format!("--set {other}")), as_trained, "{key}");
        assert_eq!(loss(&job.set(&[&format!("{key}=")]).in_config(), ""), as_trained, "{key}");
    }
}

#[test]
fn another_base_is_refused_unless_the_command_line_names_it_or_a_run_begins_from_the_adapter() {
    let job = trained("qwen3-vl", &[]);
    job.copy_in("models/qwen3-vl", "moved");
    job.copy_in("models/qwen3-vl", "other");
    let mut bytes = fs::read(job.path("other/model.safetensors")).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    bytes[start..].iter_mut().step_by(4).for_each(|low_byte| *low_byte ^= 1);
    job.write("other/model.safetensors", bytes);

    let as_trained = loss(&job, "");
    let job = job.set(&["model.id=moved"]).in_config();
    assert_eq!(loss(&job, ""), as_trained);
    let job = job.set(&["model.id=other"]).in_config();
    job.fails("eval --data data/train.jsonl", &["was trained on", "--set model.id="]);
    assert_ne!(loss(&job, "--set model.id=other"), as_trained);
    job.succeeds("train --set lora.init_from=out/adapter --set train.output_dir=next --set data.max_pixels=1100");
    fs::remove_file(job.path("out/adapter/vlft.json")).unwrap();
    job.succeeds("eval --data data/train.jsonl");
}

#[test]
fn a_merge_is_neither_rounded_nor_adapted_again() {
    let job = trained("qwen3-vl", &["model.quantize=nf4"]);
    let base = loss(&job, "--base");
    let adapted = loss(&job, "");
    merge(&job);
    let merged = job.json("eval --data data/train.jsonl --base --set model.id=merged");
    assert_eq!(merged, job.json("eval --data data/train.jsonl --base --set model.id=merged --set model.quantize=none"));
    assert!((merged["loss"].as_f64().unwrap() - adapted).abs() < 0.02 * (base - adapted) && merged["trained_on"] == 2);

    job.fails("eval --data data/train.jsonl --set model.id=merged", &["already merged", "--base"]);
    job.fails("check --set model.id=merged --set lora.init_from=out/adapter", &["already merged"]);
    let twice = job.runs("merge --model merged --adapter out/adapter --out twice");
    assert_mentions(&String::from_utf8(twice.stderr).unwrap(), &["already merged"]);
    job.succeeds("train --set lora.init_from=out/adapter --set train.output_dir=next");
    job.fails("eval --data data/train.jsonl --set model.id=merged --adapter next/adapter", &["already merged"]);
    assert!(job.runs("convert out/adapter --out converted").status.success());
    assert!(!job.runs("merge --model merged --adapter converted --out twice").status.success());
    assert!(!twice.status.success() && !job.path("twice").exists());
}

#[test]
fn the_printed_merge_of_a_run_in_f32_has_its_loss() {
    let job = trained("qwen3-vl", &["model.quantize=nf4"]);
    let [printed, _] = job.succeeds("train --resume");
    assert!(job.runs(printed.lines().find_map(|line| line.strip_prefix("  vlft ")).unwrap()).status.success());
    assert!((loss(&job, "--base --set model.id=out/merged") - loss(&job, "")).abs() < 1e-5);
}

#[test]
fn a_merge_into_another_base_is_warned_of_and_keeps_what_both_were_trained_on() {
    let job = trained("qwen3-vl", &[]);
    merge(&job);
    job.write("data/more.jsonl", json!({"image": "2.png", "text": "Cedar"}).to_string());
    job.succeeds("train --set train.output_dir=more --set data.train=data/more.jsonl");
    let output = job.runs("merge --model merged --adapter more/adapter --out both");
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["trained on other weights"]);
    assert_eq!(job.json("eval --base --set model.id=both --data data/train.jsonl")["trained_on"], 2);
}

#[test]
fn the_stop_tokens_are_those_of_the_training() {
    let job = trained("qwen3-vl", &["generate.max_new_tokens=3"]);
    let answer = job.json("generate data/0.png");
    job.write("model/generation_config.json", json!({"eos_token_id": answer["tokens"][0]}).to_string());
    assert_eq!(job.json("generate data/0.png"), answer);
}

#[test]
fn the_command_for_an_adapter_of_format_version_1_follows_its_template() {
    let job = trained("qwen3-vl-thinking", &[]);
    job.write("out/adapter/vlft.json", json!({"format_version": 1, "quantize": "none", "held_out": ""}).to_string());
    let advice = || String::from_utf8(job.runs("inspect out/adapter").stdout).unwrap();
    assert_mentions(&advice(), &["--enable-lora", "--reasoning-parser qwen3"]);
    job.write("model/chat_template.json", json!({"chat_template": "other"}).to_string());
    assert_mentions(&advice(), &["another chat template", "vlft merge"]);
}

#[test]
fn a_merge_decodes_greedily_and_keeps_the_prompt() {
    let job = trained("qwen3-vl", &[]);
    let sampling = json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05});
    job.write("model/generation_config.json", sampling.to_string());
    merge(&job);
    let greedy = json!({"eos_token_id": [305, 303], "do_sample": false, "temperature": 0.0});
    assert_eq!(job.read_json("merged/generation_config.json"), greedy);
    for folder in ["out/adapter", "merged"] {
        assert_eq!(job.read_json(&format!("{folder}/vlft.json"))["prompt"], "Read the invoice.");
    }
}

#[test]
fn the_question_of_all_records_is_the_adapters_prompt() {
    let record =
        |image| json!({"image": image, "system": "Be brief.", "question": "Who <image> sent it?", "answer": "A"});
    let job = Job::fresh("smolvlm").with_records(&["0.png", "1.png"].map(record));
    let job = job.set(&["data.prompt=", "lora.vision_targets=[]", "generate.max_new_tokens=3"]).trained();
    job.succeeds("eval --data data/train.jsonl --generate");
    let scored = fs::read_to_string(job.path("out/predictions/eval.jsonl")).unwrap();
    let scored: Value = scored.lines().next().unwrap().parse().unwrap();
    let asked = job.json("generate data/0.png");
    assert_eq!(asked["tokens"], scored["tokens"]);
    assert_ne!(asked["logprobs"], job.json("generate data/0.png --prompt Who")["logprobs"]);

    let card = fs::read_to_string(job.path("out/adapter/README.md")).unwrap();
    let parts = r#"{"type": "text", "text": "Who "}, {"type": "image"}, {"type": "text", "text": " sent it?"}"#;
    assert_mentions(
        &card,
        &[parts, "Be brief.", r#"{"longest_edge": 96}"#, "**size", "do_sample=False", "temperature=0"],
    );
}

#[test]
fn an_adapter_of_rounded_weights_is_served_only_as_a_merge_and_inspect_says_the_same() {
    let job = trained("qwen3-vl", &["model.quantize=nf4"]);
    let [printed, _] = job.succeeds("train --resume");
    let advice = &printed[printed.find("It was trained on weights rounded").unwrap()..];
    assert!(advice.contains("vlft merge") && !advice.contains("--enable-lora"), "{advice}");
    assert_mentions(&String::from_utf8(job.runs("inspect out/adapter").stdout).unwrap(), &[advice]);
}

#[test]
fn of_two_templates_the_processors_counts_and_a_merge_has_no_other() {
    let job = Job::fresh("qwen2.5-vl").with_model_copy("qwen2.5-vl");
    let first = shown(&job, "");
    let template = job.read_json("model/chat_template.json");
    let template = template["chat_template"].as_str().unwrap();
    job.write("model/chat_template.jinja", format!("Other. {template}"));
    assert_eq!(shown(&job, ""), first);
    let job = job.trained();
    merge(&job);
    assert_eq!(fs::read_to_string(job.path("merged/chat_template.jinja")).unwrap(), template);
    assert!(!job.path("merged/chat_template.json").exists());

    let words = format!("eval --data {}", golden("data/train.jsonl").display());
    let as_trained = job.json(&words);
    fs::remove_file(job.path("model/chat_template.json")).unwrap();
    assert_eq!(job.json(&words), as_trained);
}

#[test]
fn thinking_reaches_the_template_the_command_and_the_merge() {
    let job = Job::fresh("qwen3.5").with_model_copy("qwen3.5").set(&["data.thinking=false"]).in_config();
    assert_mentions(&job.succeeds("check")[1], &["data.thinking has no effect"]);
    let template = fs::read_to_string(job.path("model/chat_template.jinja")).unwrap();
    job.write("model/chat_template.jinja", format!("{{{{ 'Briefly. ' if enable_thinking is false }}}}{template}"));
    let job = job.trained();
    let without = shown(&job, "");
    let with = shown(&job, "--set data.thinking=true");
    assert_eq!(without, format!("Briefly. {with}"));
    assert_mentions(&job.succeeds("train --resume")[0], &[r#"'{"enable_thinking":false}'"#]);
    merge(&job);
    assert_eq!(shown(&job, "--set model.id=merged --set data.thinking="), without);
    job.set(&["data.thinking=true"]).in_config().fails("generate data/0.png", &["data.thinking"]);
}

#[test]
fn a_printed_answer_has_no_end_of_reasoning() {
    let job = Job::fresh("qwen3-vl-thinking").with_records(&[json!({"prompt": "a", "completion": "b"})]);
    let settings = ["lora.rank=16", "train.max_steps=60", "train.learning_rate=0.01", "train.save_every=0"];
    assert_eq!(job.set(&settings).trained().succeeds("generate --prompt a")[0], "b\n");
}

#[test]
fn a_record_of_a_later_format_is_refused() {
    let job = trained("qwen3-vl", &[]);
    job.edit_json("out/adapter/vlft.json", |record| record["format_version"] = json!(99));
    for words in ["eval", "generate data/0.png", "check --set lora.init_from=out/adapter"] {
        job.fails(words, &["vlft.json", "99", "upgrade"]);
    }
    assert!(
        [MERGE, "inspect out/adapter", "convert out/adapter --out converted"]
            .iter()
            .all(|words| !job.runs(words).status.success())
    );
}
