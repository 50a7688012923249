//! From a config to a run that is ready for its first step. Every rank goes through this, in step with the others.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use vlft_data::Digests;
use vlft_models::Selection;
use vlft_ops::Engine;
use vlft_weights::{Checkpoint, files, human_bytes};

use super::optimizer::Optimizer;
use super::profile::Profiler;
use super::training_loop::Leader;
use super::worker::Worker;
use super::{Role, Start, TrainSchedule, Trainer, consistency};
use crate::config::{Config, Precision, Settings};
use crate::distributed::ProcessGroup;
use crate::inputs::adapter::LoraSpec;
use crate::inputs::base::{self, Base};
use crate::inputs::data::{Data, History};
use crate::inputs::features::FeatureCache;
use crate::inputs::metadata::{self, AdapterMetadata};
use crate::inputs::sampler::Sampler;
use crate::plan::{Execution, Task};
use crate::report::Page;
use crate::resolve::{self, ResolvedConfig};
use crate::run::{self, Identity, Output, RunCheckpoint, State, resume};
use crate::runtime::Runtime;

impl Trainer {
    /// Everything that can be checked is checked before the weights are downloaded or read.
    pub fn new(config: &Config, start: Start) -> Result<Self> {
        Self::in_group(&ProcessGroup::alone(), config, start)
    }

    /// The same on several ranks. Each must call this and then [`Trainer::run`]. Only rank 0's `start` counts.
    pub fn in_group(group: &ProcessGroup, config: &Config, start: Start) -> Result<Self> {
        consistency::confirm_settings(group, config.settings())?;
        let (output, resumed) = group.is_leader().then(|| open_output(config.settings(), start)).transpose()?.unzip();
        let resumed = resumed.flatten();
        let earlier =
            group.broadcast(0, group.is_leader().then(|| resumed.as_ref().map(|saved| saved.state.clone())))?;
        let earlier = earlier.as_ref();
        let settings = match earlier {
            Some(earlier) => resolve::for_resume(config, &earlier.config, earlier.history.branch.as_deref())?,
            None => config.settings().clone(),
        };
        let precision = earlier.map_or(Precision::Auto, |earlier| earlier.config.model.dtype);
        let runtime = Runtime::open(group, &settings.model, precision)?;
        let Runtime { engine, base, .. } = &runtime;
        let profiler = if group.is_leader() { Profiler::from_environment(engine)? } else { None };
        consistency::confirm_model(group, base, engine)?;
        // A resumed run no longer needs the adapter that it began from: its own has the same shape.
        let first =
            settings.lora.init_from.as_deref().map(|first| resumed.as_ref().map_or(first, |saved| &saved.folder));
        let spec = group.is_leader().then(|| LoraSpec::new(&base.model, &settings.lora, first)).transpose()?;
        let shape = group.broadcast(0, spec.as_ref().map(LoraSpec::shape))?;
        let selection = base.model.selection_of(&shape.empty_adapter());
        let begin = || earlier.map_or_else(|| History::new(&settings), |earlier| Ok(earlier.history.clone()));
        let mut history = group.broadcast(0, group.is_leader().then(begin).transpose()?)?;
        let mut data = Data::for_training(base, &settings, &mut history)?;
        consistency::confirm_data(group, &data)?;

        let trainable_parameters = selection.parameters();
        let execution = earlier.and_then(|earlier| earlier_execution(earlier, &settings, group.ranks()));
        let task = Task::train(&settings.train, &selection, execution);
        let plan = runtime.plan(&settings, &task, &mut data)?;
        let config = ResolvedConfig::new(
            settings,
            base.commit(),
            engine.dtype(),
            shape.settings,
            plan.quantization,
            &data.processor,
        )?;
        let budget = &plan.ranks[group.rank()];
        let sampler = Sampler::new(&config, data.train.len());
        let schedule = TrainSchedule::new(&config.train, &sampler);
        schedule.warn_of_long_warmup();

        let checkpoint = base.checkpoint()?;
        let identity = identify(base::fingerprint(base.folder(), &checkpoint)?, &selection, &data);
        consistency::confirm_weights(group, &identity.model)?;
        let step = earlier.map_or(0, |earlier| earlier.step);
        let is_same_validation = |earlier: &State| earlier.identity.validation == identity.validation;
        let compared_from =
            earlier.map_or(0, |earlier| if is_same_validation(earlier) { earlier.compared_from } else { step + 1 });
        let execution = plan.execution;
        let ranks = group.ranks();
        let state = State { step, config, execution, ranks, identity, history, compared_from };
        let metadata = metadata(&state, base, &checkpoint, &data)?;
        let adapter = spec.map(|spec| match &resumed {
            Some(saved) => {
                check_resume(saved, &state, schedule.steps)?;
                spec.into_resumed(&base.model, &saved.folder)
            }
            None => Ok(spec.into_adapter(state.config.train.seed)),
        });
        let adapter = consistency::share_adapter(group, adapter.transpose()?, &shape)?;

        let examples = data.train.len();
        let held_out = data.validation.len();
        let steps = schedule.steps;
        log::info!("{examples} examples to train on and {held_out} held out; {steps} steps on {}", engine.name());
        log::info!("{trainable_parameters} trainable parameters; planned memory {}", human_bytes(plan.peak() as u64));
        consistency::introduce(group, engine, &plan)?;
        let cache = task.caches_features.then(|| open_cache(group, &state, engine, base, budget.cache_bytes));
        let Data { processor, train, validation, .. } = data;
        let runner = runtime.load(&plan, &checkpoint, processor, cache)?;
        let lora = runner.model.attach(&runner.engine, adapter)?;
        let mut optimizer = Optimizer::new(&runner.engine, lora.parameters(), &state.config.train)?;
        if earlier.is_some() {
            optimizer.restore(consistency::share_tensors(
                group,
                resumed.as_ref().map(RunCheckpoint::optimizer).transpose()?,
            )?)?;
        }
        let worker = Worker { config: state.config.clone(), sampler, schedule, train, validation, runner, optimizer };
        // Rank 0 changes nothing in the output folder until all are ready.
        group.all_gather(())?;

        let Some(output) = output else {
            return Ok(Self { group: group.clone(), role: Role::Follower(worker.into()) });
        };
        let page = Page::new(output.report(), &state.config, steps, budget.breakdown(), &worker.validation);
        let leader = Leader {
            worker,
            state,
            resumed,
            output,
            metadata,
            page,
            lora,
            trainable_parameters,
            profiler,
            is_sound: true,
        };
        Ok(Self { group: group.clone(), role: Role::Leader(leader.into()) })
    }
}

