//! Generation on the GPU, against transformers' tokens and against the CPU.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Job, golden};
use crate::models::{Format, MOE};

/// The tokens of the golden examples' answers, and the interpreter's log.
fn answers(job: &Job, adapter: &str) -> (Vec<Value>, String) {
    job.copy_in("data", "data");
    let mut command = job.command("eval --generate --data data/train.jsonl --adapter");
    let output = command.arg(adapter).env("CUDA_SIM_LOG", job.path("log")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = fs::read_to_string(job.path("out/predictions/eval.jsonl")).unwrap();
    let tokens = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["tokens"].take());
    (tokens.collect(), fs::read_to_string(job.path("log")).unwrap_or_default())
}

#[test]
fn greedy_tokens_in_f32_equal_those_of_transformers() {
    for case in ["qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe-fp8", "qwen3.5", "smolvlm", "gemma4-e", "glm5-next"] {
        let job = Job::case(case);
        let folder = golden("cases").join(case);
        let job = job.set(&["model.device=cuda", "generate.max_new_tokens=24"]);
        let expected: Vec<Value> = vlft_weights::files::read_json(&folder.join("answers.json")).unwrap();
        assert_eq!(answers(&job, folder.join("init").to_str().unwrap()).0, expected, "{case}");
    }
}

#[test]
fn few_rows_in_bf16_give_the_tokens_that_the_cpu_does() {
    let case = MOE.case(Format::Nf4);
    let [(cpu, _), (gpu, log)] = ["cpu", "cuda"].map(|device| {
        let job = case.job(device, "bf16").set(&["generate.max_new_tokens=3"]);
        answers(&job, case.first_adapter().to_str().unwrap())
    });
    assert_eq!(gpu, cpu);
    let last_step = log.rsplit_once("launch cached_attention").unwrap().1;
    assert!(last_step.contains("launch few_rows_nf4_t") && !last_step.contains("launch matmul_"), "{last_step}");
}

#[test]
fn a_draft_changes_no_token_in_f32() {
    for case in ["qwen3-vl-moe-fp8", "qwen3.5"] {
        let job = Job::case(case).set(&["model.device=cuda", "generate.max_new_tokens=24"]);
        job.copy_in(&format!("cases/{case}/init"), "init");
        job.copy_in("data", "data");
        let expected: Vec<Vec<u32>> =
            vlft_weights::files::read_json(&golden("cases").join(case).join("answers.json")).unwrap();
        let mut draft = expected[0].clone();
        draft[9] ^= 1;
        job.write("out/drafts.json", json!([draft]).to_string());
        let answer = job.json("generate --adapter init data/0.png");
        assert!(answer["tokens"] == json!(expected[0]) && answer["passes"].as_u64().unwrap() < 16, "{case}: {answer}");
    }
}
