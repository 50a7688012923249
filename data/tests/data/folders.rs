//! A label file for each image, and folders whose data file has a name of its own.

use serde_json::json;
use vlft_data::Split;

use crate::harness::{DataFolder, assert_mentions, chat, shared, utf16};

const FIRST: &str = r#"{"total": 1.50, "shop": "é"}"#;

/// The folder `set` of these files. An image's content is its number; a label's is that of the image of that number.
fn folder(files: &str) -> DataFolder {
    let data = DataFolder::new();
    for (name, number) in files.split(' ').map(|file| file.split_once('=').unwrap()) {
        let name = format!("set/{name}");
        match number {
            _ if name.to_lowercase().ends_with(".png") => data.copy(&format!("{number}.png"), &name),
            "0" => _ = data.write(&name, "\u{feff}{\r\n  \"total\":1.50,\r\n  \"shop\":\"\\u00e9\"\r\n}\r\n"),
            "1" => _ = data.write(&name, utf16("\u{feff}[\"a\",\n\"b\"]", u16::to_le_bytes)),
            _ => _ = data.write(&name, "{}"),
        }
    }
    data
}

#[test]
fn label_files_are_paired_with_their_images() {
    for (path, files) in [
        ("set", "b.png=1 b.json=1 a.PNG=0 a.txt=0 README.txt=2 ._a.json=2 c.png=2"),
        ("set", "a.png=0 a.png.json=0 b.png=1 b.png.txt=1"),
        ("set", "img/a.png=0 img/b.png=1 key/a.json=0 key/b.txt=1"),
        ("set/key", "img/a.png=0 img/b.png=1 key/a.json=0 key/b.txt=1 box/a.txt=2 box/b.txt=2"),
        ("set/img", "img/a.png=0 img/b.png=1 key/a.json=0 key/b.txt=1"),
        ("set", "a.png=0 b.png=1 labels/a.json=0 labels/b.json=1"),
        ("set", "2023/a.png=0 2023/a.json=0 2024/a.png=1 2024/a.json=1 2025/a.png=2"),
        ("set", "img/x/a.png=0 img/y/a.png=1 key/x/a.json=0 key/y/a.json=1"),
        ("set", "train/a.png=0 train/a.txt=0 train/b.png=1 train/b.txt=1 test/a.png=2 test/a.txt=2 info.json=2"),
        (
            "set",
            "img/train/a.png=0 img/train/b.png=1 img/val/c.png=2 key/train/a.txt=0 key/train/b.txt=1 key/val/c.txt=2",
        ),
    ] {
        let data = folder(files);
        let twin = data.twin(&[("0.png", FIRST), ("1.png", r#"["a", "b"]"#)]);
        assert_eq!(data.read(&data.path(path), Split::Train).digest(), twin, "{files}");
    }
    let data = folder("img/train/a.png=0 img/val/c.png=2 key/train/a.txt=0 key/val/c.txt=2");
    assert_eq!(data.read(&data.path("set"), Split::Validation).digest(), data.twin(&[("2.png", "{}")]));
    let mut data = folder("key/a.json=0 key/b.json=0 far/away/a.png=1");
    data.options.image_root = Some(data.path("set/far/away"));
    assert_eq!(data.read(&data.path("set/key"), Split::Train).digest(), data.twin(&[("1.png", FIRST)]));
}

#[test]
fn a_label_is_text_or_json_or_a_whole_conversation() {
    let mut data = folder("a.png=0");
    for (label, shown) in [
        ("12.40\r\nPaid\n\n".into(), "user\n▣Read.\nassistant\n⟦12.40\nPaid⟧"),
        (r#"{"question": "Who?", "answer": "Alder"}"#.into(), "user\n▣Who?\nassistant\n⟦Alder⟧"),
        (chat("Who?", "Alder").to_string(), "user\n▣Who?\nassistant\n⟦Alder⟧"),
        (r#"{"text":"a", "image":1}"#.into(), "user\n▣Read.\nassistant\n⟦{\"text\": \"a\", \"image\": 1}⟧"),
        (r#"{"gt_parse":{"a":1}, "meta":{}}"#.into(), "user\n▣Read.\nassistant\n⟦{\"a\": 1}⟧"),
    ] {
        data.write("set/a.txt", label);
        assert_eq!(data.first_shown(&data.path("set")), shown);
    }
    data.options.field_columns = vec!["b".into()];
    data.write("set/a.txt", r#"{"a": 1, "b": [2]}"#);
    assert!(data.first_shown(&data.path("set")).ends_with("⟦{\"b\": [2]}⟧"));
}

#[test]
fn label_files_that_could_be_mispaired_or_misread_are_refused() {
    for (files, cause) in [
        ("img/a.png=0 key/a.txt=0 box/a.txt=2", "both \"box\" and \"key\""),
        ("a.png=0 a.txt=0 a.json=0", "could be the label of a.png"),
        ("img/a.png=0 small/a.png=1 key/a.txt=0", "img/a.png or of small/a.png"),
        ("a.png=0 b.txt=0", "no image that has a .json or .txt"),
        ("test/a.png=0 test/a.txt=0", "for \"train\""),
        ("a.png=0 1/2/3/4/5/6/7/8/9/a.txt=0", "limit of 8 folders"),
    ] {
        let data = folder(files);
        assert_mentions(&data.faults(&data.path("set")), &[cause]);
    }
    let data = folder("a.png=0");
    for (label, cause) in [
        (&b"{\"a\": 1"[..], "this is not JSON"),
        (b"\"Caf\xe9\"", "data.encoding"),
        (b" \n", "is empty"),
        (br#"{"shapes": [], "imagePath": "a.png"}"#, "LabelMe"),
        (&vec![b' '; 5 << 20], "limit of 4 MiB"),
    ] {
        data.write("set/a.json", label);
        assert_mentions(&data.faults(&data.path("set")), &["set/a.json: ", cause]);
    }
}

#[test]
fn a_splits_only_data_file_is_found() {
    for (file, others) in [
        ("train/_annotations.train.csv", "train/a.png=0 train/a.txt=2 classes.json=2"),
        ("invoices.csv", "a.png=0 dataset_info.json=2 ~$invoices.xlsx=2"),
        ("train.csv", "a.png=0 test.csv=2 notes.json=2"),
    ] {
        let data = folder(others);
        data.write(&format!("set/{file}"), "image,text\na.png,Yes");
        assert_eq!(data.read(&data.path("set"), Split::Train).digest(), data.twin(&[("0.png", "Yes")]), "{file}");
    }
    let data = folder("a.csv=2 b.jsonl=2");
    assert_mentions(&data.faults(&data.path("set")), &["several data files", "a.csv", "b.jsonl"]);
}

#[test]
fn a_label_that_is_a_record_is_not_taken_for_the_answer() {
    let data = folder("a.png=0");
    let result = json!([{"from_name": "shop", "type": "textarea", "value": {"text": ["Alder"]}}]);
    let upload = json!({"ocr": "/data/upload/1/8f3a2b1c-scan.png"});
    let field = r#"{"shop": "Alder"}"#;
    for (label, question, answer) in [
        (json!({"image": "scans/a.png", "text": "Alder"}), "Read.", "Alder"),
        (json!({"prefix": "Who?", "suffix": "Alder"}), "Who?", "Alder"),
        (json!({"user": "Who?", "assistant": "Alder"}), "Who?", "Alder"),
        (json!([{"user": "Who?", "assistant": "Alder"}]), "Who?", "Alder"),
        (json!({"ground_truth": r#"{"gt_parse":{"shop":"Alder"},"meta":{}}"#}), "Read.", field),
        (json!({"data": upload, "annotations": [{"result": result}]}), "Read.", field),
        (json!({"id": 1, "result": result, "task": {"data": upload}}), "Read.", field),
    ] {
        data.write("set/a.json", label.to_string());
        assert_eq!(data.first_shown(&data.path("set")), format!("user\n▣{question}\nassistant\n⟦{answer}⟧"), "{label}");
    }
}

#[test]
fn a_labels_split_is_no_field() {
    let data = folder("a.png=0 b.png=1");
    data.write("set/a.json", r#"{"total": 1, "split": "train"}"#);
    data.write("set/b.json", r#"{"total": 2, "split": "test"}"#);
    assert_eq!(data.read(&data.path("set"), Split::Train).digest(), data.twin(&[("0.png", r#"{"total": 1}"#)]));
}

#[test]
fn a_scanners_pnm_files_have_labels_too() {
    let data = folder("a.txt=2 b.txt=2 c.txt=2 d.txt=2");
    for name in ["a.pnm", "b.ppm", "c.pgm", "d.pbm"] {
        data.write(&format!("set/{name}"), std::fs::read(shared("fixtures/images/read/scan.pbm")).unwrap());
    }
    assert_eq!(data.read(&data.path("set"), Split::Train).len(), 4);
}
