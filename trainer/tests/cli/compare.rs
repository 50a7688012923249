//! `compare`

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions};

fn compare(job: &Job, words: &str) -> String {
    let output = job.runs(&format!("compare {words}"));
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn shared_examples_are_paired_in_any_order() {
    let job = Job::case("qwen3-vl");
    let line = |number: usize, x: bool, y: bool| {
        let [expected, generated] =
            [json!({"x": true, "y": true}), json!({"x": x, "y": y})].map(|answer| answer.to_string());
        format!(
            "{}\n",
            json!({"place": "", "images": [format!("{number}.png")], "expected": expected, "generated": generated, "tokens": [], "cut_off": false})
        )
    };
    job.write("a.jsonl", String::from_iter((0..42).map(|number| line(number, number % 2 == 0, number != 7))));
    job.write("b.jsonl", String::from_iter((0..40).rev().map(|number| line(number, true, number != 8 && number != 9))));
    let result: Value = serde_json::from_str(&compare(&job, "a.jsonl b.jsonl --json")).unwrap();
    assert_eq!([&result["examples"], &result["only_in_a"], &result["only_in_b"]], [40, 2, 0]);
    let [x, y] = ["x", "y"].map(|name| &result["fields"][name]);
    assert!(x["difference"] == 0.5 && x["is_within_noise"] == false && y["is_within_noise"] == true, "{result}");
    // The binomial's percentiles are 0.35 and 0.65.
    assert!(
        [0.35, 0.65]
            .iter()
            .zip(x["interval"].as_array().unwrap())
            .all(|(end, ours)| (ours.as_f64().unwrap() - end).abs() < 0.026)
    );
    assert_mentions(
        &compare(&job, "a.jsonl b.jsonl"),
        &["B is better   of \"x\"", "within noise  of \"y\"", "2 of A's"],
    );

    job.write("c.jsonl", line(99, true, true));
    assert_mentions(&compare(&job, "a.jsonl c.jsonl"), &["share no example"]);
    job.write("d.jsonl", r#"{"image_path": "0.png", "text": "a"}"#);
    assert_mentions(&compare(&job, "a.jsonl d.jsonl"), &["no scored answers", "d.jsonl:1"]);
}

#[test]
fn a_run_stands_for_its_adapter_s_answers() {
    let job = Job::with_adapter("qwen3-vl").set(&["data.validation_split=0.4", "generate.max_new_tokens=4"]).trained();
    job.succeeds("train --set train.output_dir=other --set train.max_steps=2");
    assert_mentions(&compare(&job, "out other/adapter"), &["step-3.jsonl", "step-2.jsonl", "within noise"]);
    for output in ["out", "other"] {
        job.succeeds(&format!("eval --generate --data data/train.jsonl --set train.output_dir={output}"));
    }
    assert_mentions(&compare(&job, "out other"), &["out/predictions/eval.jsonl", "other/predictions/eval.jsonl"]);
    job.succeeds("train --resume --set train.max_steps=4");
    assert_mentions(&compare(&job, "out other"), &["step-4.jsonl"]);
    assert_mentions(&compare(&job, "out data"), &["data has no scored answers"]);
}
