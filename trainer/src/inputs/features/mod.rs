//! Vision features for a batch: from the cache, or from images that were prepared while the last batch ran.

mod cache;
mod prefetch;

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{MicroBatch, PlacedTile, Processor, Sequence, random};
use vlft_models::{KeyedTile, Model, Pass};
use vlft_ops::Var;

pub(crate) use cache::{FeatureCache, Folder};
use prefetch::Prefetcher;
pub(crate) use prefetch::images_ahead;

pub(crate) struct Features {
    /// `None` if the vision tower is being trained, or each image is seen only once.
    cache: Option<FeatureCache>,
    prefetcher: Prefetcher,
}

/// An image whose features are not in the cache.
struct Uncached<'a> {
    /// Among the batch's images.
    number: usize,
    sequence: &'a Sequence,
    tiles: &'a [PlacedTile],
}

impl Features {
    pub(crate) fn new(processor: Arc<Processor>, cache: Option<FeatureCache>) -> Self {
        Self { cache, prefetcher: Prefetcher::new(processor) }
    }

    /// Starts to prepare the images of the batches that come next.
    pub(crate) fn expect<'a>(&mut self, batches: impl Iterator<Item = &'a MicroBatch>) {
        let images = batches.flat_map(|batch| &batch.sequences).flat_map(Sequence::images).map(|tiles| &tiles[0]);
        let is_cached = |image: &&_| self.cache.as_ref().is_some_and(|cache| cache.contains(image));
        self.prefetcher.expect(images.filter(|image| !is_cached(image)).cloned().collect());
    }

    /// Empties the cache's memory, to make room for other images' features.
    pub(crate) fn forget(&mut self) {
        self.cache.iter_mut().for_each(FeatureCache::clear_memory);
    }

    /// The feature matrices of each tile of the batch. `recurs` says whether these images will be needed again.
    pub(crate) fn of(&mut self, batch: &MicroBatch, model: &Model, pass: &Pass, recurs: bool) -> Result<Vec<Vec<Var>>> {
        let engine = pass.tape.engine();
        let packed_tokens = model.packed_image_tokens(engine);
        // By image. Those that wait to be encoded together have no features yet.
        let mut features = Vec::new();
        let mut waiting = Vec::new();
        for sequence in &batch.sequences {
            for tiles in sequence.images() {
                let cached = self.cache.as_ref().map(|cache| cache.get(tiles, engine)).transpose()?.flatten();
                waiting.extend(cached.is_none().then_some(Uncached { number: features.len(), sequence, tiles }));
                features.push(cached.unwrap_or_default());
                if waiting.iter().flat_map(|image| image.tiles).map(PlacedTile::tokens).sum::<usize>() >= packed_tokens
                {
                    self.encode(std::mem::take(&mut waiting), model, pass, recurs, &mut features)?;
                }
            }
        }
        self.encode(waiting, model, pass, recurs, &mut features)?;
        Ok(features.concat())
    }

    fn encode(
        &mut self,
        images: Vec<Uncached>,
        model: &Model,
        pass: &Pass,
        recurs: bool,
        features: &mut [Vec<Vec<Var>>],
    ) -> Result<()> {
        let mut pixels = Vec::new();
        for Uncached { sequence, tiles, .. } in &images {
            let keys = tiles.iter().map(|tile| sequence.dropout_key.map(|key| random::hash(&[key, tile.start as u64])));
            let prepared = self.prefetcher.take(&tiles[0])?.into_iter().zip(keys);
            pixels.extend(prepared.map(|(tile, dropout_key)| KeyedTile { tile, dropout_key }));
        }
        let mut fresh = model.encode(pass, pixels)?.into_iter();
        for Uncached { number, tiles, .. } in images {
            features[number] = fresh.by_ref().take(tiles.len()).collect();
            if let Some(cache) = &mut self.cache {
                cache.insert(&tiles[0], &features[number], recurs)?;
            }
        }
        Ok(())
    }
}
