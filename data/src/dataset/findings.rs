//! What has been read from a data file so far, and the warnings about it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::faults::Faults;
use crate::Example;
use crate::value::excerpt;

pub(super) struct CheckedRecord {
    pub(super) example: Example,
    pub(super) layout: &'static str,
    pub(super) has_inferred_fields: bool,
    pub(super) has_image_file: bool,
    pub(super) ignored_keys: Vec<String>,
    pub(super) may_lack_image: bool,
    pub(super) is_cut_off: bool,
    /// A special token or an image marker that reaches the model as ordinary text.
    pub(super) kept_as_text: Option<String>,
}

/// How many records have something, and what is to be said of the first.
#[derive(Default)]
struct Tally {
    count: usize,
    first: String,
}

#[derive(Default)]
pub(super) struct Findings {
    pub(super) examples: Vec<Arc<Example>>,
    pub(super) faults: Faults,
    /// In the order in which they were met.
    pub(super) layouts: Vec<&'static str>,
    pub(super) has_image_files: bool,
    /// For each example, whether its fields were inferred.
    has_inferred_fields: Vec<bool>,
    ignored_keys: BTreeSet<String>,
    imageless: Tally,
    cut_off: Tally,
    kept_as_text: Tally,
}

impl Tally {
    fn add(&mut self, note: impl FnOnce() -> String) {
        self.count += 1;
        if self.count == 1 {
            self.first = note();
        }
    }
}

impl Findings {
    pub(super) fn add(&mut self, record: CheckedRecord) {
        let place = &record.example.place;
        if record.may_lack_image {
            self.imageless.add(|| place.clone());
        }
        if record.is_cut_off {
            self.cut_off.add(|| place.clone());
        }
        if let Some(text) = record.kept_as_text {
            self.kept_as_text.add(|| format!("{:?} in {place}", excerpt(text)));
        }
        if !self.layouts.contains(&record.layout) {
            self.layouts.push(record.layout);
        }
        self.has_image_files |= record.has_image_file;
        self.has_inferred_fields.push(record.has_inferred_fields);
        self.ignored_keys.extend(record.ignored_keys);
        self.examples.push(Arc::new(record.example));
    }

    /// Among records that name their answer, one that does not has a misspelt key, and no fields.
    pub(super) fn refuse_stray_fields(&mut self) {
        let Some(named) = self.has_inferred_fields.iter().position(|is_inferred| !is_inferred) else { return };
        let cause = format!("the record has no answer column, as {} has; add it", self.examples[named].place);
        let mut is_inferred = std::mem::take(&mut self.has_inferred_fields).into_iter();
        for example in self.examples.extract_if(.., |_| is_inferred.next() == Some(true)) {
            self.faults.add(example.place.clone(), cause.clone());
        }
    }

    pub(super) fn are_fields_inferred(&self) -> bool {
        self.has_inferred_fields.contains(&true)
    }

    pub(super) fn warn(&self, path: &Path) {
        let path = path.display();
        if !self.ignored_keys.is_empty() {
            let keys = excerpt(format_args!("{:?}", Vec::from_iter(&self.ignored_keys)));
            log::warn!("{path}: the model sees nothing of the keys {keys}; name any that it needs in data.*_column");
        }
        if let Tally { count: count @ 1.., first } = &self.imageless {
            log::warn!("{count} records, from {first} on, name no image, and are trained as text alone");
        }
        if let Tally { count: count @ 1.., first } = &self.cut_off {
            log::warn!(
                "{count} records, from {first} on, have \"cut_off\": true; complete their answers, or remove them"
            );
        }
        if let Tally { count: count @ 1.., first } = &self.kept_as_text {
            log::warn!(
                "{count} records spell a special token or an image marker, such as {first}, which the model gets as \
                 ordinary text; take it out unless that is meant"
            );
        }
    }
}
