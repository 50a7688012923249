//! Loads a model, with or without an adapter, as its training saw it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use vlft_data::{Dataset, Processor, ReadOptions, TemplateSettings};
use vlft_models::Selection;
use vlft_ops::Engine;
use vlft_weights::Adapter;

use crate::base::{self, Base};
use crate::config::{Settings, When};
use crate::data::{self, Data, SplitMethod};
use crate::features::Cache;
use crate::memory::Room;
use crate::plan::{Machine, Planner};
use crate::provenance::Provenance;
use crate::step::Runner;
use crate::{Team, adapter, device, output, shell};

/// What to evaluate, or to ask.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Subject {
    /// The adapter in the config's output folder.
    #[default]
    Run,
    Adapter(PathBuf),
    /// The model without an adapter.
    Base,
}

/// A model whose weights have not been read yet.
pub(crate) struct Inference {
    pub(crate) config: Settings,
    /// What the adapter or the merged model has recorded. For any other model, what the config's run has.
    pub(crate) recorded: Option<Provenance>,
    /// The folder that this is from, unless it is only the run's.
    recorded_in: Option<PathBuf>,
    engine: Engine,
    base: Base,
    adapter: Option<Adapter>,
}

impl Inference {
    pub(crate) fn open(mut config: Settings, subject: Subject) -> Result<Self> {
        let folder = adapter_folder(&config, subject)?;
        let merge = Provenance::of_merge(&config.model.id)?;
        if let Some((merge, folder)) = merge.as_ref().zip(folder.as_ref()) {
            merge.ensure_not_merged(&config.model.id, &folder.join(Adapter::WEIGHTS), "add --base")?;
        }
        let of_adapter = folder.as_deref().map(Provenance::read).transpose()?.flatten();
        let own = of_adapter.zip(folder.clone()).or(merge.map(|merge| (merge, PathBuf::from(&config.model.id))));
        let run = output::adapter_folder(&config.train.output_dir);
        let (recorded, recorded_in) = match own {
            Some((recorded, folder)) => {
                recorded.impose(&folder, &mut config)?;
                (Some(recorded), Some(folder))
            }
            // The base model is measured as the run saw it, so that the two compare.
            None if folder.is_none() => (Provenance::read(&run)?.inspect(|own| own.fill_in(&mut config)), None),
            None => (None, None),
        };
        if let Some(Provenance { revision: Some(commit), branch, .. }) = &recorded
            && adapter::base_id(recorded_in.as_ref().unwrap_or(&run)).as_ref() == Some(&config.model.id)
        {
            config.stay_on(commit, branch.as_deref())?;
        }
        let (engine, base) = (device::open(&config.model)?, Base::open(&config.model)?);
        let adapter = folder.map(|folder| adapter::read(&base.model, &folder)).transpose()?;
        // A pass that keeps nothing needs no more than one that recomputes everything.
        config.train.recompute = When::Always;
        config.train.generate_examples = usize::MAX;
        Ok(Self { config, recorded, recorded_in, engine, base, adapter })
    }

    pub(crate) fn processor(&self) -> Result<Processor> {
        let own = self.recorded.as_ref().zip(self.recorded_in.as_ref());
        let recorded = own.map(|(own, folder)| own.template(folder, self.base.folder())).transpose()?.flatten();
        let thinking = self.config.data.thinking;
        let mut processor =
            self.base.model.processor(&TemplateSettings { recorded, thinking, now: data::seconds_since_1970() })?;
        if let Some((recorded, _)) = own.filter(|(recorded, _)| !recorded.stop_tokens.is_empty()) {
            processor.stop_tokens.clone_from(&recorded.stop_tokens);
        }
        Ok(processor)
    }

    /// Whether an adapter, or a merged one, answers.
    pub(crate) fn is_trained(&self) -> bool {
        self.recorded_in.is_some()
    }

    pub(crate) fn read_options(&self) -> ReadOptions {
        let recorded = self.recorded.as_ref();
        ReadOptions {
            recorded: recorded.map(|own| own.request.clone()).unwrap_or_default(),
            keeps_broken_json: recorded.is_some_and(|own| own.split == SplitMethod::ByLine),
            ..self.config.data.read_options()
        }
    }

