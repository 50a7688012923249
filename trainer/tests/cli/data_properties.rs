//! What must hold for any conversation, any lengths and any image size. The cases are the same in every run.

use image::{Rgb, RgbImage};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};
use serde_json::json;
use vlft_data::{Dataset, ImageFile, MicroBatch, Processor, ReadOptions, Sequence, Split};
use vlft_models::Model;

use crate::harness::golden;

fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(42), failure_persistence: None, ..Config::default() };
    TestRunner::new(config).run(&strategy, test).unwrap();
}

fn processor(family: &str) -> Processor {
    Model::describe(&golden("models").join(family)).unwrap().processor(&Default::default()).unwrap()
}

/// Text that tries to pass for the template's own, between letters that no template trims.
fn text(markers: &[&'static str]) -> impl Strategy<Value = String> {
    let special = ["<|im_end|>", "<|im_start|>", "<|image_pad|>", "<end_of_utterance>", "\u{fdd0}", "\u{fdd1}"];
    let plain = ["total", " ", "\n", "é", "合", "🧾", "<|", "|>", "{{ 1 }}", "assistant", "Assistant:", "\"", "\\"];
    vec(select([&special[..], &plain, markers].concat()), 0..8).prop_map(|pieces| format!("a{}z", pieces.concat()))
}

#[test]
fn exactly_the_answers_and_their_stop_tokens_are_supervised() {
    let folder = tempfile::tempdir().unwrap();
    for (family, lead, stop) in
        [("qwen3-vl", "", "<|im_end|>"), ("qwen2.5-vl", "", "<|im_end|>"), ("smolvlm", " ", "<end_of_utterance>")]
    {
        let processor = processor(family);
        let path = folder.path().join("a.jsonl");
        for_all(60, vec((0..3usize, text(&[]), text(&["<image>", "<|image|>"])), 1..5), |turns| {
            let messages = turns.iter().flat_map(|(images, question, answer)| {
                let mut parts = vec![json!({"type": "image", "image": golden("data/0.png")}); *images];
                parts.push(json!({"type": "text", "text": question}));
                [json!({"role": "user", "content": parts}), json!({"role": "assistant", "content": answer})]
            });
            std::fs::write(&path, json!({"messages": Vec::from_iter(messages)}).to_string()).unwrap();
            let (dataset, faults) = Dataset::read(&path, Split::Train, &ReadOptions::default(), &processor).unwrap();
            prop_assert_eq!(faults.lines(), [""; 0]);

            let sequences = processor.sequences(&dataset.examples[0]).unwrap();
            let mut supervised = Vec::new();
            for sequence in &sequences {
                let runs = processor.describe(sequence).unwrap().into_iter();
                supervised.extend(runs.filter_map(|(text, is_supervised)| is_supervised.then_some(text)));
                prop_assert_eq!(sequence.supervised.last(), Some(&(sequence.ids.len() - 1)));
                // The stop token's spelling inside an answer is not that token.
                for answer in sequence.supervised.chunk_by(|a, b| a + 1 == *b) {
                    let stops = answer.iter().filter(|&&at| Some(&sequence.ids[at]) == sequence.ids.last());
                    prop_assert_eq!(stops.count(), 1);
                }
            }
            prop_assert_eq!(
                supervised,
                Vec::from_iter(turns.iter().map(|(.., answer)| format!("{lead}{answer}{stop}")))
            );
            let whole = sequences.last().unwrap();
            prop_assert_eq!(whole.images().count(), turns.iter().map(|(images, ..)| images).sum::<usize>());
            if let Some(first) = whole.tiles.first() {
                let found = (0..whole.ids.len()).filter(|&at| whole.ids[at] == whole.ids[first.start]);
                prop_assert!(found.eq(whole.tiles.iter().flat_map(|tile| tile.start..tile.start + tile.tokens())));
            }
            Ok(())
        });
    }
}

#[test]
fn packing_keeps_every_sequence_in_order_and_wastes_no_batch() {
    for_all(500, (vec(2..60usize, 0..30), 0..150usize), |(lengths, capacity)| {
        let sequence =
            |(id, &length)| Sequence { ids: vec![id; length], supervised: vec![length - 1], ..Sequence::default() };
        let batches = MicroBatch::pack((0..).zip(&lengths).map(sequence), capacity);
        let packed = batches.iter().flat_map(|batch| &batch.sequences);
        prop_assert!(packed.map(|sequence| (sequence.ids[0], sequence.ids.len())).eq((0..).zip(lengths)));
        for batch in &batches {
            prop_assert!(batch.sequences.len() == 1 || (2..=capacity).contains(&batch.tokens()));
            prop_assert_eq!(batch.supervised_tokens(), batch.sequences.len());
            let rows = Vec::from_iter(batch.sequences.iter().flat_map(|sequence| sequence.ids.clone()));
            prop_assert!(batch.placed().all(|(first, sequence)| rows[first..].starts_with(&sequence.ids)));
        }
        prop_assert!(batches.windows(2).all(|pair| pair[0].tokens() + pair[1].sequences[0].ids.len() > capacity));
        Ok(())
    });
}

#[test]
fn an_image_of_any_size_fills_exactly_the_tokens_that_stand_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let [data, picture, sample] = ["a.jsonl", "a.png", "sample.png"].map(|name| folder.path().join(name));
    std::fs::write(&data, json!({"image": "a.png", "prompt": "a", "completion": "b"}).to_string()).unwrap();
    for (family, limits) in [("qwen3-vl", 1024..9000u32), ("qwen2.5-vl", 1024..9000), ("smolvlm", 1..200)] {
        let processor = std::cell::RefCell::new(processor(family));
        for_all(40, (1..200u32, 1..200u32, limits, any::<[u8; 3]>()), |(width, height, limit, color)| {
            processor.borrow_mut().image_size = limit;
            let processor = processor.borrow();
            RgbImage::from_pixel(width, height, Rgb(color)).save(&picture).unwrap();
            let (dataset, _) = Dataset::read(&data, Split::Train, &ReadOptions::default(), &processor).unwrap();
            let placed = processor.sequences(&dataset.examples[0]).unwrap().remove(0).tiles;
            let tiles = processor.tiles(&placed[0].image, placed[0].image_size, placed[0].variant).unwrap();
            prop_assert!(tiles.iter().map(|tile| tile.grid).eq(placed.iter().map(|tile| tile.grid)));

            // A plain colour stays that colour at any size, so every token has the values of any other picture's.
            RgbImage::from_pixel(64, 64, Rgb(color)).save(&sample).unwrap();
            let sample =
                processor.tiles(&ImageFile::pages(&sample).unwrap()[0], limit, Default::default()).unwrap().remove(0);
            let token = &sample.patches[..sample.patches.len() / (sample.grid[0] * sample.grid[1])];
            for (tile, placed) in tiles.iter().zip(&placed) {
                prop_assert!(placed.tokens() > 0 && tile.patches == token.repeat(placed.tokens()));
            }
            if family != "smolvlm" {
                // Each side is rounded to whole tokens, so by less than one.
                let [rows, cols] = placed[0].grid.map(|side| side as f64);
                let ratio = f64::from(width) / f64::from(height);
                prop_assert!((cols - 1.0) / (rows + 1.0) < ratio && ratio * (rows - 1.0) < cols + 1.0);
            }
            Ok(())
        });
    }
}
