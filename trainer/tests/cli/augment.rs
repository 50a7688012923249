//! `data.augment`. The run that resume.rs kills has it too.

use serde_json::json;

use crate::harness::{Job, assert_mentions};

fn job(case: &str, answer: &str) -> Job {
    let records = ["0.png", "1.png", "2.png", "3.png"].map(|image| json!({"image": image, "text": answer}));
    Job::fresh(case).with_records(&records).set(&[
        "lora.vision_targets=",
        "train.max_steps=4",
        "train.gradient_accumulation=3",
        "data.validation_split=0.25",
        "train.generate=false",
    ])
}

/// At a rate of 0 the model stays as it is, so an example's loss changes only with its pixels.
#[test]
fn training_cycles_through_the_image_and_its_copies_and_validation_sees_only_the_image() {
    for case in ["qwen3-vl", "smolvlm"] {
        let [plain, augmented] = ["data.augment=0", "data.augment=2"]
            .map(|copies| job(case, "Alder").set(&[copies, "train.learning_rate=0", "train.packing=false"]).trained());
        assert_eq!(plain.events("eval"), augmented.events("eval"));
        let steps = augmented.events("step");
        for (example, own) in plain.events("step")[0]["example_losses"].as_array().unwrap().iter().enumerate() {
            let [a, b, c, fourth] = [0, 1, 2, 3].map(|epoch| &steps[epoch]["example_losses"][example]);
            assert!(a != b && b != c && a != c && fourth == a, "{case}: {a} {b} {c} {fourth}");
            assert!([a, b, c].contains(&own));
        }
        let flops = |step: usize| steps[step]["flops"].as_u64().unwrap();
        assert!(flops(3) < flops(2), "the tower has run again");
    }
}

#[test]
fn cached_copies_change_no_bit() {
    let [cached, uncached] = ["train.cache_features=true", "train.cache_features=false"]
        .map(|setting| job("smolvlm", "Alder").set(&["data.augment=1", setting]).trained());
    assert!(cached.adapter_bytes() == uncached.adapter_bytes());
    cached.fails("train --resume --set data.augment=2", &["data.augment was 1 and is now 2"]);
}

#[test]
fn images_do_not_move_under_coordinates() {
    let [plain, asked] = [(); 2].map(|()| job("qwen3-vl", r#"{"stamp": {"x": 10, "y": 20}}"#));
    for command in ["check", "train"] {
        let [_, warnings] = asked.succeeds(&format!("{command} --set data.augment=2"));
        assert_mentions(&warnings, &["data.augment is off", "train.jsonl:"]);
    }
    assert!(plain.trained().adapter_bytes() == asked.adapter_bytes());
}
