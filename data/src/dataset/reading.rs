//! Reads and checks a whole data set before any weight is loaded.
//!
//! Most files are read once. One that turns out to have a split column, or images elsewhere than their paths say, is
//! surveyed as a whole, and read again.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::findings::{CheckedRecord, Findings};
use super::image_paths::{Rule, Rules};
use super::{Dataset, Description, Faults};
use crate::conversation::Conversation;
use crate::image::{ImageLoader, Source, locate};
use crate::layout::{Context, Markers};
use crate::limits::{Fatal, LEADING_FAULTS, MIB};
use crate::records::{self, DataFile, Record, SplitColumn};
use crate::spill_file::SpillFile;
use crate::value::{Value, excerpt};
use crate::{Example, ImageFile, Processor, ReadOptions, Split, layout};

/// Records are read in chunks of at most this size, and each chunk is checked in parallel.
const CHUNK_RECORDS: usize = 256;
const CHUNK_BYTES: usize = 32 * MIB;

/// What all files of a data set are read with.
struct Tools<'a> {
    options: &'a ReadOptions,
    /// Without one, the examples get no tokens.
    processor: Option<&'a Processor>,
    markers: Markers,
    spill_file: Arc<SpillFile>,
    loader: ImageLoader,
}

/// Reads one data file, or a folder's shards.
struct Reader<'a> {
    tools: &'a Tools<'a>,
    rules: Rules,
    /// Each is `None` until a survey has settled it.
    rule: Option<Rule>,
    split_column: Option<SplitColumn>,
}

/// The error that ends a reading which needs a survey first.
#[derive(Debug)]
enum NeedsSurvey {
    SplitColumn(String),
    ImagePaths,
}

impl fmt::Display for NeedsSurvey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the file must be read again")
    }
}

impl Dataset {
    /// Returns the good records of a file or a folder, and the faults of the bad ones.
    pub fn read(path: &Path, split: Split, options: &ReadOptions, processor: &Processor) -> Result<(Self, Faults)> {
        Self::read_all(&[path], split, options, processor)
    }

    /// [`Dataset::read`] for several files or folders, one after the other. Each may have a layout of its own.
    pub fn read_all(
        paths: &[impl AsRef<Path>],
        split: Split,
        options: &ReadOptions,
        processor: &Processor,
    ) -> Result<(Self, Faults)> {
        Self::read_with(paths, split, options, Some(processor))
    }

    pub(super) fn read_with(
        paths: &[impl AsRef<Path>],
        split: Split,
        options: &ReadOptions,
        processor: Option<&Processor>,
    ) -> Result<(Self, Faults)> {
        let spill_file = SpillFile::new()?;
        // Without a model, the crops tell whether trimming is worth turning on.
        let trims_margins = processor.is_none_or(|processor| processor.trims_margins);
        let loader = ImageLoader::new(spill_file.clone(), options.allow_remote_images, trims_margins);
        let markers = Markers::new(processor.and_then(Processor::image_marker));
        let tools = Tools { options, processor, markers, spill_file, loader };
        let mut dataset = Self::default();
        let mut faults = Faults::default();
        let mut seen = HashSet::new();
        let mut with_inferred_fields = None;
        for path in paths.iter().map(AsRef::as_ref) {
            let is_new = seen.insert(path.canonicalize().unwrap_or(path.to_owned()));
            ensure!(is_new, "{} is listed twice; keep one", path.display());
            let mut findings = tools.read(path, split, &mut dataset.description)?;
            with_inferred_fields = with_inferred_fields.or(findings.are_fields_inferred().then_some(path));
            dataset.examples.append(&mut findings.examples);
            faults.append(findings.faults);
        }
        drop(tools);
        if !options.keeps_broken_json {
            dataset.remove_broken_json(&mut faults)?;
        }
        dataset.description.fields = dataset.survey_keys()?;
        if let Some(path) = with_inferred_fields {
            log::info!(
                "{} has no answer column, so its other columns are the answer's fields: {}; to choose them, list them \
                 in data.answer_column",
                path.display(),
                excerpt(dataset.description.fields.join(", "))
            );
        }
        dataset.warn_of_contradictions()?;
        Ok((dataset, faults))
    }
}

