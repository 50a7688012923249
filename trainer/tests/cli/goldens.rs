//! Three steps of each family against transformers and PEFT, as scripts/reference/make_goldens.py recorded them.

use serde_json::{Value, json};
use vlft_weights::{TensorFile, files};

use crate::bf16::{BF16, KEEPING_GRADIENTS, gradient_fault};
use crate::harness::{Job, ROUNDING, assert_agrees, assert_steps_agree, events, golden};

fn in_f32(case: &str) {
    let job = Job::case(case).trained();
    let folder = golden("cases").join(case);
    let adapter = TensorFile::read(&folder.join("adapter.safetensors")).unwrap();
    assert_agrees(&job, case, &events(&folder.join("metrics.jsonl"), "step"), &adapter);
    for key in ["parameters", "trainable_parameters"] {
        assert_eq!(job.events("start")[0][key], events(&folder.join("metrics.jsonl"), "start")[0][key]);
    }
}

fn with_gradients(case: &str, settings: &[&str]) -> Job {
    Job::case(case).set(&KEEPING_GRADIENTS).set(settings).trained()
}

fn in_bf16(case: &str) {
    let rounded = with_gradients(case, &["model.dtype=bf16"]);
    assert_steps_agree(&rounded, &events(&golden("cases").join(case).join("metrics.jsonl"), "step"), &BF16);
    assert_eq!(gradient_fault(&rounded, &with_gradients(case, &[]), case), None);
}

#[test]
fn a_small_fault_shows_beside_bf16s_rounding() {
    for case in ["qwen2.5-vl", "qwen3-vl", "all-experts-qwen3-vl", "smolvlm"] {
        // One of a hundred of the adapter's inputs is lost.
        let faulty = with_gradients(case, &["model.dtype=bf16", "lora.dropout=0.01"]);
        assert!(gradient_fault(&faulty, &with_gradients(case, &[]), case).is_some(), "{case}");
    }
}

#[test]
fn the_towers_rope_theta_counts() {
    for case in ["qwen2.5-vl", "qwen3-vl"] {
        let theirs: Value = files::read_json(&golden("cases").join(case).join("vision-theta.json")).unwrap();
        let job = Job::case(case).with_model_copy(case);
        let parameters = json!({"rope_theta": theirs["rope_theta"]});
        job.edit_json("model/config.json", |config| config["vision_config"]["rope_parameters"] = parameters);
        let usual = &events(&golden("cases").join(case).join("metrics.jsonl"), "step")[0];
        let [ours, usual, theirs] =
            [&job.trained().events("step")[0], usual, &theirs].map(|event| event["loss"].as_f64().unwrap());
        let limit = ROUNDING.loss * theirs;
        assert!((ours - theirs).abs() <= limit && (usual - theirs).abs() > limit, "{case}: {ours}, not {theirs}");
    }
}

macro_rules! cases {
    ($($name:ident: $case:literal $agrees:ident,)+) => {
        $(#[test] fn $name() { $agrees($case) })+
    };
}

cases! {
    qwen2_5_vl: "qwen2.5-vl" in_f32,
    qwen2_5_vl_in_bf16: "qwen2.5-vl" in_bf16,
    qwen3_vl: "qwen3-vl" in_f32,
    qwen3_vl_in_bf16: "qwen3-vl" in_bf16,
    qwen3_vl_thinking: "qwen3-vl-thinking" in_f32,
    qwen3_vl_moe: "qwen3-vl-moe" in_f32,
    qwen3_vl_moe_fp8: "qwen3-vl-moe-fp8" in_f32,
    qwen3_vl_moe_nf4: "qwen3-vl-moe-nf4" in_f32,
    qwen3_vl_moe_resaved: "qwen3-vl-moe-resaved" in_f32,
    qwen3_5: "qwen3.5" in_f32,
    qwen3_5_in_bf16: "qwen3.5" in_bf16,
    qwen3_5_moe: "qwen3.5-moe" in_f32,
    qwen3_5_moe_fp8: "qwen3.5-moe-fp8" in_f32,
    qwen3_5_moe_nf4: "qwen3.5-moe-nf4" in_f32,
    all_experts_qwen3_vl: "all-experts-qwen3-vl" in_f32,
    all_experts_qwen3_vl_in_bf16: "all-experts-qwen3-vl" in_bf16,
    all_experts_qwen3_5: "all-experts-qwen3.5" in_f32,
    all_experts_qwen3_5_in_bf16: "all-experts-qwen3.5" in_bf16,
    qwen3_vl_thinking_in_bf16: "qwen3-vl-thinking" in_bf16,
    gemma4_e: "gemma4-e" in_f32,
    gemma4_e_in_bf16: "gemma4-e" in_bf16,
    gemma4_e_nf4: "gemma4-e-nf4" in_f32,
    gemma4: "gemma4" in_f32,
    gemma4_in_bf16: "gemma4" in_bf16,
    gemma4_moe: "gemma4-moe" in_f32,
    gemma4_all_experts: "gemma4-all-experts-nf4" in_f32,
    gemma4_all_experts_in_bf16: "gemma4-all-experts-nf4" in_bf16,
    glm5_next: "glm5-next" in_f32,
    glm5_next_nf4: "glm5-next-nf4" in_f32,
    glm5_all_experts: "glm5-all-experts" in_f32,
    glm5_all_experts_in_bf16: "glm5-all-experts" in_bf16,
    smolvlm_in_bf16: "smolvlm" in_bf16,
    smolvlm_nf4_in_bf16: "smolvlm-nf4" in_bf16,
    smolvlm: "smolvlm" in_f32,
    smolvlm_nf4: "smolvlm-nf4" in_f32,
}
