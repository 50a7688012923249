//! Some decoders panic on a damaged file. This module turns those panics into errors.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Installs a hook that hides the messages of panics inside [`catch`]. A panic in this crate is a bug, and is printed.
pub(crate) fn silence() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier_hook = panic::take_hook();
        let source_folder = file!().trim_end_matches("panics.rs");
        panic::set_hook(Box::new(move |panic| {
            if !IS_CATCHING.get() || panic.location().is_some_and(|place| place.file().starts_with(source_folder)) {
                earlier_hook(panic);
            }
        }));
    });
}

pub(crate) fn catch<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    silence();
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_CATCHING.set(was_catching);
    outcome.unwrap_or_else(|_| Err(anyhow!("it is damaged, or of a kind that the decoder does not know")))
}
