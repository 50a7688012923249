//! Holds one answer to a JSON Schema. Reasoning that the chat template has opened stays free.

use std::sync::Arc;

use anyhow::Result;
use llguidance::Matcher;

use super::vocabulary::Vocabulary;

pub(super) struct Constraint {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
    /// The reasoning so far, until it is closed.
    reasoning: Option<Vec<u8>>,
}

impl Constraint {
    pub(super) fn new(matcher: Matcher, vocabulary: Arc<Vocabulary>, opens_reasoning: bool) -> Self {
        Self { matcher, vocabulary, reasoning: opens_reasoning.then(Vec::new) }
    }

    /// Takes the token, if it may come next. This is much quicker than a mask.
    pub(super) fn accepts(&mut self, id: u32) -> Result<bool> {
        let bytes = self.vocabulary.bytes(id);
        Ok(match &mut self.reasoning {
            _ if self.vocabulary.is_stop(id) => self.reasoning.is_none() && self.matcher.is_accepting()?,
            Some(reasoning) => {
                reasoning.extend(bytes);
                self.reasoning.take_if(|reasoning| reasoning.ends_with(b"</think>"));
                true
            }
            None => !bytes.is_empty() && self.matcher.try_consume_tokens(&[id])? == 1,
        })
    }

    /// Sets the logits of the tokens that may not come next to minus infinity.
    pub(super) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.reasoning.is_none().then(|| self.matcher.compute_mask_or_eos()).transpose()?;
        for (logit, id) in logits.iter_mut().zip(0..) {
            if !allowed.as_ref().map_or(!self.vocabulary.is_stop(id), |allowed| allowed.is_allowed(id)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}
