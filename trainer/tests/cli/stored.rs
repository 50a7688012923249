//! The keys of the files that a run stores. They come from Rust field names, so a rename would change the files.
//!
//! Users have these files on their disks: a key may be added, with a default for older files, but not renamed.

use serde_json::Value;
use vlft_weights::TensorFile;

use crate::harness::Job;

/// JSON pointers to the objects of a file, each with its keys in order.
type Keys = [(&'static str, &'static str)];

const STATE: &Keys = &[
    ("", "format_version blake3 step config execution ranks identity history compared_from seal"),
    ("/blake3", "adapter_config.json adapter_model.safetensors metrics.jsonl optimizer.safetensors vlft.json"),
    ("/config", "model data lora train generate"),
    ("/config/model", "id revision quantize dtype device stream_experts"),
    (
        "/config/data",
        "train validation validation_split split_seed prompt thinking image_root image_column prompt_column \
         answer_column messages_column encoding allow_remote_images skip_bad_records max_length max_pixels \
         longest_edge max_image_tokens shuffle augment trim_margins",
    ),
    ("/config/lora", "rank alpha rslora dropout targets vision_targets init_from"),
    (
        "/config/train",
        "output_dir epochs max_steps batch_size gradient_accumulation learning_rate schedule warmup_steps weight_decay \
         max_grad_norm seed memory_limit parallel packing recompute cache_features feature_cache save_every eval_every \
         keep_checkpoints generate generate_examples select patience",
    ),
    ("/config/generate", "max_new_tokens batch_size temperature top_k top_p seed schema views"),
    ("/execution", "batch_tokens recomputed_layers"),
    ("/identity", "model targets train validation"),
    ("/history", "split inherited is_incomplete ancestors branch chat_template started"),
];

const METADATA: &Keys = &[
    (
        "",
        "format_version quantize base max_pixels longest_edge held_out has_coordinates revision branch dtype \
         fingerprint base_config prompt system data_prompt thinking chat_template has_other_template opens_reasoning \
         stop_tokens ancestors split held_out_examples trained_on has_incomplete_history max_length max_new_tokens \
         has_image_root longest_answer answer_schema follows_answer_schema spaces_answer schema calibration",
    ),
    ("/calibration", "fields answers"),
    ("/base", "formats for_mlx"),
    ("/base_config", "model_type quantization_config"),
];

const EVENTS: &Keys = &[
    ("/start", "event parameters trainable_parameters device"),
    ("/step", "event step loss grad_norm learning_rate tokens supervised_tokens seconds flops example_losses"),
    ("/eval", "event step loss scores"),
    (
        "/eval/scores",
        "answers valid_json field_accuracy field_precision fields exact_match character_error_rate cut_off \
         field_accuracy_interval estimates field_estimates",
    ),
    ("/end", "event adapter_step peak_memory_bytes"),
];

#[track_caller]
fn assert_keys(file: &Value, expected: &Keys) {
    for (pointer, keys) in expected {
        let object = file.pointer(pointer).and_then(Value::as_object).unwrap_or_else(|| panic!("no {pointer}"));
        assert_eq!(Vec::from_iter(object.keys().cloned()).join(" "), *keys, "{pointer}");
    }
}

#[test]
fn the_stored_files_keep_their_keys() {
    let record = |image| serde_json::json!({"image": image, "system": "Be brief.", "text": "Alder"});
    let settings = ["model.device=cpu", "data.validation_split=0.5", "generate.max_new_tokens=2"];
    let job = Job::case("qwen3-vl-moe").with_records(&["0.png", "1.png"].map(record)).set(&settings).trained();

    let state = job.read_json("out/checkpoints/step-3/state.json");
    assert_keys(&state, STATE);
    assert!(state["format_version"] == 2 && state["history"]["split"] == "by_content");
    assert_keys(&job.read_json("out/adapter/vlft.json"), METADATA);
    assert_keys(
        &Value::from_iter(["start", "step", "eval", "end"].map(|kind| (kind, job.events(kind).remove(0)))),
        EVENTS,
    );
    assert_keys(
        &job.read_json("out/predictions/step-3.jsonl"),
        &[("", "place images document expected generated tokens cut_off")],
    );

    let optimizer = TensorFile::read(&job.path("out/checkpoints/step-3/optimizer.safetensors")).unwrap();
    for suffix in ["a.exp_avg", "a.exp_avg_sq", "a.step", "b.exp_avg", "b.exp_avg_sq", "b.step"] {
        let name = format!("model.language_model.layers.0.self_attn.q_proj.{suffix}");
        assert!(optimizer.0.contains_key(&name), "{name} is not among {:?}", optimizer.0.keys());
    }
}
