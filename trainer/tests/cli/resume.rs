//! Checkpoints, signals and `--resume`.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Job, ROUNDING, assert_mentions, events, repository, signal};

/// Dropout, shuffling, validation, a short last step in each epoch, and the feature cache are all on.
fn job(steps: usize) -> Job {
    Job::fresh("qwen3-vl-moe").set(&[
        "lora.dropout=0.2",
        "data.shuffle=true",
        "data.validation_split=0.25",
        "train.eval_every=5",
        "train.save_every=3",
        "generate.max_new_tokens=4",
        &format!("train.max_steps={steps}"),
    ])
}

fn history(job: &Job) -> Vec<Value> {
    let mut events = [job.events("step"), job.events("eval")].concat();
    events.iter_mut().for_each(|event| (event["seconds"], event["flops"]) = (Value::Null, Value::Null));
    events
}

fn assert_same_run(job: &Job, unbroken: &Job) {
    assert_eq!(history(job), history(unbroken));
    assert_eq!((job.events("start").len(), job.events("end").len()), (1, 1));
    assert!(job.adapter_bytes() == unbroken.adapter_bytes());
}

/// Starts a run, and returns once it has logged a step beyond those that were there.
fn running(job: &Job) -> Child {
    let before = job.events("step").len();
    let log = fs::File::create(job.path("log")).unwrap();
    let mut child = job.command("train --resume").stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    while job.events("step").len() <= before && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one() {
    let job = || job(100).set(&["data.augment=2", "train.select=loss", "train.keep_checkpoints=2"]);
    let unbroken = job().trained();
    let mut killed = job();
    let mut kills = 0;
    for round in 0..1000 {
        let mut child = if round % 5 == 0 {
            killed.command("train --resume").stderr(Stdio::null()).spawn().unwrap()
        } else {
            running(&killed)
        };
        std::thread::sleep(Duration::from_micros(round * 7919 % 12_000));
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert!(status.code().is_none_or(|code| code == 0), "round {round} failed by itself");
        kills += usize::from(!status.success());
        if kills == 50 || !killed.events("end").is_empty() {
            killed.succeeds("train --resume");
            assert_same_run(&std::mem::replace(&mut killed, job()), &unbroken);
        }
        if kills == 50 {
            return;
        }
    }
    panic!("only {kills} runs were killed before they ended");
}

#[test]
fn signals_save_a_checkpoint_of_the_last_whole_step() {
    let unbroken = job(300).trained();
    let stopped = job(300).set(&["train.save_every=0"]);
    // Under nohup, which a shell inherits as vlft does, a hang-up stops nothing.
    let hangs_up = !Command::new("sh").args(["-c", "kill -s HUP $$"]).status().unwrap().success();
    for (name, status) in [("INT", 130), ("TERM", 143)].into_iter().chain(hangs_up.then_some(("HUP", 129))) {
        let child = running(&stopped);
        signal(&child, name);
        let output = child.wait_with_output().unwrap();
        let checkpoint = format!("out/checkpoints/step-{}", stopped.events("step").len());
        assert_eq!(output.status.code(), Some(status));
        assert_mentions(&String::from_utf8_lossy(&output.stdout), &[&checkpoint, "--resume"]);
        assert!(stopped.path(&checkpoint).is_dir());
    }
    stopped.succeeds("train --resume");
    assert_same_run(&stopped, &unbroken);
}

#[test]
fn a_second_run_cannot_share_the_folder() {
    let job = job(1_000_000);
    let mut child = running(&job);
    let second = job.command("train --overwrite").output().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_mentions(&String::from_utf8_lossy(&second.stderr), &["another run"]);
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_a_later_format_is_not() {
    let unbroken = job(9).trained();
    let damaged = job(9).trained();
    let path = "out/checkpoints/step-9/optimizer.safetensors";
    let mut bytes = fs::read(damaged.path(path)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    damaged.write(path, bytes);
    assert_mentions(
        &damaged.succeeds("train --resume")[1],
        &["step-9, which is damaged", "resuming from out/checkpoints/step-6"],
    );
    assert_same_run(&damaged, &unbroken);
    damaged.edit_json("out/checkpoints/step-9/state.json", |state| state["step"] = json!(8));
    assert_mentions(&damaged.succeeds("train --resume")[1], &["state.json is not as it was saved"]);
    assert_same_run(&damaged, &unbroken);
    damaged.edit_json("out/checkpoints/step-9/state.json", |state| state["format_version"] = json!(99));
    damaged.fails("train --resume", &["version 99", "upgrade"]);
}

#[test]
fn a_named_checkpoint_is_resumed_in_its_own_folder_or_a_new_one() {
    let unbroken = job(9).trained();
    let job = job(9).trained();
    job.succeeds("train --resume out/checkpoints/step-3");
    assert_same_run(&job, &unbroken);
    let foreign = format!("train --resume {}", unbroken.path("out/checkpoints/step-6").display());
    job.fails(&foreign, &["belongs to another"]);
    fs::remove_dir_all(job.path("out")).unwrap();
    job.succeeds(&foreign);
    assert_same_run(&job, &unbroken);
}

#[test]
fn resume_says_what_has_changed() {
    let job = job(3).with_model_copy("qwen3-vl-moe");
    job.copy_in("data", "data");
    let job = job.set(&["data.train=data/train.jsonl"]).trained();
    job.fails("train", &["--resume", "--overwrite"]);
    job.fails("train --resume --set lora.rank=5 --set train.seed=1", &["lora.rank was 3 and is now 5", "train.seed"]);
    job.fails("train --resume --set model.quantize=nf4", &["model.quantize"]);
    job.fails("train --resume --set train.batch_size=2", &["train.batch_size"]);
    job.fails("train --resume --set lora.targets=['k_proj']", &["lora.targets"]);
    job.fails("train --resume --set data.prompt=Other --set data.validation_split=0", &["training data differs"]);
    let longer = job.succeeds("train --resume --set train.max_steps=5 --set train.learning_rate=0.01");
    assert_mentions(&longer[1], &["train.max_steps was 3 and is now 5", "train.learning_rate"]);
    assert_eq!(job.events("step").len(), 5);

    let job = job.set(&["train.max_steps=6"]);
    for image in ["0", "1", "3"] {
        fs::copy(job.path("data/2.png"), job.path(&format!("data/{image}.png"))).unwrap();
    }
    job.fails("train --resume", &["training data differs"]);
    job.copy_in("data", "data");
    job.copy_in("models/qwen3-vl-moe-fp8", "model");
    job.fails("train --resume", &["the model's weights"]);
}

#[test]
fn overwrite_deletes_only_the_run_and_only_once_the_new_one_can_start() {
    let job = job(6).trained();
    let mine = ["adapter/README.md", "checkpoints/step-6/a", "feature-cache/a", "predictions/a", "tensorboard/a"];
    mine.iter().chain(&["report.html"]).for_each(|name| job.write(&format!("out/{name}"), "mine"));
    job.fails("train --overwrite --set lora.targets=['nothing']", &["nothing"]);
    assert!(job.path("out/checkpoints/step-6").exists());
    job.succeeds("train --overwrite --set train.max_steps=3");
    for name in mine
        .map(|name| name.replace("step-6", "step-6.set-aside-1"))
        .into_iter()
        .chain(["report.html.set-aside-1".into()])
    {
        assert_eq!(fs::read_to_string(job.path("out").join(name)).unwrap(), "mine");
    }
    assert!(!job.path("out/checkpoints/step-6").exists() && !job.path("out/predictions/step-6.jsonl").exists());
    assert_eq!(job.events("step").len(), 3);
}

#[test]
fn a_non_finite_loss_stops_the_run_and_leaves_a_checkpoint_that_resumes() {
    let job = job(3).set(&["train.schedule=constant"]).trained();
    job.fails("train --resume --set train.max_steps=9 --set train.learning_rate=1e38", &["non-finite", "step-3"]);
    job.succeeds("train --resume --set train.max_steps=9");
    assert!(job.events("step").iter().all(|step| step["loss"].is_f64()) && job.events("step").len() == 9);
}

#[test]
fn a_finished_adapter_is_neither_lost_nor_taken_for_a_later_one() {
    let job = job(3).trained();
    let finished = job.adapter_bytes();
    job.fails("train --overwrite --set lora.init_from=out/adapter", &["would delete", "train.output_dir"]);
    fs::rename(job.path("out/checkpoints"), job.path("away")).unwrap();
    job.fails("train --resume", &["finished adapter", "--overwrite"]);
    fs::rename(job.path("away"), job.path("out/checkpoints")).unwrap();
    job.fails("train --resume --set train.max_steps=9 --set train.learning_rate=1e38", &["non-finite"]);
    job.fails("eval", &["has not finished"]);
    assert!(fs::read(job.path("out/adapter.set-aside-1/adapter_model.safetensors")).unwrap() == finished);
}

#[test]
fn an_image_that_vanishes_or_changes_stops_the_run_until_it_is_back() {
    let job = || job(200).set(&["train.save_every=0", "train.cache_features=false"]);
    let unbroken = job().trained();
    let job = job().set(&["data.train=data/train.jsonl"]);
    for (changes, cause) in [(false, "cannot read"), (true, "has changed")] {
        job.copy_in("data", "data");
        let child = running(&job);
        let image = job.path("data/0.png");
        if changes { fs::rename(job.path("data/spare.png"), image) } else { fs::rename(image, job.path("data/gone")) }
            .unwrap();
        assert_eq!(child.wait_with_output().unwrap().status.code(), Some(1));
        assert_mentions(&fs::read_to_string(job.path("log")).unwrap(), &["0.png", cause, "--resume"]);
        assert!(job.path(&format!("out/checkpoints/step-{}", job.events("step").len())).is_dir());
        fs::copy(job.path("data/2.png"), job.path("data/spare.png")).unwrap();
    }
    job.copy_in("data", "data");
    job.succeeds("train --resume");
    assert_same_run(&job, &unbroken);
}

/// A limit on the size of files stands in for the full disk: the metrics fit under it, and an adapter does not.
#[test]
fn a_save_that_finds_no_room_loses_nothing() {
    let job = |steps| job(steps).set(&["train.schedule=constant", "train.keep_checkpoints=1", "lora.rank=16"]);
    let unbroken = job(15).set(&["train.generate=true"]).trained();
    let job = job(5).set(&["train.generate=true"]).trained();
    let job = job.set(&["train.max_steps=15"]);
    let train = job.command("train --resume");
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 32; exec \"$@\"", "sh"]).arg(train.get_program());
    let output = limited.args(train.get_args()).current_dir(job.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["cannot write", "The last checkpoint is", "step-5"]);
    assert_eq!(fs::read_dir(job.path("out/checkpoints")).unwrap().count(), 1);
    job.succeeds("train --resume");
    assert_same_run(&job, &unbroken);
}

/// See tests/stored/README.md. Never make the fixture anew: it stands for what users have on their disks.
#[test]
fn a_checkpoint_of_format_version_1_resumes() {
    let job = job(6);
    let stored = repository("tests/stored/version-1");
    job.succeeds(&format!("train --resume {}", stored.join("step-3").display()));
    for (kind, count) in [("step", 6), ("eval", 3)] {
        let ours = job.events(kind);
        let theirs = events(&stored.join("metrics.jsonl"), kind);
        assert_eq!([ours.len(), theirs.len()], [count; 2]);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let [ours, theirs] = [ours, theirs].map(|event| event["loss"].as_f64().unwrap());
            assert!((ours - theirs).abs() <= ROUNDING.loss * theirs, "{kind}: {ours}, not {theirs}");
        }
    }
}
