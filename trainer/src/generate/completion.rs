//! An answer as it grows.

use vlft_ops::Token;

use super::generator::{FinishReason, TokenEvent};

#[derive(Default)]
pub(crate) struct Completion {
    /// Without the stop token.
    pub(crate) tokens: Vec<Token>,
    pub(super) stop: Option<Token>,
    pub(crate) finish: Option<FinishReason>,
    /// The forward passes that it has taken.
    pub(crate) passes: usize,
}

impl Completion {
    pub(crate) fn extend(&mut self, event: &TokenEvent) {
        self.tokens.extend(event.choices.iter().map(|choice| choice.token));
        self.stop = self.tokens.pop_if(|_| event.finish == Some(FinishReason::Stop));
        self.finish = event.finish;
        self.passes += 1;
    }

    pub(crate) fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        self.finish == Some(FinishReason::CutOff)
    }
}
