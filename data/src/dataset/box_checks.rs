//! Holds the answers' boxes against the coordinates that the model's family uses.

use anyhow::Result;

use super::Dataset;
use crate::{Coordinates, Example, Processor};

const THOUSANDTHS: u16 = 1000;

impl Dataset {
    /// Warns of boxes that are likely in the pixels of the image's file, where the model takes them for something
    /// else. It depends on the image size, so that must have been settled.
    pub fn warn_of_boxes(&self, processor: &Processor) -> Result<()> {
        let Some(coordinates) = processor.coordinates else { return Ok(()) };
        let mut doubts = Vec::new();
        for example in &self.examples {
            doubts.extend(doubt(example, coordinates, processor)?.map(|doubt| (&example.place, doubt)));
        }
        if let Some((place, doubt)) = doubts.first() {
            log::warn!("the boxes in {} answers may be misplaced: in {place}, {doubt}", doubts.len());
        }
        Ok(())
    }
}

fn doubt(example: &Example, coordinates: Coordinates, processor: &Processor) -> Result<Option<String>> {
    let Some(largest) = example.texts.largest_coordinate.filter(|_| !example.images.is_empty()) else {
        return Ok(None);
    };
    let Coordinates::ResizedPixels { token_side } = coordinates else {
        return Ok((largest > THOUSANDTHS).then(|| {
            format!("a coordinate is {largest}, but this model's go from 0 to 1000 along each side; scale them to that")
        }));
    };
    let sequence = processor.sequences(example)?.pop().unwrap_or_default();
    Ok(sequence.tiles.iter().find_map(|tile| {
        let [width, height] = tile.image.size.map(|length| length as usize);
        let [seen_height, seen_width] = tile.grid.map(|tokens| tokens * token_side);
        // Rounding to whole tokens moves an edge by half a token at most.
        let is_scaled = 2 * width.abs_diff(seen_width).max(height.abs_diff(seen_height)) > token_side;
        is_scaled.then(|| {
            format!(
                "the image is scaled from {width} x {height} to {seen_width} x {seen_height}, and this model's \
                 coordinates are pixels of the scaled image; unless the answer's are too, resize the image and its \
                 boxes to that size, or change data.{}",
                processor.size_limit().key
            )
        })
    }))
}
