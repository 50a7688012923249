//! `generate.views`

use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::harness::{Job, assert_mentions};

fn logprobs(job: &Job, words: &str) -> Vec<f64> {
    serde_json::from_value(job.json(&format!("generate {words}"))["logprobs"].take()).unwrap()
}

fn are_close(a: &[f64], b: &[f64]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4)
}

/// All views of an image of one colour are that image.
#[test]
fn views_that_agree_give_the_answer_of_one() {
    for case in ["qwen3.5", "smolvlm"] {
        let job = Job::with_adapter(case);
        RgbImage::from_pixel(90, 70, Rgb([200, 40, 90])).save(job.path("plain.png")).unwrap();
        for (image, agree) in [("plain.png", true), ("data/0.png", false)] {
            let [one, three] =
                [1, 3].map(|views| logprobs(&job, &format!("--adapter init {image} --set generate.views={views}")));
            assert_eq!(are_close(&one, &three), agree, "{case}, {image}: {one:?} and {three:?}");
        }
    }
}

/// The golden data has questions with two images and with none. Without packing, each view has a pass of its own.
#[test]
fn a_vote_does_not_depend_on_batches_or_drafts() {
    for case in ["qwen3-vl-moe", "qwen3.5"] {
        let job = Job::with_adapter(case).set(&["generate.views=3"]);
        let settings =
            ["generate.batch_size=16", "generate.batch_size=1", "generate.batch_size=7", "train.packing=false"];
        let answers = settings.map(|setting| {
            job.succeeds(&format!("eval --adapter init --data data/train.jsonl --generate --set {setting}"));
            Vec::from_iter(job.lines("out/predictions/eval.jsonl").iter_mut().map(|line| line["tokens"].take()))
        });
        assert!(answers.iter().all(|other| *other == answers[0]), "{case}");
        assert_eq!(job.json("generate --adapter init data/0.png")["tokens"], answers[0][0]);

        job.succeeds("predict data/train.jsonl --adapter init --out answers.jsonl --set generate.batch_size=7");
        let texts = |name, key: &str| {
            Vec::from_iter(job.lines(name).iter().map(|line: &Value| line[key].as_str().unwrap().trim().to_owned()))
        };
        assert_eq!(texts("answers.jsonl", "text"), texts("out/predictions/eval.jsonl", "generated"));
    }
}

#[test]
fn an_adapter_votes_as_it_was_scored_and_its_training_is_the_same() {
    let [plain, voting] = [(); 2].map(|()| Job::with_adapter("smolvlm"));
    assert_mentions(&voting.succeeds("train --set generate.views=3")[0], &["do not vote", "vlft serve"]);
    let plain = plain.trained();
    assert!(plain.adapter_bytes() == voting.adapter_bytes());
    assert_eq!(logprobs(&voting, "data/0.png"), logprobs(&plain, "data/0.png --set generate.views=3"));
    assert_eq!(logprobs(&voting, "data/0.png --set generate.views=1"), logprobs(&plain, "data/0.png"));
    voting.fails("generate data/0.png --set generate.views=10", &["generate.views", "from 1 to 9"]);
}
