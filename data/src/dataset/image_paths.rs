//! The one rule by which all of a data file's image paths are found.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::image::{Source, UPLOADS, locate};
use crate::value::excerpt;

/// Where else published data sets keep their images, from the data file's folder.
const OTHER_FOLDERS: [&str; 5] = ["images", "Images", "..", "../images", "../.."];
/// No end of a path is tried that has more parts than this.
const LONGEST_END: usize = 16;
/// Label Studio puts this many hexadecimal digits and a dash before an uploaded file's name.
const UPLOAD_DIGITS: usize = 8;

pub(super) struct Rule {
    /// Where relative paths start.
    pub(super) folder: PathBuf,
    /// That folder, in words.
    name: String,
    /// What is dropped from the start of other computers' paths.
    dropped: BTreeSet<String>,
    /// The folder is `data.image_root`.
    is_root: bool,
}

/// The rules that a data file may have. The first takes its paths as they are written.
pub(super) struct Rules(Vec<Rule>);

/// What a rule makes of some paths.
struct Trial {
    rule: Rule,
    /// For each path, the device and the inode of its file.
    files: Vec<Option<(u64, u64)>>,
    /// How many paths are found, and how many parts of them are kept.
    score: (usize, usize),
}

/// Whether the path starts at a root, a drive or a home folder, on any system.
fn is_absolute(written: &str) -> bool {
    matches!(written.trim_start().as_bytes(), [b'/' | b'\\' | b'~', ..] | [_, b':', b'/' | b'\\', ..])
}

/// Each way to cut a path after a separator into a start and an end, with the longest end first.
fn cuts(written: &str) -> impl Iterator<Item = (&str, &str)> {
    let cuts = written.rmatch_indices(['/', '\\']).map(|(at, _)| written.split_at(at + 1));
    Vec::from_iter(cuts.filter(|(_, end)| !end.starts_with(['/', '\\'])).take(LONGEST_END)).into_iter().rev()
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
}

impl Rule {
    fn new(folder: PathBuf, name: String, is_root: bool) -> Self {
        Self { folder, name, dropped: BTreeSet::new(), is_root }
    }

    /// The part of a `written` path that follows the rule's folder.
    pub(super) fn end_of<'a>(&self, written: &'a str) -> &'a str {
        if self.dropped.is_empty() || !self.may_cut(written) {
            return written;
        }
        // The shortest start counts: a file that its own folder lacks is not looked for among another folder's.
        cuts(written)
            .find(|(start, _)| self.dropped.contains(*start))
            .map_or(written, |(_, end)| self.unnumbered(written, end))
    }

    /// A path that exists stays as it is, unless it lies outside `data.image_root`.
    fn may_cut(&self, written: &str) -> bool {
        let is_inside = || std::path::absolute(&self.folder).is_ok_and(|root| Path::new(written).starts_with(root));
        is_absolute(written) && if self.is_root { !is_inside() } else { !self.has(written) }
    }

    /// The name that a file had before it was uploaded to Label Studio, if only that exists.
    fn unnumbered<'a>(&self, written: &str, end: &'a str) -> &'a str {
        match end.split_once('-') {
            Some((digits, name)) if written.starts_with(UPLOADS) && digits.len() == UPLOAD_DIGITS => {
                if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) && !self.has(end) { name } else { end }
            }
            _ => end,
        }
    }

    fn has(&self, end: &str) -> bool {
        locate(&self.folder, end).is_file()
    }

    /// What to drop from another computer's path, to leave the longest end that exists.
    fn start_to_drop<'a>(&self, written: &'a str) -> Option<&'a str> {
        let mut cuts = self.may_cut(written).then(|| cuts(written))?;
        cuts.find(|(_, end)| self.has(self.unnumbered(written, end))).map(|(start, _)| start)
    }

    /// Whether the rule finds the image, or would by the end of its path.
    fn could_find(&self, written: &str) -> bool {
        self.has(written) || self.start_to_drop(written).is_some()
    }

    fn try_on(&self, paths: &[String]) -> Trial {
        let dropped = paths.iter().filter_map(|path| self.start_to_drop(path)).map(str::to_owned).collect();
        let rule = Self { folder: self.folder.clone(), name: self.name.clone(), dropped, is_root: self.is_root };
        let ends = Vec::from_iter(paths.iter().map(|path| rule.end_of(path)));
        let files = Vec::from_iter(ends.iter().map(|end| identity(&locate(&rule.folder, end))));
        let found = || ends.iter().zip(&files).filter(|(_, file)| file.is_some());
        let score = (found().count(), found().map(|(end, _)| end.split(['/', '\\']).count()).sum());
        Trial { rule, files, score }
    }

    /// Completes "image paths ...".
    pub(super) fn describe(&self) -> String {
        match self.dropped.first() {
            None => format!("start at {}", self.name),
            Some(first) => {
                let more = if self.dropped.len() > 1 { " and the like" } else { "" };
                format!("start at {}, by their longest end that exists, without {:?}{more}", self.name, excerpt(first))
            }
        }
    }
}

