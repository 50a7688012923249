//! Makes the request for a question, and the answer from its tokens. Every command does both through this.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use llguidance::Matcher;
use serde_json::Value;
use vlft_data::{Example, Processor, Question, random};

use super::completion::Completion;
use super::constraint::Constraint;
use super::draft::DraftSources;
use super::generator::Request;
use super::sampling::TokenSampler;
use super::vocabulary::Vocabulary;
use crate::config::{GenerateSettings, SchemaSource};
use crate::inputs::data::Data;
use crate::inputs::schema;
use crate::runtime::Inference;
use crate::scoring::Likelihood;

/// A schema is tried on this many training answers, spread over the data.
const CHECKED_ANSWERS: usize = 1000;

pub(crate) struct Answerer {
    pub(crate) settings: GenerateSettings,
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) schema: Option<Value>,
    /// That of `schema`, before any token.
    matcher: Option<Matcher>,
    /// The prompt that all training examples shared. Unless it `forces_schema`, the schema applies only to that.
    trained_prompt: Option<String>,
    forces_schema: bool,
    /// That of the training answers, if all were JSON.
    pub(crate) answer_schema: Option<Value>,
    pub(crate) opens_reasoning: bool,
    known_answers: Arc<[Vec<u32>]>,
    /// `data.max_length`, and whether a longer question's images may shrink.
    max_length: usize,
    may_shrink: bool,
}

/// What one request asks for beyond the config.
pub(crate) struct Overrides<'a> {
    pub(crate) settings: &'a GenerateSettings,
    /// `Some(None)` asks for free text.
    pub(crate) schema: Option<Option<&'a Value>>,
    pub(crate) alternatives: usize,
}

