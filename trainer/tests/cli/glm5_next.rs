//! What is particular to GLM-5.3-Flash, beside its goldens.

use serde_json::json;
use vlft_data::image::RgbImage;
use vlft_weights::Catalog;

use crate::harness::{Job, assert_mentions};

fn one_step(case: &str) -> Job {
    Job::fresh(case).set(&["train.max_steps=1"])
}

#[test]
fn an_answer_closes_its_reasoning_and_stops_at_the_users_next_turn() {
    let turns = [("user", "Total?"), ("assistant", "12"), ("user", "Tax?"), ("assistant", "<think>So.</think>2")];
    let record = json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))});
    let job = one_step("glm5-next").with_model_copy("glm5-next").with_records(&[record]);
    let sequence = "<think>⟦</think>12<|user|>⟧Tax?<|assistant|><think>⟦So.</think>2<|user|>⟧";
    assert_mentions(&job.succeeds("check --show 1")[0], &[sequence]);
    // config.json lists the stop tokens too.
    std::fs::remove_file(job.path("model/generation_config.json")).unwrap();
    assert_mentions(&job.succeeds("check --show 1")[0], &[sequence]);
}

#[test]
fn the_images_placeholder_stays_text_though_it_is_no_special_token() {
    let record = json!({"image_path": "0.png", "text": "a <|image|> b"});
    let job = one_step("glm5-next").with_records(&[record]);
    assert_mentions(&job.succeeds("check --show 1")[0], &["⟦</think>a <|image|> b<|user|>⟧"]);
}

#[test]
fn a_photo_takes_few_tokens_by_default_and_servers_are_told() {
    let job = one_step("glm5-next").with_model_copy("glm5-next");
    let job = job.with_records(&[json!({"image_path": "photo.png", "text": "12"})]).set(&["data.max_length=10000"]);
    job.edit_json("model/processor_config.json", |file| file["image_processor"]["max_image_tokens"] = json!(8000));
    // A token is 8 x 8 pixels. transformers gives this image 46 x 34 tokens under a limit of 1,600.
    RgbImage::new(864, 1152).save(job.path("data/photo.png")).unwrap();
    assert_mentions(&job.succeeds("check --show 1")[0], &["<|image|>×1564"]);

    let job = job.set(&["data.max_pixels=1300", "lora.targets=['q_proj']"]);
    assert_mentions(&job.succeeds("train")[0], &[r#"--mm-processor-kwargs '{"max_image_tokens":20}'"#]);
    assert!(job.runs("merge --model model --adapter out/adapter --out merged").status.success());
    assert_eq!(job.read_json("merged/processor_config.json")["image_processor"]["max_image_tokens"], 20);
}

#[test]
fn a_stale_fp8_config_changes_no_bit() {
    let [sound, stale] = [(); 2].map(|()| Job::case("glm5-all-experts").with_model_copy("glm5-all-experts"));
    let settings = json!({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]});
    stale.edit_json("model/config.json", |config| config["quantization_config"] = settings);
    assert_mentions(&stale.succeeds("train")[1], &["no tensor is quantized"]);
    assert!(stale.adapter_bytes() == sound.trained().adapter_bytes());
}

#[test]
fn a_merge_keeps_the_draft_layer_as_it_is() {
    let job = Job::case("glm5-next-nf4").with_model_copy("glm5-next").trained();
    assert!(job.runs("merge --model model --adapter out/adapter --out merged").status.success());
    let [before, after] = ["model", "merged"].map(|folder| {
        let catalog = Catalog::survey(&job.path(folder));
        let drafts = catalog.tensors().filter(|tensor| tensor.name.contains(".layers.4."));
        Vec::from_iter(drafts.map(|tensor| (tensor.name.clone(), tensor.bytes().to_vec())))
    });
    assert!(!before.is_empty() && before == after);
}

#[test]
fn the_recipe_fits_two_sparks_and_one_streams_its_experts() {
    let job = Job::fresh("glm5-next");
    // The other keys' defaults are the published values.
    let config = json!({
        "model_type": "glm5_next", "image_token_id": 154_854,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "text_config": {"index_kpool": 4}, "vision_config": {"out_hidden_size": 4096},
    });
    job.write("large/config.json", config.to_string());
    let recipe = concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/invoice-glm-5.3-flash.toml");
    let settings = "--ranks 2 --set model.id=large --set train.memory_limit=115GiB".split(' ');
    let output = job.program().args(["check", recipe]).args(settings).output().unwrap();
    let [ranks, rest] = std::str::from_utf8(&output.stdout).unwrap().split("one machine alone").collect::<Vec<_>>()[..]
    else {
        panic!("{output:?}")
    };
    assert!(ranks.contains("of 313,946,329,086") && !ranks.contains("streamed"), "{ranks}");
    assert_mentions(rest, &["weights as stored, experts streamed", "it fits: rank"]);
}

#[test]
fn the_indexer_has_no_gradient_and_is_no_target() {
    one_step("glm5-next")
        .set(&["lora.targets=['wq_b']"])
        .fails("check", &["matches nothing", "q_proj, up_proj, v_proj\n"]);
    let keys = one_step("glm5-next").set(&["lora.targets='all-linear'"]).trained().adapter().0;
    let has = |part| keys.keys().any(|key| key.contains(part));
    assert!(has("self_attn.forget_gate.f_a_proj") && has("shared_experts") && !has("indexer"));
}

#[test]
fn settings_that_would_be_computed_wrongly_are_refused() {
    for (key, value, phrase) in [
        ("hc_mult", json!(2), "hc_mult is 2"),
        ("n_group", json!(2), "n_group is 2"),
        ("v_head_dim", json!(8), "v_head_dim must equal"),
        ("indexer_types", json!(["full", "full", "shared", "full"]), "share an indexer"),
        ("index_topk", json!(25), "index_kpool must divide"),
        ("hc_sinkhorn_iters", json!(0), "hc_sinkhorn_iters must be"),
        ("layer_types", json!(["linear_attention"]), "all 4 layers"),
        ("linear_attn_config", json!({"gate_lower_bound": -20}), "gate_lower_bound is -20"),
    ] {
        let job = Job::fresh("glm5-next").with_model_copy("glm5-next");
        job.edit_json("model/config.json", |config| config["text_config"][key] = value);
        job.fails("check", &["config.json", phrase]);
    }
}
