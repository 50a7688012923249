//! No weight is ever made up, skipped or guessed at.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::harness::Job;

const WEIGHTS: &str = "model/model.safetensors";

/// A copy of a case's model, with `edit` applied to its list of tensors.
fn edited(case: &str, edit: impl FnOnce(&mut Vec<(String, TensorView)>)) -> Job {
    let job = Job::case(case).with_model_copy(case);
    let bytes = fs::read(job.path(WEIGHTS)).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    edit(&mut tensors);
    job.write(WEIGHTS, safetensors::serialize(tensors, None).unwrap());
    job
}

#[test]
fn a_missing_tensor_is_named() {
    let name = "model.language_model.layers.1.self_attn.k_norm.weight";
    edited("qwen3-vl", |tensors| tensors.retain(|(key, _)| key != name)).fails("train", &["missing", name]);
    edited("qwen3-vl-moe", |tensors| tensors.retain(|(key, _)| key != "lm_head.weight"))
        .fails("check", &["lm_head.weight"]);
    edited("qwen3-vl-moe-fp8", |tensors| {
        tensors.retain(|(key, _)| !key.ends_with("0.mlp.experts.down_proj_scale_inv"))
    })
    .fails("train", &["layers.0.mlp.experts.down_proj is FP8 but has no"]);
}

#[test]
fn an_unexpected_tensor_is_named_unless_it_is_a_known_extra() {
    let with = |name: &'static str| {
        edited("qwen3-vl", move |tensors| {
            tensors.push((name.into(), TensorView::new(Dtype::F32, vec![2], &[0; 8]).unwrap()))
        })
    };
    with("model.language_model.layers.7.mlp.up_proj.weight").fails("train", &["unexpected", "layers.7.mlp.up_proj"]);
    with("model.visual.rotary_emb.inv_freq").succeeds("train");
}

#[test]
fn a_misshapen_tensor_is_named() {
    let job = Job::fresh("qwen3-vl-moe").with_model_copy("qwen3-vl-moe");
    job.edit_json("model/config.json", |config| config["text_config"]["moe_intermediate_size"] = json!(48));
    job.fails("train", &["experts.gate_up_proj has the shape"]);
}

#[test]
fn tensors_at_odd_addresses_load() {
    let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl");
    let mut bytes = fs::read(job.path(WEIGHTS)).unwrap();
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
    bytes.insert(8 + header as usize, b' ');
    job.write(WEIGHTS, bytes);
    assert!(job.trained().adapter_bytes() == Job::case("qwen3-vl").trained().adapter_bytes());
}

#[test]
fn a_broken_shard_is_named() {
    let job = Job::case("qwen2.5-vl").with_model_copy("qwen2.5-vl");
    let shard = "model/model-00002-of-00003.safetensors";
    job.write(shard, &fs::read(job.path(shard)).unwrap()[..5000]);
    job.fails("train", &[shard, "cut short"]);
    job.write(shard, "version https://git-lfs.github.com/spec/v1\n");
    job.fails("train", &[shard, "git lfs pull"]);
    fs::remove_file(job.path(shard)).unwrap();
    job.fails("train", &[shard]);
}

#[test]
fn a_config_that_vlft_would_compute_wrongly_is_refused() {
    for (place, value, phrase) in [
        ("/model_type", json!("llava"), "qwen3_vl_moe"),
        ("/text_config/rope_scaling/rope_type", json!("yarn"), "yarn"),
        ("/text_config/num_attention_heads", json!(0), "num_attention_heads"),
        ("/text_config/hidden_size", json!(1u64 << 62), "hidden_size must be at most"),
        ("/text_config/head_dim", json!(1u64 << 62), "head_dim must be at most"),
        ("/text_config/num_key_value_heads", json!(3), "num_key_value_heads"),
        ("/text_config/num_experts_per_tok", json!(9), "num_experts"),
        ("/vision_config/depth", json!("deep"), "vision_config"),
        ("/quantization_config/quant_method", json!("awq"), "awq"),
    ] {
        let job = Job::fresh("qwen3-vl-moe-fp8").with_model_copy("qwen3-vl-moe-fp8");
        job.edit_json("model/config.json", |config| *config.pointer_mut(place).unwrap() = value);
        job.fails("train", &["config.json", phrase]);
    }
}

#[test]
fn a_key_that_would_change_the_arithmetic_is_not_ignored() {
    for (section, key, value) in [
        ("text_config", "norm_topk_prob", json!(false)),
        ("text_config", "attention_dropout", json!(0.1)),
        ("text_config", "output_router_logits", json!(true)),
        ("text_config", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("vision_config", "in_channels", json!(4)),
    ] {
        let job = Job::fresh("qwen3-vl-moe").with_model_copy("qwen3-vl-moe");
        job.edit_json("model/config.json", |config| config[section][key] = value);
        job.fails("check", &["config.json", key]);
    }
}

#[test]
fn qwen2_5_vl_may_tie_its_embeddings_in_the_text_config_alone() {
    let job = Job::case("qwen2.5-vl").with_model_copy("qwen2.5-vl");
    job.edit_json("model/config.json", |config| {
        assert_eq!(config["tie_word_embeddings"], true);
        config["tie_word_embeddings"] = json!(false);
        config["text_config"] = json!({"tie_word_embeddings": true});
    });
    assert!(job.trained().adapter_bytes() == Job::case("qwen2.5-vl").trained().adapter_bytes());
}
