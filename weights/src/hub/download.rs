//! HTTP: asking for a file, and downloading it so that an interrupted download goes on where it stopped.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::Settings;
use crate::{byte_progress, human_bytes};

/// A download is given up after this many requests in a row that brought nothing.
const FRUITLESS_TRIES: usize = 3;

pub(super) struct Client {
    agent: Agent,
    settings: Settings,
}

pub(super) struct RemoteFile {
    url: String,
    pub(super) commit: String,
    /// For a large file, its SHA-256.
    pub(super) etag: String,
    size: u64,
}

pub(super) enum Lookup {
    Found(RemoteFile),
    /// A mirror's plain 404 is not certain: it may have the file tomorrow.
    Absent {
        for_certain: bool,
    },
}

/// Trusts the system's certificates.
pub fn tls_config() -> TlsConfig {
    // rustls now prefers aws-lc for its post-quantum key exchange, but that is a long C build for every user.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().provider(TlsProvider::Rustls).unversioned_rustls_crypto_provider(provider);
    tls.root_certs(RootCerts::PlatformVerifier).build()
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        let config = Agent::config_builder()
            .tls_config(tls_config())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("vlft/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            // Ends a stalled transfer. A healthy one that takes longer just goes on with a new request.
            .timeout_recv_body(Some(Duration::from_secs(300)));
        Self { agent: config.build().into(), settings }
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        let request = request.header("accept-encoding", "identity");
        match &self.settings.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    pub(super) fn look_up(&self, id: &str, revision: &str, name: &str) -> Result<Lookup> {
        let endpoint = &self.settings.endpoint;
        let mut url = format!("{endpoint}/{id}/resolve/{revision}/{name}");
        // The hub redirects within itself for renamed models and small files. A redirect to its storage has the answer.
        for _ in 0..5 {
            let request = self.authorized(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().with_context(|| format!("cannot reach {endpoint}; check the network"))?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            match (response.status().as_u16(), header("location")) {
                (404, _) => return Ok(Lookup::Absent { for_certain: header("x-error-code") == Some("EntryNotFound") }),
                (status @ (401 | 403), _) => bail!(
                    "{endpoint} refuses it (HTTP {status}); check the spelling, and for a private or gated model set \
                     HF_TOKEN to a token that has access"
                ),
                (300..=399, Some(path)) if path.starts_with('/') => {
                    let origin: Vec<_> = endpoint.splitn(4, '/').take(3).collect();
                    url = origin.join("/") + path;
                }
                (200..=399, _) => {
                    // Both become file names.
                    let token = |value: Option<&str>| {
                        let value = value?.trim_start_matches("W/").trim_matches('"');
                        let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
                        (is_plain && !value.is_empty()).then(|| value.to_owned())
                    };
                    let etag = token(header("x-linked-etag").or(header("etag")));
                    let size = header("x-linked-size").or(header("content-length")).and_then(|size| size.parse().ok());
                    let (Some(commit), Some(etag), Some(size)) = (token(header("x-repo-commit")), etag, size) else {
                        bail!("{endpoint} does not answer as a Hugging Face hub does; check HF_ENDPOINT")
                    };
                    return Ok(Lookup::Found(RemoteFile { url, commit, etag, size }));
                }
                (status, _) => bail!("{endpoint} answers with HTTP {status}; try again later"),
            }
        }
        bail!("{endpoint} redirects without end; check HF_ENDPOINT")
    }

    pub(super) fn download(&self, remote: &RemoteFile, name: &str, to: &Path) -> Result<()> {
        let partial = to.with_added_extension("incomplete");
        let mut file = File::options().create(true).append(true).open(&partial)?;
        if remote.size > 10 << 20 {
            log::info!("downloading {name} ({})", human_bytes(remote.size));
        }
        let (bar, mut fruitless) = (byte_progress(name, remote.size), 0);
        while file.metadata()?.len() < remote.size {
            let before = file.metadata()?.len();
            let outcome = self.append(remote, &mut file, &bar);
            fruitless = if file.metadata()?.len() > before { 0 } else { fruitless + 1 };
            if fruitless == FRUITLESS_TRIES {
                outcome.context("the download broke off; run the command again to go on with it")?;
                bail!("the server sends less than the {} bytes that it announces; try again later", remote.size);
            }
        }
        let is_sha256 = remote.etag.len() == 64;
        if file.metadata()?.len() != remote.size || (is_sha256 && sha256(&partial)? != remote.etag) {
            fs::remove_file(&partial)?;
            bail!("the file arrived damaged; run the command again");
        }
        file.sync_all()?;
        Ok(fs::rename(&partial, to)?)
    }

    /// The file's first `len` bytes, or all that it has.
    pub(super) fn start_of(&self, remote: &RemoteFile, len: u64) -> Result<Vec<u8>> {
        let response =
            self.authorized(self.agent.get(&remote.url)).header("range", format!("bytes=0-{}", len - 1)).call()?;
        ensure!(response.status().is_success(), "HTTP {}", response.status());
        let mut bytes = Vec::new();
        response.into_body().into_reader().take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn append(&self, remote: &RemoteFile, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let (mut request, have) = (self.authorized(self.agent.get(&remote.url)), file.metadata()?.len());
        if have > 0 {
            request = request.header("range", format!("bytes={have}-"));
        }
        let response = request.call()?;
        ensure!(response.status().is_success(), "HTTP {}", response.status());
        let is_whole = response.status() != 206;
        let mut body = response.into_body().into_reader();
        if is_whole {
            io::copy(&mut body.by_ref().take(have), &mut io::sink())?;
        }
        bar.set_position(have);
        io::copy(&mut bar.wrap_read(body), file)?;
        Ok(())
    }
}

pub(super) fn sha256(path: &Path) -> Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 20]);
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
