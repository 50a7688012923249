//! `predict`: its inputs, its three kinds of output, going on after a kill, and training on what it has written.

use std::fs;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions};

fn column(lines: &[Value], key: &str) -> Vec<Value> {
    lines.iter().map(|line| line[key].clone()).collect()
}

/// Each example as the model gets it, with its labels marked.
fn shown(job: &Job, file: &str) -> Vec<Value> {
    column(job.json(&format!("check --show 99 --set data.train={file}"))["shown"].as_array().unwrap(), "text")
}

/// A schema that leaves the model no choice.
fn answering(answer: &Value) -> Job {
    let job = Job::with_adapter("qwen3-vl").set(&["generate.schema=schema.json", "generate.max_new_tokens=2000"]);
    job.write("schema.json", json!({"const": answer}).to_string());
    job
}

#[test]
fn the_answers_are_those_that_eval_scores() {
    for case in ["qwen3-vl-moe", "qwen3-vl-thinking", "qwen3.5", "smolvlm", "gemma4-e", "glm5-next"] {
        let job = Job::with_adapter(case);
        job.succeeds("eval --adapter init --data data/train.jsonl --generate");
        job.succeeds(
            "predict data/train.jsonl data/0.png --adapter init --out answers.jsonl --set generate.batch_size=3",
        );
        let scored = job.lines("out/predictions/eval.jsonl");
        let lines = job.lines("answers.jsonl");
        assert_eq!(lines.len(), scored.len() + 1);
        for (line, scored) in lines.iter().zip(scored.iter().chain(&scored)) {
            assert_eq!(line["text"], scored["generated"].as_str().unwrap().trim(), "{case}");
            assert_eq!(line["cut_off"], scored["cut_off"]);
        }
        let keys = Vec::from_iter(lines[0].as_object().unwrap().keys());
        assert_eq!(keys, ["image_path", "text", "confidence", "field_confidence", "cut_off"]);
    }
}

#[test]
fn a_bad_document_is_reported_and_added_once_it_is_mended() {
    let job = Job::with_adapter("qwen3-vl");
    for (number, name) in ["scans/a.png", "scans/b c/#1.PNG", "scans/d", "scans/.hidden.png"].iter().enumerate() {
        job.write(name, fs::read(job.path(&format!("data/{number}.png"))).unwrap());
    }
    job.write("scans/c.jpg", "no image");
    job.write("scans/notes.txt", "BM is not BMP");
    let command = "predict scans --base --out results/answers.jsonl";
    job.fails(command, &["scans/c.jpg", "not JPEG", "without an answer: 1"]);
    let paths = || column(&job.lines("results/answers.jsonl"), "image_path");
    assert_eq!(paths(), ["../scans/a.png", "../scans/b c/#1.PNG", "../scans/d"]);
    job.write("scans/c.jpg", fs::read(job.path("data/3.png")).unwrap());
    let summary = job.json(command);
    assert_eq!([&summary["answered"], &summary["reused"]], [4, 3]);
    assert_eq!(paths()[2], "../scans/c.jpg");
    assert_eq!(job.json(&command.replace("--base", "--adapter init"))["reused"], 0);
    assert_eq!(job.lines("results/answers.set-aside-1.jsonl").len(), 4);
    assert!(!job.path("results/answers.set-aside-2.jsonl").exists());
    let page = fs::read_to_string(job.path("results/answers.jsonl.html")).unwrap();
    assert_mentions(&page, &["%231.PNG", "c.jpg", "data:image/jpeg"]);

    job.fails("predict none.png --base --out a.jsonl", &["none.png"]);
    job.fails("predict scans --base --out a.txt", &[".jsonl, .csv or .xlsx"]);
    job.write("empty/notes.md", "");
    job.fails("predict empty --base --out a.csv", &["no image or PDF"]);
    job.fails("predict scans --base --out a.csv --set data.prompt=", &["data.prompt"]);
    job.fails("predict scans --base --out a.csv --set data.max_length=9", &["a.png", "data.max_length", "not written"]);
    assert!(!job.path("a.csv").exists() && !job.path(".a.csv.vlft").exists());
}

