//! Counts one training step of Qwen3-VL-30B-A3B, and estimates its time on a GB10. It needs no GPU and no weights.
//!
//! The real model and ops run on an engine that only counts what they would launch. docs/cuda.md has the results.

#[path = "../tests/cuda/synthetic.rs"]
mod synthetic;

use std::collections::BTreeMap;

use anyhow::Result;
use vlft_data::{MicroBatch, Sequence, Tile};
use vlft_kernels::cuda::Cost;
use vlft_models::{Model, Pass};
use vlft_ops::{AdamW, Engine, ParameterUpdate, Tape};
use vlft_weights::{AdapterSettings, Checkpoint, Quantization};

const CONFIG: &str = include_str!("../../scripts/gpu_check/qwen3-vl-30b.json");
const EXAMPLES: usize = 4;
const TOKENS: usize = 1000;
const SUPERVISED: usize = 100;
/// Rows and columns of image tokens.
const GRID: [usize; 2] = [30, 30];
const RANK: usize = 16;

const TENSOR_FLOPS: f64 = 100e12;
const F32_FLOPS: f64 = 20e12;
const BYTES_A_SECOND: f64 = 230e9;
/// Between one kernel's end and the next one's start.
const LAUNCH_SECONDS: f64 = 3e-6;

type Costs = BTreeMap<String, Cost>;

#[derive(Clone, Copy)]
struct Case {
    title: &'static str,
    fp8: bool,
    dropout: f64,
    experts: bool,
    recomputed: bool,
}

/// The costs of the decoder's step with the optimizer's, and of the frozen tower on its images.
fn count(case: Case) -> Result<[Costs; 2]> {
    let folder = tempfile::tempdir()?;
    let (engine, take_costs) = Engine::cuda_dry_run();
    let model = synthetic::write_model(folder.path(), serde_json::from_str(CONFIG)?, case.fp8, false)?;
    model.load(&model.whole(), &Checkpoint::open(folder.path(), model.schema())?, Quantization::None, &engine)?;
    let targets = ["q_proj", "k_proj", "v_proj", "o_proj", "experts"].map(String::from);
    let selection = model.select(Some(&targets[..4 + usize::from(case.experts)]), &[], 16)?;
    let settings = AdapterSettings { rank: RANK, alpha: 32.0, dropout: case.dropout, rslora: false };
    let parameters = model.attach(&engine, selection.fresh_adapter(settings, 0))?.parameters();
    let moments = parameters
        .iter()
        .map(|(_, parameter)| Ok([engine.zeros(parameter.value().shape())?, engine.zeros(parameter.value().shape())?]));
    let moments: Vec<_> = moments.collect::<Result<_>>()?;
    take_costs();

    pass(&model, &engine, case)?;
    let gradients: Vec<_> =
        parameters.iter().flat_map(|(_, parameter)| parameter.take_gradient().transpose()).collect::<Result<_>>()?;
    engine.norm(&gradients)?;
    let update = AdamW { learning_rate: 0.0, weight_decay: 0.0, step: 1, gradient_scale: 1.0 };
    let updates = parameters.iter().zip(&gradients).zip(&moments).map(|(((_, parameter), gradient), moments)| {
        ParameterUpdate { update, gradient, weights: parameter.value(), moments }
    });
    engine.adamw(&Vec::from_iter(updates))?;
    engine.norm(&Vec::from_iter(parameters.iter().map(|(_, parameter)| parameter.value().clone())))?;
    let decoder = take_costs();

    let tape = Tape::training(&engine);
    for _ in 0..EXAMPLES {
        let tile = Tile { grid: GRID, patches: vec![0.0; GRID[0] * GRID[1] * 4 * 1536] };
        model.encode(&Pass { tape: &tape, recomputed_layers: 0 }, tile, None)?;
    }
    Ok([decoder, take_costs()])
}

