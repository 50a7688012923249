//! Keeps the batch full from a stream of documents, and hands their answers on in the order of the inputs.

use std::collections::{HashMap, VecDeque};
use std::iter::Fuse;
use std::sync::Arc;

use anyhow::{Context, Result};
use vlft_data::answer::split_reasoning;
use vlft_data::{Document, Processor};

use super::journal::{Answer, Journal, Key};
use super::rows::{Namer, Row, Subject};
use crate::generate::{Answerer, Completion, Generator, Request, RequestId};
use crate::inputs::features::images_ahead;
use crate::runtime::Runner;

/// No more documents than this are read beyond one whose answer takes long.
const WINDOW: usize = 4096;

pub(super) enum Event {
    Answered { row: Row, is_reused: bool },
    Failed(anyhow::Error),
}

/// A document that has been read, and whose row is not written yet. Its answer is in the journal, or will be.
struct Waiting {
    subject: Subject,
    key: Key,
    is_reused: bool,
}

struct Running {
    key: Key,
    is_as_trained: bool,
    completion: Completion,
}

pub(super) struct Answering<'a, Documents> {
    generator: Generator<'a>,
    processor: Arc<Processor>,
    answerer: &'a Answerer,
    namer: &'a Namer,
    /// A digest of all that an answer depends on beside its question.
    job: blake3::Hash,
    documents: Fuse<Documents>,
    waiting: VecDeque<Waiting>,
    running: HashMap<RequestId, Running>,
    /// A batch, and the documents whose images are prepared meanwhile.
    most_running: usize,
}

impl<'a, Documents: Iterator<Item = Result<Document>>> Answering<'a, Documents> {
    /// `model` is [`crate::runtime::Loaded::identity`].
    pub(super) fn new(
        runner: &'a mut Runner,
        answerer: &'a Answerer,
        model: blake3::Hash,
        namer: &'a Namer,
        documents: Documents,
    ) -> Self {
        let capacity = runner.ranks[0].kv_cache;
        let settings = &answerer.settings;
        let sampling = (settings.temperature, settings.top_k, settings.top_p, settings.seed, settings.max_new_tokens);
        let job = (model, sampling, answerer.schema.as_ref().map(ToString::to_string), env!("CARGO_PKG_VERSION"));
        Self {
            processor: runner.processor.clone(),
            generator: Generator::new(runner, capacity),
            answerer,
            namer,
            job: blake3::hash(format!("{job:?}").as_bytes()),
            documents: documents.fuse(),
            waiting: VecDeque::new(),
            running: HashMap::new(),
            most_running: capacity.sequences + images_ahead(),
        }
    }

    pub(super) fn next(&mut self, journal: &mut Journal) -> Result<Option<Event>> {
        loop {
            if let Some(Waiting { subject, key, is_reused }) =
                self.waiting.pop_front_if(|first| journal.has(&first.key))
            {
                return Ok(Some(Event::Answered { row: Row { subject, answer: journal.answer(&key)? }, is_reused }));
            }
            let has_room = self.running.len() < self.most_running && self.waiting.len() < WINDOW;
            match has_room.then(|| self.documents.next()).flatten() {
                Some(document) => {
                    if let Err(error) = document.and_then(|document| self.start(&document, journal)) {
                        return Ok(Some(Event::Failed(error)));
                    }
                }
                None if self.waiting.is_empty() => return Ok(None),
                None => self.step(journal)?,
            }
        }
    }

    fn start(&mut self, document: &Document, journal: &Journal) -> Result<()> {
        let example = &document.example;
        let request = self.answerer.request(example, &self.processor).with_context(|| example.place.clone())?;
        let subject = self.namer.subject(document).with_context(|| example.place.clone())?;
        let key = self.key(&request);
        let is_reused = journal.has(&key);
        if !is_reused && self.running.values().all(|running| running.key != key) {
            let running = Running {
                key,
                is_as_trained: self.answerer.is_as_trained(example)?,
                completion: Completion::default(),
            };
            self.running.insert(self.generator.submit(request), running);
        }
        self.waiting.push_back(Waiting { subject, key, is_reused });
        Ok(())
    }

    /// It goes by the content, so a file that is renamed keeps its answer, and one that is replaced does not.
    fn key(&self, request: &Request) -> Key {
        let mut hasher = blake3::Hasher::new_keyed(self.job.as_bytes());
        hasher.update(bytemuck::cast_slice(&request.prompt.ids));
        request.prompt.images().for_each(|tiles| _ = hasher.update(&tiles[0].image_key()));
        if request.views > 1 {
            hasher.update(&request.views.to_le_bytes());
        }
        let digest = hasher.finalize();
        bytemuck::pod_read_unaligned(&digest.as_bytes()[..size_of::<Key>()])
    }

    fn step(&mut self, journal: &mut Journal) -> Result<()> {
        for event in self.generator.step(|_| ())? {
            self.running.entry(event.request).and_modify(|running| running.completion.extend(&event));
            let finished = event.finish.and_then(|_| self.running.remove(&event.request));
            let Some(Running { key, is_as_trained, completion }) = finished else { continue };
            let answer = Answer {
                text: split_reasoning(&self.processor.text(&completion.ids())?).1.to_owned(),
                cut_off: completion.is_cut_off(),
                likelihood: self.answerer.likelihood(&completion, is_as_trained),
            };
            journal.add(key, answer)?;
        }
        Ok(())
    }
}
