//! Each producer's checkpoint trains as transformers and PEFT do on the values that the producer decodes from it.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::{Job, ROUNDING, assert_mentions, events, quantized, repository};

const MOE: &str = "qwen3-vl-moe";
const DENSE: &str = "qwen2.5-vl";

fn assert_agrees(job: &Job, fixture: &str) {
    let theirs = events(&repository("tests/formats").join(fixture).join("expected/metrics.jsonl"), "step");
    assert_eq!([job.events("step").len(), theirs.len()], [3, 3]);
    for (ours, theirs) in job.events("step").iter().zip(&theirs) {
        for (key, limit) in [("loss", ROUNDING.loss), ("grad_norm", ROUNDING.grad_norm)] {
            let [ours, theirs] = [ours, theirs].map(|event| event[key].as_f64().unwrap());
            assert!((ours - theirs).abs() <= limit * theirs, "{fixture}: {key} is {ours}, not {theirs}");
        }
    }
}

macro_rules! fixtures {
    ($($test:ident: $fixture:literal of $case:expr,)+) => {
        $(#[test] fn $test() { assert_agrees(&quantized($fixture, $case).trained(), $fixture) })+
    };
}

fixtures! {
    bitsandbytes: "bitsandbytes" of DENSE,
    bitsandbytes_nested: "bitsandbytes-nested" of DENSE,
    auto_round: "auto-round" of MOE,
    auto_round_plain_zeros: "auto-round-plain-zeros" of MOE,
    gptq_shuffled: "gptq-shuffled" of MOE,
    awq: "awq" of MOE,
    fp8_per_expert: "fp8-per-expert" of MOE,
    compressed_int: "compressed-int" of MOE,
    compressed_fp8: "compressed-fp8" of MOE,
    compressed_nvfp4: "compressed-nvfp4" of MOE,
    modelopt: "modelopt" of MOE,
    mlx_4bit: "mlx-4bit" of MOE,
    mlx_8bit: "mlx-8bit" of DENSE,
    mlx_qwen3_5: "mlx-qwen3.5" of "qwen3.5-moe",
    mlx_smolvlm: "mlx-smolvlm" of "smolvlm",
    mlx_gemma4_e: "mlx-gemma4-e" of "gemma4-e",
    mlx_gemma4_moe: "mlx-gemma4-moe" of "gemma4-moe",
    compressed_gemma4_moe: "compressed-gemma4-moe" of "gemma4-moe",
}

#[test]
fn four_bits_are_not_rounded_again() {
    let job = quantized("awq", MOE).set(&["model.quantize=nf4"]);
    assert_mentions(&job.succeeds("train")[1], &["not rounded again"]);
    assert_agrees(&job, "awq");
}

#[test]
fn gptqs_second_format_stores_zero_points_as_they_are() {
    let job = quantized("auto-round-plain-zeros", MOE);
    let settings = json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"});
    job.edit_json("model/config.json", |config| config["quantization_config"] = settings);
    assert_agrees(&job.trained(), "auto-round-plain-zeros");
}

/// A fixture as a GPTQ release with `settings`, and with `edit` applied to each byte of its zero points.
fn as_gptq(fixture: &str, settings: Value, edit: impl Fn(u8) -> u8) -> Job {
    let job = quantized(fixture, MOE);
    let mut bytes = fs::read(job.path("model/model.safetensors")).unwrap();
    let (header, tensors) = SafeTensors::read_metadata(&bytes).unwrap();
    for (_, tensor) in tensors.tensors().into_iter().filter(|(name, _)| name.ends_with("qzeros")) {
        let (start, end) = tensor.data_offsets;
        bytes[8 + header..][start..end].iter_mut().for_each(|byte| *byte = edit(*byte));
    }
    job.write("model/model.safetensors", bytes);
    job.edit_json("model/config.json", |config| config["quantization_config"] = settings);
    job.trained()
}

/// Qwen's own releases store 8, where the format has 7.
#[test]
fn a_symmetric_checkpoints_zero_point_is_the_midpoint_however_it_is_stored() {
    let settings = json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": true});
    let midpoint = |stored| match stored {
        0x77 => 0x88,
        0x7f => 0x80,
        other => panic!("{other} is no symmetric zero point"),
    };
    assert_agrees(&as_gptq("auto-round", settings, midpoint), "auto-round");
}

#[test]
fn gptqs_first_format_stores_a_zero_point_of_0_as_15() {
    // Of the two in a byte, one is 0 and one is 9.
    let [first, second] = [("gptq", 0x8f), ("gptq_v2", 0x90)].map(|(format, stored)| {
        let settings =
            json!({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": false, "checkpoint_format": format});
        as_gptq("auto-round-plain-zeros", settings, |_| stored).adapter_bytes()
    });
    assert!(first == second);
}

#[test]
fn modelopts_own_file_serves_where_the_config_says_nothing() {
    let job = quantized("modelopt", MOE);
    job.edit_json("model/config.json", |config| config["quantization_config"] = Value::Null);
    assert_agrees(&job.trained(), "modelopt");
}

#[test]
fn the_plan_holds_experts_at_their_size_on_disk() {
    // Two layers of four experts, each three matrices of 64 by 32: half a byte a value, and four for a group of 32.
    let bytes = 2 * 4 * 3 * 64 * 32 * 5 / 8;
    let plan = quantized("mlx-4bit", MOE).succeeds("check")[0].clone();
    let line = plan.lines().find(|line| line.contains("experts, int4")).unwrap_or_else(|| panic!("{plan}"));
    assert_mentions(line, &[&vlft_weights::human_bytes(bytes)]);
}

#[test]
fn an_unknown_format_is_refused_by_name() {
    for (fixture, case, key, value, name) in [
        ("awq", MOE, "/quantization_config/quant_method", json!("hqq"), "hqq"),
        ("awq", MOE, "/quantization_config/version", json!("gemv"), "gemv"),
        ("auto-round", MOE, "/quantization_config/bits", json!(3), "3 bits"),
        ("auto-round", MOE, "/quantization_config/data_type", json!("mx_fp"), "mx_fp"),
        ("bitsandbytes", DENSE, "/quantization_config/bnb_4bit_quant_type", json!("fp4"), "fp4"),
        ("bitsandbytes", DENSE, "/quantization_config/load_in_8bit", json!(true), "load_in_8bit"),
        ("compressed-int", MOE, "/quantization_config/format", json!("marlin-24"), "marlin-24"),
        ("modelopt", MOE, "/quantization_config/quant_algo", json!("W4A8_AWQ"), "W4A8_AWQ"),
        ("mlx-4bit", MOE, "/quantization/mode", json!("mxfp4"), "mxfp4"),
    ] {
        let job = quantized(fixture, case);
        job.edit_json("model/config.json", |config| *config.pointer_mut(key).unwrap() = value);
        job.fails("check", &["config.json", name]);
    }
}
