//! Which examples are held out. None of them has been trained on, in this run or in one that it continues.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vlft_data::{Dataset, Digests, Example, TemplateSettings};
use vlft_weights::Adapter;

use super::{Data, listed};
use crate::config::{DataSettings, Settings};
use crate::inputs::metadata::{self, AdapterMetadata, SplitMethod};

/// The split of a version-1 adapter is recovered only if fewer records than this have been appended since.
const MOST_ADDED: usize = 2000;

/// What decides a run's examples, other than its config. Checkpoints store it, so that a resumed run has the same.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) split: SplitMethod,
    /// The examples that `lora.init_from`, and any adapter merged into the model, were trained on.
    pub(crate) inherited: Digests,
    /// For each such adapter of format version 1, the digest of its held-out set, which is all that it records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inherited_splits: Vec<String>,
    /// An earlier adapter may have been trained on examples that `inherited` lacks.
    #[serde(default)]
    pub(crate) is_incomplete: bool,
    /// The digests of the weights of `lora.init_from`, and of the adapters that it was trained from.
    #[serde(default)]
    pub(crate) ancestors: Vec<String>,
    /// `model.revision`, before it was resolved to a commit.
    #[serde(default)]
    pub(crate) branch: Option<String>,
    pub(crate) chat_template: Option<String>,
    /// When the run began, in seconds since 1970, for a chat template that writes the date.
    started: i64,
}

pub(crate) fn seconds_since_1970() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs().cast_signed())
}

impl History {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let id = &settings.model.id;
        let init_from = settings.lora.init_from.as_deref();
        let merge = AdapterMetadata::of_merge(id)?;
        let adapter = init_from.map(AdapterMetadata::read).transpose()?.flatten();
        if let Some((merge, folder)) = merge.as_ref().zip(init_from) {
            merge.ensure_not_merged(id, &folder.join(Adapter::WEIGHTS), "remove lora.init_from")?;
        }
        let mut history = Self {
            split: SplitMethod::ByContent,
            branch: settings.model.revision.clone(),
            started: seconds_since_1970(),
            ..Self::default()
        };
        if let Some(folder) = init_from {
            history.ancestors = metadata::lineage(&folder.join(Adapter::WEIGHTS))?;
        }
        for earlier in [merge, adapter].into_iter().flatten() {
            history.is_incomplete |= earlier.has_incomplete_history;
            match earlier.trained_on {
                Some(digests) => history.inherited = history.inherited.and(digests),
                None if earlier.split == SplitMethod::ByLine => history.inherited_splits.push(earlier.held_out),
                None => {}
            }
        }
        Ok(history)
    }

    pub(crate) fn template(&self, settings: &Settings, model_folder: &Path) -> Result<TemplateSettings> {
        let recorded = match &self.chat_template {
            Some(source) => Some((settings.train.output_dir.clone(), source.clone())),
            None if self.split == SplitMethod::ByLine => metadata::template_of_version_1(model_folder)?,
            None => None,
        };
        Ok(TemplateSettings { recorded, thinking: settings.data.thinking, now: self.started })
    }
}

impl Data {
    /// Splits the data for training.
    pub(super) fn hold_out(&mut self, settings: &Settings, history: &mut History) -> Result<()> {
        let DataSettings { train, validation, validation_split, .. } = &settings.data;
        let wanted = self.file.share_count(*validation_split);
        self.recover_inherited(settings, history);
        if history.split == SplitMethod::ByLine {
            self.split_by_line(settings);
        } else if validation.is_some() {
            let trained_on = Digests::default().with(&self.train);
            self.leave_out(|example| trained_on.has_example(example) || history.inherited.covers(example));
        } else {
            self.split_by_content(settings, &history.inherited);
            let found = self.validation.len();
            if found != wanted {
                log::warn!(
                    "{found} examples are held out, and not {wanted}: those with the same image stay together, and \
                     none is held out that an earlier adapter was trained on"
                );
            }
        }
        ensure!(
            !self.train.is_empty() && (validation.is_some() || wanted < self.file.len()),
            "{}: data.validation_split = {validation_split} leaves none of its {} records to train on; lower it, or \
             set it to 0",
            listed(train.all()),
            self.file.len()
        );
        self.warn_of_shared_images();
        Ok(())
    }