/// The locked folder, and the checkpoint to go on from.
fn open_output(config: &Settings, start: Start) -> Result<(Output, Option<RunCheckpoint>)> {
    let folder = &config.train.output_dir;
    let output = Output::lock(folder)?;
    let resumed = find_checkpoint(folder, start)?;
    ensure!(
        !run::is_merge_of_run(config.model.id.as_ref(), folder),
        "this run would move {}, which model.id names; set a new train.output_dir",
        config.model.id
    );
    if let Some(first) = config.lora.init_from.as_ref().filter(|_| resumed.is_none()) {
        ensure!(
            !run::is_part_of_run(first, folder),
            "starting this run would delete {}, which lora.init_from names; set a new train.output_dir",
            first.display()
        );
    }
    Ok((output, resumed))
}

fn find_checkpoint(output: &Path, start: Start) -> Result<Option<RunCheckpoint>> {
    match start {
        Start::Fresh if run::holds_a_run(output) => {
            bail!(
                "{} already holds a run; go on with it with --resume, or replace it with --overwrite",
                output.display()
            )
        }
        Start::Fresh | Start::Overwrite => Ok(None),
        Start::Resume => resume::newest(output),
        Start::ResumeFrom(folder) => resume::named(&folder, output).map(Some),
    }
}

/// A resumed run's execution stands, unless what it came from has changed.
fn earlier_execution(earlier: &State, config: &Settings, ranks: usize) -> Option<Execution> {
    let origin = |Settings { train, .. }: &Settings| (train.packing, train.recompute, train.parallel);
    ((origin(&earlier.config), earlier.ranks) == (origin(config), ranks)).then_some(earlier.execution)
}

fn identify(model: String, selection: &Selection, data: &Data) -> Identity {
    let targets = blake3::hash(Vec::from_iter(selection.names()).join(" ").as_bytes()).to_hex().to_string();
    Identity { model, targets, train: data.train.digest(), validation: data.validation.digest() }
}

fn metadata(state: &State, base: &Base, checkpoint: &Checkpoint, data: &Data) -> Result<AdapterMetadata> {
    let State { identity, history, .. } = state;
    let Settings { model, data: data_settings, .. } = &*state.config;
    let config: Value = files::read_json(&base.folder().join("config.json"))?;
    let served_template = vlft_data::chat_templates(base.folder())?.into_iter().next().map(|(_, source)| source);
    Ok(AdapterMetadata {
        format_version: metadata::FORMAT_VERSION,
        dtype: model.dtype,
        quantize: model.quantize,
        base: Some(checkpoint.packaging()),
        max_pixels: data_settings.max_pixels,
        longest_edge: data_settings.longest_edge,
        held_out: identity.validation.clone(),
        revision: model.revision.clone(),
        branch: history.branch.clone(),
        fingerprint: Some(identity.model.clone()),
        base_config: json!({"model_type": config["model_type"], "quantization_config": config["quantization_config"]}),
        request: data.train.shared_request()?,
        data_prompt: data_settings.prompt.clone(),
        thinking: data_settings.thinking,
        has_other_template: served_template != history.chat_template,
        chat_template: history.chat_template.clone(),
        opens_reasoning: data.processor.opens_reasoning(),
        stop_tokens: data.processor.stop_tokens.clone(),
        merged_adapters: Vec::new(),
        ancestors: history.ancestors.clone(),
        has_incomplete_history: history.is_incomplete,
        split: history.split,
        held_out_examples: Digests::default().with(&data.validation),
        trained_on: Some(history.inherited.clone().with(&data.train)),
    })
}

fn check_resume(saved: &RunCheckpoint, state: &State, steps: usize) -> Result<()> {
    resume::compare(saved, state)?;
    let step = state.step;
    ensure!(step <= steps, "the checkpoint is at step {step} of a run that now has {steps}; raise train.max_steps");
    log::info!("resuming from {}", saved.folder.display());
    Ok(())
}

fn open_cache(group: &ProcessGroup, state: &State, engine: &Engine, base: &Base, bytes: usize) -> FeatureCache {
    let data = &state.config.data;
    let output = &state.config.train.output_dir;
    let version = env!("CARGO_PKG_VERSION");
    // All that features depend on, apart from the image. The model's digest covers its image processor's settings.
    let context = (&state.identity.model, data.max_pixels, data.longest_edge, engine.dtype(), engine.name(), version);
    // Another machine has no such folder yet. If it cannot have one, it keeps features only in memory.
    files::create_folder(output).ok();
    FeatureCache::new(
        &format!("{context:?}"),
        base.model.feature_shape(),
        bytes,
        run::cache_folder(output, group.rank()),
        group.ranks(),
    )
}
