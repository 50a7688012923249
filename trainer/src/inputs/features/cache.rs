//! Caches a frozen vision tower's features, so that the tower runs once for each image and not once an epoch.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vlft_data::PlacedTile;
use vlft_ops::{Engine, Var};
use vlft_weights::files;

/// Of the files in a shared folder. A run deletes only those without it.
const SHARED_EXTENSION: &str = ".features";

/// Where a cache has its files.
pub(crate) enum Folder {
    /// The run's own, for what does not fit in memory.
    Own(PathBuf),
    /// `train.feature_cache`, which gets all features, for later runs.
    Shared(PathBuf),
}

pub(crate) struct FeatureCache {
    /// The number of feature matrices for each tile, and their width. A matrix is [the tile's tokens, width].
    shape: [usize; 2],
    /// Each image's matrices, tile by tile, under [`PlacedTile::image_key`].
    memory: HashMap<[u8; 32], Vec<f32>>,
    free_memory: usize,
    disk: Option<Disk>,
    /// `None` once no more files may be written.
    free_disk: Option<usize>,
}

struct Disk {
    folder: PathBuf,
    is_shared: bool,
    /// A hash of all that features depend on, apart from the image and its size. It is part of each file's name.
    context: blake3::Hash,
}

impl FeatureCache {
    /// `context` names the weights, the preprocessing and the arithmetic. Files from another context are never read.
    pub(crate) fn new(
        context: &str,
        shape: [usize; 2],
        memory_bytes: usize,
        folder: Folder,
        ranks: usize,
    ) -> Result<Self> {
        let (folder, is_shared) = match folder {
            Folder::Own(folder) => (folder, false),
            Folder::Shared(folder) => (folder, true),
        };
        if is_shared {
            files::create_folder(&folder).context("train.feature_cache")?;
        }
        // Half of the space that is free without the cache, which leaves room for checkpoints. Ranks may share a disk.
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let used: u64 = entries.flat_map(|entry| entry.metadata()).map(|file| file.len()).sum();
        let free = folder.ancestors().take(2).find_map(|place| rustix::fs::statvfs(place).ok());
        let free_disk = free.map(|free| ((free.f_bavail * free.f_frsize).saturating_sub(used) / 2) as usize / ranks);
        let disk = Some(Disk { folder, is_shared, context: blake3::hash(context.as_bytes()) });
        Ok(Self { disk, free_disk, ..Self::in_memory(shape, memory_bytes) })
    }

    pub(crate) fn in_memory(shape: [usize; 2], bytes: usize) -> Self {
        Self { shape, memory: HashMap::new(), free_memory: bytes, disk: None, free_disk: None }
    }

    /// Whether `name` is that of a file in a run's own folder.
    pub(crate) fn owns(name: &str) -> bool {
        blake3::Hash::from_hex(name).is_ok()
    }

    /// Whether `name` is that of a file in a shared folder.
    pub(crate) fn owns_shared(name: &str) -> bool {
        name.strip_suffix(SHARED_EXTENSION).is_some_and(Self::owns)
    }

    pub(super) fn clear_memory(&mut self) {
        self.free_memory += self.memory.drain().map(|(_, values)| size_of_val(&values[..])).sum::<usize>();
    }

    fn path(&self, tile: &PlacedTile) -> Option<PathBuf> {
        let Disk { folder, is_shared, context } = self.disk.as_ref()?;
        let extension = if *is_shared { SHARED_EXTENSION } else { "" };
        Some(folder.join(format!("{}{extension}", blake3::keyed_hash(context.as_bytes(), &tile.image_key()))))
    }

    pub(super) fn contains(&self, tile: &PlacedTile) -> bool {
        self.memory.contains_key(&tile.image_key()) || self.path(tile).is_some_and(|path| path.exists())
    }

    /// The features of all of one image's `tiles`.
    pub(super) fn get(&self, tiles: &[PlacedTile], engine: &Engine) -> Result<Option<Vec<Vec<Var>>>> {
        let tile = &tiles[0];
        let [levels, width] = self.shape;
        let expected = tiles.iter().map(PlacedTile::tokens).sum::<usize>() * levels * width;
        let values = self.memory.get(&tile.image_key()).map(Cow::from).or_else(|| self.read(tile).map(Cow::from));
        let Some(values) = values.filter(|values| values.len() == expected) else { return Ok(None) };
        let mut rest = &values[..];
        let mut matrix = |tile: &PlacedTile| {
            let matrix_values = rest.split_off(..tile.tokens() * width).unwrap_or_default();
            Ok(Var::constant(engine.tensor_from(matrix_values, (tile.tokens(), width))?))
        };
        tiles.iter().map(|tile| (0..levels).map(|_| matrix(tile)).collect()).collect::<Result<_>>().map(Some)
    }

