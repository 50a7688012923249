//! Tokenised examples, and how they are kept on the shelf.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::shelf::{Shelf, Shelved};

/// A sequence in which each image is still one token, which makes it independent of the image size.
pub(crate) struct Draft {
    pub(crate) ids: Vec<u32>,
    pub(crate) answers: Vec<Range<usize>>,
}

/// One example's drafts.
pub(crate) struct Drafts {
    words: Shelved,
    pub(crate) digest: blake3::Hash,
}

impl Drafts {
    /// A draft is stored as its numbers of tokens and of answers, the tokens, and each answer's two ends.
    pub(crate) fn shelve(drafts: &[Draft], shelf: &Arc<Shelf>) -> Result<Self> {
        let mut words = Vec::new();
        for Draft { ids, answers } in drafts {
            words.extend([ids.len() as u32, answers.len() as u32].iter().chain(ids));
            words.extend(answers.iter().flat_map(|answer| [answer.start as u32, answer.end as u32]));
        }
        let bytes = bytemuck::cast_slice::<u32, u8>(&words);
        Ok(Self { words: shelf.put(bytes)?, digest: blake3::hash(bytes) })
    }

    pub(crate) fn read(&self) -> Result<Vec<Draft>> {
        let (words, mut drafts) = (bytemuck::pod_collect_to_vec::<u8, u32>(&self.words.read()?), Vec::new());
        let mut rest = &words[..];
        while let [tokens, answers, own @ ..] = rest {
            let (ids, own) = own.split_at(*tokens as usize);
            let (ends, later) = own.split_at(2 * *answers as usize);
            let answers = ends.chunks(2).map(|ends| ends[0] as usize..ends[1] as usize).collect();
            drafts.push(Draft { ids: ids.to_vec(), answers });
            rest = later;
        }
        Ok(drafts)
    }
}
