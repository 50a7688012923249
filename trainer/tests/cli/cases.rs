//! The small data sets in tests/cases, each in a layout that people keep.

use serde_json::json;

use crate::harness::{Job, assert_mentions, golden, repository};

fn case(name: &str, model: &str) -> Job {
    let job = Job::with_config(repository("tests/cases").join(name).join("case.toml"));
    job.set(&[&format!("model.id={}", golden("models").join(model).display())])
}

/// Requires the tokens and the loss of the case's twin, and no warning. Returns what `check` printed and logged.
#[track_caller]
fn assert_is_as_twin(name: &str) -> [String; 2] {
    let clean = format!("data.train={}", repository("tests/cases").join(name).join("clean.jsonl").display());
    let [ours, twin] = [&[][..], &[clean.as_str()]].map(|overrides| {
        let job = case(name, "qwen3-vl").set(overrides).set(&["train.max_steps=1"]).trained();
        let report = job.json("check --show 9");
        let texts = Vec::from_iter(report["shown"].as_array().unwrap().iter().map(|shown| &shown["text"]));
        json!([texts, report["examples"], job.events("step")[0]["loss"].as_f64().unwrap()])
    });
    assert_eq!(ours, twin, "{name}");
    let printed = case(name, "qwen3-vl").succeeds("check");
    assert!(!printed[1].contains("warning"), "{name}: {}", printed[1]);
    printed
}

#[test]
fn other_trainers_records_give_their_twins_loss() {
    let names = "path-in-vision-tags parts-as-json-text gt-parse query-history system-prompt-column \
                 marker-in-text-part other-image-marker turn-pairs answer-in-list image-source-part \
                 records-on-one-line";
    names.split(' ').for_each(|name| _ = assert_is_as_twin(name));
}

#[test]
fn peoples_own_layouts_give_their_twins_loss_and_are_named() {
    for (name, layout) in [
        ("workbook", "a workbook, with an answer column"),
        ("column-per-field", "CSV, with a column for each field"),
        ("label-file-per-image", "a label file for each image"),
        ("label-studio-export", "JSON, with Label Studio's tasks"),
        ("arrow-folder", "Arrow, with an answer column"),
        ("folder-other-name", "JSON, with an answer column"),
    ] {
        let [printed, notices] = assert_is_as_twin(name);
        assert_mentions(&printed, &[&format!("layout: {layout}\nfields: shop, total\n")]);
        assert_eq!(notices.contains("are the answer's fields: shop, total;"), name == "column-per-field", "{notices}");
    }
}

#[test]
fn images_elsewhere_give_their_twins_loss_and_the_rule_is_named() {
    for (name, rule) in [
        ("images-folder", "start at images/"),
        ("path-from-parent", "start at the parent"),
        ("path-from-elsewhere", "start at the data file, by their longest end that exists, without \"/data/\""),
    ] {
        let [printed, notices] = assert_is_as_twin(name);
        assert!(printed.contains(&format!("image paths: {rule}")) && notices.contains(rule), "{printed}{notices}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_or_named() {
    case("box-placeholders", "qwen3-vl").fails("check", &["2 of 2 records", "\"objects\""]);
    case("columns-as-lists", "qwen3-vl").fails("check", &["data.json", "table of columns"]);
    case("python-dict-cell", "qwen3-vl").fails("check", &["data.csv:2", "json.dumps"]);
    let warning = &case("size-in-image-part", "qwen3-vl").succeeds("check")[1];
    assert_mentions(warning, &["warning", "resized_height", "resized_width"]);
}

#[test]
fn a_box_token_is_one_token_and_any_other_special_one_is_warned_of() {
    let job = Job::with_config(repository("tests/cases/box-tokens/case.toml"));
    assert_eq!(job.json("check")["examples"][0]["supervised_tokens"], 17);
    assert!(!job.succeeds("check")[1].contains("warning"));
    let job = job.with_records(&[json!({"image": "0.png", "question": "a", "answer": "<|box_start|><|endoftext|>"})]);
    assert_mentions(&job.succeeds("check")[1], &["warning", "\"<|endoftext|>\" in data/train.jsonl:1"]);
}

#[test]
fn boxes_are_held_against_the_familys_coordinates() {
    let warnings = |job: Job| job.succeeds("check")[1].clone();
    let scaled = |model| case("boxes-on-scaled-image", model);
    assert_mentions(&warnings(scaled("qwen2.5-vl")), &["warning: the boxes", "data.jsonl:1", "is scaled from"]);
    assert_mentions(&warnings(scaled("qwen3-vl")), &["warning: the boxes", "1492", "0 to 1000"]);
    assert!(!warnings(scaled("smolvlm")).contains("boxes in"));
    let unscaled = scaled("qwen2.5-vl").set(&["data.max_pixels=9000000", "data.max_length=40000"]);
    assert!(!warnings(unscaled).contains("boxes in"));

    for (answer, is_box) in [
        ("<box>(1,2),(3,1400)</box>", true),
        ("{\"point_2d\": [1400.5, 2]}", true),
        ("[1, 2, 3, 1400]", true),
        ("{\"bbox_2d\": [1, 2, 3, 4], \"total\": 1400}", false),
        ("{\"PO box\": \"1400\", \"amounts\": [1, 2, 3, 1400]}", false),
    ] {
        let job = Job::fresh("qwen3-vl").with_records(&[json!({"image": "0.png", "text": answer})]);
        assert_eq!(warnings(job).contains("a coordinate is 1400"), is_box, "{answer}");
    }
}
