//! The `[data]` section.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vlft_data::{ReadOptions, text};

use super::{COUNT, Rule, SHARE};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DataSettings {
    pub(crate) train: PathBuf,
    pub(crate) validation: Option<PathBuf>,
    pub(crate) validation_split: f64,
    pub(crate) prompt: Option<String>,
    pub(crate) thinking: Option<bool>,
    pub(crate) image_column: Option<String>,
    pub(crate) prompt_column: Option<String>,
    pub(crate) answer_column: Option<String>,
    pub(crate) messages_column: Option<String>,
    pub(crate) encoding: Option<String>,
    pub(crate) allow_remote_images: bool,
    pub(crate) skip_bad_records: bool,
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
            thinking: None,
            image_column: None,
            prompt_column: None,
            answer_column: None,
            messages_column: None,
            encoding: None,
            allow_remote_images: false,
            skip_bad_records: false,
            max_length: 4096,
            max_pixels: None,
            longest_edge: None,
            shuffle: true,
        }
    }
}

impl DataSettings {
    pub(crate) fn read_options(&self) -> ReadOptions {
        let Self { prompt, image_column, prompt_column, answer_column, messages_column, encoding, .. } = self.clone();
        ReadOptions {
            prompt,
            image_column,
            prompt_column,
            answer_column,
            messages_column,
            encoding,
            allow_remote_images: self.allow_remote_images,
            ..ReadOptions::default()
        }
    }

    /// The keys for the image size. Each model family uses one of them.
    pub(crate) fn image_sizes(&self) -> [(&'static str, Option<u32>); 2] {
        [("max_pixels", self.max_pixels), ("longest_edge", self.longest_edge)]
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let is_one_layout =
            self.messages_column.is_none() || (self.prompt_column.is_none() && self.answer_column.is_none());
        vec![
            ("data.train", self.train != PathBuf::new(), "set, to a data file or folder"),
            ("data.messages_column", is_one_layout, "left out where a prompt or answer column is named"),
            (
                "data.encoding",
                self.encoding.as_deref().is_none_or(text::is_encoding),
                "a name such as \"windows-1251\" or \"shift_jis\"",
            ),
            ("data.validation_split", (0.0..1.0).contains(&self.validation_split), SHARE),
            ("data.max_length", self.max_length > 0, COUNT),
            ("data.max_pixels", self.max_pixels != Some(0), COUNT),
            ("data.longest_edge", self.longest_edge != Some(0), COUNT),
        ]
    }
}