impl Tools<'_> {
    fn read(&self, path: &Path, split: Split, description: &mut Description) -> Result<Findings> {
        let files = records::open_all(path, split, self.options)?;
        let rules = Rules::new(&files[0].folder, self.options.image_root.as_deref())?;
        let mut reader = Reader { tools: self, rules, rule: None, split_column: None };
        let name = path.display();
        let mut findings = loop {
            let mut findings = Findings::default();
            let Err(error) = files.iter().try_for_each(|file| reader.add_file(file, &mut findings)) else {
                break findings;
            };
            match error.downcast() {
                Ok(NeedsSurvey::SplitColumn(column)) => {
                    reader.split_column = Some(SplitColumn::survey(column, &files, path, split)?);
                    // The rule was chosen for all records, and only some of them count now.
                    reader.rule = None;
                }
                Ok(NeedsSurvey::ImagePaths) => {
                    reader.rule = Some(reader.choose_rule(&files).with_context(|| name.to_string())?);
                }
                Err(error) if findings.faults.count() == 0 => return Err(error),
                Err(error) => bail!("{error:#}\nBefore that:{}", Dataset::list(&findings.faults.lines())),
            }
        };
        ensure!(
            findings.examples.len() + findings.faults.count() > 0,
            "{name} has no records; write one for each example"
        );
        findings.refuse_stray_fields();
        let rule = reader.rule().describe();
        if rule != reader.rules.as_written().describe() {
            log::info!("{name}: its image paths {rule}");
        }
        findings.warn(path);
        // A folder of label files is its own layout.
        let layout = match files[0].path == files[0].folder {
            true => files[0].format.to_owned(),
            false => format!("{}, with {}", files[0].format, findings.layouts.join(" or ")),
        };
        description.add(layout, findings.has_image_files.then_some(rule));
        Ok(findings)
    }
}