    /// Holds out what the recorded `run` held out, even if the data has changed since. If the model is not trained,
    /// a version-1 split is accepted without checking its digest, since no example can have been seen.
    pub(super) fn hold_out_again(
        &mut self,
        settings: &Settings,
        run: &AdapterMetadata,
        is_trained: bool,
    ) -> Result<()> {
        let was_held_out = |example: &Example| run.held_out_examples.has_question(example);
        if run.split == SplitMethod::ByLine {
            self.split_by_line(settings);
            if !is_trained || self.validation.digest() == run.held_out {
                return Ok(());
            }
        }
        let Some(trained_on) = &run.trained_on else {
            anyhow::bail!(
                "the data, the prompt, the split or the seed differs from that of the adapter's run, which did not \
                 record what it was trained on; use that run's resolved-config.toml, or name a file with --data"
            )
        };
        if settings.data.validation.is_some() {
            self.leave_out(|example| trained_on.covers(example) && !was_held_out(example));
        } else if self.file.examples.iter().any(|example| was_held_out(example)) {
            self.train = self.file.filtered(|example| !was_held_out(example));
            self.validation = self.file.filtered(was_held_out);
        } else {
            self.split_by_content(settings, trained_on);
        }
        Ok(())
    }

    fn split_by_content(&mut self, settings: &Settings, trained_on: &Digests) {
        (self.train, self.validation) =
            self.file.split(settings.data.validation_split, settings.split_seed(), trained_on);
    }

    fn split_by_line(&mut self, settings: &Settings) {
        if settings.data.validation.is_none() {
            (self.train, self.validation) =
                self.file.split_by_line(settings.data.validation_split, settings.split_seed());
        }
    }

    /// Works out what each version-1 adapter was trained on, by finding a prefix of the file whose split has the
    /// recorded digest. If there is none, the whole file counts as trained on.
    fn recover_inherited(&self, settings: &Settings, history: &mut History) {
        for held_out in std::mem::take(&mut history.inherited_splits) {
            let lengths = (1..=self.file.len()).rev().take(MOST_ADDED);
            let prefixes = lengths.map(|length| Dataset::from_iter(self.file.examples[..length].to_vec()));
            let splits =
                prefixes.map(|prefix| prefix.split_by_line(settings.data.validation_split, settings.split_seed()));
            let found =
                splits.filter(|_| settings.data.validation.is_none()).find(|(_, rest)| rest.digest() == held_out);
            let has_same_validation = settings.data.validation.is_some() && self.validation.digest() == held_out;
            if found.is_none() && !has_same_validation {
                history.is_incomplete = true;
                log::warn!(
                    "the earlier adapter has format version 1, and does not say what it was trained on. So nothing of \
                     data.train is held out, and data.validation must name only examples that it has not seen"
                );
            }
            let trained_on = found.map_or(self.file.clone(), |(train, _)| train);
            history.inherited = std::mem::take(&mut history.inherited).with(&trained_on);
        }
    }

    /// Removes from the validation set, with a warning, the examples that have been trained on.
    fn leave_out(&mut self, is_trained_on: impl Fn(&Example) -> bool) {
        let seen = self.validation.filtered(&is_trained_on);
        if let Some(first) = seen.examples.first() {
            let twin = self.train.examples.iter().find(|example| example.is_like(first));
            let twin = twin.map_or(String::new(), |twin| format!(" as {}", twin.place));
            log::warn!(
                "{} of {} validation examples are not scored, since they are trained on, such as {}{twin}",
                seen.len(),
                self.validation.len(),
                first.place
            );
        }
        self.validation = self.validation.filtered(|example| !is_trained_on(example));
    }

    fn warn_of_shared_images(&self) {
        let mut trained = HashMap::new();
        for example in &self.train.examples {
            trained.extend(example.images.iter().map(|image| (image.digest, &example.place)));
        }
        let trained_at = |example: &Example| example.images.iter().find_map(|image| trained.get(&image.digest));
        let mut shared =
            self.validation.examples.iter().filter_map(|example| Some((&example.place, trained_at(example)?)));
        if let Some((held_out, seen)) = shared.next() {
            log::warn!(
                "{} of {} validation examples have an image that is also trained on, such as {held_out}, which has \
                 the same image as {seen}; the validation loss will look better than it is",
                1 + shared.count(),
                self.validation.len()
            );
        }
    }
}
