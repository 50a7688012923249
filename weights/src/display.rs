//! Sizes, lists and progress bars for messages.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// The log target for messages about one machine and not the whole run. Every rank prints these.
pub const OF_THIS_MACHINE: &str = "vlft::machine";

pub fn human_bytes(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// A progress bar on standard error, if that is a terminal. The bar is cleared when it is dropped.
pub fn byte_progress(label: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// The first few of `items`, and how many more there are.
pub(crate) fn first_few(items: &[String]) -> String {
    const SHOWN: usize = 5;
    let listed = items[..items.len().min(SHOWN)].join(", ");
    if items.len() > SHOWN { format!("{listed} and {} more", items.len() - SHOWN) } else { listed }
}
