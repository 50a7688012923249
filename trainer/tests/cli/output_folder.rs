//! What a run leaves in its folder, and what it prints, belongs to that run.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::harness::{Job, assert_mentions, golden};

fn text(job: &Job, name: &str) -> String {
    fs::read_to_string(job.path(name)).unwrap()
}

#[test]
fn resuming_a_finished_run_does_not_claim_settings_that_took_no_step() {
    let job = Job::case("qwen3-vl").trained();
    let files = || ["out/adapter/README.md", "out/resolved-config.toml"].map(|name| text(&job, name));
    let before = files();
    job.succeeds("train --resume --set train.learning_rate=0.123");
    assert_eq!(files(), before);
    assert!(!text(&job, "out/report.html").contains("0.123"));
}

#[test]
fn a_run_that_overwrite_began_to_clear_is_not_resumed() {
    let job = Job::case("qwen3-vl").set(&["train.save_every=1"]).trained();
    // This stops the clearing half way, as a kill would.
    job.write("out/checkpoints/.vlft-partial", "not a folder");
    job.fails("train --overwrite", &[".vlft-partial"]);
    fs::remove_file(job.path("out/checkpoints/.vlft-partial")).unwrap();
    assert!(job.path("out/checkpoints/step-3").exists());
    job.fails("eval", &["train first"]);
    let job = job.set(&["train.learning_rate=0.01"]);
    job.succeeds("train --resume");
    assert!(job.adapter_bytes() == Job::case("qwen3-vl").set(&["train.learning_rate=0.01"]).trained().adapter_bytes());
}

#[test]
fn what_a_kill_in_the_last_prune_left_is_deleted() {
    let job = Job::case("qwen3-vl").trained();
    job.write("out/checkpoints/.vlft-partial/state.json", "{}");
    job.succeeds("train --resume");
    assert!(!job.path("out/checkpoints/.vlft-partial").exists());
}

#[test]
fn the_merge_of_an_adapter_that_is_replaced_is_set_aside() {
    let job = Job::case("qwen3-vl").with_model_copy("qwen3-vl").trained();
    for (words, number) in [("train --overwrite", 1), ("train --resume --set train.max_steps=4", 2)] {
        assert!(job.runs("merge --model model --adapter out/adapter --out out/merged").status.success());
        let aside = format!("out/merged.set-aside-{number}");
        assert_mentions(&job.succeeds(words)[1], &[&aside]);
        assert!(!job.path("out/merged").exists() && job.path(&aside).join("model.safetensors").exists());
    }
}

#[test]
fn another_adapters_answers_get_a_file_of_their_own() {
    let job = Job::case("qwen3-vl").set(&["data.validation_split=0.5", "generate.max_new_tokens=2"]).trained();
    job.succeeds("eval --generate");
    let first = text(&job, "out/predictions/eval.jsonl");
    let other = job.json(&format!("eval --generate --adapter {}", golden("cases/qwen3-vl/init").display()));
    assert_ne!(text(&job, other["predictions"].as_str().unwrap()), first);
    assert_eq!(text(&job, "out/predictions/eval.jsonl"), first);
}

#[test]
fn the_config_may_follow_resume() {
    let job = Job::case("qwen3-vl").in_config().trained();
    for words in ["train --resume run.toml --set train.max_steps=4", "train --resume out/checkpoints/step-3 run.toml"] {
        let output = job.runs(words);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    assert_mentions(&String::from_utf8(job.runs("train --resume").stderr).unwrap(), &["CONFIG"]);
}

#[test]
fn a_printed_command_runs_as_it_stands_and_no_control_character_is_printed() {
    let name = "Ann's $run \x1b[2J";
    let job = Job::case("qwen3-vl").set(&[&format!("train.output_dir={name}")]);
    let [printed, logged] = job.succeeds("train");
    assert!(!printed.contains('\x1b') && !logged.contains('\x1b'));
    let merge = printed.lines().find(|line| line.trim_start().starts_with("vlft merge")).unwrap();
    let script = format!("vlft() {{ \"$0\" \"$@\"; }}; {merge}");
    let mut shell = Command::new("bash");
    let output = shell.current_dir(job.path("")).args(["-c", &script, env!("CARGO_BIN_EXE_vlft")]).output().unwrap();
    assert!(job.path(name).join("merged/config.json").exists() && !output.stdout.contains(&0x1b));
    assert_mentions(
        &String::from_utf8(job.program().args(["init", "a b"]).output().unwrap().stdout).unwrap(),
        &["vlft train 'a b/"],
    );

    let job = job.with_records(&[json!({"image": "\x1b]0;a\x07.png", "text": "a"})]);
    assert!(!job.command("check").output().unwrap().stderr.iter().any(|byte| [0x1b, 7].contains(byte)));
}

#[test]
fn the_report_and_the_card_name_no_folder_of_this_machine() {
    let job =
        Job::case("qwen3-vl").set(&["data.validation_split=0.5", "generate.max_new_tokens=2"]).in_config().trained();
    let folder = job.path("");
    for name in ["out/report.html", "out/adapter/README.md"] {
        let page = text(&job, name);
        assert!(!page.contains("goldens") && !page.contains(folder.file_name().unwrap().to_str().unwrap()), "{name}");
    }
}

#[test]
fn an_adapter_that_is_evaluated_counts_in_the_plan() {
    let job = Job::fresh("qwen3-vl-moe").set(&["lora.rank=4096", "train.max_steps=1", "train.save_every=0"]).trained();
    let needed = |flags: &str| {
        let words =
            format!("eval --data {} --set train.memory_limit=1MiB{flags}", golden("data/train.jsonl").display());
        let message = String::from_utf8(job.command(&words).output().unwrap().stderr).unwrap();
        let (_, rest) = message.split_once("needs at least ").unwrap_or_else(|| panic!("{message}"));
        rest.split_once(" MiB").unwrap().0.parse::<f64>().unwrap()
    };
    assert!(needed("") - needed(" --base") > 0.9 * job.adapter_bytes().len() as f64 / f64::from(1 << 20));
}
