//! Small random models with the published head sizes, and runs of them whose launches are known.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::bf16::{BF16, KEEPING_GRADIENTS, gradient_fault};
use crate::harness::{Job, ROUNDING, assert_moved_alike, assert_steps_agree, golden};
use crate::synthetic::write_model;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Bf16,
    Fp8,
    Nf4,
}

/// A golden model's tokenizer and images, at other widths.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    golden: &'static str,
    /// The decoder's and the tower's.
    head_sizes: [usize; 2],
    pub(crate) layers: usize,
    pub(crate) experts: usize,
    top_k: usize,
    /// Between them, the families adapt every kind of layer.
    targets: [&'static str; 2],
}

const fn family(golden: &'static str, head_sizes: [usize; 2], experts: usize, targets: [&'static str; 2]) -> Family {
    Family { golden, head_sizes, layers: 2, experts, top_k: 2, targets }
}

pub(crate) const QWEN2_5: Family = family("qwen2.5-vl", [128, 80], 0, ["'q_proj', 'k_proj', 'up_proj'", "'qkv'"]);
pub(crate) const QWEN3: Family = family("qwen3-vl", [128, 64], 0, ["'v_proj', 'gate_proj', 'down_proj'", ""]);
pub(crate) const MOE: Family = family("qwen3-vl-moe", [128, 72], 4, ["'q_proj', 'o_proj', 'experts'", "'qkv'"]);
pub(crate) const HYBRID: Family =
    family("qwen3.5-moe", [256, 72], 4, ["'q_proj', 'k_proj', 'in_proj_qkv', 'up_proj', 'experts'", ""]);
pub(crate) const SMOL: Family = family("smolvlm", [64, 72], 0, ["'q_proj', 'o_proj'", "'patch_embedding', 'fc1'"]);

impl Family {
    /// For bf16, whose rounding would send a few tokens to other experts, and so change what those learn.
    pub(crate) fn routing_to_all(self) -> Self {
        Self { top_k: self.experts, ..self }
    }

    fn config(self) -> Value {
        let path = golden("models").join(self.golden).join("config.json");
        let mut config: Value = vlft_weights::files::read_json(&path).unwrap();
        let Self { layers, experts, .. } = self;
        let [head, tower_head] = self.head_sizes;
        // More than one FP8 block each way, and a part of one.
        let hidden = if self.golden == "qwen2.5-vl" { 2 * head } else { 192 };
        let inner = 144;
        let text = json!({
            "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "head_dim": head,
            "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": experts, "moe_intermediate_size": inner,
            "rope_scaling": {"mrope_section": [24, 20, 20]}, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts_per_tok": self.top_k,
        });
        let tower = json!({
            "hidden_size": 2 * tower_head, "out_hidden_size": hidden, "depth": layers, "num_hidden_layers": layers,
            "intermediate_size": 40,
            "deepstack_visual_indexes": if self.golden.starts_with("qwen3.5") { &[][..] } else { &[0] },
        });
        let text_place = if config.get("text_config").is_some() { "/text_config" } else { "" };
        replace(config.pointer_mut(text_place).unwrap(), &text);
        replace(&mut config["vision_config"], &tower);
        config
    }

    /// The model in `format`, with an adapter that one large step on the CPU has taken away from zero.
    pub(crate) fn case(self, format: Format) -> Case {
        let home = Job::fresh(self.golden).with_model_copy(self.golden);
        write_model(&home.path("model"), self.config(), format == Format::Fp8, true).unwrap();
        let settings = vec![
            format!("model.id={}", home.path("model").display()),
            format!("model.quantize={}", if format == Format::Nf4 { "nf4" } else { "none" }),
            format!("lora.targets=[{}]", self.targets[0]),
            format!("lora.vision_targets=[{}]", self.targets[1]),
            (if self.golden == "smolvlm" { "data.longest_edge=32" } else { "data.max_pixels=1536" }).into(),
            "lora.rank=4".into(),
            "lora.dropout=0.1".into(),
            "train.max_steps=2".into(),
        ];
        let home = home.set(&Vec::from_iter(settings.iter().map(String::as_str)));
        let home = home.set(&["model.device=cpu", "train.max_steps=1", "train.learning_rate=5e-3"]).trained();
        Case { family: self, home, settings }
    }

