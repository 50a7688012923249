//! Loads a model, with or without an adapter, with the settings that it was trained with.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use vlft_data::{Dataset, Example, Processor, ReadOptions, Request, Split, TemplateSettings};
use vlft_weights::{Adapter, Factors};

use super::{Runner, Runtime};
use crate::config::{Config, SchemaSource, Settings};
use crate::distributed::ProcessGroup;
use crate::inputs::adapter::{self, AdapterSource};
use crate::inputs::data::{self, Data};
use crate::inputs::features::{FeatureCache, Folder};
use crate::inputs::metadata::{AdapterMetadata, SplitMethod};
use crate::inputs::{base, schema};
use crate::plan::Task;
use crate::run::predictions;
use crate::scoring::Calibration;
use crate::{resolve, run, shell};

/// A model that is open for evaluation or generation. Its weights have not been read yet.
pub(crate) struct Inference {
    pub(crate) settings: Settings,
    /// The vlft.json of the adapter or the merged model. For the base model, that of the config's run.
    pub(crate) recorded: Option<AdapterMetadata>,
    /// Where `vlft eval` writes this model's answers by default.
    pub(crate) predictions: PathBuf,
    /// The folder of that adapter or merged model. None for the base model.
    recorded_in: Option<PathBuf>,
    /// `--set` names the model, which may then differ from the one that the adapter was trained on.
    allows_other_model: bool,
    runtime: Runtime,
    adapter: Option<Adapter>,
    /// `--set` has given `generate.schema`, which then holds for any prompt.
    pub(crate) forces_schema: bool,
    /// `--set` has given `data.prompt`, which then outranks the one that the training examples shared.
    overrides_prompt: bool,
}

/// What [`Inference::load`] gives.
pub(crate) struct Loaded {
    pub(crate) runner: Runner,
    pub(crate) held_out: Dataset,
    /// A digest of the weights, the adapter and their rounding.
    pub(crate) identity: blake3::Hash,
}

impl Inference {
    pub(crate) fn open(config: &Config, source: AdapterSource) -> Result<Self> {
        let Settings { model, train, .. } = config.settings();
        let folder = find_adapter(config, source)?;
        let merge = AdapterMetadata::of_merge(&model.id)?;
        if let Some((merge, folder)) = merge.as_ref().zip(folder.as_ref()) {
            merge.ensure_not_merged(&model.id, &folder.join(Adapter::WEIGHTS), "add --base")?;
        }
        let of_adapter = folder.as_deref().map(AdapterMetadata::read).transpose()?.flatten().zip(folder.clone());
        let predictions = predictions::of_evaluation(config.settings(), folder.as_deref());
        let (mut recorded, recorded_in) = of_adapter.or(merge.zip(Some(PathBuf::from(&model.id)))).unzip();
        let run_adapter = config.folder().map_or_else(|| run::adapter_folder(&train.output_dir), Path::to_owned);
        if recorded.is_none() && folder.is_none() {
            recorded = AdapterMetadata::read(&run_adapter)?;
        }
        let settings = match (&recorded, &recorded_in) {
            (Some(recorded), Some(folder)) => resolve::for_adapter(config, recorded, folder)?,
            (Some(recorded), None) => resolve::for_baseline(config, recorded, &run_adapter)?,
            (None, _) => config.settings().clone(),
        };
        let allows_other_model = config.is_on_command_line("model.id") || config.is_on_command_line("model.revision");
        let runtime =
            Runtime::open(&ProcessGroup::alone(), &settings.model, config.saved_precision(recorded.as_ref()))?;
        let adapter = folder.map(|folder| adapter::read(&runtime.base.model, &folder)).transpose()?;
        Ok(Self {
            settings,
            predictions,
            recorded,
            recorded_in,
            allows_other_model,
            runtime,
            adapter,
            forces_schema: config.is_on_command_line("generate.schema"),
            overrides_prompt: config.is_on_command_line("data.prompt"),
        })
    }

    /// For questions that have no expected answer.
    pub(crate) fn for_questions(self) -> Self {
        let longest_answer = self.recorded.as_ref().and_then(|recorded| recorded.longest_answer).unwrap_or(0);
        Self { settings: resolve::for_questions(self.settings, longest_answer), ..self }
    }

    /// What an image is asked, unless something else is.
    pub(crate) fn request(&self) -> Request {
        let Request { prompt, system } = self.read_options().recorded;
        Request {
            prompt: prompt.filter(|_| !self.overrides_prompt).or_else(|| self.settings.data.prompt.clone()),
            system,
        }
    }

