//! What can be wrong with a checkpoint. The loader and `inspect` see the same list.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, ensure};

#[derive(Clone, Debug)]
pub struct Fault {
    /// A word or two for programs to match on.
    pub kind: &'static str,
    /// The place, the cause and the remedy.
    pub message: String,
    /// Otherwise the model loads, with a warning.
    pub is_fatal: bool,
    pub(crate) repair: Option<Repair>,
    /// The lesser fault that it is if the shards prove to hold the whole model.
    pub(crate) if_whole: Option<Box<Fault>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Repair {
    /// Write the index anew, from the shards.
    Index,
    /// Take these tensors out of these shards: (shard, tensor).
    Drop(Vec<(String, String)>),
    DropQuantizationConfig,
    /// By stored name.
    Rename(BTreeMap<String, String>),
}

impl Fault {
    pub fn fatal(kind: &'static str, message: impl Display) -> Self {
        Self { kind, message: format!("{message:#}"), is_fatal: true, repair: None, if_whole: None }
    }

    /// One whose right answer is certain.
    pub(crate) fn repairable(kind: &'static str, message: impl Display, repair: Repair) -> Self {
        let message = format!("{message}; `vlft inspect --repair` writes a corrected copy");
        Self { kind, message, is_fatal: false, repair: Some(repair), if_whole: None }
    }

    pub fn is_repairable(&self) -> bool {
        self.repair.is_some()
    }
}

/// Fails with all the fatal ones.
pub(crate) fn refuse_fatal(faults: &[Fault]) -> Result<()> {
    let fatal: Vec<_> = faults.iter().filter(|fault| fault.is_fatal).map(|fault| fault.message.as_str()).collect();
    ensure!(fatal.is_empty(), "{}", fatal.join("\n"));
    Ok(())
}

pub(crate) fn warn(faults: &[Fault]) {
    faults.iter().for_each(|fault| log::warn!("{}", fault.message));
}
