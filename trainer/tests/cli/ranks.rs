//! Several ranks, as far as that needs no MPI: their plans, and what a launcher's variables make of a command.

use std::fs;
use std::process::Output;

use serde_json::Value;

use crate::harness::{Job, assert_mentions};

/// The config of 12 layers with about 1 GiB of experts each, and no weights.
fn large() -> Job {
    let job = Job::fresh("qwen3-vl-moe").with_model_copy("qwen3-vl-moe");
    let files = fs::read_dir(job.path("model")).unwrap().flatten();
    let weights = files.filter(|entry| entry.file_name().to_string_lossy().starts_with("model"));
    weights.for_each(|entry| fs::remove_file(entry.path()).unwrap());
    job.edit_json("model/config.json", |config| {
        let text = &mut config["text_config"];
        let inner = (1 << 30) / (1024 * 3 * text["hidden_size"].as_u64().unwrap() * 2);
        (text["num_hidden_layers"], text["num_experts"]) = (12.into(), 1024.into());
        (text["moe_intermediate_size"], text["dtype"]) = (inner.into(), "bfloat16".into());
    });
    job.set(&["lora.targets=[q_proj]", "train.memory_limit=8GiB", "model.device=cpu", "model.stream_experts=false"])
}

fn of_ranks(report: &Value, key: &str) -> Vec<u64> {
    report["ranks"].as_array().unwrap().iter().map(|rank| rank[key].as_u64().unwrap()).collect()
}

fn started_with(job: &Job, words: &str, variables: &[(&str, &str)]) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = job.command(words).envs(variables.iter().copied()).output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

#[test]
fn a_pipeline_fits_a_model_that_no_rank_could_hold() {
    let job = large();
    let data = job.json("check --ranks 2");
    let whole = of_ranks(&job.json("check"), "decoder_bytes")[0];
    assert_eq!((&data["fits_in_memory"], of_ranks(&data, "decoder_bytes")), (&false.into(), vec![whole; 2]));
    assert_mentions(&job.succeeds("check --ranks 2")[1], &["needs at least", "train.parallel = \"pipeline\""]);

    let job = job.set(&["train.parallel=pipeline"]);
    let pipeline = job.json("check --ranks 3");
    assert_eq!(pipeline["fits_in_memory"], true);
    assert_eq!([of_ranks(&pipeline, "first_layer"), of_ranks(&pipeline, "layers")], [[0, 4, 8], [4, 4, 4]]);
    assert_eq!(of_ranks(&pipeline, "decoder_bytes").iter().sum::<u64>(), whole);
    let lines = ["rank 0: vision tower, layers 0 to 5\n", "rank 1: vision tower, layers 6 to 11, output head\n"];
    assert_mentions(&job.succeeds("check --ranks 2")[0], &lines);
}

#[test]
fn a_stage_that_has_no_room_for_its_share_passes_a_layer_on() {
    // Without a tokenizer the plan is for long examples, whose activations weigh most on the first stage.
    let mut job = large().set(&["train.parallel=pipeline", "train.recompute=false"]);
    fs::remove_file(job.path("model/tokenizer.json")).unwrap();
    for (limit, layers) in [("train.memory_limit=10GiB", [6, 6]), ("train.memory_limit=9GiB", [5, 7])] {
        job = job.set(&[limit]);
        let report = job.json("check --ranks 2");
        assert_eq!((&report["fits_in_memory"], of_ranks(&report, "layers")), (&true.into(), layers.to_vec()));
    }
}

#[test]
fn under_a_launcher_rank_0_checks_for_all_and_other_commands_are_refused() {
    let job = Job::case("qwen3-vl");
    let as_rank =
        |words, rank| started_with(&job, words, &[("OMPI_COMM_WORLD_SIZE", "3"), ("OMPI_COMM_WORLD_RANK", rank)]);
    assert_eq!(of_ranks(&serde_json::from_str(&as_rank("check --json", "0").1).unwrap(), "layers").len(), 3);
    assert_eq!(as_rank("check", "2"), (Some(0), String::new(), String::new()));
    let (status, _, message) = as_rank("eval", "1");
    assert_eq!(status, Some(1));
    assert_mentions(&message, &["one of 3 ranks", "start it alone"]);
}

#[test]
fn a_single_task_and_a_batch_script_are_single_processes() {
    for variables in
        [[("SLURM_STEP_NUM_TASKS", "1"), ("SLURM_PROCID", "0")], [("SLURM_NTASKS", "4"), ("SLURM_PROCID", "0")]]
    {
        assert_eq!(started_with(&Job::case("qwen3-vl"), "train", &variables).0, Some(0));
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    for [ranks, rank] in [
        ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
        ["PMI_SIZE", "PMI_RANK"],
        ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
    ] {
        let job = Job::case("qwen3-vl");
        let (status, _, message) = started_with(&job, "train", &[(ranks, "2"), (rank, "1")]);
        assert_mentions(&message, &["rank 1 of 2", "this build has no MPI", "--features mpi"]);
        assert!(status == Some(1) && !job.path("out").exists());
    }
}
