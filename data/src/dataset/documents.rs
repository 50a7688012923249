//! Streams the documents of images, folders and data files. Only a few are in memory at a time.

use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::image_paths::{Rule, Rules};
use crate::image::{ImageLoader, Source, is_image_file};
use crate::layout::{self, Context, Markers};
use crate::limits::{FOLDER_DEPTH, FOLDER_ENTRIES};
use crate::records::{self, DataFile, Record};
use crate::spill_file::SpillFile;
use crate::value::Value;
use crate::{Document, Processor, ReadOptions, Request, Split};

/// This many documents are checked in parallel.
const CHUNK: usize = 8;

pub struct Documents {
    inputs: Vec<Input>,
    count: usize,
    options: ReadOptions,
    /// What an image file is asked.
    request: Request,
    markers: Markers,
}

enum Input {
    Images(Vec<PathBuf>),
    Data(Vec<DataFile>, ImagePaths),
}

struct ImagePaths {
    rules: Rules,
    rule: Rule,
}

/// A document that has not been checked yet.
enum Unread<'a> {
    Image(&'a Path),
    Record {
        place: String,
        value: Result<Value>,
        is_sheet: bool,
        paths: &'a ImagePaths,
    },
    /// The rest of a data file cannot be read.
    Fault(anyhow::Error),
}

impl Documents {
    /// Lists the folders and counts the records, without opening an image.
    pub fn open(paths: &[PathBuf], options: &ReadOptions, request: Request, processor: &Processor) -> Result<Self> {
        let options = ReadOptions { ignores_answers: true, ..options.clone() };
        let markers = Markers::new(processor.image_marker());
        let mut documents = Self { inputs: Vec::new(), count: 0, options, request, markers };
        for path in paths {
            let name = path.display();
            let metadata = path.metadata().with_context(|| format!("cannot read {name}"))?;
            let images = if metadata.is_dir() {
                images_in(path)?
            } else {
                Vec::from_iter(is_image_file(path).then(|| path.clone()))
            };
            let (input, count) = if images.is_empty() {
                let opened = documents.open_data(path);
                if metadata.is_dir() { opened.with_context(|| format!("{name} has no image or PDF"))? } else { opened? }
            } else {
                ensure!(
                    documents.request.prompt.is_some(),
                    "there is no question to ask about {name}; set data.prompt"
                );
                let count = images.len();
                (Input::Images(images), count)
            };
            ensure!(count > 0, "{name} has no records; write one for each document");
            documents.count += count;
            documents.inputs.push(input);
        }
        Ok(documents)
    }

    fn open_data(&self, path: &Path) -> Result<(Input, usize)> {
        let files = records::open_all(path, Split::Validation, &self.options)?;
        let mut count = 0;
        let mut paths = Vec::new();
        for file in &files {
            for record in file.records().with_context(|| DataFile::unreadable(&file.path))? {
                count += 1;
                let Ok(Record { value, .. }) = record else { break };
                let read = value.and_then(|value| layout::conversation(value, &self.context(file.is_sheet)));
                let images = read.into_iter().flat_map(|conversation| conversation.images);
                paths.extend(images.filter_map(|image| if let Source::Path(path) = image { Some(path) } else { None }));
            }
        }
        paths.sort_unstable();
        paths.dedup();
        let rules = Rules::new(&files[0].folder, self.options.image_root.as_deref())?;
        let rule = rules.choose(&paths).with_context(|| path.display().to_string())?;
        Ok((Input::Data(files, ImagePaths { rules, rule }), count))
    }

