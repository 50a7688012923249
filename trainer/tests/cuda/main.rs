//! Runs the CUDA build as a user does, on the PTX interpreter. scripts/check-cuda sets that up.

#[path = "../cli/bf16.rs"]
mod bf16;
mod device;
mod generation;
#[allow(dead_code)]
#[path = "../cli/harness.rs"]
mod harness;
mod models;
mod synthetic;

use serde_json::Value;

use bf16::BF16;
use harness::{Job, ROUNDING, assert_mentions};
use models::Format::{self, Bf16, Fp8, Nf4};
use models::{Family, HYBRID, MOE, QWEN2_5, QWEN3, SMOL, Trace};

const CONSERVATIVE: (&str, &str) = ("VLFT_CONSERVATIVE", "1");
/// scripts/check-cuda skips it for the other tests.
const SELF_TEST: (&str, &str) = ("VLFT_SKIP_SELF_TEST", "0");

fn trains_as_the_cpu(family: Family, format: Format) {
    let case = family.routing_to_all().case(format);
    let [cpu, fast, conservative] =
        [case.job("cpu", "f32").trained(), case.job("auto", "auto"), case.job("cuda", "bf16")];

    let trace = Trace::of_training(&fast, &[]);
    assert_eq!(trace.fast_kernels(), family.fast_kernels(format));
    assert!(!trace.has_conservative_kernels());
    case.assert_agrees_in_bf16(&fast, &cpu);

    let trace = Trace::of_training(&conservative, &[CONSERVATIVE]);
    assert!(trace.fast_kernels().is_empty() && trace.has_conservative_kernels());
    case.assert_agrees_in_bf16(&conservative, &cpu);

    // Without rounding to hide behind, a small error in the wiring shows.
    if format == Fp8 {
        let case = family.case(format);
        let [gpu, cpu] = ["cuda:0", "cpu"].map(|device| case.job(device, "f32").trained());
        case.assert_agrees_in_f32(&gpu, &cpu);
    }
}

