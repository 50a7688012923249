//! Sizes, as people read them.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// The log target for what concerns one machine and not the whole run. Each rank prints its own.
pub const OF_THIS_MACHINE: &str = "vlft::machine";

pub fn human_bytes(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// A bar on standard error, if that is a terminal. It clears itself when dropped.
pub fn byte_progress(label: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    bar.with_message(label.to_owned()).with_finish(ProgressFinish::AndClear)
}
