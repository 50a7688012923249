//! Tokenised examples, and how they are kept in the spill file.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::spill_file::{SpillFile, Spilled};

/// A sequence in which each image is still one token, which makes it independent of the image size.
pub(crate) struct TokenizedSequence {
    pub(crate) ids: Vec<u32>,
    pub(crate) answers: Vec<Range<usize>>,
}

/// One example's sequences.
pub(crate) struct TokenizedExample {
    words: Spilled,
    pub(crate) digest: blake3::Hash,
}

impl TokenizedExample {
    /// A sequence is stored as its numbers of tokens and of answers, the tokens, and each answer's two ends.
    pub(crate) fn spill(tokenized_sequences: &[TokenizedSequence], spill_file: &Arc<SpillFile>) -> Result<Self> {
        let mut words = Vec::new();
        for TokenizedSequence { ids, answers } in tokenized_sequences {
            words.extend([ids.len() as u32, answers.len() as u32].iter().chain(ids));
            words.extend(answers.iter().flat_map(|answer| [answer.start as u32, answer.end as u32]));
        }
        let bytes = bytemuck::cast_slice::<u32, u8>(&words);
        Ok(Self { words: spill_file.put(bytes)?, digest: blake3::hash(bytes) })
    }

    pub(crate) fn read(&self) -> Result<Vec<TokenizedSequence>> {
        let words = bytemuck::pod_collect_to_vec::<u8, u32>(&self.words.read()?);
        let mut tokenized_sequences = Vec::new();
        let mut rest = &words[..];
        while let [tokens, answers, rest_of_words @ ..] = rest {
            let (ids, rest_of_words) = rest_of_words.split_at(*tokens as usize);
            let (ends, later) = rest_of_words.split_at(2 * *answers as usize);
            let answers = ends.chunks(2).map(|ends| ends[0] as usize..ends[1] as usize).collect();
            tokenized_sequences.push(TokenizedSequence { ids: ids.to_vec(), answers });
            rest = later;
        }
        Ok(tokenized_sequences)
    }
}
