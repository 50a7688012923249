//! Turns a conversation into tokens and labels.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use vlft_weights::files;

use crate::conversation::Message;
use crate::template::{Template, TemplateSettings};
use crate::tokenized::TokenizedSequence;
use crate::tokenizer::{Encoded, Tokenizer, TokenizerSpec};
use crate::{Example, ImageFile, ImageProcessor, Piece, PlacedTile, Sequence, SizeLimit, Tile};

const NOT_THINKING: &str =
    ", where it leaves no room for reasoning; take the reasoning out, or set data.thinking = true";

/// A model's tokenizer, chat template and image processor.
pub struct Processor {
    pub(crate) tokenizer: Tokenizer,
    template: Template,
    images: Box<dyn ImageProcessor>,
    image_token: u32,
    pub stop_tokens: Vec<u32>,
    vocabulary: usize,
    /// The value of [`Processor::size_limit`]'s key.
    pub image_size: u32,
}

impl Processor {
    /// `vocabulary` is the number of tokens that the model has embeddings for.
    pub fn read(
        folder: &Path,
        tokenizer: TokenizerSpec,
        images: Box<dyn ImageProcessor>,
        image_token: u32,
        vocabulary: usize,
        template: &TemplateSettings,
    ) -> Result<Self> {
        let tokenizer = Tokenizer::read(folder, tokenizer)?;
        let template = Template::read(folder, &tokenizer.named_tokens, template)?;
        let generation = folder.join("generation_config.json");
        let generation: Value = if generation.exists() { files::read_json(&generation)? } else { Value::Null };
        let listed = &generation["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        let mut stop_tokens: Vec<_> = listed.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        let named = tokenizer.named_tokens.get("eos_token").and_then(|token| tokenizer.id(token));
        stop_tokens.extend(named.filter(|id| !stop_tokens.contains(id)));
        let image_size = images.size_limit().default;
        Ok(Self { tokenizer, template, images, image_token, stop_tokens, vocabulary, image_size })
    }

    pub fn size_limit(&self) -> SizeLimit {
        self.images.size_limit()
    }

    /// Lowers the image size by one step, unless it is the lowest.
    pub fn shrink_images(&mut self) -> bool {
        self.images.smaller(self.image_size).inspect(|&smaller| self.image_size = smaller).is_some()
    }

    /// Each answer follows exactly the tokens that it follows at inference. Turns share a sequence while each prompt
    /// continues the tokens so far, which a template that drops earlier reasoning does not.
    pub(crate) fn tokenize(&self, mut messages: Vec<Message>) -> Result<Vec<TokenizedSequence>> {
        messages.iter_mut().flat_map(Message::texts_mut).for_each(|text| *text = self.tokenizer.escape(text));
        let mut tokenized_sequences = Vec::<TokenizedSequence>::new();
        let mut encoded = Encoded::default();
        for turn in (0..messages.len()).filter(|&turn| messages[turn].is_answer()) {
            let (prompt, answer) = self.encode_turn(&messages[..=turn], &mut encoded)?;
            let continued = tokenized_sequences.pop_if(|last| prompt.starts_with(&last.ids));
            let mut answers = continued.map_or_else(Vec::new, |tokenized| tokenized.answers);
            answers.push(prompt.len()..prompt.len() + answer.len());
            tokenized_sequences.push(TokenizedSequence { ids: [prompt, answer].concat(), answers });
        }
        Ok(tokenized_sequences)
    }

    /// The tokens before the last message, and its own up to its stop token.
    fn encode_turn(&self, messages: &[Message], encoded: &mut Encoded) -> Result<(Vec<u32>, Vec<u32>)> {
        let number = messages.len();
        let earlier = &messages[..messages.len() - 1];
        let prompt = self.template.render(earlier, true)?;
        let whole = self.template.render(messages, false)?;
        ensure!(
            messages[number - 1].text_before_reasoning().is_none_or(|text| whole.contains(&format!("{text}<think>"))),
            "the chat template drops what stands before the `<think>` of message {number}; start the answer with its \
             reasoning, or take the tags out"
        );
        let answer = whole.strip_prefix(&prompt).with_context(|| {
            let remedy = if prompt.trim_end().ends_with("</think>") { NOT_THINKING } else { "" };
            format!("the chat template starts message {number} otherwise than it starts an answer at inference{remedy}")
        })?;
        if let Some(reasoning) = &messages[number - 1].reasoning_content {
            let is_shown = answer.contains(reasoning.trim());
            ensure!(is_shown, "the chat template ignores \"reasoning_content\"; remove it, or use a Thinking model");
        }
        let prompt = self.tokenizer.encode(&prompt, encoded)?;
        let mut answer = self.tokenizer.encode(answer, encoded)?;
        let stop = answer.iter().position(|id| self.stop_tokens.contains(id));
        answer.truncate(1 + stop.context("the chat template ends answers with none of the model's `eos_token`s")?);

        let written = prompt.iter().filter(|&&id| id == self.image_token).count();
        let images: usize = earlier.iter().map(Message::images).sum();
        ensure!(written == images, "the chat template writes {written} image tokens for {images} images");
        ensure!(!prompt.is_empty(), "the chat template writes nothing before message {number}");
        let unknown = prompt.iter().chain(&answer).find(|&&id| id as usize >= self.vocabulary);
        ensure!(unknown.is_none(), "the tokenizer has tokens that the model lacks; use the model's own tokenizer");
        Ok((prompt, answer))
    }

    /// Whether a prompt leaves the model in its reasoning, which its answer must then close.
    pub fn opens_reasoning(&self) -> bool {
        self.template.opens_reasoning()
    }

    pub fn chat_template(&self) -> &str {
        &self.template.source
    }

    /// The example's sequences at the current image size.
    pub fn sequences(&self, example: &Example) -> Result<Vec<Sequence>> {
        example.tokenized_sequences.read()?.iter().map(|tokenized| self.expand(tokenized, &example.images)).collect()
    }

    fn expand(&self, tokenized: &TokenizedSequence, images: &[ImageFile]) -> Result<Sequence> {
        let mut sequence = Sequence::default();
        let mut images = images.iter();
        for (at, &id) in tokenized.ids.iter().enumerate() {
            if let Some(image) = (id == self.image_token).then(|| images.next()).flatten() {
                self.place(image, &mut sequence).with_context(|| image.path.display().to_string())?;
                continue;
            }
            if tokenized.answers.iter().any(|answer| answer.contains(&at)) {
                sequence.supervised.push(sequence.ids.len());
            }
            sequence.ids.push(id);
        }
        Ok(sequence)
    }

    fn place(&self, image: &ImageFile, sequence: &mut Sequence) -> Result<()> {
        let mut index = 0;
        for piece in self.images.layout(image.size, self.image_size)? {
            match piece {
                Piece::Text(text) => sequence.ids.extend(self.tokenizer.encode(&text, &mut Encoded::default())?),
                Piece::Tile(grid) => {
                    sequence.tiles.push(PlacedTile { start: sequence.ids.len(), grid, image: image.clone(), index });
                    sequence.ids.extend(std::iter::repeat_n(self.image_token, grid[0] * grid[1]));
                    index += 1;
                }
            }
        }
        Ok(())
    }

    /// Decodes an image, and cuts it into what the vision tower takes.
    pub fn tiles(&self, image: &ImageFile) -> Result<Vec<Tile>> {
        self.images.tiles(&image.decode()?, self.image_size)
    }

    /// The sequence as text, in runs that are supervised or not. Each tile's tokens are counted and not spelled out.
    pub fn describe(&self, sequence: &Sequence) -> Result<Vec<(String, bool)>> {
        let kind = |at: usize| (sequence.supervised.binary_search(&at).is_ok(), sequence.ids[at] == self.image_token);
        let positions: Vec<_> = (0..sequence.ids.len()).collect();
        let runs = positions.chunk_by(|&a, &b| kind(a) == kind(b)).map(|run| {
            let ids = &sequence.ids[run[0]..][..run.len()];
            let (is_supervised, is_image) = kind(run[0]);
            let text = self.tokenizer.decode(if is_image { &ids[..1] } else { ids })?;
            Ok((if is_image { format!("{text}×{}", ids.len()) } else { text }, is_supervised))
        });
        runs.collect()
    }
}
