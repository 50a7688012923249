//! Some of the crates that decode files panic on a damaged one. To a user that is an error like any other.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// Those within [`catch`]. One in this crate's own code is a bug, and is still printed.
pub(crate) fn silence() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        let own_sources = file!().trim_end_matches("panics.rs");
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() || panic.location().is_some_and(|place| place.file().starts_with(own_sources)) {
                earlier(panic);
            }
        }));
    });
}

/// Turns a panic in `work` into an error.
pub(crate) fn catch<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    silence();
    let outer = IS_DECODING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_DECODING.set(outer);
    outcome.unwrap_or_else(|_| Err(anyhow!("it is damaged, or of a kind that the decoder does not know")))
}
