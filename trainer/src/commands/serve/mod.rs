//! `vlft serve`: OpenAI's chat completions over HTTP.
//!
//! The model stays on the calling thread, in [`engine`]. Another thread runs the HTTP server, which checks each request
//! and hands it over as a [`engine::Job`].

mod access;
mod engine;
mod error;
mod reply;
mod request;
mod routes;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
use tokio::sync::Semaphore;
use vlft_data::{Processor, Request};

use crate::config::Config;
use crate::generate::Answerer;
use crate::inputs::adapter::AdapterSource;
use crate::inputs::data::Data;
use crate::plan::Task;
use crate::report::serving::SERVED_NAME;
use crate::runtime::{Inference, Loaded, Runner};
use crate::scoring::Calibration;

/// The name of the model without its adapter.
const BASE_NAME: &str = "base";
/// This many requests are decoded and checked at a time.
const PREPARING_THREADS: usize = 2;

#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct ServeOptions {
    /// The address to listen on. Any but loopback needs an API key
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// The key that clients must send. Other users can read a command line, but not the variable
    #[arg(long, value_name = "KEY", env = "VLFT_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// The most requests that wait for a place in the batch. More get 429
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub max_queue: u16,
    /// The largest request, in MiB. A larger one gets 413
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    pub max_body_mib: u16,
}

/// What the HTTP handlers share.
struct Shared {
    processor: Arc<Processor>,
    answerer: Answerer,
    calibration: Calibration,
    /// The prompt and the system message of the training.
    trained: Request,
    /// The first is the default.
    models: Vec<&'static str>,
    max_length: usize,
    api_key: Option<blake3::Hash>,
    max_body_bytes: usize,
    /// A permit for each request that may be running or waiting.
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<engine::Job>,
}

/// A loaded model, and a socket that takes no request yet.
pub struct Server {
    listener: TcpListener,
    runner: Runner,
    shared: Shared,
    jobs: mpsc::Receiver<engine::Job>,
}

impl Server {
    pub fn new(config: &Config, source: AdapterSource, options: &ServeOptions) -> Result<Self> {
        let ServeOptions { host, port, .. } = options;
        let api_key = options.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        let addresses = (host.trim_matches(['[', ']']), *port).to_socket_addrs();
        let addresses = Vec::from_iter(addresses.with_context(|| format!("--host {host} is no address"))?);
        ensure!(
            api_key.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
            "--host {host} lets other machines use the model, so it needs an API key; set VLFT_API_KEY, or give --api-key"
        );
        let listener = TcpListener::bind(&addresses[..]);
        let listener =
            listener.with_context(|| format!("cannot listen on {host}, port {port}; choose another with --port"))?;

        let is_base = matches!(source, AdapterSource::Base);
        let inference = Inference::open(config, source)?.for_questions();
        let models = match (inference.has_adapter(), inference.is_trained() && !is_base) {
            (true, _) => vec![SERVED_NAME, BASE_NAME],
            (false, true) => vec![SERVED_NAME],
            (false, false) => vec![BASE_NAME],
        };
        let data = Data::empty(inference.processor()?, &inference.settings.data)?;
        let answerer = Answerer::for_questions(&inference, &data)?;
        let calibration = inference.calibration();
        let trained = inference.request();
        let max_length = inference.settings.data.max_length;
        let views = inference.settings.generate.view_count();
        let task = Task::open_ended(inference.adapter_parameters());
        let Loaded { runner, .. } = inference.load(&task, data)?;
        let (sender, jobs) = mpsc::channel();
        let shared = Shared {
            processor: runner.processor.clone(),
            answerer,
            calibration,
            trained,
            models,
            max_length,
            api_key: api_key.map(|key| blake3::hash(key.as_bytes())),
            max_body_bytes: usize::from(options.max_body_mib) << 20,
            places: Arc::new(Semaphore::new(
                runner.ranks[0].kv_cache.sequences / views + usize::from(options.max_queue),
            )),
            jobs: sender,
        };
        Ok(Self { listener, runner, shared, jobs })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// The names that a request's `model` may have.
    pub fn models(&self) -> &[&'static str] {
        &self.shared.models
    }

    /// Returns only if the HTTP server fails.
    pub fn run(self) -> Result<()> {
        let Self { listener, mut runner, shared, jobs } = self;
        listener.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(PREPARING_THREADS)
            .enable_all()
            .build()?;
        let http = std::thread::Builder::new().name("http".into()).spawn(move || {
            runtime.block_on(async {
                axum::serve(tokio::net::TcpListener::from_std(listener)?, routes::router(shared)).await
            })
        })?;
        engine::run(&mut runner, &jobs);
        http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).context("the server has stopped")
    }
}
