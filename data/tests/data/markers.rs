//! What names an image, or marks its place, inside a user's text.

use serde_json::{Value, json};

use crate::harness::{DataFolder, chat};

fn record(question: impl Into<Value>, images: &[&str]) -> String {
    json!({"messages": chat(question, "Yes"), "images": images}).to_string()
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

#[test]
fn a_path_in_the_text_is_the_image() {
    let data = DataFolder::new();
    data.copy("1.png", "scans/a (1).png");
    let twin = data.digest("twin.jsonl", record("See <image> now", &["1.png"]));
    for name in [
        "<|vision_start|>1.png<|vision_end|>",
        "<|vision_start|> scans/a (1).png\n<|vision_end|>",
        "<img>1.png</img>",
        "<image>1.png</image>",
        "![](1.png)",
        "![A scan](scans/a%20(1).png \"March\")",
        "![](<scans/a (1).png>)",
        "<img src=\"1.png\">",
        "<IMG alt='a' SRC='scans/a (1).png' />",
        "<img src=1.png/>",
    ] {
        let question = format!("See {name} now");
        assert_eq!(data.digest("a.jsonl", record(&*question, &[])), twin, "{name}");
        assert_eq!(data.digest("a.jsonl", record(json!([text(&question)]), &[])), twin, "{name}");
        assert_eq!(data.digest("a.jsonl", json!({"question": question, "answer": "Yes"}).to_string()), twin, "{name}");
    }
    for name in ["![](1.png)", "<img>1.png</img>"] {
        assert_eq!(data.digest("a.jsonl", record(format!("See {name} now"), &["1.png"])), twin, "{name}");
    }
}

#[test]
fn other_trainers_markers_place_the_image() {
    let data = DataFolder::new();
    let twin = data.digest("twin.jsonl", record("See <image> now", &["1.png"]));
    let markers = "<image> <|image|> <|image_1|> <image_1> <image_00> <IMAGE> <start_of_image> <image_placeholder> \
                   [IMG] <|vision_start|><|image_pad|><|vision_end|> (<image>./</image>) <Img><ImageHere></Img> \
                   <|begin_of_image|><|image|><|end_of_image|> <|image_pad|> <image/> <im_start><image><im_end> \
                   <|image_start|><|image|><|image_end|> <img></img> \
                   <fake_token_around_image><image><fake_token_around_image>";
    for marker in markers.split(' ') {
        let question = format!("See {marker} now");
        assert_eq!(data.digest("a.jsonl", record(&*question, &["1.png"])), twin, "{marker}");
        assert_eq!(data.digest("a.jsonl", record(json!([text(&question)]), &["1.png"])), twin, "{marker}");
    }
    let image = json!({"type": "image"});
    assert_eq!(data.digest("a.jsonl", record(json!([image, text("See <|image|> now")]), &["1.png"])), twin);
    assert!(data.shown(record(json!([text("<image>\nRead"), image]), &["1.png"])).starts_with("user\n▣Read\n"));
    let llava = json!([{"from": "human", "value": "<|image|>\nRead"}, {"from": "gpt", "value": "Yes"}]);
    assert!(data.shown(json!({"conversations": llava, "image": "1.png"})).starts_with("user\n▣Read\n"));
}

#[test]
fn an_index_or_a_number_chooses_the_image() {
    let data = DataFolder::new();
    let twin = data.digest("twin.jsonl", record("<image>a<image>", &["1.png", "0.png"]));
    let at = |index: usize| json!({"type": "image", "index": index, "text": null});
    for question in [
        json!([at(1), text("a"), at(0)]),
        json!([at(2), text("a"), at(1)]),
        json!("<|image_2|>a<|image_1|>"),
        json!("<image 2>a<image 1>"),
        json!("![](1.png)a![](0.png)"),
    ] {
        assert_eq!(data.digest("a.jsonl", record(question.clone(), &["0.png", "1.png"])), twin, "{question}");
    }
    let columns = json!({"image_2": "0.png", "image_1": "1.png", "image_3": null, "question": "<image 1>a<image 2>", "answer": "Yes"});
    assert_eq!(data.digest("a.jsonl", columns.to_string()), twin);
    for question in [json!([at(0), at(0)]), json!([at(0), at(2)]), json!([at(1), {"type": "image"}, at(0)])] {
        data.refuses("a.jsonl", record(question, &["0.png", "1.png"]), &["with the index", "names 2"]);
    }
}

#[test]
fn a_marker_or_a_link_that_is_only_spoken_of_stays_text() {
    let data = DataFolder::new();
    for (question, images, shown) in [
        ("Write figures as ![alt](figure.png)", &["0.png"][..], "▣Write figures as ![alt](figure.png)"),
        ("<image>Is <image 1> a bill?", &["0.png"], "▣Is <image 1> a bill?"),
        (
            "What is `<|image|>`, or ```\n<img src=\"0.png\">```",
            &[],
            "What is `<|image|>`, or ```\n<img src=\"0.png\">```",
        ),
        ("Rename logo.png", &[], "Rename logo.png"),
        ("<image>Mark figures as [IMG].", &["0.png"], "▣Mark figures as [IMG]."),
        ("<image>Write <img src=\"0.png\">", &["0.png"], "▣Write <img src=\"0.png\">"),
        ("Describe it inside the <img></img> tag", &["0.png"], "▣Describe it inside the <img></img> tag"),
        ("Use <img>description</img> tags", &["0.png"], "▣Use <img>description</img> tags"),
    ] {
        assert_eq!(data.shown(record(question, images)), format!("user\n{shown}\nassistant\n⟦Yes⟧"));
    }
}

#[test]
fn a_record_that_seems_to_name_an_image_is_not_trained_without_it() {
    let data = DataFolder::new();
    for (question, images, cause) in [
        (json!("<|image|>Read"), &[][..], "marks an image's place"),
        (json!([text("<image>Read")]), &[], "marks an image's place"),
        (json!("![](gone.png)"), &[], "gone.png"),
        (json!("Read 0.png, please"), &[], "names \"0.png\", which the model would not see"),
        (json!("<pic>0.png</pic>"), &[], "names \"0.png\""),
        (json!("Read https://example.com/a.jpg?key=1"), &[], "names \"https://example.com/a.jpg\""),
        (json!("Compare with ![](1.png)"), &["0.png"], "names \"1.png\""),
        (json!("<img>1.png</img>"), &["0.png"], "either in the messages or under"),
    ] {
        data.refuses("a.jsonl", record(question, images), &["a.jsonl:1: ", cause]);
    }
}

#[test]
fn an_image_in_the_system_message_is_not_lost() {
    let record = json!({"system": "The form is <img>0.png</img>", "messages": chat("Who?", "Alder")});
    DataFolder::new().refuses("a.jsonl", record.to_string(), &["names \"0.png\", which the model would not see"]);
}
