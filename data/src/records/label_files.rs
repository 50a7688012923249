//! A .json or .txt for each image, under the image's name: beside it, or in a folder of labels next to its folder.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::data_file::{DataFile, Record};
use super::label::{read, record};
use super::splits::{Split, is_only_split, split_in};
use crate::ReadOptions;
use crate::image::has_image_extension;
use crate::limits::{FOLDER_DEPTH, FOLDER_ENTRIES};

/// Files that accompany a data set, and whose lack of an image needs no warning.
const NOTES: [&str; 5] = ["readme", "license", "licence", "classes", "dataset_info"];

pub(super) struct LabelFiles {
    root: PathBuf,
    /// The paths of each image and its label, as in [`Folder`], in the order of the images' names.
    pairs: Vec<[String; 2]>,
}

/// The paths of a folder's files, by their names without the extension. They are relative to the root, except that
/// images under `data.image_root` are relative to that.
#[derive(Default)]
struct Folder {
    images: BTreeMap<String, Vec<String>>,
    labels: BTreeMap<String, Vec<String>>,
}

/// Folders by the parts of their paths.
#[derive(Default)]
struct Tree {
    folders: BTreeMap<Vec<String>, Folder>,
    entry_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Images,
    Labels,
    Both,
}

impl LabelFiles {
    /// The pairs in `root` and its subfolders, if it has any.
    pub(super) fn inside(root: &Path, split: Split, options: &ReadOptions) -> Result<Option<Self>> {
        let mut tree = Tree::default();
        tree.add(root, &[], if options.image_root.is_some() { Wanted::Labels } else { Wanted::Both }, split)?;
        if let Some(images) = options.image_root.as_ref().filter(|_| !tree.folders.is_empty()) {
            tree.add(images, &[], Wanted::Images, split)?;
        }
        tree.paired(root, 0)
    }

    /// The pairs of a `root` that has only the images or only the labels, while a folder next to it has the others.
    pub(super) fn with_siblings(root: &Path, split: Split, options: &ReadOptions) -> Result<Option<Self>> {
        let mut tree = Tree::default();
        let own = tree.list(root, "", Wanted::Both)?.0;
        let wanted = match (own.images.is_empty(), own.labels.is_empty()) {
            (true, false) if options.image_root.is_none() => Wanted::Images,
            (false, true) if options.image_root.is_none() => Wanted::Labels,
            _ => return Ok(None),
        };
        // A few names can match by chance.
        let fewest = (own.images.len() + own.labels.len()).div_ceil(2);
        tree.folders.insert(Vec::new(), own);
        let parent = root.join("..");
        for name in tree.list(&parent, "", wanted).map_or(Vec::new(), |(_, subfolders)| subfolders) {
            let Ok((folder, _)) = tree.list(&parent.join(&name), &format!("../{name}/"), Wanted::Both) else {
                continue;
            };
            let others = if wanted == Wanted::Images { &folder.labels } else { &folder.images };
            if others.is_empty() && !split.excludes(&name) {
                tree.folders.insert(vec![name], folder);
            }
        }
        tree.paired(root, fewest)
    }

    pub(super) fn open(self, options: &ReadOptions) -> DataFile {
        let Self { root, pairs } = self;
        let pairs = Rc::new(pairs);
        let shared = Rc::new((root.clone(), options.clone()));
        let file = DataFile::new(&root, "a label file for each image", move || {
            let pairs = pairs.clone();
            let shared = shared.clone();
            Ok(Box::new((0..pairs.len()).map(move |index| {
                let [image, label] = &pairs[index];
                let (root, options) = &*shared;
                let value = read(&root.join(label), options).map(|content| record(image.clone(), content, options));
                Ok(Record { place: format!("/{label}"), value })
            })))
        });
        DataFile { folder: root, ..file }
    }
}

impl Tree {
    /// A folder's files, each after `prefix`, and the names of its subfolders.
    fn list(&mut self, path: &Path, prefix: &str, wanted: Wanted) -> Result<(Folder, Vec<String>)> {
        let unreadable = || format!("cannot read the folder {}", path.display());
        let mut folder = Folder::default();
        let mut subfolders = Vec::new();
        for entry in path.read_dir().with_context(unreadable)? {
            self.entry_count += 1;
            ensure!(
                self.entry_count <= FOLDER_ENTRIES,
                "{} lies among more than the limit of {FOLDER_ENTRIES} files; name a subfolder, or a data file",
                path.display()
            );
            let entry = entry.with_context(unreadable)?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let (stem, extension) = name.rsplit_once('.').unwrap_or((&name, ""));
            let is_label = ["json", "txt"].iter().any(|known| extension.eq_ignore_ascii_case(known));
            let files = match () {
                () if name.starts_with('.') || name == "__MACOSX" => continue,
                () if is_label && wanted != Wanted::Images => &mut folder.labels,
                () if has_image_extension(&name) && wanted != Wanted::Labels => &mut folder.images,
                () => {
                    subfolders.extend(entry.path().is_dir().then_some(name));
                    continue;
                }
            };
            // A label may keep the image's extension, as in a.png.json.
            let stem =
                stem.rsplit_once('.').filter(|_| is_label && has_image_extension(stem)).map_or(stem, |(stem, _)| stem);
            files.entry(stem.to_owned()).or_default().push(format!("{prefix}{name}"));
        }
        subfolders.sort();
        Ok((folder, subfolders))
    }

