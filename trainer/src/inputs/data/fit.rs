//! Chooses the image sizes at which the examples fit. An example that fits as it is keeps its images as they are.

use std::sync::Arc;

use anyhow::Result;
use vlft_data::{Example, SizeLimit, images_key};

use super::{Data, Size};

/// `data.max_image_tokens` leaves room for the text of this percentage of the examples.
const ORDINARY_TEXT_PERCENT: usize = 95;
/// To save memory, the longest example loses at least one token in this many at a time.
const SHRINK_DIVISOR: usize = 20;
const NAMED_EXAMPLES: usize = 3;

/// An example at the largest image size at which it is within a length, or else at the smallest that it may have.
pub(super) struct Fit {
    pub(super) example: Arc<Example>,
    pub(super) counts: Size,
    image_size: u32,
    is_shrunk: bool,
}

impl Data {
    pub(super) fn fit_each(&self, length: usize) -> Result<Vec<Fit>> {
        let fit = |example: &Arc<Example>| {
            let current = self.processor.image_size_of(example)?;
            let counts = self.size_at(example, current)?;
            let mut fit = Fit { example: example.clone(), counts, image_size: current, is_shrunk: false };
            let can_shrink = self.freedom.may_shrink && counts.images > 0;
            for image_size in self.processor.image_sizes_from(current).skip(1) {
                if !can_shrink || fit.counts.longest_sequence <= length {
                    break;
                }
                fit = Fit { counts: self.size_at(example, image_size)?, image_size, is_shrunk: true, ..fit };
            }
            Ok(fit)
        };
        self.examples().map(fit).collect()
    }

    /// Makes the processor show each example at most at the size of its fit. `purpose` gets a shrunk example's place.
    pub(super) fn adopt(&mut self, mut fits: Vec<Fit>, length: usize, purpose: impl Fn(&str) -> String) -> Result<()> {
        let Some(first) = fits.iter().find(|fit| fit.is_shrunk) else { return Ok(()) };
        self.lowered_for = Some(purpose(&first.example.place));
        fits.retain(|fit| fit.counts.images > 0);
        if self.freedom.chooses_max_tokens {
            let chosen = self.image_tokens_for(&fits, length)?;
            let max_tokens = &mut self.processor.image_budget.max_tokens;
            *max_tokens = Some(max_tokens.map_or(chosen, |earlier| earlier.min(chosen)));
        }
        for Fit { example, image_size, .. } in &fits {
            if self.processor.image_size_of(example)? > *image_size {
                self.processor.image_budget.own_sizes.insert(images_key(example), *image_size);
            }
        }
        if self.freedom.chooses_size {
            self.lower_common_size(&fits)?;
        }
        Ok(())
    }

    /// What an ordinary text leaves of `length`, but no less than the images of an example that was not shrunk.
    fn image_tokens_for(&self, fits: &[Fit], length: usize) -> Result<usize> {
        let mut texts = Vec::new();
        let mut most_kept = 1;
        for fit in fits {
            let image_tokens = self.processor.image_tokens(&fit.example, fit.image_size)?;
            texts.push(fit.counts.longest_sequence.saturating_sub(image_tokens));
            most_kept = most_kept.max(if fit.is_shrunk { 0 } else { image_tokens });
        }
        let (_, ordinary_text, _) = texts.select_nth_unstable((fits.len() - 1) * ORDINARY_TEXT_PERCENT / 100);
        Ok(length.saturating_sub(*ordinary_text).max(most_kept))
    }

    /// A server knows only the common size. So it follows the majority down, as far as that changes no example.
    fn lower_common_size(&mut self, fits: &[Fit]) -> Result<()> {
        let processor = &self.processor;
        let sizes = fits.iter().map(|fit| processor.image_size_of(&fit.example)).collect::<Result<Vec<_>>>()?;
        let mut common = processor.image_size;
        'lowering: for smaller in processor.image_sizes_from(common).skip(1) {
            if 2 * sizes.iter().filter(|&&size| size < common).count() <= sizes.len() {
                break;
            }
            for (Fit { example, .. }, _) in fits.iter().zip(&sizes).filter(|(_, size)| **size >= common) {
                if processor.image_tokens(example, smaller)? != processor.image_tokens(example, common)? {
                    break 'lowering;
                }
            }
            common = smaller;
        }
        self.processor.image_size = common;
        self.processor.image_budget.own_sizes.retain(|_, size| *size < common);
        Ok(())
    }

    /// Shortens the longest examples whose images can still shrink, to save memory. Returns false if there are none.
    pub(crate) fn shrink_images(&mut self) -> Result<bool> {
        let mut longest = None;
        for example in self.examples().filter(|example| self.freedom.may_shrink && !example.images.is_empty()) {
            let size = self.processor.image_size_of(example)?;
            if self.processor.image_sizes_from(size).nth(1).is_some() {
                longest = longest.max(Some(self.size_at(example, size)?.longest_sequence));
            }
        }
        let Some(longest) = longest else { return Ok(false) };
        let length = longest - longest.div_ceil(SHRINK_DIVISOR);
        self.adopt(self.fit_each(length)?, length, |_| "the run fits in memory".into())?;
        Ok(true)
    }

    /// Warns if images had to be made smaller, or the size is below the model's least.
    pub(crate) fn warn_of_image_size(&self) {
        let common = self.processor.image_size;
        let SizeLimit { key, default, least, unit } = self.processor.size_limit();
        let reason = self.lowered_for.as_ref().map_or_else(String::new, |purpose| format!(", so that {purpose}"));
        if self.freedom.chooses_size && common < default {
            log::warn!(
                "lowered data.{key} from the model's {default} to {common}{reason}; serve the model at the same size"
            );
        } else if common < least {
            log::warn!(
                "data.{key} = {common} is below the model's least, {least}, and leaves little to see; it is {unit}"
            );
        }
        let Some(max_tokens) = self.processor.image_budget.max_tokens else { return };
        let shrunk = Vec::from_iter(self.examples().filter_map(|example| {
            Some((&example.place, self.processor.image_size_of(example).ok().filter(|&size| size < common)?))
        }));
        if !shrunk.is_empty() {
            let named = shrunk.iter().take(NAMED_EXAMPLES).map(|(place, size)| format!("{place} at {size}"));
            log::warn!(
                "{} of {} examples get a smaller image size than the others' {common}{reason}: {}{}. eval and generate \
                 show them alike, with data.max_image_tokens = {max_tokens}; another server does not",
                shrunk.len(),
                self.examples().count(),
                Vec::from_iter(named).join(", "),
                if shrunk.len() > NAMED_EXAMPLES { ", and more" } else { "" },
            );
        }
    }
}
