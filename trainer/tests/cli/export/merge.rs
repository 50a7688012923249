use vlft_kernels::format::nf4;
use vlft_kernels::{Cpu, Elements, Matrix};
use vlft_weights::Catalog;

use super::*;

fn decoded(folder: &Path, name: &str) -> Vec<f32> {
    let weight = &Catalog::open(folder, None).unwrap().weights[name];
    let [count, rows, _] = weight.stack();
    let mut values = vec![0.0; weight.elements()];
    weight.decode_rows(0..count * rows, &mut values).unwrap();
    values
}

/// The names of the tensors whose bytes differ. Names, types and shapes must be the same.
fn changed(base: &Path, merged: &Path) -> Vec<String> {
    let [base, merged] = [base, merged].map(stored);
    let outline = |all: &BTreeMap<String, Stored>| {
        Vec::from_iter(all.iter().map(|(name, tensor)| (name.clone(), tensor.dtype, tensor.shape.clone())))
    };
    assert_eq!(outline(&base), outline(&merged));
    base.into_iter().filter(|(name, tensor)| merged[name] != *tensor).map(|(name, _)| name).collect()
}

fn assert_true_index(folder: &Path) {
    let index: Value = files::read_json(&folder.join("model.safetensors.index.json")).unwrap();
    let mut weight_map = BTreeMap::new();
    let mut size = 0;
    for shard in listing(folder).into_iter().filter(|name| name.ends_with(".safetensors")) {
        for (name, tensor) in stored(&folder.join(&shard)) {
            assert_eq!(weight_map.insert(name, shard.clone()), None);
            size += tensor.bytes.len();
        }
    }
    assert_eq!(index, json!({"metadata": {"total_size": size}, "weight_map": weight_map}));
}

/// Trains, merges, and checks that the merged model has the adapter's loss, within a tenth of the adapter's effect.
fn assert_keeps_the_loss(job: &Job, name: &str, model: &Path, flags: &str) {
    job.succeeds("train --set train.max_steps=6 --set train.learning_rate=0.005");
    let data = golden("data/train.jsonl");
    let loss = |words: &str| job.json(&format!("eval --data {} {words}", data.display()))["loss"].as_f64().unwrap();
    let base = loss("--base");
    let adapted = loss("--adapter out/adapter");
    run(job, &format!("merge --model {} --adapter out/adapter --out merged{flags}", model.display()));
    // The image size must come from the merged model's own files.
    let unset = "--set data.max_pixels= --set data.longest_edge=";
    let merged = loss(&format!("--base --set model.id=merged --set model.quantize=none {unset}"));
    assert!((merged - adapted).abs() < 0.1 * (base - adapted).abs(), "{name}: {merged}, for {adapted} from {base}");
}

#[test]
fn merges_equal_pefts_own() {
    for case in ["llama", "gpt2", "qwen3-moe"] {
        let job = peft_case(case);
        let report: Value = run(&job, &format!("{MERGE} --json"))[0].parse().unwrap();
        assert_merged_as_by_peft(&job, case);
        assert!((report["survived"].as_f64().unwrap() - 1.0).abs() < 1e-6 && report["noise"].as_f64().unwrap() < 1e-6);
    }
}

#[test]
fn each_familys_merged_model_has_the_adapters_loss() {
    for case in listing(&golden("cases")) {
        let model = match case.as_str() {
            "qwen3-vl-moe-nf4" => "qwen3-vl-moe-fp8",
            other => other.trim_end_matches("-nf4"),
        };
        let job = Job::case(&case);
        let folder = golden("models").join(model);
        let config: Value = files::read_json(&folder.join("config.json")).unwrap();
        let is_fp8 = config["quantization_config"]["quant_method"] == "fp8";
        assert_keeps_the_loss(&job, &case, &folder, if is_fp8 { " --format bf16" } else { "" });
        // Where the base's templates differ, only one is left.
        let names = |folder: &Path| listing(folder).join(" ").replace("template.json", "template.jinja");
        assert_eq!(names(&job.path("merged")), names(&folder) + " vlft.json");
        assert!(read_json(&job, "merged/config.json")["quantization_config"].is_null());
        if !is_fp8 && !case.ends_with("nf4") {
            assert_eq!(2 * changed(&folder, &job.path("merged")).len(), job.adapter().0.len(), "{case}");
        }
        if case == "qwen2.5-vl" {
            assert_true_index(&job.path("merged"));
        }
    }
}

#[test]
fn stored_values_are_used_on_request() {
    let job = Job::case("smolvlm-nf4").with_model_copy("smolvlm").trained();
    run(&job, "merge --model model --adapter out/adapter --out stored --base stored");
    assert_eq!(changed(&job.path("model"), &job.path("stored")).len(), 2 * 4);
    assert_mentions(&run(&job, "merge --model model --adapter out/adapter --out trained")[0], &["NF4"]);
    assert_eq!(changed(&job.path("model"), &job.path("trained")).len(), 2 * 7);
}

