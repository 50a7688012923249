//! Turns a conversation into tokens and labels.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use vlft_weights::files;

use crate::conversation::{Message, Part, Role};
use crate::example::TokenizedSequence;
use crate::limits::PIXELS;
use crate::spill_file::SpillFile;
use crate::template::{Template, TemplateSettings};
use crate::tokenizer::{TokenCache, Tokenizer, TokenizerSpec};
use crate::{
    Coordinates, Example, Grounding, ImageBudget, ImageFile, ImageProcessor, Piece, PlacedTile, ReasoningTags,
    Sequence, SizeLimit, Tile, Variant, images_key,
};

const NOT_THINKING: &str =
    ", where it leaves no room for reasoning; take the reasoning out, or set data.thinking = true";

/// A model's tokenizer, chat template and image processor.
pub struct Processor {
    tokenizer: Tokenizer,
    template: Template,
    images: Box<dyn ImageProcessor>,
    image_token: u32,
    pub(crate) coordinates: Option<Coordinates>,
    /// `None` where they are `<think>` and `</think>`.
    reasoning_tags: Option<ReasoningTags>,
    /// `data.thinking` is true.
    is_thinking: bool,
    pub stop_tokens: Vec<u32>,
    /// See [`Processor::start_of_next_turn`].
    next_turn: OnceLock<Option<u32>>,
    vocabulary: usize,
    /// The value of the family's size key, such as `data.max_pixels`. See [`Processor::size_limit`].
    pub image_size: u32,
    pub image_budget: ImageBudget,
    /// `data.trim_margins`. It must be set before images are opened, and can be turned off at any time.
    pub trims_margins: bool,
}

/// An example's last turn, for generation. Earlier answers are part of the prompt.
pub struct Question {
    /// Its one supervised position is that of the first token to generate.
    pub prompt: Sequence,
    /// The expected answer, without its stop token.
    pub answer: Vec<u32>,
}

