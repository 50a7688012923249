use super::*;

const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

#[test]
fn keys_without_a_place_are_errors() {
    let pair = |module: &str, inputs| {
        [("A", [2, inputs]), ("B", [16, 2])]
            .map(|(factor, shape)| (format!("{module}.lora_{factor}.weight"), noise(&shape, 0)))
    };
    let cases: [(Vec<_>, &[&str]); 5] = [
        (pair(&QUERY.replace(".0.", ".7."), 16).into(), &["no weight for", "layers.7.self_attn.q_proj"]),
        (pair(QUERY, 15).into(), &["[16, 15]", "q_proj.weight is [16, 16]"]),
        (vec![("base_model.model.score.weight".into(), noise(&[2, 16], 0))], &["no weight for", "score.weight"]),
        (vec![("base_model.model.lm_head.weight".into(), noise(&[13, 16], 0))], &["[13, 16]", "[12, 16]"]),
        (
            vec![(format!("{QUERY}.lora_A.weight"), Array { shape: vec![2, 16], values: vec![f32::NAN; 32] })],
            &["NaN", QUERY],
        ),
    ];
    for (tensors, phrases) in cases {
        let job = peft_case("llama");
        edit_floats(&job, ADAPTER, |all| all.extend(tensors));
        refused(&job, MERGE, phrases);
    }
}

#[test]
fn settings_that_a_sum_cannot_honour_are_refused() {
    let cases = [
        ("use_dora", json!(true), "use_dora"),
        ("init_lora_weights", json!("pissa_niter_4"), "path_initial_model_for_weight_conversion"),
        ("init_lora_weights", json!("astra"), "astra"),
        ("init_lora_weights", json!("lora_ga"), "lora_ga"),
        ("init_lora_weights", json!("of_next_year"), "not known"),
        ("rank_pattern", json!({}), "gives it the rank 2"),
        ("alpha_pattern", json!({"(": 1}), "alpha_pattern"),
        ("peft_type", json!("IA3"), "LoRA adapters only"),
    ];
    for (key, value, phrase) in cases {
        let job = peft_case("llama");
        job.edit_json("adapter/adapter_config.json", |config| config[key] = value);
        refused(&job, MERGE, &["adapter_config.json", phrase]);
    }
    let job = peft_case("llama");
    job.edit_json("model/config.json", |config| config["tie_word_embeddings"] = true.into());
    refused(&job, MERGE, &["embed_tokens", "one tensor"]);

    let job = job_with(&[("export/gemma4/model", "model"), ("export/gemma4/lora_a", "adapter")]);
    job.edit_json("adapter/adapter_config.json", |config| config["fine_tune_type"] = "dora".into());
    refused(&job, MERGE, &["dora"]);
}

#[test]
fn bad_paths_are_named() {
    let job = peft_case("llama");
    refused(&job, "merge --model adapter --adapter adapter --out merged", &["--model", "config.json"]);
    refused(&job, "merge --model model --adapter model --out merged", &["model is not an adapter"]);
    refused(&job, "merge --model model --adapter nowhere --out merged", &["no adapter at nowhere"]);
    let before = stored(&job.path("model"));
    refused(&job, "merge --model model --adapter adapter --out model", &["model exists already"]);
    assert_eq!(stored(&job.path("model")), before);
    fs::remove_file(job.path("adapter/adapter_config.json")).unwrap();
    refused(&job, MERGE, &["adapter_config.json is missing"]);
}

#[test]
fn a_failure_while_writing_leaves_nothing() {
    let job = job_with(&[("models/qwen3-vl-moe-resaved", "model"), ("cases/qwen3-vl-moe-resaved/init", "adapter")]);
    job.edit_json("adapter/adapter_config.json", |config| config["lora_alpha"] = json!(1e10));
    refused(&job, MERGE, &["NaN or infinity"]);
    fs::create_dir(job.path("merged")).unwrap();
    refused(&job, MERGE, &["NaN or infinity"]);
    assert_eq!(listing(&job.path("merged")), [""; 0]);
}

#[test]
fn what_a_killed_merge_left_is_cleared() {
    for stale in [".merged.vlft-partial/model-old.safetensors", "merged/.vlft-partial/model-old.safetensors"] {
        let job = peft_case("llama");
        job.write(stale, "half");
        job.write("model/pytorch_model.bin", "without the adapter");
        assert_mentions(&run(&job, MERGE)[1], &["not copied", "pytorch_model.bin"]);
        assert_eq!(listing(&job.path("")), ["adapter", "merged", "model"]);
        let names = ["config.json", "generation_config.json", "model.safetensors", "vlft.json"];
        assert_eq!(listing(&job.path("merged")), names);
    }
}

#[test]
fn no_scale_gives_a_model_that_overflows() {
    let job = peft_case("llama");
    refused(&job, &format!("{MERGE} --scale 1e38"), &["--scale"]);
    job.edit_json("adapter/adapter_config.json", |config| config["lora_alpha"] = json!(1e30));
    refused(&job, MERGE, &["NaN or infinity", "scale"]);
}

#[test]
fn a_draft_layer_outside_the_index_is_kept() {
    let job = job_with(&[("models/qwen3.5", "model"), ("cases/qwen3.5/init", "adapter")]);
    write_floats(&job, "model/mtp.safetensors", [("mtp.fc.weight".to_owned(), noise(&[4, 8], 1))]);
    run(&job, MERGE);
    assert_eq!(stored(&job.path("merged/mtp.safetensors")), stored(&job.path("model/mtp.safetensors")));
}
