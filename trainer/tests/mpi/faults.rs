//! Ranks that differ, fail, die, freeze or are asked to stop.

use std::fs;

use crate::harness::{Job, assert_mentions};
use crate::launcher::{MODES, Run, job, signal, status};

fn endless() -> Job {
    let settings = ["train.max_steps=1000000", "train.schedule=constant", "train.save_every=2", "train.eval_every=0"];
    job("qwen3-vl-moe").set(&settings).set(&["train.generate=false"])
}

/// Goes on for one step from the newest checkpoint, as a single process.
fn assert_resumes(job: Job) {
    let steps = job.events("step").len() + 1;
    let job = job.set(&[&format!("train.max_steps={steps}")]);
    assert_mentions(&job.succeeds("train --resume")[1], &["resuming from"]);
    assert!(job.events("step").iter().map(|event| &event["step"]).eq(&Vec::from_iter(1..=steps)));
}

fn assert_saved_last_step(job: &Job) {
    assert!(job.path(&format!("out/checkpoints/step-{}", job.events("step").len())).is_dir());
}

#[test]
fn a_killed_rank_stops_all_and_the_last_checkpoint_stands() {
    for (mode, killed) in [(MODES[0], 0), (MODES[1], 1)] {
        let job = endless().set(&[mode]);
        let mut run = Run::start(&[&job; 3], "train").after_steps(3);
        let ids = [0, 1, 2].map(|rank| run.id_of_rank(rank));
        signal(ids[killed], "KILL");
        run.wait_until(|_| ids.iter().all(|&id| status(id, "State:").is_none_or(|state| state.starts_with('Z'))));
        assert_mentions(&run.ends_with(137), &[&format!("rank {killed} with PID")]);
        assert_resumes(job);
    }
}

/// To the others this is also how a machine without power looks, or a death that the launcher lets pass.
#[test]
fn a_frozen_rank_is_named_and_rank_0_saves() {
    let job = endless().set(&[MODES[1]]);
    let run = Run::start_with(&[&job; 3], "train", &[("VLFT_RANK_TIMEOUT", "3")]).after_steps(1);
    signal(run.id_of_rank(2), "STOP");
    assert_mentions(&run.ends_with(1), &["error: rank 2 on ", "no sign of life for 3 s", "--resume"]);
    assert_saved_last_step(&job);
}

#[test]
fn a_rank_that_fails_is_named_once_with_its_cause_and_rank_0_saves() {
    for mode in MODES {
        let jobs = [(); 3].map(|()| endless().set(&[mode, "train.cache_features=false"]));
        let run = Run::start(&jobs.each_ref(), "train").after_steps(1);
        (0..4).for_each(|number| fs::remove_file(jobs[2].path(&format!("data/{number}.png"))).unwrap());
        let log = run.ends_with(1);
        assert_mentions(&log, &["error: rank 2 on ", ".png", "--resume"]);
        assert_eq!(log.matches("error: ").count(), 1, "{log}");
        assert_saved_last_step(&jobs[0]);
    }
}

#[test]
fn a_signal_to_the_launcher_or_to_any_rank_stops_all_with_a_checkpoint() {
    let job = endless().set(&[MODES[1], "train.save_every=0"]);
    let run = Run::start(&[&job; 2], "train").after_steps(1);
    signal(run.id(), "USR1");
    assert_mentions(&run.ends_with(138), &["stopped; saved"]);
    assert_saved_last_step(&job);

    let steps = job.events("step").len();
    let run = Run::start(&[&job; 2], "train --resume").after_steps(steps + 1);
    signal(run.id_of_rank(1), "TERM");
    assert_mentions(&run.ends_with(1), &["warning: rank 1 on ", "was asked to stop", "stopped; saved"]);
    assert_saved_last_step(&job);
    assert_resumes(job);
}

#[test]
fn a_rank_that_is_short_of_memory_is_named() {
    let job = endless().set(&["train.memory_limit=2GiB"]);
    let log = Run::start_with(&[&job; 2], "train", &[("VLFT_RESERVE_MIB", "1000000000")]).ends_with(1);
    let is_named = |line: &str| line.starts_with("error: rank 1 on ") && line.contains("running out of memory");
    assert!(log.lines().any(is_named), "{log}");
}

#[test]
fn ranks_that_differ_are_refused_before_anything_is_written() {
    let same = || job("qwen3-vl-moe");
    let other_image = same();
    let other_model = same().with_model_copy("qwen3-vl-moe");
    fs::copy(other_image.path("data/1.png"), other_image.path("data/0.png")).unwrap();
    other_model.edit_json("model/config.json", |config| config["text_config"]["rms_norm_eps"] = 0.01.into());
    let other_stops = same().with_model_copy("qwen3-vl-moe");
    other_stops.edit_json("model/generation_config.json", |config| config["eos_token_id"][1] = 151.into());
    for (other, phrases) in [
        (other_stops, ["model.id: the list of stop tokens", "for rank 1 on "]),
        (same().set(&["train.seed=7"]), ["train.seed is 7 for rank 1 on ", "but 42 for rank 0"]),
        (other_image, ["data.train is 19 examples with the digest", "for rank 1 on "]),
        (other_model, ["model.id: the digest of the weights and settings", "for rank 1 on "]),
        (same().set(&["data.train=nowhere.jsonl"]), ["error: rank 1 on ", "nowhere.jsonl"]),
    ] {
        let leader = same();
        let log = Run::start(&[&leader, &other], "train").ends_with(1);
        assert_mentions(&log, &phrases);
        assert!(log.matches("error: ").count() == 1 && !leader.path("out/metrics.jsonl").exists(), "{log}");
    }
}

#[test]
fn a_rank_is_not_left_on_the_one_core_that_mpirun_gives_it() {
    let job = endless();
    let run = Run::start(&[&job; 2], "train").after_steps(1);
    let [ours, of_rank] = [std::process::id(), run.id_of_rank(1)].map(|id| {
        let mask = status(id, "Cpus_allowed:").unwrap();
        mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum::<u32>()
    });
    assert!(of_rank >= ours, "{of_rank} cores of {ours}");
    signal(run.id(), "USR1");
    run.ends_with(138);
}