macro_rules! cases {
    ($($name:ident: $family:ident in $format:ident,)+) => {
        $(#[test] fn $name() { trains_as_the_cpu($family, $format) })+
    };
}

cases! {
    qwen2_5_vl_bf16: QWEN2_5 in Bf16,
    qwen2_5_vl_fp8: QWEN2_5 in Fp8,
    qwen2_5_vl_nf4: QWEN2_5 in Nf4,
    qwen3_vl_bf16: QWEN3 in Bf16,
    qwen3_vl_fp8: QWEN3 in Fp8,
    qwen3_vl_nf4: QWEN3 in Nf4,
    qwen3_vl_moe_bf16: MOE in Bf16,
    qwen3_vl_moe_fp8: MOE in Fp8,
    qwen3_vl_moe_nf4: MOE in Nf4,
    qwen3_5_moe_fp8: HYBRID in Fp8,
    smolvlm_bf16: SMOL in Bf16,
    smolvlm_fp8: SMOL in Fp8,
    smolvlm_nf4: SMOL in Nf4,
}

fn golden_on_the_gpu(case: &str) -> Job {
    Job::case(case).set(&["model.device=cuda"])
}

fn golden_steps(case: &str) -> Vec<serde_json::Value> {
    harness::events(&harness::golden("cases").join(case).join("metrics.jsonl"), "step")
}

fn golden_agrees_in_f32(case: &str) {
    let adapter = harness::golden("cases").join(case).join("adapter.safetensors");
    let adapter = vlft_weights::TensorFile::read(&adapter).unwrap();
    harness::assert_agrees(&golden_on_the_gpu(case).trained(), case, &golden_steps(case), &adapter);
}

/// The fused kernels pad the goldens' small heads. The kernels' own tests have the published sizes.
fn golden_agrees_in_both_types(case: &str) {
    golden_agrees_in_f32(case);
    let rounded = golden_on_the_gpu(case).set(&["model.dtype=bf16"]).set(&bf16::KEEPING_GRADIENTS);
    assert!(!Trace::of_training(&rounded, &[]).kernels().iter().any(|name| name.starts_with("plain_attention")));
    harness::assert_steps_agree(&rounded, &golden_steps(case), &BF16);
    let exact = Job::case(case).set(&["model.device=cpu"]).set(&bf16::KEEPING_GRADIENTS).trained();
    assert_eq!(bf16::gradient_fault(&rounded, &exact, case), None);
}

#[test]
fn gemma_4_agrees_with_peft_in_both_types() {
    ["gemma4-e", "gemma4", "gemma4-all-experts-nf4"].into_iter().for_each(golden_agrees_in_both_types);
}

/// In bf16, rounding would change the choices of the first two.
#[test]
fn glm_agrees_with_peft() {
    ["glm5-next", "glm5-next-nf4"].into_iter().for_each(golden_agrees_in_f32);
    golden_agrees_in_both_types("glm5-all-experts");
}

#[test]
fn a_small_fault_shows_beside_bf16s_rounding() {
    let case = QWEN3.case(Bf16);
    // One more of a hundred of the adapter's inputs is lost.
    let faulty = case.job("cuda", "bf16").set(&["lora.dropout=0.11"]).trained();
    assert!(case.gradient_fault(&faulty, &case.job("cpu", "f32").trained()).is_some());
}

/// In `f32` against transformers on the producer's values. In bf16 these tiny models choose other experts, so there
/// they route to all, and the tensor cores are held against the conservative path.
#[test]
fn quantized_releases_train_on_both_paths() {
    for (fixture, layouts) in [
        ("gptq-shuffled", &["int4"][..]),
        ("mlx-4bit", &["int4"]),
        ("auto-round", &["int4", "int8"]),
        ("modelopt", &["fp8", "nvfp4"]),
    ] {
        let [exact, fast, conservative] = ["f32", "bf16", "bf16"].map(|dtype| {
            let settings = ["model.device=cuda", &format!("model.dtype={dtype}"), "train.max_steps=1"];
            harness::quantized(fixture, "qwen3-vl-moe").set(&settings)
        });
        for job in [&fast, &conservative] {
            job.edit_json("model/config.json", |config| {
                let text = &mut config["text_config"];
                text["num_experts_per_tok"] = text.get("num_experts").unwrap_or(&text["num_local_experts"]).clone();
            });
        }
        let trace = Trace::of_training(&fast, &[]);
        let kernels = layouts.iter().flat_map(|layout| ['n', 't'].map(|side| format!("matmul_{layout}_{side}")));
        assert!(trace.fast_kernels().is_superset(&kernels.collect()), "{fixture}: {:?}", trace.fast_kernels());
        assert!(conservative.command("train").envs([CONSERVATIVE]).output().unwrap().status.success());

        let expected = harness::repository("tests/formats").join(fixture).join("expected/metrics.jsonl");
        let pairs = [
            (exact.trained(), harness::events(&expected, "step"), ROUNDING),
            (fast, conservative.events("step"), BF16),
        ];
        for (job, theirs, tolerance) in pairs {
            for (key, limit) in [("loss", tolerance.loss), ("grad_norm", tolerance.grad_norm)] {
                let [ours, theirs] = [&job.events("step")[0], &theirs[0]].map(|step| step[key].as_f64().unwrap());
                assert!((ours - theirs).abs() <= limit * theirs, "{fixture}: {key} is {ours}, not {theirs}");
            }
        }
    }
}

#[test]
fn a_run_repeats_bit_for_bit_whether_recomputed_or_resumed() {
    let case = MOE.case(Fp8);
    let job = || case.job("cuda", "bf16").set(&["train.schedule=constant", "train.save_every=1"]);
    let plain = job().trained();
    let recomputed = job().set(&["train.recompute=true"]).trained();
    assert!(recomputed.adapter_bytes() == plain.adapter_bytes());
    let resumed = job().set(&["train.max_steps=1"]).trained().set(&["train.max_steps=2"]);
    resumed.succeeds("train --resume");
    assert!(resumed.adapter_bytes() == plain.adapter_bytes());
}

#[test]
fn streamed_experts_and_images_that_are_encoded_together_change_no_bit() {
    let case = MOE.case(Fp8);
    // The second epoch has the images in other company, and takes them from the cache or encodes them again.
    let settings = ["lora.init_from=", "lora.vision_targets=", "train.max_steps=4", "data.shuffle=true"];
    let [plain, other] = [&[][..], &["model.stream_experts=true", "train.cache_features=false"]]
        .map(|changes| case.job("cuda", "bf16").set(&settings).set(changes).trained());
    assert!(other.adapter_bytes() == plain.adapter_bytes());
}

#[test]
fn the_host_never_waits_in_a_layer_and_experts_add_no_launches() {
    let [small, deep, wide] = [(2, 4), (4, 4), (2, 12)].map(|(layers, experts)| {
        let mut family = MOE;
        (family.layers, family.experts) = (layers, experts);
        let case = family.case(Fp8);
        let counts = |steps: usize| {
            let job = case.job("cuda", "bf16").set(&[&format!("train.max_steps={steps}")]);
            let trace = Trace::of_training(&job.set(&["train.save_every=9"]), &[]);
            [trace.count("launch") + trace.count("cublas"), trace.count("wait")]
        };
        // One step's, without loading and saving.
        let first = counts(1);
        let both = counts(2);
        [both[0] - first[0], both[1] - first[1]]
    });
    assert!(deep[0] > small[0] && wide[0] == small[0], "launches: {small:?}, {deep:?}, {wide:?}");
    // A copy each for the loss, the gradient's norm and the check that the adapter is finite, and then one wait.
    assert!(small[1] <= 4 && [deep[1], wide[1]] == [small[1]; 2], "waits: {small:?}, {deep:?}, {wide:?}");
}

#[test]
fn a_broken_fast_kernel_is_replaced_with_a_warning() {
    let case = MOE.routing_to_all().case(Fp8);
    let job = case.job("cuda", "bf16");
    let trace = Trace::of_training(&job, &[SELF_TEST, ("CUDA_SIM_BREAK", "matmul_fp8_t,attention_128_backward_kv")]);
    assert_mentions(&trace.messages, &["warning: THE CUDA KERNEL matmul_fp8_t", "attention_128_backward FAILS"]);
    let mut expected = MOE.fast_kernels(Fp8);
    expected.retain(|name| name != "matmul_fp8_t" && !name.starts_with("attention_128_backward"));
    // Without the fused kernel, a LoRA update is a product of its own.
    expected.insert("matmul_f32_n".into());
    assert_eq!(trace.fast_kernels(), expected);
    case.assert_agrees_in_bf16(&job, &case.job("cpu", "f32").trained());
}

#[test]
fn nobody_trains_on_a_broken_kernel_that_has_no_substitute() {
    let job = Job::case("qwen3-vl");
    let output = job.command("train").envs([SELF_TEST, ("CUDA_SIM_BREAK", "norm_backward")]).output().unwrap();
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["norm_backward fails its self-test", "\"cpu\""]);
    assert!(output.status.code() == Some(1) && job.events("start").is_empty());
}

