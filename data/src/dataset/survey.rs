//! What can be known of a data set before a model is chosen.

use std::path::Path;

use anyhow::Result;

use super::{Dataset, Description, Faults};
use crate::{ReadOptions, Request, Split};

/// Stands in for the question of a record that has none.
const NO_QUESTION: &str = "(no question)";

pub struct Survey {
    pub description: Description,
    /// The number of good records.
    pub examples: usize,
    pub faults: Faults,
    /// The width and height of each image and page.
    pub image_sizes: Vec<[u32; 2]>,
    /// How many of them are at least two thirds margin. 0 if coordinates rule trimming out.
    pub mostly_blank: usize,
    /// Some record seems to have coordinates, so no image may be cropped or moved.
    pub has_coordinates: bool,
    /// Some records have no question, and the options have no prompt for them.
    pub needs_prompt: bool,
}

impl Survey {
    /// Reads and checks the training records as [`Dataset::read_all`] does, but for what depends on a model.
    pub fn of(paths: &[impl AsRef<Path>], options: &ReadOptions) -> Result<Self> {
        let recorded = Request { prompt: Some(NO_QUESTION.into()), system: None };
        let (dataset, faults) =
            Dataset::read_with(paths, Split::Train, &ReadOptions { recorded, ..options.clone() }, None)?;
        let mut needs_prompt = false;
        for example in &dataset.examples {
            needs_prompt = needs_prompt || example.texts.read()?.0.prompt.as_deref() == Some(NO_QUESTION);
        }
        let images = dataset.examples.iter().flat_map(|example| &example.images);
        let has_coordinates = dataset.examples.iter().any(|example| example.may_have_coordinates());
        let area = |[width, height]: [u32; 2]| u64::from(width) * u64::from(height);
        Ok(Self {
            examples: dataset.len(),
            image_sizes: images.clone().map(|image| image.size).collect(),
            mostly_blank: images
                .filter(|image| !has_coordinates && 3 * area(image.cropped_size()) <= area(image.size))
                .count(),
            has_coordinates,
            description: dataset.description,
            faults,
            needs_prompt,
        })
    }
}
