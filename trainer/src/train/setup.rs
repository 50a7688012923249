//! From a config to a run that is ready for its first step.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, bail, ensure};
use vlft_ops::Engine;
use vlft_weights::human_bytes;

use super::{Start, Trainer};
use crate::adapter::Blueprint;
use crate::base::Base;
use crate::config::{Precision, Settings};
use crate::data::Data;
use crate::features::Cache;
use crate::memory::Room;
use crate::optimizer::Optimizer;
use crate::output::{self, Output, Saved, State};
use crate::plan::{Execution, Planner};
use crate::report::Page;
use crate::resume::{self, Identity};
use crate::step::Runner;
use crate::timetable::Timetable;
use crate::watch::Watch;
use crate::{Config, device};

impl Trainer {
    /// Everything that can be checked is checked before the weights are downloaded or read.
    pub fn new(Config(mut config): Config, start: Start) -> Result<Self> {
        let output = Output::lock(&config.train.output_dir)?;
        let resumed = find_checkpoint(&config.train.output_dir, start)?;
        let earlier = resumed.as_ref().map(|saved| &saved.state);
        if let Some(earlier) = earlier {
            resume::adopt_choices(&mut config, &earlier.config);
        }
        if let Some(first) = config.lora.init_from.as_ref().filter(|_| resumed.is_none()) {
            ensure!(
                !output::is_part_of_run(first, &config.train.output_dir),
                "starting this run would delete {}, which lora.init_from names; set a new train.output_dir",
                first.display()
            );
        }
        let stop = Arc::<AtomicBool>::default();
        let mut engine = device::open(&config.model)?.with_stop_flag(stop.clone());
        let room = Room::of(&engine)?;
        // A CPU goes on in the type that the run began in. A GPU would lose its tensor cores to another CPU's f32.
        if let Some(dtype) = earlier.and_then(|earlier| earlier.config.model.dtype.dtype())
            && config.model.dtype == Precision::Auto
            && !room.has_gpu()
        {
            engine = engine.with_dtype(dtype);
        }
        let base = Base::open(&config.model.id)?;
        // A resumed run no longer needs the adapter that it began from: its own has the same shape.
        let first = config.lora.init_from.clone().map(|first| resumed.as_ref().map_or(first, |own| own.folder.clone()));
        let blueprint = Blueprint::new(&base.model, &mut config.lora, first.as_deref())?;
        let mut data = Data::for_training(base.model.processor()?, &config)?;

        let (selection, trainable_parameters) = (&blueprint.selection, blueprint.parameters());
        let planner = Planner {
            base: &base,
            settings: &config,
            room,
            selection,
            adapter_parameters: trainable_parameters,
            earlier: earlier.and_then(|earlier| earlier_execution(earlier, &config)),
            is_hypothetical: false,
        };
        let (plan, caches_features) = (planner.fit(&mut data)?, planner.caches_features());
        plan.settle(&data, &mut config)?;
        config.make_paths_absolute()?;
        config.model.dtype = engine.dtype().into();
        let timetable = Timetable::new(&config, data.train.len());
        timetable.warn_of_long_warmup();

        let checkpoint = base.checkpoint()?;
        let identity = Identity {
            model: base.fingerprint(&checkpoint)?,
            targets: blake3::hash(Vec::from_iter(selection.names()).join(" ").as_bytes()).to_hex().to_string(),
            train: data.train.digest(),
            validation: data.validation.digest(),
        };
        let step = resumed.as_ref().map_or(0, |saved| saved.state.step);
        let is_same_validation = |earlier: &State| earlier.identity.validation == identity.validation;
        let compared_from = earlier.map_or(0, |own| if is_same_validation(own) { own.compared_from } else { step + 1 });
        let state = State { step, config, execution: plan.execution, identity, compared_from };
        let adapter = if let Some(saved) = &resumed {
            resume::compare(saved, &state)?;
            let steps = timetable.steps;
            ensure!(
                step <= steps,
                "the checkpoint is at step {step} of a run that now has {steps}; raise train.max_steps"
            );
            log::info!("resuming from {}", saved.folder.display());
            blueprint.into_resumed(&base.model, &saved.folder)?
        } else {
            blueprint.into_adapter(state.config.train.seed)
        };

        let (examples, held_out, steps) = (data.train.len(), data.validation.len(), timetable.steps);
        log::info!("{examples} examples to train on and {held_out} held out; {steps} steps on {}", engine.name());
        log::info!("{trainable_parameters} trainable parameters; planned memory {}", human_bytes(plan.peak() as u64));
        // A GPU's memory cannot be reclaimed, so loading alone could freeze a machine that has since filled up.
        let watch = room.has_gpu().then(|| Watch::start(&engine, stop.clone())).transpose()?;
        base.model.load(&checkpoint, plan.quantization, &engine)?;
        drop(watch);
        let lora = base.model.attach(&engine, adapter)?;
        let mut optimizer = Optimizer::new(&engine, lora.parameters(), &state.config.train)?;
        if let Some(saved) = &resumed {
            optimizer.restore(saved.optimizer()?)?;
        }
        let Data { processor, train, validation, .. } = data;
        let (context, shape) = (feature_context(&state, &engine), base.model.feature_shape());
        let cache = caches_features.then(|| Cache::new(&context, shape, plan.cache_bytes, output.cache_folder()));
        let runner = Runner::new(engine, base.model, processor, &plan, cache);
        let page = Page::new(output.report(), &state.config, steps, plan.purposes(), &validation);
        Ok(Self {
            state,
            resumed,
            output,
            timetable,
            train,
            validation,
            runner,
            packaging: checkpoint.packaging(),
            page,
            lora,
            optimizer,
            trainable_parameters,
            stop,
            is_sound: true,
        })
    }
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

/// A resumed run's execution stands, unless the settings that it came from have changed.
fn earlier_execution(earlier: &State, config: &Settings) -> Option<Execution> {
    let (then, now) = (&earlier.config.train, &config.train);
    ((then.packing, then.recompute) == (now.packing, now.recompute)).then_some(earlier.execution)
}

/// All that vision features depend on, apart from the image. The model's digest covers its image processor's settings.
fn feature_context(state: &State, engine: &Engine) -> String {
    let (data, version) = (&state.config.data, env!("CARGO_PKG_VERSION"));
    format!("{:?}", (&state.identity.model, data.max_pixels, data.longest_edge, engine.dtype(), engine.name(), version))
}
