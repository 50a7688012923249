//! A family's own way to mark reasoning. The rest of vlft knows only `<think>` and `</think>`.

#[derive(Clone, Copy)]
pub struct ReasoningTags {
    /// A special token, which `title` follows.
    pub open: &'static str,
    pub title: &'static str,
    /// A special token.
    pub close: &'static str,
}

impl ReasoningTags {
    /// What opens the reasoning.
    pub(crate) fn start(self) -> String {
        [self.open, self.title].concat()
    }

    /// A prompt may end in empty reasoning, which tells the model to answer at once. Returns the text before that.
    pub(crate) fn before_empty_reasoning(self, prompt: &str) -> Option<&str> {
        prompt.strip_suffix(self.close)?.strip_suffix(&self.start())
    }

    /// Generated text with the usual tags. It may end within the title.
    pub(crate) fn as_think_tags(self, text: &str) -> String {
        match text.split_once(self.open) {
            Some((before, rest)) if self.title.starts_with(rest) => format!("{before}<think>"),
            _ => text.replace(&self.start(), "<think>").replace(self.close, "</think>"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_grows_token_by_token_only_grows() {
        let tags = ReasoningTags { open: "<|channel>", title: "thought\n", close: "<channel|>" };
        let tokens = ["<|channel>", "thought", "\n", "So.", "<channel|>", "12"];
        let texts = [1, 2, 3, 4, 5, 6].map(|count| tags.as_think_tags(&tokens[..count].concat()));
        assert!(texts.windows(2).all(|pair| pair[1].starts_with(&pair[0])));
        assert_eq!(texts[5], "<think>So.</think>12");
    }
}
