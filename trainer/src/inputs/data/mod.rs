//! A run's examples, at image sizes at which they fit.

mod fit;
mod held_out;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_data::{Dataset, Document, Example, Faults, ImageBudget, Processor, ReadOptions, Request, Split};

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
    /// The place of a record in the training file that seems to have coordinates. It decides for all, as the others may
    /// write theirs in a way that is not recognized.
    pub(crate) with_coordinates: Option<String>,
    freedom: SizeFreedom,
    /// Why images were last made smaller, such as "the run fits in memory".
    lowered_for: Option<String>,
}

/// What neither the config nor an earlier run has settled about the image sizes.
struct SizeFreedom {
    /// An example that is too long may get smaller images.
    may_shrink: bool,
    chooses_size: bool,
    chooses_max_tokens: bool,
}

/// An example's counts, summed over its sequences.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Size {
    pub(crate) tokens: usize,
    pub(crate) supervised_tokens: usize,
    pub(crate) images: usize,
    pub(crate) image_tokens: usize,
    #[serde(skip)]
    pub(crate) longest_sequence: usize,
}

/// The files' names, for a message.
fn listed(paths: &[PathBuf]) -> String {
    Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ")
}

fn place_of_coordinates(dataset: &Dataset) -> Option<&str> {
    dataset.examples.iter().find(|example| example.may_have_coordinates()).map(|example| example.place.as_str())
}

fn warn_of_coordinates(key: &str, place: &str) {
    log::warn!("{key} is off, as {place} seems to have coordinates, which a moved image would not match");
}

impl Data {
    /// Reads and splits a run's data. Records the chat template, and what earlier adapters have seen, in `history`.
    /// Turns off the `settings` that would move images under coordinates.
    pub(crate) fn for_training(base: &Base, settings: &mut Settings, history: &mut History) -> Result<Self> {
        let processor = base.model.processor(&history.template(settings, base.folder())?)?;
        history.chat_template = Some(processor.chat_template().to_owned());
        let options =
            ReadOptions { keeps_broken_json: history.split == SplitMethod::ByLine, ..settings.data.read_options() };
        let train = settings.data.train.all();
        let mut data = Self::read(processor, &settings.data, &options, train, settings.data.validation_files())?;
        data.hold_out(settings, history)?;
        if let Some(place) = place_of_coordinates(&data.train)
            && std::mem::take(&mut settings.data.augment) > 0
        {
            warn_of_coordinates("data.augment", place);
        }
        if let Some(place) = &data.with_coordinates
            && settings.generate.views.take().is_some_and(|views| views > 1)
        {
            warn_of_coordinates("generate.views", place);
        }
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
        let has_data = settings.data.has_train() || settings.data.validation.is_some();
        ensure!(has_data, "an adapter does not have its data; name a file with --data, or give the run's config");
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
        request: &Request,
        images: &[PathBuf],
    ) -> Result<Self> {
        let mut data = Self::empty(processor, settings)?;
        let Document { example, .. } = Document::of_images("the question", images, request, &data.processor)?;
        data.validation = Dataset::from_iter([Arc::new(example)]);
        let too_long = data.fit(settings.max_length)?;
        ensure!(
            too_long.is_empty(),
            "the model cannot be asked this:{}",
            data.list_too_long(&too_long, settings.max_length)
        );
        Ok(data)
    }

    /// Whether an example that is too long may get smaller images.
    pub(crate) fn may_shrink(&self) -> bool {
        self.freedom.may_shrink
    }

    /// No examples, for questions that come one by one.
    pub(crate) fn empty(mut processor: Processor, settings: &DataSettings) -> Result<Self> {
        let family_key = processor.size_limit().key;
        let mut is_size_fixed = false;
        for (key, value) in settings.image_sizes() {
            let Some(size) = value else { continue };
            let remedy = format!("remove it, and set data.{family_key} instead");
            ensure!(key == family_key, "data.{key} does not apply to this model; {remedy}");
            processor.image_size = size;
            is_size_fixed = true;
        }
        processor.trims_margins = settings.trim_margins == Some(true);
        let DataSettings { max_image_tokens, recorded_image_sizes, .. } = settings;
        let own_sizes = recorded_image_sizes.clone().unwrap_or_default();
        processor.image_budget = ImageBudget { max_tokens: *max_image_tokens, own_sizes };
        let freedom = SizeFreedom {
            may_shrink: recorded_image_sizes.is_none() && (!is_size_fixed || max_image_tokens.is_some()),
            chooses_size: !is_size_fixed,
            chooses_max_tokens: max_image_tokens.is_none(),
        };
        let [file, train, validation] = <[Dataset; 3]>::default();
        Ok(Self { processor, file, train, validation, skipped: 0, with_coordinates: None, freedom, lowered_for: None })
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
        data.with_coordinates = place_of_coordinates(&data.train).map(str::to_owned);
        if let Some(place) = data.with_coordinates.as_ref().filter(|_| data.processor.trims_margins) {
            warn_of_coordinates("data.trim_margins", place);
            data.processor.trims_margins = false;
        }
        let total = data.skipped + data.examples().count();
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
        let other_remedies = match self.processor.image_budget.max_tokens {
            _ if too_long.iter().all(|(_, size)| size.images == 0) => String::new(),
            _ if self.freedom.may_shrink => "; the images are already as small as the model takes them".into(),
            Some(tokens) => format!(", or lower data.max_image_tokens from {tokens}"),
            None => {
                format!(", or lower data.{key} from {size}, or set data.max_image_tokens to shrink only long examples")
            }
        };
        format!("{lines}\nRaise data.max_length to {longest}{other_remedies}")
    }

    pub(crate) fn size(&self, example: &Example) -> Result<Size> {
        self.size_at(example, self.processor.image_size_of(example)?)
    }

    fn size_at(&self, example: &Example, image_size: u32) -> Result<Size> {
        let sequences = self.processor.sequences_at(example, image_size)?;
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

    /// The tokens of the training answer with the longest text.
    pub(crate) fn longest_answer(&self) -> Result<usize> {
        let lengths = self.train.examples.iter().map(|example| Ok((example.answer()?.len(), example)));
        let longest = lengths.collect::<Result<Vec<_>>>()?.into_iter().max_by_key(|(bytes, _)| *bytes);
        longest.map_or(Ok(0), |(_, example)| Ok(self.processor.question(example)?.answer.len()))
    }

    fn examples(&self) -> impl Iterator<Item = &Arc<Example>> {
        self.train.examples.iter().chain(&self.validation.examples)
    }

    /// Warns of boxes that do not suit the model at the image size that has been settled.
    pub(crate) fn warn_of_boxes(&self) -> Result<()> {
        Dataset::from_iter(self.examples().cloned()).warn_of_boxes(&self.processor)
    }

    /// Shrinks the images of the examples that are too long, if that is allowed. Returns those that still are.
    fn fit(&mut self, max_length: usize) -> Result<Vec<(Arc<Example>, Size)>> {
        let mut fits = self.fit_each(max_length)?;
        let too_long = fits.extract_if(.., |fit| fit.counts.longest_sequence > max_length);
        let too_long = too_long.map(|fit| (fit.example, fit.counts)).collect();
        self.adopt(fits, max_length, |place| format!("{place} fits data.max_length = {max_length}"))?;
        Ok(too_long)
    }
}