#[test]
fn a_data_file_needs_no_answers() {
    let job = Job::with_adapter("qwen3-vl");
    job.succeeds("predict data/0.png --base --out expected.jsonl");
    let question = json!([{"role": "user", "content": [{"type": "image", "image": "0.png"}, {"type": "text", "text": "Read the invoice."}]}]);
    let embedded = format!(
        "data:image/png,{}",
        String::from_iter(fs::read(job.path("data/0.png")).unwrap().iter().map(|byte| format!("%{byte:02x}")))
    );
    for (name, text) in [
        ("a.jsonl", json!({"image_path": "0.png"}).to_string()),
        ("b.json", json!([{"image": "0.png", "text": null, "split": "train"}]).to_string()),
        ("c.csv", "image_path\n0.png\n".into()),
        ("d.csv", "file_name,shop,total\n0.png,,#N/A\n".into()),
        ("e.csv", "image_path,text\n0.png,\n".into()),
        ("f.jsonl", json!({"messages": question}).to_string()),
        ("g.json", json!([{"data": {"image": "0.png"}, "annotations": []}]).to_string()),
        ("h.jsonl", json!({"image": embedded}).to_string()),
    ] {
        job.write(&format!("data/{name}"), text);
        job.succeeds(&format!("predict data/{name} --base --out {name}.jsonl"));
        let [ours, theirs] = [format!("{name}.jsonl"), "expected.jsonl".into()].map(|name| job.lines(&name).remove(0));
        assert!(ours["text"] == theirs["text"] && ours["prompt"].is_null(), "{name}: {ours}");
        assert_eq!(
            fs::read(job.path(ours["image_path"].as_str().unwrap())).unwrap(),
            fs::read(job.path("data/0.png")).unwrap()
        );
    }
}

#[test]
fn a_file_that_a_person_has_edited_or_written_is_never_overwritten() {
    let job = Job::with_adapter("qwen3-vl");
    for name in ["a.jsonl", "b.csv", "c.xlsx"] {
        let command = format!("predict data/0.png data/1.png --base --out {name}");
        job.write(name, "mine");
        job.fails(&command, &["vlft did not write it"]);
        fs::remove_file(job.path(name)).unwrap();
        job.succeeds(&command);
        assert_eq!(job.json(&command)["reused"], 2);
        let written = fs::read(job.path(name)).unwrap();
        let first_line = written.split_inclusive(|&byte| byte == b'\n').next().unwrap();
        for edited in [[&written[..], b"{\"a"].concat(), first_line[..first_line.len().min(written.len() - 1)].to_vec()]
        {
            job.write(name, &edited);
            job.fails(&command, &["has been edited"]);
            assert_eq!(fs::read(job.path(name)).unwrap(), edited);
        }
    }
    job.write("d.csv.html", "mine");
    assert_mentions(&job.succeeds("predict data/0.png --base --out d.csv")[1], &["no report"]);
    assert_eq!(fs::read(job.path("d.csv.html")).unwrap(), b"mine");
    job.fails("predict d.csv --base --out d.csv", &["an input too"]);
    job.fails("predict data/1.png --base --out d.csv --set data.validation=d.csv", &["has labels of the config"]);
}

