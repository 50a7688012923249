//! What is particular to Qwen3.5, beside its goldens.

use serde_json::{Value, json};
use vlft_weights::{Catalog, files};

use crate::harness::{Job, assert_mentions, golden};

#[test]
fn the_default_targets_reach_both_kinds_of_layer() {
    let job = Job::fresh("qwen3.5").set(&["lora.targets=", "train.max_steps=1"]).trained();
    let keys = Vec::from_iter(job.adapter().0.into_keys()).join(" ");
    assert_mentions(&keys, &["0.linear_attn.in_proj_qkv", "in_proj_z", "out_proj", "1.self_attn.q_proj", "o_proj"]);
}

#[test]
fn the_advice_parses_reasoning_and_knows_what_vllm_cannot_split() {
    let advice = |targets: &str| {
        let job = Job::fresh("qwen3.5").set(&[&format!("lora.targets={targets}"), "train.max_steps=1"]);
        job.succeeds("train")[0].clone()
    };
    assert_mentions(&advice("['in_proj_qkv', 'in_proj_z']"), &["vllm serve", "--reasoning-parser qwen3"]);
    assert_mentions(&advice("['in_proj_z']"), &["in_proj_z without in_proj_qkv", "vlft merge", "--reasoning-parser"]);
}

#[test]
fn text_that_the_template_would_drop_is_refused() {
    let record = json!({"image_path": "0.png", "text": "keep this <think>x</think> and this"});
    let job = Job::fresh("qwen3.5").with_model_copy("qwen3.5").with_records(&[record]);
    let template = std::fs::read_to_string(job.path("model/chat_template.jinja")).unwrap();
    // As the published ones do.
    job.write("model/chat_template.jinja", template.replace(".replace('<think>', '')", ".split('<think>')[-1]"));
    job.fails("check", &["drops what stands before the `<think>`"]);
}

#[test]
fn a_merge_to_fp8_has_the_published_layout() {
    let job = Job::case("qwen3.5-moe").with_model_copy("qwen3.5-moe");
    job.copy_in("cases/qwen3.5-moe/init", "adapter");
    let merge = |format: &str| {
        let words = ["merge", "--model", "model", "--adapter", "adapter", "--out", format, "--format", format];
        assert!(job.program().args(words).output().unwrap().status.success());
        Catalog::open(&job.path(format), None).unwrap()
    };
    let wide = merge("bf16");
    let narrow = merge("fp8");
    let names = |folder: std::path::PathBuf| {
        let index: Value = files::read_json(&folder.join("model.safetensors.index.json")).unwrap();
        let all = index["weight_map"].as_object().unwrap().keys().filter(|name| !name.starts_with("mtp."));
        all.cloned().collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(names(job.path("fp8")), names(golden("models/qwen3.5-moe-fp8")));

    let experts = "model.language_model.layers.1.mlp.experts";
    let values =
        |catalog: &Catalog, name: &str| catalog.weights[&format!("{experts}.{name}")].frozen().unwrap().values();
    let apart =
        (0..4).flat_map(|expert| ["gate", "up"].map(|half| values(&narrow, &format!("{expert}.{half}_proj.weight"))));
    for (fp8, bf16) in apart.flatten().zip(values(&wide, "gate_up_proj")) {
        assert!((fp8 - bf16).abs() <= bf16.abs() / 14.0 + 1e-5, "{fp8} is not {bf16}");
    }
}
