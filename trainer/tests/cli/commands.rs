//! `init`, `check` and `eval`, and the adapter folder.

use std::fs;

use serde_json::{Value, json};
use vlft_weights::files::read_json;

use crate::harness::{Job, events, golden};

#[test]
fn init_writes_a_config_that_checks_and_replaces_nothing() {
    let job = Job::with_config("new/invoice.toml".into());
    let init = || job.program().args(["init", "new"]).output().unwrap().status.success();
    assert!(init() && init());
    let job_on_tiny = format!("check --set model.id={} --set data.longest_edge=32", golden("models/smolvlm").display());
    let report = job.json(&job_on_tiny);
    assert_eq!([&report["train_examples"], &report["validation_examples"]], [94, 11]);
    job.write("new/invoice.toml", "# mine");
    assert!(!init() && fs::read(job.path("new/invoice.toml")).unwrap() == b"# mine");
}

#[test]
fn bash_completes_commands_and_options() {
    let job = Job::case("qwen3-vl");
    job.write("completions", job.program().args(["completions", "bash"]).output().unwrap().stdout);
    let complete = |words: &str| {
        let script = format!(
            "source completions; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _vlft vlft ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        );
        let output = std::process::Command::new("bash").args(["-c", &script]).current_dir(job.path("")).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!([complete("vlft tra"), complete("vlft train --res")], ["train\n", "--resume\n"]);
}

/// The expected counts are PEFT's `get_nb_trainable_parameters`.
#[test]
fn check_counts_the_parameters_of_30b_a3b_from_its_dimensions_alone() {
    let config = json!({
        "model_type": "qwen3_vl_moe", "image_token_id": 151655, "tie_word_embeddings": false,
        "text_config": {
            "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
            "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 5e6,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        },
        "vision_config": {
            "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 2048, "num_heads": 16,
            "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [8, 16, 24],
        },
    });
    let job = Job::fresh("qwen3-vl").set(&["model.id=model", "lora.rank=16", "lora.vision_targets=[]"]);
    job.write("model/config.json", config.to_string());
    let report = job.json("check --set lora.targets=['q_proj','k_proj','v_proj']");
    assert_eq!([&report["trainable_parameters"], &report["parameters"]], [8_650_752u64, 31_079_404_784]);
}

#[test]
fn check_counts_tokens_as_the_reference_does() {
    let examples = Job::case("qwen3-vl-thinking").json("check")["examples"].as_array().unwrap().clone();
    assert_eq!(Vec::from_iter(examples.iter().map(|example| &example["images"])), [1, 2, 0, 1]);
    for (pair, step) in examples.chunks(2).zip(events(&golden("cases/qwen3-vl-thinking/metrics.jsonl"), "step")) {
        for key in ["tokens", "supervised_tokens"] {
            assert_eq!(pair.iter().map(|example| example[key].as_u64().unwrap()).sum::<u64>(), step[key]);
        }
    }
}

#[test]
fn eval_finds_the_losses_that_training_logged() {
    let job =
        Job::fresh("qwen3-vl-moe").set(&["data.validation_split=0.5", "model.quantize=nf4", "data.max_pixels=2000"]);
    job.fails("eval", &["train first", "--base"]);
    // The adapter remembers the quantization and the image size.
    let job = job.trained().set(&["model.quantize=auto", "data.max_pixels="]);
    let logged = job.events("eval");
    assert_eq!(Vec::from_iter(logged.iter().map(|event| &event["step"])), [0, 1, 2, 3]);
    for (words, step) in [("eval --base", 0), ("eval --adapter out/checkpoints/step-2", 2), ("eval", 3)] {
        assert_eq!(job.json(words), json!({"examples": 2, "loss": logged[step]["loss"], "trained_on": 0}));
    }
    assert_ne!(logged[0]["loss"], logged[3]["loss"]);
    assert_eq!(job.succeeds("eval")[1], "");
    assert_eq!(job.json("eval --set data.validation_split=0.75 --set train.seed=7"), job.json("eval"));
}

#[test]
fn eval_of_a_peft_adapter_on_a_file_gives_pefts_loss() {
    let job = Job::case("qwen3-vl-moe");
    let case = golden("cases/qwen3-vl-moe");
    job.copy_in("data", "data");
    let records = fs::read_to_string(job.path("data/train.jsonl")).unwrap();
    job.write("data/first.jsonl", records.split_inclusive('\n').take(2).collect::<String>());
    let ours = job.json(&format!("eval --data data/first.jsonl --adapter {}", case.join("init").display()));
    let theirs = &events(&case.join("metrics.jsonl"), "step")[0];
    assert!((ours["loss"].as_f64().unwrap() - theirs["loss"].as_f64().unwrap()).abs() < 1e-5);
}

#[test]
fn the_adapter_config_names_exactly_what_is_adapted() {
    let config = |job: Job| read_json::<Value>(&job.trained().path("out/adapter/adapter_config.json")).unwrap();
    let experts = config(Job::case("qwen3-vl-moe").set(&["lora.dropout=0.1"]));
    assert_eq!(experts["target_modules"], json!(["q_proj", "v_proj"]));
    assert_eq!(experts["target_parameters"], json!(["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]));
    assert_eq!(experts["lora_dropout"], 0.0);
    // SmolVLM's tower has a `q_proj` too.
    let names = config(Job::fresh("smolvlm").set(&["lora.targets=['q_proj','o_proj']", "lora.vision_targets=[]"]));
    let layer = |number| format!("model.text_model.layers.{number}.self_attn.q_proj");
    assert_eq!(names["target_modules"], json!([layer(0), layer(1), "o_proj"]));
}