    /// A file is a checksum and the values. One that a crash left incomplete, or that another run is writing, counts as
    /// absent.
    fn read(&self, tile: &PlacedTile) -> Option<Vec<f32>> {
        let bytes = fs::read(self.path(tile)?).ok()?;
        let (checksum, values) = bytes.split_first_chunk::<32>()?;
        (blake3::hash(values) == *checksum).then(|| bytemuck::pod_collect_to_vec(values))
    }

    /// A shared folder gets all features. The run's own gets those that do not fit in memory, if the image `recurs`.
    pub(super) fn insert(&mut self, tile: &PlacedTile, features: &[Vec<Var>], recurs: bool) -> Result<()> {
        let bytes = features.iter().flatten().map(|var| var.value().elem_count() * size_of::<f32>()).sum();
        let fits = bytes <= self.free_memory;
        let is_wanted = (recurs && !fits) || self.disk.as_ref().is_some_and(|disk| disk.is_shared);
        let file = self.free_disk.filter(|_| is_wanted).zip(self.path(tile));
        if !fits && file.is_none() {
            return Ok(());
        }
        let values = features.iter().flatten().map(Var::to_vec).collect::<Result<Vec<_>, _>>()?.concat();
        if let Some((free, path)) = file {
            self.free_disk = free.checked_sub(bytes).filter(|_| write(&path, &values));
            if self.free_disk.is_none() {
                let folder = path.parent().unwrap_or(&path).display();
                log::warn!(
                    target: vlft_weights::OF_THIS_MACHINE,
                    "{folder} can take no more vision features; the rest are computed again in each epoch"
                );
            }
        }
        if fits {
            self.free_memory -= bytes;
            self.memory.insert(tile.image_key(), values);
        }
        Ok(())
    }
}

fn write(path: &Path, values: &[f32]) -> bool {
    let values = bytemuck::cast_slice(values);
    let bytes = [blake3::hash(values).as_bytes(), values].concat();
    path.parent().is_some_and(|folder| files::create_folder(folder).is_ok()) && fs::write(path, bytes).is_ok()
}

#[cfg(test)]
mod tests {
    use vlft_data::ImageFile;

    use super::*;

    #[test]
    fn all_ranks_together_leave_half_of_the_disk() {
        let output = tempfile::tempdir().unwrap();
        let [alone, among_four] = [1, 4].map(|ranks| {
            FeatureCache::new("", [1, 1], 0, Folder::Own(output.path().join("a")), ranks).unwrap().free_disk.unwrap()
        });
        assert!(among_four < alone / 3);
    }

    #[test]
    fn what_does_not_fit_in_memory_is_read_back_from_the_disk_if_it_is_whole_and_of_this_context() {
        let output = tempfile::tempdir().unwrap();
        let engine = Engine::cpu();
        let open = |context| {
            FeatureCache::new(context, [2, 3], 2 * 2 * 2 * 3 * 4, Folder::Own(output.path().join("cache")), 1).unwrap()
        };
        let image = |number| ImageFile {
            path: Path::new("a.png").into(),
            size: [1, 1],
            digest: [number; 32],
            origin: Default::default(),
            crop: None,
        };
        let tile = |number, index| PlacedTile {
            start: 0,
            grid: [1, 2],
            image: image(number),
            image_size: 64,
            variant: Default::default(),
            index,
        };
        let values = |number: u8| Vec::from_iter((0..24).map(|index| f32::from(number * 24 + index)));
        let found = |cache: &FeatureCache, number| {
            let tiles = [0, 1].map(|index| tile(number, index));
            let features = cache.get(&tiles, &engine).unwrap()?;
            Some(features.iter().flatten().flat_map(|var| var.to_vec().unwrap()).collect())
        };
        let mut cache = open("bf16");
        for (number, recurs) in [(0, true), (1, true), (2, false)] {
            let matrices = Vec::from_iter(
                values(number).chunks(6).map(|matrix| Var::constant(engine.tensor(matrix.to_vec(), (2, 3)).unwrap())),
            );
            cache.insert(&tile(number, 0), &Vec::from_iter(matrices.chunks(2).map(<[Var]>::to_vec)), recurs).unwrap();
        }
        assert_eq!([0, 1, 2].map(|number| found(&cache, number)), [Some(values(0)), Some(values(1)), None]);
        assert_eq!([0, 1].map(|number| found(&open("bf16"), number)), [None, Some(values(1))]);
        assert_eq!(found(&open("f32"), 1), None);
        assert!((0..2).all(|number| !cache.contains(&PlacedTile { image_size: 32, ..tile(number, 0) })));
        let mut bytes = fs::read(cache.path(&tile(1, 0)).unwrap()).unwrap();
        bytes[40] ^= 1;
        fs::write(cache.path(&tile(1, 0)).unwrap(), bytes).unwrap();
        assert_eq!(found(&cache, 1), None);
    }
}
