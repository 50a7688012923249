//! Mistakes in a config, and the recipes.

use std::fs;

use crate::harness::{Job, assert_mentions, golden, repository};

#[test]
fn every_recipe_parses() {
    let paths = fs::read_dir(repository("configs")).unwrap().flatten().map(|entry| entry.path());
    let recipes: Vec<_> = paths.filter(|path| path.extension().is_some_and(|end| end == "toml")).collect();
    assert!(recipes.len() >= 3);
    for recipe in recipes {
        vlft::Config::load(&recipe, &[]).unwrap();
    }
}

#[test]
fn a_mistake_in_the_file_names_its_line() {
    for (line, phrases) in [
        ("[train]\nlearning_rat = 1", &["run.toml:6", "did you mean train.learning_rate?"][..]),
        ("[train]\nnum_train_epochs = 1", &["did you mean train.epochs?"]),
        ("[train]\nrank = 1", &["run.toml:6", "did you mean lora.rank?"]),
        ("[train]\nepochs = 'three'", &["run.toml:6", "train.epochs", "whole number"]),
        ("[train]\nschedule = 'step'", &["run.toml:6", "cosine"]),
        ("[lora]\n\ndropout = 1.0", &["run.toml:7", "below 1"]),
        ("[lora]\ntargets = [1]", &["run.toml:6", "lora.targets"]),
        ("[train]\nepochs\u{a0}= 1", &["line 6", "no-break spaces"]),
        ("[train", &["run.toml", "line 5"]),
    ] {
        let job = Job::with_config("run.toml".into());
        job.write("run.toml", format!("[model]\nid = 'a/b'\n[data]\ntrain = 'x'\n{line}\n"));
        job.fails("check", phrases);
    }
}

#[test]
fn a_mistake_in_an_override_names_it() {
    for (text, phrases) in [
        ("model.id=", &["model.id must be set"][..]),
        ("lora.rnak=4", &["--set lora.rnak=4", "lora.rank"]),
        ("lora.rank", &["section.key=value"]),
        ("lora.rank=0", &["--set lora.rank=0", "from 1"]),
        ("train.learning_rate=nan", &["finite"]),
        ("train.memory_limit=20", &["20GiB"]),
        ("model.device=gpu", &["cuda:N"]),
        ("data.encoding=klingon", &["data.encoding", "shift_jis"]),
        ("data.longest_edge=512", &["data.max_pixels"]),
        ("lora.rank=5", &["has rank 3"]),
        ("lora.targets=['q_proj']", &["do not adapt the same weights"]),
    ] {
        Job::case("qwen3-vl-moe").set(&[text]).fails("check", phrases);
    }
}

#[test]
fn a_target_that_matches_nothing_lists_those_that_would() {
    let job = Job::fresh("qwen3-vl-moe");
    job.fails("check --set lora.targets=['down_proj']", &["\"down_proj\"", "experts, k_proj, o_proj, q_proj, v_proj"]);
    job.fails(
        "check --set lora.vision_targets=['q_proj']",
        &["attn.proj, linear_fc1, linear_fc2, patch_embed.proj, qkv"],
    );
    job.fails("check --set lora.targets=[q_proj,w_proj]", &["\"w_proj\" matches nothing"]);
    job.fails("check --set lora.targets=[]", &["both empty"]);
}

#[test]
fn a_warm_up_that_outlasts_the_run_is_warned_of() {
    assert_mentions(&Job::case("qwen3-vl").succeeds("train --set train.warmup_steps=100")[1], &["warning", "outlasts"]);
    assert!(!Job::case("qwen3-vl").succeeds("train --set train.warmup_steps=1")[1].contains("warning"));
}

#[test]
fn a_run_that_cannot_fit_is_refused() {
    let job = Job::case("qwen3-vl").set(&["train.memory_limit=1MiB"]);
    job.fails("train", &["train.memory_limit is 1.00 MiB", "nf4"]);
    assert!(!job.path("out").exists());

    std::fs::create_dir(job.path("kept")).unwrap();
    job.fails(&format!("train --set train.output_dir={}", job.path("absent/../kept").display()), &["1.00 MiB"]);
    assert!(job.path("kept").exists());
}

#[test]
fn a_run_that_does_not_fit_is_not_told_that_smaller_images_made_it_fit() {
    let [_, advice] = Job::case("qwen3-vl-moe").succeeds("check --set train.memory_limit=1MiB");
    assert!(advice.contains("needs at least") && !advice.contains("lowered"), "{advice}");
}

