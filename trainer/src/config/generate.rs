//! The `[generate]` section.

use serde::{Deserialize, Serialize};

use super::{COUNT, FINITE, Rule};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct GenerateSettings {
    pub(crate) max_new_tokens: Option<usize>,
    pub(crate) batch_size: usize,
    pub(crate) temperature: f64,
    pub(crate) top_k: usize,
    pub(crate) top_p: f64,
    pub(crate) seed: u64,
}

impl Default for GenerateSettings {
    fn default() -> Self {
        Self { max_new_tokens: None, batch_size: 16, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl GenerateSettings {
    /// The token limit for an answer that should have `expected` tokens. One that is twice as long is wrong anyway.
    pub(crate) fn new_tokens(&self, expected: usize) -> usize {
        self.max_new_tokens.unwrap_or(2 * expected + 32)
    }

    pub(super) fn rules(&self) -> Vec<Rule> {
        let is_length = |tokens| (1..=1 << 20).contains(&tokens);
        vec![
            ("generate.max_new_tokens", self.max_new_tokens.is_none_or(is_length), "from 1 to 1048576"),
            ("generate.batch_size", self.batch_size > 0, COUNT),
            ("generate.temperature", (0.0..f64::INFINITY).contains(&self.temperature), FINITE),
            ("generate.top_p", self.top_p > 0.0 && self.top_p <= 1.0, "above 0 and at most 1"),
        ]
    }
}
