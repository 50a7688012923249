//! Loads a model, with or without an adapter, as its training saw it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use vlft_data::{Dataset, Processor, ReadOptions, TemplateSettings};
use vlft_weights::Adapter;

use super::{Runner, Runtime};
use crate::config::{Precision, Settings};
use crate::distributed::ProcessGroup;
use crate::inputs::adapter::{self, AdapterSource};
use crate::inputs::base;
use crate::inputs::data::{self, Data};
use crate::inputs::features::FeatureCache;
use crate::inputs::metadata::{AdapterMetadata, SplitMethod};
use crate::plan::Task;
use crate::{run, shell};

/// A model whose weights have not been read yet.
pub(crate) struct Inference {
    pub(crate) config: Settings,
    /// What the adapter or the merged model has recorded. For any other model, what the config's run has.
    pub(crate) recorded: Option<AdapterMetadata>,
    /// The folder that this is from, unless it is only the run's.
    recorded_in: Option<PathBuf>,
    runtime: Runtime,
    adapter: Option<Adapter>,
}

impl Inference {
    pub(crate) fn open(mut config: Settings, source: AdapterSource) -> Result<Self> {
        let folder = adapter_folder(&config, source)?;
        let merge = AdapterMetadata::of_merge(&config.model.id)?;
        if let Some((merge, folder)) = merge.as_ref().zip(folder.as_ref()) {
            merge.ensure_not_merged(&config.model.id, &folder.join(Adapter::WEIGHTS), "add --base")?;
        }
        let of_adapter = folder.as_deref().map(AdapterMetadata::read).transpose()?.flatten();
        let found = of_adapter.zip(folder.clone()).or(merge.map(|merge| (merge, PathBuf::from(&config.model.id))));
        let run_adapter = run::adapter_folder(&config.train.output_dir);
        let (recorded, recorded_in) = match found {
            Some((recorded, folder)) => {
                recorded.impose(&folder, &mut config)?;
                (Some(recorded), Some(folder))
            }
            // The base model is measured as the run saw it, so that the two compare.
            None if folder.is_none() => {
                (AdapterMetadata::read(&run_adapter)?.inspect(|recorded| recorded.fill_in(&mut config)), None)
            }
            None => (None, None),
        };
        if let Some(AdapterMetadata { revision: Some(commit), branch, .. }) = &recorded
            && adapter::base_id(recorded_in.as_ref().unwrap_or(&run_adapter)).as_ref() == Some(&config.model.id)
        {
            config.stay_on(commit, branch.as_deref())?;
        }
        let runtime = Runtime::open(&ProcessGroup::alone(), &config.model, Precision::Auto)?;
        let adapter = folder.map(|folder| adapter::read(&runtime.base.model, &folder)).transpose()?;
        Ok(Self { config, recorded, recorded_in, runtime, adapter })
    }

    pub(crate) fn processor(&self) -> Result<Processor> {
        let applied = self.recorded.as_ref().zip(self.recorded_in.as_ref());
        let recorded = applied
            .map(|(metadata, folder)| metadata.template(folder, self.runtime.base.folder()))
            .transpose()?
            .flatten();
        let thinking = self.config.data.thinking;
        let mut processor = self.runtime.base.model.processor(&TemplateSettings {
            recorded,
            thinking,
            now: data::seconds_since_1970(),
        })?;
        if let Some((recorded, _)) = applied.filter(|(recorded, _)| !recorded.stop_tokens.is_empty()) {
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
            recorded: recorded.map(|recorded| recorded.request.clone()).unwrap_or_default(),
            keeps_broken_json: recorded.is_some_and(|recorded| recorded.split == SplitMethod::ByLine),
            ..self.config.data.read_options()
        }
    }

    /// How many of the examples the adapter, or the merged one, was trained on. None, if it does not say.
    pub(crate) fn trained_on(&self, dataset: &Dataset) -> Option<usize> {
        let Some(recorded) = self.recorded.as_ref().filter(|_| self.recorded_in.is_some()) else {
            return self.adapter.is_none().then_some(0);
        };
        let trained_on = recorded.trained_on.as_ref().filter(|_| !recorded.has_incomplete_history)?;
        let held_out = &recorded.held_out_examples;
        Some(
            dataset
                .filtered(|example| {
                    trained_on.has_example(example) || trained_on.covers(example) && !held_out.has_question(example)
                })
                .len(),
        )
    }

    pub(crate) fn adapter_parameters(&self) -> usize {
        self.adapter.as_ref().map_or(0, |adapter| self.runtime.base.model.selection_of(adapter).parameters())
    }

    /// Returns the loaded model and the held-out examples.
    pub(crate) fn load(self, task: &Task, mut data: Data) -> Result<(Runner, Dataset)> {
        let Self { mut config, recorded, recorded_in, runtime, adapter } = self;
        let plan = runtime.plan(&mut config, task, &mut data)?;
        let checkpoint = runtime.base.checkpoint()?;
        if let Some((recorded, folder)) = recorded.zip(recorded_in)
            && recorded.merged_adapters.is_empty()
        {
            check_base(&config, &base::fingerprint(runtime.base.folder(), &checkpoint)?, &recorded, &folder)?;
        }
        let cache_bytes = Some(plan.ranks[0].cache_bytes).filter(|&bytes| bytes > 0);
        let cache = cache_bytes.map(|bytes| FeatureCache::in_memory(runtime.base.model.feature_shape(), bytes));
        let runner = runtime.load(&plan, &checkpoint, data.processor, cache)?;
        if let Some(adapter) = adapter {
            runner.model.attach(&runner.engine, adapter)?;
        }
        Ok((runner, data.validation))
    }
}

/// Fails if the model is not the one that the adapter in `folder` was trained on, unless the command line names it.
fn check_base(config: &Settings, fingerprint: &str, recorded: &AdapterMetadata, folder: &Path) -> Result<()> {
    let id = &config.model.id;
    let trained = adapter::base_id(folder).unwrap_or_default();
    let is_same = match &recorded.fingerprint {
        Some(recorded) => recorded == fingerprint,
        // Format version 1 has only the name. A folder that is gone may have moved.
        None if Path::new(&trained).is_absolute() => Path::new(&trained)
            .canonicalize()
            .ok()
            .is_none_or(|trained| Path::new(id).canonicalize().is_ok_and(|id| id == trained)),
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

fn adapter_folder(config: &Settings, source: AdapterSource) -> Result<Option<PathBuf>> {
    let run = &config.train.output_dir;
    let folder = run::adapter_folder(&config.train.output_dir);
    match source {
        AdapterSource::Base => Ok(None),
        AdapterSource::Adapter(folder) => Ok(Some(folder)),
        AdapterSource::Run if run::has_adapter(run) => Ok(Some(folder)),
        AdapterSource::Run => match run::checkpoints(run).first() {
            Some((_, last)) => {
                let flag = shell::command(["--adapter", &shell::argument(last)]);
                bail!("the run has not finished; use it so far with {flag}")
            }
            None => bail!("there is no {}; train first, or use --adapter DIR or --base", folder.display()),
        },
    }
}
