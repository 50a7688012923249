//! `train.feature_cache`

use std::fs;

use crate::harness::Job;

fn flops(job: &Job) -> u64 {
    job.events("step").iter().map(|step| step["flops"].as_u64().unwrap()).sum()
}

#[test]
fn a_later_run_reads_the_features_of_an_earlier_one_if_they_are_its_own() {
    let job = || Job::fresh("qwen3-vl-moe").set(&["data.augment=1"]);
    // The name under which a run keeps, and then deletes, its own features.
    let shared = job().set(&["train.feature_cache=out/feature-cache"]).trained();
    let (first, adapter) = (flops(&shared), shared.adapter_bytes());
    shared.succeeds("train --overwrite");
    assert!(flops(&shared) < first && shared.adapter_bytes() == adapter);

    for file in fs::read_dir(shared.path("out/feature-cache")).unwrap() {
        fs::File::options().write(true).open(file.unwrap().path()).unwrap().set_len(40).unwrap();
    }
    shared.succeeds("train --overwrite");
    assert!(flops(&shared) == first && shared.adapter_bytes() == adapter);

    for other in ["model.dtype=bf16", "data.max_pixels=1500"] {
        shared.succeeds(&format!("train --overwrite --set {other}"));
        assert!(shared.adapter_bytes() == job().set(&[other]).trained().adapter_bytes(), "{other}");
    }
    shared.fails("check --set train.feature_cache=true", &["train.cache_features"]);
    shared.fails("train --overwrite --set train.feature_cache=out/metrics.jsonl", &["train.feature_cache"]);
}

#[test]
fn an_adapted_tower_neither_reads_nor_writes_them() {
    let job = Job::with_adapter("qwen3-vl");
    let loss = |options: &str| job.json(&format!("eval --data data/train.jsonl {options}"))["loss"].clone();
    let expected = ["--adapter init", "--base"].map(loss);
    for _ in 0..2 {
        let shared = ["--adapter init", "--base"].map(|source| loss(&format!("{source} --set train.feature_cache=f")));
        assert_eq!(shared, expected);
    }
    assert!(fs::read_dir(job.path("f")).unwrap().count() > 0);
}
