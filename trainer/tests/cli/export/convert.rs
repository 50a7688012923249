use super::*;

const BLOCK: &str = "transformer_blocks.1";

/// A Qwen-Image LoRA's modules, with their ranks and alphas, and their names in vLLM-Omni.
const MODULES: [(&str, usize, Option<f32>, &str); 6] = [
    ("attn.to_q", 4, Some(2.0), "attn.to_q"),
    ("attn.add_k_proj", 4, Some(2.0), "attn.add_k_proj"),
    ("attn.to_out.0", 2, Some(6.0), "attn.to_out"),
    ("attn.to_add_out", 8, None, "attn.to_add_out"),
    ("img_mlp.net.0.proj", 4, Some(2.0), "img_mlp.net.0.proj"),
    ("txt_mod.1", 4, Some(1.0), "txt_mod.1"),
];

fn factors(index: usize) -> [Array; 2] {
    let rank = MODULES[index].1;
    [noise(&[rank, 6], index as u64), noise(&[5, rank], 100 + index as u64)]
}

/// `spell` gives a module's name in the file.
fn single_file(spell: impl Fn(String) -> String) -> Job {
    let mut tensors = vec![("lora_te1_text_model.alpha".to_owned(), noise(&[], 0))];
    for (index, (module, _, alpha, _)) in MODULES.into_iter().enumerate() {
        let name = spell(format!("{BLOCK}.{module}"));
        tensors.extend(
            ["down", "up"].map(|factor| format!("{name}.lora_{factor}.weight")).into_iter().zip(factors(index)),
        );
        tensors.extend(alpha.map(|alpha| (format!("{name}.alpha"), Array { shape: vec![], values: vec![alpha] })));
    }
    let job = job_with(&[]);
    write_floats(&job, "style.safetensors", tensors);
    job
}

/// The first `count` modules have their original updates, whether or not a reader applies the rank and alpha patterns.
fn assert_converted(job: &Job, folder: &str, count: usize) {
    let config = read_json(job, &format!("{folder}/adapter_config.json"));
    let tensors = floats(&job.path(&format!("{folder}/adapter_model.safetensors")));
    assert_eq!(tensors.len(), 2 * count);
    for (index, (_, rank, alpha, renamed)) in MODULES.into_iter().enumerate().take(count) {
        let name = format!("transformer.{BLOCK}.{renamed}");
        let [a, b] = ["A", "B"].map(|factor| &tensors[&format!("base_model.model.{name}.lora_{factor}.weight")]);
        let [common_rank, common_alpha] = ["r", "lora_alpha"].map(|key| config[key].as_f64().unwrap());
        let [module_rank, module_alpha] = [("rank_pattern", common_rank), ("alpha_pattern", common_alpha)]
            .map(|(key, common)| config[key][&name].as_f64().unwrap_or(common));
        assert_eq!([module_rank as usize, a.shape[0]], [rank; 2]);
        let [down, up] = factors(index);
        let expected = product(&up, &down, alpha.map_or(1.0, |alpha| f64::from(alpha) / rank as f64));
        for scale in [module_alpha / module_rank, common_alpha / common_rank] {
            assert_close(&name, &product(b, a, scale), &expected, 1e-6);
        }
        let mut targets = config["target_modules"].as_array().unwrap().iter();
        assert!(targets.any(|end| name.ends_with(&format!(".{}", end.as_str().unwrap()))), "{name}");
    }
}

#[test]
fn comfyui_and_kohya_files_become_what_vllm_omni_reads() {
    let spellings: [fn(String) -> String; 3] =
        [|name| name, |name| format!("diffusion_model.{name}"), |name| format!("lora_unet_{}", name.replace('.', "_"))];
    for spell in spellings {
        let job = single_file(spell);
        let [printed, _] = run(&job, "convert style.safetensors --out attention");
        assert_converted(&job, "attention", 4);
        let targets = &read_json(&job, "attention/adapter_config.json")["target_modules"];
        assert_eq!(*targets, json!(["add_k_proj", "to_add_out", "to_out", "to_q"]));
        let is_attention = |key: &String| key.contains("attn");
        for key in floats(&job.path("style.safetensors")).into_keys() {
            assert_eq!(printed.contains(&key), !is_attention(&key), "{key}: {printed}");
        }

        let report: Value = run(&job, "convert style.safetensors --out all --include-mlp --json")[0].parse().unwrap();
        assert_converted(&job, "all", 6);
        assert_eq!(report["left_out"], json!([{"key": "lora_te1_text_model.alpha", "reason": "not a LoRA factor"}]));
    }
}

