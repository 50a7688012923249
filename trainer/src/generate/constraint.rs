//! Holds one answer to a JSON Schema. Reasoning before it stays free.

use std::sync::Arc;

use anyhow::Result;
use llguidance::Matcher;

use super::vocabulary::Vocabulary;

pub(super) struct Constraint {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
    /// The reasoning so far, until it is closed.
    reasoning: Option<Vec<u8>>,
    /// Before the first token: the one that would open reasoning.
    opener: Option<u32>,
}

impl Constraint {
    pub(super) fn new(matcher: Matcher, vocabulary: Arc<Vocabulary>, opens_reasoning: bool) -> Self {
        Self { matcher, opener: vocabulary.start_of_reasoning, vocabulary, reasoning: opens_reasoning.then(Vec::new) }
    }

    /// Takes the token, if it may come next. This is much quicker than a mask.
    pub(super) fn accepts(&mut self, id: u32) -> Result<bool> {
        let bytes = self.vocabulary.bytes(id);
        let is_accepted = match &mut self.reasoning {
            None if self.opener == Some(id) => {
                self.reasoning = Some(Vec::new());
                true
            }
            _ if self.vocabulary.is_stop(id) => self.reasoning.is_none() && self.matcher.is_accepting()?,
            Some(reasoning) => {
                reasoning.extend(bytes);
                self.reasoning.take_if(|reasoning| reasoning.ends_with(b"</think>"));
                true
            }
            None => !bytes.is_empty() && self.matcher.try_consume_tokens(&[id])? == 1,
        };
        self.opener.take_if(|_| is_accepted);
        Ok(is_accepted)
    }

    /// Sets the logits of the tokens that may not come next to minus infinity.
    pub(super) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.reasoning.is_none().then(|| self.matcher.compute_mask_or_eos()).transpose()?;
        for (logit, id) in logits.iter_mut().zip(0..) {
            let is_allowed = allowed.as_ref().map_or(!self.vocabulary.is_stop(id), |allowed| allowed.is_allowed(id));
            if !is_allowed && self.opener != Some(id) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}
