//! `generate` and `eval --generate`, against the tokens that scripts/reference/make_goldens.py had from transformers.

use std::fs;

use serde_json::{Value, json};
use vlft_weights::files::read_json;

use crate::harness::{Job, assert_mentions, golden};

fn tokens(job: &Job, options: &str) -> Value {
    job.succeeds(&format!("eval --adapter init --data data/train.jsonl --generate{options}"));
    job.lines("out/predictions/eval.jsonl").iter().map(|line| line["tokens"].clone()).collect()
}

fn expected(case: &str) -> Value {
    read_json(&golden("cases").join(case).join("answers.json")).unwrap()
}

#[test]
fn greedy_tokens_equal_those_of_transformers() {
    for case in fs::read_dir(golden("cases")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        assert_eq!(tokens(&Job::with_adapter(&case), ""), expected(&case), "{case}");
    }
}

#[test]
fn log_probabilities_equal_those_of_transformers() {
    for case in ["all-experts-qwen3-vl", "gemma4-e", "glm5-next"] {
        let theirs: Vec<f64> = read_json(&golden("cases").join(case).join("logprobs.json")).unwrap();
        let ours = Job::with_adapter(case).json("generate --adapter init data/0.png")["logprobs"].take();
        let ours: Vec<f64> = serde_json::from_value(ours).unwrap();
        assert!(!ours.is_empty() && ours.len() == theirs.len());
        assert!(ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 1e-4), "{case}: {ours:?}, not {theirs:?}");
    }
}

#[test]
fn an_answer_does_not_depend_on_its_batch() {
    for case in ["qwen3-vl-moe", "qwen3.5", "gemma4-e", "glm5-next"] {
        assert_eq!(
            tokens(&Job::with_adapter(case), " --set generate.batch_size=3 --set train.packing=false"),
            expected(case)
        );
    }
    let job = Job::with_adapter("qwen3-vl-moe");
    let sampled = tokens(&job, " --temperature 1");
    assert_ne!(sampled, expected("qwen3-vl-moe"));
    assert_eq!(tokens(&job, " --temperature 1 --set generate.batch_size=1"), sampled);
    assert_ne!(tokens(&job, " --temperature 1 --set generate.seed=1"), sampled);
    assert_eq!(tokens(&job, " --temperature 1 --set generate.top_k=1"), expected("qwen3-vl-moe"));
}

#[test]
fn generate_asks_as_training_does() {
    for case in ["qwen2.5-vl", "qwen3-vl-thinking", "smolvlm"] {
        assert_eq!(
            Job::with_adapter(case).json("generate --adapter init data/0.png")["tokens"],
            expected(case)[0],
            "{case}"
        );
    }
    let job = Job::with_adapter("qwen3-vl");
    let text_only =
        job.command("generate --adapter init --json").args(["--prompt", "Was heißt 发票?"]).output().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&text_only.stdout).unwrap()["tokens"], expected("qwen3-vl")[2]);
    assert_mentions(&job.succeeds("generate --base data/0.png data/1.png --max-new-tokens 2")[1], &["cut off at 2"]);
    job.fails("generate data/0.png", &["train first", "--base"]);
    job.fails("generate --base data/none.png", &["none.png"]);
    job.fails("generate --base data/0.png --set data.prompt=", &["--prompt"]);
    job.fails("eval --base --data data/train.jsonl --generate --predictions data/train.jsonl", &["no predictions"]);
}

