//! Workbooks, as openpyxl and LibreOffice write them.

use std::fs;
use std::path::PathBuf;

use vlft_data::Split;

use crate::harness::{DataFolder, assert_mentions, shared};

fn fixture(name: &str) -> PathBuf {
    shared("fixtures/tables").join(name)
}

#[test]
fn each_cell_is_what_libreoffice_shows() {
    let data = DataFolder::new();
    // The export keeps the padding of an accounting format.
    let export = fs::read_to_string(fixture("formats.csv")).unwrap().replace(", 12.40 \n", ",12.40\n");
    let expected = data.answers(&data.write("export.csv", export));
    assert_eq!(expected.len(), 31);
    for name in ["formats.xlsx", "formats-1904.xlsx", "formats-iso.xlsx"] {
        assert_eq!(data.answers(&fixture(name)), expected, "{name}");
    }
}

#[test]
fn each_kind_of_workbook_gives_the_twins_examples() {
    let data = DataFolder::new();
    let answer = |shop, total| format!(r#"{{"shop": "{shop}", "total": "{total}"}}"#);
    let twin = data.twin(&[("0.png", &answer("Alder", "12.40")), ("1.png", &answer("Alder", "7.00"))]);
    for name in ["fields.xlsx", "fields.xls", "fields.ods", "sheets.xlsx"] {
        assert_eq!(data.read(&fixture(name), Split::Train).digest(), twin, "{name}");
    }
    let held_out = data.read(&fixture("sheets.xlsx"), Split::Validation);
    assert_eq!(held_out.digest(), data.twin(&[("2.png", &answer("Birch", "1.00"))]));
}

#[test]
fn a_cell_that_cannot_be_read_as_it_is_meant_is_named() {
    let data = DataFolder::new();
    let (dataset, faults) = data.try_read(&fixture("bad-cells.xlsx"), Split::Train).unwrap();
    assert_eq!((dataset.len(), faults.count()), (1, 4));
    let causes = [
        ", row 2: C2: it shows the error #N/A",
        ", row 3: C3: a spreadsheet keeps only 15",
        "row 4: D4 is in",
        "C5: vlft has only the English",
    ];
    assert_mentions(&faults.lines().join("\n"), &causes);
    assert_mentions(&data.faults(&fixture("formula.xlsx")), &["formula in C2 has no stored result"]);
    assert_mentions(&data.faults(&fixture("formats.ods")), &["C4 is not text", "save the workbook as .xlsx"]);
}

#[test]
fn a_workbook_that_is_damaged_or_expands_hugely_is_refused() {
    let data = DataFolder::new();
    let whole = fs::read(fixture("fields.xlsx")).unwrap();
    data.refuses("a.xlsx", &whole[..whole.len() / 2], &["a.xlsx", "damaged"]);
    for name in ["long-xml.xlsx", "long-text.xlsx"] {
        assert_mentions(&data.faults(&fixture(name)), &[name, "unpacks to more than the limit"]);
    }
}
