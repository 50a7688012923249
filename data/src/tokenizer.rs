//! The model's tokenizer. In a user's text the spelling of a special token stays text, unless it is `writable`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::{Captures, Regex};
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior};
use vlft_weights::files;

/// A Unicode noncharacter. `escape` puts it inside each special token of a user's text, and `encode` removes it.
const GUARD: &str = "\u{fdd0}";
/// The escaped form of a [`GUARD`] that the user's text already had.
pub(crate) const LITERAL_GUARD: &str = "\u{fdd0}\u{fdd1}";

/// A byte-level BPE tokenizer class whose pre-tokenizer is written in transformers' code.
pub struct TokenizerClass {
    /// As `tokenizer_class` in tokenizer_config.json spells it, without `Fast`.
    pub name: &'static str,
    /// The pre-tokenizer's regex. It completes vocab.json and merges.txt where there is no tokenizer.json.
    pub pattern: &'static str,
    /// Whether transformers uses `pattern` even if tokenizer.json has another.
    pub overrides_file: bool,
}

/// What a family knows about its tokenizer beyond the model's files.
#[derive(Clone, Copy, Default)]
pub enum TokenizerSpec {
    /// tokenizer.json describes the whole tokenizer.
    #[default]
    FromFile,
    /// The class that tokenizer_config.json names applies, if it is one of these.
    OneOf(&'static [TokenizerClass]),
    /// transformers uses this class for the model type, whatever tokenizer_config.json names.
    Always(&'static TokenizerClass),
}

pub(crate) struct Tokenizer {
    /// Encodes special tokens as ordinary text.
    plain: tokenizers::Tokenizer,
    special_ids: HashMap<String, u32>,
    /// Matches any special token.
    special: Regex,
    /// The special tokens that a user's text may have.
    pub(crate) writable: &'static [&'static str],
    /// Special tokens by their role, such as `eos_token`.
    pub(crate) named_tokens: BTreeMap<String, String>,
}

/// The ids of each text between special tokens. Every turn's prompt repeats the earlier turns, which are encoded once.
pub(crate) type TokenCache = HashMap<String, Vec<u32>>;

/// Converts the `tokenizers` crate's boxed errors.
fn unboxed<T>(result: tokenizers::Result<T>) -> Result<T> {
    result.map_err(|error| anyhow!(error))
}

impl Tokenizer {
    /// The `image_token` counts as special, whatever the files say.
    pub(crate) fn read(folder: &Path, spec: TokenizerSpec, image_token: u32) -> Result<Self> {
        let mut config = serde_json::Map::new();
        for path in ["special_tokens_map.json", "tokenizer_config.json"].map(|name| folder.join(name)) {
            if path.exists() {
                config.extend(files::read_json::<serde_json::Map<_, _>>(&path)?);
            }
        }
        let mut plain = load(folder, config.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default(), spec)?;
        add_listed_tokens(&mut plain, config.get("added_tokens_decoder"))
            .with_context(|| folder.join("tokenizer_config.json").display().to_string())?;
        unboxed(plain.with_padding(None).with_truncation(None).map(drop))?;
        let placeholder = plain.get_added_tokens_decoder().remove(&image_token).filter(|token| !token.special);
        unboxed(plain.add_special_tokens(placeholder.map(|token| token.special(true))))?;
        plain.set_encode_special_tokens(true);

        let special = plain.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special);
        let special_ids: HashMap<_, _> = special.map(|(id, token)| (token.content, id)).collect();
        ensure!(!special_ids.is_empty(), "the tokenizer in {} has no special tokens", folder.display());
        let mut patterns: Vec<_> = special_ids.keys().map(|token| regex::escape(token)).collect();
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
        let named = config.iter().filter(|(name, _)| name.ends_with("_token"));
        let named_tokens = named
            .filter_map(|(name, token)| Some((name.clone(), token.get("content").unwrap_or(token).as_str()?.into())))
            .collect();
        Ok(Self { plain, special_ids, special: Regex::new(&patterns.join("|"))?, writable: &[], named_tokens })
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.plain.token_to_id(token)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.special_ids.values().any(|&special| special == id)
    }

