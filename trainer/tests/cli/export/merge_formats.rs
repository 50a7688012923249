//! In every format, a merged model holds the weights that training computes with: its base's, plus the update.

use vlft_models::Model;
use vlft_weights::{Adapter, Checkpoint, Quantization, Schema};

use super::*;
use crate::harness::{quantized, repository};

/// Half a step of bf16, and of FP8, relative to the value.
const BF16: f32 = 1.0 / 256.0;
const FP8: f32 = 1.0 / 16.0;

fn assert_holds_the_sum(job: &Job, merged: &str, rounding: Quantization, tolerance: f32) {
    let model = Model::describe(&job.path("model")).unwrap();
    let schema = model.schema();
    let targets = model.targets();
    let adapter = Adapter::read(&job.path("adapter"), &targets, schema).unwrap();
    let [base, merged] = ["model", merged].map(|folder| Checkpoint::open(&job.path(folder), schema).unwrap());
    for spec in schema.tensors.iter().filter(|spec| base.contains(spec)) {
        let mut sum = base.read(spec, rounding).unwrap().values();
        let [_, outputs, inputs] = spec.stack();
        if let Some(factors) = adapter.factors.get(spec.name.trim_end_matches(".weight")) {
            let rank = adapter.settings.rank;
            let scale = adapter.settings.scale() as f32;
            for (at, value) in sum.iter_mut().enumerate() {
                let matrix = at / inputs / outputs;
                let output = at / inputs % outputs;
                let input = at % inputs;
                let term = |row: usize| factors.b[row * outputs + output] * factors.a[row * inputs + input];
                *value += scale * (matrix * rank..(matrix + 1) * rank).map(term).sum::<f32>();
            }
        }
        let ours = merged.read(spec, Quantization::None).unwrap().values();
        assert!(ours.iter().zip(sum).all(|(a, b)| (a - b).abs() <= tolerance * b.abs() + 1e-5), "{}", spec.name);
    }
}

#[test]
fn the_update_is_added_to_the_nf4_values_of_training() {
    for case in [
        "qwen2.5-vl",
        "qwen3-vl",
        "qwen3-vl-moe",
        "qwen3-vl-moe-fp8",
        "qwen3-vl-moe-resaved",
        "qwen3.5-moe",
        "qwen3.5-moe-fp8",
        "smolvlm",
        "gemma4-e",
        "gemma4-moe",
    ] {
        let job = job_with(&[(&format!("models/{case}"), "model"), (&format!("cases/{case}/init"), "adapter")]);
        job.write("adapter/vlft.json", json!({"format_version": 1, "quantize": "nf4", "held_out": ""}).to_string());
        run(&job, &format!("{MERGE} --format bf16"));
        assert_holds_the_sum(&job, "merged", Quantization::Nf4, BF16);
        run(&job, "merge --model model --adapter adapter --out stored --base stored");
        assert_holds_the_sum(&job, "stored", Quantization::None, if case.ends_with("fp8") { FP8 } else { BF16 });
    }
}

#[test]
fn every_producers_checkpoint_merges_to_bf16_and_fp8() {
    let fixtures = repository("tests/formats");
    for fixture in listing(&fixtures).into_iter().filter(|name| fixtures.join(name).is_dir()) {
        let config: Value = files::read_json(&fixtures.join(&fixture).join("config.json")).unwrap();
        let case = match config["model_type"].as_str().unwrap() {
            "qwen2_5_vl" => "qwen2.5-vl",
            "qwen3_5_moe" => "qwen3.5-moe",
            "idefics3" => "smolvlm",
            "gemma4" => fixture.split_once('-').unwrap().1,
            _ => "qwen3-vl-moe",
        };
        let job = quantized(&fixture, case);
        job.copy_in(&format!("cases/{case}/init"), "adapter");
        for (format, tolerance) in [("bf16", BF16), ("fp8", FP8)] {
            let words = format!("merge --model model --adapter adapter --out {format} --format {format}");
            if fixture.starts_with("mlx") && format == "fp8" {
                refused(&job, &words, &["MLX", "--format bf16"]);
                continue;
            }
            let [_, warnings] = run(&job, &words);
            assert!(!warnings.contains("survived"), "{fixture}: {warnings}");
            assert_holds_the_sum(&job, format, Quantization::None, tolerance);
        }
        let plain = stored(&job.path("bf16"));
        assert!(
            plain.values().all(|tensor| [Dtype::BF16, Dtype::F16, Dtype::F32].contains(&tensor.dtype)),
            "{fixture}"
        );
        let published = stored(&golden("models").join(case));
        let is_own = |name: &String| published.keys().any(|own| own.rsplit('.').next() == name.rsplit('.').next());
        let is_left_over = |name: &String| name.contains("scale") && !is_own(name) || name.contains("experts.0.");
        assert!(!plain.keys().any(is_left_over), "{fixture}");
        if !fixture.starts_with("mlx") {
            let stacks = published.iter().filter(|(name, _)| name.contains(".experts."));
            stacks.for_each(|(name, stack)| assert_eq!(plain[name].shape, stack.shape, "{fixture}"));
        }
        assert!(!listing(&job.path("bf16")).iter().any(|name| name.contains("quant")), "{fixture}");
    }
}

