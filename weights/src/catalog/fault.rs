//! What can be wrong with a checkpoint. The loader and `vlft inspect` see the same list.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer};

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// A word or two for programs to match on.
    pub kind: &'static str,
    /// The place, the cause and the remedy.
    pub message: String,
    /// False if the model still loads, with a warning.
    #[serde(rename = "fatal")]
    pub is_fatal: bool,
    #[serde(rename = "repairable", serialize_with = "is_some")]
    pub(super) repair: Option<Repair>,
    /// The lesser fault to report instead, if the shards turn out to hold every tensor that the model needs.
    #[serde(skip)]
    pub(super) if_complete: Option<Box<Fault>>,
}

/// What a repaired copy changes. Any repair also writes the index anew, so the default does only that.
#[derive(Clone, Debug, Default)]
pub(super) struct Repair {
    /// (shard, tensor) for each copy of a tensor to take out.
    pub(super) dropped: BTreeSet<(String, String)>,
    /// New names, by stored name.
    pub(super) renamed: BTreeMap<String, String>,
    pub(super) drops_quantization_config: bool,
}

fn is_some<S: Serializer>(repair: &Option<Repair>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(repair.is_some())
}

impl Fault {
    pub fn fatal(kind: &'static str, message: impl Display) -> Self {
        Self { kind, message: format!("{message:#}"), is_fatal: true, repair: None, if_complete: None }
    }

    /// A fault that can be corrected without guessing.
    pub(super) fn repairable(kind: &'static str, message: impl Display, repair: Repair) -> Self {
        let message = format!("{message}; `vlft inspect --repair` writes a corrected copy");
        Self { kind, message, is_fatal: false, repair: Some(repair), if_complete: None }
    }

    pub fn is_repairable(&self) -> bool {
        self.repair.is_some()
    }
}

/// Fails with the messages of all fatal faults, if there are any.
pub(crate) fn refuse_fatal(faults: &[Fault]) -> Result<()> {
    let fatal: Vec<_> = faults.iter().filter(|fault| fault.is_fatal).map(|fault| fault.message.as_str()).collect();
    ensure!(fatal.is_empty(), "{}", fatal.join("\n"));
    Ok(())
}

pub(crate) fn warn(faults: &[Fault]) {
    faults.iter().for_each(|fault| log::warn!("{}", fault.message));
}
