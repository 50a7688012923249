//! From a config to a run that is ready for its first step. All ranks run this together.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use vlft_data::Digests;
use vlft_weights::{Checkpoint, files, human_bytes};

use super::optimizer::Optimizer;
use super::profile::Profiler;
use super::training_loop::Leader;
use super::worker::Worker;
use super::{Role, TrainSchedule, Trainer, consistency};
use crate::config::{Config, Precision, Settings};
use crate::distributed::ProcessGroup;
use crate::generate::Answerer;
use crate::inputs::adapter::LoraSpec;
use crate::inputs::base::{self, Base};
use crate::inputs::data::{Data, History};
use crate::inputs::features::Folder;
use crate::inputs::metadata::{self, AdapterMetadata};
use crate::inputs::sampler::Sampler;
use crate::inputs::schema;
use crate::plan::Task;
use crate::report::RunReport;
use crate::resolve::{self, ResolvedConfig};
use crate::run::resume::{self, Start};
use crate::run::{self, Identity, Output, RunCheckpoint, State};
use crate::runtime::{ModelCache, Runtime};

impl Trainer {
    /// Everything that can be checked is checked before the weights are downloaded or read.
    pub fn new(config: &Config, start: Start) -> Result<Self> {
        Self::in_group(&ProcessGroup::alone(), config, start)
    }

    /// [`Trainer::new`] for several ranks. Each must call this and then [`Trainer::run`]. Only rank 0's `start` counts.
    pub fn in_group(group: &ProcessGroup, config: &Config, start: Start) -> Result<Self> {
        Self::set_up(group, config, start, None)
    }

    /// A run of a sweep. It does not validate before its first step.
    pub(crate) fn in_sweep(group: &ProcessGroup, config: &Config, start: Start, cache: &ModelCache) -> Result<Self> {
        Self::set_up(group, config, start, Some(cache.clone()))
    }

