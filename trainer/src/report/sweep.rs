//! A sweep's report.html.

use std::path::Path;

use anyhow::Result;
use minijinja::value::Serde;
use minijinja::{Value, context};
use serde::Serialize;

use super::page;
use super::pictures::Pictures;

#[derive(Serialize)]
pub(crate) struct SweepPage<'a> {
    pub(crate) status: &'a str,
    pub(crate) combinations: usize,
    /// The headings of a row's values, and of its figures.
    pub(crate) keys: Vec<&'a str>,
    pub(crate) columns: Vec<&'a str>,
    /// Best first.
    pub(crate) rows: Vec<SweepRow>,
    pub(crate) failures: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct SweepRow {
    /// The run's, which lies beside the page.
    pub(crate) folder: String,
    pub(crate) values: Vec<String>,
    pub(crate) figures: Vec<String>,
    /// The main score, between the ends of its interval.
    pub(crate) range: Option<[f64; 3]>,
}

impl SweepPage<'_> {
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let ranges = self.rows.iter().flat_map(|row| row.range);
        // The axis spans all intervals, in whole tenths.
        let low = ranges.clone().fold(1.0, |low: f64, range| low.min((10.0 * range[0]).floor() / 10.0));
        let high = ranges.fold(low + 0.1, |high, range| high.max((10.0 * range[2]).ceil() / 10.0));
        let done = self.rows.len() + self.failures.len();
        let variables = context! {
            name => "sweep",
            subtitle => format!("{}, after {done} of {} runs", self.status, self.combinations),
            status => self.status.to_owned(),
            sweep => Value::from(Serde(self)),
            low,
            high,
        };
        page::write(path, &mut Pictures::default(), |page| page.add("sweep.html", variables))
    }
}
