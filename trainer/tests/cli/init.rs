//! `vlft init --data`: a config for the user's own labels.

use std::fs;

use image::RgbImage;
use serde_json::json;

use crate::harness::{Job, assert_mentions, golden, repository};

/// Standard output, and the config, in `new`.
fn init(job: &Job, data: &str, overrides: &[&str]) -> (String, toml::Table) {
    fs::remove_dir_all(job.path("new")).ok();
    let mut command = job.program();
    command.args(["init", "new", "--data", data]).args(overrides.iter().flat_map(|text| ["--set", text]));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{data}: {}", String::from_utf8_lossy(&output.stderr));
    (
        String::from_utf8(output.stdout).unwrap(),
        fs::read_to_string(job.path("new/invoice.toml")).unwrap().parse().unwrap(),
    )
}

/// A sheet with a column for each field, and scans of 600 x 1500.
fn with_sheet() -> Job {
    let job = Job::case("smolvlm");
    job.write(
        "labels/sheet.csv",
        "file_name,vendor,date,total\na.png,Alder,2024-10-30,12.40\nb.png,Birch,2024-11-02,7.05\n",
    );
    for (name, width) in [("a.png", 600), ("b.png", 601)] {
        RgbImage::new(width, 1500).save(job.path("labels").join(name)).unwrap();
    }
    job
}

#[test]
fn the_config_has_a_prompt_an_image_size_and_the_largest_model_that_fits() {
    let job = with_sheet();
    for (memory, model, family, key, size) in [
        ("1GiB", "SmolVLM-256M", "smolvlm", "longest_edge", 1536),
        ("4GiB", "SmolVLM-256M", "smolvlm", "longest_edge", 1536),
        ("16GiB", "Qwen3-VL-8B", "qwen3-vl", "max_pixels", 1 << 20),
        ("115GiB", "Qwen3.5-35B", "qwen3.5-moe", "max_pixels", 1 << 20),
    ] {
        let (shown, config) = init(&job, "labels/sheet.csv", &[&format!("train.memory_limit={memory}")]);
        assert_mentions(&shown, &["layout: CSV", "fields: vendor, date, total", "examples: 2, with 2 images", model]);
        assert_eq!(shown.contains("may not fit"), memory == "1GiB");
        assert_eq!(shown.contains("untuned"), model != "SmolVLM-256M");
        assert_mentions(config["model"]["id"].as_str().unwrap(), &[model]);
        assert_eq!(config["data"][key].as_integer(), Some(size));
        let prompt = "Read this document. Answer in JSON, with vendor, date and total.";
        assert_eq!(config["data"]["prompt"].as_str(), Some(prompt));

        // All its keys are valid, and its path leads to the data from anywhere.
        let tiny = golden(&format!("models/{family}"));
        let overrides = [&format!("model.id={}", tiny.display()), &format!("data.{key}=64"), "data.validation_split=0"];
        let report = Job::with_config(job.path("new/invoice.toml")).set(&overrides).json("check");
        assert_eq!(report["train_examples"], 2);
    }
}

#[test]
fn a_named_model_needs_its_device_only_for_large_scans() {
    let job = with_sheet();
    let model = "model.id=Qwen/Qwen3-VL-2B-Instruct";
    let (_, config) = init(&job, "labels/sheet.csv", &[model, "model.device=cuda:99"]);
    assert_eq!(config["data"]["max_pixels"].as_integer(), Some(1 << 20));

    RgbImage::new(1654, 2339).save(job.path("labels/b.png")).unwrap();
    let (shown, config) = init(&job, "labels/sheet.csv", &[model, "model.device=cpu"]);
    assert_mentions(&shown, &["max_pixels = 2097152, which shrinks 1 of"]);
    assert!(config["data"].get("max_length").is_none());
}

#[test]
fn every_layout_gives_a_config_that_check_accepts() {
    let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl");
    for case in ["workbook", "label-file-per-image", "label-studio-export", "arrow-folder", "turn-pairs"] {
        let folder = repository("tests/cases").join(case);
        let theirs: toml::Table = fs::read_to_string(folder.join("case.toml")).unwrap().parse().unwrap();
        let data = folder.join(theirs["data"]["train"].as_str().unwrap());
        let (shown, config) = init(&job, data.to_str().unwrap(), &["model.id=model", "data.validation_split=0"]);
        assert_eq!(config["data"].get("prompt").is_none(), case == "turn-pairs", "{case}");
        let report = Job::with_config(job.path("new/invoice.toml")).json("check");
        assert_mentions(
            &shown,
            &[report["layout"].as_str().unwrap(), &format!("examples: {},", report["train_examples"])],
        );
    }
}

#[test]
fn records_keep_their_own_questions() {
    let job =
        Job::case("qwen3-vl").with_records(&[json!({"image_path": "0.png", "question": "Who?", "text": "Alder"})]);
    let (shown, config) = init(&job, "data/train.jsonl", &[]);
    assert!(config["data"].get("prompt").is_none() && shown.contains("each record has its own"), "{shown}");
}

#[test]
fn views_vote_where_there_are_images_and_no_coordinates_unless_the_user_says_otherwise() {
    let plain = json!({"image_path": "0.png", "text": "Alder"});
    let located = json!({"image_path": "0.png", "text": r#"{"x": 10, "y": 20}"#});
    let text = json!({"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Alder"}]});
    for (record, setting, views) in [
        (&plain, "model.id=Qwen/Qwen3-VL-2B-Instruct", Some(3)),
        (&plain, "model.id=a/b", Some(3)),
        (&plain, "generate.views=1", Some(1)),
        (&located, "model.id=a/b", None),
        (&text, "model.id=a/b", None),
    ] {
        let job = Job::case("qwen3-vl").with_records(std::slice::from_ref(record));
        let (shown, config) = init(&job, "data/train.jsonl", &[setting]);
        assert_eq!(config.get("generate").and_then(|keys| keys["views"].as_integer()), views, "{record}, {setting}");
        assert_eq!(shown.contains("views: 3 of each page"), views == Some(3), "{shown}");
    }
}

#[test]
fn nothing_is_written_over_a_config_or_for_data_that_cannot_be_used() {
    let job = with_sheet();
    let refusal = |words| {
        let output = job.runs(words);
        assert_eq!(output.status.code(), Some(1), "{words}");
        String::from_utf8(output.stderr).unwrap()
    };
    job.write("labels/latin.csv", b"file_name,vendor,total\na.png,M\xfcller,1\n");
    assert_mentions(&refusal("init new --data labels/latin.csv"), &["latin.csv:2", "data.encoding", "--set"]);
    assert_mentions(&refusal("init new --data none.csv"), &["none.csv"]);
    assert!(!job.path("new").exists());

    assert!(job.runs("init labels --data labels/latin.csv --set data.encoding=windows-1252").status.success());
    let written = fs::read_to_string(job.path("labels/invoice.toml")).unwrap();
    assert_mentions(&written, &["train = \"latin.csv\"", "encoding = \"windows-1252\""]);
    assert_mentions(&refusal("init labels --data labels/sheet.csv"), &["invoice.toml exists"]);
    assert_eq!(fs::read_to_string(job.path("labels/invoice.toml")).unwrap(), written);
}
