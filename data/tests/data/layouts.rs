//! Other trainers' layouts, and the ways to name an image.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{DataFolder, chat, question, shared};

fn share_gpt(question: &str) -> Value {
    json!([{"from": "human", "value": question}, {"from": "gpt", "value": "Yes"}])
}

#[test]
fn each_layout_gives_the_twins_example() {
    let data = DataFolder::new();
    let bytes = fs::read(data.path("0.png")).unwrap();
    let text = json!({"type": "text", "text": "Read."});
    let copy = data.write("scans/caf\u{e9} 1.png", &bytes);
    let base64 = BASE64_STANDARD.encode(&bytes);
    let open_ai =
        |url: &str| json!({"messages": chat(json!([{"type": "image_url", "image_url": {"url": url}}, text]), "Yes")});
    let parts = |image: Value| json!({"messages": chat(json!([image, text]), "Yes")});
    let turns = chat("Read.", "Yes");
    let yes = json!([{"type": "text", "text": "Yes"}]);
    let records = [
        json!({"messages": turns, "image": "0.png"}),
        json!({"messages": chat(json!([{"type": "image"}, text]), yes.clone()), "images": ["0.png"]}),
        json!({"messages": chat(json!([{"image": "0.png"}, {"text": "Read."}]), json!([{"text": "Yes"}]))}),
        json!({"messages": chat(json!([{"type": "input_image", "image_url": "0.png"}, text]), "Yes")}),
        open_ai("0.png"),
        open_ai(&format!("file://{}", copy.display()).replace(' ', "%20")),
        open_ai(&format!("data:image/jpeg;base64,{base64}")),
        json!({"conversations": share_gpt("<image>Read."), "images": ["0.png"], "system": "", "tools": "[]"}),
        json!({"id": 1, "conversations": share_gpt("<image>\nRead."), "image": "0.png"}),
        json!({"prompt": "Read.", "completion": "Yes", "images": "0.png"}),
        json!({"prompt": [turns[0]], "completion": [turns[1]], "images": ["0.png"]}),
        json!({"instruction": "<image>Read.", "input": "", "output": "Yes", "history": [], "images": ["0.png"]}),
        json!({"Question": "Read.", "ANSWER": "Yes", "Image": {"bytes": null, "path": "0.png"}}),
        json!({"file_name": "scans\\caf\u{e9} 1.png", "caption": "Yes"}),
        json!({"image": " scans/cafe\u{301} 1.png", "text": "Yes"}),
        json!({"image": base64, "text": "Yes"}),
        parts(json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64}})),
        parts(json!({"type": "image", "source": {"type": "url", "url": "0.png"}})),
        parts(json!({"image": {"format": "png", "source": {"bytes": base64}}})),
        parts(json!({"type": "file", "file": {"filename": "a", "file_data": format!("data:;base64,{base64}")}})),
        json!({"contents": [
            {"role": "user", "parts": [{"inline_data": {"mime_type": "image/png", "data": base64}}, {"text": "Read."}]},
            {"role": "model", "parts": [{"text": "Yes"}]}]}),
        json!({"messages": chat(json!([{"type": "image"}, text]).to_string(), yes.to_string()), "image": "0.png"}),
        json!({"messages": chat("Read.", yes.to_string()), "image": "0.png"}),
        json!({"question": json!([{"image": "0.png"}, {"text": "Read."}]).to_string(), "answer": "Yes"}),
        json!({"image": "0.png", "conversation": [{"human": "Read.", "assistant": "Yes"}]}),
        json!({"image": "0.png", "conversation": [{"system": "", "input": "<image>Read.", "output": "Yes"}]}),
        json!({"image": "0.png", "conversations": [["Read.", "Yes"]]}),
        json!({"qa": json!([{"question": "Read.", "answer": "Yes", "image": "0.png"}]).to_string()}),
        json!({"image": "0.png", "prefix": "Read.", "suffix": "Yes"}),
        json!({"image": "0.png", "text": ["Yes"]}),
        json!({"image": "0.png", "human": "Read.", "assistant": "Yes"}),
        json!({"texts": [{"image": "0.png", "user": "Read.", "assistant": "Yes"}]}),
        json!({"image": "0.png", "answers": ["Yes", "Yes"]}),
        json!({"image": "0.png", "answers": "[\"Yes\"]"}),
        json!({"image": "0.png", "answers": [{"answer": "Yes", "answer_id": 1}]}),
        json!({"image": "0.png", "answer": "Yes", "answers": ["No"]}),
        json!({"image": "0.png", "ground_truth": r#"{"gt_parses": [{"question": "Read.", "answer": "Yes"}]}"#}),
        json!({"image_path": "0.png", "images": ["1.png"], "text": "Yes", "answer": "No", "question": "Date?"}),
    ];
    let twin = json!({"image_path": "0.png", "text": "Yes"});
    assert_eq!(data.shown(&twin), "user\n▣Read.\nassistant\n⟦Yes⟧");
    for record in records {
        assert_eq!(data.digest("a.jsonl", record.to_string()), data.digest("twin.jsonl", twin.to_string()), "{record}");
    }
}

