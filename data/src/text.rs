//! Decoding text files to UTF-8, and escaping text for the terminal.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_16BE, UTF_16LE};

/// Replaces malformed input. This byte is never valid UTF-8, so the record that holds it is refused, with its line.
const MALFORMED: u8 = 0xff;

/// Decodes a whole UTF-8 or UTF-16 file, and converts its line ends to `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let mut utf8 = Vec::new();
    to_utf8(bytes, detect_encoding(bytes)?.unwrap_or(encoding_rs::UTF_8)).read_to_end(&mut utf8)?;
    let text = String::from_utf8(utf8).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        anyhow!("line {} is not UTF-8; save the file in that encoding", valid.split(|&byte| byte == b'\n').count())
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Escapes the control characters that are not `kept`, so that data cannot send commands to the terminal.
pub fn for_terminal(text: &str, kept: &[char]) -> String {
    let visible =
        |c: char| if c.is_control() && !kept.contains(&c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(visible).collect()
}

/// Whether `label` is a valid value of `data.encoding`.
pub fn is_encoding(label: &str) -> bool {
    labelled(label).is_ok()
}

pub(crate) fn labelled(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| format!("there is no encoding {label:?}"))
}

/// The encoding that a byte order mark names. UTF-16 without a mark is recognized by its zero bytes.
pub(crate) fn detect_encoding(start: &[u8]) -> Result<Option<&'static Encoding>> {
    let is_utf32 =
        matches!(start, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] | [1..=255, 0, 0, 0, 1..=255, 0, 0, 0, ..]);
    ensure!(!is_utf32, "this is UTF-32; save the file as UTF-8");
    Ok(Encoding::for_bom(start).map(|(encoding, _)| encoding).or(match start {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }))
}

/// Decodes a stream, and drops its byte order mark. `encoding_rs_io` would turn malformed input into U+FFFD, which
/// could not be told from a U+FFFD that the text really has.
pub(crate) fn to_utf8(source: impl BufRead, encoding: &'static Encoding) -> impl Read {
    Transcoder { source, decoder: Some(encoding.new_decoder_with_bom_removal()), ready: io::Cursor::default() }
}

struct Transcoder<R> {
    source: R,
    /// `None` once the source has ended.
    decoder: Option<Decoder>,
    ready: io::Cursor<Vec<u8>>,
}

impl<R: BufRead> Read for Transcoder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let input = self.source.fill_buf()?;
            let mut output = std::mem::take(&mut self.ready).into_inner();
            let is_last = input.is_empty();
            output.resize(1 << 12, 0);
            let (result, read, written) = decoder.decode_to_utf8_without_replacement(input, &mut output, is_last);
            self.source.consume(read);
            output.truncate(written);
            match result {
                DecoderResult::Malformed(..) => output.push(MALFORMED),
                DecoderResult::InputEmpty if is_last => self.decoder = None,
                _ => {}
            }
            self.ready = io::Cursor::new(output);
        }
        self.ready.read(out)
    }
}