    fn set_up(group: &ProcessGroup, config: &Config, start: Start, sweep_cache: Option<ModelCache>) -> Result<Self> {
        let is_in_sweep = sweep_cache.is_some();
        let is_leader = group.is_leader();
        consistency::check_settings(group, config.settings())?;

        // Rank 0 locks the output folder, and sends the others the state of the checkpoint to resume from.
        let output = is_leader.then(|| Output::lock(&config.settings().train.output_dir)).transpose()?;
        let resumed = if is_leader { resume::find_checkpoint(config.settings(), start)? } else { None };
        let saved = group.broadcast(is_leader.then(|| resumed.as_ref().map(|checkpoint| checkpoint.state.clone())))?;
        let saved = saved.as_ref();
        let mut settings = match saved {
            Some(saved) => {
                resolve::for_resume(config, &saved.config, &saved.own_image_sizes, saved.history.branch.as_deref())?
            }
            None => config.settings().clone(),
        };

        // Open the device, the model's description, the adapter's shape and the data.
        let saved_precision = saved.map_or(Precision::Auto, |saved| saved.config.model.dtype);
        let runtime = Runtime::open_with(sweep_cache.unwrap_or_default(), group, &settings.model, saved_precision)?;
        let Runtime { engine, base, .. } = &runtime;
        let profiler = if is_leader { Profiler::from_environment(engine)? } else { None };
        consistency::check_model(group, base, engine)?;
        let resumed_folder = resumed.as_ref().map(|checkpoint| checkpoint.folder.as_path());
        let spec = is_leader.then(|| LoraSpec::new(&base.model, &settings.lora, resumed_folder)).transpose()?;
        let shape = group.broadcast(spec.as_ref().map(LoraSpec::shape))?;
        let selection = base.model.selection_of(&shape.empty_adapter());
        let history = || saved.map_or_else(|| History::new(&settings), |saved| Ok(saved.history.clone()));
        let mut history = group.broadcast(is_leader.then(history).transpose()?)?;
        let mut data = Data::for_training(base, &mut settings, &mut history)?;
        consistency::check_data(group, &data)?;
        let file_schema = is_leader.then(|| schema::read(settings.generate.schema.as_ref())).transpose()?;
        let (answerer, follows_answer_schema) =
            Answerer::for_training(&data, base.model.vocab_size(), &settings.generate, group.broadcast(file_schema)?)?;

        // Plan the memory, which makes the last choices that the config leaves open.
        let ranks = group.ranks();
        let saved_execution = saved.and_then(|saved| resume::saved_execution(saved, &settings, ranks));
        let task = Task::train(&settings.train, &selection, saved_execution);
        let plan = runtime.plan(&settings, &task, &mut data)?;
        let rank_plan = &plan.ranks[group.rank()];
        let dtype = engine.dtype();
        let config = ResolvedConfig::new(
            settings,
            base.commit(),
            dtype,
            shape.settings,
            plan.placement.quantization,
            &data.processor,
        )?;
        let sampler = Sampler::new(&config, data.train.len());
        let schedule = TrainSchedule::new(&config.train, &sampler);
        let steps = schedule.steps;

        // Download the weights if need be, and check that they and the data are those of the resumed run.
        let weights = base.checkpoint()?;
        let identity = Identity {
            model: base::fingerprint(base.folder(), &weights)?,
            targets: blake3::hash(Vec::from_iter(selection.names()).join(" ").as_bytes()).to_string(),
            train: data.train.digest(),
            validation: data.validation.digest(),
        };
        consistency::check_weights(group, &identity.model)?;
        let (step, compared_from) = match saved {
            Some(saved) if saved.identity.validation == identity.validation => (saved.step, saved.compared_from),
            Some(saved) => (saved.step, saved.step + 1),
            None => (0, 0),
        };
        let own_image_sizes = data.processor.image_budget.own_sizes.clone();
        let execution = plan.execution;
        let state = State { step, config, execution, ranks, identity, history, compared_from, own_image_sizes };
        let metadata = AdapterMetadata {
            answer_schema: answerer.answer_schema.clone(),
            follows_answer_schema,
            schema: answerer.schema.clone(),
            ..adapter_metadata(&state, base, &weights, &data)?
        };
        if let Some(checkpoint) = &resumed {
            resume::check_changes(checkpoint, &state, steps, is_in_sweep)?;
        }
        let adapter = spec.map(|spec| spec.into_adapter(&base.model, resumed_folder, state.config.train.seed));
        let adapter = consistency::broadcast_adapter(group, adapter.transpose()?, &shape)?;

        // Load the weights, the adapter and the optimizer's state.
        let Data { processor, train, validation, .. } = data;
        let trainable_parameters = selection.parameters();
        let device = engine.name();
        log::info!("{} examples to train on and {} held out; {steps} steps on {device}", train.len(), validation.len());
        log::info!("{trainable_parameters} trainable parameters; planned memory {}", human_bytes(plan.peak() as u64));
        consistency::log_ranks(group, &device, rank_plan)?;
        let cache = task.caches_features.then(|| {
            let folder = cache_folder(&task, &state.config.train.output_dir, group.rank());
            runtime.feature_cache(&state.identity.model, rank_plan.cache_bytes, folder)
        });
        let runner = runtime.load(&plan, &weights, processor, cache.transpose()?)?;
        let lora = runner.model.attach(&runner.engine, adapter)?;
        let mut optimizer = Optimizer::new(&runner.engine, lora.parameters(), &state.config.train)?;
        if saved.is_some() {
            let tensors = resumed.as_ref().map(RunCheckpoint::optimizer).transpose()?;
            optimizer.restore(consistency::broadcast_tensors(group, tensors)?)?;
        }
        let worker =
            Worker { config: state.config.clone(), sampler, schedule, train, validation, runner, answerer, optimizer };

        // Rank 0 changes nothing in the output folder until all ranks are ready.
        group.barrier()?;
        let Some(output) = output else {
            return Ok(Self { group: group.clone(), role: Role::Follower(worker.into()) });
        };
        let page =
            RunReport::new(output.report(), &worker.config, rank_plan.breakdown(), &worker.train, &worker.validation);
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
            validates_start: !is_in_sweep,
            can_save: true,
        };
        Ok(Self { group: group.clone(), role: Role::Leader(leader.into()) })
    }
}

/// The contents of vlft.json.
fn adapter_metadata(state: &State, base: &Base, checkpoint: &Checkpoint, data: &Data) -> Result<AdapterMetadata> {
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
        max_soft_tokens: data.processor.soft_tokens(data.processor.image_size),
        tokens_per_image: data.processor.most_tokens(data.processor.image_size),
        max_image_tokens: data_settings.max_image_tokens,
        own_image_sizes: state.own_image_sizes.clone(),
        trim_margins: data_settings.trim_margins,
        views: state.config.generate.views,
        has_coordinates: data.with_coordinates.is_some(),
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
        end_of_reasoning: data.processor.reasoning_tokens().map(|[_, close]| close),
        stop_tokens: data.processor.stop_tokens.clone(),
        ancestors: history.ancestors.clone(),
        has_incomplete_history: history.is_incomplete,
        split: history.split,
        held_out_examples: Digests::default().with(&data.validation),
        trained_on: Some(history.inherited.clone().with(&data.train)),
        max_length: Some(data_settings.max_length),
        max_new_tokens: state.config.generate.max_new_tokens,
        spaces_answer: data.processor.spaces_answer(),
        has_image_root: data_settings.image_root.is_some(),
        longest_answer: Some(data.longest_answer()?),
        ..AdapterMetadata::default()
    })
}

fn cache_folder(task: &Task, output: &Path, rank: usize) -> Folder {
    // A rank on another machine has no output folder yet. If it cannot create one, its cache stays in memory.
    files::create_folder(output).ok();
    task.shared_features.clone().map_or_else(|| Folder::Own(run::cache_folder(output, rank)), Folder::Shared)
}
