//! A checked image, whose pixels are decoded again whenever they are needed.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use image::{RgbImage, imageops};

use super::document::{Document, Format, SIGNATURE_BYTES};
use super::margins::{Crop, printed_area};
use super::source::has_image_extension;
use crate::limits::{IMAGE_BYTES, MIB};
use crate::spill_file::{SpillFile, Spilled};

/// An image, or a page of a document, that has been decoded once, to check it.
#[derive(Clone)]
pub struct ImageFile {
    /// For an embedded or remote image, this is only a name for messages.
    pub path: Arc<Path>,
    /// Width and height, once it is upright.
    pub size: [u32; 2],
    /// The hash of the file's bytes and, after the first page, of the page's index.
    pub digest: [u8; 32],
    pub origin: Origin,
    /// What the model sees, if that is not the whole page.
    pub crop: Option<Crop>,
}

/// Where an image's bytes are. By default it is the first page of the file at its path.
#[derive(Clone, Default)]
pub struct Origin {
    page: usize,
    spilled: Option<Spilled>,
}

impl ImageFile {
    /// A file's images: a PDF or a TIFF has one for each page.
    pub fn pages(path: &Path) -> Result<Vec<Self>> {
        Self::check(path, read(path)?, None)
    }

    pub(crate) fn spill(name: &str, bytes: Vec<u8>, spill_file: &Arc<SpillFile>) -> Result<Vec<Self>> {
        let spilled = spill_file.put(&bytes)?;
        Self::check(name.as_ref(), bytes, Some(spilled))
    }

    fn check(path: &Path, bytes: Vec<u8>, spilled: Option<Spilled>) -> Result<Vec<Self>> {
        let hash = blake3::hash(&bytes);
        let shared_path = Arc::<Path>::from(path);
        let sizes = Document::check(bytes).with_context(|| undecodable(path))?;
        let page = |(page, size)| {
            let origin = Origin { page, spilled: spilled.clone() };
            Self { path: shared_path.clone(), size, digest: digest(hash, page), origin, crop: None }
        };
        Ok(sizes.into_iter().enumerate().map(page).collect())
    }

    /// Gives the pages that have wide blank margins a crop, if `trims`.
    pub(crate) fn trimmed(pages: Vec<Self>, trims: bool) -> Result<Vec<Self>> {
        let trim = |page: Self| Ok(Self { crop: printed_area(&page.decode()?), ..page });
        if trims { pages.into_iter().map(trim).collect() } else { Ok(pages) }
    }

    pub(crate) fn cropped_size(&self) -> [u32; 2] {
        self.crop.map_or(self.size, |crop| crop.size)
    }

    pub(crate) fn decode_cropped(&self) -> Result<RgbImage> {
        let page = self.decode()?;
        let Some(Crop { corner: [x, y], size: [width, height] }) = self.crop else { return Ok(page) };
        Ok(imageops::crop_imm(&page, x, y, width, height).to_image())
    }

    /// False for an image that was embedded or fetched.
    pub fn is_file(&self) -> bool {
        self.origin.spilled.is_none()
    }

    /// The file's bytes, if it was embedded or fetched and so has no path.
    pub fn embedded_bytes(&self) -> Result<Option<Vec<u8>>> {
        self.origin.spilled.as_ref().map(Spilled::read).transpose()
    }

    pub fn decode(&self) -> Result<RgbImage> {
        let page = self.origin.page;
        let mut open = self.take_open().map_or_else(|| self.reopen(), Ok)?;
        let image = open.document.page(page).with_context(|| undecodable(&self.path))?;
        open.next_page = page + 1;
        open.keep();
        Ok(image)
    }

    fn take_open(&self) -> Option<OpenDocument> {
        let mut kept = OpenDocument::kept();
        let page = self.origin.page;
        let found = kept.iter().position(|open| open.next_page <= page && digest(open.hash, page) == self.digest)?;
        Some(kept.remove(found))
    }

    fn reopen(&self) -> Result<OpenDocument> {
        let bytes = self.origin.spilled.as_ref().map_or_else(|| read(&self.path), Spilled::read)?;
        let hash = blake3::hash(&bytes);
        let is_same = digest(hash, self.origin.page) == self.digest;
        ensure!(is_same, "{} has changed since the run began; put the earlier file back", self.path.display());
        let document = Document::open(bytes).with_context(|| undecodable(&self.path))?;
        Ok(OpenDocument { hash, document, next_page: 0 })
    }
}

/// A document that stays open between its pages, so that its file is not read again for each.
struct OpenDocument {
    hash: blake3::Hash,
    document: Document,
    /// Decoding rewrites a TIFF page's bytes, so no page is decoded twice.
    next_page: usize,
}

impl OpenDocument {
    fn kept() -> MutexGuard<'static, Vec<Self>> {
        static KEPT: Mutex<Vec<OpenDocument>> = Mutex::new(Vec::new());
        KEPT.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the document open, unless its last page has been decoded. At most one for each thread stays open.
    fn keep(self) {
        let mut kept = Self::kept();
        if self.next_page == self.document.pages() {
            return kept.retain(|open| open.hash != self.hash);
        }
        if kept.len() >= rayon::current_num_threads() {
            kept.remove(0);
        }
        kept.push(self);
    }
}

fn digest(file: blake3::Hash, page: usize) -> [u8; 32] {
    if page == 0 { file } else { blake3::keyed_hash(file.as_bytes(), &(page as u64).to_le_bytes()) }.into()
}

fn undecodable(path: &Path) -> String {
    format!("cannot decode {}", path.display())
}

pub(super) fn too_large() -> String {
    format!("it is larger than the limit of {} MiB; save it compressed or smaller", IMAGE_BYTES / MIB)
}

/// By its extension, or else by its content. A text file may start as an image does, with `BM` or `P1`.
pub fn is_image_file(path: &Path) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let start = || {
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(SIGNATURE_BYTES as u64).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    };
    let is_text =
        [".csv", ".tsv", ".txt", ".json", ".jsonl", ".toml"].iter().any(|extension| name.ends_with(extension));
    has_image_extension(&name)
        || (!is_text && path.is_file() && start().is_some_and(|bytes| Format::of(&bytes).is_ok()))
}

/// Reads an image file. If the file is no image, such as a long video, reads only enough to name its format.
fn read(path: &Path) -> Result<Vec<u8>> {
    let name = path.display();
    let metadata = path.metadata().with_context(|| format!("cannot read {name}"))?;
    ensure!(metadata.is_file(), "{name} is not a file; name the image itself");
    let bytes = File::open(path).map_err(anyhow::Error::from).and_then(|file| {
        let mut bytes = Vec::new();
        (&file).take(SIGNATURE_BYTES as u64).read_to_end(&mut bytes)?;
        if Format::of(&bytes).is_ok() {
            ensure!(metadata.len() <= IMAGE_BYTES as u64, too_large());
            (&file).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    });
    bytes.with_context(|| format!("cannot read {name}"))
}