#[test]
fn doctor_passes_unless_a_kernel_is_broken() {
    let job = Job::case("qwen3-vl");
    let [sound, broken] = ["", "matmul_nf4_n"].map(|kernel| {
        let output = job.program().args(["doctor", "--json"]).env("CUDA_SIM_BREAK", kernel).output().unwrap();
        (output.status.code(), serde_json::from_slice::<Value>(&output.stdout).unwrap())
    });
    assert_eq!([sound.0, broken.0], [Some(0), Some(1)], "{}", sound.1["faults"]);
    assert_mentions(&broken.1["faults"].to_string(), &["cuda:0", "matmul_nf4_n"]);
    let kernels = sound.1["devices"].as_array().unwrap().last().unwrap()["kernels"].as_array().unwrap();
    let origin = &sound.1["devices"].as_array().unwrap().last().unwrap()["modules"]["matmul"];
    assert_eq!(origin, "PTX for sm_121, as the cubin was refused (CUDA_ERROR_NO_BINARY_FOR_GPU)");
    let matmul = kernels.iter().find(|kernel| kernel["name"] == "matmul_fp8_t").unwrap();
    assert!(["error", "flops_per_second", "share_of_cublas"].iter().all(|key| matmul[key].is_f64()));
}

#[test]
fn the_plan_counts_the_gpu_and_a_missing_one_is_an_error() {
    let job = Job::case("qwen3-vl");
    assert_mentions(&job.succeeds("check")[0], &["GPU context"]);
    job.set(&["model.device=cuda:1"]).fails("train", &["model.device", "no cuda:1"]);
}