#[test]
fn the_image_size_reaches_every_kind_of_processor_file() {
    let cases = [
        ("qwen2.5-vl", "preprocessor_config.json", "/max_pixels"),
        ("qwen3-vl-moe-resaved", "processor_config.json", "/image_processor/size/longest_edge"),
    ];
    for (case, file, key) in cases {
        let job = job_with(&[(&format!("models/{case}"), "model"), (&format!("cases/{case}/init"), "adapter")]);
        let metadata = json!({"format_version": 1, "quantize": "none", "max_pixels": 2048, "held_out": ""});
        job.write("adapter/vlft.json", metadata.to_string());
        run(&job, MERGE);
        let mut expected = read_json(&job, &format!("model/{file}"));
        *expected.pointer_mut(key).unwrap() = 2048.into();
        assert_eq!(read_json(&job, &format!("merged/{file}")), expected);
    }
}

#[test]
fn fp8_is_rounded_as_by_pytorch_and_declared() {
    let job = peft_case("llama");
    run(&job, &format!("{MERGE} --format fp8"));
    let ours = stored(&job.path("merged"));
    for (name, theirs) in stored(&golden("export/peft/llama/fp8.safetensors")) {
        assert_eq!(ours[&name], theirs, "{name}");
    }
    assert_eq!(ours.values().filter(|tensor| tensor.dtype == Dtype::F8_E4M3).count(), 2 * 7);
    let config = &read_json(&job, "merged/config.json")["quantization_config"];
    assert_eq!([&config["quant_method"], &config["weight_block_size"]], [&json!("fp8"), &json!([16, 16])]);
    assert_eq!(
        [&config["ignored_layers"], &config["modules_to_not_convert"]],
        [&json!(["lm_head", "model.embed_tokens"]); 2]
    );
}

#[test]
fn fp8_experts_stay_fp8_in_the_published_orientation() {
    let job = job_with(&[("models/qwen3-vl-moe-fp8", "model"), ("cases/qwen3-vl-moe-fp8/init", "adapter")]);
    run(&job, MERGE);
    run(&job, "merge --model model --adapter adapter --out bf16 --format bf16");
    let names = changed(&job.path("model"), &job.path("merged"));
    assert_eq!(names.len(), 2 * 4 * 2, "{names:?}");
    assert_eq!(fs::read(job.path("merged/config.json")).unwrap(), fs::read(job.path("model/config.json")).unwrap());
    for name in names.iter().filter(|name| !name.ends_with("_scale_inv")) {
        let [coarse, fine] = ["merged", "bf16"].map(|folder| decoded(&job.path(folder), name));
        // Half a unit in the last place of FP8, with three mantissa bits, plus that of bf16, with seven.
        assert!(
            coarse.iter().zip(fine).all(|(a, b)| (a - b).abs() <= b.abs() * (1.0 / 16.0 + 1.0 / 256.0) + 1e-5),
            "{name}"
        );
    }
}

#[test]
fn gemma_4_is_fused_in_8_bits_and_nothing_else_changes() {
    for layout in ["A", "lora_a"] {
        let job = job_with(&[("export/gemma4/model", "model"), (&format!("export/gemma4/{layout}"), "adapter")]);
        run(&job, MERGE);
        let model = job.path("model");
        let merged = job.path("merged");
        let sums = floats(&job.path("adapter/sums.safetensors"));
        assert_eq!(changed(&model, &merged).len(), 3 * sums.len());
        assert_true_index(&merged);
        assert_eq!(read_json(&job, "merged/config.json"), read_json(&job, "model/config.json"));
        let bytes = fs::read(merged.join("model.safetensors")).unwrap();
        assert_eq!(SafeTensors::read_metadata(&bytes).unwrap().1.metadata().as_ref().unwrap()["format"], "mlx");
        run(&job, "merge --model model --adapter adapter --out bf16 --format bf16");
        let config = read_json(&job, "bf16/config.json");
        assert!(config["quantization"].is_null() && config["quantization_config"].is_null());
        assert_true_index(&job.path("bf16"));
        for (name, sum) in &sums {
            let largest = sum.values.iter().fold(0f32, |most, value| most.max(value.abs()));
            // Half a quantization step. A little over 255 steps span the range.
            assert_close(name, &decoded(&merged, name), &sum.values, largest / 250.0);
            assert_close(name, &decoded(&job.path("bf16"), name), &sum.values, largest / 256.0);
        }
    }
}