#[test]
fn twenty_kills_lose_no_answer_and_repeat_none() {
    let job = Job::with_adapter("qwen3-vl").set(&["generate.batch_size=2", "generate.max_new_tokens=6"]);
    let record = |number: usize| {
        format!("{}\n", json!({"image": format!("{}.png", number % 4), "prompt": format!("q{number}")}))
    };
    job.write("data/new.jsonl", String::from_iter((0..100).map(record)));
    job.succeeds("predict data/new.jsonl --base --out whole.jsonl");
    let command = "predict data/new.jsonl --base --out killed.jsonl";
    let written = || fs::read(job.path("killed.jsonl")).unwrap_or_default();
    for _ in 0..20 {
        let before = written();
        let mut child = job.command(command).stderr(Stdio::null()).spawn().unwrap();
        while written().len() <= before.len() {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(written().starts_with(&before));
    }
    let kept = job.lines("killed.jsonl").len();
    // As a full disk would leave it.
    job.write("killed.jsonl", [&written()[..], b"{\"image_pa"].concat());
    assert!(job.json(command)["reused"].as_u64().unwrap() >= kept as u64);
    for key in ["image_path", "prompt", "text"] {
        assert_eq!(column(&job.lines("killed.jsonl"), key), column(&job.lines("whole.jsonl"), key));
    }
}

#[test]
fn every_output_is_training_data_with_the_same_labels() {
    let plain = json!({"id": "007", "sum": "=1+1", "to": " é, \"b\"\n", "none": ""});
    let typed = json!({"n": 12.5, "paid": true, "note": null, "items": [{"a": "1"}], "list": "[1]"});
    let reserved = json!({"text": "a", "split": "test", "confidence": "0.5", "image_path": "b.pdf", "prompt": "c"});
    for (answer, header) in [
        (plain, r#""image_path","id","sum","to","none","confidence""#),
        (typed, r#""image_path","n","paid","note","items","list","confidence","field_types""#),
        (reserved, r#""image_path","text","split","confidence","image_path","prompt","confidence","field_types""#),
    ] {
        let job = answering(&answer);
        job.write("twin.jsonl", json!({"image_path": "data/0.png", "text": answer}).to_string());
        for name in ["a.jsonl", "a.csv", "a.xlsx"] {
            job.succeeds(&format!("predict data/0.png --base --out {name}"));
        }
        assert_eq!(
            job.lines("a.jsonl")[0]["text"].as_str().map(|text| serde_json::from_str::<Value>(text).unwrap()),
            Some(answer)
        );
        assert!(
            [shown(&job, "a.csv"), shown(&job, "a.xlsx")]
                .iter()
                .all(|shown_here| *shown_here == shown(&job, "twin.jsonl"))
        );
        assert_eq!(
            fs::read_to_string(job.path("a.csv")).unwrap().trim_start_matches('\u{feff}').lines().next(),
            Some(header)
        );
        // The config's columns are those of its own file.
        for name in ["a.jsonl", "a.csv"] {
            let [_, warnings] = job.succeeds(&format!(
                "check --set data.train={name} --set data.image_column=scan --set data.answer_column=label"
            ));
            assert!(!warnings.contains("sees nothing"), "{warnings}");
        }
    }
}

#[test]
fn a_record_s_own_question_comes_back_with_its_answer() {
    let job = answering(&json!({"a": "1"}));
    let questions = |file| {
        Vec::from_iter(
            shown(&job, file)
                .iter()
                .map(|text| text.as_str().unwrap().rsplit_once('⟦').unwrap().0.replace(['⟦', '⟧'], "")),
        )
    };
    for name in ["a.jsonl", "a.csv", "a.xlsx"] {
        job.succeeds(&format!("predict data/train.jsonl --base --out {name} --set generate.schema=schema.json"));
        assert_eq!(questions(name), questions("data/train.jsonl"), "{name}");
    }
}

#[test]
fn a_cell_that_cannot_be_read_back_is_named() {
    let job = answering(&json!({"n": 12.5, "to": "A"}));
    job.succeeds("predict data/0.png --base --out a.csv");
    let written = fs::read_to_string(job.path("a.csv")).unwrap();
    job.write("a.csv", written.replace("12.5", "7.50"));
    assert_mentions(shown(&job, "a.csv")[0].as_str().unwrap(), &[r#"⟦{"n": 7.50, "to": "A"}"#]);
    job.write("a.csv", written.replace("12.5", "7,50"));
    job.fails("check --set data.train=a.csv", &["a.csv:2", "\"n\"", "like 12.50"]);
    job.write("a.csv", "image_path,to,confidence,checked\ndata/0.png,A,0.5,yes\n");
    job.fails("check --set data.train=a.csv", &["\"checked\" may be a field or a note"]);
    for sheet in
        ["checked,image_path,to,confidence\nyes,data/0.png,A,0.5\n", "image_path,to,confidence\ndata/0.png,A,ok\n"]
    {
        job.write("a.csv", sheet);
        job.fails("check --set data.train=a.csv", &["may be a field or a note"]);
    }
    job.write("a.csv", "IMAGE_PATH;to;Confidence\ndata/0.png;A;0,5\n");
    assert_mentions(shown(&job, "a.csv")[0].as_str().unwrap(), &[r#"⟦{"to": "A"}<"#]);
    job.succeeds("predict data/0.png --base --out cut.jsonl --max-new-tokens 9");
    assert_mentions(&job.succeeds("check --set data.train=cut.jsonl")[1], &["cut_off"]);
}

#[test]
fn an_adapter_s_folder_or_a_merge_s_stands_for_the_config() {
    let job = Job::with_adapter("qwen3-vl").with_model_copy("qwen3-vl").set(&["data.max_length=5000"]).trained();
    job.succeeds("predict data/0.png --out expected.jsonl");
    assert!(job.runs("merge --model model --adapter out/adapter --out merged --format f32").status.success());
    for folder in ["out/adapter", "out", "out/checkpoints/step-3", "merged"] {
        let output = job.runs(&format!("predict {folder} data/0.png --out a.jsonl"));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(job.lines("a.jsonl")[0]["text"], job.lines("expected.jsonl")[0]["text"], "{folder}");
    }
    let of_folder = |words: &str| serde_json::from_slice::<Value>(&job.runs(words).stdout).unwrap();
    let loss = of_folder("eval out/adapter --data data/train.jsonl --json")["loss"].take();
    assert_eq!(loss, job.json("eval --data data/train.jsonl")["loss"]);
    let tokens = of_folder("generate out/adapter data/0.png --base --max-new-tokens 24 --json")["tokens"].take();
    assert_eq!(tokens, job.json("generate data/0.png --base")["tokens"]);
    assert_mentions(&String::from_utf8_lossy(&job.runs("eval out/adapter").stderr), &["--data"]);
    assert_mentions(
        &String::from_utf8_lossy(&job.runs("predict data data/0.png --out b.csv").stderr),
        &["no adapter or model"],
    );
}
