//! `inspect`, `--repair` and `merge` lose no tensor, and give no verdict that they have not checked.

use std::os::unix::fs::symlink;

use super::*;

const SINGLE: &str = "model.safetensors";
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\n";

/// A dense model in `model`, and an adapter that fits it in `adapter`.
fn dense() -> Job {
    let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl");
    job.copy_in("cases/qwen3-vl/init", "adapter");
    job
}

fn make_family_unknown(job: &Job) {
    job.edit_json("model/config.json", |config| config["model_type"] = json!("glm4v_moe"));
}

fn write_index(job: &Job, shards: &[&str]) {
    let weight_map = shards.iter().flat_map(|&shard| read(job, shard).into_keys().map(move |name| (name, shard)));
    job.write(INDEX, json!({"weight_map": BTreeMap::from_iter(weight_map)}).to_string());
}

/// Merges into `merged`. Returns whether that succeeded, and standard error.
fn merge(job: &Job) -> (bool, String) {
    let output = job.program().args("merge --model model --adapter adapter --out merged".split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn assert_not_merged(job: &Job, phrases: &[&str]) {
    let (is_done, errors) = merge(job);
    assert!(!is_done && !job.path("merged").exists());
    assert_mentions(&errors, phrases);
}

#[test]
fn an_index_may_name_the_single_file_among_others() {
    let job = dense();
    let extra = "model_extra_tensors.safetensors";
    let (tower, rest): (Tensors, Tensors) =
        read(&job, SINGLE).into_iter().partition(|tensor| tensor.0.contains("visual"));
    write(&job, SINGLE, &rest);
    write(&job, extra, &tower);
    write_index(&job, &[SINGLE, extra]);
    assert_eq!(report(&job, &["model"])["faults"], json!([]));
    assert_loss(&job, "model", DENSE);
    make_family_unknown(&job);
    assert!(merge(&job).0);
    assert!(read(&job, &format!("../merged/{extra}")).keys().eq(tower.keys()));
}

#[test]
fn a_tensor_that_only_the_index_has_is_lost() {
    let job = dense();
    write_index(&job, &[SINGLE]);
    edit(&job, SINGLE, |tensors| tensors.retain(|name, _| !name.ends_with("layers.0.input_layernorm.weight")));
    assert_not_merged(&job, &["do not match its config.json", "layers.0.input_layernorm"]);
    make_family_unknown(&job);
    assert_fault(&job, "lost tensor", &[INDEX, "layers.0.input_layernorm"]);
    assert!(run(&job, &["model", "--repair", "repaired"]).0 == 1 && !job.path("repaired").exists());
    assert_not_merged(&job, &["in no shard"]);

    // A converter may copy the index of its source, which lists other files and other names.
    job.write(INDEX, json!({"weight_map": {"model.norm.weight": SHARDS[0]}}).to_string());
    assert_fault(&job, "stale index", &[INDEX]);
}

#[test]
fn a_merge_and_an_adapters_report_check_the_model_against_its_config() {
    let job = dense();
    edit(&job, SINGLE, |tensors| tensors.retain(|name, _| !name.ends_with("layers.0.input_layernorm.weight")));
    assert_not_merged(&job, &["missing", "layers.0.input_layernorm"]);
    let found = report(&job, &["adapter", "--model", "model"]);
    assert!(found["faults"][0]["kind"] == "mismatch" && found["faults"][1].is_null(), "{found}");
    assert!(found["fits_model"].is_null() && found["why_not_checked"].is_string(), "{found}");
}

#[test]
fn without_weights_a_fit_follows_from_the_config_or_is_unknown() {
    let job = Job::case("qwen3-vl-moe").with_model_copy("qwen3-vl-moe");
    files(&job)
        .keys()
        .filter(|path| path.to_string_lossy().contains(".safetensors"))
        .for_each(|path| fs::remove_file(path).unwrap());
    job.copy_in("cases/qwen3-vl-moe/init", "adapter");
    job.copy_in("cases/qwen3-vl/init", "other");
    assert!(job.program().args(["convert", "adapter", "--out", "mlx"]).output().unwrap().status.success());
    let fits = |adapter| report(&job, &[adapter, "--model", "model"])["fits_model"].clone();
    assert_eq!(["adapter", "adapter/adapter_config.json", "mlx", "other"].map(fits), [true, true, true, false]);
    make_family_unknown(&job);
    let (status, printed, _) = run(&job, &["adapter", "--model", "model"]);
    assert!(status == 0 && printed.contains("unknown, as its weights are not here"), "{printed}");
}

#[test]
fn shards_may_be_numbered_from_zero() {
    for total in [1, 2] {
        let job = sharded();
        fs::remove_file(job.path(INDEX)).unwrap();
        for (at, shard) in SHARDS.iter().enumerate() {
            let new = format!("model/model-0000{at}-of-0000{total}.safetensors");
            fs::rename(job.path("model").join(shard), job.path(&new)).unwrap();
        }
        assert_fault(&job, "missing index", &[INDEX]);
        repair(&job);
        assert_eq!(report(&job, &["repaired"])["shards"], 2);
    }
}

#[test]
fn what_training_cannot_read_is_a_fault() {
    let job = dense();
    job.edit_json("model/config.json", |config| config["text_config"]["hidden_size"] = json!("wide"));
    assert_beyond_repair(&job, "unusable config", &["config.json", "hidden_size"]);
    for name in ["model/tokenizer.json", "model/tokenizer_config.json"] {
        let job = dense();
        job.write(name, POINTER);
        assert_beyond_repair(&job, "broken file", &[name, "git lfs pull"]);
        job.write(name, "{");
        assert_fault(&job, "broken file", &[name, "not JSON"]);
    }
    let job = dense();
    make_family_unknown(&job);
    write(&job, SINGLE, &Tensors::new());
    assert_fault(&job, "broken shard", &[SINGLE, "no tensors"]);
}

#[test]
fn an_unknown_quantization_over_plain_tensors_is_false() {
    for settings in [json!({"quant_method": "hqq"}), json!({"quant_method": "bitsandbytes", "load_in_8bit": true})] {
        let job = dense();
        job.edit_json("model/config.json", |config| config["quantization_config"] = settings.clone());
        assert_fault(&job, "false quantization_config", &[settings["quant_method"].as_str().unwrap()]);
        repair(&job);
        edit(&job, SINGLE, |tensors| drop(tensors.insert("codes".into(), (Dtype::I32, vec![1], vec![0; 4]))));
        assert_fault(&job, "unknown format", &["config.json"]);
    }
}

#[test]
fn a_repair_stays_out_of_the_original_and_keeps_its_linked_folders() {
    let job = sharded();
    fs::remove_file(job.path(INDEX)).unwrap();
    symlink("model", job.path("link")).unwrap();
    for inside in ["nowhere/../model/inner", "nowhere/../link/inner"] {
        assert_mentions(&run(&job, &["model", "--repair", inside]).2, &["inside the checkpoint"]);
    }
    job.write("templates/tools.jinja", "text");
    symlink("../templates", job.path("model/additional_chat_templates")).unwrap();
    job.write("repaired/.vlft-partial/old", "half");
    let (status, _, errors) = run(&job, &["model", "--repair", "model/nowhere/../../repaired"]);
    assert!(status == 0 && !job.path("model/nowhere").exists() && !job.path("model/inner").exists(), "{errors}");
    assert_eq!(fs::read(job.path("repaired/additional_chat_templates/tools.jinja")).unwrap(), b"text");
}
