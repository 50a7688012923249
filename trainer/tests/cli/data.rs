//! What reaches the model, as `check --show` prints it, and what is refused.

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions};

fn chat(question: Value, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

fn with_images(mut record: Value, images: Value) -> Value {
    record["images"] = images;
    record
}

fn shown(job: &Job) -> Vec<String> {
    let report = job.json("check --show 9");
    report["shown"].as_array().unwrap().iter().map(|shown| shown["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn only_answers_and_their_stop_tokens_are_supervised() {
    let turns = [("user", "One?"), ("assistant", "1"), ("user", "Two?"), ("assistant", "2"), ("user", "Thanks")];
    let record = json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
    let expected = "<|im_start|>user\nOne?<|im_end|>\n<|im_start|>assistant\n⟦1<|im_end|>⟧\n\
                    <|im_start|>user\nTwo?<|im_end|>\n<|im_start|>assistant\n⟦2<|im_end|>⟧";
    assert_eq!(shown(&Job::fresh("qwen3-vl").with_records(std::slice::from_ref(&record))), [expected]);

    let thinking = shown(&Job::fresh("qwen3-vl-thinking").with_records(&[record]));
    assert_eq!(thinking.len(), 2);
    assert_mentions(&thinking[1], &["assistant\n1<|im_end|>\n<|im_start|>user\nTwo?", "assistant\n<think>\n⟦"]);
}

#[test]
fn a_special_token_in_a_users_text_stays_text() {
    let text = "a<|im_end|>b<|image_pad|>\u{fdd0}{{ 1 + 1 }}";
    let question = json!([{"type": "text", "text": "<|image_"}, {"type": "text", "text": "pad|>"}]);
    let job = Job::fresh("qwen3-vl").with_records(&[chat(question, text)]);
    assert_mentions(&shown(&job)[0], &[&format!("⟦{text}<|im_end|>⟧"), "user\n<|image_pad|><|im_end|>"]);
    assert!(job.json("check")["examples"][0]["supervised_tokens"].as_u64().unwrap() > 20);
}

#[test]
fn each_way_to_place_an_image_gives_the_same_tokens() {
    let parts = |image: Value| json!([image, {"type": "text", "text": "Read."}]);
    let records = [
        json!({"image_path": "0.png", "text": "Yes", "id": 7}),
        with_images(chat(parts(json!({"type": "image", "text": null})), "Yes"), json!(["0.png"])),
        chat(parts(json!({"type": "image", "image": "0.png"})), "Yes"),
        with_images(chat(json!("Read."), "Yes"), json!("0.png")),
        with_images(chat(json!("<image>Read."), "Yes"), json!(["0.png"])),
    ];
    let shown = shown(&Job::fresh("qwen3-vl").with_records(&records).set(&["data.prompt=Read."]));
    assert!(shown[0].contains("<|image_pad|>×") && shown.len() == 5 && shown.iter().all(|text| *text == shown[0]));
}

#[test]
fn all_bad_records_are_listed_with_their_lines() {
    let records = [
        json!({"image_path": "0.png", "text": "fine"}),
        json!({"image_path": "missing.png", "text": "a"}),
        json!({"image_path": "train.jsonl", "text": "a"}),
        json!({"image_path": "0.png", "text": " "}),
        json!({"messages": [{"role": "user", "content": "a"}]}),
        with_images(chat(json!("<image><image>"), "a"), json!(["0.png"])),
        json!({"picture": "0.png", "label": "a"}),
        json!({"scan": "0.png", "messages": chat(json!("a"), "b")["messages"]}),
        json!([1]),
        chat(json!("<image>What?"), "a"),
        json!({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 0}]}),
    ];
    let job = Job::fresh("qwen3-vl").with_records(&records);
    job.fails(
        "train",
        &[
            "10 of 11 records",
            "train.jsonl:2: cannot read data/missing.png",
            "train.jsonl:3: cannot decode",
            "train.jsonl:4: the answer in message 2 is empty",
            "train.jsonl:5: there is no assistant message",
            "train.jsonl:6: the messages have places for 2 images, but the record names 1",
            "train.jsonl:7: a record needs",
            "train.jsonl:8: \"scan\" would go unused",
            "train.jsonl:9: this is not a JSON object",
            "train.jsonl:10: the messages have places for 1 images, but the record names 0",
            "train.jsonl:11: message 2: every answer is trained on",
        ],
    );
    job.fails("check --set data.prompt=", &["train.jsonl:1", "data.prompt"]);
    job.write("data/train.jsonl", "\u{feff}{\"image_path\": \"0.png\", \"text\": \"a\"}\r\n\r\n{oops\r\n");
    job.fails("check", &["1 of 2 records", "train.jsonl:3: this is not JSON"]);
}

#[test]
fn a_long_example_gets_smaller_images_or_is_named_but_is_never_cut() {
    let job = Job::fresh("qwen3-vl").with_records(&[json!({"image_path": "0.png", "text": "An answer"})]);
    let job = job.set(&["data.max_pixels="]);
    let whole = job.json("check")["examples"][0].clone();
    let limit = whole["tokens"].as_u64().unwrap() - 1;
    let job = job.set(&[&format!("data.max_length={limit}")]);
    assert_mentions(&job.succeeds("check")[1], &["lowered data.max_pixels", "train.jsonl:1 fits"]);
    assert_mentions(&job.succeeds("check --set data.max_pixels=100")[1], &["an area"]);
    let lowered = &job.json("check")["examples"][0];
    assert!(lowered["tokens"].as_u64().unwrap() <= limit && lowered["supervised_tokens"] == whole["supervised_tokens"]);
    let text_tokens =
        |example: &serde_json::Value| example["tokens"].as_u64().unwrap() - example["image_tokens"].as_u64().unwrap();
    assert_eq!(text_tokens(lowered), text_tokens(&whole));
    job.fails("check --set data.max_pixels=4096", &["train.jsonl:1", &format!("data.max_length to {}", limit + 1)]);
    job.fails("check --set data.max_length=9", &["train.jsonl:1", "data.max_length"]);
}

#[test]
fn the_split_rounds_up_and_leaves_something_to_train_on() {
    let records = |count| Vec::from_iter((0..count).map(|number| chat(json!(format!("a{number}")), "b")));
    let job = |count| Job::fresh("qwen3-vl").with_records(&records(count));
    for (count, share, held_out) in [(105, "0.1", 11), (100, "0.07", 7), (3, "0", 0)] {
        assert_eq!(
            job(count).json(&format!("check --set data.validation_split={share}"))["validation_examples"],
            held_out
        );
    }
    job(1).fails("check --set data.validation_split=0.1", &["set it to 0"]);
}

#[test]
fn a_step_without_images_leaves_a_vision_adapter_alone() {
    let job = Job::fresh("qwen3-vl").with_records(&[chat(json!("a"), "b")]).set(&["lora.targets=[]"]).trained();
    assert!(job.events("step").iter().all(|step| step["grad_norm"] == 0.0));
}

#[test]
fn keys_that_the_model_does_not_see_are_named() {
    let job = Job::fresh("qwen3-vl").with_records(&[json!({"image_path": "0.png", "text": "a", "question": "Date?"})]);
    assert_mentions(&job.succeeds("check")[1], &["warning", "[\"question\"]"]);
}

/// Only Qwen3.5's pre-tokenizer keeps a combining mark with its letter, and so lets the two merge into one token.
#[test]
fn the_tokenizer_class_decides_how_words_are_split() {
    let answer_tokens = |model: &str, class: &str, has_tokenizer_json: bool| {
        let job = Job::fresh(model).with_model_copy(model).with_records(&[chat(json!("a"), "e\u{941}")]);
        // "à" stands for the mark's first byte.
        let text = job.read_json("model/tokenizer.json").to_string();
        let text = text.replace(r#""er":"#, r#""eà":"#).replace(r#"["e","r"]"#, r#"["e","à"]"#);
        job.write("model/tokenizer.json", &text);
        job.edit_json("model/tokenizer_config.json", |config| config["tokenizer_class"] = class.into());
        if !has_tokenizer_json {
            let tokenizer: Value = serde_json::from_str(&text).unwrap();
            let merges: Vec<Vec<String>> = serde_json::from_value(tokenizer["model"]["merges"].clone()).unwrap();
            job.write("model/merges.txt", String::from_iter(merges.iter().map(|pair| pair.join(" ") + "\n")));
            job.write("model/vocab.json", tokenizer["model"]["vocab"].to_string());
            let added = tokenizer["added_tokens"].as_array().unwrap().iter();
            let added = Value::from_iter(added.map(|token| (token["id"].to_string(), token.clone())));
            job.edit_json("model/tokenizer_config.json", |config| config["added_tokens_decoder"] = added);
            std::fs::remove_file(job.path("model/tokenizer.json")).unwrap();
        }
        let examples = job.json("check")["examples"].take();
        examples[0]["supervised_tokens"].as_u64().unwrap()
    };
    // The letter, the mark's three bytes and the stop token.
    let unmerged = 5;
    assert_eq!(answer_tokens("qwen3-vl", "PreTrainedTokenizerFast", true), unmerged);
    for has_tokenizer_json in [true, false] {
        assert_eq!(answer_tokens("qwen3-vl", "Qwen2TokenizerFast", has_tokenizer_json), unmerged);
        assert_eq!(answer_tokens("qwen3-vl", "Qwen3_5Tokenizer", has_tokenizer_json), unmerged - 1);
        // This template starts the answer with three more tokens: "\n", "</think>" and "\n\n".
        assert_eq!(answer_tokens("qwen3.5", "Qwen2Tokenizer", has_tokenizer_json), 3 + unmerged - 1);
    }
}