#[test]
fn the_advice_to_a_run_that_does_not_fit_would_make_it_fit() {
    let job = Job::case("qwen3-vl");
    let [plan, advice] = job.succeeds("check --set train.memory_limit=1MiB");
    assert!(plan.contains("it does not fit") && !advice.contains("lora.rank") && !advice.contains("peak"), "{advice}");
    let limit = advice.split_once("raise train.memory_limit to \"").unwrap().1.split('"').next().unwrap();
    assert_mentions(&job.succeeds(&format!("check --set train.memory_limit={limit}"))[0], &["it fits"]);

    let job = Job::fresh("qwen3-vl").set(&["train.memory_limit=160MiB"]);
    assert_mentions(&job.succeeds("check --set lora.rank=4096")[1], &["lower lora.rank"]);
    assert_eq!(job.json("check")["fits_in_memory"], true);
}

#[test]
fn the_resolved_config_repeats_the_run_from_anywhere() {
    let first =
        Job::case("smolvlm").set(&["model.dtype=auto", "model.quantize=auto", "train.memory_limit=4GiB"]).trained();
    let second = Job::with_config(first.path("out/resolved-config.toml")).trained();
    assert!(first.adapter_bytes() == second.adapter_bytes());
}

#[test]
fn an_adapter_to_start_from_settles_what_the_config_leaves_open() {
    let open = ["lora.rank=", "lora.alpha=", "lora.rslora=", "lora.targets=", "lora.vision_targets="];
    assert!(
        Job::case("qwen2.5-vl").set(&open).trained().adapter_bytes()
            == Job::case("qwen2.5-vl").trained().adapter_bytes()
    );
    let other = format!("lora.init_from={}", golden("cases/smolvlm/init").display());
    Job::case("qwen3-vl").set(&[&other]).fails("check", &["has no place for"]);
}

#[test]
fn a_config_as_windows_saves_it_is_its_clean_twin() {
    let job = Job::with_config("run.toml".into());
    job.write("data/a.jsonl", "");
    let load = |bytes: Vec<u8>| {
        job.write("run.toml", bytes);
        vlft::Config::load(&job.path("run.toml"), &[]).map(|config| format!("{config:?}"))
    };
    let clean = "[model]\nid = 'a/b'\nquantize = 'nf4'\n[data]\ntrain = 'data/a.jsonl'\nprompt = '''Café\n🧾'''\n";
    let twin = load(clean.into()).unwrap();
    let typed = clean.replace('\n', "\r\n").replace("data/", "data\\").replace("nf4", "NF4");
    for text in [format!("\u{feff}{typed}"), typed] {
        let wide = [u16::to_le_bytes, u16::to_be_bytes].map(|bytes| text.encode_utf16().flat_map(bytes).collect());
        for bytes in wide.into_iter().chain([text.into_bytes()]) {
            assert_eq!(load(bytes).unwrap(), twin);
        }
    }
    assert_mentions(
        &format!("{:#}", load(b"[data]\nprompt = 'Caf\xe9'".into()).unwrap_err()),
        &["run.toml: line 2", "UTF-8"],
    );
}

/// PEFT's "all-linear" takes every `nn.Linear` but the head: these, the shared expert's gate and the tower's.
#[test]
fn all_linear_is_every_projection_of_the_language_model() {
    let parameters = |case, targets: &str| {
        let job = Job::fresh(case).set(&["lora.vision_targets=", &format!("lora.targets={targets}")]).in_config();
        job.json("check")["trainable_parameters"].clone()
    };
    let attention = "'q_proj', 'k_proj', 'v_proj', 'o_proj'";
    let dense = format!("{attention}, 'gate_proj', 'up_proj', 'down_proj'");
    let hybrid = format!("{dense}, 'in_proj_qkv', 'in_proj_z', 'in_proj_a', 'in_proj_b', 'out_proj'");
    for (case, names) in [("smolvlm", &dense), ("qwen3.5-moe", &hybrid)] {
        assert_eq!(parameters(case, "all-linear"), parameters(case, &format!("[{names}]")), "{case}");
    }
    assert_eq!(
        parameters("qwen3.5-moe", "['all-linear', 'experts']"),
        parameters("qwen3.5-moe", &format!("[{hybrid}, 'experts']"))
    );
}
