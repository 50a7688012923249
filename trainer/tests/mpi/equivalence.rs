//! Any number of ranks, in either mode, gives the single process's run to rounding.

use std::fs;

use crate::harness::{Job, ROUNDING, assert_agrees, assert_mentions};
use crate::launcher::{MODES, Run, job};

fn assert_same_run(ours: &Job, case: &str, single: &Job) {
    assert_agrees(ours, case, &single.events("step"), &single.adapter());
    assert_eq!((ours.events("start").len(), ours.events("end").len()), (1, 1));
    let [validations, expected] = [ours, single].map(|job| job.events("eval"));
    assert_eq!([validations.len(), expected.len()], [2, 2]);
    for (validation, expected) in validations.iter().zip(&expected) {
        let [loss, expected_loss] = [validation, expected].map(|event| event["loss"].as_f64().unwrap());
        assert!((loss - expected_loss).abs() <= ROUNDING.loss * expected_loss, "{validation}, not {expected}");
        let answers =
            |job: &Job| fs::read_to_string(job.path(&format!("out/predictions/step-{}.jsonl", expected["step"])));
        let unplaced = |job: &Job| answers(job).unwrap().replace(job.path("").to_str().unwrap(), "");
        assert_eq!(unplaced(ours), unplaced(single));
    }
}

/// The ranks share one folder.
fn agrees_on(case: &str, rank_counts: &[usize]) {
    let single = job(case).trained();
    for (&ranks, mode) in rank_counts.iter().flat_map(|ranks| MODES.map(|mode| (ranks, mode))) {
        println!("{ranks} ranks, {mode}");
        let together = job(case).set(&[mode]);
        let log = Run::start(&vec![&together; ranks], "train").ends_with(0);
        assert_same_run(&together, case, &single);
        assert_eq!([log.matches("step 1/4").count(), log.matches("adapter: ").count()], [1, 1], "{log}");
        assert_eq!(together.events("end")[0]["rank_peak_memory_bytes"].as_array().unwrap().len(), ranks);
    }
}

#[test]
fn tied_embeddings_and_deepstack_features_of_a_tower_that_is_trained() {
    agrees_on("qwen3-vl", &[2, 3]);
}

#[test]
fn experts_with_a_frozen_tower_and_fewer_layers_than_ranks() {
    agrees_on("qwen3-vl-moe", &[2, 3]);
}

#[test]
fn layers_of_two_kinds() {
    agrees_on("qwen3.5-moe", &[2]);
}

#[test]
fn residual_streams_and_an_indexer() {
    agrees_on("glm5-next", &[2]);
}

#[test]
fn shared_keys_and_per_layer_inputs() {
    agrees_on("gemma4-e", &[2]);
}

#[test]
fn shared_keys_that_cross_several_stages_of_recomputed_layers() {
    let together = job("gemma4-e").set(&["train.parallel=pipeline", "train.recompute=true"]);
    let log = Run::start(&[&together; 5], "train").ends_with(0);
    // Layers 2 and 3 give their keys to layers 4 to 6.
    assert!(["; layer 5", "; layers 5", "; layer 6"].iter().any(|stage| log.contains(stage)), "{log}");
    assert_same_run(&together, "gemma4-e", &job("gemma4-e").trained());
}

#[test]
fn images_of_several_tiles() {
    agrees_on("smolvlm", &[2]);
}

#[test]
fn examples_of_several_sequences() {
    agrees_on("qwen3-vl-thinking", &[3]);
}

#[test]
fn a_pipeline_that_recomputes() {
    let together = job("qwen3-vl").set(&["train.parallel=pipeline", "train.recompute=true"]);
    let log = Run::start(&[&together; 3], "train").ends_with(0);
    assert_mentions(&log, &["vision tower, layer 0;", "; layer 1;", "; layer 2, output head;"]);
    assert_same_run(&together, "qwen3-vl", &job("qwen3-vl").trained());
}

#[test]
fn gradients_too_large_for_one_piece_of_a_message() {
    let wide = || Job::fresh("qwen3-vl-moe").set(&["lora.rank=1024", "train.max_steps=2"]);
    let single = wide().trained();
    let together = wide();
    assert!(single.adapter_bytes().len() > 3 << 20);
    Run::start(&[&together; 2], "train").ends_with(0);
    for key in ["loss", "grad_norm"] {
        let [ours, theirs] = [&together, &single].map(|job| job.events("step")[1][key].as_f64().unwrap());
        assert!((ours - theirs).abs() <= ROUNDING.loss * theirs, "{key} is {ours}, not {theirs}");
    }
}

#[test]
fn a_checkpoint_that_only_rank_0_has_resumes_on_any_number_of_ranks() {
    let each_step = || job("qwen3-vl").set(&["train.save_every=1"]);
    let single = each_step().trained();
    let mut leader = each_step().trained();
    for (step, ranks, mode) in [(1, 2, MODES[1]), (2, 3, MODES[0]), (3, 1, MODES[1])] {
        let others = [(); 2].map(|()| each_step().set(&[mode, "lora.init_from=nowhere"]));
        leader = leader.set(&[mode]);
        let words = format!("train --resume out/checkpoints/step-{step}");
        let log = Run::start(&[&leader, &others[0], &others[1]][..ranks], &words).ends_with(0);
        assert_mentions(&log, &[&format!("and is now {ranks}, which changes the rounding")]);
        assert_same_run(&leader, "qwen3-vl", &single);
        assert!(others.iter().all(|other| !other.path("out").exists()));
    }
}
