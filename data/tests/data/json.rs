//! JSONL and JSON arrays.

use serde_json::json;
use vlft_data::Split;

use crate::harness::{DataFolder, assert_mentions, utf16};

const FIRST: &str = r#"{"image_path": "0.png", "text": "Café ], \"}\" 🧾 \\"}"#;
const SECOND: &str = r#"{"image_path": "1.png", "text": "合計"}"#;

#[test]
fn encodings_line_ends_and_arrays_give_the_clean_files_examples() {
    let data = DataFolder::new();
    let clean = format!("{FIRST}\n{SECOND}\n");
    let values: serde_json::Value = serde_json::from_str(&format!("[{FIRST},{SECOND}]")).unwrap();
    let texts = [
        clean.clone(),
        format!("\r\n{FIRST}\r\n \t\r\n\r\n{SECOND}"),
        format!("{FIRST}\r{SECOND}\r"),
        format!("{FIRST},\n\u{feff}{SECOND},\n"),
        format!("{FIRST}{SECOND}"),
        format!("{:#}\n{:#}\n", values[0], values[1]),
        format!("{values}"),
        format!("{values:#}\n").replace('\n', "\r\n"),
        format!("[\n{FIRST},\n{SECOND},\n]"),
    ];
    let twin = data.digest("clean.jsonl", &clean);
    assert_ne!(twin, data.digest("other.jsonl", clean.replace('é', "e")));
    for text in texts.iter().flat_map(|text| [text.clone(), format!("\u{feff}{text}")]) {
        for bytes in [text.clone().into(), utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes)] {
            for name in ["a.JSONL", "no-ending"] {
                assert_eq!(data.digest(name, &bytes), twin, "{text}");
            }
        }
    }
}

#[test]
fn a_character_may_straddle_any_buffer() {
    let data = DataFolder::new();
    let text = json!({"image_path": "0.png", "text": "a🧾é".repeat(5000)}).to_string();
    assert_eq!(data.digest("wide.jsonl", utf16(&text, u16::to_le_bytes)), data.digest("clean.jsonl", &text));
}

#[test]
fn a_broken_line_takes_no_other_with_it() {
    let data = DataFolder::new();
    let lines: [&[u8]; 8] = [
        FIRST.as_bytes(),
        br#"{"image_path": "0.png", "text": "open"#,
        b"[1]",
        b"{\"image_path\": \"0.png\", \"text\": \"Caf\xe9\"}",
        br#"{"image_path": "0.png", "text": "a"}, "more": 1}"#,
        br#"{"image_path": "0.png", "text": "a", "text": "b"}"#,
        br#"{"image_path": "0.png", "text": "\ud83d"}"#,
        SECOND.as_bytes(),
    ];
    let faults = data.faults(&data.write("a.jsonl", lines.join(&b"\r\n"[..])));
    let causes = [
        ":2: this is not JSON",
        ":3: this is not a JSON object",
        ":4: this is not UTF-8",
        ":5: this is not JSON",
        ":6: \"text\" stands twice",
        ":7: this is not JSON",
    ];
    assert!(
        faults.lines().count() == 6 && faults.lines().zip(causes).all(|(line, cause)| line.contains(cause)),
        "{faults}"
    );

    let mut half_a_pair = utf16(&format!("\u{feff}{SECOND}\n{FIRST}"), u16::to_le_bytes);
    half_a_pair.retain(|&byte| byte != 0xdd);
    data.refuses("a.jsonl", half_a_pair, &["a.jsonl:2: this is not UTF-8"]);
}

#[test]
fn a_broken_record_among_indented_ones_names_its_line_and_hides_no_other() {
    let data = DataFolder::new();
    let indented = |answer: &str| format!("{{\n  \"image\": \"0.png\",\n  \"n\": NaN,\n  \"text\": {answer}\n}}\n");
    let text = [&indented("1"), "\n", &indented("oops"), FIRST, " ", SECOND, "\n", &indented("NaN"), &indented("2")];
    let path = data.write("a.jsonl", format!("\u{feff}{}", text.concat()));
    let (dataset, faults) = data.try_read(&path, Split::Train).unwrap();
    let places = dataset.examples.iter().map(|example| example.place.rsplit_once("a.jsonl").unwrap().1);
    assert_eq!(Vec::from_iter(places), [":1", ":12", ":12, record 4", ":18"]);
    assert_eq!(faults.count(), 2);
    assert_mentions(&faults.lines()[0], &["a.jsonl:7: this is not JSON", "line 10"]);
    assert_mentions(&faults.lines()[1], &["a.jsonl:13: ", "is empty"]);
}

