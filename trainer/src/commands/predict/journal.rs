//! The hidden file beside the output. It has every answer as soon as that is finished, so that a job goes on after a
//! kill, and the digest of what vlft last wrote to the output, so that an edit is never overwritten.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::run::replace_file;
use crate::scoring::Likelihood;

/// A digest of a question and of all else that its answer depends on.
pub(super) type Key = [u64; 2];

#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    /// Without the reasoning.
    pub(super) text: String,
    pub(super) cut_off: bool,
    pub(super) likelihood: Likelihood,
}

/// A line of the file.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Entry {
    Answer(Key, Answer),
    /// The output's digests before and after a change that is about to be made. A finished job has one twice.
    Output([String; 2]),
}

struct Span {
    offset: u64,
    length: u32,
    is_used: bool,
}

pub(super) struct Journal {
    path: PathBuf,
    out: PathBuf,
    /// It is locked against another job with the same output.
    file: File,
    end: u64,
    answers: HashMap<Key, Span>,
    /// The last [`Entry::Output`].
    digests: Option<[String; 2]>,
}

impl Journal {
    /// Fails if `out` has content that vlft did not write.
    pub(super) fn open(out: &Path) -> Result<Self> {
        let mut name = OsString::from(".");
        name.push(out.file_name().unwrap_or_default());
        let path = out.with_file_name(name).with_added_extension("vlft");
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another `vlft predict` is writing {}; wait for it, or name another file with --out", out.display());
        }
        let mut journal = Self { path, out: out.to_owned(), file, end: 0, answers: HashMap::new(), digests: None };
        let mut reader = BufReader::new(journal.file.try_clone()?);
        let mut line = Vec::new();
        // A kill may have left the last line unfinished.
        while reader.read_until(b'\n', &mut line)? > 0
            && let Some(entry) = line.strip_suffix(b"\n").and_then(|line| serde_json::from_slice(line).ok())
        {
            journal.note(entry, line.len());
            line.clear();
        }
        journal.file.set_len(journal.end)?;
        journal.unedited_digest()?;
        Ok(journal)
    }

    fn note(&mut self, entry: Entry, length: usize) {
        match entry {
            Entry::Answer(key, _) => {
                _ = self.answers.insert(key, Span { offset: self.end, length: length as u32, is_used: false })
            }
            Entry::Output(digests) => self.digests = Some(digests),
        }
        self.end += length as u64;
    }

    fn append(&mut self, entry: Entry) -> Result<()> {
        let line = serde_json::to_string(&entry)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))?;
        self.note(entry, line.len());
        Ok(())
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.answers.contains_key(key)
    }

    pub(super) fn add(&mut self, key: Key, answer: Answer) -> Result<()> {
        self.append(Entry::Answer(key, answer))
    }

    pub(super) fn answer(&mut self, key: &Key) -> Result<Answer> {
        let damaged = || format!("{} has changed; delete it", self.path.display());
        let span = self.answers.get_mut(key).with_context(damaged)?;
        span.is_used = true;
        match serde_json::from_slice(&read(&self.file, span)?) {
            Ok(Entry::Answer(_, answer)) => Ok(answer),
            _ => bail!(damaged()),
        }
    }

    /// The digest of the output as it is now, which must be as vlft has left it. A missing file counts as empty.
    pub(super) fn unedited_digest(&self) -> Result<blake3::Hash> {
        let name = self.out.display();
        let mut hasher = blake3::Hasher::new();
        let mut last_line = Vec::new();
        if self.out.exists() {
            ensure!(self.out.is_file(), "{name} is not a file; name another with --out");
            let mut reader = BufReader::new(File::open(&self.out).with_context(|| format!("cannot read {name}"))?);
            while reader.read_until(b'\n', &mut last_line)? > 0 && last_line.ends_with(b"\n") {
                hasher.update(&std::mem::take(&mut last_line));
            }
        }
        let whole_lines = hasher.finalize();
        let all = hasher.update(&last_line).finalize();
        if hasher.count() == 0 {
            return Ok(all);
        }
        let Some(digests @ [before, after]) = &self.digests else {
            bail!("{name} exists, and vlft did not write it; name another file with --out, or move it away");
        };
        let is_known = |digest: blake3::Hash| digests.contains(&digest.to_string());
        let is_torn = last_line.starts_with(b"{") && serde_json::from_slice::<serde_json::Value>(&last_line).is_err();
        if before != after && is_torn && is_known(whole_lines) {
            return Ok(whole_lines);
        }
        ensure!(
            is_known(all),
            "{name} has been edited, so it stays as it is; name another file with --out, or move it away"
        );
        Ok(all)
    }

    /// Must come before each change to the output.
    pub(super) fn announce(&mut self, before: blake3::Hash, after: blake3::Hash) -> Result<()> {
        let was_finished = self.digests.as_ref().is_some_and(|[before, after]| before == after);
        if was_finished && before != after && self.out.metadata().is_ok_and(|file| file.len() > 0) {
            fs::copy(&self.out, self.earlier_output())?;
        }
        self.append(Entry::Output([before, after].map(|digest| digest.to_string())))
    }

    /// A copy of the output of the last finished job, while the next one changes it.
    fn earlier_output(&self) -> PathBuf {
        self.path.with_added_extension("earlier")
    }

    /// Replaces the whole output by what `fill` writes.
    pub(super) fn replace_output(&mut self, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        replace_file(&self.out.clone(), |mut file| {
            fill(file)?;
            file.rewind()?;
            let after = blake3::Hasher::new().update_reader(file)?.finalize();
            self.announce(self.unedited_digest()?, after)
        })
    }

    /// Keeps only the answers that the output has. An earlier output that had others is set aside.
    pub(super) fn finish(self) -> Result<()> {
        let earlier = self.earlier_output();
        if earlier.exists() && self.answers.values().any(|span| !span.is_used) {
            let extension = self.out.extension().unwrap_or_default().display();
            let mut names = (1..).map(|number| self.out.with_extension(format!("set-aside-{number}.{extension}")));
            let aside = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&earlier, &aside).with_context(|| format!("cannot write {}", aside.display()))?;
            log::warn!("{} had other answers, which are now in {}", self.out.display(), aside.display());
        }
        fs::remove_file(earlier).ok();
        let digest = self.digests.as_ref().map(|[_, after]| after.clone()).unwrap_or_default();
        let written = replace_file(&self.path, |file| {
            let mut out = BufWriter::new(file);
            for span in self.answers.values().filter(|span| span.is_used) {
                out.write_all(&read(&self.file, span)?)?;
            }
            writeln!(out, "{}", serde_json::to_string(&Entry::Output([digest.clone(), digest]))?)?;
            Ok(out.flush()?)
        });
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.end == 0 {
            fs::remove_file(&self.path).ok();
        }
    }
}

fn read(file: &File, span: &Span) -> Result<Vec<u8>> {
    let mut line = vec![0; span.length as usize];
    file.read_exact_at(&mut line, span.offset)?;
    Ok(line)
}
