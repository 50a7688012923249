//! The model's tokenizer, made so that only the template can write a special token.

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

/// A Unicode noncharacter. Put inside a special token in a user's text, it hides that token until the text is encoded.
const GUARD: &str = "\u{fdd0}";
/// How a guard that the user wrote is spelled meanwhile.
const LITERAL_GUARD: &str = "\u{fdd0}\u{fdd1}";
/// All the characters of both.
pub(crate) const GUARDS: &str = LITERAL_GUARD;

/// Where Qwen2's tokenizer splits text. Only its tokenizer.json records this.
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Qwen3.5's keeps combining marks with their letters.
const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

pub(crate) struct Tokenizer {
    /// Reads special tokens as ordinary text.
    plain: tokenizers::Tokenizer,
    special_ids: HashMap<String, u32>,
    special: Regex,
    /// Such as `eos_token`.
    pub(crate) named_tokens: BTreeMap<String, String>,
}

/// The tokens of the texts between special tokens so far. Each turn's prompt repeats those of all turns before it.
pub(crate) type Encoded = HashMap<String, Vec<u32>>;

/// The `tokenizers` crate's errors are boxed.
fn unboxed<T>(result: tokenizers::Result<T>) -> Result<T> {
    result.map_err(|error| anyhow!(error))
}

impl Tokenizer {
    /// `class` outranks the one that the files name.
    pub(crate) fn read(folder: &Path, class: Option<&str>) -> Result<Self> {
        let mut config = serde_json::Map::new();
        for path in ["special_tokens_map.json", "tokenizer_config.json"].map(|name| folder.join(name)) {
            if path.exists() {
                config.extend(files::read_json::<serde_json::Map<_, _>>(&path)?);
            }
        }
        let class = class.or(config.get("tokenizer_class").and_then(Value::as_str)).unwrap_or_default();
        let mut plain = load(folder, class)?;
        add_listed_tokens(&mut plain, config.get("added_tokens_decoder"))
            .with_context(|| folder.join("tokenizer_config.json").display().to_string())?;
        unboxed(plain.with_padding(None).with_truncation(None).map(drop))?;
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
        Ok(Self { plain, special_ids, special: Regex::new(&patterns.join("|"))?, named_tokens })
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.plain.token_to_id(token)
    }

    /// Marks a user's text, so that [`Tokenizer::encode`] reads all of it as text.
    pub(crate) fn escape(&self, text: &str) -> String {
        let hide = |found: &Captures| {
            let (first, rest) = found[0].split_at(found[0].ceil_char_boundary(1));
            format!("{first}{GUARD}{rest}")
        };
        self.special.replace_all(&text.replace(GUARD, LITERAL_GUARD), hide).into_owned()
    }

    pub(crate) fn encode(&self, text: &str, encoded: &mut Encoded) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut start = 0;
        for found in self.special.find_iter(text) {
            self.encode_plain(&text[start..found.start()], encoded, &mut ids)?;
            ids.push(self.special_ids[found.as_str()]);
            start = found.end();
        }
        self.encode_plain(&text[start..], encoded, &mut ids)?;
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, encoded: &mut Encoded, ids: &mut Vec<u32>) -> Result<()> {
        if !encoded.contains_key(text) {
            let runs: Vec<_> = text.split(LITERAL_GUARD).map(|run| run.replace(GUARD, "")).collect();
            encoded.insert(text.to_owned(), unboxed(self.plain.encode_fast(runs.join(GUARD), false))?.get_ids().into());
        }
        ids.extend(&encoded[text]);
        Ok(())
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String> {
        unboxed(self.plain.decode(ids, false))
    }
}

fn load(folder: &Path, class: &str) -> Result<tokenizers::Tokenizer> {
    let [whole, vocabulary, merges] = ["tokenizer.json", "vocab.json", "merges.txt"].map(|name| folder.join(name));
    let is = |name: &str| class.starts_with(name);
    let mut tokenizer = if whole.exists() {
        let loaded = unboxed(tokenizers::Tokenizer::from_bytes(files::read(&whole)?));
        loaded.with_context(|| format!("cannot read {}", whole.display()))?
    } else if (is("Qwen2Tokenizer") || is("Qwen3_5Tokenizer")) && vocabulary.exists() && merges.exists() {
        // The parser would not say that a file is a Git LFS pointer.
        [&vocabulary, &merges].into_iter().try_for_each(|path| files::read(path).map(drop))?;
        let model = unboxed(BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy()).build());
        let model = model.with_context(|| format!("cannot read {}", merges.display()))?;
        in_qwen_style(tokenizers::Tokenizer::new(model), QWEN2_WORDS)?
    } else {
        bail!("{} has no tokenizer.json; copy it from the model that this one was made from", folder.display());
    };
    // transformers builds the splitting of these classes itself, whatever the file says, and so does serving.
    if is("GPT2Tokenizer") {
        tokenizer.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
    }
    if is("Qwen3_5Tokenizer") { in_qwen_style(tokenizer, QWEN3_5_WORDS) } else { Ok(tokenizer) }
}

fn in_qwen_style(mut tokenizer: tokenizers::Tokenizer, words: &str) -> Result<tokenizers::Tokenizer> {
    let words = unboxed(Split::new(SplitPattern::Regex(words.into()), SplitDelimiterBehavior::Isolated, false))?;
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

#[cfg(test)]
mod tests {
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

    use super::*;

    #[test]
    fn qwen3_5_keeps_marks_with_their_letters_whatever_its_file_says() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/goldens/models/qwen3.5");
        let words = |class| {
            let mut text = PreTokenizedString::from("कुल राशि");
            load(&folder, class).unwrap().get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
            text.get_splits(OffsetReferential::Original, OffsetType::Char).len()
        };
        assert_eq!([words("Qwen3_5Tokenizer"), words("")], [2, 7]);
    }
}