/// The tiny model learns two answers by heart, and is then asked for one of them with a field changed.
#[test]
fn what_was_learnt_is_scored_by_field() {
    let record = |question: &str, answer: &str| json!({"prompt": question, "completion": answer});
    let first = record("a", r#"{"x":1,"y":2}"#);
    let second = record("b", "<b>");
    let job = Job::fresh("qwen3-vl").with_records(&[first, second]).with_model_copy("qwen3-vl").set(&[
        "lora.rank=16",
        "lora.targets=['q_proj','k_proj','v_proj','o_proj','gate_proj','up_proj','down_proj']",
        "lora.vision_targets=",
        "train.max_steps=150",
        "train.save_every=0",
        "train.eval_every=0",
        "train.learning_rate=0.01",
        "data.validation=data/test.jsonl",
    ]);
    // The model takes these questions for those that it knows, and the split does not.
    let held_out = [("a§", r#"{"x":1,"y":2}"#), ("b§", "<b>"), ("a§§", r#"{"x":1,"y":3}"#)];
    job.write("data/test.jsonl", held_out.map(|(question, answer)| format!("{}\n", record(question, answer))).concat());
    job.edit_json("model/tokenizer.json", |tokenizer| {
        tokenizer["normalizer"] = json!({"type": "Replace", "pattern": {"String": "§"}, "content": ""});
    });
    assert_mentions(
        &job.succeeds("train")[0],
        &["fields right: 0.0% before, 75.0% after", "report.html", "vllm serve"],
    );
    let result = job.json("eval --generate");
    assert_eq!([&result["valid_json"], &result["field_accuracy"]], [1.0, 0.75]);
    assert_eq!(result["fields"], json!({"x": 1.0, "y": 0.5}));
    assert_eq!([&result["exact_match"], &result["character_error_rate"]], [2.0 / 3.0, 1.0 / 29.0]);
    assert_eq!(job.lines("out/predictions/eval.jsonl"), job.lines("out/predictions/step-150.jsonl"));
    assert_eq!(job.succeeds("generate --prompt b")[0], "<b>\n");
    let drafted = job.json("generate --prompt a");
    assert!(2 * drafted["passes"].as_u64().unwrap() <= drafted["tokens"].as_array().unwrap().len() as u64, "{drafted}");

    let page = fs::read_to_string(job.path("out/report.html")).unwrap();
    assert_mentions(&page, &["finished", "0.0% → 75.0%", "<ins>3</ins>", "<del>2</del>", "&lt;b&gt;"]);
    assert!(!page.contains("<b>") && !page.contains("refresh"));
    for page in [page, fs::read_to_string(job.path("out/predictions/eval.html")).unwrap()] {
        assert_mentions(&page, &["3 of 4", "most confident first"]);
        assert!(page.find("test.jsonl:3").unwrap() < page.find("test.jsonl:1").unwrap());
    }
    assert_eq!(result["estimates"]["field_accuracy"], json!({"part": 3, "whole": 4, "interval": [0.5, 1.0]}));
    assert_eq!(result["field_accuracy_interval"], json!([0.5, 1.0]));

    // The model is sure of what it has learnt, and of nothing else.
    job.write("new.jsonl", "{\"prompt\": \"a\"}\n");
    assert_mentions(&job.succeeds("predict new.jsonl --out answers.jsonl")[1], &["not calibrated"]);
    job.succeeds("predict new.jsonl --out base.jsonl --base --max-new-tokens 9");
    let [learnt, base] = ["answers.jsonl", "base.jsonl"].map(|name| job.lines(name).remove(0));
    assert!(["x", "y"].iter().all(|key| learnt["field_confidence"][key].as_f64() > Some(0.5)), "{learnt}");
    assert!(learnt["confidence"].as_f64() <= learnt["field_confidence"]["x"].as_f64() && base["confidence"] == 0.0);
    assert_mentions(&fs::read_to_string(job.path("out/adapter/README.md")).unwrap(), &["| 0.0% | 75.0% |"]);
}

/// Answers of different lengths, so that a slot is taken over while the others go on.
#[test]
fn a_slot_that_is_used_again_gives_the_answer_of_a_new_one() {
    for case in ["qwen3-vl", "qwen3.5"] {
        let record =
            |number: usize| json!({"prompt": "q".repeat(9 - number), "completion": "a ".repeat(number % 4 + 1)});
        let job = Job::case(case).set(&["train.max_steps=1", "data.validation=held-out.jsonl"]);
        job.write("held-out.jsonl", String::from_iter((0..8).map(|number| format!("{}\n", record(number)))));
        let [together, in_turns] = [8, 3].map(|size| {
            job.succeeds(&format!("train --overwrite --set generate.batch_size={size}"));
            job.lines("out/predictions/step-0.jsonl")
        });
        assert_eq!(in_turns, together, "{case}");
    }
}

#[test]
fn a_draft_saves_passes_and_changes_no_token() {
    for case in ["qwen2.5-vl", "qwen3-vl-moe", "qwen3.5", "qwen3.5-moe", "smolvlm", "gemma4-e", "glm5-next"] {
        let job = Job::with_adapter(case);
        let right: Vec<u32> = serde_json::from_value(expected(case)[0].take()).unwrap();
        let answer = |drafts: &[Vec<u32>], options: &str| {
            job.write("out/drafts.json", json!(drafts).to_string());
            job.json(&format!("generate --adapter init data/0.png{options}"))
        };
        let plain = answer(&[], "");
        assert_eq!(plain["tokens"], json!(right), "{case}");
        for wrong in [&[][..], &[2], &[5, 6, 13]] {
            let draft = right.iter().enumerate().map(|(at, id)| if wrong.contains(&at) { id ^ 1 } else { *id });
            let drafted = answer(&[draft.collect()], "");
            assert_eq!(drafted["tokens"], plain["tokens"], "{case}, wrong at {wrong:?}");
            let [ours, theirs] =
                [&drafted, &plain].map(|answer| answer["logprobs"].as_array().unwrap().iter().flat_map(Value::as_f64));
            assert!(ours.zip(theirs).all(|(a, b)| (a - b).abs() < 1e-4), "{case}, wrong at {wrong:?}");
            let passes = |answer: &Value| answer["passes"].as_u64().unwrap();
            assert!(!wrong.is_empty() || passes(&drafted) <= 5 && passes(&drafted) < passes(&plain), "{case}");
        }

        let sampled = answer(&[], " --temperature 1");
        let draft = serde_json::from_value(sampled["tokens"].clone()).unwrap();
        assert_eq!(answer(&[draft, vec![u32::MAX; 9]], " --temperature 1")["tokens"], sampled["tokens"], "{case}");
    }
}

/// Each step's `example_losses` are those of a step of that example alone, and the wrong label has the highest.
#[test]
fn the_report_names_the_training_example_with_the_wrong_label() {
    let record =
        |number| json!({"prompt": format!("q{number}"), "completion": if number == 4 { "zyx wv" } else { "a a a" }});
    let job = Job::fresh("qwen3-vl").with_records(&Vec::from_iter((1..=6).map(record))).set(&["lora.vision_targets="]);
    let first_losses = |options: &str| {
        job.succeeds(&format!("train --overwrite --set train.learning_rate=0 {options}"));
        job.events("step")
    };
    let together = first_losses("--set train.gradient_accumulation=6 --set train.max_steps=1");
    let alone = first_losses("--set train.gradient_accumulation=1 --set train.max_steps=6");
    for (number, step) in alone.iter().enumerate() {
        let [ours, theirs] = [&together[0]["example_losses"][number], &step["loss"]].map(|loss| loss.as_f64().unwrap());
        assert!((ours - theirs).abs() < 1e-4, "{ours}, not {theirs}");
    }
    job.succeeds("train --overwrite --set train.max_steps=18 --set train.learning_rate=0.01 --set data.shuffle=true");
    let page = fs::read_to_string(job.path("out/report.html")).unwrap();
    let list = page.split_once("highest loss").unwrap().1;
    assert!(list.split_once("train.jsonl:").unwrap().1.starts_with('4'), "{list}");
}

#[test]
fn the_calibration_is_stored_with_the_adapter_and_survives_a_resume() {
    let record = |number| json!({"prompt": format!("q{number}"), "completion": {"a": true, "b": false, "c": true}});
    let boolean = json!({"type": "boolean"});
    let schema = json!({
        "type": "object",
        "properties": {"a": boolean, "b": boolean, "c": boolean},
        "required": ["a", "b", "c"],
        "additionalProperties": false,
    });
    let job = Job::fresh("qwen3-vl").with_records(&Vec::from_iter((0..24).map(record)));
    job.write("schema.json", schema.to_string());
    let job = job.set(&["data.validation_split=0.5", "generate.schema=schema.json", "generate.max_new_tokens=400"]);
    assert_mentions(&job.succeeds("train")[0], &["calibrated on 36 held-out fields, in 12 answers"]);
    let calibration = job.read_json("out/adapter/vlft.json")["calibration"].take();
    fs::remove_dir_all(job.path("out/adapter")).unwrap();
    job.succeeds("train --resume");
    assert_eq!(job.read_json("out/adapter/vlft.json")["calibration"], calibration);

    // A random model gives each token about 1/300, but the schema leaves it two values to choose from.
    let accuracy = job.json("eval --generate")["field_accuracy"].as_f64().unwrap();
    assert_eq!(job.json("predict data/train.jsonl --out answers.jsonl")["is_calibrated"], true);
    let lines = job.lines("answers.jsonl");
    let chances = lines.iter().flat_map(|line| line["field_confidence"].as_object().unwrap().values());
    let mean = chances.flat_map(Value::as_f64).sum::<f64>() / 72.0;
    assert!((mean - accuracy).abs() < 0.15, "{mean}, not {accuracy}");
}
