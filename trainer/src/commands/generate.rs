//! A model's answer to a question about some images.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use vlft_data::answer;

use crate::config::Config;
use crate::generate::{Answerer, complete};
use crate::inputs::adapter::AdapterSource;
use crate::inputs::data::Data;
use crate::plan::Task;
use crate::report::progress;
use crate::runtime::{Inference, Loaded};

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// Without the reasoning.
    pub text: String,
    /// A Thinking model's, if it wrote any.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reasoning: String,
    /// Without the stop token.
    pub tokens: Vec<u32>,
    /// The natural logarithm of each token's probability under the model, before any temperature.
    pub logprobs: Vec<f32>,
    /// It reached `generate.max_new_tokens` before it ended.
    pub cut_off: bool,
    /// The forward passes that it took: fewer than its tokens, where drafts were right.
    pub passes: usize,
}

/// Asks `prompt`, or else the prompt of the training, about all of `images`, which are placed as in training.
pub fn generate(config: &Config, source: AdapterSource, prompt: Option<&str>, images: &[PathBuf]) -> Result<Answer> {
    let inference = Inference::open(config, source)?.for_questions();
    let mut request = inference.request();
    request.prompt = prompt.map(str::to_owned).or(request.prompt);
    ensure!(request.prompt.is_some(), "there is no question to ask; give one with --prompt, or set data.prompt");
    let data = Data::for_question(inference.processor()?, &inference.settings.data, &request, images)?;
    let answerer = Answerer::for_questions(&inference, &data)?;
    let task = Task::generate(inference.adapter_parameters());
    let Loaded { mut runner, held_out: question, .. } = inference.load(&task, data)?;
    let bar = progress::bar("answering {spinner}", 1);
    let completion = complete(&mut runner, &answerer, &[&question.examples[0]], |_| bar.tick())?.remove(0);
    bar.finish_and_clear();
    if completion.is_cut_off() {
        log::warn!("the answer is cut off at {} tokens; raise --max-new-tokens", completion.tokens.len());
    }
    let generated = runner.processor.text(&completion.ids())?;
    let (reasoning, text) = match answer::split_reasoning(&generated) {
        parts if generated.contains("</think>") => parts,
        _ => ("", generated.as_str()),
    };
    Ok(Answer {
        text: text.to_owned(),
        reasoning: reasoning.to_owned(),
        tokens: completion.ids(),
        logprobs: completion.tokens.iter().map(|token| token.logprob).collect(),
        cut_off: completion.is_cut_off(),
        passes: completion.passes,
    })
}

/// For a terminal. [`Answer::text`] has the exact characters.
impl fmt::Display for Answer {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&vlft_data::text::for_terminal(self.text.trim(), &['\n', '\t']))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_gives_the_terminal_no_commands() {
        let answer = Answer {
            text: "a\x1b[2J\n\tb\n".into(),
            reasoning: String::new(),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            cut_off: false,
            passes: 0,
        };
        assert_eq!(answer.to_string(), "a\\u{1b}[2J\n\tb");
    }
}
