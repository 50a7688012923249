//! Counts the work of Qwen3-VL-30B-A3B and GLM-5.3-Flash on a GPU, and estimates its time on a GB10. It needs no GPU
//! and no weights.
//!
//! The real model and ops run on an engine that only counts what they would launch. docs/cuda.md has the results.
//! With `--json` it prints only the counts that scripts/gpu-counts holds to their targets.

#[path = "../tests/cuda/synthetic.rs"]
mod synthetic;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, json};
use vlft_data::{MicroBatch, Sequence, Tile};
use vlft_kernels::cuda::Cost;
use vlft_models::{Capacity, Continuation, KeyedTile, Model, Pass, Placement};
use vlft_ops::{AdamW, Engine, ParameterUpdate, Tape, Tensor, Var};
use vlft_weights::{AdapterSettings, Checkpoint, Quantization};

const CONFIG: &str = include_str!("../../scripts/gpu_check/qwen3-vl-30b.json");
/// The other keys' defaults are the published values.
const GLM_CONFIG: &str = r#"{
    "model_type": "glm5_next", "image_token_id": 154854,
    "text_config": {"index_kpool": 4}, "vision_config": {"out_hidden_size": 4096}
}"#;
const EXAMPLES: usize = 4;
const RANK: usize = 16;

/// One of the recipe's invoices, and a page at a higher resolution.
const INVOICE: Example = Example { tokens: 313, supervised: 59, grid: [16, 16] };
const PAGE: Example = Example { tokens: 1000, supervised: 100, grid: [30, 30] };

const TENSOR_FLOPS: f64 = 100e12;
const F32_FLOPS: f64 = 20e12;
const BYTES_A_SECOND: f64 = 230e9;
/// Between one kernel's end and the next one's start.
const LAUNCH_SECONDS: f64 = 3e-6;

type Costs = BTreeMap<String, Cost>;

#[derive(Clone, Copy)]
struct Example {
    tokens: usize,
    supervised: usize,
    /// Rows and columns of image tokens.
    grid: [usize; 2],
}

#[derive(Clone, Copy)]
struct Setup {
    config: &'static str,
    fp8: bool,
    adapts_experts: bool,
}

/// The model with an adapter that has dropout, on an engine that only counts.
struct DryRun {
    model: Model,
    engine: Engine,
    take_costs: Box<dyn Fn() -> Costs>,
    /// Each with AdamW's moments.
    parameters: Vec<(Var, [Tensor; 2])>,
}

impl DryRun {
    fn new(Setup { config, fp8, adapts_experts }: Setup) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (engine, take_costs) = Engine::cuda_dry_run();
        let model = synthetic::write_model(folder.path(), serde_json::from_str(config)?, fp8, false)?;
        let placement = Placement { quantization: Quantization::None, streams_experts: false };
        model.load(&model.whole(), &Checkpoint::open(folder.path(), model.schema())?, placement, &engine)?;
        let targets = ["q_proj", "k_proj", "v_proj", "o_proj", "experts"].map(String::from);
        let selection = model.select(adapts_experts.then_some(&targets), &[], RANK)?;
        let settings = AdapterSettings { rank: RANK, alpha: 32.0, dropout: 0.05, rslora: false };
        let mut parameters = Vec::new();
        for (_, parameter) in model.attach(&engine, selection.fresh_adapter(settings, 0))?.parameters() {
            let moments = [engine.zeros(parameter.value().shape())?, engine.zeros(parameter.value().shape())?];
            parameters.push((parameter, moments));
        }
        take_costs();
        Ok(Self { model, engine, take_costs: Box::new(take_costs), parameters })
    }

    /// Forward, loss, backward and AdamW, with the calls of the training loop. The batch has no images, since an image
    /// token costs the decoder as much as a text token.
    fn step(&self, Example { tokens, supervised, .. }: Example, recomputed_layers: usize) -> Result<Costs> {
        let Self { model, engine, parameters, .. } = self;
        let supervised = (tokens - supervised..tokens).collect();
        let sequence = Sequence { ids: vec![0; tokens], supervised, tiles: Vec::new(), dropout_key: Some(0) };
        let batch = MicroBatch { sequences: vec![sequence; EXAMPLES] };
        let tape = Tape::training(engine);
        let pass = Pass { tape: &tape, recomputed_layers };
        let states = model.forward_layers(&pass, 0..model.layers(), &batch, model.embed(&tape, &batch, Vec::new())?)?;
        let loss = model.loss(&tape, &batch, states, 1.0)?;
        tape.backward()?;

        let gradients = parameters.iter().map(|(parameter, _)| parameter.take_gradient()?.context("no gradient"));
        let gradients = gradients.collect::<Result<Vec<_>>>()?;
        let squares = engine.sum_of_squares(&gradients)?;
        let update = AdamW { learning_rate: 0.0, weight_decay: 0.0, step: 1 };
        let updates = parameters.iter().zip(&gradients).map(|((parameter, moments), gradient)| ParameterUpdate {
            update,
            gradient,
            weights: parameter.value(),
            moments,
        });
        engine.adamw(&Vec::from_iter(updates), &squares, 1.0)?;
        let values = Vec::from_iter(parameters.iter().map(|(parameter, _)| parameter.value().clone()));
        engine.read(&[&squares, &engine.sum_of_squares(&values)?], &[loss])?;
        Ok((self.take_costs)())
    }

    /// The frozen vision tower, on a step's images.
    fn tower(&self, Example { grid, .. }: Example) -> Result<Costs> {
        let patches = vec![0.0; grid[0] * grid[1] * self.model.pixel_bytes() / size_of::<f32>()];
        let tiles =
            (0..EXAMPLES).map(|_| KeyedTile { tile: Tile { grid, patches: patches.clone() }, dropout_key: Some(0) });
        self.model.encode(&Pass { tape: &Tape::training(&self.engine), recomputed_layers: 0 }, tiles.collect())?;
        Ok((self.take_costs)())
    }

    /// One decode step of one sequence, without a draft.
    fn token(&self, Example { tokens, .. }: Example) -> Result<Costs> {
        let prompt = Sequence { ids: vec![0; tokens], supervised: vec![tokens], ..Sequence::default() };
        let capacity = Capacity { tokens: tokens + 1, sequences: 1 };
        let mut generation = self.model.generation(&self.engine, &self.model.whole(), capacity);
        let inputs = [Continuation { slot: generation.reserve(&prompt, 1).context("no slot")?, ids: vec![0] }];
        let states = generation.decode(&inputs, generation.embed(&inputs)?)?;
        generation.logits(&generation.final_norm(states)?)?.most_likely()?;
        Ok((self.take_costs)())
    }
}

