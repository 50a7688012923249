//! The settings with which records are read.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The config's `data` keys of the same names, and what an earlier run has settled.
#[derive(Clone, Default)]
pub struct ReadOptions {
    pub prompt: Option<String>,
    pub image_column: Option<String>,
    pub prompt_column: Option<String>,
    pub answer_column: Option<String>,
    /// `data.answer_column` where it is a list: the columns that are the answer's fields.
    pub field_columns: Vec<String>,
    pub messages_column: Option<String>,
    pub image_root: Option<PathBuf>,
    pub encoding: Option<String>,
    pub allow_remote_images: bool,
    /// The prompt and system message that an adapter was trained with. They complete a record that lacks them.
    pub recorded: Request,
    /// Keeps an answer that should be JSON and is not, as runs of format version 1 did.
    pub keeps_broken_json: bool,
    /// Reads only the questions, so that a record's last answer may be missing or wrong.
    pub ignores_answers: bool,
}

impl ReadOptions {
    pub(crate) fn names_answer(&self) -> bool {
        self.answer_column.is_some() || !self.field_columns.is_empty()
    }

    /// `data.image_column = ""` says that the records are meant to have no image, whatever they seem to name.
    pub(crate) fn is_text_only(&self) -> bool {
        self.image_column.as_deref() == Some("")
    }
}

/// The text with which a model is asked about an image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// In the syntax of `data.prompt`: with `<image>` for each image, unless all images come first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
}