#[test]
fn system_history_and_a_prompts_turns_take_their_places() {
    let data = DataFolder::new();
    let alpaca = json!({"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"});
    assert_eq!(data.shown(alpaca), "system\nS\nuser\na\nassistant\n⟦b⟧\nuser\nc\nd\nassistant\n⟦e⟧");
    assert_eq!(
        data.shown(json!({"conversations": share_gpt("a"), "system": "S"})),
        "system\nS\nuser\na\nassistant\n⟦Yes⟧"
    );
    for history in [json!([["a", "b"]]), json!("[[\"a\", \"b\"]]"), chat("a", "b"), json!([{"user": "a", "bot": "b"}])]
    {
        let record = json!({"System Prompt": "S", "history": history, "query": "c", "response": "d", "image": "0.png"});
        assert_eq!(data.shown(record), "system\nS\nuser\n▣a\nassistant\n⟦b⟧\nuser\nc\nassistant\n⟦d⟧");
    }
    let native = json!({"system": "S", "image_path": "0.png", "text": "a", "history": "A smoker"});
    assert_eq!(data.shown(native), "system\nS\nuser\n▣Read.\nassistant\n⟦a⟧");
    let pairs = json!({"texts": [{"system": "S", "user": "a", "assistant": "b"}, {"user": "c", "assistant": "d"}]});
    assert_eq!(data.shown(pairs), "system\nS\nuser\na\nassistant\n⟦b⟧\nuser\nc\nassistant\n⟦d⟧");
    let earlier = chat("a", "b");
    let last = chat("c", "d");
    let completion = json!({"prompt": [earlier[0], earlier[1], last[0]], "completion": [last[1]]});
    assert_eq!(data.shown(completion), "user\na\nassistant\nb\nuser\nc\nassistant\n⟦d⟧");
}

#[test]
fn named_columns_are_used() {
    let mut data = DataFolder::new();
    let record = json!({"Scan": "0.png", "text": "Date?", "Antwort": "May", "answer": "June"});
    data.refuses("a.jsonl", record.to_string(), &["\"text\", \"answer\"", "data.answer_column"]);
    (data.options.prompt_column, data.options.answer_column) = (Some("text".into()), Some("antwort".into()));
    data.refuses("a.jsonl", record.to_string(), &["\"Scan\" would go unused", "data.image_column"]);
    data.options.image_column = Some("scan".into());
    assert_eq!(data.shown(&record), "user\n▣Date?\nassistant\n⟦May⟧");
    assert_eq!(data.digest("a.csv", "Scan;Text;Antwort\n0.png;Date?;May"), data.digest("a.jsonl", record.to_string()));
    data.options.image_column = Some("scna".into());
    data.refuses("a.jsonl", record.to_string(), &["data.image_column is \"scna\"", "\"Scan\""]);

    let mut data = DataFolder::new();
    data.options.messages_column = Some("dialog".into());
    data.options.image_column = Some(String::new());
    assert_eq!(data.shown(json!({"dialog": chat("a", "b"), "image": "0.png"})), "user\na\nassistant\n⟦b⟧");
}