#[test]
fn an_update_that_rounding_swallows_is_reported() {
    let job = job_with(&[("models/smolvlm", "model"), ("cases/smolvlm/init", "adapter")]);
    let [printed, warnings] = run(&job, MERGE);
    assert_mentions(&printed, &["survived"]);
    assert_eq!(warnings, "");
    let [report, warnings] = run(&job, "merge --model model --adapter adapter --out faint --scale 0.001 --json");
    assert!(report.parse::<Value>().unwrap()["survived"].as_f64().unwrap() < 0.1, "{report}");
    assert_mentions(&warnings, &["warning", "little of the update survived", "unmerged"]);
}

/// The matrix takes more than one band, and blocks of NF4 and FP8 cross the ends of the bands.
#[test]
fn bands_leave_no_seams() {
    let job = job_with(&[]);
    let name = "model.layers.0.mlp.up_proj";
    let [rows, cols] = [1103, 1001];
    let weight = noise(&[rows, cols], 1);
    let a = noise(&[2, cols], 2);
    let b = noise(&[rows, 2], 3);
    job.write("model/config.json", "{}");
    write_floats(&job, "model/model.safetensors", [(format!("{name}.weight"), weight.clone())]);
    write_floats(
        &job,
        ADAPTER,
        [("A", &a), ("B", &b)]
            .map(|(factor, array)| (format!("base_model.model.{name}.lora_{factor}.weight"), array.clone())),
    );
    write_peft_config(&job, 2, 1.0);
    job.write("adapter/vlft.json", json!({"format_version": 1, "quantize": "nf4", "held_out": ""}).to_string());

    let mut scales = vec![0.0; (rows * cols).div_ceil(nf4::BLOCK)];
    let mut codes = vec![0; scales.len() * nf4::BLOCK_BYTES];
    Cpu::fastest().quantize_nf4(&weight.values, &mut codes, &mut scales);
    let rounded = Matrix::new(Elements::Nf4 { codes: &codes, scales: &scales }, rows, cols);
    let sum: Vec<_> =
        product(&b, &a, 0.5).iter().zip(0..).map(|(update, at)| rounded.get(at / cols, at % cols) + update).collect();
    run(&job, MERGE);
    assert_close(name, &decoded(&job.path("merged"), &format!("{name}.weight")), &sum, 1e-6);
    run(&job, "merge --model model --adapter adapter --out fp8 --format fp8");
    let coarse = decoded(&job.path("fp8"), &format!("{name}.weight"));
    assert!(coarse.iter().zip(sum).all(|(a, b)| (a - b).abs() <= b.abs() / 16.0 + 1e-5));
}

#[test]
fn the_exchanged_expert_factors_of_an_older_peft_are_recognised() {
    let job = peft_case("qwen3-moe");
    edit_floats(&job, ADAPTER, |tensors| {
        for key in
            Vec::from_iter(tensors.keys().filter(|key| key.contains("experts") && key.contains("lora_A")).cloned())
        {
            let other = key.replace("lora_A", "lora_B");
            let a = tensors[&key].clone();
            let b = tensors[&other].clone();
            let rows = a.shape[0];
            let inputs = a.shape[1];
            let outputs = b.shape[0];
            // Row `expert * rank + k` of A goes with column `k * 3 + expert` of B.
            let rank = rows / 3;
            let column = |row: usize| row % rank * 3 + row / rank;
            let new_a = (0..rows * outputs).map(|at| b.values[at % outputs * rows + column(at / outputs)]);
            let new_b =
                (0..inputs * rows).map(|at| a.values[(at % rows % 3 * rank + at % rows / 3) * inputs + at / rows]);
            tensors.insert(key, Array { shape: vec![rows, outputs], values: new_a.collect() });
            tensors.insert(other, Array { shape: vec![inputs, rows], values: new_b.collect() });
        }
    });
    run(&job, MERGE);
    assert_merged_as_by_peft(&job, "qwen3-moe");
}

/// PEFT under transformers 4 adapts each expert's own three matrices.
#[test]
fn adapters_for_single_experts_find_their_place_in_a_stack() {
    let job = job_with(&[("models/qwen3-vl-moe", "model")]);
    let module = "model.language_model.layers.1.mlp.experts";
    let [a, b] = [noise(&[2, 64], 1), noise(&[32, 2], 2)];
    let key = |factor| format!("base_model.model.{module}.2.up_proj.lora_{factor}.weight");
    write_floats(&job, ADAPTER, [(key("A"), a.clone()), (key("B"), b.clone())]);
    write_peft_config(&job, 2, 1.0);
    run(&job, MERGE);
    let name = format!("{module}.gate_up_proj");
    assert_eq!(changed(&job.path("model"), &job.path("merged")), [name.as_str()]);
    // [experts, inputs, gate and then up]
    let mut sum = decoded(&job.path("model"), &name);
    for (at, update) in product(&b, &a, 0.5).into_iter().enumerate() {
        sum[(2 * 64 + at % 64) * 64 + 32 + at / 64] += update;
    }
    assert_close(&name, &decoded(&job.path("merged"), &name), &sum, 1.0 / 256.0);
}
