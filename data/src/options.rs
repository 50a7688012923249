//! The settings with which records are read.

use serde::{Deserialize, Serialize};

/// The config's `data` keys of the same names, and what an earlier run has settled.
#[derive(Clone, Default)]
pub struct ReadOptions {
    pub prompt: Option<String>,
    pub image_column: Option<String>,
    pub prompt_column: Option<String>,
    pub answer_column: Option<String>,
    pub messages_column: Option<String>,
    pub encoding: Option<String>,
    pub allow_remote_images: bool,
    /// The prompt and system message that an adapter was trained with. They complete a record that lacks them.
    pub recorded: Request,
    /// Keeps an answer that should be JSON and is not, as runs of format version 1 did.
    pub keeps_broken_json: bool,
}

/// The text with which a model is asked about an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// In the syntax of `data.prompt`: with `<image>` for each image, unless all images come first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}