#[test]
fn an_answer_in_json_keeps_its_key_order_and_number_spelling() {
    let data = DataFolder::new();
    let written = r#"{"z":12.50,  "type":"text","a":[1E+3,-0,12345678901234567890123,null,true],"\u00e9":{}}"#;
    let expected = r#"⟦{"z": 12.50, "type": "text", "a": [1E+3, -0, 12345678901234567890123, null, true], "é": {}}⟧"#;
    assert!(data.shown(format!(r#"{{"image_path": "0.png", "text": {written}}}"#)).ends_with(expected));
    assert!(data.shown(json!({"messages": chat("a", "@")}).to_string().replace("\"@\"", written)).ends_with(expected));
    assert!(data.shown(json!({"messages": chat("a", json!([{"type": "fee"}]))})).ends_with(r#"⟦[{"type": "fee"}]⟧"#));
    let blocks = r#"[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]"#;
    assert!(data.shown(format!(r#"{{"image": "0.png", "answer": {blocks}}}"#)).ends_with(&format!("⟦{blocks}⟧")));
    assert!(data.shown(r#"{"image_path": "0.png", "text": 7.10}"#).ends_with("⟦7.10⟧"));
}

#[test]
fn a_marker_in_an_answer_stays_text() {
    let turns = json!([{"from": "human", "value": "<image>a"}, {"from": "gpt", "value": "<image>\nb"}]);
    assert_eq!(
        DataFolder::new().shown(json!({"conversations": turns, "image": "0.png"})),
        "user\n▣a\nassistant\n⟦<image>\nb⟧"
    );
}

#[test]
fn each_page_is_an_image() {
    let data = DataFolder::new();
    let pages = shared("fixtures/images/read/pages.tif");
    let record = |question| json!({"messages": chat(question, "b"), "images": [pages, "0.png"]});
    assert!(data.shown(record("<image>a<image>")).starts_with("user\n▣▣▣a▣\n"));
    assert!(data.shown(record("<image>a<image><image><image>")).starts_with("user\n▣a▣▣▣\n"));
    data.refuses(
        "a.jsonl",
        record("<image>").to_string(),
        &["places for 1 images, but the record names 2, with 4 pages"],
    );
}

#[test]
fn what_cannot_be_trained_as_it_is_meant_is_refused() {
    let data = DataFolder::new();
    let turns = chat("a", "b");
    for (record, cause) in [
        (json!({"messages": turns, "scan": ["0.PNG"]}), "\"scan\" would go unused"),
        (json!({"prompt": "a", "completion": "b", "photo": "17"}), "\"photo\" would go unused"),
        (json!({"conversations": share_gpt("<image><image>"), "image": "0.png"}), "places for 2 images"),
        (json!({"conversations": share_gpt("<video>"), "video": "a.mp4"}), "does not train on video"),
        (json!({"messages": chat(json!([{"type": "video", "video": "a.mp4"}]), "b")}), "does not train on video"),
        (json!({"conversations": [{"from": "observation", "value": "a"}]}), "does not train on tools"),
        (json!({"prompt": "a", "completion": "b", "label": false}), "marked as a bad one"),
        (json!({"prompt": "a", "chosen": "b", "rejected": "c"}), "a record needs"),
        (json!({"image": "0.png", "answer": ["a", "b"]}), "one answer or several"),
        (json!({"image": "0.png", "answers": ["a", "b"]}), "answers that differ"),
        (json!({"image": "0.png", "answers": {"text": ["a"], "answer_start": [1]}}), "not a list of strings"),
        (json!({"image": "0.png", "chosen": "b", "rejected": "c"}), "a record needs"),
        (json!({"image": "0.png", "question": "a", "id": 1, "solution": "c"}), "a record needs"),
        (json!({"image": "0.png", "text": {"gt_parses": [{"a": 1}, {"a": 2}]}}), "several answers"),
        (json!({"image": "0.png", "text": "{'a': None}"}), "json.dumps"),
        (json!({"image": "0.png", "answers": "['a']"}), "json.dumps"),
        (json!({"image": "0.png", "messages": chat("a", "[{'a': 1}]")}), "json.dumps"),
        (json!({"messages": chat("[{'type': 'image', 'image': '0.png'}]", "b")}), "json.dumps"),
        (json!({"image": "0.png", "query": "Find <ref-object>", "response": "b", "objects": "[1]"}), "\"objects\""),
        (json!({"messages": turns, "history": [["a", "b"]]}), "\"history\" stands beside"),
        (json!({"texts": [{"user": "a", "assistant": "b", "loss": false}]}), "remove \"loss\""),
        (json!({"image": "0.png", "image_back": "1.png", "text": "a"}), "\"image_back\" names another image"),
        (json!({"messages": chat("<img>0.png</img>", "b"), "image": "1.png"}), "\"image\" names another image"),
        (json!({"image": "0.png", "answer": null}), "is empty"),
        (json!({"text": "a"}), "no image"),
        (json!({"image": "data:image/png;base64,a", "text": "a"}), "base64"),
        (json!({"image": "data:,a", "text": "a"}), "cannot decode the embedded image"),
        (json!({"image": "s3://bucket/a.png", "text": "a"}), "download it"),
        (json!({"image": ".", "text": "a"}), "is not a file"),
    ] {
        data.refuses("a.jsonl", record.to_string(), &["a.jsonl:1: ", cause]);
    }
}

#[test]
fn a_messages_own_images_are_read() {
    let data = DataFolder::new();
    let yes = json!({"role": "assistant", "content": "Yes"});
    let twin = json!({"messages": chat("Read.", "Yes"), "images": ["1.png"]}).to_string();
    for question in [
        json!({"role": "user", "content": "Read.", "images": ["1.png"]}),
        json!({"role": "user", "content": [{"type": "image"}, {"text": "Read."}], "Image URL": {"url": "1.png"}}),
        json!({"from": "human", "value": "Read.", "image": "1.png", "loss": false}),
        json!({"from": "human", "value": "<image>\nRead.", "image": "1.png"}),
        json!({"from": "user", "value": "<img>1.png</img>Read."}),
    ] {
        let record = json!({"messages": [question, yes]}).to_string();
        assert_eq!(data.digest("a.jsonl", &record), data.digest("twin.jsonl", &twin), "{record}");
    }
    let later = json!({"role": "user", "content": "b", "images": ["0.png", "1.png"]});
    let record = json!({"messages": [{"role": "user", "content": "a"}, yes, later, yes]});
    assert_eq!(data.shown(record), "user\na\nassistant\n⟦Yes⟧\nuser\n▣▣b\nassistant\n⟦Yes⟧");
    let tagged = json!({"conversations": share_gpt("Picture 1: <img>0.png</img>\nUse <img> and </img>")});
    assert!(data.shown(tagged).starts_with("user\nPicture 1: ▣\nUse <img> and </img>\n"));
}

#[test]
fn what_a_message_says_beside_its_content_is_not_passed_over() {
    let data = DataFolder::new();
    for (turn, key, value, cause) in [
        (0, "attachment", json!(["0.png"]), "\"messages.attachment\" looks like an image"),
        (0, "photo", json!(17), "\"messages.photo\" looks like an image"),
        (0, "videos", json!(["a.mp4"]), "does not train on \"videos\""),
        (0, "content", json!([{"type": "text", "text": "a", "image": "0.png"}]), "\"content.image\" looks like"),
        (1, "images", json!(["0.png"]), "only the user's messages"),
        (1, "loss", json!(false), "remove \"loss\": false"),
        (1, "loss_scale", json!(0.5), "remove \"loss_scale\": 0.5"),
    ] {
        let mut turns = chat("a", "b");
        turns[turn][key] = value;
        data.refuses("a.jsonl", json!({"messages": turns}).to_string(), &[cause]);
    }
}

#[test]
fn a_pages_blocks_are_an_answer_in_json_and_parts_are_not() {
    let data = DataFolder::new();
    let shown = |content: &str| data.shown(json!({"messages": chat("a", "@")}).to_string().replace("\"@\"", content));
    for blocks in [
        r#"[{"type": "text", "bbox": [1, 2], "text": "b"}, {"type": "text", "text": "c"}]"#,
        r#"[{"type": "title", "text": "b", "page": 1}, {"type": "image", "page": 1}]"#,
    ] {
        assert!(shown(blocks).ends_with(&format!("⟦{blocks}⟧")));
    }
    for more in [r#""annotations": []"#, r#""index": null"#, r#""cache_control": {"type": "ephemeral"}"#] {
        assert!(shown(&format!(r#"[{{"type": "text", "text": "b", {more}}}]"#)).ends_with("⟦b⟧"), "{more}");
    }
}

#[test]
fn a_marker_in_the_configs_prompt_places_the_image_in_training_and_in_a_question() {
    let mut data = DataFolder::new();
    let pages = shared("fixtures/images/read/pages.tif");
    for (prompt, images, asked) in [
        ("See <image> now", vec![data.path("0.png")], "See ▣ now"),
        ("a<image>b<image>", vec![pages.clone(), data.path("1.png")], "a▣▣▣b▣"),
        ("a", vec![pages, data.path("1.png")], "▣▣▣▣a"),
    ] {
        data.options.prompt = Some(prompt.into());
        let record = json!({"images": images, "text": "?"});
        assert_eq!(data.shown(&record), format!("user\n{asked}\nassistant\n⟦?⟧"));
        assert_eq!(question(prompt, &images).unwrap().digest(), data.digest("a.jsonl", record.to_string()));
    }
    let refusal = |prompt, name| format!("{:#}", question(prompt, &[data.path(name)]).err().unwrap());
    assert!(refusal("<image><image>", "0.png").contains("places for 2 images"));
    assert!(refusal("a", "gone.png").contains("gone.png: "));
    data.refuses("a.jsonl", r#"{"image": "gone.png", "text": "a"}"#, &["gone.png (paths start at the data file)"]);
}

#[test]
fn donuts_wrapper_is_taken_off_wherever_it_stands() {
    let data = DataFolder::new();
    let wrapper = json!({"gt_parse": {"total": "4.20"}, "meta": {"image_id": 0}, "valid_line": []});
    let twin = data.twin(&[("0.png", r#"{"total": "4.20"}"#)]);
    for record in [
        json!({"image": "0.png", "ground_truth": wrapper}),
        json!({"image_path": "0.png", "text": wrapper.to_string()}),
        json!({"image": "0.png", "gt_parse": wrapper["gt_parse"]}),
        json!({"image": "0.png", "ground_truth": {"gt_parses": [wrapper["gt_parse"]]}}),
        json!({"image": "0.png", "messages": chat("Read.", wrapper.to_string())}),
        json!({"image": "0.png", "messages": chat("Read.", json!([{"type": "text", "text": wrapper.to_string()}]))}),
    ] {
        assert_eq!(data.digest("a.jsonl", record.to_string()), twin, "{record}");
    }
}
