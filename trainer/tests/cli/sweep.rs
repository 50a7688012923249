//! `sweep`

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, events, signal};

const GRID: &str = "sweep --try train.learning_rate=[1e-4,0.01] --try lora.rank=[2,3]";

fn job() -> Job {
    let record = |number| json!({"image": format!("{number}.png"), "text": format!(r#"{{"n": {number}}}"#)});
    Job::fresh("qwen3-vl-moe").with_records(&[0, 1, 2, 3].map(record)).set(&[
        "lora.dropout=0.2",
        "data.augment=1",
        "data.validation_split=0.25",
        "generate.max_new_tokens=4",
    ])
}

fn runs(ranking: &Value) -> &[Value] {
    ranking["runs"].as_array().unwrap()
}

fn file_of(job: &Job, run: &Value, name: &str) -> std::path::PathBuf {
    job.path(run["output_dir"].as_str().unwrap()).join(name)
}

fn adapter_of(job: &Job, run: &Value) -> Vec<u8> {
    fs::read(file_of(job, run, "adapter/adapter_model.safetensors")).unwrap()
}

#[track_caller]
fn assert_equal_to_separate_runs(job: &Job, ranking: &Value) {
    for run in runs(ranking) {
        let values = run["values"].as_object().unwrap().iter().map(|(key, value)| format!(" --set {key}={value}"));
        job.succeeds(&format!("train --overwrite{}", String::from_iter(values)));
        assert!(job.adapter_bytes() == adapter_of(job, run), "{}", run["values"]);
        assert_eq!(job.events("eval").pop().unwrap()["loss"], run["loss"]);
    }
}

#[test]
fn the_runs_share_weights_and_features_and_equal_separate_ones() {
    let job = job();
    let [text, log] = job.succeeds(&format!("{GRID} --json"));
    let ranking: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((runs(&ranking).len(), log.matches("weights are still loaded").count()), (4, 3));
    assert_equal_to_separate_runs(&job, &ranking);
    let order = |run: &Value| (run["field_accuracy"].as_f64().unwrap(), -run["loss"].as_f64().unwrap());
    assert!(runs(&ranking).is_sorted_by(|a, b| order(a) > order(b)));
    assert!(
        ranking["runs"][0]["against_best"].is_null() && ranking["runs"][3]["against_best"]["is_within_noise"] == true
    );

    let flops = |rate| {
        let metrics = job.path(&format!("out/sweep/lora.rank-2_train.learning_rate-{rate}/metrics.jsonl"));
        events(&metrics, "step")[0]["flops"].as_u64().unwrap()
    };
    assert!(flops("0.01") < flops("0.0001") && !job.path("out/sweep/feature-cache").exists());

    // The printed config trains the best run again, from another folder.
    let [text, log] = job.succeeds(GRID);
    assert!(!log.contains("step 1/3"), "{log}");
    job.write("elsewhere/best.toml", &text[text.find("# The config").unwrap()..]);
    assert!(job.runs("train elsewhere/best.toml --overwrite").status.success());
    assert!(job.adapter_bytes() == adapter_of(&job, &ranking["runs"][0]));
}

#[test]
fn other_weights_and_targets_leave_no_trace_in_the_next_run() {
    let job = job().set(&["train.generate=false"]);
    let tries = "--try lora.vision_targets=[[qkv],linear_fc1] --try model.quantize=[nf4,none]";
    for tries in [tries, "--try lora.targets=[all-linear,experts] --try model.dtype=[bf16,f32]"] {
        let ranking = job.json(&format!("sweep {tries}"));
        assert_eq!(runs(&ranking).len(), 4);
        assert_equal_to_separate_runs(&job, &ranking);
    }
}

#[test]
fn a_stopped_sweep_goes_on_but_not_with_other_settings() {
    let job = job().set(&["train.max_steps=40", "train.eval_every=0", "train.save_every=0"]);
    let command = "sweep --try lora.rank=[2,3]";
    let mut child = job.command(command).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    while events(&job.path("out/sweep/lora.rank-2/metrics.jsonl"), "step").is_empty() {
        assert!(child.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    signal(&child, "INT");
    let stopped = child.wait_with_output().unwrap();
    assert_eq!(stopped.status.code(), Some(130));
    assert_mentions(&String::from_utf8(stopped.stdout).unwrap(), &["stopped after", "of 2 runs"]);

    assert_equal_to_separate_runs(&job, &job.json(command));
    let changed = format!("{command} --set train.learning_rate=0.5");
    job.fails(&changed, &["train.learning_rate was", "--overwrite"]);
    job.fails(&format!("{command} --set model.dtype="), &["model.dtype was \"f32\" and is now not set"]);
    job.succeeds(&format!("{changed} --set train.max_steps=1 --overwrite"));
    let [_, log] = job.succeeds("sweep --try lora.rank=[4,2,3] --set train.learning_rate=0.5 --set train.max_steps=1");
    assert_eq!(log.matches("step 1/1").count(), 1, "{log}");
}

#[test]
fn every_seed_is_scored_on_the_same_examples() {
    let job = job();
    let ranking = job.json("sweep --try train.seed=[1,2,3,4]");
    let held_out = |run| {
        let answers = fs::read_to_string(file_of(&job, run, "predictions/step-3.jsonl")).unwrap();
        serde_json::from_str::<Value>(&answers).unwrap()["document"].clone()
    };
    job.succeeds("train");
    let expected = &job.read_json("out/predictions/step-3.jsonl")["document"];
    assert!(runs(&ranking).iter().all(|run| held_out(run) == *expected));
    assert_mentions(ranking["config"].as_str().unwrap(), &["split_seed = 42"]);

    // Training on the second file leaves one of the validation's examples out.
    for (name, images) in [("a", "0"), ("b", "01"), ("held", "12")] {
        let line = |image| format!("{}\n", json!({"image": format!("{image}.png"), "text": "Alder"}));
        job.write(&format!("data/{name}.jsonl"), String::from_iter(images.chars().map(line)));
    }
    let tries = "sweep --try data.train=[data/a.jsonl,data/b.jsonl] --set data.validation=data/held.jsonl";
    job.fails(tries, &["other images or answers than the first run"]);
}

#[test]
fn a_run_without_a_result_does_not_end_the_others() {
    let job = job();
    let ranking = job.json("sweep --try train.learning_rate=[1e38,0.001]");
    assert!(runs(&ranking).len() == 1 && ranking["failed"][0]["has_diverged"] == true, "{ranking}");

    job.fails("sweep --try lora.targets=[q_proj,<b>,v_proj]", &["\"<b>\" matches nothing", "runs that failed: 1"]);
    let page = fs::read_to_string(job.path("out/sweep/report.html")).unwrap();
    assert!(page.contains("v_proj") && page.contains("&lt;b&gt;") && !page.contains("<b>"));
}

#[test]
fn a_bad_grid_is_refused_before_anything_is_trained() {
    let job = job();
    for (tries, phrase) in [
        ("train.epochs", "section.key=[A,B]"),
        ("train.epochs=[]", "a value is missing"),
        ("train.epochs=[1,", "does not end"),
        ("lora.rank=[1,0]", "--try lora.rank=0: lora.rank must be from 1"),
        ("train.epochs=[1,2]", "train.max_steps overrides"),
        ("generate.top_k=[1,2] --set train.generate=false", "changes nothing"),
        ("train.epoch=[1]", "did you mean train.epochs"),
        ("train.epochs=[1] --try train.epochs=[2]", "twice"),
        ("data.validation_split=[0.1,0.5]", "scored alike"),
        ("data.train=[a,b]", "data.validation"),
        ("train.epochs=[1] --set data.validation_split=0", "held-out"),
    ] {
        job.fails(&format!("sweep --try {tries}"), &[phrase]);
    }
    assert!(!job.path("out").exists());
}
