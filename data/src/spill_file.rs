//! An unnamed temporary file for tokens and embedded images, so that memory does not grow with the data set.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

use crate::limits::Fatal;

pub(crate) struct SpillFile {
    file: File,
    end: AtomicU64,
}

/// A handle to bytes in a [`SpillFile`].
#[derive(Clone)]
pub(crate) struct Spilled {
    spill_file: Arc<SpillFile>,
    offset: u64,
    length: usize,
}

fn failure() -> Fatal {
    Fatal("cannot keep the examples in a temporary file; point TMPDIR at a folder with room".into())
}

impl SpillFile {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { file: tempfile::tempfile().with_context(failure)?, end: AtomicU64::new(0) }))
    }

    pub(crate) fn put(self: &Arc<Self>, bytes: &[u8]) -> Result<Spilled> {
        let offset = self.end.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.file.write_all_at(bytes, offset).with_context(failure)?;
        Ok(Spilled { spill_file: self.clone(), offset, length: bytes.len() })
    }
}

impl Spilled {
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.spill_file.file.read_exact_at(&mut bytes, self.offset).with_context(failure)?;
        Ok(bytes)
    }
}