    /// The schema that answers must follow.
    pub(crate) fn schema(&self, processor: &Processor) -> Result<Option<Value>> {
        let recorded = self.recorded.as_ref();
        let inferred =
            match (&self.settings.generate.schema, recorded.filter(|recorded| recorded.longest_answer.is_some())) {
                (None, _) => return Ok(recorded.and_then(|recorded| recorded.schema.clone())),
                (Some(SchemaSource::Auto), Some(recorded)) => {
                    recorded.answer_schema.clone().filter(|_| recorded.follows_answer_schema)
                }
                (Some(SchemaSource::Auto), None) => {
                    let data = &self.settings.data;
                    ensure!(data.has_train(), "generate.schema = \"auto\" needs the training answers; set data.train");
                    let (train, _) =
                        Dataset::read_all(data.train.all(), Split::Train, &self.read_options(), processor)?;
                    schema::infer(&train, processor)?
                }
                (source, _) => return schema::read(source.as_ref()),
            };
        if inferred.is_none() {
            log::info!("generate.schema is \"auto\", but not all training answers are plain JSON, so none applies");
        }
        Ok(inferred)
    }

    /// The prompt that all training examples shared.
    pub(crate) fn trained_prompt(&self) -> Option<String> {
        self.recorded.as_ref().map_or(&self.settings.data.prompt, |recorded| &recorded.request.prompt).clone()
    }

    /// The schema of the training answers, if they were all JSON.
    pub(crate) fn answer_schema(&self) -> Option<&Value> {
        self.recorded.as_ref()?.answer_schema.as_ref()
    }

    /// That of the attached or merged adapter, where it holds.
    pub(crate) fn calibration(&self) -> Calibration {
        let Some(recorded) = self.recorded.as_ref().filter(|_| self.is_trained()) else {
            return Calibration::absent("the model has no adapter that vlft trained");
        };
        let data = &self.settings.data;
        let is_asked_alike = [data.max_pixels, data.longest_edge] == [recorded.max_pixels, recorded.longest_edge]
            && (data.trim_margins, self.settings.generate.views) == (recorded.trim_margins, recorded.views)
            && data.thinking == recorded.thinking
            && (recorded.request.prompt.is_none() || self.request().prompt == recorded.request.prompt);
        match &recorded.calibration {
            Some(calibration) if is_asked_alike => calibration.clone(),
            Some(_) => Calibration::absent(
                "the prompt, the image size, the trimming, the views or the thinking are not those of the training",
            ),
            None => Calibration::absent("only a finished run's adapter has a calibration"),
        }
    }

    /// Some training answers' tokens.
    pub(crate) fn drafts(&self) -> Vec<Vec<u32>> {
        run::drafts::read(&self.settings.train.output_dir, self.vocab_size())
    }

    pub(crate) fn vocab_size(&self) -> usize {
        self.runtime.base.model.vocab_size()
    }

    pub(crate) fn has_adapter(&self) -> bool {
        self.adapter.is_some()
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

    pub(crate) fn load(self, task: &Task, mut data: Data) -> Result<Loaded> {
        let Self { settings, recorded, recorded_in, allows_other_model, runtime, adapter, .. } = self;
        let plan = runtime.plan(&settings, task, &mut data)?;
        let checkpoint = runtime.base.checkpoint()?;
        let fingerprint = base::fingerprint(runtime.base.folder(), &checkpoint)?;
        let merged_adapters = recorded.as_ref().map(|recorded| recorded.merged_adapters.clone()).unwrap_or_default();
        if let Some((recorded, folder)) = recorded.zip(recorded_in).filter(|_| merged_adapters.is_empty()) {
            check_base(&settings.model.id, &fingerprint, &recorded, &folder, allows_other_model)?;
        }
        let mut identity = blake3::Hasher::new();
        let scale = adapter.as_ref().map(|adapter| adapter.settings.scale());
        let rounding = (plan.placement.quantization, runtime.engine.dtype());
        identity.update(format!("{:?}", (&fingerprint, merged_adapters, scale, rounding)).as_bytes());
        for (name, Factors { a, b }) in adapter.iter().flat_map(|adapter| &adapter.factors) {
            identity.update(name.as_bytes()).update(bytemuck::cast_slice(a)).update(bytemuck::cast_slice(b));
        }
        let model = &runtime.base.model;
        let cache_bytes = plan.ranks[0].cache_bytes;
        // An adapted tower's features are not those of the model, which other runs expect.
        let adapts_tower = adapter.as_ref().is_some_and(|adapter| model.selection_of(adapter).has_vision());
        let cache = match task.shared_features.clone().filter(|_| !adapts_tower) {
            Some(folder) => Some(runtime.feature_cache(&fingerprint, cache_bytes, Folder::Shared(folder))?),
            None => (cache_bytes > 0).then(|| FeatureCache::in_memory(model.feature_shape(), cache_bytes)),
        };
        let runner = runtime.load(&plan, &checkpoint, data.processor, cache)?;
        if let Some(adapter) = adapter {
            runner.model.attach(&runner.engine, adapter)?;
        }
        Ok(Loaded { runner, held_out: data.validation, identity: identity.finalize() })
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

fn find_adapter(config: &Config, source: AdapterSource) -> Result<Option<PathBuf>> {
    let output = &config.settings().train.output_dir;
    let folder = run::adapter_folder(output);
    match source {
        AdapterSource::Base => Ok(None),
        AdapterSource::Adapter(folder) => Ok(Some(folder)),
        AdapterSource::Run if config.folder().is_some() => Ok(config.adapter_folder().map(Path::to_owned)),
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
