//! Where packed sequences start, on the device. Layers share a packing, so the latest ones are kept.

use std::collections::VecDeque;
use std::iter::once;
use std::sync::Arc;

use super::{Buffer, Gpu, Result, lock};
use crate::Segment;

/// More than a step has: the decoder's, its last layer's, and the vision tower's windows and images.
const REMEMBERED: usize = 16;

pub(super) type Packings = VecDeque<(Vec<Segment>, Arc<Buffer<u32>>)>;

impl Gpu {
    /// Where each segment's queries start and the last one's end, and then the same for their keys.
    pub(super) fn starts_of(&self, segments: &[Segment]) -> Result<Arc<Buffer<u32>>> {
        let starts = |rows: fn(&Segment) -> usize| {
            once(0).chain(segments.iter().scan(0, move |end, segment| {
                *end += rows(segment) as u32;
                Some(*end)
            }))
        };
        let mut packings = lock(&self.packings);
        let known = packings.iter().position(|(known, _)| known == segments).and_then(|at| packings.remove(at));
        let offsets = match known {
            Some((_, offsets)) => offsets,
            None => Arc::new(
                self.upload(&Vec::from_iter(starts(|segment| segment.queries).chain(starts(|segment| segment.keys))))?,
            ),
        };
        packings.push_front((segments.to_vec(), offsets.clone()));
        packings.truncate(REMEMBERED);
        Ok(offsets)
    }
}