impl Rules {
    /// `folder` is the data file's.
    pub(super) fn new(folder: &Path, image_root: Option<&Path>) -> Result<Self> {
        if let Some(root) = image_root {
            let name = format!("data.image_root, {}", root.display());
            ensure!(root.is_dir(), "{name}, is not a folder");
            return Ok(Self(vec![Rule::new(root.to_owned(), name, true)]));
        }
        let others = OTHER_FOLDERS.into_iter().filter(|other| folder.join(other).is_dir()).map(|other| {
            let name = match other {
                ".." => "the parent of the data file's folder".into(),
                _ => format!("{other}/ from the data file"),
            };
            Rule::new(folder.join(other), name, false)
        });
        let as_written = Rule::new(folder.to_owned(), "the data file".into(), false);
        Ok(Self([as_written].into_iter().chain(others).collect()))
    }

    pub(super) fn as_written(&self) -> &Rule {
        &self.0[0]
    }

    /// Whether `data.image_root` has the image at an absolute path that leads elsewhere.
    pub(super) fn is_under_root_too(&self, written: &str) -> bool {
        self.as_written().is_root && self.as_written().start_to_drop(written).is_some()
    }

    /// The folder, in words, from which some rule finds the image.
    pub(super) fn finder_of(&self, written: &str) -> Option<&str> {
        self.0.iter().find(|rule| rule.could_find(written)).map(|rule| rule.name.as_str())
    }

    /// A file name in a question is only text, unless there is such a file.
    pub(super) fn refuse_mention(&self, image: &Source) -> Result<()> {
        let name = match image {
            Source::Path(path) if self.finder_of(path).is_none() => return Ok(()),
            Source::Path(name) | Source::Remote(name) => name.split('?').next().unwrap_or(name),
            Source::Bytes(_) => "an embedded image",
        };
        bail!(
            "its text names {:?}, which the model would not see; add that to its images, or put it in backticks",
            excerpt(name)
        )
    }

    /// The rule that finds the most of a data file's distinct `paths`, and then keeps the most of them.
    pub(super) fn choose(&self, paths: &[String]) -> Result<Rule> {
        let mut trials = Vec::from_iter(self.0.iter().map(|rule| rule.try_on(paths)));
        let best = trials.iter().map(|trial| trial.score).max().unwrap_or_default();
        let own = &trials[0];
        let is_as_written = own.rule.dropped.is_empty() && own.score.0 == best.0;
        let chosen = if is_as_written { 0 } else { trials.iter().position(|trial| trial.score == best).unwrap_or(0) };
        for (index, other) in trials.iter().enumerate().filter(|_| !is_as_written) {
            // Besides a tie, no rule may put another file in place of one that exists as it is written.
            let is_rival = |path: &str| other.score == best || (index == 0 && other.rule.end_of(path) == path);
            let mut files = paths.iter().zip(other.files.iter().zip(&trials[chosen].files));
            if let Some((path, _)) =
                files.find(|(path, (theirs, ours))| theirs.is_some() && theirs != ours && is_rival(path))
            {
                bail!(
                    "its image paths could {} or {}, which differ for {:?}; one rule must fit the whole file, so set \
                     data.image_root to the folder that is meant",
                    other.rule.describe(),
                    trials[chosen].rule.describe(),
                    excerpt(path)
                );
            }
        }
        let Trial { rule, files, .. } = trials.swap_remove(chosen);
        let mut owners = HashMap::new();
        for (path, file) in paths.iter().zip(files).filter(|(path, file)| file.is_some() && rule.end_of(path) != *path)
        {
            let spelling = path.trim().replace('\\', "/");
            if let Some(other) =
                owners.insert((file, rule.end_of(path)), spelling.clone()).filter(|other| *other != spelling)
            {
                bail!(
                    "{:?} and {:?} would both be {}; keep the images in folders of the same names as there",
                    excerpt(other),
                    excerpt(path),
                    rule.folder.join(rule.end_of(path)).display()
                );
            }
        }
        Ok(rule)
    }
}