    /// The fast kernels that a step in bf16 must launch, and no other.
    pub(crate) fn fast_kernels(self, format: Format) -> BTreeSet<String> {
        let [decoder, tower] = self.head_sizes.map(|size| size.next_multiple_of(16));
        let mut names = BTreeSet::from([format!("attention_{tower}_forward")]);
        for size in [decoder, if self.targets[1].is_empty() { decoder } else { tower }] {
            names.extend(["forward", "backward_q", "backward_kv"].map(|pass| format!("attention_{size}_{pass}")));
        }
        names.extend(['n', 't'].map(|side| format!("matmul_{format:?}_{side}").to_lowercase()));
        // The tower is stored in bf16.
        names.insert("matmul_bf16_t".into());
        names.extend((!self.targets[1].is_empty()).then(|| "matmul_bf16_n".into()));
        let scans = ["scores", "forward", "backward_writes", "backward_reads", "backward_keys"]
            .map(|scan| format!("delta_chunk_{scan}"));
        names.extend(scans.into_iter().filter(|_| self.golden.starts_with("qwen3.5")));
        names.extend(["down", "outer"].map(|kind| format!("lora_{kind}")));
        names
    }
}

/// Replaces the settings that `config` has, at any depth.
fn replace(config: &mut Value, settings: &Value) {
    let Some(settings) = settings.as_object() else { return *config = settings.clone() };
    for (key, value) in settings {
        config.get_mut(key).into_iter().for_each(|part| replace(part, value));
    }
}

pub(crate) struct Case {
    family: Family,
    /// Holds the model and the first adapter.
    home: Job,
    settings: Vec<String>,
}

impl Case {
    pub(crate) fn first_adapter(&self) -> PathBuf {
        self.home.path("out/adapter")
    }

    pub(crate) fn job(&self, device: &str, dtype: &str) -> Job {
        let first = format!("lora.init_from={}", self.first_adapter().display());
        let job = Job::case(self.family.golden).set(&Vec::from_iter(self.settings.iter().map(String::as_str)));
        job.set(&KEEPING_GRADIENTS).set(&[&first, &format!("model.device={device}"), &format!("model.dtype={dtype}")])
    }

    pub(crate) fn gradient_fault(&self, rounded: &Job, exact: &Job) -> Option<String> {
        // Where a golden case chooses among its experts, PyTorch's error is mostly that of other choices.
        let case = match self.family.golden {
            "qwen3-vl-moe" => "all-experts-qwen3-vl",
            other => other,
        };
        gradient_fault(rounded, exact, case)
    }

    #[track_caller]
    pub(crate) fn assert_agrees_in_bf16(&self, job: &Job, reference: &Job) {
        assert_steps_agree(job, &reference.events("step"), &BF16);
        assert_eq!(self.gradient_fault(job, reference), None);
    }

    #[track_caller]
    pub(crate) fn assert_agrees_in_f32(&self, job: &Job, reference: &Job) {
        assert_steps_agree(job, &reference.events("step"), &ROUNDING);
        assert_moved_alike(&self.home.adapter(), &job.adapter(), &reference.adapter());
    }
}

/// What the interpreter was asked to do after the self-test, and what the user was told.
pub(crate) struct Trace {
    lines: Vec<String>,
    pub(crate) messages: String,
}

impl Trace {
    /// `vlft check` launches nothing but the self-test, and so tells how much of the log to skip.
    pub(crate) fn of_training(job: &Job, variables: &[(&str, &str)]) -> Self {
        let [(self_test, _), (log, messages)] = ["check", "train"].map(|command| {
            let log = job.path(&format!("{command}.log"));
            let output =
                job.command(command).envs(variables.iter().copied()).env("CUDA_SIM_LOG", &log).output().unwrap();
            let messages = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.success(), "{command}: {messages}");
            (fs::read_to_string(log).unwrap_or_default(), messages)
        });
        assert!(!log.is_empty(), "these tests need the interpreter: run scripts/check-cuda");
        let last_launch = self_test.lines().enumerate().filter(|(_, line)| !line.starts_with("wait")).last();
        Self { lines: log.lines().skip(last_launch.map_or(0, |(at, _)| at + 1)).map(str::to_owned).collect(), messages }
    }

    /// Of "launch", "cublas" or "wait".
    pub(crate) fn count(&self, kind: &str) -> usize {
        self.lines.iter().filter(|line| line.starts_with(kind)).count()
    }

    pub(crate) fn kernels(&self) -> BTreeSet<String> {
        self.lines.iter().filter_map(|line| Some(line.strip_prefix("launch ")?.split(' ').next()?.into())).collect()
    }

    pub(crate) fn fast_kernels(&self) -> BTreeSet<String> {
        let is_fast = |name: &String| {
            ["matmul_", "lora_down", "lora_outer", "attention_", "delta_chunk"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        self.kernels().into_iter().filter(|name| is_fast(name) && name != "attention_means").collect()
    }

    pub(crate) fn has_conservative_kernels(&self) -> bool {
        self.kernels().iter().any(|name| name.starts_with("plain_attention") || name == "unpack_bf16")
    }
}
