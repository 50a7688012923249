//! From a config to a run that is ready for its first step. Every rank goes through this, in step with the others.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use vlft_data::Digests;
use vlft_models::Selection;
use vlft_ops::Engine;
use vlft_weights::{Checkpoint, files, human_bytes};

use super::leader::Leader;
use super::profile::Profiler;
use super::worker::Worker;
use super::{Role, Start, Trainer, accord};
use crate::adapter::Blueprint;
use crate::base::{self, Base};
use crate::config::{Precision, Settings};
use crate::data::{Data, History};
use crate::features::Cache;
use crate::memory::Room;
use crate::optimizer::Optimizer;
use crate::output::{self, Output, Saved, State};
use crate::plan::{Execution, Machine, Planner};
use crate::provenance::Provenance;
use crate::report::Page;
use crate::resume::{self, Identity};
use crate::step::Runner;
use crate::timetable::Timetable;
use crate::watch::Watch;
use crate::{Config, Team, device};

impl Trainer {
    /// Everything that can be checked is checked before the weights are downloaded or read.
    pub fn new(config: Config, start: Start) -> Result<Self> {
        Self::in_team(&Team::alone(), config, start)
    }

    /// The same for a team, whose every rank must call this and then [`Trainer::run`]. Only rank 0's `start` counts.
    pub fn in_team(team: &Team, Config(mut config): Config, start: Start) -> Result<Self> {
        accord::confirm_settings(team, &config)?;
        let (output, resumed) = team.is_leader().then(|| open_output(&config, start)).transpose()?.unzip();
        let resumed = resumed.flatten();
        let earlier = team.broadcast(0, team.is_leader().then(|| resumed.as_ref().map(|saved| saved.state.clone())))?;
        let earlier = earlier.as_ref();
        if let Some(earlier) = earlier {
            resume::adopt_choices(&mut config, earlier)?;
        }
        let (engine, room) = open_device(team, &config, earlier)?;
        let profiler = if team.is_leader() { Profiler::from_environment(&engine)? } else { None };
        let base = Base::open(&config.model)?;
        accord::confirm_model(team, &base, &engine)?;
        // A resumed run no longer needs the adapter that it began from: its own has the same shape.
        let first = config.lora.init_from.clone().map(|first| resumed.as_ref().map_or(first, |own| own.folder.clone()));
        let blueprint = team.is_leader().then(|| Blueprint::new(&base.model, &mut config.lora, first.as_deref()));
        let blueprint = blueprint.transpose()?;
        let outline = team.broadcast(0, blueprint.as_ref().map(Blueprint::outline))?;
        let selection = base.model.selection_of(&outline.empty_adapter());
        let begin = || earlier.map_or_else(|| History::new(&config), |earlier| Ok(earlier.history.clone()));
        let mut history = team.broadcast(0, team.is_leader().then(begin).transpose()?)?;
        config.model.revision = base.commit();
        let mut data = Data::for_training(&base, &config, &mut history)?;
        accord::confirm_data(team, &data)?;

        let trainable_parameters = selection.parameters();
        let planner = Planner {
            base: &base,
            settings: &config,
            machines: &Machine::of_team(team, room, &engine.name(), &config)?,
            selection: &selection,
            adapter_parameters: trainable_parameters,
            earlier: earlier.and_then(|earlier| earlier_execution(earlier, &config, team.ranks())),
        };
        let (plan, caches_features) = (planner.fit(&mut data)?, planner.caches_features());
        plan.settle(&data, &mut config)?;
        config.make_paths_absolute()?;
        config.model.dtype = engine.dtype().into();
        let (timetable, budget) = (Timetable::new(&config, data.train.len()), &plan.budgets[team.rank()]);
        timetable.warn_of_long_warmup();

        let checkpoint = base.checkpoint()?;
        let identity = identify(base::fingerprint(base.folder(), &checkpoint)?, &selection, &data);
        accord::confirm_weights(team, &identity.model)?;
        let step = earlier.map_or(0, |earlier| earlier.step);
        let is_same_validation = |earlier: &State| earlier.identity.validation == identity.validation;
        let compared_from = earlier.map_or(0, |own| if is_same_validation(own) { own.compared_from } else { step + 1 });
        let (execution, ranks) = (plan.execution, team.ranks());
        let state = State { step, config, execution, ranks, identity, history, compared_from };
        let provenance = provenance(&state, &base, &checkpoint, &data)?;
        let adapter = blueprint.map(|blueprint| match &resumed {
            Some(saved) => {
                check_resume(saved, &state, timetable.steps)?;
                blueprint.into_resumed(&base.model, &saved.folder)
            }
            None => Ok(blueprint.into_adapter(state.config.train.seed)),
        });
        let adapter = accord::share_adapter(team, adapter.transpose()?, &outline)?;

        let (examples, held_out, steps) = (data.train.len(), data.validation.len(), timetable.steps);
        log::info!("{examples} examples to train on and {held_out} held out; {steps} steps on {}", engine.name());
        log::info!("{trainable_parameters} trainable parameters; planned memory {}", human_bytes(plan.peak() as u64));
        accord::introduce(team, &engine, &plan)?;
        // A GPU's memory cannot be reclaimed, so loading alone could freeze a machine that has since filled up.
        let watch = room.has_gpu().then(|| Watch::start(&engine, team.stop_flag())).transpose()?;
        base.model.load(&budget.stage, &checkpoint, plan.quantization, &engine)?;
        drop(watch);
        let lora = base.model.attach(&engine, adapter)?;
        let mut optimizer = Optimizer::new(&engine, lora.parameters(), &state.config.train)?;
        if earlier.is_some() {
            optimizer.restore(accord::share_tensors(team, resumed.as_ref().map(Saved::optimizer).transpose()?)?)?;
        }
        let cache = caches_features.then(|| open_cache(team, &state, &engine, &base, budget.cache_bytes));
        let Data { processor, train, validation, .. } = data;
        let runner = Runner::new(team, engine, base.model, processor, &plan, cache);
        let worker = Worker { config: state.config.clone(), timetable, train, validation, runner, optimizer };
        // Rank 0 changes nothing in the output folder until all are ready.
        team.gather(())?;

        let Some(output) = output else { return Ok(Self { team: team.clone(), role: Role::Follower(worker.into()) }) };
        let page = Page::new(output.report(), &state.config, steps, budget.purposes(), &worker.validation);
        let leader = Leader {
            worker,
            state,
            resumed,
            output,
            provenance,
            page,
            lora,
            trainable_parameters,
            profiler,
            is_sound: true,
        };
        Ok(Self { team: team.clone(), role: Role::Leader(leader.into()) })
    }
}

