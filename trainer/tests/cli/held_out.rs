//! No score is of an example that was trained on, and faulty labels are named.

use std::collections::BTreeSet;
use std::fs;

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, events, repository};

/// Each has an image of its own, and its number as the answer.
fn numbered(count: u8) -> (Job, Vec<Value>) {
    let records = Vec::from_iter((0..count).map(|number| json!({"image": format!("n{number}.png"), "text": number})));
    let job = Job::fresh("qwen3-vl").with_records(&records);
    for number in 0..count {
        RgbImage::from_pixel(32, 32, Rgb([number, 0, 0])).save(job.path(&format!("data/n{number}.png"))).unwrap();
    }
    (job.set(&["data.validation_split=0.25", "train.max_steps=1", "generate.max_new_tokens=1"]), records)
}

/// The expected answers of what `eval` scores.
fn scored(job: &Job, flags: &str) -> BTreeSet<String> {
    let result = job.json(format!("eval --generate {flags}").trim_end());
    assert_eq!(result["trained_on"], 0);
    let lines = fs::read_to_string(job.path(result["predictions"].as_str().unwrap())).unwrap();
    lines.lines().map(|line| line.parse::<Value>().unwrap()["expected"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_new_order_moves_nothing_and_a_deleted_line_at_most_one_example() {
    let (job, mut records) = numbered(40);
    let first = scored(&job, "--base");
    assert_eq!(first.len(), 10);
    records.reverse();
    let job = job.with_records(&records);
    assert_eq!(scored(&job, "--base"), first);
    assert!(scored(&job.with_records(&records[1..]), "--base").difference(&first).count() <= 1);
}

#[test]
fn copies_of_an_image_stay_on_one_side() {
    let (job, records) = numbered(20);
    let copy =
        |number| json!({"image": format!("copy{number}.png"), "question": "Which?", "answer": format!("c{number}")});
    for number in 0..20 {
        fs::copy(job.path(&format!("data/n{number}.png")), job.path(&format!("data/copy{number}.png"))).unwrap();
    }
    let held_out = scored(&job.with_records(&[records, (0..20).map(copy).collect()].concat()), "--base");
    let copies = BTreeSet::from_iter(held_out.iter().filter_map(|answer| answer.strip_prefix('c')));
    assert!(held_out.len() == 10 && copies.len() == 5 && copies.iter().all(|&number| held_out.contains(number)));
}

#[test]
fn what_an_earlier_adapter_was_trained_on_is_never_held_out() {
    let (job, records) = numbered(40);
    let job = job.trained();
    let unseen = scored(&job, "");
    let job = job.with_records(&records[1..]).set(&["train.seed=7", "lora.init_from=out/adapter"]);
    let job = job.set(&["train.output_dir=second", "data.validation_split=0.2", "data.prompt=Another?"]).trained();
    let second = scored(&job, "");
    assert!(second.len() == 8 && second.is_subset(&unseen), "{second:?}");
    let job = job.set(&["lora.init_from=second/adapter", "train.output_dir=third", "data.validation_split=0.5"]);
    assert_mentions(&job.succeeds("train")[1], &["8 examples are held out, and not 20"]);
    assert_eq!(scored(&job, ""), second);

    let all = job.json("eval --data data/train.jsonl");
    assert_eq!([&all["examples"], &all["trained_on"]], [39, 31]);
    assert_mentions(&job.succeeds("eval --data data/train.jsonl")[0], &["31 were trained on"]);
}

#[test]
fn a_validation_file_loses_what_is_trained_on() {
    let (job, records) = numbered(6);
    let reworded = json!({"image": "n0.png", "question": "Read it. ", "answer": 0});
    job.write(
        "data/held-out.jsonl",
        String::from_iter(records[3..].iter().chain([&reworded]).map(|record| format!("{record}\n"))),
    );
    let job = job.with_records(&records[..4]).set(&["data.validation=data/held-out.jsonl"]);
    assert_mentions(
        &job.succeeds("train")[1],
        &["2 of 4 validation examples", "held-out.jsonl:1 as data/train.jsonl:4", "not scored"],
    );
    assert_eq!(Vec::from_iter(scored(&job, "")), ["4", "5"]);
}

#[test]
fn an_adapter_of_format_version_1_keeps_its_split() {
    let stored = repository("tests/stored/version-1");
    let job = Job::fresh("qwen3-vl-moe").set(&["data.validation_split=0.25"]);
    let words = format!("eval --adapter {}", stored.join("step-3").display());
    let lines = fs::read_to_string(repository("tests/goldens/data/train.jsonl")).unwrap();
    let records = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    // Its run's first validation, of the bare model, tells which example that held out.
    let first_loss = events(&stored.join("metrics.jsonl"), "eval")[0]["loss"].as_f64().unwrap();
    let alone = records.iter().map(|record| Job::fresh("qwen3-vl-moe").with_records(std::slice::from_ref(record)));
    let loss = |job: &Job, words: &str| job.json(&format!("{words} --data data/train.jsonl"))["loss"].as_f64().unwrap();
    let held_out = alone.into_iter().find(|single| (loss(single, "eval --base") - first_loss).abs() < 1e-4).unwrap();
    assert_eq!(job.json(&words), json!({"examples": 1, "loss": loss(&held_out, &words), "trained_on": null}));
    let job = job.with_records(&records[1..]);
    job.fails(&words, &["did not record", "--data"]);
    job.fails(&format!("{words} --set data.validation=data/train.jsonl"), &["did not record", "--data"]);
}

#[test]
fn a_run_that_goes_on_from_format_version_1_holds_out_only_what_that_cannot_have_seen() {
    let stored = repository("tests/stored/version-1/step-3");
    let lines = fs::read_to_string(repository("tests/goldens/data/train.jsonl")).unwrap();
    let mut records = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
    records.extend(["a", "b"].map(|text| json!({"prompt": text, "completion": text})));
    let job = Job::fresh("qwen3-vl-moe").with_model_copy("qwen3-vl-moe").set(&["data.validation_split=0.25"]);
    assert!(job.runs(&format!("merge --model model --adapter {} --out merged", stored.display())).status.success());
    let starts = [format!("lora.init_from={}", stored.display()), "model.id=merged".into()];
    let held_out = |job: &Job| {
        starts.each_ref().map(|start| job.json(&format!("check --set {start}"))["validation_examples"].clone())
    };
    let job = job.with_records(&records);
    assert_eq!(held_out(&job), [2, 2]);
    let job = job.with_records(&records[1..]);
    assert_eq!(held_out(&job), [0, 0]);
    assert!(job.set(&[&starts[0]]).trained().json("eval --data data/train.jsonl")["trained_on"].is_null());
}

#[test]
fn conversations_that_open_alike_stay_on_one_side() {
    let conversation = |number: usize| {
        let turns = [("user", format!("q{}", number / 2)), ("assistant", format!("a{}", number / 2))];
        let turns = turns.iter().cycle().take(2 + 2 * (number % 2));
        json!({"messages": Vec::from_iter(turns.map(|(role, content)| json!({"role": role, "content": content})))})
    };
    let (job, _) = numbered(0);
    assert_eq!(scored(&job.with_records(&Vec::from_iter((0..40).map(conversation))), "--base").len(), 5);
}

#[test]
fn faulty_labels_are_named_with_their_lines() {
    let (job, mut records) = numbered(40);
    records.iter_mut().for_each(|record| record["text"] = json!(r#"{"date": "1 May", "total": 2}"#));
    let job = job.with_records(&records);
    assert!(!job.succeeds("check")[1].contains("warning"));

    records[4]["text"] = json!(r#"{"Date": "1 May", "totl": 2}"#);
    records[7] = json!({"image": "n0.png", "text": r#"{"date": "2 May", "total": 2}"#});
    records[8] = json!({"image": "n1.png", "text": r#"{"total": 2.0, "date": "1 May"}"#});
    let job = job.with_records(&records);
    let [_, warnings] = job.succeeds("check");
    let places = [r#""Date": data/train.jsonl:5"#, r#""totl": data/train.jsonl:5"#, "jsonl:1 and data/train.jsonl:8"];
    assert_mentions(&warnings, &places);
    assert!(!warnings.contains("jsonl:9"), "{warnings}");

    records[10]["text"] = json!(r#"{"date": "1 May", "total": 2"#);
    records[11]["text"] = json!("{'date': '1 May', 'total': 2}");
    job.with_records(&records).fails("check", &["2 of 40 records", "train.jsonl:11: ", "train.jsonl:12: ", "JSON"]);
}
