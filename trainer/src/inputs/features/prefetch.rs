//! Decodes and resizes a few images ahead of the step.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Result;
use vlft_data::{PlacedTile, Processor, Tile};

/// How many images are prepared at a time.
pub(crate) fn images_ahead() -> usize {
    (rayon::current_num_threads() / 2).clamp(2, 8)
}

pub(super) struct Prefetcher {
    processor: Arc<Processor>,
    /// The first tile of each image.
    waiting: VecDeque<PlacedTile>,
    /// A thread for each image, by its key. In rayon's pool, a decode would hold up the kernels that share the pool.
    started: HashMap<[u8; 32], JoinHandle<Result<Vec<Tile>>>>,
}

impl Prefetcher {
    pub(super) fn new(processor: Arc<Processor>) -> Self {
        Self { processor, waiting: VecDeque::new(), started: HashMap::new() }
    }

    /// Sets the images that are needed next, in order, and drops the work on any others.
    pub(super) fn expect(&mut self, images: VecDeque<PlacedTile>) {
        self.started.retain(|key, _| images.iter().any(|tile| tile.image_key() == *key));
        self.waiting = images;
        self.waiting.retain(|tile| !self.started.contains_key(&tile.image_key()));
        self.start_more();
    }

    pub(super) fn take(&mut self, tile: &PlacedTile) -> Result<Vec<Tile>> {
        let tiles = match self.started.remove(&tile.image_key()) {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => self.processor.tiles(&tile.image, tile.image_size, tile.variant),
        };
        self.waiting.retain(|other| other.image_key() != tile.image_key());
        self.start_more();
        tiles
    }

    fn start_more(&mut self) {
        while self.started.len() < images_ahead()
            && let Some(tile) = self.waiting.pop_front()
        {
            let processor = self.processor.clone();
            self.started
                .entry(tile.image_key())
                .or_insert_with(|| thread::spawn(move || processor.tiles(&tile.image, tile.image_size, tile.variant)));
        }
    }
}
