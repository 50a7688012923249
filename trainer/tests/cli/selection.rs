//! Which checkpoints a run keeps, which adapter it ends with, and when it stops.

use std::fs;

use crate::harness::{Job, assert_mentions};

/// It learns three examples by heart, so the loss on the fourth soon rises.
fn overfitting() -> Job {
    let settings = ["data.validation_split=0.25", "train.learning_rate=0.02", "train.schedule=constant"];
    let every = ["train.max_steps=60", "train.eval_every=2", "train.save_every=10", "train.keep_checkpoints=2"];
    Job::fresh("qwen3-vl-moe").set(&settings).set(&every).set(&["generate.max_new_tokens=2"])
}

fn best(job: &Job) -> (u64, f64) {
    let losses =
        job.events("eval").into_iter().map(|event| (event["step"].as_u64().unwrap(), event["loss"].as_f64().unwrap()));
    losses.skip(1).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
}

fn checkpoints(job: &Job) -> Vec<u64> {
    let names = fs::read_dir(job.path("out/checkpoints")).unwrap().map(|entry| entry.unwrap().file_name());
    let mut steps: Vec<_> = names.map(|name| name.to_str().unwrap()["step-".len()..].parse().unwrap()).collect();
    steps.sort_unstable();
    steps
}

#[test]
fn the_newest_checkpoints_and_the_best_are_kept_and_the_best_is_the_result() {
    let job = overfitting().set(&["train.select=loss"]).trained();
    let (step, loss) = best(&job);
    assert!(step < 50, "the run did not overfit");
    assert_eq!(checkpoints(&job), [step, 50, 60]);
    assert_eq!(job.json("eval")["loss"], loss);
}

#[test]
fn by_default_the_result_is_the_last_adapter_and_only_the_ends_are_scored() {
    let job = overfitting().trained();
    assert_eq!(job.json("eval")["loss"], job.events("eval")[30]["loss"]);
    let scored = job.events("eval").into_iter().filter(|event| event.get("scores").is_some());
    assert_eq!(Vec::from_iter(scored.map(|event| event["step"].clone())), [0, 60]);
    assert_eq!(checkpoints(&overfitting().set(&["train.keep_checkpoints=0"]).trained()).len(), 6);
}

#[test]
fn a_run_that_has_stopped_early_stays_stopped() {
    let job = overfitting().set(&["train.patience=3"]);
    assert_mentions(&job.succeeds("train")[1], &["stopping early"]);
    let (step, loss) = best(&job);
    let adapter = job.adapter_bytes();
    assert_eq!(job.json("eval")["loss"], loss);
    job.succeeds("train --resume");
    assert_eq!(job.events("step").len() as u64, step + 6);
    assert!(job.adapter_bytes() == adapter && !job.path("out/adapter.set-aside-1").exists());
    // Another result does not replace this one.
    job.succeeds("train --resume --set train.select=last");
    assert!(fs::read(job.path("out/adapter.set-aside-1/adapter_model.safetensors")).unwrap() == adapter);
    assert!(job.adapter_bytes() != adapter);
    job.fails("train --overwrite --set data.validation_split=0", &["train.patience", "validation"]);
}

#[test]
fn losses_on_other_held_out_examples_are_not_compared() {
    let job = overfitting().set(&["train.max_steps=4", "data.validation=data/alike.jsonl"]);
    job.write("data/alike.jsonl", r#"{"prompt": "Was heißt das?", "completion": "Rechnung, etwa über 12,50 €."}"#);
    job.write("data/other.jsonl", r#"{"prompt": "QQQQ", "completion": "ZXZXZXZX"}"#);
    let job = job.trained().set(&["train.max_steps=8", "data.validation=data/other.jsonl", "train.patience=2"]);
    assert!(!job.succeeds("train --resume")[0].contains("before"));
    let losses = Vec::from_iter(job.events("eval").iter().map(|event| event["loss"].as_f64().unwrap()));
    assert!(losses.len() == 5 && losses[2] < losses[3].min(losses[4]), "{losses:?}");
    assert_eq!(job.json("eval")["loss"], losses[3].min(losses[4]));
}

#[test]
fn a_group_of_targets_without_a_gradient_is_named() {
    let text =
        serde_json::json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]});
    let warnings = &Job::fresh("qwen3-vl").with_records(&[text]).succeeds("train")[1];
    assert_mentions(warnings, &["\"qkv\" in lora.vision_targets has had no gradient", "\"patch_embed.proj\""]);
    assert!(!warnings.contains("in lora.targets"), "{warnings}");
    for case in ["qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "smolvlm"] {
        assert!(!Job::fresh(case).succeeds("train")[1].contains("no gradient"), "{case}");
    }
}
