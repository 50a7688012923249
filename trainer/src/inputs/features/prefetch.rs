//! Decodes and resizes a few images ahead of the step.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use vlft_data::{ImageFile, Processor, Tile};

/// How many images are prepared at a time.
pub(crate) fn images_ahead() -> usize {
    (rayon::current_num_threads() / 2).clamp(2, 8)
}

pub(super) struct Prefetcher {
    processor: Arc<Processor>,
    waiting: VecDeque<ImageFile>,
    /// A thread for each image, by its digest. In rayon's pool, a decode would hold up the kernels that share the pool.
    started: HashMap<[u8; 32], JoinHandle<Result<Vec<Tile>>>>,
}

impl Prefetcher {
    pub(super) fn new(processor: Arc<Processor>) -> Self {
        Self { processor, waiting: VecDeque::new(), started: HashMap::new() }
    }

    /// Sets the images that are needed next, in order, and drops the work on any others.
    pub(super) fn expect(&mut self, images: VecDeque<ImageFile>) {
        self.started.retain(|digest, _| images.iter().any(|image| image.digest == *digest));
        self.waiting = images;
        self.waiting.retain(|image| !self.started.contains_key(&image.digest));
        self.start_more();
    }

    pub(super) fn take(&mut self, image: &ImageFile) -> Result<Vec<Tile>> {
        let tiles = match self.started.remove(&image.digest) {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => self.processor.tiles(image),
        };
        self.waiting.retain(|other| other.digest != image.digest);
        self.start_more();
        tiles
    }

    fn start_more(&mut self) {
        while self.started.len() < images_ahead()
            && let Some(image) = self.waiting.pop_front()
        {
            let processor = self.processor.clone();
            self.started.entry(image.digest).or_insert_with(|| thread::spawn(move || processor.tiles(&image)));
        }
    }
}
