//! The `[data]` section.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{COUNT, Rule, SHARE};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DataSettings {
    pub(crate) train: PathBuf,
    pub(crate) validation: Option<PathBuf>,
    pub(crate) validation_split: f64,
    pub(crate) prompt: Option<String>,
    pub(crate) max_length: usize,
    pub(crate) max_pixels: Option<u32>,
    pub(crate) longest_edge: Option<u32>,
    pub(crate) shuffle: bool,
}

impl Default for DataSettings {
    fn default() -> Self {
        Self {
            train: PathBuf::new(),
            validation: None,
            validation_split: 0.1,
            prompt: None,
            max_length: 4096,
            max_pixels: None,
            longest_edge: None,
            shuffle: true,
        }
    }
}

impl DataSettings {
    /// The image size keys, of which each family uses one.
    pub(crate) fn image_sizes(&mut self) -> [(&'static str, &mut Option<u32>); 2] {
        [("max_pixels", &mut self.max_pixels), ("longest_edge", &mut self.longest_edge)]
    }

    /// Takes the given image size, unless one is set.
    pub(crate) fn default_image_size(&mut self, max_pixels: Option<u32>, longest_edge: Option<u32>) {
        if self.max_pixels.or(self.longest_edge).is_none() {
            (self.max_pixels, self.longest_edge) = (max_pixels, longest_edge);
        }
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        vec![
            ("data.train", self.train != PathBuf::new(), "set, to a JSONL file"),
            ("data.validation_split", (0.0..1.0).contains(&self.validation_split), SHARE),
            ("data.max_length", self.max_length > 0, COUNT),
            ("data.max_pixels", self.max_pixels != Some(0), COUNT),
            ("data.longest_edge", self.longest_edge != Some(0), COUNT),
        ]
    }
}
