//! `="007"`: the formula that keeps a spreadsheet from reading a CSV file's cell as a number, a date or a formula.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

/// No spreadsheet takes a longer text for a number or a date.
const LONGEST_DATE: usize = 40;
/// Excel takes 255 UTF-16 units in a formula's string. A character has up to two, and so has a doubled quote.
const LONGEST_LITERAL: usize = 127;

static LITERAL: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#""((?:[^"]|"")*)""#).expect("the pattern is valid"));
static FORMULA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!("^={0}(?:&{0})*$", *LITERAL)).expect("the pattern is valid"));

fn may_be_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@', '#', '\'', '＝', '＋', '－', '＠'])
}

/// [`protect`] for the name of a file or a column, which no spreadsheet takes for a number if it has two letters.
pub fn protect_name(name: &str) -> Cow<'_, str> {
    let is_word = name.chars().filter(|c| c.is_alphabetic()).count() > 1 && !may_be_formula(name);
    if is_word { name.into() } else { protect(name) }
}

/// The cell that a spreadsheet shows, and saves, as `text`.
pub fn protect(text: &str) -> Cow<'_, str> {
    let may_be_number = text.contains(char::is_numeric)
        && !text.contains('\n')
        && (text.chars().count() <= LONGEST_DATE || text.chars().filter(|c| c.is_alphabetic()).count() <= 1);
    let is_boolean = ["true", "false"].iter().any(|word| text.eq_ignore_ascii_case(word));
    if !(may_be_formula(text) || may_be_number || is_boolean || text.trim_matches(' ') != text) {
        return text.into();
    }
    let characters = Vec::from_iter(text.chars());
    let literals = characters.chunks(LONGEST_LITERAL).map(|part| String::from_iter(part).replace('"', "\"\""));
    format!("=\"{}\"", Vec::from_iter(literals).join("\"&\"")).into()
}

/// The text that a spreadsheet shows for the cell.
pub(crate) fn unprotect(cell: String) -> String {
    if !cell.starts_with("=\"") || !FORMULA.is_match(&cell) {
        return cell;
    }
    LITERAL.captures_iter(&cell).map(|literal| literal[1].replace("\"\"", "\"")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_spreadsheet_would_change_is_protected_and_it_comes_back() {
        let long = format!("-{}", "\"&\"é".repeat(100));
        for text in ["007", "=1+1", "12.40", "25 MAR 2018", "@a", " a", "TRUE", "=\"a\"", &"9".repeat(50), &long] {
            assert!(protect(text).starts_with("=\""), "{text}");
            assert_eq!(unprotect(protect(text).into_owned()), text);
        }
        assert_eq!(protect("=\"a\""), "=\"=\"\"a\"\"\"");
        for text in ["", "Alder & Co.", "NO 2, JALAN TEMENGGUNG 19/9, SEKSYEN 9, BANDAR MAHKOTA"] {
            assert_eq!(protect(text), text);
        }
        assert_eq!(unprotect("=\"a\"+\"b\"".into()), "=\"a\"+\"b\"");
    }
}
