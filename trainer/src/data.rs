//! A run's examples, at an image size at which they fit.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use vlft_data::{Dataset, Example, Processor, SizeLimit};

use crate::config::{DataSettings, Settings};

pub(crate) struct Data {
    pub(crate) processor: Processor,
    /// The training file, whole and in its order.
    pub(crate) file: Dataset,
    pub(crate) train: Dataset,
    pub(crate) validation: Dataset,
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
    pub(crate) fn for_training(mut processor: Processor, settings: &Settings) -> Result<Self> {
        let (data, is_size_fixed) = (&settings.data, set_image_size(&mut processor, &settings.data)?);
        let read = |path| Dataset::read(path, data.prompt.as_deref(), &processor);
        let file = read(&data.train)?;
        let (train, validation) = match &data.validation {
            Some(path) => (file.clone(), read(path)?),
            None => file.split(data.validation_split, settings.train.seed),
        };
        ensure!(
            !train.is_empty(),
            "{}: data.validation_split = {} leaves none of its {} records to train on; lower it, or set it to 0",
            data.train.display(),
            data.validation_split,
            file.len()
        );
        Self { processor, file, train, validation, is_size_fixed, lowered_for: None }.fitted(data.max_length)
    }

    /// One file, all of it held out.
    pub(crate) fn for_evaluation(mut processor: Processor, settings: &DataSettings, path: &Path) -> Result<Self> {
        let is_size_fixed = set_image_size(&mut processor, settings)?;
        let validation = Dataset::read(path, settings.prompt.as_deref(), &processor)?;
        let (file, train) = Default::default();
        Self { processor, file, train, validation, is_size_fixed, lowered_for: None }.fitted(settings.max_length)
    }

    /// One question, as an example that is held out.
    pub(crate) fn for_question(
        mut processor: Processor,
        settings: &DataSettings,
        prompt: &str,
        images: &[PathBuf],
    ) -> Result<Self> {
        let is_size_fixed = set_image_size(&mut processor, settings)?;
        let validation = Dataset::of_question(prompt, images, &processor)?;
        let (file, train) = Default::default();
        Self { processor, file, train, validation, is_size_fixed, lowered_for: None }.fitted(settings.max_length)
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

    /// Nothing is ever cut off: images get smaller where that is allowed, and what is still too long is an error.
    fn fitted(mut self, max_length: usize) -> Result<Self> {
        let mut too_long: Vec<_> = self.examples().map(|example| (example.clone(), Size::default())).collect();
        loop {
            for (example, size) in &mut too_long {
                *size = self.size(example)?;
            }
            too_long.retain(|(_, size)| size.longest_sequence > max_length);
            if too_long.is_empty() {
                return Ok(self);
            }
            let with_images = too_long.iter().find(|(_, size)| size.images > 0);
            let purpose =
                with_images.map(|(example, _)| format!("{} fits data.max_length = {max_length}", example.place));
            if !purpose.is_some_and(|purpose| self.shrink_images(purpose)) {
                break;
            }
        }
        let describe = |(example, size): &(Arc<Example>, Size)| {
            format!("{}: {} tokens, {} of them for images", example.place, size.longest_sequence, size.image_tokens)
        };
        let longest = too_long.iter().map(|(_, size)| size.longest_sequence).max().unwrap_or(0);
        let (key, size) = (self.processor.size_limit().key, self.processor.image_size);
        bail!(
            "{} examples are longer than data.max_length = {max_length}, at data.{key} = {size}:{}\nRaise \
             data.max_length to {longest}, lower data.{key}, or shorten them",
            too_long.len(),
            Dataset::list(&too_long.iter().map(describe).collect::<Vec<_>>())
        )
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
