//! A run's examples, at an image size at which they fit.

mod held_out;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_data::{Dataset, Example, Faults, Processor, ReadOptions, SizeLimit, Split};

use crate::config::{DataSettings, Settings};
use crate::inputs::base::Base;
use crate::inputs::metadata::{AdapterMetadata, SplitMethod};
pub(crate) use held_out::{History, seconds_since_1970};

pub(crate) struct Data {
    pub(crate) processor: Processor,
    /// The training file, whole and in its order.
    pub(crate) file: Dataset,
    pub(crate) train: Dataset,
    pub(crate) validation: Dataset,
    /// The number of bad records that were left out.
    pub(crate) skipped: usize,
    /// The config sets the image size, so it must not be lowered.
    is_size_fixed: bool,
    /// Why the image size was last lowered, such as "the run fits in memory".
    lowered_for: Option<String>,
}

/// An example's counts, summed over its sequences.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Size {
    pub(crate) tokens: usize,
    pub(crate) supervised_tokens: usize,
    pub(crate) images: usize,
    #[serde(skip)]
    pub(crate) image_tokens: usize,
    #[serde(skip)]
    pub(crate) longest_sequence: usize,
}

/// The files' names, for a message.
fn listed(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ")
}

impl Data {
    /// Reads and splits a run's data. Records the chat template, and what earlier adapters have seen, in `history`.
    pub(crate) fn for_training(base: &Base, settings: &Settings, history: &mut History) -> Result<Self> {
        let processor = base.model.processor(&history.template(settings, base.folder())?)?;
        history.chat_template = Some(processor.chat_template().to_owned());
        let options =
            ReadOptions { keeps_broken_json: history.split == SplitMethod::ByLine, ..settings.data.read_options() };
        let train = settings.data.train.all();
        let mut data = Self::read(processor, &settings.data, &options, train, settings.data.validation_files())?;
        data.hold_out(settings, history)?;
        Ok(data)
    }

    /// Holds out the same examples as the recorded `run`, or, without one, as a new run would.
    pub(crate) fn held_out(
        processor: Processor,
        settings: &Settings,
        options: &ReadOptions,
        run: Option<&AdapterMetadata>,
        is_trained: bool,
    ) -> Result<Self> {
        let train = if settings.data.validation.is_none() { settings.data.train.all() } else { &[] };
        let mut data = Self::read(processor, &settings.data, options, train, settings.data.validation_files())?;
        match run {
            Some(run) => data.hold_out_again(settings, run, is_trained)?,
            None if !train.is_empty() => data.hold_out(settings, &mut History::new(settings)?)?,
            None => {}
        }
        Ok(data)
    }

    /// One file, all of it held out.
    pub(crate) fn for_evaluation(
        processor: Processor,
        settings: &DataSettings,
        options: &ReadOptions,
        path: &Path,
    ) -> Result<Self> {
        Self::read(processor, settings, options, &[], &[path.to_owned()])
    }

    /// One question, as an example that is held out.
    pub(crate) fn for_question(
        processor: Processor,
        settings: &DataSettings,
        system: Option<&str>,
        prompt: &str,
        images: &[PathBuf],
    ) -> Result<Self> {
        let mut data = Self::empty(processor, settings)?;
        data.validation = Dataset::of_question(system, prompt, images, &data.processor)?;
        let too_long = data.fit(settings.max_length)?;
        ensure!(
            too_long.is_empty(),
            "the model cannot be asked this:{}",
            data.list_too_long(&too_long, settings.max_length)
        );
        Ok(data)
    }

    fn empty(mut processor: Processor, settings: &DataSettings) -> Result<Self> {
        let family_key = processor.size_limit().key;
        let mut is_size_fixed = false;
        for (key, value) in settings.image_sizes() {
            let Some(size) = value else { continue };
            let remedy = format!("remove it, and set data.{family_key} instead");
            ensure!(key == family_key, "data.{key} does not apply to this model; {remedy}");
            processor.image_size = size;
            is_size_fixed = true;
        }
        let [file, train, validation] = <[Dataset; 3]>::default();
        Ok(Self { processor, file, train, validation, skipped: 0, is_size_fixed, lowered_for: None })
    }

