//! Turns a request's tokens into a chat completion, or into the chunks of a streamed one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use vlft_data::answer::split_reasoning;
use vlft_data::random;
use vlft_ops::Token;

use super::error::ApiError;
use super::{BASE_NAME, Shared};
use crate::generate::{Choice, Completion, TokenEvent};
use crate::inputs::data::seconds_since_1970;
use crate::scoring::{Calibration, Confidence};

pub(super) struct ReplyOptions {
    pub(super) model: &'static str,
    pub(super) is_streamed: bool,
    pub(super) streams_usage: bool,
    pub(super) has_logprobs: bool,
    pub(super) stops: Vec<String>,
    pub(super) prompt_tokens: usize,
    /// It has the prompt and the schema that the answers were scored with.
    pub(super) is_as_trained: bool,
}

/// Dropping it cancels the request.
pub(super) struct Reply {
    shared: Arc<Shared>,
    options: ReplyOptions,
    events: UnboundedReceiver<TokenEvent>,
    id: String,
    created: i64,
    completion: Completion,
    /// The reasoning and the content so far.
    texts: [String; 2],
    /// Those that have not been sent.
    logprobs: Vec<Value>,
    finish_reason: Option<&'static str>,
}

impl Reply {
    pub(super) fn new(shared: Arc<Shared>, options: ReplyOptions, events: UnboundedReceiver<TokenEvent>) -> Self {
        static REPLIES: AtomicU64 = AtomicU64::new(0);
        let created = seconds_since_1970();
        let id = format!("chatcmpl-{:016x}", random::hash(&[created as u64, REPLIES.fetch_add(1, Ordering::Relaxed)]));
        let completion = Completion::default();
        Self {
            shared,
            options,
            events,
            id,
            created,
            completion,
            texts: Default::default(),
            logprobs: Vec::new(),
            finish_reason: None,
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.finish_reason.is_some()
    }

    /// Waits for the next pass's tokens.
    async fn advance(&mut self) -> Result<(), ApiError> {
        let event = self.events.recv().await.ok_or_else(ApiError::internal)?;
        let earlier = self.completion.tokens.len();
        self.completion.extend(&event);
        let choices =
            event.choices.iter().take(self.completion.tokens.len() - earlier).filter(|_| self.options.has_logprobs);
        let logprobs = Vec::from_iter(choices.map(|Choice { token, alternatives }| {
            let mut entry = self.logprob(token);
            entry["top_logprobs"] = alternatives.iter().map(|token| self.logprob(token)).collect();
            entry
        }));
        self.logprobs.extend(logprobs);
        let text = self.shared.processor.text(&self.completion.ids()).map_err(|_| ApiError::internal())?;
        let opens_reasoning = self.shared.answerer.opens_reasoning;
        let (texts, has_stop) = settled(&text, event.finish.is_some(), opens_reasoning, &self.options.stops);
        self.texts = texts.map(str::to_owned);
        self.finish_reason = match event.finish {
            _ if has_stop => Some("stop"),
            finish => finish.map(|_| if self.completion.is_cut_off() { "length" } else { "stop" }),
        };
        Ok(())
    }

    fn logprob(&self, token: &Token) -> Value {
        let bytes = self.shared.answerer.vocabulary.bytes(token.id);
        // OpenAI's value for a token that is out of the question.
        json!({"token": String::from_utf8_lossy(bytes), "logprob": token.logprob.max(-9999.0), "bytes": bytes})
    }

    pub(super) async fn whole(mut self) -> Result<Value, ApiError> {
        while !self.is_finished() {
            self.advance().await?;
        }
        let [reasoning, content] = &self.texts;
        let mut message = json!({"role": "assistant", "content": content});
        if !reasoning.is_empty() {
            message["reasoning_content"] = json!(reasoning);
        }
        let choice = self.choice("message", message);
        Ok(self.object("chat.completion", vec![choice], true))
    }

    /// The first chunk of a stream.
    pub(super) fn opening(&mut self) -> Value {
        let choice = self.choice("delta", json!({"role": "assistant", "content": ""}));
        self.object("chat.completion.chunk", vec![choice], false)
    }

    /// The chunks of the next pass.
    pub(super) async fn chunks(&mut self) -> Result<Vec<Value>, ApiError> {
        let earlier = self.texts.clone();
        self.advance().await?;
        let added = ["reasoning_content", "content"].into_iter().zip(self.texts.iter().zip(&earlier));
        let added = added.map(|(key, (text, earlier))| (key, text.strip_prefix(earlier).unwrap_or_default()));
        let delta =
            Map::from_iter(added.filter(|(_, text)| !text.is_empty()).map(|(key, text)| (key.into(), text.into())));
        let choice = self.choice("delta", delta.into());
        let mut chunks = vec![self.object("chat.completion.chunk", vec![choice], false)];
        if self.is_finished() && self.options.streams_usage {
            chunks.push(self.object("chat.completion.chunk", Vec::new(), true));
        }
        Ok(chunks)
    }

    /// The last has the confidences, as `vlft predict` gives them.
    fn choice(&mut self, key: &str, message: Value) -> Value {
        let logprobs = self.options.has_logprobs.then(|| json!({"content": std::mem::take(&mut self.logprobs)}));
        let mut choice = json!({"index": 0, key: message, "logprobs": logprobs, "finish_reason": self.finish_reason});
        if self.is_finished() {
            let likelihood = self.shared.answerer.likelihood(&self.completion, self.options.is_as_trained);
            let uncalibrated = Calibration::default();
            let calibration = if self.options.model == BASE_NAME { &uncalibrated } else { &self.shared.calibration };
            let confidence = calibration.confidence(&likelihood);
            choice["confidence"] = Confidence::rounded(confidence.answer).into();
            choice["field_confidence"] = confidence.by_name(&likelihood).into();
        }
        choice
    }

    fn object(&self, kind: &str, choices: Vec<Value>, has_usage: bool) -> Value {
        let ReplyOptions { model, prompt_tokens, .. } = self.options;
        let mut object =
            json!({"id": self.id, "object": kind, "created": self.created, "model": model, "choices": choices});
        if has_usage {
            let tokens = self.completion.tokens.len();
            object["usage"] = json!({"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens});
        }
        object
    }
}

/// The reasoning and the content, as far as no later token can change them, and whether one of `stops` has ended them.
fn settled<'a>(text: &'a str, is_whole: bool, opens_reasoning: bool, stops: &[String]) -> ([&'a str; 2], bool) {
    // The last character may lack some of its bytes.
    let text = if is_whole { text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
    let start = text.trim_start();
    let is_reasoning = opens_reasoning || start.starts_with("<think>") || "<think>".starts_with(start);
    if is_reasoning && !is_whole && !text.contains("</think>") {
        let reasoning = if "<think>".starts_with(start) { "" } else { start.trim_start_matches("<think>") };
        return ([without_start_of(reasoning, "</think>").trim(), ""], false);
    }
    let (reasoning, content) = split_reasoning(text);
    // A stop may be white space, which trimming would hide.
    let untrimmed = text.rsplit_once("</think>").map_or(text, |(_, content)| content).trim_start();
    match stops.iter().filter_map(|stop| untrimmed.find(stop)).min() {
        Some(end) => ([reasoning, untrimmed[..end].trim_end()], true),
        None if is_whole => ([reasoning, content], false),
        None => {
            let shortest = stops.iter().map(|stop| without_start_of(untrimmed, stop)).min_by_key(|text| text.len());
            ([reasoning, shortest.unwrap_or(content).trim_end()], false)
        }
    }
}

/// Takes off the longest end of `text` with which `word` begins.
fn without_start_of<'a>(text: &'a str, word: &str) -> &'a str {
    word.char_indices().rev().find_map(|(length, _)| text.strip_suffix(&word[..length])).unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_streamed_is_never_taken_back() {
        for (text, opens_reasoning, stop, expected) in [
            (" {\"a\": 1} \n", false, "§", ["", "{\"a\": 1}"]),
            ("So.\n</think>\n\nA b", true, "§", ["So.", "A b"]),
            ("<think> So <b> </think>A", false, "§", ["So <b>", "A"]),
            ("one EN two END three", false, "END", ["", "one EN two"]),
            ("one\ntwo", false, "\n", ["", "one"]),
        ] {
            let mut sent = ["", ""];
            for end in 1..=text.len() {
                let (texts, has_stop) = settled(&text[..end], end == text.len(), opens_reasoning, &[stop.into()]);
                assert!(texts[0].starts_with(sent[0]) && texts[1].starts_with(sent[1]), "{texts:?} after {sent:?}");
                sent = texts;
                if has_stop {
                    break;
                }
            }
            assert_eq!(sent, expected);
        }
    }
}
