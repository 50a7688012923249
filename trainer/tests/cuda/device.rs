//! Opening a GPU, and what the user is told when it cannot be used or fails.

use std::fs;

use serde_json::Value;

use crate::harness::{Job, assert_mentions};
use crate::models::{Format::Fp8, MOE};

fn job(device: &str) -> Job {
    Job::case("qwen3-vl-moe-fp8").set(&[&format!("model.device={device}"), "model.dtype=bf16", "train.max_steps=1"])
}

/// The exit status and the messages.
fn train(job: &Job, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let output = job.command("train --overwrite").envs(variables.iter().copied()).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

/// `cuda` fails, and `auto` takes the CPU with a warning. Both say why.
fn assert_unusable(variable: (&str, &str), phrases: &[&str]) {
    let (status, messages) = train(&job("cuda"), &[variable]);
    assert_eq!(status, Some(1), "{messages}");
    assert_mentions(&messages, phrases);

    let job = job("auto");
    let (status, messages) = train(&job, &[variable]);
    assert_eq!(status, Some(0), "{messages}");
    assert_mentions(&messages, &[phrases, &["warning: using the CPU"]].concat());
    assert_mentions(&job.events("start")[0]["device"].to_string(), &["cpu"]);
}

#[test]
fn a_gpu_that_cannot_be_used_is_never_passed_over_in_silence() {
    assert_unusable(("CUDA_SIM_DRIVER", "12080"), &["only CUDA 12.8", "release 580"]);
    assert_unusable(("CUDA_SIM_CAPABILITY", "75"), &["compute capability 7.5", "Ampere"]);
    assert_unusable(("CUDA_VISIBLE_DEVICES", ""), &["offers no GPU", "CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn doctor_ends_with_why_it_tested_no_gpu() {
    let output = job("auto").program().arg("doctor").env("CUDA_SIM_DRIVER", "12040").output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_mentions(report.lines().last().unwrap(), &["no GPU was tested", "only CUDA 12.4"]);
}

/// Whether the loader finds a library without the interpreter's folder.
fn is_installed(library: &str) -> bool {
    fs::read("/etc/ld.so.cache").is_ok_and(|cache| String::from_utf8_lossy(&cache).contains(library))
}

#[test]
fn a_missing_library_is_named() {
    let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap();
    let mut drivers = std::env::split_paths(&folders).map(|folder| folder.join("libcuda.so.1"));
    let only_driver = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(drivers.find(|path| path.exists()).unwrap(), only_driver.path().join("libcuda.so.1"))
        .unwrap();
    // An older toolkit's cuBLAS goes by this name, and must not be taken.
    std::os::unix::fs::symlink("libcuda.so.1", only_driver.path().join("libcublas.so")).unwrap();
    if !is_installed("libcublas.so.13") {
        assert_unusable(("LD_LIBRARY_PATH", only_driver.path().to_str().unwrap()), &["libcublas.so.13", "install"]);
    }
    if !is_installed("libcuda.so") {
        let (status, messages) = train(&job("cuda"), &[("LD_LIBRARY_PATH", "")]);
        assert_eq!(status, Some(1));
        assert_mentions(&messages, &["libcuda.so.1", "install"]);
    }
}

#[test]
fn each_gpu_is_offered_its_cubin_and_then_the_newest_ptx_that_it_can_run() {
    for (capability, has_cubin, target) in
        [("80", true, 80), ("86", true, 80), ("90", true, 90), ("100", false, 90), ("121", true, 121)]
    {
        let job = job("cuda");
        let log = job.path("log");
        let (status, messages) =
            train(&job, &[("CUDA_SIM_CAPABILITY", capability), ("CUDA_SIM_LOG", log.to_str().unwrap())]);
        assert_eq!(status, Some(0), "{messages}");
        let log = fs::read_to_string(log).unwrap();
        let ptx = format!("module PTX for sm_{target}");
        let expected = if has_cubin { vec!["module cubin, refused", &ptx] } else { vec![&ptx[..]] };
        let loads: Vec<_> = log.lines().filter(|line| line.starts_with("module")).collect();
        assert!(
            !loads.is_empty() && loads.chunks(expected.len()).all(|loaded| loaded == expected),
            "{capability}: {loads:?}"
        );
    }
}

#[test]
fn a_fault_lists_the_last_launches_and_a_switch_names_the_one() {
    let fault = ("CUDA_SIM_FAULT", "prepare_heads_forward");
    let own_words = |variables: &[(&str, &str)]| {
        let (status, messages) = train(&job("cuda"), variables);
        assert_eq!(status, Some(1), "{messages}");
        assert!(!messages.contains("memory_limit") && !messages.contains("panicked"), "{messages}");
        messages.lines().find(|line| line.starts_with("error:")).unwrap().to_owned()
    };
    assert_mentions(&own_words(&[fault]), &["The last launches were", "prepare_heads_forward", "VLFT_CUDA_SYNC=1"]);
    assert_mentions(
        &own_words(&[fault, ("VLFT_CUDA_SYNC", "1")]),
        &["prepare_heads_forward failed with CUDA_ERROR_LAUNCH_FAILED"],
    );
}

#[test]
fn only_a_lack_of_memory_brings_advice_on_memory() {
    let case = MOE.case(Fp8);
    let (status, messages) = train(&case.job("cuda", "bf16"), &[("CUDA_SIM_MEMORY_MIB", "2")]);
    assert_eq!(status, Some(1), "{messages}");
    assert_mentions(&messages, &["out of memory", "train.memory_limit"]);
}

#[test]
fn compiled_kernels_in_a_folder_take_the_place_of_the_embedded_ones() {
    let job = job("cuda");
    let folder = job.path("kernels");
    fs::create_dir(&folder).unwrap();
    let variable = [("VLFT_KERNELS", folder.to_str().unwrap())];
    assert_mentions(&train(&job, &variable).1, &["holds no compiled kernels"]);

    // Another tile size, which the launches must follow.
    let sources = crate::harness::repository("kernels/src/cuda/device");
    let source = fs::read_to_string(sources.join("lora.cu")).unwrap();
    job.write("lora.cu", source.replace("MOST_WARPS = 16", "MOST_WARPS = 4"));
    let mut nvcc = std::process::Command::new("nvcc");
    nvcc.args(["-ptx", "-std=c++17", "-arch=sm_121", "-I"]).args([sources, job.path("lora.cu")]);
    assert!(nvcc.arg("-o").arg(folder.join("lora.ptx")).status().unwrap().success());

    let [(embedded, old_launch), (replaced, new_launch)] = [&[][..], &variable].map(|variables| {
        let log = job.path(&format!("{}.log", variables.len()));
        let (status, messages) = train(&job, &[variables, &[("CUDA_SIM_LOG", log.to_str().unwrap())]].concat());
        assert_eq!(status, Some(0), "{messages}");
        let log = fs::read_to_string(log).unwrap();
        let launches = log.lines().filter(|line| line.starts_with("launch lora")).map(str::to_owned);
        (job.events("step")[0]["grad_norm"].as_f64().unwrap(), Vec::from_iter(launches))
    });
    assert!(old_launch != new_launch && (embedded - replaced).abs() < 1e-3 * embedded, "{embedded}, {replaced}");
}

#[test]
fn a_profile_has_each_steps_launches_and_rows_and_changes_no_result() {
    let [plain, profiled] = [(); 2].map(|()| job("cuda").set(&["train.max_steps=2"]));
    let path = profiled.path("profile.jsonl");
    let variable = [("VLFT_PROFILE", path.to_str().unwrap())];
    assert_eq!(train(&profiled, &variable).0, Some(0));
    assert!(profiled.adapter_bytes() == plain.trained().adapter_bytes());

    let lines = fs::read_to_string(&path).unwrap();
    assert_eq!(lines.lines().count(), 2);
    for (line, step) in lines.lines().zip(profiled.events("step")) {
        let line: Value = serde_json::from_str(line).unwrap();
        let kernels = line["kernels"].as_array().unwrap();
        assert!(kernels.iter().any(|row| row["kernel"] == "matmul_fp8_n" && row["flops"].as_u64().unwrap() > 0));
        let busy: f64 = kernels.iter().map(|row| row["seconds"].as_f64().unwrap()).sum();
        assert!(busy > 0.0 && busy <= line["seconds"].as_f64().unwrap());
        // Two layers. In the first, every token goes to two experts.
        let rows: Vec<Vec<u64>> = serde_json::from_value(line["expert_rows"].clone()).unwrap();
        assert_eq!((rows.len(), rows[0].iter().sum::<u64>()), (2, 2 * step["tokens"].as_u64().unwrap()));
    }
    assert_mentions(&train(&job("cpu"), &variable).1, &["VLFT_PROFILE", "on the CPU"]);
}
