//! Loads a model, with or without an adapter, as its training saw it.

use std::path::PathBuf;

use anyhow::{Result, bail};
use vlft_data::{Dataset, Processor};
use vlft_models::Selection;
use vlft_ops::Engine;
use vlft_weights::Adapter;

use crate::base::Base;
use crate::config::{Settings, When};
use crate::data::Data;
use crate::features::Cache;
use crate::memory::Room;
use crate::plan::{Machine, Planner};
use crate::step::Runner;
use crate::{Team, adapter, device, output};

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
    /// The digest of the examples that the adapter's run held out, if it says.
    pub(crate) held_out: Option<String>,
    engine: Engine,
    base: Base,
    adapter: Option<Adapter>,
}

impl Inference {
    pub(crate) fn open(mut config: Settings, subject: Subject) -> Result<Self> {
        let folder = adapter_folder(&config, subject)?;
        // The base model is measured as the run saw it, so that the two compare.
        let provenance = folder.clone().unwrap_or_else(|| output::adapter_folder(&config.train.output_dir));
        let held_out = adapter::adopt_provenance(&provenance, &mut config)?.filter(|_| folder.is_some());
        let (engine, base) = (device::open(&config.model)?, Base::open(&config.model.id)?);
        let adapter = folder.map(|folder| adapter::read(&base.model, &folder)).transpose()?;
        // A pass that keeps nothing needs no more than one that recomputes everything.
        config.train.recompute = When::Always;
        config.train.generate_examples = usize::MAX;
        Ok(Self { config, held_out, engine, base, adapter })
    }

    pub(crate) fn processor(&self) -> Result<Processor> {
        self.base.model.processor()
    }

    /// Returns the loaded model and the held-out examples.
    pub(crate) fn load(self, mut data: Data) -> Result<(Runner, Dataset)> {
        let Self { mut config, engine, base, adapter, .. } = self;
        let planner = Planner {
            base: &base,
            settings: &config,
            machines: &[Machine::here(Room::of(&engine)?, &config)],
            selection: &Selection::default(),
            adapter_parameters: 0,
            earlier: None,
        };
        let plan = planner.fit(&mut data)?;
        plan.settle(&data, &mut config)?;
        base.model.load(&base.model.whole(), &base.checkpoint()?, plan.quantization, &engine)?;
        if let Some(adapter) = adapter {
            base.model.attach(&engine, adapter)?;
        }
        let (shape, bytes) = (base.model.feature_shape(), plan.budgets[0].cache_bytes);
        let cache = config.train.cache_features.then(|| Cache::in_memory(shape, bytes));
        Ok((Runner::new(&Team::alone(), engine, base.model, data.processor, &plan, cache), data.validation))
    }
}

fn adapter_folder(config: &Settings, subject: Subject) -> Result<Option<PathBuf>> {
    let (run, folder) = (&config.train.output_dir, output::adapter_folder(&config.train.output_dir));
    match subject {
        Subject::Base => Ok(None),
        Subject::Adapter(folder) => Ok(Some(folder)),
        Subject::Run if output::has_adapter(run) => Ok(Some(folder)),
        Subject::Run => match output::checkpoints(run).first() {
            Some((_, last)) => bail!("the run has not finished; use it so far with --adapter {}", last.display()),
            None => bail!("there is no {}; train first, or use --adapter DIR or --base", folder.display()),
        },
    }
}
