//! A model's answer to a question about some images.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;
use vlft_data::{Request, answer};

use crate::config::Config;
use crate::inputs::adapter::AdapterSource;
use crate::inputs::data::Data;
use crate::plan::Task;
use crate::report::progress;
use crate::run::drafts;
use crate::runtime::Inference;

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
    let inference = Inference::open(config, source)?.for_question();
    let Request { prompt: shared, system } = inference.read_options().recorded;
    let shared = shared.filter(|_| !config.is_on_command_line("data.prompt"));
    let prompt = prompt.map(str::to_owned).or(shared).or_else(|| inference.settings.data.prompt.clone());
    let prompt = prompt.context("there is no question to ask; give one with --prompt, or set data.prompt")?;
    let most = inference.settings.generate.new_tokens(0);
    let data =
        Data::for_question(inference.processor()?, &inference.settings.data, system.as_deref(), &prompt, images)?;
    let settings = inference.settings.generate.clone();
    let task = Task::generate(inference.adapter_parameters());
    let (mut runner, question) = inference.load(&task, data)?;
    let known = drafts::read(&config.settings().train.output_dir, runner.model.vocab_size());
    let bar = progress::bar("answering {spinner}", 1);
    let answer = crate::generate::answer(&mut runner, &question.examples, &settings, known.into(), |_| bar.tick())?
        .pop()
        .context("there is no answer")?;
    bar.finish_and_clear();
    if answer.cut_off {
        log::warn!("the answer is cut off at {most} tokens; raise --max-new-tokens");
    }
    let (reasoning, text) = match answer::split_reasoning(&answer.generated) {
        parts if answer.generated.contains("</think>") => parts,
        _ => ("", answer.generated.as_str()),
    };
    let reasoning = reasoning.to_owned();
    let text = text.to_owned();
    Ok(Answer {
        text,
        reasoning,
        tokens: answer.tokens,
        logprobs: answer.logprobs,
        cut_off: answer.cut_off,
        passes: answer.passes,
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
