//! The records that cannot be used, and how they are listed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::text::for_terminal;

/// More faults than this are summed up: the first few of each of the commonest kinds.
const LISTED_IN_FULL: usize = 50;
const LISTED_KINDS: usize = 10;
const LISTED_OF_A_KIND: usize = 3;

/// What differs between two faults of one kind: quotations, and words with a digit, a slash or an extension.
static PARTICULARS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(\\.|[^"\\])*"|\S*([/\d]|\.\w)\S*"#).expect("the pattern is valid"));

/// Each with its place and its cause.
#[derive(Default)]
pub struct Faults(Vec<(String, String)>);

impl Faults {
    pub fn add(&mut self, place: String, cause: String) {
        self.0.push((place, cause));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn lines(&self) -> Vec<String> {
        let line = |(place, cause): &(String, String)| for_terminal(&format!("{place}: {cause}"), &[]);
        if self.count() <= LISTED_IN_FULL {
            return self.0.iter().map(line).collect();
        }
        let mut kinds = HashMap::<_, Vec<_>>::new();
        for (number, (_, cause)) in self.0.iter().enumerate() {
            kinds.entry(PARTICULARS.replace_all(cause, "")).or_default().push(number);
        }
        let mut kinds: Vec<_> = kinds.into_values().collect();
        kinds.sort_by_key(|numbers| (Reverse(numbers.len()), numbers[0]));
        let mut lines = Vec::new();
        for numbers in kinds.iter().take(LISTED_KINDS) {
            lines.extend(numbers.iter().take(LISTED_OF_A_KIND).map(|&number| line(&self.0[number])));
            if let [_, .., last] = numbers[LISTED_OF_A_KIND.min(numbers.len()) - 1..] {
                let last = for_terminal(&self.0[last].0, &[]);
                lines.push(format!("{} records have this cause, the last of them {last}", numbers.len()));
            }
        }
        let others: usize = kinds.iter().skip(LISTED_KINDS).map(Vec::len).sum();
        lines.extend((others > 0).then(|| format!("{others} more records have other causes")));
        lines
    }
}
