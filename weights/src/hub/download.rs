//! Looks files up on the hub, and downloads them so that an interrupted download resumes.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use ureq::Body;
use ureq::http::{Method, Response};

use super::client::{Client, header};
use crate::{byte_progress, human_bytes};

/// A download fails after this many requests in a row that brought no bytes.
const MAX_STALLS: usize = 3;
const RESERVED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

pub(super) struct RemoteFile {
    url: String,
    pub(super) commit: String,
    /// For a large file its SHA-256, and for a small one git's SHA-1.
    pub(super) etag: String,
    size: u64,
}

pub(super) enum Lookup {
    Found(RemoteFile),
    /// Only the hub's `EntryNotFound` is certain. A mirror that answers a plain 404 may have the file later.
    Absent {
        for_certain: bool,
    },
}

/// A file's headers, gathered along a chain of redirects. The first response that has a header wins.
#[derive(Default)]
struct FileHeaders {
    commit: Option<String>,
    etag: Option<String>,
    size: Option<u64>,
}

impl FileHeaders {
    /// Returns whether all three are known.
    fn record(&mut self, response: &Response<Body>) -> bool {
        // A redirect's `etag` and `content-length` describe the redirect, and not the file.
        let of_file = |linked: &str, direct: &str| {
            header(response, linked).or(header(response, direct).filter(|_| response.status().is_success()))
        };
        // The commit and the etag become file names, so they must not contain a path.
        let plain = |value: &str| {
            let value = value.trim_start_matches("W/").trim_matches('"');
            let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            (is_plain && !value.is_empty()).then(|| value.to_owned())
        };
        self.commit = self.commit.take().or_else(|| plain(header(response, "x-repo-commit")?));
        self.etag = self.etag.take().or_else(|| plain(of_file("x-linked-etag", "etag")?));
        self.size = self.size.or_else(|| of_file("x-linked-size", "content-length")?.parse().ok());
        self.commit.is_some() && self.etag.is_some() && self.size.is_some()
    }
}

impl Client {
    pub(super) fn look_up(&self, id: &str, revision: &str, name: &str) -> Result<Lookup> {
        let endpoint = &self.settings.endpoint;
        let [revision, name] = [revision, name].map(|part| utf8_percent_encode(part, RESERVED_IN_PATHS));
        let url = format!("{endpoint}/{id}/resolve/{revision}/{name}");
        let mut headers = FileHeaders::default();
        let response = self.follow(Method::HEAD, &url, None, |response| headers.record(response))?;
        match (response.status().as_u16(), headers) {
            (404, _) => Ok(Lookup::Absent { for_certain: header(&response, "x-error-code") == Some("EntryNotFound") }),
            (status @ (401 | 403), _) => bail!(
                "{endpoint} refuses it (HTTP {status}); check the spelling, and for a private or gated model set \
                 HF_TOKEN to a token that has access"
            ),
            (200..=399, FileHeaders { commit: Some(commit), etag: Some(etag), size: Some(size) }) => {
                Ok(Lookup::Found(RemoteFile { url, commit, etag, size }))
            }
            (200..=399, _) => bail!("{endpoint} does not answer as a Hugging Face hub does; check HF_ENDPOINT"),
            (status, _) => bail!("{endpoint} answers with HTTP {status}; try again later"),
        }
    }

    pub(super) fn download(&self, remote: &RemoteFile, name: &str, to: &Path) -> Result<()> {
        let partial = to.with_added_extension("incomplete");
        let mut file = File::options().create(true).append(true).open(&partial)?;
        if remote.size > 10 << 20 {
            log::info!("downloading {name} ({})", human_bytes(remote.size));
        }
        let bar = byte_progress(name, remote.size);
        let mut stalls = 0;
        while file.metadata()?.len() < remote.size {
            let before = file.metadata()?.len();
            let outcome = self.append(remote, &mut file, &bar);
            stalls = if file.metadata()?.len() > before { 0 } else { stalls + 1 };
            let kind = outcome.as_ref().err().and_then(|error| error.downcast_ref().map(io::Error::kind));
            if stalls == MAX_STALLS || kind == Some(io::ErrorKind::ResourceBusy) {
                outcome.context("the download broke off; run the command again to go on with it")?;
                bail!("the server sends less than the {} bytes that it announces; try again later", remote.size);
            }
        }
        if file.metadata()?.len() != remote.size || !has_digest(&partial, remote)? {
            fs::remove_file(&partial)?;
            bail!("the file arrived damaged; run the command again");
        }
        file.sync_all()?;
        Ok(fs::rename(&partial, to)?)
    }

    /// The file's first `len` bytes, or all that it has.
    pub(super) fn start_of(&self, remote: &RemoteFile, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let response = self.get(remote, Some(&format!("bytes=0-{}", len - 1)))?;
        response.into_body().into_reader().take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn append(&self, remote: &RemoteFile, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let downloaded = file.metadata()?.len();
        let response = self.get(remote, (downloaded > 0).then(|| format!("bytes={downloaded}-")).as_deref())?;
        let ignores_range = response.status() != 206;
        let mut body = response.into_body().into_reader();
        if ignores_range {
            io::copy(&mut body.by_ref().take(downloaded), &mut io::sink())?;
        }
        bar.set_position(downloaded);
        io::copy(&mut bar.wrap_read(body), file)?;
        Ok(())
    }

    fn get(&self, remote: &RemoteFile, range: Option<&str>) -> Result<Response<Body>> {
        let response = self.follow(Method::GET, &remote.url, range, |_| false)?;
        ensure!(response.status().is_success(), "HTTP {}", response.status());
        Ok(response)
    }
}

/// Checks the file against its etag. A mirror's etag may not be a digest, and any file then passes.
fn has_digest(path: &Path, remote: &RemoteFile) -> Result<bool> {
    let (algorithm, prefix) = match remote.etag.len() {
        64 => (&SHA256, String::new()),
        40 => (&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", remote.size)),
        _ => return Ok(true),
    };
    let mut bytes = prefix.as_bytes().chain(File::open(path)?);
    let mut buffer = vec![0; 1 << 20];
    let mut digest = digest::Context::new(algorithm);
    while let count @ 1.. = bytes.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == remote.etag)
}
