//! The paired differences between two sets of scored answers.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::config::Config;
use crate::run::{self, predictions};
use crate::scoring::{Difference, Metric, Prediction, differences, percent, shared};

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The files of answers.
    a: PathBuf,
    b: PathBuf,
    /// Those that both have, with the same expected answer.
    examples: usize,
    only_in_a: usize,
    only_in_b: usize,
    /// By the keys of `eval --json`.
    #[serde(flatten)]
    totals: BTreeMap<String, Difference>,
    fields: BTreeMap<String, Difference>,
    #[serde(skip)]
    rows: BTreeMap<Metric, Difference>,
}

/// A file with its answers.
type Answers = (PathBuf, Vec<Prediction>);

/// Each is a run's folder, adapter or config, or a file of `vlft eval --generate`. A run may have the answers of its
/// validation and those of `vlft eval`, and of these the files that share the most examples are compared.
pub fn compare(a: &Path, b: &Path) -> Result<Comparison> {
    let [of_a, of_b] = [answers_of(a)?, answers_of(b)?];
    let candidates = of_a.iter().flat_map(|a| of_b.iter().map(move |b| (a, b, shared(&a.1, &b.1))));
    let ((a, all_a), (b, all_b), pairs) =
        candidates.max_by_key(|(.., pairs)| pairs.len()).context("there are no answers")?;
    ensure!(
        !pairs.is_empty(),
        "{} and {} share no example; score both on one file, with `vlft eval CONFIG --generate --data FILE`",
        a.display(),
        b.display()
    );
    let rows = differences(&pairs);
    let named = |is_field| {
        let rows = rows.iter().filter(|(metric, _)| metric.is_field() == is_field);
        rows.map(|(metric, difference)| (metric.names().0.to_owned(), *difference)).collect()
    };
    Ok(Comparison {
        a: a.clone(),
        b: b.clone(),
        examples: pairs.len(),
        only_in_a: all_a.len() - pairs.len(),
        only_in_b: all_b.len() - pairs.len(),
        totals: named(false),
        fields: named(true),
        rows,
    })
}

fn answers_of(path: &Path) -> Result<Vec<Answers>> {
    let name = path.display();
    let output = match path {
        _ if path.extension().is_some_and(|extension| extension == "toml") => {
            Config::load(path, &[])?.settings().train.output_dir.clone()
        }
        _ if !path.is_dir() => {
            path.metadata().with_context(|| format!("cannot read {name}"))?;
            let remedy =
                || format!("{name} has no scored answers; name a run, or a file that `vlft eval --generate` wrote");
            return Ok(vec![(path.to_owned(), predictions::read(path).with_context(remedy)?)]);
        }
        _ => {
            let parent = path.canonicalize()?.parent().map(Path::to_owned).unwrap_or_default();
            if run::adapter_folder(&parent) == path.canonicalize()? && !run::holds_a_run(path) {
                parent
            } else {
                path.to_owned()
            }
        }
    };
    let files = predictions::of_adapter(&output);
    ensure!(!files.is_empty(), "{name} has no scored answers; write them with `vlft eval CONFIG --generate`");
    files.into_iter().map(|file| Ok((file.clone(), predictions::read(&file)?))).collect()
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "A: {}\nB: {}\nexamples that both have: {}", self.a.display(), self.b.display(), self.examples)?;
        if self.only_in_a + self.only_in_b > 0 {
            write!(out, "; {} of A's and {} of B's are left out", self.only_in_a, self.only_in_b)?;
        }
        write!(out, "\n{:>7} {:>7} {:>7}  {:>16}", "A", "B", "B - A", "95% interval")?;
        for (metric, row @ Difference { a, b, difference, is_within_noise, .. }) in &self.rows {
            let [difference_text, interval] = row.in_points();
            let verdict = match (*difference > 0.0) != (*metric == Metric::CharacterErrorRate) {
                _ if *is_within_noise => "within noise",
                true => "B is better",
                false => "A is better",
            };
            let [a, b] = [*a, *b].map(percent);
            write!(out, "\n{a:>7} {b:>7} {difference_text:>7}  {interval:>16}  {verdict:<12}  {}", metric.label())?;
        }
        let is_surprising = |row: &Difference| row.is_within_noise && row.interval[0] * row.interval[1] > 0.0;
        let note = "\nWhere few documents differ, an interval is too narrow, so a permutation test must agree with it.";
        out.write_str(if self.rows.values().any(is_surprising) { note } else { "" })
    }
}
