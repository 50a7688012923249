//! The reports of `vlft eval --generate` and `vlft predict`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use minijinja::value::Serde;
use minijinja::{Value, context};
use vlft_data::Example;

use super::acceptance::Acceptance;
use super::examples::Card;
use super::page::{self, list, without_folders};
use super::pictures::Pictures;
use super::score_table::score_rows;
use crate::scoring::{Calibration, Doubt, Prediction, Scores, percent};

/// Whose answers a page shows.
pub(crate) struct AnswersReport<'a> {
    pub(crate) path: PathBuf,
    /// The file with the answers.
    pub(crate) answers: &'a Path,
    pub(crate) model: &'a str,
    pub(crate) calibration: &'a Calibration,
}

impl AnswersReport<'_> {
    /// A failure to write the page is only a warning, as the answers are safe.
    fn write(&self, variables: Value, add_list: impl FnOnce(&mut page::Page) -> Result<()>) -> Option<PathBuf> {
        let path = self.path.clone();
        let name = self.answers.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let written = page::write(&path, &mut Pictures::default(), |page| {
            ensure!(path != self.answers, "the answers have that name");
            page.add(
                "answers.html",
                context! { name, subtitle => without_folders(self.model).to_owned(), ..variables },
            )?;
            add_list(page)
        });
        written.inspect_err(|error| log::warn!("there is no report: {error:#}")).ok().map(|()| path)
    }

    pub(crate) fn of_scored(
        &self,
        examples: &[Arc<Example>],
        answers: &[Prediction],
        scores: &Scores,
        loss: f64,
    ) -> Option<PathBuf> {
        let (headline, score) = scores.headline();
        let tiles =
            [("examples", answers.len().to_string()), (headline, percent(score)), ("loss", format!("{loss:.3}"))];
        let acceptance = Acceptance::new("% right", self.calibration.judge(answers), self.calibration);
        let variables = context! {
            tiles => list(tiles),
            scores => list(score_rows(&[scores])),
            answers => answers.len(),
            acceptance => Value::from(Serde(acceptance)),
        };
        let cards = Card::worst_first(examples, answers, &[]).into_iter().map(Ok);
        self.write(variables, |page| page.add_list("Examples", "The worst come first.", cards))
    }

    /// `confidences` are those of all fields, or of the answers that have none.
    pub(crate) fn of_unscored(
        &self,
        confidences: &[f64],
        cards: impl ExactSizeIterator<Item = Result<Card>>,
    ) -> Option<PathBuf> {
        let with = |doubt| confidences.iter().filter(|&&chance| Doubt::of(chance) == doubt).count().to_string();
        let tiles = [
            ("documents", cards.len().to_string()),
            ("values at 0.9 or more", with(None)),
            ("from 0.5 to 0.9", with(Some(Doubt::Unsure))),
            ("below 0.5", with(Some(Doubt::Doubtful))),
        ];
        let expected = confidences.iter().map(|&chance| [chance, chance]).collect();
        let acceptance = Acceptance::new("% expected to be right", expected, self.calibration);
        let variables = context! { tiles => list(tiles), acceptance => Value::from(Serde(acceptance)) };
        self.write(variables, |page| page.add_list("Documents", "The least confident come first.", cards))
    }
}