    /// How many of the examples the adapter, or the merged one, was trained on. None, if it does not say.
    pub(crate) fn trained_on(&self, dataset: &Dataset) -> Option<usize> {
        let Some(recorded) = self.recorded.as_ref().filter(|_| self.recorded_in.is_some()) else {
            return self.adapter.is_none().then_some(0);
        };
        let (trained_on, held_out) = (recorded.trained_on.as_ref()?, &recorded.held_out_examples);
        Some(
            dataset
                .filtered(|own| trained_on.has_example(own) || trained_on.covers(own) && !held_out.has_question(own))
                .len(),
        )
    }

    /// Returns the loaded model and the held-out examples.
    pub(crate) fn load(self, mut data: Data) -> Result<(Runner, Dataset)> {
        let Self { mut config, recorded, recorded_in, engine, base, adapter } = self;
        let planner = Planner {
            base: &base,
            settings: &config,
            machines: &[Machine::here(Room::of(&engine)?, &config)],
            selection: &Selection::default(),
            adapter_parameters: adapter.as_ref().map_or(0, |own| base.model.selection_of(own).parameters()),
            earlier: None,
        };
        let plan = planner.fit(&mut data)?;
        plan.settle(&data, &mut config)?;
        let checkpoint = base.checkpoint()?;
        if let Some((recorded, folder)) = recorded.zip(recorded_in).filter(|(own, _)| own.merged_adapters.is_empty()) {
            check_base(&config, &base::fingerprint(base.folder(), &checkpoint)?, &recorded, &folder)?;
        }
        base.model.load(&base.model.whole(), &checkpoint, plan.quantization, &engine)?;
        if let Some(adapter) = adapter {
            base.model.attach(&engine, adapter)?;
        }
        let (shape, bytes) = (base.model.feature_shape(), plan.budgets[0].cache_bytes);
        let cache = config.train.cache_features.then(|| Cache::in_memory(shape, bytes));
        Ok((Runner::new(&Team::alone(), engine, base.model, data.processor, &plan, cache), data.validation))
    }
}

/// Fails if the model is not the one that the adapter in `folder` was trained on, unless the command line names it.
fn check_base(config: &Settings, fingerprint: &str, recorded: &Provenance, folder: &Path) -> Result<()> {
    let (id, trained) = (&config.model.id, adapter::base_id(folder).unwrap_or_default());
    let is_same = match &recorded.fingerprint {
        Some(own) => own == fingerprint,
        // Format version 1 has only the name. A folder that is gone may have moved.
        None if Path::new(&trained).is_absolute() => Path::new(&trained)
            .canonicalize()
            .ok()
            .is_none_or(|own| Path::new(id).canonicalize().is_ok_and(|id| id == own)),
        None => trained == *id || Path::new(id).is_dir(),
    };
    let what = if trained == *id {
        format!("other weights or settings than {id} has now")
    } else {
        format!("{trained}, and {id} differs")
    };
    let difference = format!("{} was trained on {what}", folder.display());
    if !is_same {
        let is_asked = ["model.id", "model.revision"].iter().any(|key| config.is_on_command_line(key));
        let flag = shell::command(["--set", &format!("model.id={id}")]);
        ensure!(is_asked, "{difference}; name its own model in model.id, or add {flag} to use this one all the same");
        log::warn!("{difference}");
    }
    Ok(())
}

fn adapter_folder(config: &Settings, subject: Subject) -> Result<Option<PathBuf>> {
    let (run, folder) = (&config.train.output_dir, output::adapter_folder(&config.train.output_dir));
    match subject {
        Subject::Base => Ok(None),
        Subject::Adapter(folder) => Ok(Some(folder)),
        Subject::Run if output::has_adapter(run) => Ok(Some(folder)),
        Subject::Run => match output::checkpoints(run).first() {
            Some((_, last)) => {
                let flag = shell::command(["--adapter", &shell::argument(last)]);
                bail!("the run has not finished; use it so far with {flag}")
            }
            None => bail!("there is no {}; train first, or use --adapter DIR or --base", folder.display()),
        },
    }
}
