//! A run's examples, at an image size at which they fit.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use vlft_data::{Dataset, Example, Processor, SizeLimit, Split};

use crate::config::{DataSettings, Settings};

pub(crate) struct Data {
    pub(crate) processor: Processor,
    /// The training file, whole and in its order.
    pub(crate) file: Dataset,
    pub(crate) train: Dataset,
    pub(crate) validation: Dataset,
    /// The number of bad records that were left out.
    pub(crate) skipped: usize,
    /// The config names the image size, so it is not ours to lower.
    is_size_fixed: bool,
    /// What made the image size last go down.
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

impl Data {
    pub(crate) fn for_training(processor: Processor, settings: &Settings) -> Result<Self> {
        let (own, seed) = (&settings.data, settings.train.seed);
        let mut data = Self::read(processor, own, Some(&own.train), own.validation.as_deref())?;
        data.file = data.train.clone();
        if own.validation.is_none() {
            (data.train, data.validation) = data.file.split(own.validation_split, seed);
        }
        ensure!(
            !data.train.is_empty(),
            "{}: data.validation_split = {} leaves none of its {} records to train on; lower it, or set it to 0",
            own.train.display(),
            own.validation_split,
            data.file.len()
        );
        data.warn_of_shared_images();
        Ok(data)
    }

    /// One file, all of it held out.
    pub(crate) fn for_evaluation(processor: Processor, settings: &DataSettings, path: &Path) -> Result<Self> {
        Self::read(processor, settings, None, Some(path))
    }

    /// One question, as an example that is held out.
    pub(crate) fn for_question(
        processor: Processor,
        settings: &DataSettings,
        prompt: &str,
        images: &[PathBuf],
    ) -> Result<Self> {
        let mut data = Self::empty(processor, settings)?;
        data.validation = Dataset::of_question(prompt, images, &data.processor)?;
        let too_long = data.fit(settings.max_length)?;
        ensure!(too_long.is_empty(), "the model cannot be asked this:{}", data.list(&too_long, settings.max_length));
        Ok(data)
    }

    fn empty(mut processor: Processor, settings: &DataSettings) -> Result<Self> {
        let is_size_fixed = set_image_size(&mut processor, settings)?;
        let (file, train, validation) = Default::default();
        Ok(Self { processor, file, train, validation, skipped: 0, is_size_fixed, lowered_for: None })
    }

    /// Fails with the bad records of both files at once, unless they are to be skipped.
    fn read(
        processor: Processor,
        settings: &DataSettings,
        train: Option<&Path>,
        validation: Option<&Path>,
    ) -> Result<Self> {
        let (mut data, mut list) = (Self::empty(processor, settings)?, String::new());
        for (dataset, path, split) in
            [(&mut data.train, train, Split::Train), (&mut data.validation, validation, Split::Validation)]
        {
            let Some(path) = path else { continue };
            let faults;
            (*dataset, faults) = Dataset::read(path, split, &settings.read_options(), &data.processor)?;
            data.skipped += faults.count();
            list += &Dataset::list(&faults.lines());
        }
        let (total, first_size) = (data.skipped + data.examples().count(), data.processor.image_size);
        let too_long = data.fit(settings.max_length)?;
        data.skipped += too_long.len();
        if data.skipped == 0 {
            return Ok(data);
        }
        list += &data.list(&too_long, settings.max_length);
        let (share, remedy) = (format!("{} of {total} records", data.skipped), "set data.skip_bad_records = true");
        ensure!(settings.skip_bad_records, "{share} cannot be used:{list}\nMend them, or {remedy}");
        log::warn!("skipping {share}, which cannot be used:{list}");

        let dropped = HashSet::<_>::from_iter(too_long.iter().map(|(example, _)| Arc::as_ptr(example)));
        for (dataset, path) in [(&mut data.train, train), (&mut data.validation, validation)] {
            dataset.examples.retain(|example| !dropped.contains(&Arc::as_ptr(example)));
            if let Some(path) = path.filter(|_| dataset.is_empty()) {
                bail!("no record of {} can be used", path.display());
            }
        }
        // What is skipped must not leave the other images smaller.
        (data.processor.image_size, data.lowered_for) = (first_size, None);
        data.fit(settings.max_length)?;
        Ok(data)
    }

