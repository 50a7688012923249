//! The limits that make a long example's images smaller.

use std::collections::BTreeMap;

use crate::Example;

/// Image sizes by [`images_key`].
pub type OwnImageSizes = BTreeMap<String, u32>;

/// What makes the images of a long example smaller than the others'. It depends on nothing but the images, so they are
/// the same with and without an answer.
#[derive(Clone, Default)]
pub struct ImageBudget {
    /// The most tokens that an example's images take together.
    pub max_tokens: Option<usize>,
    /// For the examples that need still smaller images, because their text is long too.
    pub own_sizes: OwnImageSizes,
}

/// The first 64 bits of a hash of the images, in hexadecimal.
pub fn images_key(example: &Example) -> String {
    let mut hasher = blake3::Hasher::new();
    example.images.iter().for_each(|image| _ = hasher.update(&image.digest));
    hasher.finalize().to_hex()[..16].to_owned()
}