/// The batch has no images, since an image token costs the decoder as much as a text token.
fn pass(model: &Model, engine: &Engine, case: Case) -> Result<()> {
    let ids = vec![0; TOKENS];
    let supervised = (TOKENS - SUPERVISED..TOKENS).collect();
    let sequence = Sequence { ids, supervised, tiles: Vec::new(), dropout_key: (case.dropout > 0.0).then_some(0) };
    let batch = MicroBatch { sequences: vec![sequence; EXAMPLES] };
    let tape = Tape::training(engine);
    let recomputed_layers = if case.recomputed { model.layers() } else { 0 };
    let pass = Pass { tape: &tape, recomputed_layers };
    let states = model.embed(&tape, &batch, Vec::new())?;
    model.loss(&tape, &batch, model.forward_layers(&pass, 0..model.layers(), &batch, states)?, 1.0)?;
    tape.backward()
}

/// A kernel's time if its arithmetic and its memory traffic overlap fully, and if they do not overlap at all.
fn seconds(kernel: &str, cost: Cost) -> [f64; 2] {
    let peak = if kernel == "cublas_f32" { F32_FLOPS } else { TENSOR_FLOPS };
    let compute = cost.flops as f64 / peak;
    let traffic = cost.bytes as f64 / BYTES_A_SECOND;
    [compute.max(traffic), compute + traffic].map(|busy| busy + cost.launches as f64 * LAUNCH_SECONDS)
}

/// Prints the first columns of a table row for some kernels together, and returns their best and worst time.
fn row<'a>(title: &str, kernels: impl IntoIterator<Item = (&'a String, &'a Cost)>) -> [f64; 2] {
    let mut sum = Cost::default();
    let mut best = 0.0;
    let mut worst = 0.0;
    for (kernel, &cost) in kernels {
        let [overlapped, serial] = seconds(kernel, cost);
        (best, worst) = (best + overlapped, worst + serial);
        sum += cost;
    }
    let teraflops = sum.flops as f64 / 1e12;
    let gigabytes = sum.bytes as f64 / 1e9;
    print!("| {title} | {} | {teraflops:.1} | {gigabytes:.1} | {best:.2} to {worst:.2} |", sum.launches);
    [best, worst]
}

fn main() -> Result<()> {
    let first = Case { title: "FP8", fp8: true, dropout: 0.0, experts: false, recomputed: false };
    let cases = [
        first,
        Case { title: "FP8, dropout", dropout: 0.05, ..first },
        Case { title: "bf16", fp8: false, ..first },
        Case { title: "FP8, adapters on the experts too", experts: true, ..first },
        Case { title: "FP8, every layer recomputed", recomputed: true, ..first },
    ];
    let counts = cases.into_iter().map(count).collect::<Result<Vec<_>>>()?;
    let columns = "Launches | TFLOP | GB | Seconds";
    let [decoder, tower] = &counts[0];
    println!("| Step | {columns} | Tokens/s |\n| --- | --- | --- | --- | --- | --- |");
    let steps = cases.iter().zip(&counts).map(|(case, [decoder, _])| (case.title, Vec::from_iter(decoder)));
    for (title, kernels) in steps.chain([("FP8, with the vision tower", decoder.iter().chain(tower).collect())]) {
        let [fastest, slowest] = row(title, kernels).map(|seconds| (EXAMPLES * TOKENS) as f64 / seconds);
        println!(" {slowest:.0} to {fastest:.0} |");
    }

    println!("\n| Kernels of the first step | {columns} |\n| --- | --- | --- | --- | --- |");
    let groups =
        ["matmul", "lora", "cublas", "attention", "weighted_swiglu", "combine_choices", "norm", "add_scaled", "rotate"];
    for group in groups.map(Some).into_iter().chain([None]) {
        let is_in = |kernel: &str| groups.into_iter().find(|start| kernel.starts_with(start)) == group;
        row(group.unwrap_or("all others"), decoder.iter().filter(|(kernel, _)| is_in(kernel)));
        println!();
    }
    Ok(())
}
