//! Three steps of each family against transformers and PEFT, as scripts/reference/make_goldens.py recorded them.

use vlft_weights::TensorFile;

use crate::harness::{Job, ROUNDING, Tolerance, assert_agrees, events, golden};

/// parity.py's limits for bf16. A cosine of 0.93 is a distance of 0.37.
const BF16: Tolerance = Tolerance { loss: 3e-3, grad_norm: 3e-2, change: 0.37 };

fn agrees(case: &str, dtype: &str, tolerance: &Tolerance) {
    let (job, folder) = (Job::case(case).set(&[&format!("model.dtype={dtype}")]).trained(), golden("cases").join(case));
    let adapter = TensorFile::read(&folder.join("adapter.safetensors")).unwrap();
    assert_agrees(&job, case, &events(&folder.join("metrics.jsonl"), "step"), &adapter, tolerance);
    for key in ["parameters", "trainable_parameters"] {
        assert_eq!(job.events("start")[0][key], events(&folder.join("metrics.jsonl"), "start")[0][key]);
    }
}

macro_rules! cases {
    ($($name:ident: $case:literal in $dtype:literal within $tolerance:ident,)+) => {
        $(#[test] fn $name() { agrees($case, $dtype, &$tolerance) })+
    };
}

cases! {
    qwen2_5_vl: "qwen2.5-vl" in "f32" within ROUNDING,
    qwen2_5_vl_in_bf16: "qwen2.5-vl" in "bf16" within BF16,
    qwen3_vl: "qwen3-vl" in "f32" within ROUNDING,
    qwen3_vl_in_bf16: "qwen3-vl" in "bf16" within BF16,
    qwen3_vl_thinking: "qwen3-vl-thinking" in "f32" within ROUNDING,
    qwen3_vl_moe: "qwen3-vl-moe" in "f32" within ROUNDING,
    qwen3_vl_moe_fp8: "qwen3-vl-moe-fp8" in "f32" within ROUNDING,
    qwen3_vl_moe_nf4: "qwen3-vl-moe-nf4" in "f32" within ROUNDING,
    qwen3_vl_moe_resaved: "qwen3-vl-moe-resaved" in "f32" within ROUNDING,
    qwen3_5: "qwen3.5" in "f32" within ROUNDING,
    qwen3_5_in_bf16: "qwen3.5" in "bf16" within BF16,
    qwen3_5_moe: "qwen3.5-moe" in "f32" within ROUNDING,
    qwen3_5_moe_fp8: "qwen3.5-moe-fp8" in "f32" within ROUNDING,
    qwen3_5_moe_nf4: "qwen3.5-moe-nf4" in "f32" within ROUNDING,
    all_experts_qwen3_vl: "all-experts-qwen3-vl" in "f32" within ROUNDING,
    all_experts_qwen3_vl_in_bf16: "all-experts-qwen3-vl" in "bf16" within BF16,
    all_experts_qwen3_5: "all-experts-qwen3.5" in "f32" within ROUNDING,
    all_experts_qwen3_5_in_bf16: "all-experts-qwen3.5" in "bf16" within BF16,
    qwen3_vl_thinking_in_bf16: "qwen3-vl-thinking" in "bf16" within BF16,
    smolvlm_in_bf16: "smolvlm" in "bf16" within BF16,
    smolvlm_nf4_in_bf16: "smolvlm-nf4" in "bf16" within BF16,
    smolvlm: "smolvlm" in "f32" within ROUNDING,
    smolvlm_nf4: "smolvlm-nf4" in "f32" within ROUNDING,
}
