//! Downloads from the Hugging Face hub into the cache of its Python clients, so that no file is downloaded twice.

mod client;
mod download;
mod settings;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::files::{self, MODEL_CONFIG};
use client::Client;
pub use client::tls_config;
use download::Lookup;
pub(crate) use settings::Settings;

pub(crate) const MAIN: &str = "main";

/// One commit of a model.
pub(crate) struct Repository {
    id: String,
    client: Client,
    commit: String,
    /// `models--owner--name`, in the cache.
    folder: PathBuf,
    locks: PathBuf,
    /// The file in `refs` that maps the requested branch or tag to a commit. None if a commit was requested.
    reference: Option<PathBuf>,
}

impl Repository {
    /// The snapshot folder of a branch, tag or commit, and the repository if the hub answers.
    pub(crate) fn open(id: &str, revision: &str, settings: Settings) -> Result<(PathBuf, Option<Self>)> {
        let is_name = revision.split('/').all(|part| !["", ".", ".."].contains(&part));
        ensure!(is_name, "model.revision {revision:?} is not a branch, tag or commit");
        let name = format!("models--{}", id.replace('/', "--"));
        let folder = settings.cache.join(&name);
        let locks = settings.cache.join(".locks").join(&name);
        let is_commit = revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        let reference = (!is_commit).then(|| folder.join("refs").join(revision));
        let cached = reference.as_ref().map_or(Some(snapshot(&folder, revision)), |file| referenced(&folder, file));
        let cached = cached.filter(|snapshot| snapshot.join(MODEL_CONFIG).exists());
        let model = if revision == MAIN { id.to_owned() } else { format!("{id} at {revision}") };
        if settings.offline {
            let cache = settings.cache.display();
            let missing = || {
                format!(
                    "{model} is not a folder, is not in {cache}, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a \
                     download"
                )
            };
            return Ok((cached.with_context(missing)?, None));
        }
        let client = Client::new(settings);
        let commit = client.look_up(id, revision, MODEL_CONFIG).and_then(|found| match found {
            Lookup::Found(file) => Ok(file.commit),
            Lookup::Absent { .. } => bail!("the hub has no {model}; check the spelling"),
        });
        match (commit, cached) {
            (Ok(commit), _) => Ok((
                snapshot(&folder, &commit),
                Some(Self { id: id.to_owned(), client, commit, folder, locks, reference }),
            )),
            (Err(error), Some(cached)) => {
                log::warn!(target: crate::OF_THIS_MACHINE, "using the cached copy of {model}: {error:#}");
                Ok((cached, None))
            }
            (Err(error), None) => Err(error.context(format!("model.id {id:?} is not a folder, nor can it be fetched"))),
        }
    }

    /// The snapshot that an offline run would use for this branch or tag.
    pub(crate) fn offline_snapshot(&self) -> Option<PathBuf> {
        referenced(&self.folder, self.reference.as_ref()?)
    }

    /// Points the branch or tag at this commit, for offline runs.
    pub(crate) fn update_reference(&self) -> Result<()> {
        let is_current = self.offline_snapshot() == Some(snapshot(&self.folder, &self.commit));
        let Some(reference) = self.reference.as_ref().filter(|_| !is_current) else { return Ok(()) };
        create_parent(reference)?;
        fs::write(reference, &self.commit).with_context(|| format!("cannot write {}", reference.display()))
    }

    pub(crate) fn require(&self, name: &str) -> Result<()> {
        if !self.fetch(name)? {
            bail!("{} has no {name} on the hub; vlft needs a model that is published as safetensors", self.id);
        }
        Ok(())
    }

    /// Brings a file into the snapshot. False if the model has none of that name.
    pub(crate) fn fetch(&self, name: &str) -> Result<bool> {
        self.link(name).with_context(|| format!("cannot download {name} of {}", self.id))
    }

    /// The first `len` bytes of a file, without downloading the rest.
    pub(crate) fn start_of(&self, name: &str, len: u64) -> Result<Vec<u8>> {
        let start = self.client.look_up(&self.id, &self.commit, name).and_then(|found| match found {
            Lookup::Found(file) => self.client.start_of(&file, len),
            Lookup::Absent { .. } => bail!("it is not on the hub; vlft needs a model that is published as safetensors"),
        });
        start.with_context(|| format!("cannot read {name} of {}", self.id))
    }

    fn link(&self, name: &str) -> Result<bool> {
        let link = snapshot(&self.folder, &self.commit).join(name);
        let absence_marker = self.folder.join(".no_exist").join(&self.commit).join(name);
        if link.exists() || absence_marker.exists() {
            return Ok(link.exists());
        }
        let file = match self.client.look_up(&self.id, &self.commit, name)? {
            Lookup::Found(file) => file,
            Lookup::Absent { for_certain } => {
                if for_certain {
                    create_parent(&absence_marker)?;
                    File::create(&absence_marker)?;
                }
                return Ok(false);
            }
        };
        let blob = self.folder.join("blobs").join(&file.etag);
        let lock = self.locks.join(format!("{}.lock", file.etag));
        [&link, &blob, &lock].into_iter().try_for_each(|path| create_parent(path))?;
        let lock = File::create(&lock)?;
        lock.lock()?;
        if !blob.exists() {
            self.client.download(&file, name, &blob)?;
        }
        if !link.is_symlink() {
            std::os::unix::fs::symlink(Path::new("../../blobs").join(&file.etag), &link)?;
        }
        Ok(true)
    }
}

fn snapshot(folder: &Path, commit: &str) -> PathBuf {
    folder.join("snapshots").join(commit)
}

fn referenced(folder: &Path, reference: &Path) -> Option<PathBuf> {
    Some(snapshot(folder, fs::read_to_string(reference).ok()?.trim()))
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), files::create_folder)
}
