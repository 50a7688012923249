//! `vlft predict`: answers each of many documents, into a file that a person can correct and train on.

mod answering;
mod journal;
mod lines;
mod rows;
mod sheet;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use vlft_data::Documents;
use vlft_weights::files;

use crate::config::Config;
use crate::generate::Answerer;
use crate::inputs::adapter::AdapterSource;
use crate::inputs::data::Data;
use crate::plan::Task;
use crate::report::answers::AnswersReport;
use crate::report::progress::Counter;
use crate::runtime::{Inference, Loaded};
use crate::scoring::Doubt;
use answering::{Answering, Event};
use journal::Journal;
use lines::Lines;
use rows::{Namer, Rows};

#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Predicted {
    pub out: PathBuf,
    pub report: Option<PathBuf>,
    /// The documents that have a row.
    pub answered: usize,
    /// Those of them whose answers were there already.
    pub reused: usize,
    /// The documents that could not be read.
    pub failed: usize,
    /// The answers that are cut off, or are broken JSON.
    pub broken: usize,
    /// The fields, or the answers that have none.
    pub values: usize,
    /// Those with a confidence below 0.9.
    pub values_to_check: usize,
    pub is_calibrated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Jsonl,
    Csv,
    Xlsx,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("jsonl") => Ok(Self::Jsonl),
            Some("csv") => Ok(Self::Csv),
            Some("xlsx") => Ok(Self::Xlsx),
            _ => bail!("--out is {}; it must end in .jsonl, .csv or .xlsx", path.display()),
        }
    }
}

/// `inputs` are images, PDFs, folders of them, or data files. A bad document is logged and counted, and the rest go on.
pub fn predict(config: &Config, source: AdapterSource, inputs: &[PathBuf], out: &Path) -> Result<Predicted> {
    let format = Format::of(out)?;
    let is_out =
        |input: &PathBuf| input.canonicalize().is_ok_and(|input| out.canonicalize().is_ok_and(|out| input == out));
    ensure!(!inputs.iter().any(is_out), "{} is an input too; name another file with --out", out.display());
    let data = &config.settings().data;
    let is_trained_on = data.train.all().iter().chain(data.validation_files()).any(is_out);
    ensure!(!is_trained_on, "{} has labels of the config; name another file with --out", out.display());
    let inference = Inference::open(config, source)?.for_questions();
    let settings = inference.settings.clone();
    let data = Data::empty(inference.processor()?, &settings.data)?;
    let documents = Documents::open(inputs, &inference.read_options(), inference.request(), &data.processor)?;
    let fits = format != Format::Xlsx || documents.count() <= sheet::MOST_ROWS;
    ensure!(
        fits,
        "a workbook holds {} rows, and there are {} documents; write .jsonl",
        sheet::MOST_ROWS,
        documents.count()
    );
    let answerer = Answerer::for_questions(&inference, &data)?;
    let calibration = inference.calibration();
    let answer_schema = inference.answer_schema().cloned().unwrap_or_default();

    out.parent().map_or(Ok(()), files::create_folder)?;
    let mut journal = Journal::open(out)?;
    let namer =
        Namer::new(out, &settings.data, inference.recorded.as_ref().is_some_and(|recorded| recorded.has_image_root))?;
    let task = Task::open_ended(inference.adapter_parameters());
    let Loaded { mut runner, identity, .. } = inference.load(&task, data)?;
    if !calibration.is_fitted() {
        log::warn!("the confidence is {}", calibration.describe());
    }

    let mut summary = Predicted { out: out.to_owned(), is_calibrated: calibration.is_fitted(), ..Predicted::default() };
    let mut rows = Rows::new(&calibration)?;
    let mut lines = None;
    let unwritable = || format!("cannot write {}", out.display());
    let mut counter = Counter::new("documents", documents.count());
    let processor = runner.processor.clone();
    let mut answering = Answering::new(&mut runner, &answerer, identity, &namer, documents.read(&processor));
    while let Some(event) = answering.next(&mut journal)? {
        match event {
            Event::Failed(error) => {
                counter.suspend(|| log::error!("{error:#}"));
                summary.failed += 1;
            }
            Event::Answered { row, is_reused } => {
                if format == Format::Jsonl {
                    let opened = lines.take().map_or_else(|| Lines::open(out), Ok).with_context(unwritable)?;
                    lines.insert(opened).push(&row.line(&calibration)?, &mut journal).with_context(unwritable)?;
                }
                summary.reused += usize::from(is_reused);
                summary.broken += usize::from(row.answer.likelihood.has_failed);
                rows.push(&row)?;
            }
        }
        counter.advance();
    }
    // The sheet and the report reuse the model's memory.
    drop((answering, counter));
    drop(runner);
    ensure!(rows.len() > 0, "no document could be answered, so {} is not written", out.display());

    match lines {
        Some(lines) => lines.finish(&mut journal),
        None => journal.replace_output(|file| sheet::write(file, format == Format::Xlsx, &rows, &answer_schema)),
    }
    .with_context(unwritable)?;
    journal.finish()?;
    let page = AnswersReport {
        path: out.with_added_extension("html"),
        answers: out,
        model: &settings.model.id,
        calibration: &calibration,
    };
    Ok(Predicted {
        report: page.of_unscored(&rows.confidences, rows.cards(&namer)),
        answered: rows.len(),
        values: rows.confidences.len(),
        values_to_check: rows.confidences.iter().filter(|&&chance| Doubt::of(chance).is_some()).count(),
        ..summary
    })
}

impl fmt::Display for Predicted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "wrote {}\ndocuments: {}", self.out.display(), self.answered)?;
        if self.reused > 0 {
            write!(out, ", of them answered earlier: {}", self.reused)?;
        }
        write!(out, "\nvalues with a confidence below 0.9: {} of {}", self.values_to_check, self.values)?;
        if self.broken > 0 {
            write!(
                out,
                "\nanswers that are cut off (--max-new-tokens) or not JSON, with a confidence of 0: {}",
                self.broken
            )?;
        }
        self.report.iter().try_for_each(|path| write!(out, "\nreport: {}", path.display()))
    }
}
