//! Settings that must change a run only by rounding, with dropout on.

use crate::harness::{Job, assert_agrees};

fn same(first: &[&str], second: &[&str]) {
    let qwen = ["qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3-vl-thinking", "qwen3.5", "qwen3.5-moe"];
    for case in qwen.into_iter().chain(["smolvlm", "gemma4-e", "gemma4-moe", "glm5-next"]) {
        let [first, second] =
            [first, second].map(|settings| Job::case(case).set(&["lora.dropout=0.2"]).set(settings).trained());
        assert_agrees(&second, case, &first.events("step"), &first.adapter());
    }
}

#[test]
fn packed_equals_unpacked() {
    let plan = |packing| Job::case("qwen3-vl").set(&[packing]).succeeds("check")[0].clone();
    assert!(plan("train.packing=true").contains("tokens a pass") && plan("train.packing=false").contains("no packing"));
    same(&["train.packing=true"], &["train.packing=false"]);
}

#[test]
fn recomputed_equals_stored() {
    assert!(Job::case("qwen3-vl").set(&["train.recompute=true"]).succeeds("check")[0].contains("3 layers recomputed"));
    same(&["train.recompute=false"], &["train.recompute=true"]);
}

#[test]
fn four_by_one_equals_one_by_four() {
    // Packing is off on one side, so that its four examples really are four passes.
    let one_by_four = ["train.batch_size=1", "train.gradient_accumulation=4", "train.packing=false"];
    same(&["train.batch_size=4", "train.gradient_accumulation=1"], &one_by_four);
}

#[test]
fn cached_features_change_no_bit() {
    let [cached, uncached] = ["train.cache_features=true", "train.cache_features=false"].map(|setting| {
        Job::fresh("qwen3-vl-moe").set(&[setting, "train.max_steps=5", "data.validation_split=0.25"]).trained()
    });
    assert!(cached.adapter_bytes() == uncached.adapter_bytes() && cached.events("eval") == uncached.events("eval"));
    // By the last step, every image has been seen.
    let [cached, uncached] = [cached, uncached].map(|job| job.events("step")[4]["flops"].as_f64().unwrap());
    assert!(cached < uncached, "the tower has run again");
}

#[test]
fn streamed_experts_change_no_bit() {
    for (case, setting) in [
        ("qwen3-vl-moe-fp8", "train.recompute=true"),
        ("qwen3-vl-moe", "model.quantize=nf4"),
        ("qwen3.5-moe", "train.packing=false"),
        ("gemma4-moe", "train.recompute=true"),
        ("glm5-next", "model.quantize=nf4"),
    ] {
        let [streamed, resident] = ["model.stream_experts=true", "model.stream_experts=false"].map(|streaming| {
            Job::case(case).set(&[setting, streaming, "data.validation_split=0.25", "train.generate=true"]).trained()
        });
        assert!(streamed.succeeds("check")[0].contains("experts streamed"));
        assert!(
            streamed.adapter_bytes() == resident.adapter_bytes() && streamed.events("eval") == resident.events("eval")
        );
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let [one, three] = ["1", "3"].map(|threads| {
        // Streamed experts are rounded beside the step, which one thread must not wait for in vain.
        let job = Job::case("qwen3-vl-moe").set(&["model.quantize=nf4", "model.stream_experts=true"]);
        assert!(job.command("train").env("RAYON_NUM_THREADS", threads).output().unwrap().status.success());
        job.adapter_bytes()
    });
    assert!(one == three);
}

#[test]
fn dropout_changes_training_and_not_validation() {
    let [without, with] = ["lora.dropout=0", "lora.dropout=0.2"]
        .map(|dropout| Job::case("qwen3-vl").set(&[dropout, "data.validation_split=0.25"]).trained());
    assert_ne!(without.events("step")[0]["loss"], with.events("step")[0]["loss"]);
    assert_eq!(without.events("eval")[0]["loss"], with.events("eval")[0]["loss"]);
}
