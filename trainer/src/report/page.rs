//! Writes a self-contained page without scripts. Its examples are written one by one, so it is never whole in memory.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use serde::Serialize;

use super::examples::Card;
use super::pictures::Pictures;
use crate::config::Kind;
use crate::run::{REPORT_MARK, replace_file};

/// Only this many examples of a list have their pictures, so that the page stays small enough to open.
const MOST_PICTURED: usize = 200;
/// This many examples' pictures are made in parallel.
const CHUNK: usize = 4;

pub(super) struct Page<'a> {
    out: BufWriter<&'a File>,
    environment: Environment<'static>,
    pictures: &'a mut Pictures,
}

/// `fill` writes the page. A file of that name that is no report stays as it is.
pub(super) fn write(path: &Path, pictures: &mut Pictures, fill: impl FnOnce(&mut Page) -> Result<()>) -> Result<()> {
    let mut start = Vec::new();
    let exists = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start)).is_ok();
    ensure!(
        !exists || String::from_utf8_lossy(&start).contains(REPORT_MARK),
        "vlft did not write {}; move it",
        path.display()
    );
    // minijinja escapes what goes into a template whose name ends in .html.
    let mut environment = Environment::new();
    environment.add_template("head.html", include_str!("templates/head.html"))?;
    environment.add_template("parts.html", include_str!("templates/parts.html"))?;
    environment.add_template("run.html", include_str!("templates/run.html"))?;
    environment.add_template("answers.html", include_str!("templates/answers.html"))?;
    environment.add_template("sweep.html", include_str!("templates/sweep.html"))?;
    environment.add_template("list.html", include_str!("templates/list.html"))?;
    environment.add_template("example.html", include_str!("templates/example.html"))?;
    let written = replace_file(path, |file| {
        let mut page = Page { out: BufWriter::new(file), environment, pictures };
        fill(&mut page)?;
        page.out.write_all(b"</html>\n")?;
        Ok(page.out.flush()?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

impl Page<'_> {
    pub(super) fn add(&mut self, template: &str, variables: Value) -> Result<()> {
        Ok(writeln!(self.out, "{}", self.environment.get_template(template)?.render(variables)?)?)
    }

    /// A list without cards is left out.
    pub(super) fn add_list(
        &mut self,
        title: &str,
        note: &str,
        cards: impl ExactSizeIterator<Item = Result<Card>>,
    ) -> Result<()> {
        let count = cards.len();
        if count == 0 {
            return Ok(());
        }
        let limit =
            if count > MOST_PICTURED { format!(" The first {MOST_PICTURED} have a picture.") } else { String::new() };
        self.add("list.html", context! { title => title.to_owned(), note => format!("{note}{limit}") })?;
        let mut cards = cards;
        for done in (0..count).step_by(CHUNK) {
            let chunk = cards.by_ref().take(CHUNK).collect::<Result<Vec<_>>>()?;
            let pictured = if done < MOST_PICTURED { &chunk[..] } else { &[] };
            let mut pictures = self.pictures.of(pictured.iter().map(|card| &card.images))?.into_iter();
            for card in &chunk {
                let pictures = list(pictures.next().unwrap_or_default());
                self.add("example.html", context! { card => Value::from(Serde(card)), pictures })?;
            }
        }
        Ok(writeln!(self.out, "</div>")?)
    }
}

pub(super) fn list(items: impl IntoIterator<Item = impl Serialize>) -> Value {
    Value::from(Serde(Vec::from_iter(items)))
}

/// A report is meant to be shared, so it shows only the last part of an absolute path. A hub id stays whole.
pub(super) fn without_folders(path: &str) -> &str {
    if Path::new(path).is_absolute() { super::examples::file_name(path) } else { path }
}

/// A key's value, [`without_folders`] if it is a path or a list of paths.
pub(crate) fn shareable(key: &str, value: serde_json::Value) -> serde_json::Value {
    match value {
        serde_json::Value::String(path) if Kind::of(key).is_path() => without_folders(&path).into(),
        serde_json::Value::Array(items) => items.into_iter().map(|item| shareable(key, item)).collect(),
        other => other,
    }
}