    /// Adds the folder at `parts` under `root`, and its subfolders, but for those of another split.
    fn add(&mut self, root: &Path, parts: &[String], wanted: Wanted, split: Split) -> Result<()> {
        let prefix = String::from_iter(parts.iter().map(|part| format!("{part}/")));
        let path = root.join(&prefix);
        let (Folder { mut images, mut labels }, subfolders) = self.list(&path, &prefix, wanted)?;
        let words = Vec::from_iter(subfolders.iter().filter_map(|name| split_in(name)));
        let chosen = split.names().iter().copied().find(|name| words.contains(name));
        // What lies in no split's folder is trained on.
        let takes_rest = split == Split::Train || words.is_empty();
        if takes_rest && !(images.is_empty() && labels.is_empty()) {
            let folder = self.folders.entry(parts.to_vec()).or_default();
            folder.images.append(&mut images);
            folder.labels.append(&mut labels);
        }
        for name in &subfolders {
            if !split_in(name).map_or(takes_rest, |word| Some(word) == chosen) {
                if split == Split::Train && !is_only_split(name) {
                    let folder = path.join(name);
                    log::warn!(
                        "{} is left out, as its name has a split's; to train on it, rename it",
                        folder.display()
                    );
                }
                continue;
            }
            // A link that leads back up would list the same files again.
            let target = path.join(name).canonicalize()?;
            if path.canonicalize()?.starts_with(target) {
                continue;
            }
            let place = path.display();
            ensure!(
                parts.len() < FOLDER_DEPTH,
                "{place} is nested past the limit of {FOLDER_DEPTH} folders; name a subfolder"
            );
            self.add(root, &[parts, std::slice::from_ref(name)].concat(), wanted, split)?;
        }
        Ok(())
    }

    /// Gives each folder of images the one folder that has its labels. `None` unless there are `fewest` pairs, and one.
    fn paired(self, root: &Path, fewest: usize) -> Result<Option<LabelFiles>> {
        // Two folders are neighbours if their paths are equal once either or both have lost one part, as img/2024 and
        // key/2024 are. Labels that lie among images belong to those alone.
        let shortened = |parts: &[String]| {
            let without =
                |index| parts.iter().enumerate().filter(move |(at, _)| *at != index).map(|(_, part)| part.clone());
            BTreeSet::from_iter((0..=parts.len()).map(|index| Vec::from_iter(without(index))))
        };
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (parts, folder) in self.folders.iter().filter(|(_, folder)| folder.images.is_empty()) {
            for key in shortened(parts) {
                folder.labels.keys().for_each(|stem| holders.entry((key.clone(), stem)).or_default().push(parts));
            }
        }
        let mut pairs = Vec::new();
        let mut unlabelled = Vec::new();
        let mut used = BTreeSet::new();
        for (parts, Folder { images, labels }) in &self.folders {
            let mut candidates =
                BTreeSet::from_iter(images.keys().any(|stem| labels.contains_key(stem)).then_some(parts));
            for key in shortened(parts).into_iter().filter(|_| !holders.is_empty()) {
                candidates.extend(images.keys().filter_map(|stem| holders.get(&(key.clone(), stem))).flatten());
            }
            let mirror = candidates.iter().copied().find(|other| parts.len() > 1 && other.get(1..) == parts.get(1..));
            let chosen = match Vec::from_iter(candidates.iter().copied())[..] {
                [] => None,
                [only] => Some(only),
                _ if mirror.is_some()
                    && candidates.iter().filter(|other| other.get(1..) == parts.get(1..)).count() == 1 =>
                {
                    mirror
                }
                [first, second, ..] => bail!(
                    "{}: both {:?} and {:?} have label files for the same images; name the folder that is meant",
                    root.display(),
                    shown(first),
                    shown(second)
                ),
            };
            used.extend(chosen);
            for (stem, files) in images {
                match chosen.and_then(|chosen| self.folders[chosen].labels.get(stem)) {
                    Some(labels) => pairs.extend(pair_up(files, labels).with_context(|| root.display().to_string())?),
                    None => unlabelled.extend(files),
                }
            }
        }
        if pairs.len() < fewest.max(1) {
            return Ok(None);
        }
        pairs.sort();
        let mut owners = HashMap::new();
        for [image, label] in &pairs {
            if let Some(other) = owners.insert(label, image) {
                bail!("{}: {label} could be the label of {other} or of {image}; move one of them away", root.display());
            }
        }
        let labels = used.iter().flat_map(|&parts| &self.folders[parts].labels);
        let labels =
            labels.filter(|(stem, _)| !NOTES.contains(&stem.to_lowercase().as_str())).flat_map(|(_, files)| files);
        let imageless = Vec::from_iter(labels.filter(|label| !owners.contains_key(label)));
        // Next to a folder that was named for its labels, other folders of images are none of the data set's business.
        unlabelled.retain(|image| !image.starts_with("../"));
        for (files, what) in [(unlabelled, "images have no label file"), (imageless, "label files have no image")] {
            if let Some(first) = files.first() {
                log::warn!(
                    "{}: {} {what} of their name, and are left out, such as {first}",
                    root.display(),
                    files.len()
                );
            }
        }
        Ok(Some(LabelFiles { root: root.components().collect(), pairs }))
    }
}

fn shown(parts: &[String]) -> String {
    if parts.is_empty() { ".".into() } else { parts.join("/") }
}

/// Pairs the images and the labels of one name. There may be several, as with a.png, a.jpg, a.png.txt and a.jpg.txt.
fn pair_up(images: &[String], labels: &[String]) -> Result<Vec<[String; 2]>> {
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    let pair = |image: &String| {
        let own = Vec::from_iter(labels.iter().filter(|label| name(label).starts_with(&format!("{}.", name(image)))));
        match (&own[..], labels) {
            (&[label], _) | ([], [label]) => Ok([image.clone(), label.clone()]),
            _ => bail!("any of {labels:?} could be the label of {image}; keep one"),
        }
    };
    images.iter().map(pair).collect()
}