    /// Fails with the bad records of both files at once, unless they are to be skipped.
    fn read(
        processor: Processor,
        settings: &DataSettings,
        options: &ReadOptions,
        train: &[PathBuf],
        validation: &[PathBuf],
    ) -> Result<Self> {
        let mut data = Self::empty(processor, settings)?;
        let mut list = String::new();
        for (dataset, paths, split) in
            [(&mut data.train, train, Split::Train), (&mut data.validation, validation, Split::Validation)]
        {
            if paths.is_empty() {
                continue;
            }
            let (examples, faults) = Dataset::read_all(paths, split, options, &data.processor)?;
            *dataset = examples;
            data.skipped += faults.count();
            list += &Dataset::list(&faults.lines());
        }
        let total = data.skipped + data.examples().count();
        let first_size = data.processor.image_size;
        let too_long = data.fit(settings.max_length)?;
        data.skipped += too_long.len();
        if data.skipped == 0 {
            data.file = data.train.clone();
            return Ok(data);
        }
        list += &data.list_too_long(&too_long, settings.max_length);
        let share = format!("{} of {total} records", data.skipped);
        let remedy = "set data.skip_bad_records = true";
        ensure!(settings.skip_bad_records, "{share} cannot be used:{list}\nCorrect them, or {remedy}");
        log::warn!("skipping {share}, which cannot be used:{list}");

        let dropped = HashSet::<_>::from_iter(too_long.iter().map(|(example, _)| Arc::as_ptr(example)));
        for (dataset, paths) in [(&mut data.train, train), (&mut data.validation, validation)] {
            dataset.examples.retain(|example| !dropped.contains(&Arc::as_ptr(example)));
            ensure!(paths.is_empty() || !dataset.is_empty(), "no record of {} can be used", listed(paths));
        }
        // Images may have been shrunk for a record that is skipped, so fit the rest again from the first size.
        data.processor.image_size = first_size;
        data.lowered_for = None;
        data.fit(settings.max_length)?;
        data.file = data.train.clone();
        Ok(data)
    }

    /// Lists the examples that are too long, and the remedy, for an error message.
    fn list_too_long(&self, too_long: &[(Arc<Example>, Size)], max_length: usize) -> String {
        let Some(longest) = too_long.iter().map(|(_, size)| size.longest_sequence).max() else { return String::new() };
        let mut faults = Faults::default();
        for (example, Size { longest_sequence: tokens, image_tokens, .. }) in too_long {
            let cause = format!("{tokens} tokens ({image_tokens} for images) exceed data.max_length = {max_length}");
            faults.add(example.place.clone(), cause);
        }
        let key = self.processor.size_limit().key;
        let size = self.processor.image_size;
        let lines = Dataset::list(&faults.lines());
        format!("{lines}\nRaise data.max_length to {longest}, or lower data.{key} from {size}")
    }

    pub(crate) fn size(&self, example: &Example) -> Result<Size> {
        let sequences = self.processor.sequences(example)?;
        let lengths = sequences.iter().map(|sequence| sequence.ids.len());
        let tiles = sequences.iter().flat_map(|sequence| &sequence.tiles).map(|tile| tile.tokens());
        Ok(Size {
            tokens: lengths.clone().sum(),
            supervised_tokens: sequences.iter().map(|sequence| sequence.supervised.len()).sum(),
            images: example.images.len(),
            image_tokens: tiles.sum(),
            longest_sequence: lengths.max().unwrap_or(0),
        })
    }

    fn examples(&self) -> impl Iterator<Item = &Arc<Example>> {
        self.train.examples.iter().chain(&self.validation.examples)
    }

    /// Warns of boxes that do not suit the model at the image size that has been settled.
    pub(crate) fn warn_of_boxes(&self) -> Result<()> {
        Dataset::from_iter(self.examples().cloned()).warn_of_boxes(&self.processor)
    }

    /// Lowers the image size by a step, if that is allowed and possible.
    pub(crate) fn shrink_images(&mut self, purpose: String) -> bool {
        let is_lowered = !self.is_size_fixed && self.processor.shrink_images();
        if is_lowered {
            self.lowered_for = Some(purpose);
        }
        is_lowered
    }

    /// Shrinks the images, if that is allowed, until all examples fit. Returns those that are still too long.
    fn fit(&mut self, max_length: usize) -> Result<Vec<(Arc<Example>, Size)>> {
        let mut too_long: Vec<_> = self.examples().map(|example| (example.clone(), Size::default())).collect();
        loop {
            for (example, size) in &mut too_long {
                *size = self.size(example)?;
            }
            too_long.retain(|(_, size)| size.longest_sequence > max_length);
            let with_images = too_long.iter().find(|(_, size)| size.images > 0);
            let purpose = |example: &Example| format!("{} fits data.max_length = {max_length}", example.place);
            if !with_images.is_some_and(|(example, _)| self.shrink_images(purpose(example))) {
                return Ok(too_long);
            }
        }
    }

    /// Warns if the image size had to be lowered, or is below the model's least.
    pub(crate) fn warn_of_image_size(&self) {
        let size = self.processor.image_size;
        let SizeLimit { key, default, least, unit } = self.processor.size_limit();
        if let Some(purpose) = &self.lowered_for {
            log::warn!(
                "lowered data.{key} from the model's {default} to {size}, for all images, so that {purpose}; serve the \
                 model at the same size"
            );
        } else if size < least {
            log::warn!(
                "data.{key} = {size} is below the model's least, {least}, and leaves little to see; it is {unit}"
            );
        }
    }
}
