//! Guesses how an answer goes on, by looking up its last tokens in texts that it is likely to repeat.
//!
//! The model checks a draft in one pass, and keeps only the tokens that it would have chosen itself.

use std::sync::Arc;

/// A longer match than this says no more about what follows.
const LONGEST_MATCH: usize = 32;
/// A draft has this many tokens for each one that matched, so that a poor guess wastes little.
const TOKENS_PER_MATCH: usize = 2;

/// The texts that an answer's drafts are copied from, beside the answer itself.
#[derive(Clone, Default)]
pub(super) struct DraftSources {
    /// In scoring, the right answer.
    pub(super) expected: Vec<u32>,
    /// Answers from the training data, which have the same keys and punctuation, and some of the same values.
    pub(super) known: Arc<[Vec<u32>]>,
}

impl DraftSources {
    /// Up to `most` tokens that may follow `answer`.
    pub(super) fn draft(&self, answer: &[u32], most: usize) -> Vec<u32> {
        if let Some(rest) = self.expected.strip_prefix(answer) {
            return rest[..most.min(rest.len())].to_vec();
        }
        let texts = [&self.expected[..]].into_iter().chain(self.known.iter().map(Vec::as_slice)).chain([answer]);
        let mut best_score = (0, 0);
        let mut best_rest: &[u32] = &[];
        for (text, end) in texts.flat_map(|text| (1..text.len()).map(move |end| (text, end))) {
            let pairs = text[..end].iter().rev().zip(answer.iter().rev()).take(LONGEST_MATCH);
            // Of equal matches, the one that is about as far into its text is most likely the same field.
            let score = (pairs.take_while(|(a, b)| a == b).count(), usize::MAX - end.abs_diff(answer.len()));
            if score > best_score {
                best_score = score;
                best_rest = &text[end..];
            }
        }
        best_rest.iter().copied().take(most.min(TOKENS_PER_MATCH * best_score.0)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(expected: &str, known: &[&str], answer: &str) -> String {
        let ids = |text: &str| text.chars().map(u32::from).collect::<Vec<_>>();
        let sources = DraftSources { expected: ids(expected), known: known.iter().map(|text| ids(text)).collect() };
        sources.draft(&ids(answer), 8).into_iter().flat_map(char::from_u32).collect()
    }

    #[test]
    fn a_draft_follows_the_expected_answer_and_finds_its_place_again_after_a_miss() {
        let expected = "a=12;b=345;c=6789;";
        assert_eq!(draft(expected, &[], "a"), "=12;b=34");
        assert_eq!(draft(expected, &[], "a=X"), "");
        assert_eq!(draft(expected, &[], "a=XX;"), "b=");
        assert_eq!(draft(expected, &[], "a=XX;b=YY;"), "c=");
        assert_eq!(draft(expected, &[], "a=XX;b=3"), "45;c=678");
        assert_eq!(draft(expected, &[], expected), "");
    }

    #[test]
    fn without_an_expected_answer_it_comes_from_known_ones_and_from_the_text_so_far() {
        assert_eq!(draft("", &["shop=Acme;", "shop=Bolt;"], "shop=B"), "olt;");
        assert_eq!(draft("", &[], "item=1;it"), "em=1");
    }
}
