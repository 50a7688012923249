//! A report's pictures. Each is encoded once, and then waits in a temporary file.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::imageops;
use rayon::prelude::*;
use vlft_data::ImageFile;

/// A4 at 160 dpi, where small print is legible. A long receipt keeps its width.
const MOST_PIXELS: f64 = 2.5e6;
const QUALITY: u8 = 65;
/// Of one example.
const MOST_PAGES: usize = 8;

pub(crate) enum Images {
    Checked(Vec<ImageFile>),
    /// They are opened only if they are shown.
    Files(Vec<PathBuf>),
}

impl Default for Images {
    fn default() -> Self {
        Self::Checked(Vec::new())
    }
}

#[derive(Default)]
pub(super) struct Pictures {
    file: Option<File>,
    /// The offset and the length of each JPEG, by its image's digest.
    spans: HashMap<[u8; 32], (u64, usize)>,
}

impl Pictures {
    /// Each example's JPEGs in base 64. An image that can no longer be read has none.
    pub(super) fn of<'a>(&mut self, examples: impl Iterator<Item = &'a Images>) -> Result<Vec<Vec<String>>> {
        let encoded = Vec::from_iter(examples).into_par_iter().map(|images| {
            let pages = match images {
                Images::Checked(pages) => pages.clone(),
                Images::Files(paths) => {
                    paths.iter().flat_map(|path| ImageFile::pages(path)).flatten().take(MOST_PAGES).collect()
                }
            };
            let new = |page: &ImageFile| (!self.spans.contains_key(&page.digest)).then(|| jpeg(page).ok()).flatten();
            Vec::from_iter(pages.iter().take(MOST_PAGES).map(|page| (page.digest, new(page))))
        });
        let mut examples = Vec::new();
        for pages in encoded.collect::<Vec<_>>() {
            let pictures = pages.into_iter().filter_map(|(digest, new)| self.stored(digest, new).transpose());
            examples.push(pictures.map(|bytes| Ok(BASE64_STANDARD.encode(bytes?))).collect::<Result<_>>()?);
        }
        Ok(examples)
    }

    /// Stores a `new` picture, or reads an earlier one.
    fn stored(&mut self, digest: [u8; 32], new: Option<Vec<u8>>) -> Result<Option<Vec<u8>>> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        if let Some(bytes) = &new {
            let end = file.metadata()?.len();
            file.write_all_at(bytes, end)?;
            self.spans.insert(digest, (end, bytes.len()));
        }
        let Some(&(offset, length)) = self.spans.get(&digest).filter(|_| new.is_none()) else { return Ok(new) };
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(Some(bytes))
    }
}

fn jpeg(image: &ImageFile) -> Result<Vec<u8>> {
    let mut pixels = image.decode()?;
    let size = [pixels.width(), pixels.height()].map(f64::from);
    let scale = (MOST_PIXELS / (size[0] * size[1])).sqrt();
    if scale < 1.0 {
        let [width, height] = size.map(|side| ((side * scale) as u32).max(1));
        pixels = imageops::thumbnail(&pixels, width, height);
    }
    let mut jpeg = Vec::new();
    JpegEncoder::new_with_quality(&mut jpeg, QUALITY).encode_image(&pixels)?;
    Ok(jpeg)
}
