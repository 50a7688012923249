//! A document with its answer, as the output has it. The rows wait in a temporary file for the sheet and the report.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vlft_data::{Document, ImageFile};
use vlft_weights::files;

use super::journal::Answer;
use crate::config::DataSettings;
use crate::report::Card;
use crate::scoring::{Calibration, Confidence};

/// What a URL's path cannot have as it is.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// What was asked.
#[derive(Serialize, Deserialize)]
pub(super) struct Subject {
    place: String,
    /// As training finds them from the output.
    pub(super) images: Vec<String>,
    /// The question, unless it is `data.prompt`.
    pub(super) prompt: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) subject: Subject,
    pub(super) answer: Answer,
}

impl Row {
    /// A line of JSONL.
    pub(super) fn line(&self, calibration: &Calibration) -> Result<String> {
        let Self { subject: Subject { images, prompt, .. }, answer: Answer { text, cut_off, likelihood } } = self;
        let confidence = calibration.confidence(likelihood);
        let mut line = if let [image] = &images[..] { json!({"image_path": image}) } else { json!({"images": images}) };
        line["text"] = json!(text);
        line["confidence"] = Confidence::rounded(confidence.answer).into();
        line["field_confidence"] = confidence.by_name(likelihood).into();
        line["cut_off"] = json!(cut_off);
        if let Some(prompt) = prompt {
            line["prompt"] = prompt.clone();
        }
        Ok(serde_json::to_string(&line)? + "\n")
    }

    /// The URL of the first image, from the output's folder.
    pub(super) fn link(&self) -> Option<String> {
        self.subject.images.first().map(|path| utf8_percent_encode(path, RESERVED).to_string())
    }
}

/// Writes down a document's images and question so that the output is training data.
pub(super) struct Namer {
    /// The output's, without links.
    folder: PathBuf,
    /// Where images go that were embedded in a data file, or fetched.
    saved: PathBuf,
    /// With `data.image_root`, a relative path would not start at the output.
    is_absolute: bool,
    data_prompt: Option<String>,
}

fn without_links(folder: &Path) -> Result<PathBuf> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    folder.canonicalize().with_context(|| format!("cannot read {}", folder.display()))
}

impl Namer {
    pub(super) fn new(out: &Path, settings: &DataSettings, was_trained_with_root: bool) -> Result<Self> {
        Ok(Self {
            folder: without_links(out.parent().unwrap_or(out))?,
            saved: out.with_extension("images"),
            is_absolute: settings.image_root.is_some() || was_trained_with_root,
            data_prompt: settings.prompt.clone(),
        })
    }

    pub(super) fn subject(&self, document: &Document) -> Result<Subject> {
        Ok(Subject {
            place: document.example.place.clone(),
            images: document.files.iter().map(|image| self.path_of(image)).collect::<Result<_>>()?,
            prompt: document.prompt_beyond(self.data_prompt.as_deref())?,
        })
    }

    fn path_of(&self, image: &ImageFile) -> Result<String> {
        let mut path = image.path.to_path_buf();
        if let Some(bytes) = image.embedded_bytes()? {
            let extension = infer::get(&bytes).map_or("", |kind| kind.extension());
            path = self.saved.join(&blake3::Hash::from(image.digest).to_hex()[..16]).with_extension(extension);
            files::create_folder(&self.saved)?;
            if !path.exists() {
                files::write(&path, &bytes)?;
            }
        }
        let absolute = without_links(path.parent().unwrap_or(&path))?.join(path.file_name().unwrap_or_default());
        // A relative path survives a move of both files, unless they share only the root.
        let shares_folder = absolute.components().nth(1) == self.folder.components().nth(1);
        let relative = pathdiff::diff_paths(&absolute, &self.folder).filter(|_| shares_folder && !self.is_absolute);
        let path = relative.unwrap_or(absolute);
        let text = path.to_str().context("its name is not UTF-8; rename it")?;
        // As `data:1.png` or `[1]/[2]` would be read as a URL or a list.
        let is_ambiguous = matches!(path.components().next(), Some(Component::Normal(_)))
            && (text.contains(':') || text.starts_with(['[', ' ', '"']));
        Ok(if is_ambiguous { format!("./{text}") } else { text.to_owned() })
    }
}

pub(super) struct Rows<'a> {
    pub(super) calibration: &'a Calibration,
    file: File,
    /// Where each row ends in the file, with its confidence.
    ends: Vec<(u64, f32)>,
    /// Of every field, and of every answer that has none.
    pub(super) confidences: Vec<f64>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(calibration: &'a Calibration) -> Result<Self> {
        let file = tempfile::tempfile().context("cannot make a temporary file; point TMPDIR at a folder with room")?;
        Ok(Self { calibration, file, ends: Vec::new(), confidences: Vec::new() })
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    fn start(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |previous| self.ends[previous].0)
    }

    pub(super) fn push(&mut self, row: &Row) -> Result<()> {
        let bytes = serde_json::to_vec(row)?;
        let start = self.start(self.len());
        self.file
            .write_all_at(&bytes, start)
            .context("cannot write a temporary file; point TMPDIR at a folder with room")?;
        let Confidence { answer, fields } = self.calibration.confidence(&row.answer.likelihood);
        self.ends.push((start + bytes.len() as u64, answer as f32));
        self.confidences.extend(if fields.is_empty() { vec![answer] } else { fields });
        Ok(())
    }

    fn get(&self, index: usize) -> Result<Row> {
        let mut bytes = vec![0; (self.ends[index].0 - self.start(index)) as usize];
        self.file.read_exact_at(&mut bytes, self.start(index))?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Result<Row>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// The least confident come first.
    pub(super) fn cards(&self, namer: &Namer) -> impl ExactSizeIterator<Item = Result<Card>> {
        let mut order = Vec::from_iter(0..self.len());
        order.sort_by(|&a, &b| self.ends[a].1.total_cmp(&self.ends[b].1));
        order.into_iter().map(|index| {
            let row = self.get(index)?;
            let Row { subject: Subject { place, images, .. }, answer: Answer { text, likelihood, .. } } = &row;
            let files = images.iter().map(|path| namer.folder.join(path)).collect();
            // A report is meant to be shared, so it has no absolute path.
            let link = row.link().filter(|link| !link.starts_with('/'));
            let confidence = self.calibration.confidence(likelihood);
            Ok(Card::of_answer(images.first().unwrap_or(place), link, files, text, likelihood, &confidence))
        })
    }
}
