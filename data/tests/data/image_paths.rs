//! The rule by which a file's image paths are found.

use serde_json::json;
use vlft_data::Split;

use crate::harness::{DataFolder, assert_mentions, lines};

/// A data file, top/set/a.jsonl, with the `written` paths. `files` gives each image file's number, from `top`.
fn set(written: &str, files: &str) -> DataFolder {
    let data = DataFolder::new();
    data.write("top/set/a.jsonl", lines(written.split(' ').map(|path| json!({"image": path, "text": "Yes"}))));
    for (name, number) in files.split(' ').map(|file| file.split_once('=').unwrap()) {
        data.copy(&format!("{number}.png"), &format!("top/{name}"));
    }
    data
}

#[track_caller]
fn assert_finds_both(data: &DataFolder, rule: &str) {
    let dataset = data.read(&data.path("top/set/a.jsonl"), Split::Train);
    assert_eq!(dataset.digest(), data.twin(&[("0.png", "Yes"), ("1.png", "Yes")]), "{rule}");
    assert_mentions(&dataset.description.image_paths, &[rule]);
}

#[test]
fn images_are_found_as_they_are_published() {
    for (written, files, rule) in [
        ("a.png b.png", "set/a.png=0 set/b.png=1 set/images/a.png=2 set/images/b.png=2", "start at the data file"),
        ("a.png x\\b.png", "set/images/a.png=0 set/images/x/b.png=1 a.png=2", "start at images/"),
        ("images/a.png images/b.png", "images/a.png=0 images/b.png=1", "the parent"),
        ("a.png b.png", "images/a.png=0 images/b.png=1", "../images/"),
        ("top/set/a.png top/set/b.png", "set/a.png=0 set/b.png=1", "../../"),
        ("/no/x/a.png /no/y/a.png", "set/x/a.png=0 set/y/a.png=1 set/a.png=2", "without \"/no/\""),
        ("C:\\Users\\me\\x\\a.png /no/you/x/b.png", "set/x/a.png=0 set/x/b.png=1", "longest end"),
        ("/no/set/images/a.png file:///no/set/images/b.png", "set/images/a.png=0 set/images/b.png=1", "longest end"),
        ("\"C:\\x\\a.png\" \"C:\\x\\b.png\"", "set/x/a.png=0 set/x/b.png=1", "longest end"),
        ("/no/a.png /no/b.png", "set/images/a.png=0 set/images/b.png=1", "start at images/"),
    ] {
        assert_finds_both(&set(written, files), rule);
    }
}

#[test]
fn the_image_root_decides() {
    let mut data = set("a.png b.png", "set/a.png=2 set/b.png=2 x/a.png=0 x/b.png=1 y/a.png=0");
    data.options.image_root = Some(data.path("top/x"));
    assert_finds_both(&data, "data.image_root");
    let absolute = ["top/set/a.png", "top/set/b.png"].map(|path| json!({"image": data.path(path), "text": "Yes"}));
    data.write("top/set/b.jsonl", lines(absolute));
    let twin = data.twin(&[("0.png", "Yes"), ("1.png", "Yes")]);
    assert_eq!(data.read(&data.path("top/set/b.jsonl"), Split::Train).digest(), twin);
    data.options.image_root = Some(data.path("top/y"));
    assert_mentions(
        &data.faults(&data.path("top/set/a.jsonl")),
        &["a.jsonl:2: ", "y/b.png (paths start at data.image_root"],
    );
    data.options.image_root = Some(data.path("top/z"));
    assert_mentions(&data.faults(&data.path("top/set/a.jsonl")), &["is not a folder"]);
}

#[test]
fn a_tie_or_a_mix_of_rules_is_refused() {
    for (written, files, phrases) in [
        ("a.png", "set/images/a.png=0 a.png=0", &["images/", "the parent", "data.image_root"][..]),
        ("a.png b.png", "set/a.png=2 set/images/a.png=0 set/images/b.png=1", &["differ for \"a.png\""]),
        ("a.png b.png", "set/a.png=0 set/images/b.png=1", &["a.jsonl:2: ", "found from images/", "one rule"]),
        ("/no/x/a.png /no/y/a.png", "set/a.png=0", &["would both be"]),
        ("/no/x/a.png /no/x/b.png", "set/x/a.png=0 set/b.png=1", &["a.jsonl:2: ", "set/x/b.png"]),
        ("x/a.png", "set/a.png=0", &["a.jsonl:1: ", "data.image_root"]),
    ] {
        let data = set(written, files);
        assert_mentions(&data.faults(&data.path("top/set/a.jsonl")), phrases);
    }
}

#[test]
fn a_missing_image_is_one_bad_record_under_any_rule() {
    let data = set("gone.png a.png b.png", "set/images/a.png=0 set/images/b.png=1");
    let (dataset, faults) = data.try_read(&data.path("top/set/a.jsonl"), Split::Train).unwrap();
    assert_eq!((dataset.len(), faults.count()), (2, 1));
    assert_mentions(&faults.lines()[0], &["a.jsonl:1: ", "images/gone.png"]);
}
