//! The Hugging Face hub, through the cache that its Python clients use, so that neither downloads a file twice.

mod download;
mod settings;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::files;
pub use download::tls_config;
use download::{Client, Lookup};
pub(crate) use settings::Settings;

/// One commit of a model.
pub(crate) struct Repository {
    id: String,
    client: Client,
    commit: String,
    /// `models--owner--name`, in the cache.
    home: PathBuf,
    locks: PathBuf,
}

impl Repository {
    /// The snapshot folder of the main branch, and the repository if the hub answers.
    pub(crate) fn open(id: &str, settings: Settings) -> Result<(PathBuf, Option<Self>)> {
        let name = format!("models--{}", id.replace('/', "--"));
        let (home, locks) = (settings.cache.join(&name), settings.cache.join(".locks").join(&name));
        let cached = fs::read_to_string(home.join("refs/main")).ok();
        let cached = cached.map(|commit| snapshot(&home, commit.trim())).filter(|at| at.join("config.json").exists());
        if settings.offline {
            let folder = settings.cache.display();
            let missing = || format!("{id} is not a folder, is not in {folder}, and HF_HUB_OFFLINE forbids a download");
            return Ok((cached.with_context(missing)?, None));
        }
        let client = Client::new(settings);
        let commit = match client.look_up(id, "main", "config.json") {
            Ok(Lookup::Found(file)) => Ok(file.commit),
            Ok(Lookup::Absent { .. }) => Err(anyhow::anyhow!("the hub has no such model; check the spelling")),
            Err(error) => Err(error),
        };
        match (commit, cached) {
            (Ok(commit), _) => {
                Ok((snapshot(&home, &commit), Some(Self { id: id.to_owned(), client, commit, home, locks })))
            }
            (Err(error), Some(cached)) => {
                log::warn!(target: crate::OF_THIS_MACHINE, "using the cached copy of {id}: {error:#}");
                Ok((cached, None))
            }
            (Err(error), None) => Err(error.context(format!("model.id {id:?} is not a folder, nor can it be fetched"))),
        }
    }

    pub(crate) fn require(&self, name: &str) -> Result<()> {
        if !self.fetch(name)? {
            bail!("{} has no {name} on the hub; vlft needs a model that is published as safetensors", self.id);
        }
        Ok(())
    }

    /// Brings a file into the snapshot. False if the model has none of that name.
    pub(crate) fn fetch(&self, name: &str) -> Result<bool> {
        let found = self.link(name).with_context(|| format!("cannot download {name} of {}", self.id))?;
        let main = self.home.join("refs/main");
        if found && fs::read_to_string(&main).ok().as_ref() != Some(&self.commit) {
            create_parent(&main)?;
            fs::write(&main, &self.commit).with_context(|| format!("cannot write {}", main.display()))?;
        }
        Ok(found)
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
        let link = snapshot(&self.home, &self.commit).join(name);
        let absence = self.home.join(".no_exist").join(&self.commit).join(name);
        if link.exists() || absence.exists() {
            return Ok(link.exists());
        }
        let file = match self.client.look_up(&self.id, &self.commit, name)? {
            Lookup::Found(file) => file,
            Lookup::Absent { for_certain } => {
                if for_certain {
                    create_parent(&absence)?;
                    File::create(&absence)?;
                }
                return Ok(false);
            }
        };
        let (blob, lock) = (self.home.join("blobs").join(&file.etag), self.locks.join(format!("{}.lock", file.etag)));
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

fn snapshot(home: &Path, commit: &str) -> PathBuf {
    home.join("snapshots").join(commit)
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), files::create_folder)
}