impl Answerer {
    fn new(
        processor: &Processor,
        vocab_size: usize,
        settings: &GenerateSettings,
        trained_prompt: Option<String>,
        answer_schema: Option<Value>,
    ) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            vocabulary: Arc::new(Vocabulary::new(processor, vocab_size)?),
            schema: None,
            matcher: None,
            trained_prompt,
            forces_schema: false,
            answer_schema,
            opens_reasoning: processor.opens_reasoning(),
            known_answers: Arc::default(),
            max_length: usize::MAX,
            may_shrink: false,
        })
    }

    fn with_schema(self, schema: Option<Value>) -> Result<Self> {
        let schema = schema.map(|schema| schema::in_trained_order(&schema, self.answer_schema.as_ref()));
        let source = String::from(self.settings.schema.clone().unwrap_or(SchemaSource::Auto));
        let matcher = schema.as_ref().map(|schema| self.vocabulary.matcher(schema)).transpose();
        Ok(Self { matcher: matcher.with_context(|| format!("generate.schema = {source:?}"))?, schema, ..self })
    }

    /// Also returns whether the training answers can be decoded under their own schema. Some spellings cannot, such as
    /// `\/`, and forcing a model away from what it has learnt would garble its answers.
    pub(crate) fn for_training(
        data: &Data,
        vocab_size: usize,
        settings: &GenerateSettings,
        file_schema: Option<Value>,
    ) -> Result<(Self, bool)> {
        let Data { processor, train, .. } = data;
        let inferred = schema::infer(train, processor)?;
        let answerer = Self::new(processor, vocab_size, settings, train.shared_request()?.prompt, inferred.clone())?;
        let matcher = inferred.as_ref().and_then(|schema| answerer.vocabulary.matcher(schema).ok());
        let misfit = matcher.as_ref().map(|matcher| answerer.first_misfit(matcher, data)).transpose()?.flatten();
        let follows_inferred = matcher.is_some() && misfit.is_none();
        if settings.schema == Some(SchemaSource::Auto) {
            if !follows_inferred {
                let cause = misfit.map_or("not all training answers are plain JSON".into(), |place| {
                    format!(
                        "it could not spell the answer in {place}, which has \\/, an escape in a key, or doubled spaces"
                    )
                });
                log::warn!("generate.schema is \"auto\", but {cause}, so none applies");
            }
            return Ok((answerer.with_schema(inferred.filter(|_| follows_inferred))?, follows_inferred));
        }
        let answerer = answerer.with_schema(file_schema)?;
        if let Some(place) =
            answerer.matcher.as_ref().map(|matcher| answerer.first_misfit(matcher, data)).transpose()?.flatten()
        {
            log::warn!(
                "generate.schema does not allow the answer in {place} as it is spelled, so no such answer can be given"
            );
        }
        Ok((answerer, follows_inferred))
    }

    /// The place of a training answer that `matcher` does not allow.
    fn first_misfit<'a>(&self, matcher: &Matcher, Data { processor, train, .. }: &'a Data) -> Result<Option<&'a str>> {
        for example in train.examples.iter().step_by(train.len().div_ceil(CHECKED_ANSWERS).max(1)) {
            let mut constraint = Constraint::new(matcher.clone(), self.vocabulary.clone(), self.opens_reasoning);
            let mut tokens =
                processor.question(example)?.answer.into_iter().chain(processor.stop_tokens.first().copied());
            if !tokens.all(|id| constraint.accepts(id).unwrap_or(false)) {
                return Ok(Some(&example.place));
            }
        }
        Ok(None)
    }

    /// For scoring, where the examples have been fitted to their length, and their own answers are the drafts.
    pub(crate) fn for_scoring(inference: &Inference, processor: &Processor) -> Result<Self> {
        let answer_schema = inference.answer_schema().cloned();
        let answerer = Self::new(
            processor,
            inference.vocab_size(),
            &inference.settings.generate,
            inference.trained_prompt(),
            answer_schema,
        )?;
        Self { forces_schema: inference.forces_schema, ..answerer }.with_schema(inference.schema(processor)?)
    }

    /// For questions that have no expected answer.
    pub(crate) fn for_questions(inference: &Inference, data: &Data) -> Result<Self> {
        Ok(Self {
            known_answers: inference.drafts().into(),
            max_length: inference.settings.data.max_length,
            may_shrink: data.may_shrink(),
            ..Self::for_scoring(inference, &data.processor)?
        })
    }

    /// Whether the example asks what training did, so that its answer should look like those.
    pub(crate) fn is_as_trained(&self, example: &Example) -> Result<bool> {
        Ok(self.trained_prompt.is_none() || example.request()?.prompt == self.trained_prompt)
    }

    pub(crate) fn request(&self, example: &Example, processor: &Processor) -> Result<Request> {
        self.request_with(example, processor, Overrides { settings: &self.settings, schema: None, alternatives: 0 })
    }

    pub(crate) fn request_with(
        &self,
        example: &Example,
        processor: &Processor,
        overrides: Overrides,
    ) -> Result<Request> {
        let Question { prompt, answer } = self.question(example, processor)?;
        // The sampler's seed is a hash of the question, so an answer does not depend on its batch.
        let images = example.images.iter().flat_map(|image| image.digest.map(u32::from));
        let seed = random::key(overrides.settings.seed, "sampling");
        let seed = images.chain(prompt.ids.iter().copied()).fold(seed, |key, part| random::hash(&[key, part.into()]));
        let matcher = match overrides.schema {
            Some(Some(schema)) => {
                Some(self.vocabulary.matcher(&schema::in_trained_order(schema, self.answer_schema.as_ref()))?)
            }
            Some(None) => None,
            None if self.forces_schema || self.is_as_trained(example)? => {
                self.matcher.as_ref().map(Matcher::deep_clone)
            }
            None => None,
        };
        let mut sampler = TokenSampler::new(overrides.settings, seed);
        sampler.constraint =
            matcher.map(|matcher| Constraint::new(matcher, self.vocabulary.clone(), self.opens_reasoning));
        sampler.alternatives = overrides.alternatives;
        // The model's coordinates would be those of no single view.
        let can_move = !example.images.is_empty() && !example.may_have_coordinates();
        Ok(Request {
            prompt,
            views: if can_move { self.settings.view_count() } else { 1 },
            max_new_tokens: overrides.settings.new_tokens(answer.len()),
            is_for_base: false,
            sampler,
            drafts: DraftSources { expected: answer, known: self.known_answers.clone() },
        })
    }

    /// At the example's own image size, or if it may shrink, at the largest at which it is within `data.max_length`.
    fn question(&self, example: &Example, processor: &Processor) -> Result<Question> {
        let sizes = processor.image_sizes_from(processor.image_size_of(example)?);
        let mut tokens = 0;
        for size in sizes.take(if self.may_shrink { usize::MAX } else { 1 }) {
            let question = processor.question_at(example, size)?;
            tokens = question.prompt.ids.len();
            if tokens < self.max_length {
                return Ok(question);
            }
        }
        let shrink = if example.images.is_empty() || self.may_shrink {
            ""
        } else {
            ", or set data.max_image_tokens to shrink its images"
        };
        bail!("its {tokens} tokens leave no room in data.max_length = {}; raise that{shrink}", self.max_length)
    }

    /// `is_as_trained` is [`Answerer::is_as_trained`] of the question.
    pub(crate) fn likelihood(&self, completion: &Completion, is_as_trained: bool) -> Likelihood {
        let tokens = completion.tokens.iter().map(|token| (self.vocabulary.bytes(token.id), token.logprob));
        let tokens = Vec::from_iter(tokens.chain(completion.stop.map(|stop| (&[][..], stop.logprob))));
        let expects_json = self.answer_schema.is_some() && is_as_trained;
        Likelihood::new(&tokens, completion.is_cut_off(), expects_json).for_other_question(!is_as_trained)
    }
}