/// The locked folder, and the checkpoint to go on from.
fn open_output(config: &Settings, start: Start) -> Result<(Output, Option<Saved>)> {
    let folder = &config.train.output_dir;
    let (output, resumed) = (Output::lock(folder)?, find_checkpoint(folder, start)?);
    ensure!(
        !output::is_merge_of_run(config.model.id.as_ref(), folder),
        "this run would move {}, which model.id names; set a new train.output_dir",
        config.model.id
    );
    if let Some(first) = config.lora.init_from.as_ref().filter(|_| resumed.is_none()) {
        ensure!(
            !output::is_part_of_run(first, folder),
            "starting this run would delete {}, which lora.init_from names; set a new train.output_dir",
            first.display()
        );
    }
    Ok((output, resumed))
}

fn find_checkpoint(output: &Path, start: Start) -> Result<Option<Saved>> {
    match start {
        Start::Fresh if output::holds_a_run(output) => {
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

fn open_device(team: &Team, config: &Settings, earlier: Option<&State>) -> Result<(Engine, Room)> {
    let mut engine = device::open(&config.model)?.with_stop_flag(team.stop_flag());
    let room = Room::of(&engine)?;
    // A CPU goes on in the type that the run began in. A GPU would lose its tensor cores to another CPU's f32.
    if let Some(dtype) = earlier.and_then(|earlier| earlier.config.model.dtype.dtype())
        && config.model.dtype == Precision::Auto
        && !room.has_gpu()
    {
        engine = engine.with_dtype(dtype);
    }
    Ok((engine, room))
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

fn provenance(state: &State, base: &Base, checkpoint: &Checkpoint, data: &Data) -> Result<Provenance> {
    let State { config: Settings { model, data: own, .. }, identity, history, .. } = state;
    let config: Value = files::read_json(&base.folder().join("config.json"))?;
    let served_template = vlft_data::chat_templates(base.folder())?.into_iter().next().map(|(_, source)| source);
    Ok(Provenance {
        format_version: output::FORMAT_VERSION,
        dtype: model.dtype,
        quantize: model.quantize,
        base: Some(checkpoint.packaging()),
        max_pixels: own.max_pixels,
        longest_edge: own.longest_edge,
        held_out: identity.validation.clone(),
        revision: model.revision.clone(),
        branch: history.branch.clone(),
        fingerprint: Some(identity.model.clone()),
        base_config: json!({"model_type": config["model_type"], "quantization_config": config["quantization_config"]}),
        request: data.train.shared_request()?,
        data_prompt: own.prompt.clone(),
        thinking: own.thinking,
        has_other_template: served_template != history.chat_template,
        chat_template: history.chat_template.clone(),
        opens_reasoning: data.processor.opens_reasoning(),
        stop_tokens: data.processor.stop_tokens.clone(),
        merged_adapters: Vec::new(),
        converted_from: Vec::new(),
        split: history.split,
        held_out_examples: Digests::default().with(&data.validation),
        trained_on: Some(history.inherited.clone().with(&data.train)),
    })
}

fn check_resume(saved: &Saved, state: &State, steps: usize) -> Result<()> {
    resume::compare(saved, state)?;
    let step = state.step;
    ensure!(step <= steps, "the checkpoint is at step {step} of a run that now has {steps}; raise train.max_steps");
    log::info!("resuming from {}", saved.folder.display());
    Ok(())
}

fn open_cache(team: &Team, state: &State, engine: &Engine, base: &Base, bytes: usize) -> Cache {
    let (data, output, version) = (&state.config.data, &state.config.train.output_dir, env!("CARGO_PKG_VERSION"));
    // All that features depend on, apart from the image. The model's digest covers its image processor's settings.
    let context = (&state.identity.model, data.max_pixels, data.longest_edge, engine.dtype(), engine.name(), version);
    // Another machine has no such folder yet. If it cannot have one, it keeps features only in memory.
    files::create_folder(output).ok();
    Cache::new(
        &format!("{context:?}"),
        base.model.feature_shape(),
        bytes,
        output::cache_folder(output, team.rank()),
        team.ranks(),
    )
}
