//! JSONL and JSON arrays.

use serde_json::json;

use crate::harness::{Desk, assert_mentions, utf16};

const FIRST: &str = r#"{"image_path": "0.png", "text": "Café ], \"}\" 🧾 \\"}"#;
const SECOND: &str = r#"{"image_path": "1.png", "text": "合計"}"#;

#[test]
fn encodings_line_ends_and_arrays_give_the_clean_files_examples() {
    let desk = Desk::new();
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
    let twin = desk.digest("clean.jsonl", &clean);
    assert_ne!(twin, desk.digest("other.jsonl", clean.replace('é', "e")));
    for text in texts.iter().flat_map(|text| [text.clone(), format!("\u{feff}{text}")]) {
        for bytes in [text.clone().into(), utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes)] {
            for name in ["a.JSONL", "no-ending"] {
                assert_eq!(desk.digest(name, &bytes), twin, "{text}");
            }
        }
    }
}

#[test]
fn a_character_may_straddle_any_buffer() {
    let desk = Desk::new();
    let text = json!({"image_path": "0.png", "text": "a🧾é".repeat(5000)}).to_string();
    assert_eq!(desk.digest("wide.jsonl", utf16(&text, u16::to_le_bytes)), desk.digest("clean.jsonl", &text));
}

#[test]
fn a_broken_line_takes_no_other_with_it() {
    let desk = Desk::new();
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
    let faults = desk.faults(&desk.write("a.jsonl", lines.join(&b"\r\n"[..])));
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
    desk.refuses("a.jsonl", half_a_pair, &["a.jsonl:2: this is not UTF-8"]);
}

#[test]
fn a_fault_in_an_array_names_its_line() {
    let desk = Desk::new();
    desk.refuses(
        "a.json",
        format!("[\n{FIRST},\n{{\n\"text\":\noops}},\n{SECOND}]"),
        &["a.json:3: this is not JSON", "line 5"],
    );
    desk.refuses("a.json", format!("[{FIRST},{SECOND},7]"), &["a.json:1, record 3: this is not a JSON object"]);
    desk.refuses("a.json", format!("[{FIRST},\n{SECOND}"), &["a.json", "cut short"]);
    desk.refuses("a.json", format!("[7,\n{}", &SECOND[..20]), &["line 2 has no end", "a.json:1: this is not"]);
    desk.refuses("a.json", "[ ]", &["no records"]);
    desk.refuses("a.json", "", &["no records"]);
}

#[test]
fn a_few_bad_records_are_listed_and_many_are_summed_up_by_cause() {
    let desk = Desk::new();
    let missing = |count| {
        let records = (0..count).map(|number| json!({"image_path": format!("no-{number}.png"), "text": "a"}));
        String::from_iter(records.map(|record| format!("{record}\n")))
    };
    assert_eq!(desk.faults(&desk.write("a.jsonl", missing(50))).lines().count(), 50);
    let faults = desk.faults(&desk.write("a.jsonl", format!("{}{FIRST}\n7\n", missing(10_000))));
    assert_eq!(faults.lines().count(), 5, "{faults}");
    assert_mentions(&faults, &["a.jsonl:1: ", "no-2.png", "10000 records have this cause", "a.jsonl:10002: "]);
    assert!(!desk.faults(&desk.write("a.jsonl", r#"{"image_path": "\u001b[2J", "text": "a"}"#)).contains('\u{1b}'));
}

#[test]
fn a_record_past_a_limit_is_refused() {
    let desk = Desk::new();
    let answer = |json: String| format!("{{\"image_path\": \"0.png\", \"text\": {json}}}\n7");
    let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
    assert!(!desk.faults(&desk.write("a.jsonl", answer(nested(63)))).contains(":1:"));
    for (json, cause) in [
        (nested(100_000), "64 levels"),
        (format!("[{}1]", "1,".repeat(100_000)), "100000 values"),
        (format!("{:?}", "a".repeat(5 << 20)), "4 MiB"),
        (format!("\"{}\"", "a".repeat(64 << 20)), "64 MiB"),
    ] {
        desk.refuses("a.jsonl", answer(json), &["a.jsonl:1: ", cause, "a.jsonl:2: "]);
    }
    desk.refuses("a.json", "[".repeat(100_000), &["64 levels"]);
    let turns = vec![json!({"role": "user", "content": "a"}); 1001];
    desk.refuses("a.jsonl", json!({"messages": turns}).to_string(), &["1000 messages"]);
}

#[test]
fn other_kinds_of_file_are_named() {
    let desk = Desk::new();
    desk.refuses("a.xlsx", b"PK\x03\x04\x14\0", &["a.xlsx", "save the sheet as CSV"]);
    desk.refuses("a.jsonl.gz", b"\x1f\x8b\x08\0", &["compressed"]);
    desk.refuses("a.jsonl", b"\xff\xfe\0\0{\0\0\0", &["UTF-32"]);
    desk.refuses("a.parquet", "version https://git-lfs.github.com/spec/v1\n", &["git lfs pull"]);
}

#[test]
fn pythons_nan_is_a_missing_value() {
    let desk = Desk::new();
    let record = |answer: &str| format!(r#"{{"image": "0.png", "n": NaN, "text": {answer}}}"#);
    assert!(desk.shown(record(r#""é \" NaN""#)).ends_with("⟦é \" NaN⟧"));
    assert!(desk.shown(record("[NaN,Infinity,-Infinity]")).ends_with("⟦[null, Infinity, -Infinity]⟧"));
    desk.refuses("a.jsonl", record("NaN"), &["is empty"]);
    desk.refuses("a.jsonl", record("NaNaN"), &["not JSON"]);
}

#[test]
fn records_inside_an_object_are_told_to_come_out() {
    let desk = Desk::new();
    let wrapped = |count| format!("{{\"version\": 1, \"data\": [{}]}}", vec![SECOND; count].join(","));
    desk.refuses("a.json", wrapped(2), &["inside \"data\"", "save their list alone"]);
    desk.refuses("a.json", wrapped(60_000), &["save their list alone"]);
    desk.refuses("a.json", r#"{"scan": "0.png", "lines": [{"text": "a"}]}"#, &["data.answer_column"]);
}