    fn context(&self, is_sheet: bool) -> Context<'_> {
        Context { options: &self.options, markers: &self.markers, is_sheet }
    }

    /// Bad documents included.
    pub fn count(&self) -> usize {
        self.count
    }

    /// In the order of the inputs. The error of a bad document names it.
    pub fn read<'a>(&'a self, processor: &'a Processor) -> impl Iterator<Item = Result<Document>> + 'a {
        let mut unread = self.inputs.iter().flat_map(Input::unread);
        let Self { request, options, markers, .. } = self;
        let check = move |unread| match unread {
            Unread::Image(path) => {
                Document::of_images(&path.display().to_string(), &[path.to_owned()], request, processor)
            }
            Unread::Record { place, value, is_sheet, paths } => {
                let context = Context { options, markers, is_sheet };
                value.and_then(|value| paths.document(&place, value, &context, processor)).context(place)
            }
            Unread::Fault(error) => Err(error),
        };
        let chunks =
            iter::from_fn(move || Some(Vec::from_iter(unread.by_ref().take(CHUNK))).filter(|chunk| !chunk.is_empty()));
        chunks.flat_map(move |chunk| chunk.into_par_iter().map(check).collect::<Vec<_>>())
    }
}

impl Input {
    fn unread(&self) -> Box<dyn Iterator<Item = Unread<'_>> + '_> {
        let (files, paths) = match self {
            Self::Images(images) => return Box::new(images.iter().map(|path| Unread::Image(path))),
            Self::Data(files, paths) => (files, paths),
        };
        Box::new(files.iter().flat_map(move |file| {
            let mut records = Some(file.records().unwrap_or_else(|error| Box::new(iter::once(Err(error)))));
            iter::from_fn(move || match records.as_mut()?.next()? {
                Ok(Record { place, value }) => {
                    let place = format!("{}{place}", file.path.display());
                    Some(Unread::Record { place, value, is_sheet: file.is_sheet, paths })
                }
                Err(error) => {
                    records = None;
                    Some(Unread::Fault(error.context(DataFile::unreadable(&file.path))))
                }
            })
        }))
    }
}

impl ImagePaths {
    /// Each document has a spill file of its own, which goes with it.
    fn document(&self, place: &str, record: Value, context: &Context, processor: &Processor) -> Result<Document> {
        let conversation = layout::conversation(record, context)?;
        conversation.mentioned_images.iter().try_for_each(|image| self.rules.refuse_mention(image))?;
        let spill_file = SpillFile::new()?;
        let loader = ImageLoader::new(spill_file.clone(), context.options.allow_remote_images, processor.trims_margins);
        let files = conversation.images.into_iter().map(|source| match source {
            Source::Path(written) => loader.open(Source::Path(self.rule.end_of(&written).into()), &self.rule.folder),
            other => loader.open(other, &self.rule.folder),
        });
        Document::new(place, conversation.messages, &files.collect::<Result<Vec<_>>>()?, &spill_file, processor)
    }
}

/// The images and PDFs in a folder and its subfolders, by their paths. Hidden files, such as macOS's `._a.png`, are not.
fn images_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let entries =
        walk.filter_entry(|entry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let name = folder.display();
    let mut images = Vec::new();
    let mut others = 0;
    for (number, entry) in entries.enumerate() {
        ensure!(
            number < FOLDER_ENTRIES,
            "{name} has more than the limit of {FOLDER_ENTRIES} files; name its subfolders"
        );
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {
                ensure!(
                    entry.depth() <= FOLDER_DEPTH,
                    "{name} has more than the limit of {FOLDER_DEPTH} levels of subfolders"
                );
            }
            Ok(entry) if is_image_file(entry.path()) => images.push(entry.into_path()),
            Ok(_) => others += 1,
            Err(error) if error.loop_ancestor().is_some() => {}
            // Such as a broken link, which is then reported as a bad document.
            Err(error) if error.path().is_some_and(|path| !path.is_dir()) => {
                images.extend(error.path().filter(|path| is_image_file(path)).map(Path::to_owned));
            }
            Err(error) => return Err(error).with_context(|| format!("cannot list {name}")),
        }
    }
    if others > 0 && !images.is_empty() {
        log::info!("{name}: passing over {others} files that are no image or PDF");
    }
    Ok(images)
}
