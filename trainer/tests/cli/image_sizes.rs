//! A long example gets smaller images, and the others keep theirs.

use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions};

fn short_records() -> Vec<Value> {
    ["0.png", "3.png", "1.png"].map(|image| json!({"image": image, "text": "Alder"})).into()
}

/// Its first page is a short example's image too.
fn many_pages() -> Value {
    json!({"images": ["0.png", "3.png", "0.png", "3.png"], "text": "Birch"})
}

fn long_answer() -> Value {
    json!({"images": ["3.png", "0.png"], "text": "a, b, c, d, e, f, g, h, i, j"})
}

/// The short records, then `long`, with no image size in the config.
fn job(family: &str, long: &[Value]) -> Job {
    let job = Job::fresh(family).with_records(&[short_records(), long.into()].concat());
    job.set(&["data.max_pixels=", "lora.vision_targets=[]", "train.max_steps=3", "generate.max_new_tokens=6"])
}

fn tokens(report: &Value) -> Vec<u64> {
    report["examples"].as_array().unwrap().iter().map(|example| example["tokens"].as_u64().unwrap()).collect()
}

/// A job in which only the last of the records is too long, and each example's tokens without a limit.
fn limited(family: &str, long: Value) -> (Job, Vec<u64>) {
    let job = job(family, &[long]);
    let whole = tokens(&job.json("check"));
    let limit = whole[..3].iter().max().unwrap().midpoint(whole[3]);
    (job.set(&[&format!("data.max_length={limit}")]), whole)
}

#[test]
fn only_the_long_example_gets_smaller_images() {
    for (family, long) in [("qwen3-vl", many_pages()), ("qwen3-vl", long_answer()), ("smolvlm", many_pages())] {
        let (job, whole) = limited(family, long);
        let [report, warnings] = job.succeeds("check --json");
        let fitted = tokens(&serde_json::from_str(&report).unwrap());
        assert!(fitted[..3] == whole[..3] && fitted[3] < whole[3], "{family}: {fitted:?} from {whole:?}");
        assert_mentions(&warnings, &["1 of 4 examples", "train.jsonl:4 at "]);
        assert!(!warnings.contains("lowered"), "{warnings}");
    }
}

#[test]
fn a_size_in_the_config_is_lowered_only_on_request() {
    let (job, whole) = limited("qwen3-vl", many_pages());
    let job = job.set(&["data.max_pixels=4096"]);
    job.fails("check", &["train.jsonl:4", "data.max_image_tokens"]);
    let fitted = tokens(&job.json("check --set data.max_image_tokens=100"));
    assert!(fitted[..3] == whole[..3] && fitted[3] < whole[3], "{fitted:?} from {whole:?}");
}

#[test]
fn eval_and_generate_show_the_images_that_training_did() {
    for (long, images) in
        [(many_pages(), "data/0.png data/3.png data/0.png data/3.png"), (long_answer(), "data/3.png data/0.png")]
    {
        let (job, _) = limited("qwen3-vl", long.clone());
        // Nothing is learned, so each step's loss is that of its example.
        let job = job.set(&["train.gradient_accumulation=1", "train.max_steps=4", "train.learning_rate=0"]).trained();
        let recorded = job.read_json("out/adapter/vlft.json");
        assert!(recorded["max_pixels"] == 4096 && recorded["max_image_tokens"].is_u64());
        let own_size = recorded["own_image_sizes"].as_object().and_then(|sizes| sizes.values().next()?.as_u64());
        assert!(own_size.is_some() || long != long_answer());

        // The adapter decides, and not the length that the config now allows.
        let job = job.set(&["data.max_length="]);
        job.write("data/long.jsonl", long.to_string());
        let loss = job.json("eval --data data/long.jsonl")["loss"].as_f64().unwrap();
        let trained = job.events("step")[3]["loss"].as_f64().unwrap();
        assert!((loss - trained).abs() < 1e-5 * trained, "{loss}, not {trained}");

        let [answer, warning] = job.succeeds(&format!("generate --json {images}"));
        let size = warning.split(" at ").nth(1).and_then(|rest| rest.split('.').next()).unwrap();
        assert_mentions(&job.succeeds("eval --data data/long.jsonl")[1], &[&format!("long.jsonl:1 at {size}.")]);
        let base = |size| {
            job.json(&format!("generate --base {images} --set train.output_dir=new --set data.max_pixels={size}"))
        };
        let logprobs = &serde_json::from_str::<Value>(&answer).unwrap()["logprobs"];
        assert!(*logprobs == base(size)["logprobs"] && *logprobs != base("4096")["logprobs"]);
    }
}

#[test]
fn a_resumed_run_keeps_each_examples_size() {
    let [whole, halted] = [(); 2].map(|()| limited("qwen3-vl", long_answer()).0.set(&["train.save_every=1"]).trained());
    halted.succeeds("train --resume out/checkpoints/step-1 --set data.max_length=4096");
    assert_eq!(halted.adapter_bytes(), whole.adapter_bytes());
}

#[test]
fn short_of_memory_only_the_long_example_shrinks() {
    let job = job("qwen3-vl", &[json!({"images": vec!["0.png"; 200], "text": "Birch"})]);
    let job = job.set(&["data.max_length=100000", "train.recompute=true", "train.packing=false"]);
    let unlimited = job.json("check");
    let limit = unlimited["peak_memory_bytes"].as_u64().unwrap() - (24 << 20);
    let limited = job.json(&format!("check --set train.memory_limit={}KiB", limit >> 10));
    let [whole, fitted] = [&unlimited, &limited].map(tokens);
    assert!(limited["fits_in_memory"] == true && fitted[..3] == whole[..3] && fitted[3] < whole[3], "{fitted:?}");
}
