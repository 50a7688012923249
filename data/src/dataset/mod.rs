//! A list of checked examples.

mod answer_checks;
mod box_checks;
mod documents;
mod faults;
mod findings;
mod image_paths;
mod reading;
mod split;
mod survey;

use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use crate::{Example, Request};
pub use documents::Documents;
pub use faults::Faults;
pub use split::Digests;
pub use survey::Survey;

#[derive(Clone, Default)]
pub struct Dataset {
    pub examples: Vec<Arc<Example>>,
    /// Empty unless the data set is as [`Dataset::read`] returned it.
    pub description: Description,
}

/// What reading found out about a data set's files. Where those differ, each text has its alternatives between `;`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Description {
    /// The file format and the records' layout, such as "CSV, with a column for each field".
    pub layout: String,
    /// The top-level keys of the answers that are JSON objects, in the order in which they first appear.
    pub fields: Vec<String>,
    /// The rule by which image files are found, such as "start at the data file". Empty if there are none.
    pub image_paths: String,
}

impl Description {
    fn add(&mut self, layout: String, image_paths: Option<String>) {
        for (all, new) in [(&mut self.layout, Some(layout)), (&mut self.image_paths, image_paths)] {
            if let Some(new) = new.filter(|new| !all.split("; ").any(|old| old == new)) {
                *all = if all.is_empty() { new } else { format!("{all}; {new}") };
            }
        }
    }
}

impl FromIterator<Arc<Example>> for Dataset {
    fn from_iter<T: IntoIterator<Item = Arc<Example>>>(examples: T) -> Self {
        Self { examples: examples.into_iter().collect(), description: Description::default() }
    }
}

impl Dataset {
    /// Formats `lines` as an indented list, to follow the colon of a message.
    pub fn list(lines: &[String]) -> String {
        lines.iter().map(|line| format!("\n  {line}")).collect()
    }

    pub fn len(&self) -> usize {
        self.examples.len()
    }

    pub fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    pub fn filtered(&self, keeps: impl Fn(&Example) -> bool) -> Self {
        self.examples.iter().filter(|example| keeps(example)).cloned().collect()
    }

    /// A hash of all that training sees (tokens, labels, image bytes, order). File paths do not affect it.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for example in &self.examples {
            hasher.update(example.tokens.digest.as_bytes());
            for image in &example.images {
                hasher.update(&image.digest);
            }
        }
        hasher.finalize().to_hex().to_string()
    }

    /// The prompt and the system message. Each is `None` unless all examples have the same.
    pub fn shared_request(&self) -> Result<Request> {
        let mut requests = self.examples.iter().map(|example| example.request());
        let mut shared = requests.next().transpose()?.unwrap_or_default();
        for request in requests {
            let Request { prompt, system } = request?;
            shared.prompt.take_if(|text| prompt.as_ref() != Some(text));
            shared.system.take_if(|text| system.as_ref() != Some(text));
        }
        Ok(shared)
    }
}
