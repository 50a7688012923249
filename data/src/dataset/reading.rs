//! Reads and checks a whole data set before any weight is loaded.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;

use crate::conversation::make_places;
use crate::image::ImageLoader;
use crate::limits::{Fatal, LEADING_FAULTS, MIB};
use crate::records::{self, Record, Records};
use crate::spill_file::SpillFile;
use crate::texts::Texts;
use crate::tokenized::TokenizedExample;
use crate::value::{Value, excerpt};
use crate::{Dataset, Example, Faults, Processor, Request, Split, layout};

/// What is read, and then checked in parallel, at a time.
const CHUNK_RECORDS: usize = 256;
const CHUNK_BYTES: usize = 32 * MIB;

/// How records are read: mostly the config's `data` keys.
#[derive(Clone, Default)]
pub struct ReadOptions {
    pub prompt: Option<String>,
    pub image_column: Option<String>,
    pub prompt_column: Option<String>,
    pub answer_column: Option<String>,
    pub messages_column: Option<String>,
    pub encoding: Option<String>,
    pub allow_remote_images: bool,
    /// What an adapter was trained with, for a record of an answer that lacks it.
    pub recorded: Request,
    /// Keeps an answer that should be JSON and is not, as runs of format version 1 did.
    pub keeps_broken_json: bool,
}

/// What the records so far have given.
#[derive(Default)]
struct Tally {
    dataset: Dataset,
    faults: Faults,
    ignored_keys: BTreeSet<String>,
    /// The places of records that may lack their image.
    imageless: Vec<String>,
}

struct Checked {
    example: Example,
    ignored_keys: Vec<String>,
    may_lack_image: bool,
}

struct Reader<'a> {
    options: &'a ReadOptions,
    processor: &'a Processor,
    spill_file: Arc<SpillFile>,
    loader: ImageLoader,
}

impl Dataset {
    /// The good records of a file or a folder, and all the bad ones.
    pub fn read(path: &Path, split: Split, options: &ReadOptions, processor: &Processor) -> Result<(Self, Faults)> {
        let spill_file = SpillFile::new()?;
        let loader = ImageLoader::new(spill_file.clone(), options.allow_remote_images);
        let reader = Reader { options, processor, spill_file, loader };
        let mut tally = Tally::default();
        for file in records::data_files(path, split)? {
            reader.read(&file, path.is_dir().then_some(split), &mut tally).map_err(|error| {
                match tally.faults.count() {
                    0 => error,
                    _ => anyhow!("{error:#}\nBefore that:{}", Self::list(&tally.faults.lines())),
                }
            })?;
        }
        let Tally { mut dataset, mut faults, ignored_keys, imageless } = tally;
        let path = path.display();
        ensure!(dataset.len() + faults.count() > 0, "{path} has no records; write one for each example");
        if !ignored_keys.is_empty() {
            let keys = excerpt(format_args!("{:?}", Vec::from_iter(ignored_keys)));
            log::warn!("{path}: the model sees nothing of the keys {keys}; name any that it needs in data.*_column");
        }
        if let Some(first) = imageless.first() {
            log::warn!("{} records, from {first} on, name no image, and are trained as text alone", imageless.len());
        }
        if !options.keeps_broken_json {
            dataset.remove_broken_json(&mut faults)?;
        }
        dataset.warn_of_rare_keys()?;
        dataset.warn_of_contradictions()?;
        Ok((dataset, faults))
    }
}

impl Reader<'_> {
    /// With the `split` that is meant, where the file was found in a folder.
    fn read(&self, file: &Path, split: Option<Split>, tally: &mut Tally) -> Result<()> {
        let unreadable = || format!("cannot read the data file {}", file.display());
        let records = match split {
            Some(split) => records::read_split(file, split, self.options),
            None => records::read(file, self.options),
        };
        let mut records = records.with_context(unreadable)?;
        let folder = file.parent().unwrap_or(file);
        loop {
            let (chunk, end) = next_chunk(&mut records);
            let outcomes = chunk.into_par_iter().map(|Record { place, value }| {
                let place = format!("{}{place}", file.display());
                match value.and_then(|value| self.check(&place, value, folder)) {
                    Err(error) if error.is::<Fatal>() => Err(error.context(place)),
                    outcome => Ok((place, outcome)),
                }
            });
            outcomes.collect::<Result<Vec<_>>>()?.into_iter().for_each(|(place, outcome)| tally.add(place, outcome));
            ensure!(
                !tally.dataset.is_empty() || tally.faults.count() < LEADING_FAULTS,
                "{}: none of the first {LEADING_FAULTS} records can be used",
                file.display()
            );
            if let Some(end) = end {
                return end.with_context(unreadable);
            }
        }
    }

    fn check(&self, place: &str, record: Value, folder: &Path) -> Result<Checked> {
        let mut conversation = layout::conversation(record, self.options)?;
        let sources = std::mem::take(&mut conversation.images).into_iter();
        let files = sources.map(|source| self.loader.open(source, folder)).collect::<Result<Vec<_>>>()?;
        let texts = Texts::spill(&conversation.messages, &self.spill_file)?;
        make_places(&mut conversation.messages, &Vec::from_iter(files.iter().map(Vec::len)))?;
        let tokenized_sequences =
            TokenizedExample::spill(&self.processor.tokenize(conversation.messages)?, &self.spill_file)?;
        let example = Example { place: place.to_owned(), images: files.concat(), tokenized_sequences, texts };
        self.processor.sequences(&example)?;
        let ignored_keys = conversation.ignored_keys;
        let may_lack_image = conversation.may_lack_image;
        Ok(Checked { example, ignored_keys, may_lack_image })
    }
}

/// With how the file ended, if it has.
fn next_chunk(records: &mut Records) -> (Vec<Record>, Option<Result<()>>) {
    let mut chunk = Vec::new();
    let mut bytes = 0;
    while chunk.len() < CHUNK_RECORDS && bytes < CHUNK_BYTES {
        match records.next() {
            Some(Ok(record)) => {
                bytes += record.value.as_ref().map_or(0, Value::bytes);
                chunk.push(record);
            }
            end => return (chunk, Some(end.transpose().map(drop))),
        }
    }
    (chunk, None)
}

impl Tally {
    fn add(&mut self, place: String, outcome: Result<Checked>) {
        match outcome.map_err(|error| format!("{error:#}")) {
            Ok(Checked { example, ignored_keys, may_lack_image }) => {
                self.dataset.examples.push(Arc::new(example));
                self.ignored_keys.extend(ignored_keys);
                self.imageless.extend(may_lack_image.then_some(place));
            }
            Err(cause) => self.faults.add(place, cause),
        }
    }
}
