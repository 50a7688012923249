//! Uploads the offsets of packed sequences. All layers use the same offsets, so the latest uploads are cached.

use std::collections::VecDeque;
use std::iter::once;
use std::sync::Arc;

use super::{Buffer, Gpu, Result, lock};
use crate::Segment;

/// More packings than a step uses: the decoder's, its last layer's, and the vision encoder's windows and images.
const CACHED_PACKINGS: usize = 16;

pub(super) type Packings = VecDeque<(Vec<u32>, Arc<Buffer<u32>>)>;

impl Gpu {
    /// [2, segments + 1]: the row at which each segment starts and the last one ends, for queries and then for keys.
    pub(super) fn starts_of(&self, segments: &[Segment]) -> Result<Arc<Buffer<u32>>> {
        let starts = |rows: fn(&Segment) -> usize| {
            once(0).chain(segments.iter().scan(0, move |end, segment| {
                *end += rows(segment) as u32;
                Some(*end)
            }))
        };
        self.upload_once(starts(|segment| segment.queries).chain(starts(|segment| segment.keys)).collect())
    }

    pub(super) fn upload_once(&self, rows: Vec<u32>) -> Result<Arc<Buffer<u32>>> {
        let mut packings = lock(&self.packings);
        let cached = packings.iter().position(|(cached, _)| *cached == rows).and_then(|at| packings.remove(at));
        let offsets = match cached {
            Some((_, offsets)) => offsets,
            None => Arc::new(self.upload(&rows)?),
        };
        packings.push_front((rows, offsets.clone()));
        packings.truncate(CACHED_PACKINGS);
        Ok(offsets)
    }
}