#[test]
fn a_replacement_character_in_the_text_is_not_malformed_input() {
    let data = DataFolder::new();
    let text = "\u{feff}{\"image\": \"0.png\", \"text\": \"a\u{fffd}\"}";
    assert_eq!(data.digest("wide.jsonl", utf16(text, u16::to_le_bytes)), data.digest("clean.jsonl", text));
}

#[test]
fn a_fault_in_an_array_names_its_line() {
    let data = DataFolder::new();
    data.refuses(
        "a.json",
        format!("[\n{FIRST},\n{{\n\"text\":\noops}},\n{SECOND}]"),
        &["a.json:3: this is not JSON", "line 5"],
    );
    data.refuses("a.json", format!("[{FIRST},{SECOND},7]"), &["a.json:1, record 3: this is not a JSON object"]);
    data.refuses("a.json", format!("[{FIRST},\n{SECOND}"), &["a.json", "cut short"]);
    data.refuses("a.json", format!("[7,\n{}", &SECOND[..20]), &["line 2 has no end", "a.json:1: this is not"]);
    data.refuses("a.json", "[ ]", &["no records"]);
    data.refuses("a.json", "", &["no records"]);
}

#[test]
fn a_few_bad_records_are_listed_and_many_are_summed_up_by_cause() {
    let data = DataFolder::new();
    let missing = |count| {
        let records = (0..count).map(|number| json!({"image_path": format!("no-{number}.png"), "text": "a"}));
        String::from_iter(records.map(|record| format!("{record}\n")))
    };
    assert_eq!(data.faults(&data.write("a.jsonl", missing(50))).lines().count(), 50);
    let faults = data.faults(&data.write("a.jsonl", format!("{}{FIRST}\n7\n", missing(10_000))));
    assert_eq!(faults.lines().count(), 5, "{faults}");
    assert_mentions(&faults, &["a.jsonl:1: ", "no-2.png", "10000 records have this cause", "a.jsonl:10002: "]);
    assert!(!data.faults(&data.write("a.jsonl", r#"{"image_path": "\u001b[2J", "text": "a"}"#)).contains('\u{1b}'));
}

#[test]
fn a_record_past_a_limit_is_refused() {
    let data = DataFolder::new();
    let answer = |json: String| format!("{{\"image_path\": \"0.png\", \"text\": {json}}}\n7");
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    assert!(!data.faults(&data.write("a.jsonl", answer(nested(63)))).contains(":1:"));
    for (json, cause) in [
        (nested(100_000), "64 levels"),
        (format!("[{}1]", "1,".repeat(100_000)), "100000 values"),
        (format!("{:?}", "a".repeat(5 << 20)), "4 MiB"),
        (format!("\"{}\"", "a".repeat(64 << 20)), "64 MiB"),
    ] {
        data.refuses("a.jsonl", answer(json), &["a.jsonl:1: ", cause, "a.jsonl:2: "]);
    }
    data.refuses("a.json", "[".repeat(100_000), &["64 levels"]);
    let turns = vec![json!({"role": "user", "content": "a"}); 1001];
    data.refuses("a.jsonl", json!({"messages": turns}).to_string(), &["1000 messages"]);
}

#[test]
fn other_kinds_of_file_are_named() {
    let data = DataFolder::new();
    data.refuses("a.xlsx", b"PK\x03\x04\x14\0", &["a.xlsx", "damaged", "save the sheet as CSV"]);
    data.refuses("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", &["save the sheet as CSV"]);
    data.refuses("a.jsonl.zst", b"\x28\xb5\x2f\xfd\x24", &["compressed"]);
    data.refuses("a.arrow", b"ARROW1\0\0", &["Arrow file is cut short"]);
    data.refuses("a.jsonl.gz", b"\x1f\x8b\x08\0", &["compressed"]);
    data.refuses("a.jsonl", b"\xff\xfe\0\0{\0\0\0", &["UTF-32"]);
    data.refuses("a.parquet", "version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]);
}

#[test]
fn pythons_nan_is_a_missing_value() {
    let data = DataFolder::new();
    let record = |answer: &str| format!(r#"{{"image": "0.png", "n": NaN, "text": {answer}}}"#);
    assert!(data.shown(record(r#""é \" NaN""#)).ends_with("⟦é \" NaN⟧"));
    assert!(data.shown(record("[NaN,Infinity,-Infinity]")).ends_with("⟦[null, Infinity, -Infinity]⟧"));
    data.refuses("a.jsonl", record("NaN"), &["is empty"]);
    data.refuses("a.jsonl", record("NaNaN"), &["not JSON"]);
}

#[test]
fn records_inside_an_object_are_read() {
    let data = DataFolder::new();
    let twin = data.digest("twin.jsonl", format!("{FIRST}\n{SECOND}"));
    for wrapper in [
        r#"{"data": [@]}"#,
        "{\n\"version\": \"[1\", \"info\": {\"path\": \"x\"},\n\"items\": [\n@\n],\n\"classes\": [\"a\"]\n}\n",
        r#"{"dataset": {"name": "a", "rows": [@]}, "count": 2}"#,
        r#"{"test": [{"image": "2.png", "text": "a"}], "train": [@]}"#,
    ] {
        assert_eq!(data.digest("a.json", wrapper.replace('@', &format!("{FIRST},\n{SECOND}"))), twin, "{wrapper}");
    }
    assert_eq!(data.digest("a.json", format!(r#"{{"17": {FIRST}, "18": {SECOND}}}"#)), twin);
    assert_eq!(
        data.digest("a.json", r#"{"0.png": {"total":1.50}, "1.png": "b"}"#),
        data.twin(&[("0.png", r#"{"total": 1.50}"#), ("1.png", "b")])
    );
    // The list is not held to a record's limits.
    let long = format!(r#"{{"image": "0.png", "text": "a", "boxes": [{}1]}}"#, "1,".repeat(60_000));
    assert_eq!(data.read(&data.write("a.json", format!(r#"{{"data": [{long}, {long}]}}"#)), Split::Train).len(), 2);
    data.refuses("a.json", format!("{{\"data\": [\n{FIRST},\n7]}}"), &["a.json:3: this is not a JSON object"]);
}

#[test]
fn an_object_that_is_no_plain_wrapper_is_refused() {
    let data = DataFolder::new();
    for (file, cause) in [
        (r#"{"a": [@], "b": [@]}"#, "records under [\"a\", \"b\"]"),
        (r#"{"test": [@]}"#, "none or several of those are \"train\""),
        (r#"{"data": [@, "#, "cut short"),
        ("{\"data\": [@]}\n{\"data\": [@]}", "the records are inside \"data\""),
        (r#"{"prompt": "Who?", "data": [@]}"#, "data.answer_column"),
        (r#"{"scan": "0.png", "lines": [{"text": "a"}]}"#, "data.answer_column"),
        (r#"{"scan": "0.png", "qa": [{"question": "a", "answer": "b"}]}"#, "\"scan\""),
        (r#"{"images": [{"id": 1, "file_name": "0.png"}], "annotations": [{"bbox": [1]}, {}]}"#, "a record needs"),
        (r#"{"images": ["0.png", "1.png"], "text": [{"a": 1}, {"a": 2}]}"#, "table of columns"),
        (r#"{"image": {"0": "0.png", "1": "1.png"}, "text": {"0": "a", "1": "b"}}"#, "table of columns"),
        (r#"{"file_name": ["0.png", "1.png"], "shop": ["a", "b"]}"#, "table of columns"),
        ("@\n{\"image\": [\"0.png\", \"1.png\"], \"text\": [1, 2]}", "a.json:2: this is a table of columns"),
    ] {
        data.refuses("a.json", file.replace('@', SECOND), &[cause]);
    }
    let pages = r#"{"images": ["0.png", "1.png"], "text": [{"a": 1}, {"a": 2}]}"#;
    assert!(data.shown(format!("{pages}\n{pages}")).ends_with("▣▣Read.\nassistant\n⟦[{\"a\": 1}, {\"a\": 2}]⟧"));
}
