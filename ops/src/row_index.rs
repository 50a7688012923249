//! Row numbers, on the host and on the device.

use std::sync::Arc;

use anyhow::Result;

use crate::{Engine, Tensor};

/// Row numbers, none of them twice.
#[derive(Clone)]
pub struct RowIndex {
    pub(crate) host: Arc<[u32]>,
    pub(crate) device: Tensor,
}

impl RowIndex {
    pub fn new(engine: &Engine, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let host: Arc<[u32]> = rows.into_iter().map(|row| row as u32).collect();
        Ok(Self { device: engine.tensor(host.to_vec(), host.len())?, host })
    }
}
