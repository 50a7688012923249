//! The text that a spreadsheet shows in a cell: 12.4 in the format `0.00` is 12.40.

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, Style};
use chrono::{NaiveDate, NaiveDateTime, NaiveTime};
use ssfmt::{DateSystem, FormatOptions, NumberFormat};

use crate::value::excerpt;

/// A spreadsheet keeps 15 digits of a number.
const FIRST_INEXACT: f64 = 1e15;
const SECONDS_PER_DAY: f64 = 86_400.0;

enum Format {
    General,
    Code(String),
    /// The file does not say how it is shown, as that follows each computer's region. This ISO 8601 code stands in.
    Regional(&'static str),
    /// It names months or days in a language other than English, which is the only one that ssfmt has.
    Foreign,
}

pub(super) struct CellFormats {
    /// By style, each with its code once that has been parsed.
    formats: Vec<(Format, Option<NumberFormat>)>,
    options: FormatOptions,
    /// A date has been written in a format that stands in for a regional one.
    pub(super) has_regional_date: bool,
}

impl Format {
    fn of(style: &Style) -> Self {
        let Some(format) = &style.number_format else { return Self::General };
        let code = format.format_code.as_str();
        // The ids are those of ECMA-376's built-in formats.
        match format.format_id {
            Some(14 | 27..=31 | 34..=36 | 50..=58) => Self::Regional("yyyy-mm-dd"),
            Some(22) => Self::Regional("yyyy-mm-dd hh:mm"),
            Some(32 | 33) => Self::Regional("hh:mm:ss"),
            _ if code.starts_with("[$-F800]") || code.starts_with("[$-x-sysdate]") => Self::Regional("yyyy-mm-dd"),
            _ if has_foreign_names(code) => Self::Foreign,
            _ if code.eq_ignore_ascii_case("general") || code == "@" => Self::General,
            _ => Self::Code(code.to_owned()),
        }
    }
}

/// A code starts with its language, as `[$-407]` or `[$-de-DE]`. The numbers of English end in 09.
fn has_foreign_names(code: &str) -> bool {
    let code = code.to_lowercase();
    code.strip_prefix("[$-").and_then(|rest| rest.split_once(']')).is_some_and(|(language, rest)| {
        (rest.contains("mmm") || rest.contains("ddd")) && !language.ends_with("09") && !language.starts_with("en")
    })
}

impl CellFormats {
    pub(super) fn new(styles: &[Style], has_1904_epoch: bool) -> Self {
        let date_system = if has_1904_epoch { DateSystem::Date1904 } else { DateSystem::Date1900 };
        Self {
            formats: styles.iter().map(|style| (Format::of(style), None)).collect(),
            options: FormatOptions { date_system, ..FormatOptions::default() },
            has_regional_date: false,
        }
    }

    pub(super) fn text(&mut self, cell: &DataRef, style: usize) -> Result<String> {
        match cell {
            DataRef::Empty => Ok(String::new()),
            DataRef::String(text) => Ok(text.replace("\r\n", "\n")),
            DataRef::SharedString(text) => Ok(text.replace("\r\n", "\n")),
            DataRef::Bool(is_true) => Ok(if *is_true { "TRUE" } else { "FALSE" }.into()),
            DataRef::Int(number) => self.number(*number as f64, style),
            DataRef::Float(number) => self.number(*number, style),
            DataRef::DateTime(date) => self.number(date.as_f64(), style),
            DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => match self.serial_number(text) {
                Some(number) if !matches!(self.formats.get(style), None | Some((Format::General, _))) => {
                    self.number(number, style)
                }
                _ => Ok(text.clone()),
            },
            DataRef::Error(error) => bail!("it shows the error {error}; correct it"),
        }
    }

    fn number(&mut self, number: f64, style: usize) -> Result<String> {
        ensure!(
            number.abs() < FIRST_INEXACT,
            "a spreadsheet keeps only 15 digits of {number}; format the cell as text, and type it again"
        );
        let number: f64 = format!("{number:.14e}").parse()?;
        let (code, parsed) = match self.formats.get_mut(style) {
            Some((Format::Code(code), parsed)) => (code.as_str(), parsed),
            Some((Format::Regional(code), parsed)) => {
                self.has_regional_date = true;
                (*code, parsed)
            }
            Some((Format::Foreign, _)) => {
                bail!("vlft has only the English names of months and days; give the date a format in digits")
            }
            // General shows what the column's width allows, so here it has all 15 digits.
            _ => return Ok(number.to_string()),
        };
        let unknown = || format!("vlft cannot show {number} in the format {:?}; choose another", excerpt(code));
        let format = match parsed {
            Some(format) => format,
            None => parsed.insert(NumberFormat::parse(code).with_context(unknown)?),
        };
        // A spreadsheet rounds the decimal 1.005 up, although the nearest float lies just below it.
        let nudged = if number.fract() == 0.0 { number } else { number * (1.0 + 2.0 * f64::EPSILON) };
        let text = format.try_format(nudged, &self.options).with_context(unknown)?;
        // What rounds to zero has no sign, unless the code has a section for negative numbers.
        let is_zero = number < 0.0 && !code.contains(';') && !text.contains(|letter| matches!(letter, '1'..='9'));
        let text = text.strip_prefix('-').filter(|_| is_zero).unwrap_or(&text);
        // Accounting formats pad a number to align it.
        Ok(Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" "))
    }

    /// The days since the workbook's epoch, for a date that is stored as text, as in strict Office Open XML.
    fn serial_number(&self, iso: &str) -> Option<f64> {
        let epoch = match self.options.date_system {
            DateSystem::Date1900 => NaiveDate::from_ymd_opt(1899, 12, 30)?,
            DateSystem::Date1904 => NaiveDate::from_ymd_opt(1904, 1, 1)?,
        };
        let iso = iso.trim_end_matches('Z');
        let date = iso.parse::<NaiveDate>().map(|date| date.and_time(NaiveTime::MIN));
        let time = iso.parse::<NaiveTime>().map(|time| epoch.and_time(time));
        let moment = iso.parse::<NaiveDateTime>().or(date).or(time).ok()?;
        Some((moment - epoch.and_time(NaiveTime::MIN)).as_seconds_f64() / SECONDS_PER_DAY)
    }
}