    /// Examples that are too long, one on a line, and the remedy.
    fn list(&self, too_long: &[(Arc<Example>, Size)], max_length: usize) -> String {
        let Some(longest) = too_long.iter().map(|(_, size)| size.longest_sequence).max() else { return String::new() };
        let describe = |(example, size): &(Arc<Example>, Size)| {
            let (place, tokens, for_images) = (&example.place, size.longest_sequence, size.image_tokens);
            format!("{place}: {tokens} tokens, {for_images} of them for images, pass data.max_length = {max_length}")
        };
        let (key, size) = (self.processor.size_limit().key, self.processor.image_size);
        let lines = Dataset::list(&Vec::from_iter(too_long.iter().map(describe)));
        format!("{lines}\nRaise data.max_length to {longest}, or lower data.{key} from {size}")
    }

    fn warn_of_shared_images(&self) {
        let mut trained = HashMap::new();
        for example in &self.train.examples {
            trained.extend(example.images.iter().map(|image| (image.digest, &example.place)));
        }
        let trained_at = |example: &Example| example.images.iter().find_map(|image| trained.get(&image.digest));
        let mut shared = self.validation.examples.iter().filter_map(|own| Some((&own.place, trained_at(own)?)));
        if let Some((held_out, seen)) = shared.next() {
            log::warn!(
                "{} of {} validation examples have an image that is also trained on, such as {held_out}, which has \
                 the same image as {seen}; the validation loss will look better than it is",
                1 + shared.count(),
                self.validation.len()
            );
        }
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

    /// Lowers the image size by a step, if that is allowed and possible.
    pub(crate) fn shrink_images(&mut self, purpose: String) -> bool {
        let is_lowered = !self.is_size_fixed && self.processor.shrink_images();
        if is_lowered {
            self.lowered_for = Some(purpose);
        }
        is_lowered
    }

    /// Nothing is ever cut off: images get smaller where that is allowed. Returns what is still too long.
    fn fit(&mut self, max_length: usize) -> Result<Vec<(Arc<Example>, Size)>> {
        let mut too_long: Vec<_> = self.examples().map(|example| (example.clone(), Size::default())).collect();
        loop {
            for (example, size) in &mut too_long {
                *size = self.size(example)?;
            }
            too_long.retain(|(_, size)| size.longest_sequence > max_length);
            let with_images = too_long.iter().find(|(_, size)| size.images > 0);
            let purpose =
                with_images.map(|(example, _)| format!("{} fits data.max_length = {max_length}", example.place));
            if !purpose.is_some_and(|purpose| self.shrink_images(purpose)) {
                return Ok(too_long);
            }
        }
    }

    /// Writes the image size into the settings, with a notice if it had to be lowered.
    pub(crate) fn record_image_size(&self, settings: &mut DataSettings) {
        let (limit, size) = (self.processor.size_limit(), self.processor.image_size);
        let SizeLimit { key, default, least, unit } = limit;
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
        settings.image_sizes().into_iter().for_each(|(key, value)| *value = (key == limit.key).then_some(size));
    }
}

/// Whether the settings have a size.
fn set_image_size(processor: &mut Processor, settings: &DataSettings) -> Result<bool> {
    let (own, mut is_set) = (processor.size_limit().key, false);
    for (key, value) in settings.clone().image_sizes() {
        let Some(size) = *value else { continue };
        ensure!(key == own, "data.{key} does not apply to this model; remove it, and set data.{own} instead");
        (processor.image_size, is_set) = (size, true);
    }
    Ok(is_set)
}
