//! What is particular to Gemma 4, beside its goldens.

use serde_json::{Value, json};
use vlft_weights::TensorFile;

use crate::harness::{Job, assert_mentions};

const LAYERS: &str = "base_model.model.model.language_model.layers";

fn one_step(case: &str, settings: &[&str]) -> Job {
    Job::fresh(case).set(&["train.max_steps=1"]).set(settings)
}

#[test]
fn only_the_matrices_that_run_get_an_adapter() {
    let adapted = |case, name: &str| {
        let keys = one_step(case, &["lora.targets=", "lora.vision_targets=[]"]).trained().adapter().0;
        Vec::from_iter(
            (0..7).filter(|layer| keys.contains_key(&format!("{LAYERS}.{layer}.self_attn.{name}.lora_A.weight"))),
        )
    };
    assert_eq!(adapted("gemma4-e", "k_proj"), [0, 1, 2, 3]);
    assert_eq!(adapted("gemma4", "v_proj"), [0, 2]);
}

#[test]
fn factors_for_the_keys_of_a_layer_that_shares_are_left_out_with_a_warning() {
    let job = Job::with_adapter("gemma4-e");
    let answer = job.json("generate --adapter init data/0.png")["logprobs"].take();
    let path = job.path("init/adapter_model.safetensors");
    let mut file = TensorFile::read(&path).unwrap();
    for factor in ["lora_A", "lora_B"] {
        let key = |layer| format!("{LAYERS}.{layer}.self_attn.k_proj.{factor}.weight");
        file.0.insert(key(6), file.0[&key(3)].clone());
    }
    file.write(&path).unwrap();
    let [output, messages] = job.succeeds("generate --adapter init data/0.png --json");
    assert_mentions(&messages, &["never runs", "layers.6.self_attn.k_proj"]);
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["logprobs"], answer);
}

/// PEFT fails on a name that also matches the wrapper of a tower's layer.
#[test]
fn the_adapters_config_lists_full_names_and_a_wrapped_layer_has_two() {
    let [short, long] = ["q_proj", "q_proj.linear"].map(|name| {
        one_step("gemma4", &["lora.targets=['o_proj']", &format!("lora.vision_targets=['{name}']")]).trained()
    });
    assert!(short.adapter_bytes() == long.adapter_bytes());
    let names = short.read_json("out/adapter/adapter_config.json")["target_modules"].take();
    assert_eq!(names.as_array().unwrap().len(), 4 + 2);
    assert_eq!(names[5], "model.vision_tower.encoder.layers.1.self_attn.q_proj.linear");
}

