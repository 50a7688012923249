//! Vision features for a batch: from the cache, or from images that were prepared while the last batch ran.

mod cache;
mod prefetch;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{MicroBatch, Processor, Sequence, Tile, random};
use vlft_models::{Model, Pass};
use vlft_ops::Var;

pub(crate) use cache::FeatureCache;
use prefetch::Prefetcher;
pub(crate) use prefetch::images_ahead;

pub(crate) struct Features {
    /// `None` if the vision tower is being trained, or each image is seen only once.
    cache: Option<FeatureCache>,
    prefetcher: Prefetcher,
}

impl Features {
    pub(crate) fn new(processor: Arc<Processor>, cache: Option<FeatureCache>) -> Self {
        Self { cache, prefetcher: Prefetcher::new(processor) }
    }

    /// Starts to prepare the images of the batches that come next.
    pub(crate) fn expect<'a>(&mut self, batches: impl Iterator<Item = &'a MicroBatch>) {
        let images = batches.flat_map(|batch| &batch.sequences).flat_map(Sequence::images).map(|tiles| &tiles[0].image);
        let is_cached = |image: &&_| self.cache.as_ref().is_some_and(|cache| cache.contains(image));
        self.prefetcher.expect(images.filter(|image| !is_cached(image)).cloned().collect());
    }

    /// Empties the cache's memory, to make room for other images' features.
    pub(crate) fn forget(&mut self) {
        self.cache.iter_mut().for_each(FeatureCache::clear_memory);
    }

    /// The feature matrices of each tile of the batch. `recurs` says whether these images will be needed again.
    pub(crate) fn of(&mut self, batch: &MicroBatch, model: &Model, pass: &Pass, recurs: bool) -> Result<Vec<Vec<Var>>> {
        let mut features = Vec::new();
        for sequence in &batch.sequences {
            for tiles in sequence.images() {
                let image = &tiles[0].image;
                if let Some(cache) = &self.cache
                    && let Some(cached) = cache.get(tiles, pass.tape.engine())?
                {
                    features.extend(cached);
                    continue;
                }
                let encode = |(pixels, start): (Tile, usize)| {
                    model.encode(pass, pixels, sequence.dropout_key.map(|key| random::hash(&[key, start as u64])))
                };
                let pixels = self.prefetcher.take(image)?.into_iter().zip(tiles.iter().map(|tile| tile.start));
                let fresh = pixels.map(encode).collect::<Result<Vec<_>>>()?;
                if let Some(cache) = &mut self.cache {
                    cache.insert(image, &fresh, recurs)?;
                }
                features.extend(fresh);
            }
        }
        Ok(features)
    }
}
