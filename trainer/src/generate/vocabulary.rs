//! Each token's bytes, and the grammars that are compiled against them.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};
use vlft_data::Processor;

/// Between JSON's tokens: a space, or a line break with its indent. Unlimited white space would let a model loop.
const WHITE_SPACE: &str = r"\x20|\r?\n[\x20\t]{0,40}";

const KEYWORDS: [&str; 9] = ["type", "properties", "items", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"];
const MOST_OBJECTS: usize = 5000;
const STACK_BYTES_PER_OBJECT: usize = 64 << 10;

pub(crate) struct Vocabulary {
    /// By id. A special token's start with llguidance's marker, and an id that the tokenizer lacks has none.
    tokens: Vec<Vec<u8>>,
    stop_tokens: Vec<u32>,
    /// The token with which an answer may open its own reasoning.
    pub(super) start_of_reasoning: Option<u32>,
    /// Built for the first schema.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Vocabulary {
    /// `size` is the number of logits.
    pub(super) fn new(processor: &Processor, size: usize) -> Result<Self> {
        let tokens = llguidance::token_bytes_from_tokenizer_json(&processor.tokenizer_json()?);
        let mut tokens = tokens.context("cannot read the bytes of the tokenizer's tokens")?;
        tokens.resize(size, Vec::new());
        if let Some(end) = processor.reasoning_tokens().and_then(|[_, id]| tokens.get_mut(id as usize)) {
            *end = [&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"</think>"].concat();
        }
        let stop_tokens = processor.stop_tokens.iter().copied().filter(|&id| (id as usize) < size).collect();
        let start_of_reasoning = processor.reasoning_tokens().map(|[open, _]| open);
        Ok(Self { tokens, stop_tokens, start_of_reasoning, factory: OnceLock::new() })
    }

    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        let bytes = &self.tokens[id as usize][..];
        bytes.strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER]).filter(|name| !name.is_empty()).unwrap_or(bytes)
    }

    pub(super) fn is_stop(&self, id: u32) -> bool {
        self.stop_tokens.contains(&id)
    }

    /// Follows a JSON value of `schema`. White space may come first, as some templates start an answer with it.
    pub(super) fn matcher(&self, schema: &Value) -> Result<Matcher> {
        ensure!(count_objects(schema) <= MOST_OBJECTS, "the schema has more than the limit of {MOST_OBJECTS} parts");
        let mut schema = schema.as_object().context("the schema must be a JSON object")?.clone();
        // JSON Schema ignores unknown keys, so an example of an answer would allow anything.
        let is_schema = schema.is_empty() || KEYWORDS.iter().any(|key| schema.contains_key(*key));
        ensure!(is_schema, "the schema has no \"type\"; write a JSON Schema, not an answer");
        let options = json!({"whitespace_pattern": WHITE_SPACE, "coerce_one_of": true, "json_allow_general_unicode_escapes": true});
        schema.insert("x-guidance".into(), options);
        let schema = Value::from(schema);
        let factory = self.factory.get_or_init(|| self.factory().map_err(|error| format!("{error:#}")));
        let factory = factory.as_ref().map_err(|cause| anyhow!("{cause}"))?;
        let compile = || {
            // Alone, it shows whether any value fits.
            let mut bare = Matcher::new(factory.create_parser(TopLevelGrammar::from_json_schema(schema.clone())));
            if let Err(error) = bare.compute_mask() {
                bail!("answers cannot follow the schema: {}", error.to_string().lines().next().unwrap_or_default());
            }
            let grammar = format!("start: /[ \\n]{{1,2}}/? answer\nanswer: %json {schema}");
            let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
            matcher.get_error().map_or(Ok(matcher), |cause| bail!("answers cannot follow the schema: {cause}"))
        };
        // The compiler recurses along each `$ref`.
        let thread = std::thread::Builder::new().stack_size(MOST_OBJECTS * STACK_BYTES_PER_OBJECT);
        std::thread::scope(|scope| {
            thread.spawn_scoped(scope, compile)?.join().map_err(|_| anyhow!("the schema cannot be compiled"))?
        })
    }

    fn factory(&self) -> Result<ParserFactory> {
        ensure!(!self.stop_tokens.is_empty(), "the model has no stop token");
        let info = TokRxInfo::new(self.tokens.len() as u32, self.stop_tokens[0]);
        let trie = TokTrie::from(&info, &self.tokens).with_eos_tokens(&self.stop_tokens);
        // An approximate tokenizer forces no tokens, so the model spells the keys as it has learnt to.
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(members) => 1 + members.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}
