//! From `--try KEY=[A,B]` to every combination of the values.

use anyhow::{Context, Result, bail, ensure};
use toml::Value;

use crate::config::Kind;

const MOST_RUNS: usize = 1000;
const LONGEST_NAME: usize = 120;

/// The keys that cannot be tried, after the reason.
const FIXED: [(&str, &[&str]); 2] = [
    ("all runs share it", &["model.device", "train.memory_limit", "train.output_dir", "train.feature_cache"]),
    (
        "all runs must be scored alike",
        &["data.validation", "data.validation_split", "data.split_seed", "train.generate", "train.generate_examples"],
    ),
];

pub(super) struct Grid {
    pub(super) keys: Vec<String>,
    /// Each has an override, `key=value`, for each key.
    pub(super) combinations: Vec<Vec<String>>,
}

impl Grid {
    pub(super) fn parse(tries: &[String]) -> Result<Self> {
        let axes = tries.iter().map(|text| axis(text).with_context(|| format!("--try {text}")));
        let mut axes = axes.collect::<Result<Vec<_>>>()?;
        // The model's keys change least often, since each change loads the weights again.
        axes.sort_by_key(|(key, _)| !key.starts_with("model."));
        let mut grid = Self { keys: Vec::new(), combinations: vec![Vec::new()] };
        for (key, values) in axes {
            ensure!(!grid.has(key), "--try names {key} twice; put all its values in one list");
            ensure!(
                grid.combinations.len() * values.len() <= MOST_RUNS,
                "--try makes more than the limit of {MOST_RUNS} combinations; try fewer keys at a time"
            );
            let extended = grid.combinations.iter().flat_map(|earlier| {
                values.iter().map(move |value| [&earlier[..], &[format!("{key}={value}")]].concat())
            });
            grid.combinations = extended.collect();
            grid.keys.push(key.to_owned());
        }
        Ok(grid)
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.keys.iter().any(|tried| tried == key)
    }
}

/// The key, and each value as `--set` takes it.
fn axis(text: &str) -> Result<(&str, Vec<String>)> {
    let form = "write section.key=[A,B]";
    let (key, list) = text.split_once('=').context(form)?;
    let [key, list] = [key.trim(), list.trim()];
    if let Some((reason, _)) = FIXED.iter().find(|(_, keys)| keys.contains(&key)) {
        bail!("{key} cannot be tried, as {reason}; give it one value with --set");
    }
    let values = match list.parse() {
        Ok(Value::Array(values)) => Vec::from_iter(values.iter().map(|value| match value {
            // As with --set, a name stands for the list of that name.
            Value::String(name) if Kind::of(key) == Kind::Names => name.clone(),
            _ => value.to_string(),
        })),
        _ if list.starts_with('[') => {
            let inner = list[1..].strip_suffix(']');
            split_items(inner.with_context(|| format!("the list does not end; {form}, in quotes if it has spaces"))?)
        }
        _ => split_items(list),
    };
    ensure!(!values.is_empty() && values.iter().all(|value| !value.is_empty()), "a value is missing; {form}");
    Ok((key, values))
}

/// Splits at the commas outside brackets and quotes. A shell takes the quotes out of a list, which is then no TOML.
fn split_items(list: &str) -> Vec<String> {
    let (mut depth, mut is_quoted) = (0, false);
    let items = list.split(|letter| {
        match letter {
            '"' => is_quoted = !is_quoted,
            '[' if !is_quoted => depth += 1,
            ']' if !is_quoted => depth -= 1,
            _ => {}
        }
        letter == ',' && depth == 0 && !is_quoted
    });
    items.map(|item| item.trim().to_owned()).collect()
}

/// The name of a run's folder, such as `lora.rank-32_train.epochs-6`. It does not depend on the order of the keys.
pub(super) fn folder_name<'a>(values: impl Iterator<Item = (&'a String, String)>) -> String {
    let mut parts = Vec::from_iter(values.map(|(key, value)| format!("{key}-{value}")));
    parts.sort();
    let whole = parts.join("_");
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || "._-".contains(*letter);
    let name = String::from_iter(whole.chars().filter(is_plain).take(LONGEST_NAME));
    if name == whole { name } else { format!("{name}-{}", &blake3::hash(whole.as_bytes()).to_hex()[..8]) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_alike_with_its_quotes_and_without() {
        let values = |text: &str| axis(text).unwrap().1;
        assert_eq!(values("train.schedule=[linear, cosine]"), ["linear", "cosine"]);
        assert_eq!(values("train.schedule = linear,cosine"), ["linear", "cosine"]);
        assert_eq!(values("lora.targets=[all-linear,[q_proj,v_proj]]"), ["all-linear", "[q_proj,v_proj]"]);
        assert_eq!(values(r#"lora.targets=["q_proj", ["k_proj"]]"#), ["q_proj", r#"["k_proj"]"#]);
        assert_eq!(values(r#"data.prompt=["a, b]", c]"#), [r#""a, b]""#, "c"]);
    }

    #[test]
    fn values_that_differ_get_folders_that_differ_and_stay_inside_the_sweep() {
        let key = "data.prompt".to_owned();
        let long = "x".repeat(300);
        let names = ["a b", "ab", "../a/b", &format!("{long}1"), &format!("{long}2")]
            .map(|value| folder_name([(&key, value.to_owned())].into_iter()));
        assert!(names.iter().all(|name| name.len() < 255 && !name.contains('/')));
        assert_eq!(std::collections::BTreeSet::from(names).len(), 5);
    }
}
