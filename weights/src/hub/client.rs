//! HTTP requests to the hub: authorization, redirects, and retries while the server is busy.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

use super::Settings;

const MAX_REDIRECTS: usize = 10;
/// How often a request to a busy server is repeated. Unless the server says how long to wait, each wait doubles.
const RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(330);

pub(super) struct Client {
    agent: Agent,
    pub(super) settings: Settings,
}

/// Trusts the system's certificates.
pub fn tls_config() -> TlsConfig {
    // rustls now prefers aws-lc for its post-quantum key exchange, but that is a long C build for every user.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder().provider(TlsProvider::Rustls).unversioned_rustls_crypto_provider(provider);
    tls.root_certs(RootCerts::PlatformVerifier).build()
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    pub(super) fn new(settings: Settings) -> Self {
        let config = Agent::config_builder()
            .tls_config(tls_config())
            .http_status_as_error(false)
            // Redirects are followed in `follow`, as ureq would send the token on to another port of the same host.
            .max_redirects(0)
            .user_agent(concat!("vlft/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            // Ends a stalled transfer. A healthy download that takes longer resumes with a new request.
            .timeout_recv_body(Some(Duration::from_secs(300)));
        Self { agent: config.build().into(), settings }
    }

    /// Follows redirects, and stops early at the first response for which `is_enough` returns true.
    pub(super) fn follow(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let endpoint = &self.settings.endpoint;
        let mut url: Uri = url.parse().with_context(|| format!("{url} is not a URL; check HF_ENDPOINT"))?;
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, range)?;
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            let Some(location) = (!is_enough(&response)).then_some(location).flatten() else { return Ok(response) };
            url = resolve(&url, location).parse().with_context(|| format!("{endpoint} redirects to an invalid URL"))?;
        }
        bail!("{endpoint} redirects without end; check HF_ENDPOINT")
    }

    /// Retries while the server is busy, and then fails with [`io::ErrorKind::ResourceBusy`].
    fn send(&self, method: &Method, url: &Uri, range: Option<&str>) -> Result<Response<Body>> {
        let Settings { endpoint, token, .. } = &self.settings;
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        let is_to_hub = endpoint.parse().is_ok_and(|endpoint| origin(&endpoint) == origin(url));
        if let Some(token) = token.as_ref().filter(|_| is_to_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", range);
        }
        let request = request.body(()).context("HF_TOKEN is not a valid token; copy it again")?;
        let host = url.host().unwrap_or(endpoint);
        let mut retries = 0;
        loop {
            let response = self.agent.run(request.clone());
            let response = response.with_context(|| format!("cannot reach {host}; check the network"))?;
            let status @ (408 | 429 | 500 | 502..=504) = response.status().as_u16() else { return Ok(response) };
            let wait = retry_after(&response).unwrap_or(FIRST_WAIT * 2u32.pow(retries));
            if retries == RETRIES || wait > LONGEST_WAIT {
                let message = format!("{host} answers with HTTP {status}; try again later");
                bail!(io::Error::new(io::ErrorKind::ResourceBusy, message));
            }
            log::info!("{host} answers with HTTP {status}; trying again in {:.1} s", wait.as_secs_f64());
            std::thread::sleep(wait);
            retries += 1;
        }
    }
}

/// The scheme, the host and the port.
fn origin(url: &Uri) -> (Option<&str>, Option<String>, u16) {
    let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
    (url.scheme_str(), url.host().map(str::to_lowercase), url.port_u16().unwrap_or(usual_port))
}

/// A redirect's `location` as an absolute URL.
fn resolve(from: &Uri, location: &str) -> String {
    let scheme = from.scheme_str().unwrap_or_default();
    let authority = from.authority().map_or("", |authority| authority.as_str());
    match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ if location.parse::<Uri>().is_ok_and(|whole| whole.scheme().is_some()) => location.to_owned(),
        _ => format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/').unwrap_or_default().0),
    }
}

/// `Retry-After` holds either seconds or a date.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let value = header(response, "retry-after")?.trim();
    value.parse().ok().map(Duration::from_secs).or_else(|| {
        let then = SystemTime::from(chrono::DateTime::parse_from_rfc2822(value).ok()?);
        Some(then.duration_since(SystemTime::now()).unwrap_or_default())
    })
}