#[test]
fn servers_get_the_budget_of_tokens_that_max_pixels_stands_for() {
    // A token is 6 x 6 pixels.
    let job = one_step("gemma4", &["data.max_pixels=10079"]).with_model_copy("gemma4");
    assert_mentions(&job.succeeds("train")[0], &[r#"--mm-processor-kwargs '{"max_soft_tokens":140}'"#]);
    assert_mentions(
        &std::fs::read_to_string(job.path("out/adapter/README.md")).unwrap(),
        &[r#""max_soft_tokens": 140"#],
    );
    assert!(job.runs("merge --model model --adapter out/adapter --out merged").status.success());
    let images = job.read_json("merged/processor_config.json")["image_processor"].take();
    assert_eq!([&images["max_soft_tokens"], &images["max_pixels"]], [&json!(140), &Value::Null]);
    assert_eq!(job.read_json("merged/config.json")["vision_config"]["default_output_length"], 140);
}

#[test]
fn the_layers_that_share_keys_skip_the_prompt() {
    let flops = |prompt_words: usize, answer_words: usize| {
        let [prompt, answer] = [prompt_words, answer_words].map(|count| " the".repeat(count));
        let messages = json!([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]);
        let job = one_step("gemma4-e", &["lora.vision_targets=[]"]).with_records(&[json!({"messages": messages})]);
        job.trained().events("step")[0]["flops"].as_f64().unwrap()
    };
    // Three layers of seven run on a prompt. If only the last one skipped it, this share would be above 0.7.
    let share = flops(400, 2) / flops(2, 400);
    assert!(share < 0.45, "{share}");
}

fn answering(answer: Value) -> [Value; 1] {
    [json!({"messages": [{"role": "user", "content": "Total?"}, answer]})]
}

fn memorizing(job: Job) -> Job {
    job.set(&["lora.vision_targets=[]", "train.max_steps=80", "train.learning_rate=1e-2", "lora.rank=8"])
}

#[test]
fn reasoning_needs_thinking_and_has_the_same_tokens_in_either_form() {
    let apart = answering(json!({"role": "assistant", "reasoning_content": "So.", "content": "12"}));
    let tagged = answering(json!({"role": "assistant", "content": "<think>\nSo.\n</think>\n\n12"}));
    for case in ["gemma4", "gemma4-e"] {
        one_step(case, &[]).with_records(&apart).fails("check", &["no room for reasoning", "data.thinking = true"]);
        for records in [&apart, &tagged] {
            let shown = one_step(case, &["data.thinking=true"]).with_records(records).succeeds("check --show 1");
            assert_mentions(&shown[0], &["model\n⟦<|channel>thought\nSo.\n<channel|>12<turn|>⟧"]);
        }
    }
}

#[test]
fn reasoning_stays_apart_from_the_answer_also_under_a_schema_and_in_other_servers() {
    let records = answering(json!({"role": "assistant", "reasoning_content": "So.", "content": "[12]"}));
    let job = memorizing(Job::fresh("gemma4").with_records(&records)).set(&["data.thinking=true"]);
    assert_mentions(&job.succeeds("train")[0], &["--reasoning-parser gemma4"]);
    assert_mentions(&std::fs::read_to_string(job.path("out/adapter/README.md")).unwrap(), &["tokens.index(411)"]);
    for schema in ["", " --set generate.schema=auto"] {
        let answer = job.json(&format!("generate --adapter out/adapter --prompt Total?{schema}"));
        assert_eq!([&answer["reasoning"], &answer["text"]], ["So.", "[12]"]);
    }
}

#[test]
fn an_answer_that_ends_within_a_character_keeps_the_characters_before_it() {
    let records = answering(json!({"role": "assistant", "content": "发票"}));
    let job = memorizing(Job::fresh("gemma4").with_records(&records)).trained();
    // The vocabulary lacks both characters, so each is three byte tokens.
    for (tokens, text) in [(3, "发"), (4, "发\u{fffd}"), (5, "发\u{fffd}"), (9, "发票")] {
        let words = format!("generate --adapter out/adapter --prompt Total? --set generate.max_new_tokens={tokens}");
        assert_eq!(job.json(&words)["text"], text);
    }
}

#[test]
fn settings_that_would_be_computed_wrongly_are_refused() {
    for (key, value, phrase) in [
        ("use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("num_kv_shared_layers", json!(6), "layer 1 shares keys, but no layer of its type has any"),
        ("per_layer_config", json!({"1": {"sliding_window": 3}}), "sliding_window"),
        ("rope_parameters", json!({"sliding_attention": {"rope_type": "yarn", "rope_theta": 1.0}}), "yarn"),
        ("layer_types", json!(["full_attention"]), "each of the 7 layers"),
        ("rope_parameters", json!({"sliding_attention": {"rope_type": "default", "rope_theta": 0}}), "rope_theta"),
        ("rms_norm_eps", json!(-1), "rms_norm_eps must not be negative"),
        ("hidden_activation", json!("relu"), "hidden_activation is"),
        ("sliding_window", json!(0), "sliding_window must be at least 1"),
    ] {
        let job = Job::fresh("gemma4-e").with_model_copy("gemma4-e");
        job.edit_json("model/config.json", |config| config["text_config"][key] = value);
        job.fails("check", &["config.json", phrase]);
    }
}

#[test]
fn audio_and_video_are_refused_by_name() {
    for kind in ["audio", "video"] {
        let question =
            json!({"role": "user", "content": [{"type": kind, kind: "clip"}, {"type": "text", "text": "?"}]});
        let record = json!({"messages": [question, {"role": "assistant", "content": "!"}]});
        Job::fresh("gemma4-e")
            .with_records(&[record])
            .fails("check", &["train.jsonl:1", &format!("does not train on {kind}")]);
    }
}
