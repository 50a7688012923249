//! drafts.json: the tokens of some training answers, from which generation guesses ahead.
//!
//! It lies beside the adapter and not in it, so that sharing an adapter shares no training data.

use std::path::Path;

use anyhow::Result;
use vlft_data::{Dataset, Processor};
use vlft_weights::files;

pub(super) const FILE: &str = "drafts.json";
/// Each decode step searches them all.
const MOST_TOKENS: usize = 1 << 16;

pub(crate) fn write(output: &Path, train: &Dataset, processor: &Processor) -> Result<()> {
    let mut answers = Vec::new();
    let mut tokens = 0;
    for example in &train.examples {
        let answer = processor.question(example)?.answer;
        tokens += 1 + answer.len();
        if tokens > MOST_TOKENS {
            break;
        }
        answers.push(answer);
    }
    files::write(&output.join(FILE), &serde_json::to_vec(&answers)?)
}

/// Drafts only save time, so a file that is missing, damaged or of another vocabulary gives none.
pub(crate) fn read(output: &Path, vocab_size: usize) -> Vec<Vec<u32>> {
    let mut answers: Vec<Vec<u32>> = files::read_json(&output.join(FILE)).unwrap_or_default();
    answers.retain(|answer| answer.iter().all(|&id| (id as usize) < vocab_size));
    answers
}
