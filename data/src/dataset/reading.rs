//! Reads and checks a whole data set before any weight is loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;

use super::{Dataset, Faults};
use crate::conversation::{Conversation, Message, Role};
use crate::image::ImageLoader;
use crate::limits::{Fatal, LEADING_FAULTS, MIB};
use crate::records::{self, Record, Records};
use crate::spill_file::SpillFile;
use crate::value::{Value, excerpt};
use crate::{Example, ImageFile, Processor, ReadOptions, Split, layout};

/// Records are read in chunks of at most this size, and each chunk is checked in parallel.
const CHUNK_RECORDS: usize = 256;
const CHUNK_BYTES: usize = 32 * MIB;

struct Reader<'a> {
    options: &'a ReadOptions,
    processor: &'a Processor,
    spill_file: Arc<SpillFile>,
    loader: ImageLoader,
    dataset: Dataset,
    faults: Faults,
    ignored_keys: BTreeSet<String>,
    /// The places of the records whose image seems to be missing.
    imageless: Vec<String>,
}

struct CheckedRecord {
    example: Example,
    ignored_keys: Vec<String>,
    may_lack_image: bool,
}

impl Dataset {
    /// Returns the good records of a file or a folder, and the faults of the bad ones.
    pub fn read(path: &Path, split: Split, options: &ReadOptions, processor: &Processor) -> Result<(Self, Faults)> {
        let spill_file = SpillFile::new()?;
        let mut reader = Reader {
            options,
            processor,
            loader: ImageLoader::new(spill_file.clone(), options.allow_remote_images),
            spill_file,
            dataset: Self::default(),
            faults: Faults::default(),
            ignored_keys: BTreeSet::new(),
            imageless: Vec::new(),
        };
        for file in records::data_files(path, split)? {
            let records =
                if path.is_dir() { records::read_split(&file, split, options) } else { records::read(&file, options) };
            reader.add_file(&file, records).map_err(|error| match reader.faults.count() {
                0 => error,
                _ => anyhow!("{error:#}\nBefore that:{}", Self::list(&reader.faults.lines())),
            })?;
        }
        let Reader { mut dataset, mut faults, ignored_keys, imageless, .. } = reader;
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

    /// One example that asks `prompt` about `images`, as training asks `data.prompt`. Its answer is a placeholder,
    /// which lets the length check, the memory plan and generation treat a question like any held-out example.
    pub fn of_question(system: Option<&str>, prompt: &str, images: &[PathBuf], processor: &Processor) -> Result<Self> {
        let files = images.iter().map(|path| ImageFile::pages(path)).collect::<Result<Vec<_>>>()?;
        let mut messages = layout::question(system, prompt, files.len());
        messages.push(Message::of_text(Role::Assistant, "?"));
        let place = "the question";
        let example = processor.example(place, messages, &files, &SpillFile::new()?).context(place)?;
        Ok(Self { examples: vec![Arc::new(example)] })
    }
}

impl Reader<'_> {
    fn add_file(&mut self, file: &Path, records: Result<Records>) -> Result<()> {
        let unreadable = || format!("cannot read the data file {}", file.display());
        let mut chunk = Vec::new();
        let mut chunk_bytes = 0;
        for record in records.with_context(unreadable)? {
            let record = match record {
                Ok(record) => record,
                Err(error) => return self.add_chunk(file, chunk).and(Err(error.context(unreadable()))),
            };
            chunk_bytes += record.value.as_ref().map_or(0, Value::memory_bytes);
            chunk.push(record);
            if chunk.len() == CHUNK_RECORDS || chunk_bytes >= CHUNK_BYTES {
                self.add_chunk(file, std::mem::take(&mut chunk))?;
                chunk_bytes = 0;
            }
        }
        self.add_chunk(file, chunk)
    }

    fn add_chunk(&mut self, file: &Path, chunk: Vec<Record>) -> Result<()> {
        let outcomes = chunk.into_par_iter().map(|Record { place, value }| {
            let place = format!("{}{place}", file.display());
            match value.and_then(|value| self.check(&place, value, file.parent().unwrap_or(file))) {
                Err(error) if error.is::<Fatal>() => Err(error.context(place)),
                outcome => Ok((place, outcome)),
            }
        });
        for (place, outcome) in outcomes.collect::<Result<Vec<_>>>()? {
            match outcome {
                Ok(CheckedRecord { example, ignored_keys, may_lack_image }) => {
                    self.dataset.examples.push(Arc::new(example));
                    self.ignored_keys.extend(ignored_keys);
                    self.imageless.extend(may_lack_image.then_some(place));
                }
                Err(error) => self.faults.add(place, format!("{error:#}")),
            }
        }
        let is_hopeless = self.dataset.is_empty() && self.faults.count() >= LEADING_FAULTS;
        ensure!(!is_hopeless, "{}: none of the first {LEADING_FAULTS} records can be used", file.display());
        Ok(())
    }

    /// Image paths are relative to `folder`.
    fn check(&self, place: &str, record: Value, folder: &Path) -> Result<CheckedRecord> {
        let Conversation { messages, images, may_lack_image, ignored_keys } =
            layout::conversation(record, self.options)?;
        let files = images.into_iter().map(|source| self.loader.open(source, folder)).collect::<Result<Vec<_>>>()?;
        let example = self.processor.example(place, messages, &files, &self.spill_file)?;
        // The image processor may refuse an image's shape.
        self.processor.sequences(&example)?;
        Ok(CheckedRecord { example, ignored_keys, may_lack_image })
    }
}
