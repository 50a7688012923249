//! The files of an adapter's folder.

use std::path::Path;

use anyhow::Result;
use vlft_models::Model;
use vlft_weights::{Adapter, files};

use crate::inputs::metadata::{self, AdapterMetadata};

/// All that [`write`] writes.
pub(crate) const FILES: [&str; 3] = [Adapter::CONFIG, Adapter::WEIGHTS, metadata::FILE];

/// The model card.
pub(crate) const CARD: &str = "README.md";
pub(crate) const CARD_MARK: &str = "<!-- vlft replaces this file while it has this line. -->";

pub(crate) fn write(
    adapter: &Adapter,
    model: &Model,
    model_id: &str,
    metadata: &AdapterMetadata,
    folder: &Path,
) -> Result<()> {
    adapter.write(folder, &model.targets(), model_id, metadata.revision.as_deref())?;
    files::write_json(&folder.join(metadata::FILE), metadata)
}

/// False once the user has deleted the [`CARD_MARK`] line to keep their edits.
pub(crate) fn may_replace_card(folder: &Path) -> bool {
    let path = folder.join(CARD);
    !path.exists() || std::fs::read_to_string(path).is_ok_and(|card| card.contains(CARD_MARK))
}