impl Reader<'_> {
    fn rule(&self) -> &Rule {
        self.rule.as_ref().unwrap_or(self.rules.as_written())
    }

    fn context(&self, file: &DataFile) -> Context<'_> {
        Context { options: self.tools.options, markers: &self.tools.markers, is_sheet: file.is_sheet }
    }

    /// Whether the record belongs to the split that is being read.
    fn keeps(&self, record: &mut Value) -> Result<bool> {
        match &self.split_column {
            Some(column) => column.keeps(record),
            None if layout::predictions::has_field_types(record) => Ok(true),
            None => match SplitColumn::name_in(record, self.tools.options) {
                Some(name) => Err(anyhow!(NeedsSurvey::SplitColumn(name))),
                None => Ok(true),
            },
        }
    }

    fn choose_rule(&self, files: &[DataFile]) -> Result<Rule> {
        let mut paths = Vec::new();
        for file in files {
            let context = self.context(file);
            for mut record in file.values()? {
                if self.keeps(&mut record).unwrap_or(self.split_column.is_none()) {
                    let images = layout::conversation(record, &context).into_iter().flat_map(|record| record.images);
                    paths.extend(
                        images.filter_map(|image| if let Source::Path(path) = image { Some(path) } else { None }),
                    );
                }
            }
        }
        paths.sort_unstable();
        paths.dedup();
        self.rules.choose(&paths)
    }

    fn add_file(&self, file: &DataFile, findings: &mut Findings) -> Result<()> {
        let unreadable = || DataFile::unreadable(&file.path);
        let mut chunk = Vec::new();
        let mut chunk_bytes = 0;
        for record in file.records().with_context(unreadable)? {
            let record = match record {
                Ok(record) => record,
                Err(error) => return self.add_chunk(file, chunk, findings).and(Err(error.context(unreadable()))),
            };
            chunk_bytes += record.value.as_ref().map_or(0, Value::memory_bytes);
            chunk.push(record);
            if chunk.len() == CHUNK_RECORDS || chunk_bytes >= CHUNK_BYTES {
                self.add_chunk(file, std::mem::take(&mut chunk), findings)?;
                chunk_bytes = 0;
            }
        }
        self.add_chunk(file, chunk, findings)
    }

    fn add_chunk(&self, file: &DataFile, chunk: Vec<Record>, findings: &mut Findings) -> Result<()> {
        let context = self.context(file);
        let name = file.path.display().to_string();
        let outcomes = chunk.into_par_iter().map(|Record { place, value }| {
            let place = [name.as_str(), &place].concat();
            match value.and_then(|value| self.check(&place, value, &context)) {
                Err(error) if error.is::<Fatal>() || error.is::<NeedsSurvey>() => Err(error.context(place)),
                outcome => Ok((place, outcome)),
            }
        });
        for (place, outcome) in outcomes.collect::<Result<Vec<_>>>()? {
            match outcome {
                Ok(Some(record)) => findings.add(record),
                Ok(None) => {}
                Err(error) => findings.faults.add(place, format!("{error:#}")),
            }
        }
        let is_hopeless = findings.examples.is_empty() && findings.faults.count() >= LEADING_FAULTS;
        ensure!(!is_hopeless, "{name}: none of the first {LEADING_FAULTS} records can be used");
        Ok(())
    }

    /// `None` for a record of another split.
    fn check(&self, place: &str, mut record: Value, context: &Context) -> Result<Option<CheckedRecord>> {
        if !self.keeps(&mut record)? {
            return Ok(None);
        }
        let Tools { processor, spill_file, .. } = self.tools;
        let Conversation {
            messages,
            images,
            layout,
            has_inferred_fields,
            mentioned_images,
            stray_marker,
            may_lack_image,
            is_cut_off,
            ignored_keys,
        } = layout::conversation(record, context)?;
        mentioned_images.iter().try_for_each(|image| self.rules.refuse_mention(image))?;
        let has_image_file = images.iter().any(|image| matches!(image, Source::Path(_)));
        let files = images.into_iter().map(|source| self.open(source)).collect::<Result<Vec<_>>>()?;
        let kept_as_text = stray_marker.or_else(|| processor.as_ref()?.token_kept_as_text(&messages));
        let example = match processor {
            Some(processor) => processor.example(place, messages, &files, spill_file)?,
            None => Example::new(place, messages, &files, spill_file, |_| Ok(Vec::new()))?,
        };
        // The image processor may refuse an image's shape.
        processor.map(|processor| processor.sequences(&example)).transpose()?;
        Ok(Some(CheckedRecord {
            example,
            layout,
            has_inferred_fields,
            has_image_file,
            ignored_keys,
            may_lack_image,
            is_cut_off,
            kept_as_text,
        }))
    }

    fn open(&self, source: Source) -> Result<Vec<ImageFile>> {
        let rule = self.rule();
        let Source::Path(written) = source else { return self.tools.loader.open(source, &rule.folder) };
        ensure!(self.rule.is_some() || !self.rules.is_under_root_too(&written), NeedsSurvey::ImagePaths);
        let end = rule.end_of(&written);
        self.tools.loader.open(Source::Path(end.to_owned()), &rule.folder).map_err(|error| {
            let path = locate(&rule.folder, end);
            let Err(cause) = path.metadata() else { return error };
            let remedy = match self.rules.finder_of(&written) {
                Some(_) if self.rule.is_none() => return anyhow!(NeedsSurvey::ImagePaths),
                Some(folder) => format!("it is found from {folder}, but one rule must fit the whole file"),
                None => "correct the path, or set data.image_root".into(),
            };
            anyhow!("cannot read {} (paths {}): {cause}; {remedy}", path.display(), rule.describe())
        })
    }
}