#[test]
fn a_format_that_vlft_does_not_write_becomes_bf16() {
    let job = quantized("auto-round", "qwen3-vl-moe");
    job.copy_in("cases/qwen3-vl-moe/init", "adapter");
    refused(&job, &format!("{MERGE} --format same"), &["int4", "--format bf16"]);
    assert_mentions(&run(&job, MERGE)[1], &["writing bf16"]);
    // As published: [experts, inputs, outputs].
    assert_eq!(stored(&job.path("merged"))["model.language_model.layers.0.mlp.experts.down_proj"].shape, [4, 32, 64]);
}

#[test]
fn a_stack_with_any_four_bit_expert_is_not_rounded_again() {
    let job = quantized("auto-round", "qwen3-vl-moe").set(&["model.quantize=nf4"]);
    assert_mentions(&job.succeeds("check")[0], &["experts, int8"]);
    let model = Model::describe(&job.path("model")).unwrap();
    let base = Checkpoint::open(&job.path("model"), model.schema()).unwrap();
    let mut stacks = model.schema().tensors.iter().filter(|spec| spec.name.contains(".experts."));
    assert!(stacks.all(|spec| !base.is_rounded(spec, Quantization::Nf4)));

    job.copy_in("cases/qwen3-vl-moe/init", "adapter");
    job.write("adapter/vlft.json", json!({"format_version": 1, "quantize": "nf4", "held_out": ""}).to_string());
    run(&job, MERGE);
    assert_holds_the_sum(&job, "merged", Quantization::Nf4, BF16);

    // Another family's experts stay apart.
    job.edit_json("model/config.json", |config| config["model_type"] = json!("other"));
    run(&job, "merge --model model --adapter adapter --out apart");
    run(&job, "merge --model model --adapter adapter --out stored --base stored");
    let wider = "model.language_model.layers.0.mlp.experts.1.up_proj.weight";
    assert_eq!(stored(&job.path("apart"))[wider], stored(&job.path("stored"))[wider]);
}

#[test]
fn an_adapter_knows_its_bases_formats_and_its_server() {
    let job = quantized("mlx-4bit", "qwen3-vl-moe").set(&["train.max_steps=1"]);
    let [advice, _] = job.succeeds("train");
    assert!(advice.contains("vlft merge --model") && !advice.contains("vllm serve"), "{advice}");
    let [report, _] = run(&job, "inspect out/adapter --model model");
    assert_mentions(&report, &["vLLM does not load MLX's weights"]);

    let merge = |model: &str| run(&job, &format!("merge --model {model} --adapter out/adapter --out {model}-merged"));
    assert!(!merge("model")[1].contains("was trained on"));
    job.copy_in("models/qwen3-vl-moe", "plain");
    assert_mentions(&merge("plain")[1], &["was trained on weights in mlx int4", "plain has unquantized weights"]);
}

#[test]
fn training_reads_the_same_peft_keys_as_a_merge() {
    let job = job_with(&[("models/qwen3-vl-moe", "model"), ("cases/qwen3-vl-moe/init", "adapter")]);
    let model = Model::describe(&job.path("model")).unwrap();
    let read = || Adapter::read(&job.path("adapter"), &model.targets(), model.schema());
    let expected = read().unwrap();
    let original = floats(&job.path(ADAPTER));
    let rename = |from: &str, to: &str| {
        write_floats(&job, ADAPTER, original.iter().map(|(key, array)| (key.replace(from, to), array.clone())));
    };
    rename(".weight", ".default.weight");
    assert_eq!(read().unwrap(), expected);
    run(&job, &format!("{MERGE} --format bf16"));
    assert_holds_the_sum(&job, "merged", Quantization::None, BF16);

    for (from, to, phrase) in [
        ("q_proj.lora_A", "k_proj.lora_A", "lacks its other factor"),
        ("q_proj.lora_", "w_proj.lora_", "has no place for"),
        ("q_proj.lora_", "k_proj.lora_", "made for another model"),
        ("q_proj.lora_", "q_proj.other_", "has no place for"),
    ] {
        rename(from, to);
        assert_mentions(&format!("{:#}", read().unwrap_err()), &[phrase]);
    }
}

#[test]
fn a_family_need_not_list_the_names_of_mlx() {
    for fixture in ["mlx-4bit", "mlx-8bit", "mlx-qwen3.5", "mlx-smolvlm"] {
        let folder = repository("tests/formats").join(fixture);
        let schema = Schema { renamed_prefixes: &[], ..Model::describe(&folder).unwrap().schema().clone() };
        Checkpoint::open(&folder, &schema).unwrap();
    }
}
