//! `generate.schema`, on random models that would never write JSON by themselves.

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions};

#[test]
fn answers_follow_a_schema_file_greedily_and_sampled() {
    let schema = json!({
        "type": "object",
        "properties": {"paid": {"type": "boolean"}, "in": {"enum": ["€", "USD"]}},
        "required": ["paid", "in"],
        "additionalProperties": false,
    });
    for (case, options) in [
        ("qwen3-vl", ""),
        ("qwen2.5-vl", " --temperature 1 --set generate.top_k=9"),
        ("smolvlm", " --temperature 1"),
        ("gemma4", " --temperature 1"),
    ] {
        let job = Job::with_adapter(case).set(&["generate.schema=schema.json", "generate.max_new_tokens=500"]);
        job.write("schema.json", format!("\u{feff}{schema}"));
        job.succeeds(&format!("eval --base --data data/train.jsonl --generate{options}"));
        for line in job.lines("out/predictions/base.jsonl") {
            let answer: Value = serde_json::from_str(line["generated"].as_str().unwrap()).unwrap();
            assert!(
                answer["paid"].is_boolean()
                    && (answer["in"] == "€" || answer["in"] == "USD")
                    && line["cut_off"] == false
            );
        }
    }
}

#[test]
fn reasoning_is_not_held_to_the_schema() {
    let job = Job::with_adapter("qwen3-vl-thinking");
    job.write("schema.json", r#"{"type": "boolean"}"#);
    let [free, held] = ["none", "schema.json"]
        .map(|schema| job.json(&format!("generate --base data/0.png --set generate.schema={schema}")));
    // It cannot stop before it has answered.
    let [free, held] = [&free, &held].map(|answer| answer["tokens"].as_array().unwrap());
    assert!(free.len() > 9 && held.starts_with(free) && held.len() > free.len());
}

#[test]
fn the_adapter_records_the_inferred_schema_for_its_own_prompt() {
    let record = |number: usize| json!({"image": format!("{number}.png"), "text": {"secret": number == 1}});
    let job = Job::case("qwen3-vl").with_records(&[0, 1].map(record)).set(&["generate.max_new_tokens=300"]);
    assert_mentions(&job.succeeds("train --set generate.schema=AUTO")[0], &["response_format"]);
    let schema = json!({
        "type": "object",
        "properties": {"secret": {"type": "boolean"}},
        "required": ["secret"],
        "additionalProperties": false,
    });
    assert_eq!(job.read_json("out/adapter/vlft.json")["schema"], schema);
    assert_mentions(&std::fs::read_to_string(job.path("out/adapter/README.md")).unwrap(), &["response_format=schema"]);
    let is_held = |options: &str| {
        let answer = job.json(&format!("generate data/2.png{options}"));
        serde_json::from_str::<Value>(answer["text"].as_str().unwrap())
            .is_ok_and(|answer| answer["secret"].is_boolean())
    };
    assert!(is_held("") && is_held(" --base") && is_held(" --prompt Who? --set generate.schema=auto"));
    assert!(
        !is_held(" --set generate.schema=none --max-new-tokens 30") && !is_held(" --prompt Who? --max-new-tokens 30")
    );
}

#[test]
fn a_schema_that_cannot_be_followed_is_refused_before_training() {
    let job = Job::case("qwen3-vl").set(&["generate.schema=schema.json"]);
    job.fails("check", &["generate.schema", "schema.json"]);
    for (text, phrase) in [
        ("{", "not JSON"),
        (r#"{"total": "12.40"}"#, "not an answer"),
        (r#"{"type": "money"}"#, "cannot follow"),
        (r#"{"$ref": "other.json"}"#, "cannot follow"),
        (r##"{"$ref": "#"}"##, "cannot follow"),
        (r#"{"type": "integer", "minimum": 2, "maximum": 1}"#, "cannot follow"),
    ] {
        job.write("schema.json", text);
        job.fails("train", &["generate.schema", phrase]);
    }
    assert_mentions(&job.succeeds("check --set generate.schema=auto")[1], &["none applies"]);
}

#[test]
fn no_schema_is_inferred_that_would_forbid_the_spelling_of_the_labels() {
    for (answer, applies) in [
        (r#"{"to": "K\u00f6ln \ud83d\ude00"}"#, true),
        ("{\n    \"to\": [\n        1.50\n    ]\n}", true),
        (r#"{"on": "1\/2"}"#, false),
        (r#"{"Stra\u00dfe": "a"}"#, false),
        (r#"{"a":  1}"#, false),
    ] {
        let job = Job::case("qwen3-vl").with_records(&[json!({"image": "0.png", "text": answer})]);
        let [_, warnings] = job.succeeds("check --set generate.schema=auto");
        assert_eq!(!warnings.contains("train.jsonl:1"), applies, "{answer}: {warnings}");
    }
}

#[test]
fn the_card_s_request_allows_the_space_that_a_template_puts_before_the_answer() {
    for (case, is_spaced) in [("smolvlm", true), ("qwen3-vl", false)] {
        let job = Job::case(case).with_records(&[json!({"image": "0.png", "text": {"a": 1}})]);
        job.succeeds("train --set generate.schema=auto");
        let card = std::fs::read_to_string(job.path("out/adapter/README.md")).unwrap();
        assert!(card.contains("response_format=schema") && card.contains("const_string") == is_spaced, "{card}");
    }
}
