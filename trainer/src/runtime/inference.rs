//! Loads a model, with or without an adapter, with the settings that it was trained with.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use vlft_data::{Dataset, Example, Processor, ReadOptions, TemplateSettings};
use vlft_weights::Adapter;

use super::{Runner, Runtime};
use crate::config::{Config, Precision, Settings};
use crate::distributed::ProcessGroup;
use crate::inputs::adapter::{self, AdapterSource};
use crate::inputs::base;
use crate::inputs::data::{self, Data};
use crate::inputs::features::FeatureCache;
use crate::inputs::metadata::{AdapterMetadata, SplitMethod};
use crate::plan::Task;
use crate::{resolve, run, shell};

/// A model that is open for evaluation or generation. Its weights have not been read yet.
pub(crate) struct Inference {
    pub(crate) settings: Settings,
    /// The vlft.json of the adapter or the merged model. For the base model, that of the config's run.
    pub(crate) recorded: Option<AdapterMetadata>,
    /// The folder of that adapter or merged model. None for the base model.
    recorded_in: Option<PathBuf>,
    /// `--set` names the model, which may then differ from the one that the adapter was trained on.
    allows_other_model: bool,
    runtime: Runtime,
    adapter: Option<Adapter>,
}

impl Inference {
    pub(crate) fn open(config: &Config, source: AdapterSource) -> Result<Self> {
        let Settings { model, train, .. } = config.settings();
        let folder = find_adapter(&train.output_dir, source)?;
        let merge = AdapterMetadata::of_merge(&model.id)?;
        if let Some((merge, folder)) = merge.as_ref().zip(folder.as_ref()) {
            merge.ensure_not_merged(&model.id, &folder.join(Adapter::WEIGHTS), "add --base")?;
        }
        let of_adapter = folder.as_deref().map(AdapterMetadata::read).transpose()?.flatten().zip(folder.clone());
        let (mut recorded, recorded_in) = of_adapter.or(merge.zip(Some(PathBuf::from(&model.id)))).unzip();
        let run_adapter = run::adapter_folder(&train.output_dir);
        if recorded.is_none() && folder.is_none() {
            recorded = AdapterMetadata::read(&run_adapter)?;
        }
        let settings = match (&recorded, &recorded_in) {
            (Some(recorded), Some(folder)) => resolve::for_adapter(config, recorded, folder)?,
            (Some(recorded), None) => resolve::for_baseline(config, recorded, &run_adapter)?,
            (None, _) => config.settings().clone(),
        };
        let allows_other_model = config.is_on_command_line("model.id") || config.is_on_command_line("model.revision");
        let runtime = Runtime::open(&ProcessGroup::alone(), &settings.model, Precision::Auto)?;
        let adapter = folder.map(|folder| adapter::read(&runtime.base.model, &folder)).transpose()?;
        Ok(Self { settings, recorded, recorded_in, allows_other_model, runtime, adapter })
    }

    pub(crate) fn for_question(self) -> Self {
        Self { settings: resolve::for_question(self.settings), ..self }
    }

    /// The processor, with the chat template and stop tokens that the adapter was trained with.
    pub(crate) fn processor(&self) -> Result<Processor> {
        let base = &self.runtime.base;
        let mut template =
            TemplateSettings { recorded: None, thinking: self.settings.data.thinking, now: data::seconds_since_1970() };
        let Some((recorded, folder)) = self.recorded.as_ref().zip(self.recorded_in.as_ref()) else {
            return base.model.processor(&template);
        };
        template.recorded = recorded.template(folder, base.folder())?;
        let mut processor = base.model.processor(&template)?;
        if !recorded.stop_tokens.is_empty() {
            processor.stop_tokens.clone_from(&recorded.stop_tokens);
        }
        Ok(processor)
    }

    /// Whether the model has an adapter that vlft trained, attached or merged.
    pub(crate) fn is_trained(&self) -> bool {
        self.recorded_in.is_some()
    }

