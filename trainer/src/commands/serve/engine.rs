//! Runs the model for the requests as they come and go.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;

use anyhow::Result;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::generate::{Generator, Request, TokenEvent};
use crate::runtime::Runner;

pub(super) struct Job {
    pub(super) request: Request,
    pub(super) client: Client,
}

pub(super) struct Client {
    /// It is closed once the client has hung up. Dropping it before the last event tells of a failure.
    pub(super) events: UnboundedSender<TokenEvent>,
    pub(super) _place: OwnedSemaphorePermit,
}

/// Returns when no more jobs can come. A failed pass ends only the requests that are there.
pub(super) fn run(runner: &mut Runner, jobs: &Receiver<Job>) {
    while let Err(error) = run_until_failure(runner, jobs) {
        log::error!("{error:#}");
    }
}

fn run_until_failure(runner: &mut Runner, jobs: &Receiver<Job>) -> Result<()> {
    let capacity = runner.ranks[0].kv_cache;
    // On a CPU a prompt takes seconds, and a pass of several would be no faster.
    let prefill_tokens = if runner.engine.is_gpu() { runner.execution.batch_tokens } else { 1 };
    let mut generator = Generator::new(runner, capacity);
    generator.prefill_tokens = prefill_tokens;
    let mut clients = HashMap::<_, Client>::new();
    loop {
        let Ok(first) = generator.is_idle().then(|| jobs.recv()).transpose() else { return Ok(()) };
        for Job { request, client } in first.into_iter().chain(jobs.try_iter()) {
            clients.insert(generator.submit(request), client);
        }
        clients.extract_if(|_, client| client.events.is_closed()).for_each(|(request, _)| generator.cancel(request));
        for event in generator.step(|_| ())? {
            // The place is free before the client hears of the end, so that its next request finds it.
            let events = match event.finish {
                Some(_) => clients.remove(&event.request).map(|client| client.events),
                None => clients.get(&event.request).map(|client| client.events.clone()),
            };
            if let Some(events) = events {
                events.send(event).ok();
            }
        }
    }
}
