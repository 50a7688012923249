//! Splits PTX into tokens: words, strings and single punctuation marks.

use crate::error::error;
use crate::{Error, Result};

/// A number as it is written. Its meaning depends on the instruction's type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Literal {
    Integer(u64),
    Single(f32),
    Double(f64),
}

#[derive(Clone)]
pub(super) struct Lexer<'a> {
    /// The text that is still to be read. It starts at a token, or is empty.
    rest: &'a str,
    line: u32,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str, first_line: u32) -> Self {
        let mut lexer = Self { rest: text, line: first_line };
        lexer.skip(0);
        lexer
    }

    pub(super) fn line(&self) -> u32 {
        self.line
    }

    /// The next token, which is empty at the end. `ld.global.u32` and `%tid.x` are one word, `.reg.b32` is two.
    pub(super) fn peek(&self) -> &'a str {
        let bytes = self.rest.as_bytes();
        let in_name = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | b'%');
        let length = match bytes.first() {
            None => 0,
            Some(b'"') => self.rest[1..].find('"').map_or(bytes.len(), |end| end + 2),
            Some(&first) if first == b'.' || in_name(first) => {
                let mut end = 1;
                loop {
                    match bytes[end..] {
                        [b':', b':', ..] => end += 2,
                        [byte, ..] if in_name(byte) || (byte == b'.' && first != b'.') => end += 1,
                        _ => break end,
                    }
                }
            }
            Some(_) => self.rest.ceil_char_boundary(1),
        };
        &self.rest[..length]
    }

    pub(super) fn take(&mut self) -> &'a str {
        let token = self.peek();
        self.skip(token.len());
        token
    }

    pub(super) fn take_if(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        if found {
            self.skip(token.len());
        }
        found
    }

    pub(super) fn expect(&mut self, token: &str) -> Result {
        if self.take_if(token) { Ok(()) } else { Err(self.unexpected()) }
    }

    /// Takes a token such as `.shared`, if `parse` knows the word after the dot.
    pub(super) fn directive<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let parsed = parse(self.peek().strip_prefix('.')?)?;
        self.take();
        Some(parsed)
    }

    pub(super) fn at_name(&self) -> bool {
        self.rest.starts_with(|first: char| first.is_ascii_alphabetic() || matches!(first, '_' | '$' | '%'))
    }

    pub(super) fn name(&mut self) -> Result<&'a str> {
        if self.at_name() { Ok(self.take()) } else { Err(self.unexpected()) }
    }

    pub(super) fn literal(&mut self) -> Result<Literal> {
        let negative = self.take_if("-");
        let literal = parse_literal(self.peek()).ok_or_else(|| self.unexpected())?;
        self.take();
        Ok(match literal {
            _ if !negative => literal,
            Literal::Integer(value) => Literal::Integer(value.wrapping_neg()),
            Literal::Single(value) => Literal::Single(-value),
            Literal::Double(value) => Literal::Double(-value),
        })
    }

    pub(super) fn integer(&mut self) -> Result<u64> {
        let start = self.clone();
        if let Literal::Integer(value) = self.literal()? { Ok(value) } else { Err(start.unexpected()) }
    }

    /// Parses a comma-separated list, and consumes the token that ends it.
    pub(super) fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.take_if(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Consumes a pair of braces, and returns them with the text between.
    pub(super) fn braces(&mut self) -> Result<&'a str> {
        let start = self.rest;
        self.expect("{")?;
        let mut depth = 1;
        while depth > 0 {
            match self.take() {
                "{" => depth += 1,
                "}" => depth -= 1,
                "" => return Err(self.unexpected()),
                _ => {}
            }
        }
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// Skips to the end of the line, for the directives that end without a semicolon.
    pub(super) fn skip_line(&mut self) {
        self.skip(self.rest.find('\n').unwrap_or(self.rest.len()));
    }

    pub(super) fn unexpected(&self) -> Error {
        match self.peek() {
            "" => error!(Unsupported, "PTX line {}: unexpected end", self.line),
            token => error!(Unsupported, "PTX line {}: unexpected `{token}`", self.line),
        }
    }

    /// Drops some bytes, and the blanks and comments after them.
    fn skip(&mut self, bytes: usize) {
        let start = &self.rest[bytes..];
        let mut rest = start.trim_ascii_start();
        while let [b'/', second @ (b'/' | b'*'), ..] = rest.as_bytes() {
            let end = if *second == b'/' { "\n" } else { "*/" };
            rest = rest[2..].split_once(end).map_or("", |(_, after)| after).trim_ascii_start();
        }
        self.line += start[..start.len() - rest.len()].bytes().filter(|&byte| byte == b'\n').count() as u32;
        self.rest = rest;
    }
}

fn parse_literal(word: &str) -> Option<Literal> {
    let word = word.strip_suffix('U').unwrap_or(word);
    let digits = |skip: usize, radix| u64::from_str_radix(&word[skip..], radix).ok();
    match word.as_bytes() {
        [b'0', b'f' | b'F', ..] => digits(2, 16).map(|bits| Literal::Single(f32::from_bits(bits as u32))),
        [b'0', b'd' | b'D', ..] => digits(2, 16).map(|bits| Literal::Double(f64::from_bits(bits))),
        [b'0', b'x' | b'X', ..] => digits(2, 16).map(Literal::Integer),
        [b'0', b'b' | b'B', ..] => digits(2, 2).map(Literal::Integer),
        [b'0'..=b'9', ..] if word.contains('.') => word.parse().ok().map(Literal::Double),
        [b'0', ..] => digits(0, 8).map(Literal::Integer),
        _ => digits(0, 10).map(Literal::Integer),
    }
}
