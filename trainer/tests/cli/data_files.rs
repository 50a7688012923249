//! Whole runs on data in other formats, with bad records, and with awkward images.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;

use image::{GrayImage, RgbImage};
use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, golden, repository};

fn record(image: &str, text: &str) -> Value {
    json!({"image_path": image, "text": text})
}

#[test]
fn embedded_images_and_a_sheet_train_the_adapter_of_their_twin() {
    let adapter = |name: &str, encoding: &str| {
        let path = repository("tests/fixtures/tables").join(name);
        Job::case("qwen3-vl")
            .set(&[&format!("data.train={}", path.display()), &format!("data.encoding={encoding}")])
            .trained()
            .adapter_bytes()
    };
    let twin = adapter("twin.jsonl", "");
    assert!(adapter("hub", "") == twin && adapter("windows-1252.csv", "windows-1252") == twin);
}

#[test]
fn skipping_is_counted_and_leaves_the_run_of_the_good_records() {
    let good = ["0.png", "1.png", "2.png"].map(|image| record(image, image));
    let bad = [record("gone.png", "a"), json!(7), record("3.png", &"long ".repeat(300))];
    let job = |records: &[Value]| {
        Job::case("qwen3-vl").with_records(records).set(&[
            "data.max_pixels=",
            "data.max_length=200",
            "data.validation_split=0.3",
        ])
    };
    let mixed = job(&Vec::from_iter(bad.iter().zip(&good).flat_map(|(bad, good)| [bad.clone(), good.clone()])));
    let places = ["3 of 6 records", "train.jsonl:1: ", "train.jsonl:3: ", "train.jsonl:5: "];
    mixed.fails("train", &[&places[..], &["data.skip_bad_records"]].concat());
    assert!(!mixed.path("out/metrics.jsonl").exists());

    let mixed = mixed.set(&["data.skip_bad_records=true"]);
    assert_eq!(mixed.json("check")["skipped_records"], 3);
    assert_mentions(&mixed.succeeds("train")[1], &[&places[..], &["warning: skipping"]].concat());
    assert!(mixed.adapter_bytes() == job(&good).trained().adapter_bytes());
    job(&bad).set(&["data.skip_bad_records=true"]).fails("check", &["no record of data/train.jsonl can be used"]);
}

#[test]
fn the_bad_records_of_both_files_are_listed_together() {
    let job = Job::fresh("qwen3-vl").with_records(&[record("0.png", "a"), record("0.png", "")]);
    job.write("data/held-out.csv", "image,text\ngone.png,a\n");
    job.fails("check --set data.validation=data/held-out.csv", &["2 of 3 records", "train.jsonl:2", "held-out.csv:2"]);
}

#[test]
fn an_image_in_both_training_and_validation_is_warned_of() {
    let job = Job::fresh("qwen3-vl").with_records(&[record("0.png", "a")]).set(&["data.validation=data/held-out.csv"]);
    job.write("data/copy.png", fs::read(golden("data/0.png")).unwrap());
    job.write("data/held-out.csv", "image,text\n1.png,a\n");
    assert!(!job.succeeds("check")[1].contains("warning"));
    job.write("data/held-out.csv", "image,question,answer\n1.png,Who?,a\ncopy.png,Who?,b\n");
    assert_mentions(&job.succeeds("check")[1], &["warning: 1 of 2 validation", "held-out.csv:3", "train.jsonl:1"]);
}

#[test]
fn a_row_without_its_image_is_warned_of() {
    let job = Job::fresh("qwen3-vl").with_records(&[]);
    job.write("data/a.csv", "image,question,answer\n0.png,a,b\n,c,d\n");
    assert_mentions(&job.succeeds("check --set data.train=data/a.csv")[1], &["warning", "a.csv:3", "text alone"]);
}

#[test]
fn one_example_trains_with_each_of_its_pages() {
    let pdf = repository("tests/fixtures/images/read/invoice.pdf");
    let job = Job::fresh("qwen3-vl").with_records(&[record(pdf.to_str().unwrap(), "a")]).trained();
    assert_eq!(job.json("check")["examples"][0]["images"], 3);
    assert!(job.events("step").iter().map(|step| step["grad_norm"].as_f64().unwrap() > 0.0).eq([true; 3]));
}

#[test]
fn a_thin_image_is_trained_on_unless_the_family_refuses_its_shape() {
    for size @ (width, height) in [(1024, 1), (1, 1024), (402, 2), (400, 2), (1, 1)] {
        for family in ["qwen3-vl", "smolvlm"] {
            let job = Job::fresh(family).with_records(&[record("thin.png", "a")]).set(&["train.max_steps=1"]);
            RgbImage::new(width, height).save(job.path("data/thin.png")).unwrap();
            if family == "smolvlm" || size == (400, 2) || size == (1, 1) {
                assert!(job.trained().events("step")[0]["loss"].as_f64().unwrap() > 0.0);
            } else {
                job.fails("train", &["train.jsonl:1", "thin.png", "over 200 times"]);
            }
        }
    }
}