/// As in transformers, config.json stands in for a generation_config.json that is missing.
fn listed_stop_tokens(folder: &Path) -> Result<Vec<u32>> {
    let mut paths = ["generation_config.json", "config.json"].into_iter().map(|name| folder.join(name));
    let settings: Value =
        paths.find(|path| path.exists()).map(|path| files::read_json(&path)).transpose()?.unwrap_or_default();
    let own = &settings["eos_token_id"];
    let listed = if own.is_null() { &settings["text_config"]["eos_token_id"] } else { own };
    let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
    Ok(listed.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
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
        let tokenizer = Tokenizer::read(folder, tokenizer, image_token)?;
        let is_thinking = template.thinking == Some(true);
        let template = Template::read(folder, &tokenizer.named_tokens, template)?;
        let mut stop_tokens = listed_stop_tokens(folder)?;
        let named = tokenizer.named_tokens.get("eos_token").and_then(|token| tokenizer.id(token));
        stop_tokens.extend(named.filter(|id| !stop_tokens.contains(id)));
        let image_size = images.size_limit().default;
        Ok(Self {
            tokenizer,
            template,
            images,
            image_token,
            coordinates: None,
            reasoning_tags: None,
            is_thinking,
            stop_tokens,
            next_turn: OnceLock::new(),
            vocabulary,
            image_size,
            image_budget: ImageBudget::default(),
            trims_margins: false,
        })
    }

    pub fn with_grounding(mut self, grounding: Grounding) -> Self {
        self.tokenizer.writable = grounding.tokens;
        self.coordinates = grounding.coordinates;
        self
    }

    pub fn with_reasoning_tags(self, reasoning_tags: Option<ReasoningTags>) -> Self {
        Self { reasoning_tags, ..self }
    }

    /// The tokens with which the model opens and closes its reasoning, if it has its own and is asked to think.
    pub fn reasoning_tokens(&self) -> Option<[u32; 2]> {
        let tags = self.reasoning_tags.filter(|_| self.is_thinking)?;
        Some([self.tokenizer.id(tags.open)?, self.tokenizer.id(tags.close)?])
    }

    /// What the template writes for an image: the image token, and the special tokens next to it.
    pub(crate) fn image_marker(&self) -> Option<String> {
        let letter = || Part::Text { text: "a".into() };
        let text = self.template.render(&[Message::new(Role::User, [letter(), Part::Image, letter()])], true).ok()?;
        let ids = self.tokenizer.encode(&text, &mut TokenCache::default()).ok()?;
        let marker = ids.split(|&id| !self.tokenizer.is_special(id)).find(|run| run.contains(&self.image_token))?;
        self.tokenizer.decode(marker).ok()
    }

    /// The first special token that the messages spell, and that stays text.
    pub(crate) fn token_kept_as_text(&self, messages: &[Message]) -> Option<String> {
        messages.iter().flat_map(Message::texts).find_map(|text| self.tokenizer.spelled_in(text)).map(str::to_owned)
    }

    pub fn size_limit(&self) -> SizeLimit {
        self.images.size_limit()
    }

    /// See [`ImageProcessor::soft_tokens`].
    pub fn soft_tokens(&self, size: u32) -> Option<u32> {
        self.images.soft_tokens(size)
    }

    /// See [`ImageProcessor::most_tokens`].
    pub fn most_tokens(&self, size: u32) -> Option<u32> {
        self.images.most_tokens(size)
    }

    /// `size`, and each lower one that is worth trying.
    pub fn image_sizes_from(&self, size: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(size), |&size| self.images.smaller(size))
    }

    /// The largest size, up to [`Processor::image_size`], that is within the budget; or else the smallest.
    pub fn image_size_of(&self, example: &Example) -> Result<u32> {
        let ImageBudget { max_tokens, own_sizes } = &self.image_budget;
        let Some(max_tokens) = *max_tokens else { return Ok(self.image_size) };
        let mut size = own_sizes.get(&images_key(example)).map_or(self.image_size, |&own| own.min(self.image_size));
        while self.image_tokens(example, size)? > max_tokens
            && let Some(smaller) = self.images.smaller(size)
        {
            size = smaller;
        }
        Ok(size)
    }

    /// The tokens of all the example's images at `size`, without the text between their tiles.
    pub fn image_tokens(&self, example: &Example, size: u32) -> Result<usize> {
        let tokens = |piece: &Piece| if let Piece::Tile([rows, cols]) = piece { rows * cols } else { 0 };
        example.images.iter().map(|image| Ok(self.layout(image, size)?.iter().map(tokens).sum::<usize>())).sum()
    }

    fn layout(&self, image: &ImageFile, size: u32) -> Result<Vec<Piece>> {
        self.images.layout(self.as_shown(image).cropped_size(), size).with_context(|| image.path.display().to_string())
    }

    fn as_shown(&self, image: &ImageFile) -> ImageFile {
        ImageFile { crop: image.crop.filter(|_| self.trims_margins), ..image.clone() }
    }

    /// Tokenizes a conversation. `files` has the pages of each of its image files.
    pub(crate) fn example(
        &self,
        place: &str,
        messages: Vec<Message>,
        files: &[Vec<ImageFile>],
        spill_file: &Arc<SpillFile>,
    ) -> Result<Example> {
        Example::new(place, messages, files, spill_file, |messages| self.tokenize(messages))
    }

    /// Each answer is trained after exactly the tokens that precede it at inference. Turns share a sequence as long as
    /// each prompt starts with the tokens so far. A template that drops earlier reasoning needs a sequence per turn.
    fn tokenize(&self, mut messages: Vec<Message>) -> Result<Vec<TokenizedSequence>> {
        if self.reasoning_tokens().is_some() {
            messages.iter_mut().filter(|message| message.role == Role::Assistant).for_each(Message::separate_reasoning);
        }
        messages.iter_mut().flat_map(Message::texts_mut).for_each(|text| *text = self.tokenizer.escape(text));
        let mut sequences = Vec::<TokenizedSequence>::new();
        let mut cache = TokenCache::default();
        for turn in (0..messages.len()).filter(|&turn| messages[turn].is_answer()) {
            let (prompt, answer) = self.encode_turn(&messages[..=turn], &mut cache)?;
            let continued = sequences.pop_if(|last| prompt.starts_with(&last.ids));
            let mut answers = continued.map_or_else(Vec::new, |tokenized| tokenized.answers);
            answers.push(prompt.len()..prompt.len() + answer.len());
            sequences.push(TokenizedSequence { ids: [prompt, answer].concat(), answers });
        }
        Ok(sequences)
    }

    /// Returns the tokens of the prompt for the last message, and those of the message up to and with its stop token.
    fn encode_turn(&self, messages: &[Message], cache: &mut TokenCache) -> Result<(Vec<u32>, Vec<u32>)> {
        let number = messages.len();
        let earlier = &messages[..messages.len() - 1];
        let prompt = self.template.render(earlier, true)?;
        let whole = self.template.render(messages, false)?;
        ensure!(
            messages[number - 1].text_before_reasoning().is_none_or(|text| whole.contains(&format!("{text}<think>"))),
            "the chat template drops what stands before the `<think>` of message {number}; start the answer with its \
             reasoning, or take the tags out"
        );
        ensure!(
            self.reasoning_tags.is_none() || self.is_thinking || messages[number - 1].reasoning_content.is_none(),
            "the chat template starts message {number} without thinking{NOT_THINKING}"
        );
        let answer = self.after_prompt(&whole, &prompt).with_context(|| {
            let remedy = if prompt.trim_end().ends_with("</think>") { NOT_THINKING } else { "" };
            format!("the chat template starts message {number} differently in training and at inference{remedy}")
        })?;
        if let Some(reasoning) = &messages[number - 1].reasoning_content {
            let is_shown = answer.contains(reasoning.trim());
            ensure!(is_shown, "the chat template ignores \"reasoning_content\"; remove it, or use a Thinking model");
        }
        let prompt = self.tokenizer.encode(&prompt, cache)?;
        let mut answer = self.tokenizer.encode(answer, cache)?;
        if !answer.iter().any(|id| self.stop_tokens.contains(id)) {
            answer.extend(self.start_of_next_turn(cache)?);
        }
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

    /// The token that opens the user's next turn. In a template without an end of turn, it is the stop token.
    fn start_of_next_turn(&self, cache: &mut TokenCache) -> Result<Option<u32>> {
        if let Some(&known) = self.next_turn.get() {
            return Ok(known);
        }
        let turns = [Message::of_text(Role::User, "?"), Message::placeholder(), Message::of_text(Role::User, "?")];
        let ended = self.template.render(&turns[..2], false)?;
        let continued = self.template.render(&turns, false)?;
        let turn = self.tokenizer.encode(continued.strip_prefix(&ended).unwrap_or_default(), cache)?;
        Ok(*self.next_turn.get_or_init(|| turn.first().copied()))
    }

    /// The text of the last turn of `whole`. A prompt may end in empty reasoning that a finished turn lacks.
    fn after_prompt<'a>(&self, whole: &'a str, prompt: &str) -> Option<&'a str> {
        whole.strip_prefix(prompt).or_else(|| whole.strip_prefix(self.reasoning_tags?.before_empty_reasoning(prompt)?))
    }

    /// Whether the template ends a prompt with `<think>`, so that the answer must write the `</think>`.
    pub fn opens_reasoning(&self) -> bool {
        let question = [Message::of_text(Role::User, "?")];
        self.template.render(&question, true).is_ok_and(|prompt| prompt.trim_end().ends_with("<think>"))
    }

    /// Whether the template puts a space between the prompt and the answer, which the model must then write.
    pub fn spaces_answer(&self) -> bool {
        let messages = [Message::of_text(Role::User, "?"), Message::placeholder()];
        let [prompt, whole] =
            [1, 2].map(|count| self.template.render(&messages[..count], count == 1).unwrap_or_default());
        self.after_prompt(&whole, &prompt).is_some_and(|answer| answer.starts_with(' '))
    }

    pub fn chat_template(&self) -> &str {
        &self.template.source
    }

    /// The example's sequences at its own image size.
    pub fn sequences(&self, example: &Example) -> Result<Vec<Sequence>> {
        self.sequences_at(example, self.image_size_of(example)?)
    }

    pub fn sequences_at(&self, example: &Example, image_size: u32) -> Result<Vec<Sequence>> {
        example.tokens.read()?.iter().map(|tokenized| self.expand(tokenized, &example.images, image_size)).collect()
    }

    /// Replaces each image's one token with the image processor's layout for that image.
    fn expand(&self, tokenized: &TokenizedSequence, images: &[ImageFile], image_size: u32) -> Result<Sequence> {
        let mut sequence = Sequence::default();
        let mut images = images.iter();
        for (at, &id) in tokenized.ids.iter().enumerate() {
            if let Some(image) = (id == self.image_token).then(|| images.next()).flatten() {
                self.append_image(image, image_size, &mut sequence)?;
                continue;
            }
            if tokenized.answers.iter().any(|answer| answer.contains(&at)) {
                sequence.supervised.push(sequence.ids.len());
            }
            sequence.ids.push(id);
        }
        Ok(sequence)
    }

    fn append_image(&self, image: &ImageFile, image_size: u32, sequence: &mut Sequence) -> Result<()> {
        let mut index = 0;
        for piece in self.layout(image, image_size)? {
            match piece {
                Piece::Text(text) => sequence.ids.extend(self.tokenizer.encode(&text, &mut TokenCache::default())?),
                Piece::Tile(grid) => {
                    let start = sequence.ids.len();
                    sequence.tiles.push(PlacedTile {
                        start,
                        grid,
                        image: self.as_shown(image),
                        image_size,
                        variant: Variant::Original,
                        index,
                    });
                    sequence.ids.extend(std::iter::repeat_n(self.image_token, grid[0] * grid[1]));
                    index += 1;
                }
            }
        }
        Ok(())
    }

    pub fn question(&self, example: &Example) -> Result<Question> {
        self.question_at(example, self.image_size_of(example)?)
    }

    pub fn question_at(&self, example: &Example, image_size: u32) -> Result<Question> {
        let mut prompt = self.sequences_at(example, image_size)?.pop().context("the example has no answer")?;
        let last_answer = prompt.supervised.chunk_by(|at, next| at + 1 == *next).last().unwrap_or_default();
        let mut answer = prompt.ids.split_off(prompt.ids.len() - last_answer.len());
        answer.pop();
        prompt.supervised = vec![prompt.ids.len()];
        Ok(Question { prompt, answer })
    }

    /// An answer's text, with any reasoning between `<think>` and `</think>`.
    pub fn text(&self, ids: &[u32]) -> Result<String> {
        let text = self.tokenizer.decode(ids)?;
        Ok(self.reasoning_tags.map(|tags| tags.as_think_tags(&text)).unwrap_or(text))
    }

    /// The tokenizer, in the format of tokenizer.json.
    pub fn tokenizer_json(&self) -> Result<Value> {
        self.tokenizer.to_json()
    }

    /// The tokens of each tile of the largest square image, at the common size.
    pub fn largest_tiles(&self) -> Result<Vec<usize>> {
        let tokens = |piece| if let Piece::Tile([rows, cols]) = piece { Some(rows * cols) } else { None };
        Ok(self.images.layout([PIXELS.isqrt() as u32; 2], self.image_size)?.into_iter().filter_map(tokens).collect())
    }

    /// Decodes an image, and cuts it into what the vision tower takes.
    pub fn tiles(&self, image: &ImageFile, image_size: u32, variant: Variant) -> Result<Vec<Tile>> {
        let resized = self.images.resize(&image.decode_cropped()?, image_size)?;
        self.images.tiles(&variant.of(resized, &image.digest)?)
    }

    /// The sequence as runs of text, each with whether it is supervised. Image tokens are shown as `token×count`.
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