    /// The first special token that `text` spells, and that [`Tokenizer::escape`] keeps as text.
    pub(crate) fn spelled_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.special.find_iter(text).map(|found| found.as_str()).find(|token| !self.writable.contains(token))
    }

    /// Escapes a user's text, so that [`Tokenizer::encode`] reads all of it but the `writable` tokens as text.
    pub(crate) fn escape(&self, text: &str) -> String {
        let hide = |found: &Captures| {
            let (first, rest) = found[0].split_at(found[0].ceil_char_boundary(1));
            let guard = if self.writable.contains(&&found[0]) { "" } else { GUARD };
            format!("{first}{guard}{rest}")
        };
        self.special.replace_all(&text.replace(GUARD, LITERAL_GUARD), hide).into_owned()
    }

    pub(crate) fn encode(&self, text: &str, cache: &mut TokenCache) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut start = 0;
        for found in self.special.find_iter(text) {
            self.encode_plain(&text[start..found.start()], cache, &mut ids)?;
            ids.push(self.special_ids[found.as_str()]);
            start = found.end();
        }
        self.encode_plain(&text[start..], cache, &mut ids)?;
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, cache: &mut TokenCache, ids: &mut Vec<u32>) -> Result<()> {
        if !cache.contains_key(text) {
            let runs: Vec<_> = text.split(LITERAL_GUARD).map(|run| run.replace(GUARD, "")).collect();
            cache.insert(text.to_owned(), unboxed(self.plain.encode_fast(runs.join(GUARD), false))?.get_ids().into());
        }
        ids.extend(&cache[text]);
        Ok(())
    }

    pub(crate) fn to_json(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.plain)?)
    }

    /// Runs of byte tokens, such as `<0xE5>`, are decoded here. The library would replace a whole run for one character
    /// that is incomplete, so a text would lose characters as it grows.
    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        let byte = |&id: &u32| {
            u8::from_str_radix(self.plain.id_to_token(id)?.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
        };
        let runs = ids.chunk_by(|id, next| byte(id).is_some() == byte(next).is_some());
        runs.map(|run| match run.iter().map(byte).collect::<Option<Vec<_>>>() {
            Some(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            None => unboxed(self.plain.decode(run, false)),
        })
        .collect()
    }
}

/// `class_name` is the `tokenizer_class` in tokenizer_config.json.
fn load(folder: &Path, class_name: &str, spec: TokenizerSpec) -> Result<tokenizers::Tokenizer> {
    let class = match spec {
        TokenizerSpec::FromFile => None,
        TokenizerSpec::OneOf(classes) => classes.iter().find(|class| class_name.starts_with(class.name)),
        TokenizerSpec::Always(class) => Some(class),
    };
    let json = folder.join("tokenizer.json");
    if !json.exists() {
        return from_vocabulary(folder, class);
    }
    let mut tokenizer = unboxed(tokenizers::Tokenizer::from_bytes(files::read(&json)?))
        .with_context(|| format!("cannot read {}", json.display()))?;
    if let Some(class) = class.filter(|class| class.overrides_file) {
        return with_pattern(tokenizer, class.pattern);
    }
    // transformers, and so serving, builds this class's pre-tokenizer itself, whatever tokenizer.json says.
    if class_name.starts_with("GPT2Tokenizer") {
        tokenizer.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
    }
    Ok(tokenizer)
}

/// Builds the tokenizer of a model that has only vocab.json and merges.txt.
fn from_vocabulary(folder: &Path, class: Option<&TokenizerClass>) -> Result<tokenizers::Tokenizer> {
    let vocabulary = folder.join("vocab.json");
    let merges = folder.join("merges.txt");
    let Some(class) = class.filter(|_| vocabulary.exists() && merges.exists()) else {
        bail!("{} has no tokenizer.json; copy it from the model that this one was made from", folder.display());
    };
    // The BPE parser would not say that a file is a Git LFS pointer.
    files::read(&vocabulary)?;
    files::read(&merges)?;
    let model = unboxed(BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build())
        .with_context(|| format!("cannot read {}", merges.display()))?;
    with_pattern(tokenizers::Tokenizer::new(model), class.pattern)
}

/// Normalizes to NFC, splits into words at `pattern`, and encodes each word's bytes.
fn with_pattern(mut tokenizer: tokenizers::Tokenizer, pattern: &str) -> Result<tokenizers::Tokenizer> {
    let words = unboxed(Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false))?;
    let bytes = ByteLevel::new(false, false, false);
    unboxed(tokenizer.with_normalizer(Some(NFC)).map(drop))?;
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()]))).with_decoder(Some(bytes));
    Ok(tokenizer)
}

/// tokenizer_config.json may list tokens that the vocabulary lacks.
fn add_listed_tokens(tokenizer: &mut tokenizers::Tokenizer, listed: Option<&Value>) -> Result<()> {
    let listed: BTreeMap<u32, AddedToken> = listed.map(files::parse).transpose()?.unwrap_or_default();
    let known = tokenizer.get_added_tokens_decoder();
    let new = listed.iter().filter(|(id, _)| !known.contains_key(id)).map(|(_, token)| token.clone());
    unboxed(tokenizer.add_tokens(new.collect::<Vec<_>>()))?;
    for (id, token) in listed {
        let found = tokenizer.token_to_id(&token.content);
        ensure!(found == Some(id), "{:?} has the id {id} here, but another in the vocabulary", token.content);
    }
    Ok(())
}
