//! Opens the images of a data set's records.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ureq::Agent;

use super::file::too_large;
use super::{ImageFile, Source, locate};
use crate::limits::IMAGE_BYTES;
use crate::spill_file::SpillFile;
use crate::value::excerpt;

pub(crate) struct ImageLoader {
    spill_file: Arc<SpillFile>,
    /// `None` unless remote images are allowed.
    agent: Option<Agent>,
    trims_margins: bool,
    /// Checked files by path or URL, so that many questions about one document decode it once.
    opened: Mutex<HashMap<PathBuf, Vec<ImageFile>>>,
}

impl ImageLoader {
    pub(crate) fn new(spill_file: Arc<SpillFile>, allows_remote: bool, trims_margins: bool) -> Self {
        let agent = allows_remote.then(|| {
            let config = Agent::config_builder().tls_config(vlft_weights::tls_config());
            let config = config.user_agent(concat!("vlft/", env!("CARGO_PKG_VERSION")));
            let config = config.timeout_connect(Some(Duration::from_secs(15)));
            config.timeout_global(Some(Duration::from_secs(120))).build().into()
        });
        Self { spill_file, agent, trims_margins, opened: Mutex::default() }
    }

    /// Returns an image for each page. A relative path starts at `folder`.
    pub(crate) fn open(&self, source: Source, folder: &Path) -> Result<Vec<ImageFile>> {
        match source {
            Source::Bytes(bytes) => {
                ImageFile::trimmed(ImageFile::spill("the embedded image", bytes, &self.spill_file)?, self.trims_margins)
            }
            Source::Path(written) => {
                let path = locate(folder, &written);
                self.cached(&path, || ImageFile::pages(&path))
            }
            Source::Remote(url) => self.cached(url.as_ref(), || {
                // The query may be a signature, which does not belong in a log.
                let name = excerpt(url.split('?').next().unwrap_or_default());
                let agent = self.agent.as_ref().with_context(|| {
                    format!("{name} is remote; download it, or set data.allow_remote_images = true")
                })?;
                let bytes = fetch(agent, &url).with_context(|| format!("cannot fetch {name}"))?;
                ImageFile::spill(&name, bytes, &self.spill_file)
            }),
        }
    }

    fn cached(&self, key: &Path, open: impl FnOnce() -> Result<Vec<ImageFile>>) -> Result<Vec<ImageFile>> {
        let opened = || self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pages) = opened().get(key) {
            return Ok(pages.clone());
        }
        ImageFile::trimmed(open()?, self.trims_margins)
            .inspect(|pages| drop(opened().insert(key.to_owned(), pages.clone())))
    }
}

fn fetch(agent: &Agent, url: &str) -> Result<Vec<u8>> {
    let body = agent.get(url).call()?.into_body();
    let mut bytes = Vec::new();
    let announced = body.content_length().unwrap_or(0);
    ensure!(announced <= IMAGE_BYTES as u64, too_large());
    body.into_reader().take(IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= IMAGE_BYTES, too_large());
    Ok(bytes)
}