#[test]
fn faulty_single_files_are_refused() {
    let cases = [
        ("attn.to_q.lora_up.weight", None, "lacks its other factor"),
        ("attn.to_q.lora_up.weight", Some(noise(&[5, 3], 0)), "not a LoRA pair"),
        ("attn.to_q.dora_scale", Some(noise(&[5], 0)), "DoRA"),
        ("attn.to_q.alpha", Some(noise(&[2], 0)), "not one finite number"),
        ("attn.to_q.lora_up.weight", Some(Array { shape: vec![5, 4], values: vec![f32::NAN; 20] }), "NaN"),
    ];
    for (key, tensor, phrase) in cases {
        let job = single_file(|name| name);
        let key = format!("{BLOCK}.{key}");
        edit_floats(&job, "style.safetensors", |tensors| {
            tensors.remove(&key);
            tensors.extend(tensor.map(|tensor| (key.clone(), tensor)));
        });
        refused(&job, "convert style.safetensors --out new", &["style.safetensors", "attn.to_q", phrase]);
    }
    let flux = single_file(|name| format!("lora_unet_double_{}", name.replace('.', "_")));
    refused(&flux, "convert style.safetensors --out new", &["lora_unet_double_", "not a module of a diffusers"]);
    let job = single_file(|name| name);
    refused(&job, "convert style.safetensors --out new --to mlx", &["--to peft"]);
    job.write("style.safetensors", &fs::read(job.path("style.safetensors")).unwrap()[..2000]);
    refused(&job, "convert style.safetensors --out new", &["cut short"]);
}

#[test]
fn mlx_adapters_become_peft_adapters_with_the_same_update() {
    for (layout, [a, b]) in [("A", ["A", "B"]), ("lora_a", ["lora_a", "lora_b"])] {
        let job = job_with(&[(&format!("export/gemma4/{layout}"), "mlx")]);
        let [printed, warnings] = run(&job, "convert mlx --out adapter");
        assert_mentions(&printed, &["audio_tower.layers.0.self_attn.post.input_max"]);
        assert_eq!(warnings.contains("--scale 16"), layout == "A", "{warnings}");
        let config = read_json(&job, "adapter/adapter_config.json");
        assert_eq!([&config["r"], &config["lora_alpha"]], [8, 16]);
        let ours = floats(&job.path(ADAPTER));
        let theirs = floats(&job.path("mlx/adapters.safetensors"));
        for (peft, mlx) in [("A", a), ("B", b)] {
            let ours =
                &ours[&format!("base_model.model.model.language_model.layers.3.mlp.down_proj.lora_{peft}.weight")];
            let Array { shape, values } = &theirs[&format!("language_model.model.layers.3.mlp.down_proj.{mlx}")];
            assert_eq!(ours.shape, [shape[1], shape[0]]);
            assert!(
                ours.values
                    .iter()
                    .enumerate()
                    .all(|(at, &value)| value == values[at % shape[0] * shape[1] + at / shape[0]])
            );
        }
    }
}

#[test]
fn a_round_trip_through_mlx_keeps_experts_ranks_and_scales() {
    let job = peft_case("qwen3-moe");
    run(&job, "convert adapter --out mlx");
    let stack = &floats(&job.path("mlx/adapters.safetensors"))["model.layers.1.mlp.switch_mlp.up_proj.lora_b"];
    assert_eq!(stack.shape, [3, 4, 3]);
    run(&job, "convert mlx --out back");
    for adapter in ["mlx", "back"] {
        run(&job, &format!("merge --model model --adapter {adapter} --out merged"));
        assert_merged_as_by_peft(&job, "qwen3-moe");
        fs::remove_dir_all(job.path("merged")).unwrap();
    }
}

#[test]
fn a_round_trip_keeps_each_familys_keys_and_values() {
    // The first is rank-stabilized, at rank 3.
    for (case, alpha) in [("qwen3-vl-thinking", 12.0 * 3f64.sqrt()), ("smolvlm-nf4", 12.0)] {
        let job = job_with(&[(&format!("cases/{case}/init"), "adapter")]);
        job.write("adapter/vlft.json", r#"{"format_version": 2}"#);
        run(&job, "convert adapter --out mlx --to mlx");
        run(&job, "convert mlx/adapters.safetensors --out back --to peft");
        assert_eq!(stored(&job.path("back")), stored(&job.path("adapter")));
        assert!((read_json(&job, "back/adapter_config.json")["lora_alpha"].as_f64().unwrap() - alpha).abs() < 1e-5);
        assert!(job.path("back/vlft.json").exists());
    }
    let job = job_with(&[("cases/qwen3-vl/init", "adapter")]);
    refused(&job, "convert adapter --out mlx", &["patch_embed.proj", "vlft merge"]);
    refused(&job, "convert adapter --out mlx --include-mlp", &["ComfyUI"]);
}