    pub(crate) fn read_options(&self) -> ReadOptions {
        let recorded = self.recorded.as_ref();
        ReadOptions {
            recorded: recorded.map(|recorded| recorded.request.clone()).unwrap_or_default(),
            keeps_broken_json: recorded.is_some_and(|recorded| recorded.split == SplitMethod::ByLine),
            ..self.settings.data.read_options()
        }
    }

    /// How many of the examples the attached or merged adapter was trained on. None if it has not recorded that.
    pub(crate) fn trained_on(&self, dataset: &Dataset) -> Option<usize> {
        let Some(recorded) = self.recorded.as_ref().filter(|_| self.is_trained()) else {
            return self.adapter.is_none().then_some(0);
        };
        let trained_on = recorded.trained_on.as_ref().filter(|_| !recorded.has_incomplete_history)?;
        let was_trained_on = |example: &Example| {
            trained_on.has_example(example)
                || trained_on.covers(example) && !recorded.held_out_examples.has_question(example)
        };
        Some(dataset.filtered(was_trained_on).len())
    }

    pub(crate) fn adapter_parameters(&self) -> usize {
        self.adapter.as_ref().map_or(0, |adapter| self.runtime.base.model.selection_of(adapter).parameters())
    }

    /// Returns the loaded model and the held-out examples.
    pub(crate) fn load(self, task: &Task, mut data: Data) -> Result<(Runner, Dataset)> {
        let Self { settings, recorded, recorded_in, allows_other_model, runtime, adapter } = self;
        let plan = runtime.plan(&settings, task, &mut data)?;
        let checkpoint = runtime.base.checkpoint()?;
        if let Some((recorded, folder)) = recorded.zip(recorded_in)
            && recorded.merged_adapters.is_empty()
        {
            let fingerprint = base::fingerprint(runtime.base.folder(), &checkpoint)?;
            check_base(&settings.model.id, &fingerprint, &recorded, &folder, allows_other_model)?;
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

/// Fails, or only warns, if the model `id` is not the one that the adapter in `folder` was trained on.
fn check_base(id: &str, fingerprint: &str, recorded: &AdapterMetadata, folder: &Path, only_warns: bool) -> Result<()> {
    let trained = adapter::base_id(folder).unwrap_or_default();
    let canonical = |path: &str| Path::new(path).canonicalize().ok();
    let is_same = match &recorded.fingerprint {
        Some(recorded) => recorded == fingerprint,
        // Format version 1 records only the model's name. If that folder is gone, the model may just have moved.
        None if Path::new(&trained).is_absolute() => canonical(&trained).is_none_or(|path| Some(path) == canonical(id)),
        None => trained == id || Path::new(id).is_dir(),
    };
    if !is_same {
        let difference = match trained == id {
            true => format!("{} was trained on other weights or settings than {id} has now", folder.display()),
            false => format!("{} was trained on {trained}, and {id} differs", folder.display()),
        };
        let flag = shell::command(["--set", &format!("model.id={id}")]);
        ensure!(only_warns, "{difference}; set model.id to the adapter's model, or add {flag} to use this one anyway");
        log::warn!("{difference}");
    }
    Ok(())
}

fn find_adapter(output: &Path, source: AdapterSource) -> Result<Option<PathBuf>> {
    let folder = run::adapter_folder(output);
    match source {
        AdapterSource::Base => Ok(None),
        AdapterSource::Adapter(folder) => Ok(Some(folder)),
        AdapterSource::Run if run::has_adapter(output) => Ok(Some(folder)),
        AdapterSource::Run => match run::checkpoints(output).first() {
            Some((_, last)) => {
                let flag = shell::command(["--adapter", &shell::argument(last)]);
                bail!("the run has not finished; use its newest checkpoint with {flag}")
            }
            None => bail!("there is no {}; train first, or use --adapter DIR or --base", folder.display()),
        },
    }
}
