//! Text files in the encodings that editors and spreadsheets save, read as UTF-8, and their text made safe to print.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_16BE, UTF_16LE};

/// Never part of UTF-8. It stands for what a file's encoding does not allow, so that its own record is refused.
const MALFORMED: u8 = 0xff;

/// What stands beside a word in Windows-1252: `€„…‹‘’“”–—™›`, a no-break space, and `©«®°²³´·»`.
const SIGNS: &[u8] = b"\x80\x84\x85\x8b\x91\x92\x93\x94\x96\x97\x99\x9b\xa0\xa9\xab\xae\xb0\xb2\xb3\xb4\xb7\xbb";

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

/// What a whole file's bytes say of its encoding.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) has_malformed_utf8: bool,
    /// It has what a Western European text in Windows-1252 would not.
    pub(crate) is_unlike_windows_1252: bool,
}

impl Survey {
    pub(crate) fn of(reader: impl BufRead) -> io::Result<Self> {
        // In Windows-1252 these are unassigned, or rare signs that are common in Shift JIS and Mac Roman.
        const RARE: [u8; 12] = [0x81, 0x82, 0x83, 0x86, 0x87, 0x88, 0x8d, 0x8e, 0x8f, 0x90, 0x9d, 0x9f];
        let (mut survey, mut run) = (Self::default(), Vec::new());
        for byte in reader.bytes().chain([Ok(b'\n')]) {
            let byte = byte?;
            // A run of bytes outside ASCII is judged at its end, or between two characters once it is long.
            let is_long = run.len() >= 64 && (byte >= 0xc0 || run.len() >= 68);
            if !run.is_empty() && (byte.is_ascii() || is_long) {
                let is_utf8 = str::from_utf8(&run).is_ok();
                // Other scripts fill whole words with such bytes.
                let is_word = (run.len() > 3 && run.iter().filter(|byte| !SIGNS.contains(byte)).count() > 2)
                    || run.iter().filter(|&&byte| byte >= 0xc0).count() > 2;
                let is_meant_as_utf8 = is_utf8 && !is_end_of_western_word(&run);
                survey.has_malformed_utf8 |= !is_utf8;
                survey.is_unlike_windows_1252 |=
                    is_meant_as_utf8 || is_word || run.iter().any(|byte| RARE.contains(byte));
                run.clear();
            }
            run.extend((!byte.is_ascii()).then_some(byte));
        }
        Ok(survey)
    }
}

/// A last letter and its signs, such as `ß“` or `é »`, may be UTF-8 by chance. What Western text in UTF-8 has, which
/// is its own letters and signs, is not taken for that.
fn is_end_of_western_word(run: &[u8]) -> bool {
    match run {
        [] | [0xc2 | 0xc3 | 0xe2, ..] | [0xc5, 0x92 | 0x93] => false,
        [_, signs @ ..] => signs.iter().all(|byte| SIGNS.contains(byte)),
    }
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
            let (input, mut output) = (self.source.fill_buf()?, std::mem::take(&mut self.ready).into_inner());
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
