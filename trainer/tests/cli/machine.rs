//! `vlft doctor`, the memory plan, and the watch on the machine's memory.

use serde_json::json;

use crate::harness::{Job, assert_mentions, repository};

#[test]
fn doctor_tests_the_kernels_and_tells_the_memory() {
    let output = Job::case("qwen3-vl").program().arg("doctor").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{report}");
    assert_mentions(&report, &["is available", "cpu (portable)", "matmul_nf4_t in bf16", "every kernel agrees"]);
}

#[test]
fn the_plan_covers_the_measured_peak_and_is_not_far_above_it() {
    let turns = [("user", "Count.".to_owned()), ("assistant", "0 1 2 3 4 5 6 7 8 9 ".repeat(150))];
    let record = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
    for (case, rank, recompute) in
        [("qwen3-vl", 8, false), ("qwen3-vl-moe", 8, false), ("qwen3-vl-moe", 512, false), ("qwen3-vl-moe", 512, true)]
    {
        let settings = [
            "model.device=cpu",
            "train.max_steps=2",
            "lora.dropout=0.1",
            &format!("lora.rank={rank}"),
            &format!("train.recompute={recompute}"),
        ];
        let job = Job::fresh(case).with_records(std::slice::from_ref(&record)).set(&settings).trained();
        let [planned, measured] =
            [&job.json("check"), &job.events("end")[0]].map(|result| result["peak_memory_bytes"].as_f64().unwrap());
        let allowed = measured..1.25 * measured + f64::from(32 << 20);
        assert!(allowed.contains(&planned), "rank {rank}, recompute {recompute}: {planned} is not in {allowed:?}");
    }
}

#[test]
fn a_run_that_is_short_of_memory_saves_and_stops() {
    // The plan goes by the limit, and the watch by a reserve that no machine has.
    let job = Job::case("qwen3-vl").set(&["train.memory_limit=2GiB"]);
    let output = job.command("train").env("VLFT_RESERVE_MIB", "1000000000").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["running out of memory", "train.memory_limit"]);
    assert_mentions(&String::from_utf8(output.stdout).unwrap(), &["step-0", "--resume"]);
    job.succeeds("train --resume");
    assert!(job.adapter_bytes() == Job::case("qwen3-vl").trained().adapter_bytes());
}

/// The published 30B model's config, without its weights or its tokenizer.
fn published_moe() -> Job {
    let job = Job::fresh("qwen3-vl-moe").set(&[
        "model.id=model",
        "model.quantize=auto",
        "model.device=cpu",
        "data.max_length=2048",
        "lora.targets=",
        "lora.vision_targets=",
    ]);
    job.write("model/config.json", std::fs::read(repository("scripts/gpu_check/qwen3-vl-30b.json")).unwrap());
    job
}

#[test]
fn experts_are_streamed_only_where_nothing_else_fits() {
    for (limit, weights) in
        [("100GiB", "as stored, up"), ("30GiB", "in NF4, up"), ("10GiB", "as stored, experts streamed")]
    {
        let [plan, _] = published_moe().set(&[&format!("train.memory_limit={limit}")]).succeeds("check");
        assert_mentions(&plan, &[weights, "it fits"]);
    }
    let [_, warning] =
        published_moe().set(&["train.memory_limit=10GiB", "model.stream_experts=false"]).succeeds("check");
    assert_mentions(&warning, &["needs at least", "model.stream_experts"]);
    let [_, warning] =
        Job::case("qwen3-vl").set(&["train.memory_limit=8MiB", "model.stream_experts=false"]).succeeds("check");
    assert!(warning.contains("needs at least") && !warning.contains("stream_experts"));
}

#[test]
fn the_plan_counts_the_source_of_streamed_experts_that_are_rounded() {
    let job = published_moe().set(&["model.stream_experts=true", "model.quantize=nf4"]);
    // A layer's experts in NF4 take 324 MiB, and its gate and up projections in bf16 another 768 MiB.
    let [plan, _] = job.succeeds("check");
    let line = plan.lines().find(|line| line.contains("experts being read")).unwrap();
    assert!(line.contains("1.07 GiB"), "{line}");
}

#[test]
fn any_length_can_be_planned_without_a_tokenizer() {
    for (length, fits) in [(1, true), (1_000_000_000, false)] {
        let job = published_moe().set(&[&format!("data.max_length={length}"), "train.memory_limit=100GiB"]);
        assert_eq!(job.json("check")["fits_in_memory"], fits);
    }
}
