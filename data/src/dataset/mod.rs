//! Checked examples.

mod answer_checks;
mod faults;
mod reading;
mod split;

use std::sync::Arc;

use crate::ImageFile;
use crate::texts::Texts;
use crate::tokenized::TokenizedExample;
pub use faults::Faults;
pub use reading::ReadOptions;
pub use split::Digests;

/// A checked record. Its tokens and pixels stay on the disk.
pub struct Example {
    /// `file:line`
    pub place: String,
    pub images: Vec<ImageFile>,
    pub(crate) tokenized_sequences: TokenizedExample,
    pub(crate) texts: Texts,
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

    pub fn filtered(&self, keeps: impl Fn(&Example) -> bool) -> Self {
        Self { examples: self.examples.iter().filter(|example| keeps(example)).cloned().collect() }
    }

    /// Covers all that training sees of the examples (tokens, labels, image bytes, order), and no path.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for example in &self.examples {
            hasher.update(example.tokenized_sequences.digest.as_bytes());
            for image in &example.images {
                hasher.update(&image.digest);
            }
        }
        hasher.finalize().to_hex().to_string()
    }
}
