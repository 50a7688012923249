//! Where a record says that an image is: in a file, in the record itself, or on a server.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD_PAD_INDIFFERENT, URL_SAFE_PAD_INDIFFERENT};
use percent_encoding::percent_decode_str;
use tokenizers::NormalizedString;

use crate::value::{Value, excerpt};

/// Linux's `PATH_MAX`.
const PATH_BYTES: usize = 4096;
/// How a JPEG and a PNG start in base64.
const BASE64_STARTS: [&str; 2] = ["/9j/", "iVBORw0KGgo"];
const EXTENSIONS: [&str; 17] = [
    "jpg", "jpeg", "jfif", "png", "webp", "bmp", "tif", "tiff", "pdf", "heic", "heif", "avif", "gif", "pnm", "ppm",
    "pgm", "pbm",
];
/// Where an object has its image. `datasets` writes {bytes, path}, OpenAI {url}, and Anthropic {source: {data}}.
const BASE64_KEYS: [&str; 2] = ["bytes", "data"];
const OBJECT_KEYS: [&str; 8] = ["bytes", "source", "path", "url", "src", "file_data", "file_uri", "fileUri"];
/// The paths under which Label Studio serves a task's file.
pub(crate) const UPLOADS: &str = "/data/upload/";
const LOCAL_FILES: &str = "/data/local-files/";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Path(String),
    Bytes(Vec<u8>),
    Remote(String),
}

impl Source {
    /// A column's images: none, one, or a list. In a table's cell, a list may be JSON, or have Python's single quotes.
    pub(crate) fn all_in(value: &Value) -> Result<Vec<Self>> {
        match value {
            _ if value.is_blank() => Ok(Vec::new()),
            Value::List(items) => items.iter().map(Self::new).collect(),
            Value::Text(text) if text.starts_with('[') && text.ends_with(']') => {
                let list = Value::parse(text).or_else(|_| Value::parse(&text.replace('\'', "\"")));
                Self::all_in(&list.context("the list of images is not JSON")?)
            }
            _ => Ok(vec![Self::new(value)?]),
        }
    }

    pub(crate) fn new(value: &Value) -> Result<Self> {
        match value {
            Value::Text(text) => Self::parse(text),
            Value::Bytes(bytes) => Ok(Self::Bytes(bytes.clone())),
            Value::Object(_) => match value.first_of(&BASE64_KEYS) {
                Value::Text(text) if !text.starts_with("data:") => Ok(Self::Bytes(base64(text)?)),
                Value::Null => Self::new(value.first_of(&OBJECT_KEYS)),
                embedded => Self::new(embedded),
            },
            _ => bail!("an image must be a path, a URL, or an object with \"bytes\", \"path\" or \"url\""),
        }
    }

    /// Whether the value alone shows that it is an image: bytes, base64, or a name with an image's extension.
    pub(crate) fn is_image(value: &Value) -> bool {
        match value {
            Value::Text(text) => Self::names_image(text),
            _ => matches!(value, Value::Bytes(_)),
        }
    }

    /// [`Source::is_image`] for a text. A URL's query does not count.
    pub(crate) fn names_image(text: &str) -> bool {
        let name = if text.starts_with("http") { text.split('?').next().unwrap_or(text) } else { text };
        BASE64_STARTS.iter().chain(&["data:image"]).any(|start| text.starts_with(start))
            || has_image_extension(name.trim_end_matches([' ', '"', '\'', ']']))
            || text.contains(LOCAL_FILES)
    }

    /// Whether both are the same, or are paths to files of the same name.
    pub(crate) fn has_name_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Path(ours), Self::Path(theirs)) => {
                ours.trim().rsplit(['/', '\\']).next() == theirs.trim().rsplit(['/', '\\']).next()
            }
            _ => self == other,
        }
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        if let Some(path) = label_studio_path(text) {
            return Ok(Self::Path(path));
        }
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let has_scheme = |name: &str| scheme.eq_ignore_ascii_case(name);
        if has_scheme("data") {
            let (kind, data) = rest.split_once(',').context("the data: URL has no comma before its data")?;
            let data = percent_decode_str(data);
            let is_base64 = kind.to_lowercase().ends_with("base64");
            return Ok(Self::Bytes(if is_base64 { base64(&data.decode_utf8_lossy())? } else { data.collect() }));
        }
        if text.len() > 64 && BASE64_STARTS.iter().any(|start| text.starts_with(start)) {
            return Ok(Self::Bytes(base64(text)?));
        }
        if has_scheme("http") || has_scheme("https") {
            return Ok(Self::Remote(text.trim().to_owned()));
        }
        ensure!(text.len() <= PATH_BYTES, "{:?} is too long for a path; embed an image as a data: URL", excerpt(text));
        ensure!(!text.trim().is_empty(), "an image's path is empty");
        if has_scheme("file") {
            let path = rest.strip_prefix("//localhost").or(rest.strip_prefix("//")).unwrap_or(rest);
            return Ok(Self::Path(percent_decode_str(path).decode_utf8().unwrap_or(Cow::from(path)).into_owned()));
        }
        ensure!(scheme.len() < 2 || !rest.starts_with("//"), "vlft cannot fetch {:?}; download it", excerpt(text));
        // Windows' "Copy as path" puts quotes around it.
        let unquoted = text.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        Ok(Self::Path(unquoted.filter(|path| has_image_extension(path)).unwrap_or(text).to_owned()))
    }
}

pub(crate) fn has_image_extension(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, end)| EXTENSIONS.iter().any(|known| end.eq_ignore_ascii_case(known)))
}

/// The path in `/data/upload/1/a%20b.png`, or in `/data/local-files/?d=scans/a.png` on any server.
fn label_studio_path(text: &str) -> Option<String> {
    let text = Some(text).filter(|text| text.starts_with(['/', 'h']) && text.len() <= PATH_BYTES)?;
    let decoded = |path| percent_decode_str(path).decode_utf8_lossy();
    match text.split_once(LOCAL_FILES).and_then(|(_, query)| query.strip_prefix("?d=")) {
        Some(path) => Some(format!("{LOCAL_FILES}{}", decoded(path).trim_start_matches('/'))),
        None => text.starts_with(UPLOADS).then(|| decoded(text).into_owned()),
    }
}

fn base64(text: &str) -> Result<Vec<u8>> {
    let digits = Vec::from_iter(text.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    let bytes = STANDARD_PAD_INDIFFERENT.decode(&digits).or_else(|_| URL_SAFE_PAD_INDIFFERENT.decode(&digits));
    bytes.ok().context("the embedded image is not whole base64; encode it again")
}

/// Resolves a path that a user wrote. If no such file exists, tries it trimmed, with `/` for Windows' `\`, and in
/// both Unicode normal forms, since macOS decomposes accents.
pub fn locate(folder: &Path, written: &str) -> PathBuf {
    let exact = folder.join(written);
    if exact.exists() {
        return exact;
    }
    let plain = written.trim().replace('\\', "/");
    if plain == written && plain.is_ascii() {
        return exact;
    }
    let mut accents = NormalizedString::from(plain.as_str());
    let spellings = [plain, accents.nfc().get().to_owned(), accents.nfd().get().to_owned()];
    spellings.iter().map(|spelling| folder.join(spelling)).find(|path| path.exists()).unwrap_or(exact)
}
