//! Checked examples.

use std::sync::Arc;

use crate::drafts::Drafts;
use crate::{ImageFile, random};

/// A checked record. Its tokens and pixels stay on the disk.
pub struct Example {
    /// `file:line`
    pub place: String,
    pub images: Vec<ImageFile>,
    pub(crate) drafts: Drafts,
}

#[derive(Clone, Default)]
pub struct Dataset {
    pub examples: Vec<Arc<Example>>,
}

impl Dataset {
    /// Faults, one on a line.
    pub fn list(faults: &[String]) -> String {
        faults.iter().map(|line| format!("\n  {line}")).collect()
    }

    pub fn len(&self) -> usize {
        self.examples.len()
    }

    pub fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    /// The rest, and a seeded `share` rounded up, both in file order.
    pub fn split(&self, share: f64, seed: u64) -> (Self, Self) {
        // Without the margin, 0.07 of 100 would be 8.
        let count = ((self.len() as f64 * share - 1e-9).ceil() as usize).max(usize::from(share > 0.0));
        let mut order = random::permutation(self.len(), random::key(seed, "split"));
        let (held_out, rest) = order.split_at_mut(count.min(self.len()));
        let pick = |indices: &mut [usize]| {
            indices.sort_unstable();
            Self { examples: indices.iter().map(|&index| self.examples[index].clone()).collect() }
        };
        (pick(rest), pick(held_out))
    }

    /// Covers all that training sees of the examples (tokens, labels, image bytes, order), and no path.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for example in &self.examples {
            hasher.update(example.drafts.digest.as_bytes());
            for image in &example.images {
                hasher.update(&image.digest);
            }
        }
        hasher.finalize().to_hex().to_string()
    }
}
