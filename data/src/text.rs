//! Text files in the encodings that editors and spreadsheets save, read as UTF-8, and their text made safe to print.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_16BE, UTF_16LE};

/// Never part of UTF-8. It stands for what a file's encoding does not allow, so that its own record is refused.
const MALFORMED: u8 = 0xff;

/// A small UTF-8 or UTF-16 file's text, with Unix line ends.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let mut utf8 = Vec::new();
    to_utf8(bytes, evident_encoding(bytes)?.unwrap_or(encoding_rs::UTF_8)).read_to_end(&mut utf8)?;
    let text = String::from_utf8(utf8).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        anyhow!("line {} is not UTF-8; save the file in that encoding", valid.split(|&byte| byte == b'\n').count())
    })?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// With its control characters escaped, but for those `kept`: the data must not give the terminal commands.
pub fn for_terminal(text: &str, kept: &[char]) -> String {
    let visible =
        |c: char| if c.is_control() && !kept.contains(&c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(visible).collect()
}

/// Whether `data.encoding` may be this.
pub fn is_encoding(label: &str) -> bool {
    labelled(label).is_ok()
}

pub(crate) fn labelled(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| format!("there is no encoding {label:?}"))
}

/// What a byte order mark says, or the zero bytes of UTF-16 without one.
pub(crate) fn evident_encoding(start: &[u8]) -> Result<Option<&'static Encoding>> {
    let is_utf32 =
        matches!(start, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] | [1..=255, 0, 0, 0, 1..=255, 0, 0, 0, ..]);
    ensure!(!is_utf32, "this is UTF-32; save the file as UTF-8");
    Ok(Encoding::for_bom(start).map(|(encoding, _)| encoding).or(match start {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    }))
}

/// Drops a byte order mark.
pub(crate) fn to_utf8(source: impl BufRead, encoding: &'static Encoding) -> impl Read {
    Transcoder { source, decoder: Some(encoding.new_decoder_with_bom_removal()), ready: io::Cursor::default() }
}

struct Transcoder<R> {
    source: R,
    /// Until the source ends.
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
