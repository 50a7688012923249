//! The output as CSV or as a workbook, with a column for each field. Every value is text, and stays so in a spreadsheet.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use rust_xlsxwriter::{Color, Format, FormatUnderline, IgnoreError, Url, Workbook};
use serde_json::Value;
use vlft_data::SheetLayout;
use vlft_data::text_formula::{protect, protect_name};

use super::rows::{Row, Rows};
use crate::scoring::{Confidence, Doubt};

/// Excel's limits for a sheet, less the header.
pub(super) const MOST_ROWS: usize = 1_048_575;
const MOST_LINKS: u32 = 65_530;
/// The least and the greatest width of a column, in characters.
const WIDTHS: [usize; 2] = [11, 60];

/// A row's cells, from left to right.
struct Cells {
    image: String,
    /// Each with its confidence.
    fields: Vec<(String, f64)>,
    confidence: f64,
    after: Vec<String>,
}

struct Sheet<'a> {
    layout: SheetLayout,
    rows: &'a Rows<'a>,
}

/// `schema` is that of the training answers, or null.
pub(super) fn write(file: &File, is_workbook: bool, rows: &Rows, schema: &Value) -> Result<()> {
    let mut layout = SheetLayout::new(schema);
    for row in rows.iter() {
        let Row { subject, answer } = row?;
        layout.add(&answer.text, subject.prompt.is_some());
    }
    for row in rows.iter() {
        layout.check(&row?.answer.text);
    }
    let sheet = Sheet { layout, rows };
    if is_workbook { sheet.write_workbook(file) } else { sheet.write_csv(file) }
}

impl Cells {
    fn texts(&self) -> impl Iterator<Item = &str> {
        let fields = self.fields.iter().map(|(text, _)| text.as_str());
        [self.image.as_str()].into_iter().chain(fields).chain([""]).chain(self.after.iter().map(String::as_str))
    }
}

impl Sheet<'_> {
    /// A cell that holds a list or an object is right if all values in it are.
    fn cells(&self, Row { subject, answer }: &Row) -> Cells {
        let prompt =
            subject.prompt.as_ref().map(|prompt| prompt.as_str().map_or_else(|| prompt.to_string(), str::to_owned));
        let [texts, after] = self.layout.row(&answer.text, &prompt.unwrap_or_default());
        let Confidence { answer: whole, fields } = self.rows.calibration.confidence(&answer.likelihood);
        let of_column = |key: &str| {
            let inside = answer.likelihood.fields.iter().zip(&fields).filter(|(field, _)| field.is_under(key));
            inside.map(|(_, &chance)| chance).reduce(|a, b| a * b).unwrap_or(whole)
        };
        let confidences = self.layout.fields().map_or(vec![whole], |keys| keys.into_iter().map(of_column).collect());
        let image = match &subject.images[..] {
            [] => String::new(),
            [only] => only.clone(),
            several => Value::from(several).to_string(),
        };
        Cells {
            image,
            fields: texts.into_iter().zip(confidences).collect(),
            confidence: Confidence::rounded(whole),
            after,
        }
    }

    fn write_csv(&self, mut file: &File) -> Result<()> {
        let mut is_ascii = self.layout.header().concat().is_ascii();
        for row in self.rows.iter() {
            is_ascii &= self.cells(&row?).texts().all(str::is_ascii);
        }
        // Without this mark, Excel reads the file in the computer's legacy encoding.
        file.write_all(if is_ascii { b"" } else { "\u{feff}".as_bytes() })?;
        // With all text in quotes, a spreadsheet that also splits at `;` or tabs starts no cell inside a value.
        let mut writer = csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(file);
        writer.write_record(self.layout.header().into_iter().map(|name| protect_name(name).into_owned()))?;
        for row in self.rows.iter() {
            let Cells { image, fields, confidence, after } = self.cells(&row?);
            let values = |texts: Vec<String>| texts.into_iter().map(|text| protect(&text).into_owned());
            let fields = values(fields.into_iter().map(|(text, _)| text).collect());
            let record = [protect_name(&image).into_owned()].into_iter().chain(fields).chain([confidence.to_string()]);
            writer.write_record(record.chain(values(after)))?;
        }
        Ok(writer.flush()?)
    }

    fn write_workbook(&self, file: &File) -> Result<()> {
        let header = self.layout.header();
        let mut widths = Vec::from_iter(header.iter().map(|name| name.chars().count()));
        for row in self.rows.iter() {
            widths
                .iter_mut()
                .zip(self.cells(&row?).texts())
                .for_each(|(width, text)| *width = text.chars().count().max(*width));
        }
        let text = Format::new().set_num_format("@");
        let link = text.clone().set_font_color(Color::Blue).set_underline(FormatUnderline::Single);
        let chance = Format::new().set_num_format("0.00");
        let shaded = |format: &Format, confidence| match Doubt::of(confidence) {
            Some(Doubt::Doubtful) => format.clone().set_background_color(0xffc7ce),
            Some(Doubt::Unsure) => format.clone().set_background_color(0xffeb9c),
            None => format.clone(),
        };

        let mut workbook = Workbook::new();
        let sheet = workbook.add_worksheet_with_constant_memory()?.set_name("answers")?;
        for ((name, width), column) in header.iter().zip(widths).zip(0..) {
            sheet
                .set_column_format(column, &text)?
                .set_column_width(column, (width + 3).clamp(WIDTHS[0], WIDTHS[1]) as f64)?;
            sheet.write_string_with_format(0, column, *name, &text.clone().set_bold())?;
        }
        for (row, number) in self.rows.iter().zip(1..) {
            let row = row?;
            let Cells { image, fields, confidence, after } = self.cells(&row);
            let too_long = || format!("the row of {image} has more than the 32,767 characters of a cell; write .jsonl");
            match row.link().filter(|_| number <= MOST_LINKS) {
                Some(url) => {
                    sheet.write_url_with_format(number, 0, Url::new(format!("file:///{url}")).set_text(&image), &link)
                }
                None => sheet.write_string_with_format(number, 0, &image, &text),
            }
            .with_context(too_long)?;
            let confidence_column = 1 + fields.len() as u16;
            for ((value, confidence), column) in fields.into_iter().zip(1..) {
                sheet
                    .write_string_with_format(number, column, value, &shaded(&text, confidence))
                    .with_context(too_long)?;
            }
            sheet.write_number_with_format(number, confidence_column, confidence, &shaded(&chance, confidence))?;
            for (value, column) in after.into_iter().zip(confidence_column + 1..) {
                sheet.write_string_with_format(number, column, value, &text).with_context(too_long)?;
            }
        }
        let last_row = self.rows.len() as u32;
        let last_column = header.len() as u16 - 1;
        sheet.set_freeze_panes(1, 1)?.autofilter(0, 0, last_row, last_column)?;
        sheet.ignore_error_range(1, 0, last_row, last_column, IgnoreError::NumberStoredAsText)?;
        Ok(workbook.save_to_writer(file)?)
    }
}