#[test]
fn a_photo_of_50_megapixels_gives_what_a_small_one_gives() {
    let loss = |(width, height)| {
        let job = Job::case("qwen3-vl").with_records(&[record("photo.png", "a")]).set(&["train.max_steps=1"]);
        GrayImage::from_raw(width, height, vec![90; (width * height) as usize])
            .unwrap()
            .save(job.path("data/photo.png"))
            .unwrap();
        job.trained().events("step")[0]["loss"].clone()
    };
    assert_eq!(loss((8200, 6150)), loss((820, 615)));
}

#[test]
fn a_remote_image_is_fetched_only_where_that_is_allowed() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/0.png", server.local_addr().unwrap());
    let job = |image: &str| Job::case("qwen3-vl").with_records(&[record(image, "a")]);
    let remote = job(&format!("{url}?signature=1"));
    remote.fails("check", &["train.jsonl:1", &format!("{url} is remote"), "data.allow_remote_images"]);
    server.set_nonblocking(true).unwrap();
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    // It answers once, and the run has three epochs.
    server.set_nonblocking(false).unwrap();
    std::thread::spawn(move || {
        let mut stream = server.accept().unwrap().0;
        let image = fs::read(golden("data/0.png")).unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", image.len()).unwrap();
        stream.write_all(&image).unwrap();
    });
    let mut command = remote.command("train --set data.allow_remote_images=true");
    let output = command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(remote.adapter_bytes() == job("0.png").trained().adapter_bytes());
}

#[test]
fn answers_that_parquet_may_have_respelled_are_warned_of_once() {
    let warnings = |name: &str| {
        let path = repository("tests/fixtures/tables").join(name);
        let job = Job::fresh("qwen3-vl").set(&[&format!("data.train={}", path.display())]);
        job.succeeds("check")[1].matches("is not stored as text").count()
    };
    assert_eq!(["zstd.parquet", "flat.parquet", "messages.parquet"].map(warnings), [1, 0, 0]);
}

#[test]
fn several_files_train_as_one_and_resume() {
    let records = ["0.png", "1.png", "2.png"].map(|image| record(image, &format!("{{\"name\": \"{image}\"}}")));
    let whole = Job::case("qwen3-vl").with_records(&records).trained();
    let job = Job::case("qwen3-vl").with_records(&records[..1]);
    job.write("more.csv", "file_name,note,name\n1.png,a,1.png\n2.png,b,2.png\n");
    job.write("first.jsonl", json!({"image": "0.png", "name": "0.png"}).to_string());
    let lists = ["data.train=[first.jsonl,more.csv]", "data.answer_column=[\"name\"]", "data.image_root=data"];
    let job = job.set(&lists).set(&["train.save_every=1"]).trained();
    assert!(job.adapter_bytes() == whole.adapter_bytes());
    let resolved = Job::with_config(job.path("out/resolved-config.toml"));
    assert_eq!(
        resolved.json("check")["layout"],
        "JSON, with a column for each field; CSV, with a column for each field"
    );
    job.succeeds("train --resume out/checkpoints/step-1");
    assert!(job.adapter_bytes() == whole.adapter_bytes());
    job.fails("check --set data.train=[more.csv,./more.csv]", &["listed twice"]);
    job.fails("check --set data.train=[]", &["data.train must be set"]);
    job.fails("check --set data.answer_column=[1]", &["data.answer_column", "a list of strings"]);
}

#[test]
fn what_is_left_out_or_spelled_otherwise_is_warned_of() {
    let job = Job::fresh("qwen3-vl").with_records(&[]);
    job.write("data/0.txt", "a");
    job.write("data/gone.txt", "a");
    fs::remove_file(job.path("data/train.jsonl")).unwrap();
    let warnings = &job.succeeds("check --set data.train=data")[1];
    assert_mentions(warnings, &["images have no label file", "1.png", "1 label files have no image", "gone.txt"]);
    let dates = format!("data.train={}", repository("tests/fixtures/tables/short-date.xlsx").display());
    let [shown, warnings] = job.set(&[&dates]).succeeds("check --show 1");
    assert!(shown.contains("⟦2024-02-01<") && warnings.contains("follows each computer's region"), "{shown}{warnings}");
}

#[test]
fn a_messages_unused_keys_are_warned_of() {
    let turns = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "thinking": "c"}]);
    let job = Job::fresh("qwen3-vl").with_records(&[json!({"messages": turns})]);
    assert_mentions(&job.succeeds("check")[1], &["sees nothing of the keys [\"messages.thinking\"]"]);
}
