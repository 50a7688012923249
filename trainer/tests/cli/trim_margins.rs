//! `data.trim_margins`

use image::{Rgb, RgbImage, imageops};
use serde_json::json;

use crate::harness::{Job, assert_mentions};

/// `page.png` has a receipt on a page of 200 x 200. `cut.png` is that receipt, with the 3 pixels that stay around it.
fn job(case: &str, image: &str, answer: &str) -> Job {
    let job = Job::fresh(case).with_records(&[json!({"image": image, "text": answer})]);
    let receipt = RgbImage::from_fn(58, 90, |x, y| Rgb([(x * 3) as u8, (y * 2) as u8, 0]));
    for (name, [width, height], [x, y]) in [("page.png", [200, 200], [101, 17]), ("cut.png", [64, 96], [3, 3])] {
        let mut page = RgbImage::from_pixel(width, height, Rgb([255; 3]));
        imageops::replace(&mut page, &receipt, x, y);
        page.save(job.path("data").join(name)).unwrap();
    }
    job.set(&["lora.vision_targets=", "data.validation_split=0", "train.max_steps=2", "generate.max_new_tokens=6"])
}

#[test]
fn a_trimmed_page_trains_as_one_that_was_cut_beforehand() {
    for case in ["qwen3-vl", "smolvlm"] {
        let cut = job(case, "cut.png", "Alder").trained();
        let page = job(case, "page.png", "Alder").set(&["train.feature_cache=features"]).trained();
        assert!(page.adapter_bytes() != cut.adapter_bytes());
        page.fails("train --resume --set data.trim_margins=true", &["data.trim_margins was not set and is now true"]);
        // The whole page's features are still in the cache.
        page.succeeds("train --overwrite --set data.trim_margins=true");
        assert!(page.adapter_bytes() == cut.adapter_bytes(), "{case}");
    }
}

#[test]
fn an_adapter_trims_new_pages_unless_it_is_told_not_to() {
    let job = job("smolvlm", "page.png", "Alder");
    assert_mentions(&job.succeeds("train --set data.trim_margins=true")[0], &["do not trim margins", "vlft serve"]);
    let [page, cut, whole] = ["data/page.png", "data/cut.png", "data/page.png --set data.trim_margins=false"]
        .map(|words| job.json(&format!("generate {words}"))["logprobs"].take());
    assert!(page == cut && page != whole);
    let [asked, asked_whole] = ["", " --set data.trim_margins=false"]
        .map(|flag| job.json(&format!("generate data/page.png --prompt [1,2,3,4]{flag}"))["logprobs"].take());
    assert_eq!(asked, asked_whole);
    let [shown, _] = job.succeeds("check --show 1 --set data.trim_margins=true");
    assert_mentions(&shown, &["200 x 200 is trimmed to 64 x 96, from x = 98 and y = 14"]);

    job.succeeds("predict data/page.png data/cut.png data/train.jsonl --out answers.jsonl");
    let answers = job.lines("answers.jsonl");
    let answer = |line: usize| [&answers[line]["text"], &answers[line]["confidence"]];
    assert!(answer(0) == answer(1) && answer(2) == answer(1));
}

#[test]
fn a_config_cannot_trim_for_an_adapter_that_saw_whole_pages() {
    let job = job("smolvlm", "page.png", "Alder").trained().set(&["data.trim_margins=true"]).in_config();
    job.fails("generate data/page.png", &["data.trim_margins = true", "--set"]);
}

#[test]
fn pages_stay_whole_under_coordinates_also_when_they_are_answered() {
    let [plain, asked] = [(); 2].map(|()| job("qwen3-vl", "page.png", r#"{"stamp": {"x": 10, "y": 20}}"#));
    let [plain, asked] = [plain.trained(), asked.set(&["data.trim_margins=true", "generate.views=3"])];
    assert_mentions(
        &asked.succeeds("train")[1],
        &["data.trim_margins is off", "generate.views is off", "train.jsonl:1"],
    );
    asked.succeeds("train --resume");
    assert!(plain.adapter_bytes() == asked.adapter_bytes());
    assert_eq!(plain.json("generate data/page.png")["logprobs"], asked.json("generate data/page.png")["logprobs"]);
}

#[test]
fn init_trims_where_a_page_has_wide_margins_and_no_answer_has_coordinates() {
    for (image, answer, trims) in
        [("page.png", "Alder", true), ("cut.png", "Alder", false), ("page.png", r#"{"x": 10, "y": 20}"#, false)]
    {
        let job = job("smolvlm", image, answer);
        let output = job.runs("init own --data data/train.jsonl --set model.id=a/b");
        assert_eq!(String::from_utf8(output.stdout).unwrap().contains("trimmed, as 1 of the images"), trims);
        let config = std::fs::read_to_string(job.path("own/invoice.toml")).unwrap();
        assert_eq!(config.contains("trim_margins = true"), trims, "{config}");
    }
}