fn total<'a>(costs: impl IntoIterator<Item = (&'a String, &'a Cost)>) -> Cost {
    let mut sum = Cost::default();
    costs.into_iter().for_each(|(_, &cost)| sum += cost);
    sum
}

/// A kernel's time if its arithmetic and its memory traffic overlap fully, and if they do not overlap at all.
fn seconds(kernel: &str, cost: Cost) -> [f64; 2] {
    let is_f32 = ["cublas_f32", "route", "few_rows"].iter().any(|start| kernel.starts_with(start));
    let compute = cost.flops as f64 / if is_f32 { F32_FLOPS } else { TENSOR_FLOPS };
    let traffic = cost.bytes as f64 / BYTES_A_SECOND;
    [compute.max(traffic), compute + traffic].map(|busy| busy + cost.launches as f64 * LAUNCH_SECONDS)
}

/// Prints a table row for some kernels together.
fn row<'a>(title: &str, kernels: impl IntoIterator<Item = (&'a String, &'a Cost)> + Clone) {
    let times =
        |bound: usize| kernels.clone().into_iter().map(|(kernel, &cost)| seconds(kernel, cost)[bound]).sum::<f64>();
    let [best, worst] = [0, 1].map(|bound| 1e3 * times(bound));
    let Cost { launches, flops, bytes } = total(kernels);
    let [teraflops, gigabytes] = [flops as f64 / 1e12, bytes as f64 / 1e9];
    println!("| {title} | {launches} | {teraflops:.1} | {gigabytes:.1} | {best:.0} to {worst:.0} |");
}

fn main() -> Result<()> {
    let recipe = Setup { config: CONFIG, fp8: true, adapts_experts: false };
    let run = DryRun::new(recipe)?;
    let counted = [
        ("step_1250", "A step of 1,252 tokens", run.step(INVOICE, 0)?),
        ("step_4000", "A step of 4,000 tokens", run.step(PAGE, 0)?),
        ("tower", "The tower, four images of 256 tokens", run.tower(INVOICE)?),
        ("token", "A generated token", run.token(INVOICE)?),
    ];
    if std::env::args().any(|argument| argument == "--json") {
        let counts = counted.iter().map(|(key, _, costs)| {
            let Cost { launches, bytes, .. } = total(costs);
            let waits = costs.get("download").map_or(0, |downloads| downloads.launches);
            (key.to_string(), json!({"launches": launches, "waits": waits, "bytes": bytes}))
        });
        println!("{}", json!(Map::from_iter(counts)));
        return Ok(());
    }

    let columns = "Launches | TFLOP | GB | Milliseconds |\n| --- | --- | --- | --- | --- |";
    println!("| Work | {columns}");
    counted.iter().for_each(|(_, title, costs)| row(title, costs));
    row("The tower, four images of 900 tokens", &run.tower(PAGE)?);
    row("4,000 tokens, every layer recomputed", &run.step(PAGE, run.model.layers())?);
    row(
        "4,000 tokens, adapters on the experts too",
        &DryRun::new(Setup { adapts_experts: true, ..recipe })?.step(PAGE, 0)?,
    );
    row("4,000 tokens, weights in bf16", &DryRun::new(Setup { fp8: false, ..recipe })?.step(PAGE, 0)?);

    println!("\n| Kernels of the step of 4,000 tokens | {columns}");
    let groups = ["matmul", "lora", "cublas", "attention", "prepare_heads", "route", "combine_choices", "norm"];
    for group in groups.map(Some).into_iter().chain([None]) {
        let is_in = |kernel: &str| groups.into_iter().find(|start| kernel.starts_with(start)) == group;
        row(group.unwrap_or("all others"), counted[1].2.iter().filter(|(kernel, _)| is_in(kernel)));
    }

    let glm = DryRun::new(Setup { config: GLM_CONFIG, ..recipe })?;
    println!("\n| GLM-5.3-Flash | {columns}");
    row("One pass of 4,000 tokens", &glm.step(PAGE, 0)?);
    row("The same, every layer recomputed", &glm.step(PAGE, glm.model.layers())?);
    row("One pass of 1,252 tokens", &glm.step(INVOICE, 0)?);
    Ok(())
}
