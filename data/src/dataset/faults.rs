//! The records that cannot be used, and how they are listed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::text::for_terminal;

/// With more faults than this, only the first few of each of the commonest kinds are listed.
const LISTED_IN_FULL: usize = 50;
const LISTED_KINDS: usize = 10;
const LISTED_OF_A_KIND: usize = 3;

/// Matches what differs between faults of one kind: quoted text, and words with a digit, a slash or an extension.
static PARTICULARS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(\\.|[^"\\])*"|\S*([/\d]|\.\w)\S*"#).expect("the pattern is valid"));

struct Fault {
    place: String,
    cause: String,
}

#[derive(Default)]
pub struct Faults(Vec<Fault>);

impl Faults {
    pub fn add(&mut self, place: String, cause: String) {
        self.0.push(Fault { place, cause });
    }

    pub(crate) fn append(&mut self, others: Self) {
        self.0.extend(others.0);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |Fault { place, cause }: &Fault| for_terminal(&format!("{place}: {cause}"), &[]);
        if self.count() <= LISTED_IN_FULL {
            return self.0.iter().map(line).collect();
        }
        let mut kinds = HashMap::<_, Vec<_>>::new();
        for (index, fault) in self.0.iter().enumerate() {
            kinds.entry(PARTICULARS.replace_all(&fault.cause, "")).or_default().push(index);
        }
        let mut kinds: Vec<_> = kinds.into_values().collect();
        kinds.sort_by_key(|indices| (Reverse(indices.len()), indices[0]));
        let mut lines = Vec::new();
        for indices in kinds.iter().take(LISTED_KINDS) {
            lines.extend(indices.iter().take(LISTED_OF_A_KIND).map(|&index| line(&self.0[index])));
            if let Some([.., last]) = indices.get(LISTED_OF_A_KIND..) {
                let last = for_terminal(&self.0[*last].place, &[]);
                lines.push(format!("{} records have this cause, the last of them {last}", indices.len()));
            }
        }
        let others: usize = kinds.iter().skip(LISTED_KINDS).map(Vec::len).sum();
        lines.extend((others > 0).then(|| format!("{others} more records have other causes")));
        lines
    }
}
